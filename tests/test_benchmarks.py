"""The benchmarks' harness and page writer. Nothing here depends on how long anything takes."""

import multiprocessing
import platform
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import TOPICS, gpu_check, harness, memory, models, page, timing
from benchmarks.budget import largest
from benchmarks.page import Row, Section

SETUP = harness.Setup(quick=True)
TINY = partial(models.perceptron, width=8, depth=1)


def write(path, topic, figure, met=True):
    section = Section([Row("a | b", "stock", figure, "at most 2x", met)], f"How {figure} was found.", ["| own |"])
    page.update(path, topic, section, "On some machine.")
    return path.read_text()


def test_a_topic_replaces_its_own_part_alone(tmp_path):
    first, last = TOPICS[0], TOPICS[-1]
    write(tmp_path / "a.md", last, "untouched")
    write(tmp_path / "a.md", first, "stale")
    updated = write(tmp_path / "a.md", first, "fresh")

    write(tmp_path / "b.md", first, "fresh")
    assert updated == write(tmp_path / "b.md", last, "untouched")
    assert (updated.count("stale"), updated.count("fresh"), updated.count("untouched")) == (0, 2, 2)
    assert updated.count("| own |") == updated.count("On some machine.") == 2


def test_what_is_written_by_hand_survives_a_run(tmp_path):
    path, by_hand = tmp_path / "page.md", "# Benchmarks\n\n## Missed targets\n\nA sentence.\n"
    path.write_text(by_hand)
    write(path, TOPICS[0], "stale")
    assert write(path, TOPICS[0], "fresh").startswith(f"{by_hand}\n## {TOPICS[0]}\n")


@pytest.mark.parametrize(("met", "verdict"), [(True, ": met"), (np.False_, ": **missed**"), (None, "")])
def test_a_row_gives_its_verdict(tmp_path, met, verdict):
    assert rf"| a \| b | stock | 3x | at most 2x{verdict} |" in write(tmp_path / "page.md", TOPICS[0], "3x", met)


def test_a_ratio_is_the_median_of_paired_rounds():
    times = timing.Times({"stock": np.array([1.0, 2.0, 3.0]), "ours": np.array([1.5, 9.0, 3.0])})
    assert times.ratio("ours", "stock") == 1.5
    assert times.row("", "ours", "stock", most=1.5).met
    assert not times.row("", "ours", "stock", most=1.4).met
    assert times.speed_up("", "stock", "ours", least=1.5).met
    assert not times.speed_up("", "stock", "ours", least=2).met


def test_a_row_gives_the_whole_run_beside_the_steady_ratio():
    rounds = {"stock": np.array([2.0, 2.0]), "ours": np.array([2.0, 2.0])}
    runs = {"stock": np.array([4.0, 2.0, 2.0]), "ours": np.array([11.0, 5.0, 2.0, 2.0])}
    assert timing.Times(rounds, runs).row("", "ours", "stock").measured.endswith("2.00x over 4 steps")


def test_the_gpu_check_ends_a_command_that_runs_out_of_time():
    assert gpu_check.run_for(0.2, "-c", "import time; time.sleep(60)") is None
    assert gpu_check.run_for(60, "-c", "raise SystemExit(3)") == 3


@pytest.mark.parametrize(
    ("checks", "lead", "timed"), [(False, 0, [1, 2, 3, 4]), (True, 0, [5, 6, 7, 9]), (True, 1, [5, 7, 9, 11])]
)
def test_only_steady_steps_are_timed(monkeypatch, checks, lead, timed):
    sent, clock = [], SimpleNamespace(now=0)
    monkeypatch.setattr(timing, "now", lambda _: clock.now)
    turns = timing._Turns(SimpleNamespace(send=sent.append, recv=lambda: lead), checks)
    for step in range(13):
        turns.on_train_batch_start(SimpleNamespace(global_step=step), SimpleNamespace(device=None))
        clock.now += step  # so a step's time is its number
    assert sent[1:5] == timed


@pytest.mark.parametrize("guess", [1, 37, 150])
def test_the_largest_size_is_found_from_any_guess(guess):
    assert largest(lambda size: size <= 37, guess) == 37


class TestChildren:
    def test_variants_take_turns_and_then_end(self):
        before = set(multiprocessing.active_children())
        variants = {"hand": partial(models.by_hand, TINY, 4, 2), "sliced": partial(models.sliced, TINY, 4, size=2)}
        times = timing.compare(SETUP, variants, rounds=2)
        assert {name: len(rounds) for name, rounds in times.rounds.items()} == {"hand": 2, "sliced": 2}
        assert {name: len(steps) for name, steps in times.runs.items()} == {"hand": 3, "sliced": 7}
        assert set(multiprocessing.active_children()) == before

    def test_an_error_comes_back_with_its_cause(self):
        with pytest.raises(ChildProcessError, match="ZeroDivisionError"):
            harness.call(SETUP, divmod, 1, 0)

    @pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads the resident set under glibc")
    def test_growth_is_that_of_the_tensors(self):
        used = memory.usage(SETUP, partial(models.stock, partial(models.perceptron, width=2048, depth=1), 2), steps=1)
        assert used.gradients == pytest.approx(16 * 2**20, rel=0.01)
        assert used.growth == pytest.approx(used.gradients, rel=0.2)
