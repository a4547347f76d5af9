"""Trials and meters, one inside the other and on unusual tensors and operators."""

import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from slicewise.memory.meter import Meter, OverBudget
from slicewise.state.compare import Sketch, close
from slicewise.state.snapshot import Snapshot
from slicewise.state.trial import trial

CPU = torch.device("cpu")


def test_nested_interceptors_share_one_mode_and_all_see_each_operation():
    with trial(Snapshot(None), CPU, repeatable=True), Meter(CPU) as outer:
        with Meter(CPU) as inner:
            assert len(_get_current_dispatch_mode_stack()) == 1
            kept = F.dropout(torch.ones(1000), 0.5)
        with pytest.raises(OverBudget), Meter(CPU, limit=100):
            torch.ones(1000)
        more = torch.ones(500)
    assert _get_current_dispatch_mode_stack() == []
    assert kept.unique().numel() == 1
    assert min(inner.peak, outer.peak) >= kept.nbytes
    assert outer.level - inner.level == more.nbytes


def test_a_workspace_is_counted_every_time():
    images, kernel = torch.ones(1, 8, 64, 64, dtype=torch.float64), torch.ones(1, 8, 3, 3, dtype=torch.float64)
    with Meter(CPU) as meter:
        for _ in range(3):
            F.conv2d(images, kernel)
            images + images
    assert meter.trace == meter.trace[:2] * 3
    assert meter.trace[0] > 8 * images.nbytes
    assert meter.trace[1] == images.nbytes


class Tagged(torch.Tensor):
    """Like MONAI's `MetaTensor`, it refuses what would lose the tags of its samples."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__ or func is torch.cat:
            raise ValueError("no tags")
        return super().__torch_function__(func, types, args, kwargs or {})


def test_a_tensor_subclass_passes_through():
    batch, sketch = torch.ones(200, 100).as_subclass(Tagged), Sketch()
    with trial(Snapshot(None, batch), CPU), Meter(CPU) as meter:
        sketch.add(0, batch.mul_(2) + 1)
    assert batch.sum() == batch.numel()
    assert meter.peak >= batch.nbytes
    assert sketch.take(1).any()
    assert close(batch, batch + 0, 0)


@pytest.mark.filterwarnings("ignore")
def test_a_higher_order_operator_passes_through():
    heads = torch.randn(2, 1, 16, 8)
    with trial(Snapshot(None), CPU, repeatable=True), Meter(CPU) as meter:
        attended = flex_attention(heads, heads, heads)
    torch.testing.assert_close(attended, F.scaled_dot_product_attention(heads, heads, heads))
    assert meter.peak >= 2 * 16 * 16 * 4  # the scores


@pytest.mark.parametrize("moment", [gc.disable, torch.autograd._enable_profiler_legacy])
def test_an_interrupt_leaves_the_collector_on_and_the_profiler_off(moment):
    def interrupt(frame, event, function):
        if event == "c_return" and function is moment:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), Meter(CPU):
            torch.ones(1)
    finally:
        sys.setprofile(None)
    assert gc.isenabled()
    assert not torch.autograd._profiler_enabled()


def test_freeing_a_tensor_runs_no_python_in_which_an_interrupt_would_be_lost():
    calls = []
    with Meter(CPU) as meter:
        tensor = torch.ones(10)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    del tensor
    sys.setprofile(None)
    assert (calls, meter.level) == ([], 0)


def test_sketches_add_up_as_gradients_do_and_tell_them_apart():
    shapes = [(), (0,), (5,), (5,), (64, 65), *[(60, 60)] * 12]
    first, second = ([torch.randn(shape, dtype=torch.float64) for shape in shapes] for _ in range(2))

    def sketched(*sets):
        sketch = Sketch()
        for gradients in sets:
            for position, gradient in enumerate(gradients):
                sketch.add(position, gradient)
        return sketch.take(len(shapes)).view(len(shapes), -1)

    torch.testing.assert_close(sketched(first, second), sketched(list(map(torch.add, first, second))))
    differs = (sketched(first) != sketched([*first[:3], second[3], *first[4:]])).any(1)
    assert differs.nonzero().flatten().tolist() == [3]


def test_a_trial_undoes_the_renormalising_of_an_embedding():
    table = nn.Embedding(10, 4, max_norm=0.1)
    before = table.weight.detach().clone()
    with trial(Snapshot(table), CPU):
        table(torch.tensor([1, 2])).sum().backward()
    assert torch.equal(table.weight, before)
