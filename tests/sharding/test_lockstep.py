"""Real processes over gloo on loopback, against one process of stock Lightning."""

import pytest
import torch
from filelock import FileLock

from slicewise import GhostBatchNorm
from tests.processes import launch, torchrun
from tests.sharding import ranks
from tests.sharding.ranks import CASES
from tests.support import ROUNDING, distance, fit, needs

MODULE = "tests.sharding.ranks"
pytestmark = [
    needs("2.13"),
    pytest.mark.timeout(540),
]


def load(folder, name, count):
    return [torch.load(folder / f"{name}.{rank}") for rank in range(count)]


@pytest.fixture(scope="module")
def two(tmp_path_factory, worker_id):
    """What each of two ranks saw, by the name of the scenario. pytest-xdist's workers share one run."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "two ranks"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            code, text = launch(MODULE, folder, 2, seconds=480)
            assert code == 0, text[-3000:]
    return lambda name: load(folder, name, 2)


def one_process(name, step=None):
    case = CASES[name]
    module = ranks.Module(case)
    module.step = step or case.step
    ghost = [GhostBatchNorm(4)] if name == "ghost" else []
    return fit(module, ranks.joined(case), *ghost, **case.trainer)


def assert_update(seen, want, bound=ROUNDING, warned=()):
    for rank in seen:
        assert "error" not in rank, rank["traceback"]
        assert distance(rank["moved"], want.moved) < bound
    said = [warning for rank in seen for warning in rank["warnings"]]
    assert len(said) == len(warned), said
    assert all(words in warning for words, warning in zip(warned, said, strict=True))


def assert_routes(seen, *routes):
    """Require a route of each rank's last batch, both in its report and in the rows that a block saw."""
    for rank, route in zip(seen, routes, strict=True):
        last = rank["batches"][-1]
        assert last["route"] == route
        assert tuple(last["rows"][-len(last["sizes"]) :]) == last["sizes"]
        assert (len(last["sizes"]) == 1) == (route == "whole")


@pytest.mark.parametrize(
    ("name", "routes"),
    [
        ("whole", ("whole", "whole")),
        ("slices", ("slices", "slices")),
        ("decay, offloaded weights", ("slices", "slices")),
        ("some units", ("slices", "slices")),
        ("branches", ("slices", "slices")),
        ("branches, whole", ("whole", "whole")),
        ("features", ("slices", "slices")),
        ("nothing scored", ("slices", "slices")),
        ("skipped", ("whole", "whole")),
        ("clipped", ("slices", "slices")),
        ("deferred", ("slices", "slices")),
        ("deferred, own units", ("whole", "whole")),
        ("ghost", ("whole", "slices")),
        ("resumed", ("slices", "slices")),
        ("resumed from one file", ("slices", "slices")),
    ],
)
def test_ranks_with_unequal_batches_make_the_update_of_one_process(two, name, routes):
    assert_update(two(name), one_process(name))
    assert_routes(two(name), *routes)


def test_a_hook_may_call_the_module(two):
    assert_update(two("called by a hook"), one_process("called by a hook"))


def test_a_mean_needs_no_second_attempt(two):
    for name in ("whole", "slices", "decay, offloaded weights"):
        for rank in two(name):
            assert rank["batches"][-1]["rejected"] == ([] if name == "whole" else ["`size` is 3"])


def test_an_unchanged_module_is_sharded_by_its_blocks(two):
    assert two("whole")[0]["units"] == ["", "net.blocks.0", "net.blocks.1", "net.blocks.2"]
    assert two("some units")[0]["units"] == ["", "net.blocks.0", "net.blocks.1"]


def test_a_module_may_checkpoint_and_reuse_its_blocks_and_edit_their_outputs(two):
    assert_update(two("own checkpoints"), one_process("own checkpoints"))
    assert [rank["batches"][-1]["route"] for rank in two("own checkpoints")] == ["slices", "slices"]


@pytest.mark.parametrize("name", ["forward", "backward", "own units"])
def test_one_rank_runs_out_of_memory_and_nothing_is_lost(two, name):
    first, second = two(name)
    assert_update([first, second], one_process(name))
    assert_routes([first, second], "whole", "slices")
    assert max(second["batches"][-1]["sizes"]) <= 4
    assert "memory ran out" in second["batches"][0]["rejected"]
    if name != "forward":  # its gradients had reached the other rank
        assert "rank 1 had to start the batch again" in first["batches"][0]["rejected"]


def test_the_budget_counts_shards_and_gathered_blocks(two):
    assert_update(two("capped"), one_process("capped"))
    assert_routes(two("capped"), "slices", "slices")
    net = ranks.Module(CASES["capped"]).net
    for rank, seen in enumerate(two("capped")):
        shards = sum(part.nbytes for p in net.parameters() for part in p.chunk(2)[rank : rank + 1])
        block = sum(2 * p.chunk(2)[0].nbytes for p in net.blocks[0].parameters())
        memory = seen["batches"][-1]["memory"]
        assert memory["gradients"] == memory["optimizer state"] == shards
        assert memory["weights"] == shards + net.embed.weight.nbytes + 2 * block


