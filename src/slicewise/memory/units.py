"""Amounts of memory, as people write and read them."""

import math
import re
from dataclasses import dataclass

_AMOUNT = re.compile(r"(?P<number>(\d+\.?\d*|\.\d+)(e[+-]?\d+)?)\s*(?P<unit>%|(?P<prefix>[kmgt])(i?b|i)?|b|bytes?)?")
_LEAST = 1024  # a bare number below this is a forgotten unit


@dataclass(frozen=True)
class Cap:
    """A limit on memory: a number of bytes, or a fraction of what the device has."""

    amount: float
    relative: bool = False

    @classmethod
    def parse(cls, memory: object) -> "Cap":
        """Read "6GiB", "500 mb", "80%" or a number of bytes.

        Raises:
            ValueError: It is none of these.
        """
        found = None if isinstance(memory, bool) else _AMOUNT.fullmatch(str(memory).strip().lower().replace("_", ""))
        number = float(found["number"]) if found else 0
        if not found or not 0 < number < math.inf:
            raise ValueError(f'`memory` must be a positive amount such as "6GiB", "500 MB" or "80%", not {memory!r}.')
        if found["unit"] == "%":
            if number > 100:
                raise ValueError(f"`memory` cannot be more than 100% of the device, but is {memory!r}.")
            return cls(number / 100, relative=True)
        if found["prefix"]:
            return cls(number * (1024 if "i" in found["unit"] else 1000) ** ("kmgt".index(found["prefix"]) + 1))
        if number < _LEAST and not found["unit"]:
            meant = f'"{number * 100:g}%"' if number <= 1 else f'"{number:g}GiB" or "{number:g}MiB"'
            raise ValueError(f"`memory={memory!r}` would be {number:g} bytes. Add the unit, as in {meant}.")
        return cls(number)


def spelled(size: float) -> str:
    """A figure for `memory` that is no less than a number of bytes, and at most 1% more."""
    power, unit = (3, "GiB") if size > 1000 * 1024**2 else (2, "MiB") if size > 1000 * 1024 else (1, "KiB")
    number = int(size) / 1024**power
    scale = 100 if number < 10 else 10 if number < 100 else 1
    return f"{math.ceil(number * scale) / scale:g}{unit}"


def rounded_up(size: float) -> int:
    """The bytes of that figure."""
    return int(Cap.parse(spelled(size)).amount)


def readable(size: float) -> str:
    """A number of bytes in the largest binary unit that suits it."""
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size:.0f} B"
