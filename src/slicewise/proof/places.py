"""Where in the user's code an operation comes from."""

import os
import sys
from collections.abc import Hashable
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import nn

_TORCH, _OURS = (f"{Path(file).parent}{os.sep}" for file in (torch.__file__, Path(__file__).parent))
_STANDARD = f"{Path(os.__file__).parent}{os.sep}"
_DISTRIBUTED = f"{_TORCH}distributed{os.sep}"
_PASSING_ON = frozenset({"__torch_dispatch__", "__torch_function__", "handle_torch_function", "__len__"})
_PASSING_ON |= {"through_memo", "with_sizes_checked"}
_USERS, _TORCHS, _TORCHS_LAYER, _BOOKKEEPING, _NOBODYS = range(5)
_places: dict[tuple[int, int], tuple["Caller", int, CodeType]] = {}  # with the code, so that its id stays its own


class Place(NamedTuple):
    """An expression in a file. Its `span` tells it from others on its line."""

    file: str
    line: int
    span: Hashable = 0

    def __str__(self) -> str:
        path = Path(self.file.rpartition(f"site-packages{os.sep}")[2])
        return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{self.line}"


class Caller(NamedTuple):
    """Who asked for an operation.

    Attributes:
        place: The innermost code that is neither torch's nor ours.
        inside: The place in torch's own Python code that lies below it, or None if the user's code asked itself.
        is_bookkeeping: It was slicewise or FSDP, for their own ends.
    """

    place: Place
    inside: Place | None
    is_bookkeeping: bool


def caller(frame: FrameType | None) -> Caller:
    """The caller of the function that `frame` has called."""
    inside, is_bookkeeping = None, None
    while frame is not None:
        alone, owner, _ = _places.get((id(frame.f_code), frame.f_lasti)) or _look_at(frame)
        if owner == _USERS:
            return alone if inside is None else Caller(alone.place, inside, bool(is_bookkeeping))
        if owner != _NOBODYS and inside is None:
            inside = alone.place
        if is_bookkeeping is None and owner in (_BOOKKEEPING, _TORCHS_LAYER):
            is_bookkeeping = owner == _BOOKKEEPING
        frame = frame.f_back
    return Caller(Place("?", 0), inside, bool(is_bookkeeping))


def dispatching() -> FrameType | None:
    """Inside a dispatch mode: the frame that has asked for the operation."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    return frame and frame.f_back


def own_code(place: Place | None) -> Place | None:
    """For a place in an installed library: where the user's own code has called that, if it is running now."""
    frame: FrameType | None = sys._getframe(1) if place is not None and "site-packages" in place.file else None
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith((_OURS, _STANDARD, "<")) and "site-packages" not in file:
            return _look_at(frame)[0].place
        if f"lightning{os.sep}" in file:  # the step itself is the library's
            break
        frame = frame.f_back
    return None


def running_layer() -> str | None:
    """The class of the innermost module whose `forward` is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "forward" and isinstance(layer := frame.f_locals.get("self"), nn.Module):
            return type(layer).__name__
        frame = frame.f_back
    return None


def _look_at(frame: FrameType) -> tuple[Caller, int, CodeType]:
    """A call moves to another instruction once Python has specialised it, but keeps its columns."""
    code, offset = frame.f_code, frame.f_lasti
    span = next(islice(code.co_positions(), offset // 2, None)) if sys.version_info >= (3, 11) else offset
    alone = Caller(Place(code.co_filename, frame.f_lineno, span), None, False)
    return _places.setdefault((id(code), offset), (alone, _owner(code.co_filename, code.co_name), code))


def _owner(file: str, function: str) -> int:
    if function in _PASSING_ON:
        return _NOBODYS
    if file.startswith((_OURS, _DISTRIBUTED)):
        return _BOOKKEEPING
    if file.startswith(_TORCH) or file.endswith("contextlib.py"):
        return _TORCHS_LAYER if function == "forward" else _TORCHS
    return _USERS
