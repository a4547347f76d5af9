"""Tells the forward hooks that take part in a call from those that only look on, which its replay leaves out."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from slicewise.batch import tree
from slicewise.replay.recorded import RecordedCall
from slicewise.replay.saved import version_of
from slicewise.state.hooks import hooks_wrapped


@contextmanager
def onlookers_found(call: RecordedCall, count_saved: Callable[[], int], objections: list[str]) -> Iterator[None]:
    """Surrounds a call, and notes its onlookers.

    A hook takes part if it returns something, edits what it is given or sets an attribute of its layer, as weight
    norm does. One that does none of that but builds a graph can be neither repeated nor left out: an objection.
    """
    taking_part: set[int] = set()

    def watched(key: int, hook: Callable[..., Any], layer: nn.Module, *given: Any) -> Any:
        def look() -> tuple[list[object], list[int]]:
            members = [*vars(layer).values(), *(leaf for _, leaf in tree.leaves(given))]
            return members, [len(members), *map(version_of, tree.tensors(given))]

        (members, versions), saved = look(), count_saved()
        result = hook(layer, *given)
        new_members, new_versions = look()
        if result is not None or versions != new_versions or any(map(operator.is_not, members, new_members)):
            taking_part.add(key)
        elif count_saved() != saved:
            objections.append("a forward hook in it computes something that needs gradients")
        return result

    tables = (
        table for layer in dict.fromkeys(call.layers) for table in (layer._forward_pre_hooks, layer._forward_hooks)
    )
    with hooks_wrapped(tables, lambda key, hook: partial(watched, key, hook)) as hooks:
        yield
    call.onlookers = [(table, key) for table, key, _ in hooks if key not in taking_part]
