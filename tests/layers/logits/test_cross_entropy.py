import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from slicewise.layers.logits.cross_entropy import linear_cross_entropy

CLASSES = 23
EXACT = {"rtol": 1e-10, "atol": 1e-11}


def operands(shape=(3, 500), dtype=torch.float64, classes=CLASSES):
    torch.manual_seed(0)
    leaves = [torch.randn(s, dtype=dtype, requires_grad=True) for s in [(*shape, 6), (classes, 6), (classes,)]]
    return *leaves, torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.2, -100)


def stock(hidden, linear_weight, target, linear_bias=None, **options):
    logits = F.linear(hidden, linear_weight, linear_bias).view(-1, len(linear_weight))
    loss = F.cross_entropy(logits, target.view(logits.shape if target.is_floating_point() else -1), **options)
    return loss.view(hidden.shape[:-1]) if loss.ndim else loss


def outcome(loss, leaves):
    factors = torch.linspace(0.5, 2, loss.numel(), dtype=loss.dtype).view_as(loss)
    return loss, torch.autograd.grad(loss, leaves, factors)


def both(hidden, weight, bias, target, /, **options):
    leaves = [t for t in (hidden, weight, bias, target) if t is not None and t.requires_grad]
    return [
        outcome(f(hidden, weight, target, linear_bias=bias, **options), leaves) for f in (linear_cross_entropy, stock)
    ]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("shape", [(2, 3), (3, 500)])
def test_loss_and_gradients_are_those_of_torch(reduction, smoothing, weighted, soft, shape):
    hidden, weight, bias, target = operands(shape)
    if soft:
        target = torch.rand(*shape, CLASSES, dtype=torch.float64)
    weights = torch.arange(CLASSES, dtype=torch.float64) % 4 if weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing, "weight": weights}
    assert_close(*both(hidden, weight, bias, target, **options), **EXACT)


@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 4), (0,)])
def test_any_leading_dimensions(shape):
    assert_close(*both(*operands(shape), reduction="none"), **EXACT)


@pytest.mark.parametrize("frozen", range(3))
def test_frozen_operands(frozen):
    tensors = operands()
    tensors[frozen].requires_grad_(False)
    assert_close(*both(*tensors), **EXACT)


def test_a_real_class_can_be_ignored():
    hidden, weight, _, target = operands()
    assert_close(*both(hidden, weight, None, target.clamp(min=0), ignore_index=0), **EXACT)


def test_classes_can_be_masked_by_an_infinite_bias():
    hidden, weight, bias, target = operands()
    bias.data[0] = -torch.inf
    assert_close(*both(hidden, weight, bias, target.clamp(min=1)), **EXACT)


def test_soft_targets_get_their_gradient():
    hidden, weight, bias, _ = operands((2, 5))
    target = torch.rand(2, 5, CLASSES, dtype=torch.float64, requires_grad=True)
    assert_close(*both(hidden, weight, bias, target), **EXACT)


def test_a_weight_with_more_dimensions_scores_several_outputs():
    hidden, weight, target = torch.randn(4, 6), torch.randn(5, 3, 6), torch.randint(5, (4, 3))
    want = F.cross_entropy(torch.einsum("nf,cdf->ncd", hidden, weight), target)
    assert_close(linear_cross_entropy(hidden, weight, target), want)


@pytest.mark.parametrize("why", ["ignored", "weightless"])
def test_gradients_are_zero_when_nothing_is_scored(why):
    hidden, weight, bias, target = operands((5,))
    options = {"weight": torch.arange(CLASSES).double()} if why == "weightless" else {}
    loss = linear_cross_entropy(hidden, weight, target.fill_(0 if options else -100), linear_bias=bias, **options)
    assert loss.isnan()
    assert not any(g.any() for g in torch.autograd.grad(loss, (hidden, weight, bias)))