def test_mixed_precision_is_passed_on(two):
    want = one_process("bfloat16")
    assert_update(two("bfloat16"), want, bound=0.05)
    assert distance(two("bfloat16")[0]["moved"], want.moved) > 1e-4
    assert_routes(two("bfloat16"), "slices", "slices")


def assert_averaged(seen, name, *warned):
    case = CASES[name]

    def averaged(m, words, labels):
        parts = zip(words.split(case.split), labels.split(case.split), strict=True)
        return sum(case.step(m, *part) for part in parts) / 2

    assert_update(seen, one_process(name, averaged), warned=["averaged, as in stock FSDP", *warned])


@pytest.mark.parametrize(
    ("name", "route"), [("summed", "slices"), ("two means", "counted slices"), ("over a square", "slices")]
)
def test_a_loss_that_is_not_one_mean_is_averaged_over_the_ranks(two, name, route):
    assert_averaged(two(name), name)
    assert_routes(two(name), route, route)


def test_a_loss_that_compares_samples_runs_whole_and_is_checkpointed_where_it_must_be(two):
    assert_averaged(two("contrastive, capped"), "contrastive, capped")
    last = two("contrastive, capped")[1]["batches"][-1]
    assert (last["route"], last["rows"][-1]) == ("whole", 7)
    assert last["checkpointed"]


@pytest.mark.parametrize("name", ["contrastive, above size", "batch norm"])
def test_above_size_its_blocks_run_in_slices(two, name):
    assert_averaged(two(name), name, *["Batch norm runs in slices"] * 2 * CASES[name].normed)
    last = two(name)[1]["batches"][-1]
    assert (last["route"], max(last["rows"])) == ("recompute", 3)


def test_the_tokens_of_one_sequence_or_several_are_sliced(two):
    assert_update(two("tokens"), one_process("tokens"))
    assert [rank["batches"][-1]["route"] for rank in two("tokens")] == ["recompute"] * 2


@pytest.mark.parametrize("name", ["checkpointed", "checkpointed around units"])
def test_blocks_are_replayed_with_their_weights_gathered(two, name):
    assert_update(two(name), one_process(name))
    for rank in two(name):
        last = rank["batches"][-1]
        assert len(last["checkpointed"]) == 3
        assert last["rows"][-2 * len(last["sizes"]) :] == [size for size in last["sizes"] for _ in range(2)]


def test_activations_are_offloaded(two):
    assert_update(two("offloaded"), one_process("offloaded"))
    assert_routes(two("offloaded"), "slices", "slices")
    assert all(rank["offloaded"] for rank in two("offloaded"))


def test_a_step_may_gather_from_the_other_ranks(two):
    want = one_process("gathered", ranks.contrastive)
    assert_update(two("gathered"), want)


def test_ranks_may_evaluate_different_numbers_of_batches(two):
    want = one_process("evaluated")
    assert_update(two("evaluated"), want)
    for rank, seen in enumerate(two("evaluated")):
        batches = ranks.of_rank(CASES["evaluated"], rank, 2)[: 2 - rank]
        with torch.no_grad():
            torch.testing.assert_close(seen["predictions"], [want.module(words) for words, _ in batches])
            losses = [float(ranks.tokens(want.module, *batch)) for batch in batches]
        assert seen["loss"] == pytest.approx(sum(losses) / len(losses))
        assert max(seen["predicted in"]) == 3


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("own error", "a fault of the step's own"),
        ("no room", "does not fit"),
        ("reaching inside", "outside the call of its block"),
        ("editing", "changes the weight `net.embed.weight`"),
        ("own backward", "a backward pass of its own"),
        ("communicating alone", "must call the same collectives"),
        ("uneven epochs", "different numbers of training batches"),
    ],
)
def test_a_rank_that_cannot_go_on_ends_the_job_with_its_reason_on_all(two, name, reason):
    for rank in two(name):
        assert reason in rank["error"], rank["traceback"]


@pytest.mark.slow
def test_three_ranks(tmp_path):
    names = ["slices", "branches"]
    code, text = launch(MODULE, tmp_path, 3, *names)
    assert code == 0, text[-3000:]
    for name in names:
        assert_update(load(tmp_path, name, 3), one_process(name))
    assert_routes(load(tmp_path, "slices", 3), "whole", "slices", "slices")


@pytest.mark.slow
def test_two_torchrun_nodes(tmp_path):
    codes, text = torchrun(MODULE, tmp_path, 2, "backward")
    assert codes == [0, 0], text[-3000:]
    assert_update(load(tmp_path, "backward", 2), one_process("backward"))
