"""Tells the errors of the user's code from a lack of memory, and from slicewise's own."""

from collections.abc import Iterator
from contextlib import contextmanager

from slicewise.errors import SlicingError
from slicewise.memory.oom import is_out_of_memory
from slicewise.rejection import Cause, Rejected
from slicewise.state.modes import modes_kept


@contextmanager
def users_code() -> Iterator[None]:
    """Surrounds the user's code where it runs on a part of the batch, and turns its errors into rejections.

    Only that code belongs inside. An error anywhere else is slicewise's own, and is reported as such.
    """
    try:
        with modes_kept():
            yield
    except Exception as error:
        if not is_users(error):
            raise
        detail = f"the step fails on a part of the batch ({summary(error)})"
        raise Rejected(Cause.STEP_ERROR, detail, error=error) from error


def is_users(error: BaseException) -> bool:
    """Whether an error from the user's code is its own, and neither a shortage nor one that slicewise raised there."""
    return isinstance(error, Exception) and not (isinstance(error, Rejected | SlicingError) or is_out_of_memory(error))


def summary(error: BaseException) -> str:
    """An error in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
