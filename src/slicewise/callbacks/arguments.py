"""Checks arguments, taking them as people write them in Python and in YAML."""

import numbers
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def word(value: Any) -> Any:
    """A string without case and surrounding space; anything else as it is."""
    return value.strip().lower() if isinstance(value, str) else value


def integer(argument: str, value: Any, least: int | None = None, alternative: str = "") -> int:
    """A whole number, of at least `least`."""
    number = value
    if (isinstance(value, str) and value.strip().lstrip("+-").isdigit()) or (
        isinstance(value, float) and value.is_integer()
    ):
        number = int(value)
    if (
        isinstance(number, bool)
        or not isinstance(number, numbers.Integral)
        or (least is not None and int(number) < least)
    ):
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"`{argument}` must be a whole number{bound}{alternative}, not {value!r}.")
    return int(number)


def choice(argument: str, value: Any, *options: str) -> Any:
    """One of some words."""
    if word(value) not in options:
        raise ValueError(f"`{argument}` must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return word(value)


def flag(value: Any) -> bool | None:
    """True or False, also as a word; None for anything else."""
    if isinstance(value, bool):
        return value
    return _FLAGS.get(word(value)) if isinstance(value, str) else None


def boolean(argument: str, value: Any) -> bool:
    """True or False."""
    if (found := flag(value)) is None:
        raise ValueError(f"`{argument}` must be True or False, not {value!r}.")
    return found


def flag_or_auto(argument: str, value: Any) -> bool | None:
    """True or False, or None for "auto"."""
    if word(value) != "auto" and flag(value) is None:
        raise ValueError(f'`{argument}` must be "auto", True or False, not {value!r}.')
    return flag(value)


def folder(argument: str, value: Any) -> Path | None:
    """The path of a folder, or None."""
    if word(value) in (None, "none"):
        return None
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError(f"`{argument}` must be the path of a folder, not {value!r}.")
    expanded = os.path.expandvars(str(value).strip())  # no shell has seen a YAML file
    if unset := re.search(r"\$\{?(\w+)", expanded):
        raise ValueError(
            f"`{argument}` is {str(value)!r}, but the environment variable {unset[1]} is not set. Set it, or give "
            "the path in full."
        )
    return Path(expanded).expanduser()


def picture(argument: str, value: Any) -> Path | None:
    """The path of a picture file, or None."""
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ValueError(f'`{argument}` must be the path of a picture file, such as "memory.png", not {value!r}.')
    return None if value is None or word(value) == "none" else Path(value).expanduser()


def path(argument: str, value: Any) -> str:
    """The dotted path of a leaf. YAML reads `0.10` as a number, and by then a digit may be lost."""
    if isinstance(value, float):
        raise ValueError(f'`{argument}` has the number {value!r} where a path belongs. Quote it: "{value}".')
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f'`{argument}` needs a path such as "attention_mask" or "0.1", not {value!r}.')
    return str(value).strip()


def axes(argument: str, value: Any) -> int | dict[str, int | None]:
    """One axis, or an axis or None for each of some paths."""
    if not isinstance(value, Mapping):
        return integer(argument, value, alternative=", or a dictionary from paths to axes")
    return {
        path(argument, key): None if word(axis) in (None, "none", "null") else integer(argument, axis, None, " or None")
        for key, axis in value.items()
    }