@pytest.mark.parametrize("rows", [5, 600])
def test_a_second_backward_gives_the_same_gradient(rows):
    hidden, weight, _, target = operands((rows,))
    loss = linear_cross_entropy(hidden, weight, target)
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    assert_close((weight.grad,), torch.autograd.grad(3 * stock(hidden, weight, target), weight), **EXACT)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives_with_a_tied_weight(reduction):
    _, weight, bias, target = operands((9,))

    def penalty(function):
        loss = function(weight[:9].tanh(), weight, target, linear_bias=bias, reduction=reduction).square().sum()
        (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
        return outcome(gradient.square().sum(), (weight, bias))

    assert_close(penalty(linear_cross_entropy), penalty(stock), **EXACT)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.0), (torch.float16, 2.0**16), (torch.float16, 1.0)])
def test_autocast_is_as_accurate_as_in_torch(dtype, factor):
    hidden, weight, bias, target = operands((1100,), torch.float32, classes=400)
    bias.data[200:] -= 14  # rare classes, whose gradients underflow in float16 unless they are scaled first
    target = target.clamp(max=199)
    (exact,) = torch.autograd.grad(stock(hidden, weight, target, bias), weight)

    def errors(function):
        with torch.autocast("cpu", dtype):
            loss = function(hidden, weight, target, linear_bias=bias)
        assert loss.dtype == torch.float32
        (gradient,) = torch.autograd.grad(loss * factor, weight)
        return (gradient / factor - exact).view(2, -1).norm(dim=1)

    assert (errors(linear_cross_entropy) <= 1.3 * errors(stock)).all()


def test_low_precision_operands_give_a_loss_of_their_dtype():
    hidden, weight, _, target = operands((40,), torch.bfloat16)
    assert_close(linear_cross_entropy(hidden, weight, target), stock(hidden, weight, target))


def test_only_one_chunk_of_logits_exists():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    hidden, weight, _, target = operands((5000,), classes=100)
    with Sizes():
        linear_cross_entropy(hidden, weight, target, label_smoothing=0.1).backward()
    assert max(sizes) <= 1024 * 100


def test_a_call_on_few_rows_holds_no_gradient_of_the_weight():
    hidden, weight, _, target = operands((2,))
    node = linear_cross_entropy(hidden, weight, target, reduction="sum").grad_fn.next_functions[0][0]
    assert node.gradients is None


def test_few_rows_are_projected_once_too():
    hidden, weight, _, target = operands((5,))
    with FlopCounterMode(display=False) as counter:
        torch.autograd.grad(linear_cross_entropy(hidden, weight.detach(), target), hidden)
    assert counter.get_total_flops() == 2 * (2 * (target >= 0).sum() * weight.numel())


def test_ignored_rows_cost_nothing_and_scored_ones_are_projected_once():
    hidden, weight, _, target = operands()
    weight.requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        linear_cross_entropy(hidden, weight, target).backward()
    assert counter.get_total_flops() == 2 * (2 * (target >= 0).sum() * weight.numel())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": "avg"}, "`reduction`"),
        ({"label_smoothing": 2.0}, "`label_smoothing`"),
        ({"linear_weight": torch.ones(CLASSES, 5)}, "features"),
        ({"linear_bias": torch.ones(1)}, "`linear_bias`"),
        ({"weight": torch.ones(2)}, "`weight`"),
        ({"target": torch.ones(3, 2).long()}, r"`target` must have shape \(2, 3\)"),
        ({"target": torch.ones(2, 3, CLASSES), "ignore_index": 0}, "`ignore_index`"),
    ],
)
def test_bad_arguments_are_named(options, message):
    hidden, weight, _, target = operands((2, 3))
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**{"input": hidden, "linear_weight": weight, "target": target, **options})


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_class_out_of_range_is_an_error(label):
    hidden, weight, _, target = operands((4,))
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        linear_cross_entropy(hidden, weight, target.fill_(label))
