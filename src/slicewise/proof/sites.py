"""Which size of a new tensor is that of the slice, as in `zeros(n, 8)` or `token.expand(n, -1)`.

An operation gets its sizes as plain numbers. A size is taken for the slice's if some split tensor has as many rows.
Where that misleads, as with 8 samples of 8 tokens, two slices of unequal size show what each line of code means.
"""

from collections.abc import Hashable, Mapping, Sequence

Site = Hashable
Sizes = dict[Site, list[tuple[int, ...]]]
"""The sizes that each site asked for, in one trace."""


class Sites:
    """What has been learnt of the lines of one function that make or reshape tensors.

    Attributes:
        reshapes: The axis that each reshaping gave the rows of several samples. One sample cannot show that.
    """

    def __init__(self) -> None:
        self.reshapes: dict[Site, int] = {}
        self._growing: dict[Site, set[int | None]] = {}  # None for a call in which no size grew

    def axis(self, site: Site, sizes: Sequence[int], lengths: Mapping[int, Hashable], single: bool) -> int | None:
        """The axis that has the rows of samples, if any. One of size 1 is guessed to only if `single` allows it."""
        known = self._growing.get(site)
        if known is not None and len(known) == 1:
            return next(iter(known))
        for dim, size in enumerate(sizes):
            if size in lengths and (dim in known if known else single or size != 1):
                return dim
        return None

    def learn(self, first: Sizes, second: Sizes) -> bool:
        """Compare the traces of two slices of unequal size. Returns whether that was news."""
        before = dict(self._growing)
        for site in first.keys() & second.keys():
            pairs = zip(first[site], second[site], strict=False)
            self._growing[site] = {next((d for d, size in enumerate(a) if size != b[d]), None) for a, b in pairs}
        return self._growing != before
