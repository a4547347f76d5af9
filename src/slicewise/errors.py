"""The error and the warning that slicewise exports, and how it tells the user things."""

import logging
import warnings

# Below Lightning's logger, so that its handler and its level apply.
LOG = logging.getLogger("lightning.pytorch.slicewise")


class SlicingError(RuntimeError):
    """The batch cannot be run exactly in the memory there is. The message names the cause and the cure.

    Example:
        >>> try:
        ...     trainer.fit(model, loader)
        ... except SlicingError:
        ...     print(micro_batch.report)  # every route that was tried
        ...     raise
    """


class DoesNotFit(SlicingError):
    """The batch is refused for lack of memory.

    Lightning's batch size finder knows a lack of memory by words in an error's one argument. They are added there,
    and left out of the message.
    """

    _FOR_THE_TUNER = " (The batch size finder takes this as it takes CUDA running out of memory.)"

    def __init__(self, message: str) -> None:
        super().__init__(message.removesuffix(self._FOR_THE_TUNER) + self._FOR_THE_TUNER)

    def __str__(self) -> str:
        return super().__str__().removesuffix(self._FOR_THE_TUNER)


class LeakWarning(UserWarning):
    """Something holds on to more memory with every training step.

    Example:
        >>> warnings.simplefilter("error", LeakWarning)  # end the run at the first leak
    """


class Notices:
    """Says each thing once. The key of a message is its text, unless one is given."""

    def __init__(self, quiet: bool = False) -> None:
        """With `quiet`, as on ranks other than the first, only warnings get through."""
        self._quiet = quiet
        self._said: set[str] = set()

    def info(self, message: str, key: str | None = None) -> None:
        """Log a message that needs no action."""
        if self._is_new(key or message) and not self._quiet:
            LOG.info("slicewise: %s", message)

    def warn(self, message: str, key: str | None = None) -> None:
        """Warn that a result differs from that of stock Lightning."""
        if self._is_new(key or message):
            warnings.warn(f"slicewise: {message}", UserWarning, stacklevel=2)

    def has_said(self, key: str) -> bool:
        """Whether a message with this key has been given, so that there is no need to word it."""
        return key in self._said

    def _is_new(self, key: str) -> bool:
        new = key not in self._said
        self._said.add(key)
        return new
