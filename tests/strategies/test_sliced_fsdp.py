"""What the strategy does on one rank, and what it refuses. Several ranks are in tests/sharding/."""

import os

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate

from slicewise import DryRun, MicroBatch, SlicedFSDPStrategy, SlicingError, TruncatedBPTT
from tests.processes import free_port
from tests.sharding import ranks
from tests.support import ROUNDING, Net, distance, fit, make_trainer, needs, points, serve

pytestmark = needs("2.13")


@pytest.fixture(autouse=True)
def own_process_group():
    before = dict(os.environ)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), LOCAL_RANK="0")
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    os.environ.clear()
    os.environ.update(before)


def assert_as_stock(name, folder, accelerator):
    case = ranks.CASES[name]
    seen = ranks.run(case, folder, 1, accelerator=accelerator)
    want = fit(ranks.Module(case), ranks.joined(case), **case.trainer)
    assert distance(seen["moved"], want.moved) < ROUNDING
    assert seen["batches"][-1]["route"] == "slices"
    assert tuple(seen["batches"][-1]["rows"][-2:]) == seen["batches"][-1]["sizes"][-2:]


@pytest.mark.parametrize("name", ["backward", "decay, offloaded weights"])
def test_one_rank_makes_the_update_of_stock(tmp_path, name):
    assert_as_stock(name, tmp_path, "cpu")


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("name", ["backward", "clipped", "decay, offloaded weights", "evaluated"])
def test_one_rank_over_nccl(tmp_path, name):
    assert_as_stock(name, tmp_path, "cuda")
    assert "nccl" in torch.distributed.get_backend()


def test_the_strategy_has_a_name_and_adds_a_micro_batch():
    trainer = make_trainer(strategy="sliced_fsdp")
    trainer.fit(Net(), serve(points(4)))
    assert isinstance(trainer.strategy, SlicedFSDPStrategy)
    assert next(c for c in trainer.callbacks if isinstance(c, MicroBatch)).report.route == "whole"


def test_blocks_that_share_a_weight_stay_with_the_root_and_large_layers_are_units():
    module = ranks.Module(ranks.Case())
    module.net.blocks[2].outer.weight = module.net.blocks[0].outer.weight
    module.stack = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 2)).double()
    make_trainer(strategy="sliced_fsdp").fit(module, serve(ranks.joined(ranks.Case())[:1]))
    units = [name for name, layer in module.named_modules() if isinstance(layer, FSDPModule)]
    assert units == ["", "net.blocks.1", "stack.0"]
    assert module.net.blocks[2].outer.weight is module.net.blocks[0].outer.weight
    assert module.net.head.weight is module.net.embed.weight


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"tensor_parallel_size": 2}, SlicingError, "tensor parallelism"),
        ({"mixed_precision": "bf16"}, ValueError, "MixedPrecisionPolicy"),
        ({"cpu_offload": "yes"}, ValueError, "True, False"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, words):
    with pytest.raises(error, match=words):
        SlicedFSDPStrategy(**arguments)


class Configured(Net):
    def configure_model(self):
        self.configure(self)


class SecondOrder(Net):
    def backward(self, loss):
        loss.backward(create_graph=True)


def shard_one_layer(m):
    fully_shard(m.body[1], mesh=m.device_mesh["data_parallel"])


def shard_hybrid(m):
    fully_shard(m.body[1], mesh=m.device_mesh)


def divide_gradients(m):
    shard_one_layer(m)
    m.body[1].set_gradient_divide_factor(3)


def split_a_tensor(m):
    m.body[1].bias = nn.Parameter(DTensor.from_local(m.body[1].bias, m.device_mesh["tensor_parallel"], [Replicate()]))


def ignore_a_weight(m):
    fully_shard(m, mesh=m.device_mesh["data_parallel"], ignored_params={m.body[1].bias})


@pytest.mark.parametrize(
    ("build", "callbacks", "arguments", "words"),
    [
        (Net, [DryRun()], {}, "DryRun does not support sharded weights"),
        (Net, [TruncatedBPTT(2)], {}, "`TruncatedBPTT`. Remove it"),
        (Net, [], {"data_parallel_size": 2}, "`data_parallel_size` is 2"),
        (lambda: Net(automatic_optimization=False), [], {}, "manual optimization"),
        (lambda: Net(temperature=nn.Parameter(torch.ones(()))), [], {}, "`temperature` is a scalar"),
        (lambda: Net(None, nn.LazyLinear(12)), [], {}, "is lazy"),
        (lambda: Configured(configure=shard_hybrid), [], {}, "hybrid sharding"),
        (lambda: Configured(configure=divide_gradients), [], {}, "set_gradient_divide_factor"),
        (lambda: Configured(configure=split_a_tensor), [], {}, "tensor parallelism"),
        (lambda: Configured(configure=ignore_a_weight), [], {}, "`body.1.bias` is trained but not sharded"),
        (lambda: Configured(configure=shard_one_layer), [], {"mixed_precision": MixedPrecisionPolicy()}, "mp_policy"),
    ],
)
def test_what_cannot_work_is_refused_before_any_step(build, callbacks, arguments, words):
    module = build()
    with pytest.raises(SlicingError, match=words):
        make_trainer(*callbacks, strategy=SlicedFSDPStrategy(**arguments)).fit(module, serve(points(4)))
    assert module.gate.seen() == []


def test_a_backward_pass_that_needs_the_graph_is_refused_before_any_update():
    module = SecondOrder()
    with pytest.raises(SlicingError, match=r"create_graph.*into `training_step`"):
        make_trainer(strategy=SlicedFSDPStrategy()).fit(module, serve(points(4)))
    assert module.global_step == 0


def test_the_stock_strategy_points_to_this_one():
    trainer = make_trainer(MicroBatch(), strategy=ModelParallelStrategy())
    with pytest.raises(SlicingError, match="Use `SlicedFSDPStrategy`"):
        trainer.fit(Configured(configure=shard_one_layer), serve(points(4)))
