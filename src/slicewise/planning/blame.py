"""Finds the part of a model that takes the most memory, for messages."""

from collections import Counter
from collections.abc import Sequence

from slicewise.planning.forecast import Forecast, Span
from slicewise.planning.profile import Profile
from slicewise.replay.savings import name_of


def largest_part(forecast: Forecast, spans: Sequence[Span]) -> str | None:
    """The submodule or block that needs most with these spans checkpointed; None for the step's own code.

    That can be by one operation, by what it saves and cannot drop, or by its replay.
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
    operation = _running(profile, owners, top)
    needs[operation] = max(needs[operation], int(forecast.floor[top]))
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
