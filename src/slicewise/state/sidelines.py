"""State in odd places: a `forward` that the step gives a layer for good, and attributes of parameters."""

from itertools import repeat
from typing import Any

from slicewise.state.containers import Change
from slicewise.state.methods import Replacement
from slicewise.state.skeleton import Skeleton


class Sidelines:
    """Those of a module as they are now. Unless it `looks`, they are taken to stay as they are."""

    def __init__(self, skeleton: Skeleton, looks: bool) -> None:
        self._layers = skeleton.layers if looks else {}
        self._forwards = self._read()
        self._bare = [one for one in skeleton.parameters if not _attributes(one.tensor)] if looks else []
        if looks:  # a snapshot saves these attributes as it saves any dictionary
            skeleton.annotated = [one for one in skeleton.parameters if _attributes(one.tensor)]

    def changes(self) -> list[Change]:
        """The methods that have been replaced, and the first attributes of parameters."""
        found: list[Change] = [
            (f"{prefix}forward", self._layers[prefix].get("forward")) for prefix, _ in self._replaced()
        ]
        return found + [
            (f"{one.name}.{key}", vars(one.tensor)[key]) for one in self._bare for key in _attributes(one.tensor)
        ]

    def restore(self) -> None:
        """Go back."""
        for prefix, before in self._replaced():
            if before is None:
                del self._layers[prefix]["forward"]
            else:
                self._layers[prefix]["forward"] = before
        for one in self._bare:
            for key in _attributes(one.tensor):
                del vars(one.tensor)[key]

    def _read(self) -> list[Any]:
        return list(map(dict.get, self._layers.values(), repeat("forward")))

    def _replaced(self) -> list[tuple[str, Any]]:
        if (now := self._read()) == self._forwards:
            return []
        found = zip(self._layers, self._forwards, now, strict=True)
        others = [(prefix, old, new) for prefix, old, new in found if not _is_ours(new) and new is not _users(old)]
        return [(prefix, old) for prefix, old, new in others if old or not _is_original(new, self._layers[prefix])]


def _attributes(parameter: Any) -> list[str]:
    """Those that `torch.compile` gives it are no state."""
    return [key for key in vars(parameter) if not key.startswith("_dynamo")]


def _is_original(forward: Any, attributes: dict[str, Any]) -> bool:
    """Whether it is the layer's own method, which a step has put back after replacing it."""
    layer: Any = getattr(forward, "__self__", None)
    return getattr(layer, "__dict__", None) is attributes and forward.__func__ is type(layer).forward


def _is_ours(forward: Any) -> bool:
    """Whether it is a patch of slicewise's, which comes off by itself."""
    return isinstance(forward, Replacement) or str(getattr(forward, "__module__", "")).startswith("slicewise.")


def _users(forward: Any) -> Any:
    while isinstance(forward, Replacement):
        forward = forward.earlier
    return None if _is_ours(forward) else forward
