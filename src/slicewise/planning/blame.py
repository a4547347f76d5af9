"""Finds the part of a model that takes the most memory, for messages."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from slicewise.planning.forecast import Forecast, Span
from slicewise.planning.profile import NEVER, Profile, Recorder
from slicewise.replay.savings import name_of
from slicewise.state import graph
from slicewise.state.operations import Operation, is_plain


class Blame(Recorder):
    """A recorder that also notes when backward makes a gradient of a weight, which is no submodule's activation."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__(module, device)
        self._by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        for name, weight in module.named_parameters():
            if weight.requires_grad and not nn.parameter.is_lazy(weight):
                self._by_shape[weight.shape].append(name)
        self._gradients: dict[int, list[str]] = {}  # by time, the weights that it could be of

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        result = super().intercept(operation, args, kwargs)
        is_dense = isinstance(result, Tensor) and is_plain(result) and not result.is_nested
        if is_dense and not operation.is_view and graph.in_backward():
            self._gradients[self._now() - 1] = self._by_shape.get(result.shape, [])
        return result

    def largest_part(self, forecast: Forecast, spans: Sequence[Span], gradients: int) -> str | None:
        """The submodule, block or weight that needs most with these spans checkpointed; None for the step's own code.

        That can be by one operation, by what it saves and cannot drop, or by its replay. The bytes of `gradients` that
        backward leaves are counted elsewhere.
        """
        profile, owners = forecast.profile, _owners(forecast.profile)
        needs: Counter[str | None] = Counter()
        uncounted = forecast.kept(spans)
        for save, owner in zip(profile.saves, owners, strict=True):
            if save.storage and uncounted[save.storage.number]:
                uncounted[save.storage.number] = False
                needs[owner] += save.storage.size
        for span in spans:
            needs[name_of(span.block)] = max(needs[name_of(span.block)], int(forecast.transient(span)))
        top = int(forecast.floor.argmax())
        part, weights = _running(profile, owners, top), self._gradients.get(top)
        if weights:
            part = next((name for name in weights if name.startswith(f"{part}.")), weights[0])
        in_backward = top >= min(self._gradients, default=NEVER)
        needs[part] = max(needs[part], int(forecast.floor[top]) - in_backward * gradients)
        return needs.most_common(1)[0][0]


def _running(profile: Profile, owners: list[str | None], time: int) -> str | None:
    """The innermost submodule that was running. In backward, that is the one whose saved tensor was last asked for."""
    asked = [(save.needed, at) for at, save in enumerate(profile.saves) if save.needed <= time]
    if asked:
        return owners[max(asked)[1]]
    return next((call.name for call in reversed(profile.calls) if call.start <= time < call.end), None)


def _owners(profile: Profile) -> list[str | None]:
    """For each saved tensor, the innermost submodule that saved it."""
    owners: list[str | None] = [None] * len(profile.saves)
    for call in profile.calls:  # the outer ones come first
        owners[call.first_save : call.next_save] = [call.name] * (call.next_save - call.first_save)
    return owners
