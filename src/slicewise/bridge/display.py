"""Shows slicewise's work in the Trainer's profiler, and below its progress bar."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from typing_extensions import override

from slicewise.bridge import loop
from slicewise.bridge.packages import Trainer
from slicewise.stopwatch import Activity, Display


class TrainerDisplay(Display):
    """Adds a line to either of Lightning's progress bars, for as long as a batch is planned."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._profile: Callable[[str], AbstractContextManager[object]] = vars(trainer)["profiler"].profile
        self._line: Any = None
        self._shown = ExitStack()

    @override
    def profile(self, activity: Activity) -> AbstractContextManager[object]:
        return self._profile(f"[slicewise]{activity}")

    @override
    def show(self, doing: str) -> None:
        bar: Any = self._trainer.progress_bar_callback
        kinds, text = loop.lineage(bar), f"slicewise: {doing}"
        if "TQDMProgressBar" in kinds and bar.is_enabled:
            if self._line is None:
                self._line = self._shown.enter_context(bar.init_validation_tqdm())
                self._line.leave = False
            self._line.update()
            self._line.set_description(text)
        elif "RichProgressBar" in kinds and bar.is_enabled and bar.progress:
            if self._line is None:
                self._line = bar.progress.add_task(text, total=math.inf)
                self._shown.callback(bar.progress.remove_task, self._line)
            bar.progress.update(self._line, description=text, advance=1, refresh=True)

    @override
    def hide(self) -> None:
        if self._line is not None:
            self._line = None
            self._shown.close()
