"""What a tensor of a slice says about the same tensor of the whole batch.

    None     shared: the whole batch's tensor is this one
    Split    it is the slices' tensors, joined along one axis
    Total    it follows from sums over all slices
    Mixed    unknown

The role is kept on the storage, so that a write through one view reaches all the others.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from slicewise.proof.places import Place, own_code
from slicewise.state import graph

_ATTRIBUTE = "_slicewise_mark"
_serials = count()


class Split(NamedTuple):
    """A tensor with rows of the samples.

    Attributes:
        dim: The axis of the rows.
        order: 1 if the whole has the slices' rows one after the other. `k` if that happens k times over, as after
            `cat([a, b])`. Anything else names an order that is known only to be that of other tensors with this name.
        target: For an index, the number of rows that its values point at, as with `arange(n)` or a graph's edges.
        selected: The number of rows depends on values, as with `x[mask]`.
    """

    dim: int
    order: Hashable = 1
    target: int | None = None
    selected: bool = False

    def at(self, dim: int) -> "Split":
        """The same rows on another axis."""
        return self if dim == self.dim else Split(dim, self.order, self.target, self.selected)

    def plain(self) -> "Split":
        """The same rows, with values that are no index."""
        return self if self.target is None else Split(self.dim, self.order, None, self.selected)


class Total(NamedTuple):
    """A storage that holds a node of the tape, which was made in this layout."""

    node: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Mixed:
    """A tensor that slices do not determine, or that cannot be followed.

    Attributes:
        reason: What the operation does, as the rest of a sentence about it.
        operation: Its name.
        place: Where it is.
        layer: The class of the submodule that hides it, if it may well treat samples independently.
        is_size: It only counts a slice's rows, as `batch.max() + 1` does for graphs, so Python may have its value.
        selected: Its shape depends on values.
        called_from: The user's own line, if the place is in a library.
    """

    reason: str
    operation: str = ""
    place: Place | None = None
    layer: str | None = None
    is_size: bool = False
    selected: bool = False
    called_from: Place | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "called_from", self.called_from or own_code(self.place))

    def __str__(self) -> str:
        where = f" at {self.place}" if self.place else ""
        where += f" (called from {self.called_from})" if self.called_from else ""
        return f"`{self.operation}`{where} {self.reason}" if self.operation else f"{self.reason}{where}"


Role = Split | Total | Mixed | None

_STALE = Mixed("the step uses a tensor that an earlier slice has left behind")
_ALIAS = Mixed("the step reaches the memory of samples in a way that cannot be followed")
_FOREIGN = Mixed("the step uses a graph that was made before it, or on another thread")


class Older(NamedTuple):
    """A tensor that was there before the trace: the address of it or of its storage, and where in that it begins."""

    address: int
    offset: int = 0


class Visit:
    """One call of a submodule. It `leaks` if a tensor that it made, and did not return, is used after it."""

    __slots__ = ("closed", "leaks", "parent")

    def __init__(self, parent: "Visit | None" = None) -> None:
        self.parent, self.closed, self.leaks = parent, False, False


class Mark:
    """What one trace knows of a storage.

    Attributes:
        serial: That of the trace.
        role: That of the tensor that it was made for.
        layout: That of the same tensor, if it is split.
        views: Where they can differ: for each layout in which it is looked at, the role of each such tensor.
        visit: The call that made it; None if it is older than the trace, and so may not be written to.
        origin: That of the tensor that it was made for.
    """

    __slots__ = ("__weakref__", "_tensor", "layout", "origin", "role", "serial", "views", "visit")

    def __init__(self, serial: int, tensor: Tensor, role: Role, visit: Visit | None) -> None:
        self.serial, self.visit = serial, visit
        self.origin: Hashable = None
        self.reset(tensor, role)

    def reset(self, tensor: Tensor, role: Role) -> None:
        """The storage holds this tensor now."""
        self.role, self._tensor, self.layout = role, tensor._cdata, _layout(tensor) if type(role) is Split else None
        self.views: dict[object, dict[int, Role]] | None = None

    def add_view(self, tensor: Tensor, role: Role) -> None:
        """Another tensor looks at the storage."""
        if self.views is None:
            if role is self.role and self.layout is None:
                return
            self.views = {} if self.layout is None else {self.layout: {self._tensor: self.role}}
        self.views.setdefault(_layout(tensor), {})[tensor._cdata] = role


class Marks:
    """The roles of tensors, in one trace.

    Attributes:
        visit: The call of a submodule that is running.
        made: If a list, it gets the marks of all new storages that are not shared.
    """

    def __init__(self, closes_over: bool = False) -> None:
        """If the function `closes_over` computed tensors, those are shared, and the caller sees to their gradients."""
        self.visit = Visit()
        self.made: list[weakref.ref[Mark]] | None = None
        self._serial, self._closes_over, self._start = next(_serials), closes_over, graph.now()
        self._borrowed: list[tuple[weakref.ref[Any], Mark | None]] = []
        self._origins: dict[int, tuple[weakref.ref[Tensor], Hashable]] = {}  # of views, by their ids

    def of(self, tensor: Tensor) -> Mark | None:
        """The mark of a tensor's storage, if it has one from this trace."""
        mark: Mark | None = getattr(_holder(tensor), _ATTRIBUTE, None)
        return mark if mark is not None and mark.serial == self._serial else None

    def role(self, tensor: Tensor, uses: bool = True) -> Role:
        """The role of a tensor. One that the step `uses` shows which calls of submodules leak."""
        return self.look_up(tensor, _holder(tensor), None, uses)[0]

    def look_up(self, tensor: Tensor, holder: Any, layout: object, uses: bool = True) -> tuple[Role, bool]:
        """The same, given its storage and perhaps its layout; and whether the call may write to it."""
        mark: Mark | None = getattr(holder, _ATTRIBUTE, None)
        if mark is None or mark.serial != self._serial:
            return None if self._closes_over else self._unmarked(tensor, mark), False
        visit, is_own = mark.visit if uses else None, mark.visit is not None
        while visit is not None and visit.closed:
            visit.leaks, visit = True, visit.parent
        if mark.views is None:
            return mark.role if mark.layout is None or mark.layout == (layout or _layout(tensor)) else _ALIAS, is_own
        alike = mark.views.get(layout or _layout(tensor))
        if alike is None:
            return _ALIAS if type(mark.role) is Split else mark.role, is_own
        if (key := tensor._cdata) in alike:
            return alike[key], is_own
        roles = set(alike.values())  # no operation has made it, as with `as_subclass`
        return roles.pop() if len(roles) == 1 else _ALIAS, is_own

    def _unmarked(self, tensor: Tensor, old: Mark | None) -> Role:
        if old is not None and old.role is not None:
            return _STALE
        base = tensor._base
        node: Any = (tensor if base is None else base).grad_fn
        if node is None:
            return None
        if node.name() == "ToCopyBackward0" and graph.number(node) >= self._start:  # autocast keeps its casts of leaves
            leaf = getattr(node.next_functions[0][0], "variable", None)
            return _FOREIGN if leaf is None or self.role(leaf) is not None else None
        return _FOREIGN

    def origin(self, tensor: Tensor) -> Hashable:
        """What tells a tensor from others, and is the same in each slice. See `origins.py`."""
        known = self._origins.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        mark = self.of(tensor)
        return identity(tensor) if mark is None or (mark.origin is None and mark.visit is None) else mark.origin

    def set_origin(self, tensor: Tensor, origin: Hashable) -> None:
        """A call has returned a tensor. A new storage gets its origin too, for views such as `.T` that are no call."""
        mark = self.of(tensor)
        if mark is not None and mark.origin is None and mark.visit is not None:
            mark.origin = origin
        elif origin != self.origin(tensor):
            self._origins[id(tensor)] = weakref.ref(tensor), origin

    def new(self, tensor: Tensor, role: Role) -> None:
        """A tensor has been made, in memory of its own."""
        mark = Mark(self._serial, tensor, role, self.visit)
        setattr(_holder(tensor), _ATTRIBUTE, mark)
        if self.made is not None and role is not None:
            self.made.append(weakref.ref(mark))

    def view(self, tensor: Tensor, role: Split | Mixed | None) -> None:
        """A tensor has been made that looks at older memory."""
        mark = self.of(tensor)
        if mark is None and role is not None:
            mark = Mark(self._serial, tensor, None, None)
            setattr(_holder(tensor), _ATTRIBUTE, mark)
        if mark is not None:
            mark.add_view(tensor, role)

    def given(self, tensor: Tensor, role: Split | Mixed | None, writable: bool, origin: Hashable) -> None:
        """A tensor is an argument of the function. Its storage gets its earlier mark back at `release`."""
        if self.of(tensor) is None:
            holder = _holder(tensor)
            self._borrowed.append((WeakIdRef(holder), getattr(holder, _ATTRIBUTE, None)))
            setattr(holder, _ATTRIBUTE, mark := Mark(self._serial, tensor, role, self.visit if writable else None))
            mark.origin = origin
        self.view(tensor, role)
        self.set_origin(tensor, origin)

    def release(self) -> None:
        """The trace is over."""
        for reference, mark in self._borrowed:
            if (holder := reference()) is not None:
                setattr(holder, _ATTRIBUTE, mark)
        self._borrowed.clear()
        self._origins.clear()


def identity(tensor: Tensor) -> Older:
    """The origin of a tensor that is older than the trace. `flatten_parameters` gives weights another storage."""
    if isinstance(tensor, nn.Parameter) or (holder := _holder(tensor)) is tensor:
        return Older(tensor._cdata)
    return Older(holder._cdata, int(tensor.storage_offset()))


def covers(tensor: Tensor) -> bool:
    """Whether a tensor that may be written to is all of its storage."""
    return tensor.layout is not torch.strided or tensor.nbytes >= tensor.untyped_storage().nbytes()


def _holder(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # it is sparse
        return tensor


def _layout(tensor: Tensor) -> object:
    try:
        return tensor.shape, tensor.stride(), tensor.storage_offset()
    except RuntimeError:  # it is nested, or has no strides
        return tensor._cdata
