"""The rules, on inputs that torch's own tests have chosen and on the forms that a GPU runs."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from slicewise.proof import views
from slicewise.proof.call import RULES
from slicewise.proof.roles import Mixed, Split
from tests.processes import launch
from tests.proof.parts import tensors_of, traced

aten = torch.ops.aten


def swept(samples, choices, every):
    code, text = launch("tests.proof.operators", samples, choices, every, seconds=1700)
    assert code == 0, text[-2000:]
    found = json.loads(text.splitlines()[-1])
    assert not found["faults"], "\n".join(f"{name}: {what}" for name, what in found["faults"].items())
    return {form: len(names) for form, names in found["followed"].items()}


def test_parts_give_the_whole_on_a_sample_of_every_third_operator():
    followed = swept(samples=1, choices=2, every=3)
    assert followed["forward: split"] > 100
    assert followed["forward: total"] > 7
    assert followed["in place: split"] > 22
    assert followed["loss: total"] > 80
    assert followed["gradients: split"] > 70


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_parts_give_the_whole_on_many_samples_of_each_operator():
    followed = swept(samples=30, choices=10, every=1)
    assert followed["forward: split"] > 480
    assert followed["forward: total"] > 65


def test_each_name_in_the_tables_is_an_operator():
    names = {name for name in RULES if f"{name}_" in RULES} | views.RESHAPES | views.CUTS
    assert sorted(name for name in names if not hasattr(aten, name)) == []


# No other size is 11 or 13. Each form takes the number of samples, and gives an operator and its arguments.


def meta(*sizes, dtype=torch.float32):
    return torch.empty(sizes, device="meta", dtype=dtype)


def attention(name, *options, bias=None):
    def form(n):
        inputs = [meta(n, 2, 16, 8, dtype=torch.float16) for _ in range(3)]
        biases = [] if bias is None else [meta(n, 2, 16, 16, dtype=torch.float16) if bias else None]
        return getattr(aten, f"_scaled_dot_product_{name}_attention"), *inputs, *biases, *options

    return form


def recurrent(mode, batch_first):
    def form(n):
        x, gates = meta(n, 7, 4) if batch_first else meta(7, n, 4), 4 if mode == 2 else 3
        weights = [meta(gates * 6, 4), meta(gates * 6, 6)]
        states = meta(1, n, 6), meta(1, n, 6) if mode == 2 else None
        return (
            aten._cudnn_rnn,
            x,
            weights,
            2,
            meta(240),
            *states,
            mode,
            6,
            0,
            1,
            batch_first,
            0.0,
            True,
            False,
            [],
            None,
        )

    return form


def batch_norm(training):
    return lambda n: (aten.cudnn_batch_norm, meta(n, 4, 5, 5), *(meta(4) for _ in range(4)), training, 0.1, 1e-5)


def ctc(n):
    lengths = [meta(n, dtype=torch.int32) for _ in range(2)]
    return aten._cudnn_ctc_loss.Tensor, meta(9, n, 5), meta(2 * n, dtype=torch.int32), *lengths, 0, True, False


def instance_norm(n):
    return aten.cudnn_batch_norm, meta(1, 4 * n, 5), meta(4 * n), meta(4 * n), None, None, True, 0.1, 1e-5


GPU_FORMS = {  # and how many results the step may go on with
    "flash attention": (attention("flash"), 2),
    "efficient attention": (attention("efficient", True, bias=False), 2),
    "efficient attention with a bias": (attention("efficient", True, bias=True), 2),
    "cudnn attention": (attention("cudnn", True, bias=True), 2),
    "lstm": (recurrent(2, batch_first=False), 3),
    "lstm with the batch first": (recurrent(2, batch_first=True), 3),
    "gru": (recurrent(3, batch_first=False), 2),
    "lstm cell": (lambda n: (aten._thnn_fused_lstm_cell, meta(n, 24), meta(n, 24), meta(n, 6), meta(24), meta(24)), 2),
    "gru cell": (lambda n: (aten._thnn_fused_gru_cell, meta(n, 18), meta(n, 18), meta(n, 6), meta(18), meta(18)), 1),
    "frozen batch norm": (batch_norm(training=False), 1),
    "batch norm": (batch_norm(training=True), 0),
    "instance norm": (instance_norm, 1),
    "dropout": (lambda n: (aten.native_dropout, meta(7, n, 4), 0.5, True), 2),
    "rms norm": (lambda n: (aten._fused_rms_norm, meta(7, n, 4), [4], meta(4), 1e-5), 2),
    "grid sampler": (lambda n: (aten.cudnn_grid_sampler, meta(n, 3, 5, 5), meta(n, 4, 4, 2)), 1),
    "affine grid": (lambda n: (aten.cudnn_affine_grid_generator, meta(n, 2, 3), n, 3, 5, 5), 1),
    "ctc": (ctc, 1),
}


class ShapesOfKernels(TorchDispatchMode):
    """Stands in for the kernels that torch has no meta form of, with the shapes that their C++ gives."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name == "_thnn_fused_gru_cell":
            return meta(*args[2].shape), meta(len(args[2]), 5 * args[2].shape[1])
        if name == "_cudnn_ctc_loss":
            return meta(args[0].shape[1]), meta(*args[0].shape)
        if name == "cudnn_grid_sampler":
            return meta(*args[0].shape[:2], *args[1].shape[1:3])
        if name == "cudnn_affine_grid_generator":
            return meta(args[1], args[3], args[4], 2)
        return func(*args, **(kwargs or {}))


def growing_axis(small, large):
    return next((Split(dim) for dim, size in enumerate(small.shape) if size != large.shape[dim]), None)


@pytest.mark.parametrize(("form", "followed"), GPU_FORMS.values(), ids=GPU_FORMS)
def test_the_results_of_a_gpu_kernel_have_the_rows_on_the_axis_that_grows(form, followed):
    (operator, *arguments), (_, *larger) = form(11), form(13)
    inputs = tensors_of(arguments)
    roles = list(map(growing_axis, inputs, tensors_of(larger)))

    def call(*given):
        own = iter(given)
        return operator(*tree_map(lambda leaf: next(own) if isinstance(leaf, torch.Tensor) else leaf, arguments))

    with ShapesOfKernels():
        part, wanted = traced(call, inputs, roles, 11), tensors_of(operator(*larger))
    assert not any(isinstance(role, Mixed) for role in part.roles[:followed])
    assert followed or isinstance(part.roles[0], Mixed)
    for result, other, role in zip(part.results, wanted, part.roles, strict=True):
        assert isinstance(role, Mixed) or (role is not None and role == growing_axis(result, other))
