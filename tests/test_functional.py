import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slicewise import SlicingError
from slicewise.functional import map_slices
from slicewise.memory.meter import Meter


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return nn.Linear(5, 5).double()


def assert_same_gradients(compute, *inputs):
    got, want = compute(lambda fn, *rows: map_slices(fn, *rows, size=4)), compute(lambda fn, *rows: fn(*rows))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(
        torch.autograd.grad(got.sin().sum(), inputs), torch.autograd.grad(want.sin().sum(), inputs)
    )


def test_gradients_reach_arguments_and_closed_over_tensors_that_depend_on_each_other(layer):
    x = torch.randn(10, 5, dtype=torch.float64, requires_grad=True)

    def compute(apply):
        z = layer(x)
        keys = z.tanh()
        return apply(
            lambda rows, ids: F.cross_entropy(layer(rows) @ keys.T + z[:, 0], ids, reduction="none"),
            z,
            torch.arange(10),
        )

    assert_same_gradients(compute, x, *layer.parameters())


def test_nested_calls(layer):
    x = torch.randn(10, 5, dtype=torch.float64)

    def compute(apply):
        z = layer(x)
        return apply(lambda rows: apply(lambda columns: (columns @ rows.T * z.mean()).exp(), z).sum(0), z)

    assert_same_gradients(compute, *layer.parameters())


def test_a_closure_whose_variables_a_loop_rebinds(layer):
    x = torch.randn(10, 5, dtype=torch.float64)

    def compute(apply):
        losses = []
        for temperature in (1.0, 3.0):
            z = layer(x * temperature)
            losses.append(apply(lambda rows: (rows @ z.T / temperature).logsumexp(1), z))  # noqa: B023
        return sum(losses)

    assert_same_gradients(compute, *layer.parameters())


def test_a_gradient_penalty(layer):
    x = torch.randn(10, 5, dtype=torch.float64, requires_grad=True)

    def compute(apply):
        z = layer(x)
        return torch.autograd.grad(apply(lambda rows: layer(rows).tanh(), z).pow(2).sum(), z, create_graph=True)[0]

    assert_same_gradients(compute, x, *layer.parameters())


def test_random_draws_are_replayed_and_the_generator_is_left_alone():
    x = torch.ones(50, requires_grad=True)
    out = map_slices(lambda rows: F.dropout(rows, 0.5), x, size=7)
    state = torch.get_rng_state()
    out.sum().backward()
    assert torch.equal(x.grad, out.detach())
    assert torch.equal(torch.get_rng_state(), state)


def test_one_slice_of_activations_is_held_at_a_time():
    z = torch.randn(1024, 4, requires_grad=True)
    with Meter(z.device) as meter:
        map_slices(lambda rows: (rows @ z.T).logsumexp(1), z, size=32).sum().backward()
    assert meter.peak < 1024 * 1024 * 4 / 4


def test_an_input_that_is_edited_before_backward_is_an_error(layer):
    x = torch.randn(10, 5, dtype=torch.float64)
    out = map_slices(layer, x, size=4)
    x.mul_(2)
    with pytest.raises(SlicingError, match="changed in place"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("arguments", "size", "message"),
    [
        ((torch.sin, torch.ones(4)), 0, "size"),
        ((torch.add, torch.ones(4), torch.ones(3)), 2, "4, 3"),
        ((torch.sum, torch.ones(4)), 2, 'reduction="none"'),
        ((torch.sin, [1.0]), 2, "tensors"),
    ],
)
def test_bad_arguments(arguments, size, message):
    with pytest.raises((ValueError, TypeError), match=message):
        map_slices(*arguments, size=size)


def test_the_gradients_of_many_slices_do_not_drown_in_bfloat16():
    weight = torch.ones((), dtype=torch.bfloat16, requires_grad=True)
    map_slices(lambda rows: rows * weight, torch.ones(320, dtype=torch.bfloat16), size=1).sum().backward()
    assert weight.grad == 320  # in bfloat16, 256 + 1 is 256


def test_an_output_that_the_next_slice_overwrites(layer):
    static = torch.empty(4, 5, dtype=torch.float64)  # as a CUDA graph has
    x = torch.randn(12, 5, dtype=torch.float64)
    assert_same_gradients(
        lambda apply: apply(lambda rows: static.detach().copy_(layer(rows)) if len(rows) == 4 else layer(rows), x),
        *layer.parameters(),
    )


def test_a_replay_has_the_default_dtype_of_its_forward_pass():
    x = torch.ones(4, dtype=torch.float64, requires_grad=True)
    torch.set_default_dtype(torch.float64)
    try:
        out = map_slices(lambda rows: rows * torch.full((2,), 0.1), x, size=2)
    finally:
        torch.set_default_dtype(torch.float32)
    out.sum().backward()
    assert x.grad.tolist() == [0.1] * 4


def test_a_closed_over_tensor_that_a_replay_does_not_use_is_an_error(layer):
    x = torch.randn(10, 5, dtype=torch.float64)
    scales = [layer.bias.exp()]
    out = map_slices(lambda rows: layer(rows) * scales[0], x, size=4)
    scales[0] = 1.0
    with pytest.raises(SlicingError, match="other tensors"):
        out.sum().backward()


def test_a_number_that_changes_before_backward_is_an_error(layer):
    layer.gain = 2.0
    out = map_slices(lambda rows: layer.gain * layer(rows), torch.randn(10, 5, dtype=torch.float64), size=4)
    layer.gain = 1.0
    with pytest.raises(SlicingError, match="other values"):
        out.sum().backward()
