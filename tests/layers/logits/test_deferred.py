import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from slicewise.errors import SlicingError
from slicewise.layers.logits.deferred import DeferredLogits, defer, projections_of

pytestmark = pytest.mark.filterwarnings("ignore:reduction. .mean. divides")

C = 11
ATTEMPTS = 80
EXACT = {"rtol": 1e-10, "atol": 1e-11, "equal_nan": True}


def run(use, deferred, dtype=torch.float64):
    """What `use(logits, labels, extra_bias)` returns, its gradients, and the operations that needed real logits."""
    torch.manual_seed(0)
    leaves = [torch.randn(s, dtype=dtype, requires_grad=True) for s in [(4, 6, 5), (C, 5), (C,), (C,)]]
    labels = torch.randint(C, (4, 6)).masked_fill(torch.rand(4, 6) < 0.3, -100)
    reported = []
    # With no workspace, chunks are as small as can be, and there are two.
    logits = defer(*leaves[:3], reported.append, workspace=0) if deferred else F.linear(*leaves[:3]).clone()
    result = use(logits, labels, leaves[3])
    gradients = None
    if result.requires_grad:
        factors = torch.linspace(1, 2, result.numel(), dtype=result.dtype).view(result.shape)
        gradients = torch.autograd.grad(result, leaves, factors, allow_unused=True)
    return (result.materialize() if isinstance(result, DeferredLogits) else result, gradients), reported


def check(use, tolerance=EXACT):
    got, reported = run(use, deferred=True)
    assert_close(got, run(use, deferred=False)[0], **tolerance)
    return reported


def ce(z, y, **options):
    return F.cross_entropy(z.reshape(-1, C), y.reshape(-1), **options)


def edit_seen_by_views_but_not_copies(z, y, b):
    view, copied = z[1:], z[:, 1:].contiguous()
    z.mul_(2)
    return ce(view, y[1:]) + ce(copied, y[:, 1:])


def selective_log_softmax(z, y, b):
    """As TRL writes it, in its branches for float32 and for half precision."""
    index = y.clamp(min=0)
    first = torch.gather(z, dim=-1, index=index.unsqueeze(-1)).squeeze(-1)
    first = first - torch.stack([torch.logsumexp(row, dim=-1) for row in z])
    rows = zip(z, index, strict=True)
    return first * torch.stack([F.log_softmax(row, dim=-1).gather(dim=-1, index=i[:, None])[:, 0] for row, i in rows])


def jensen_shannon(z, y, b):
    student, other = F.log_softmax(z / 2, dim=-1), F.log_softmax(teacher(z) / 2, dim=-1)
    mixture = torch.logsumexp(torch.stack([student + torch.tensor(0.3).log(), other + torch.tensor(0.7).log()]), dim=0)
    each = [F.kl_div(mixture, side, reduction="none", log_target=True) for side in (student, other)]
    return (0.3 * each[0] + 0.7 * each[1])[y != -100].sum() / (y != -100).sum()


def categorical(z, y, b):
    distribution = torch.distributions.Categorical(logits=z)
    return distribution.entropy() + distribution.log_prob(y.clamp(min=0))


def edit_of_some_rows(z, y, b):
    shifted = z[:, :-1]
    shifted /= b[0]
    shifted.masked_fill_(torch.arange(C) == 3, -30).tanh_()
    return shifted.log_softmax(-1).amax(-1).sum() + ce(z, y) + z[1:].mean()


def edit_of_a_teacher(z, y, b):
    other = teacher(z)
    with torch.no_grad():
        other.div_(2)
    other += z * b
    return ce(other, y)


def edit_of_a_mask(z, y, b):
    mask, center = -9 * torch.rand(4, 6, C).round(), b.detach().clone()
    masked = z + mask
    mask.zero_()
    loss = (masked - center).logsumexp(-1)
    center.zero_()
    return loss


def teacher(z):
    """The logits of another, frozen head, deferred if `z` is."""
    operands = torch.randn(4, 6, 3, dtype=z.dtype), torch.randn(C, 3, dtype=z.dtype), None
    with torch.no_grad():
        return defer(*operands, projections_of(z)[0].report) if isinstance(z, DeferredLogits) else F.linear(*operands)


def kl(reduction, log_target):
    def use(z, y, b):
        target = (torch.log_softmax if log_target else torch.softmax)(teacher(z) / 2, -1)
        loss = 4 * F.kl_div((z / 2).log_softmax(-1), target, reduction=reduction, log_target=log_target)
        return loss.sum(-1) if reduction == "none" else loss

    return use


def labels(y):
    return y.clamp(min=0)[..., None]


DEFERRED = {
    "view": lambda z, y, b: F.cross_entropy(z.view(-1, z.size(-1)), y.view(-1)),
    "shifted": lambda z, y, b: ce(z[..., :-1, :].contiguous(), y[..., 1:]),
    "transposed": lambda z, y, b: F.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "transposed copy": lambda z, y, b: F.cross_entropy(z.permute(1, 2, 0).contiguous()[1:, :, ::2], y.T[1:, ::2]),
    "masked": lambda z, y, b: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "empty mask": lambda z, y, b: ce(z[y > C].contiguous(), y[y > C], reduction="sum"),
    "indexed": lambda z, y, b: ce(z[[0, 0, 3], [1, 1, 2]], y[:3, 0]),
    "index_select": lambda z, y, b: ce(z.index_select(1, torch.tensor([5, 0])), y[:, :2]),
    "one row": lambda z, y, b: F.cross_entropy(z[1, 2], torch.tensor(3)),
    "unbound": lambda z, y, b: sum(ce(*pair, reduction="sum") for pair in zip(z, y, strict=True)),
    "options": lambda z, y, b: ce(z, y.clamp(min=0), weight=b.detach().abs(), ignore_index=0, label_smoothing=0.1),
    "soft": lambda z, y, b: F.cross_entropy(z.mT, torch.rand(4, C, 6, dtype=z.dtype)),
    "added bias": lambda z, y, b: ce(b + (z + b.view(1, 1, C)), y),
    "temperature": lambda z, y, b: ce(3 * (z + b) / 0.7, y),
    "nll": lambda z, y, b: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "detached": lambda z, y, b: ce(z.detach(), y) * ce(z.data, y) * ce(z, y),
    "new tensors": lambda z, y, b: z.new_zeros(()) + z.new_ones(2) + z.new_full((2,), 3) + z.new_tensor(4),
    "argmax": lambda z, y, b: z.detach().argmax(-1) + torch.argmax(z.mT, dim=1, keepdim=True)[:, 0],
    "max": lambda z, y, b: z.max(dim=-1).values + z.max(2)[1],
    "topk": lambda z, y, b: z.mT.topk(3, dim=1).values * z.topk(3).indices.mT,
    "materialize": lambda z, y, b: z[1:].mT + b[:, None],
    "materialize some classes": lambda z, y, b: z[..., 2:5],
    "z-loss": lambda z, y, b: ce(z, y) + z.logsumexp(-1).square().mean() + ce(z, y),
    "some classes": lambda z, y, b: F.cross_entropy(z[..., 1:].mT, y.clamp(max=C - 2)),
    "scaled log_softmax": lambda z, y, b: F.nll_loss((2 * z.log_softmax(2) + b).mT, y),
    "nll of logits": lambda z, y, b: F.nll_loss(z.mT, y),
    "learned temperature": lambda z, y, b: ce(z / b[0], y),
    "learned targets": lambda z, y, b: F.cross_entropy(z[0], b.softmax(0).expand(6, C)),
    "own targets": lambda z, y, b: F.cross_entropy(z[0], z[1].detach().softmax(-1)) + F.cross_entropy(z[2], z[3]),
    "bias on detached": lambda z, y, b: ce(z.detach() + b, y),
    "joined": lambda z, y, b: torch.cat([z, z[1:] + z[:1]]).logsumexp(-1),
    "ensemble": lambda z, y, b: ce(torch.stack([z, teacher(z)], 1).mean(1) + z.sum(0, keepdim=True), y),
    "log-probabilities": lambda z, y, b: z[:, :-1].log_softmax(-1).gather(2, labels(y)[:, 1:]).sum((1, 2)),
    "gather": lambda z, y, b: (z.mT * b[:, None] + y[:, None]).tanh().gather(1, labels(y).mT),
    "gather several": lambda z, y, b: z.gather(-1, teacher(z).topk(3).indices),
    "take_along_dim": lambda z, y, b: torch.take_along_dim(z.softmax(2), labels(y), dim=2),
    "index for each axis": lambda z, y, b: z.log_softmax(-1)[torch.arange(4)[:, None], range(6), y.clamp(min=-1)],
    "entropy": lambda z, y, b: z.logsumexp(-1) - torch.sum(z.softmax(-1) * z, axis=-1),
    "entropy of shifted": lambda z, y, b: -(z.softmax(-1)[:, 1:] * z.log_softmax(-1)[:, 1:]).mean(),
    "soft cap": lambda z, y, b: ce(torch.tanh(z / 3) * 3, y, weight=b.detach().abs(), label_smoothing=0.1),
    "soft cap in place": lambda z, y, b: ce(z.div_(3).tanh_() * 3, y, reduction="none"),
    "soft cap, nothing scored": lambda z, y, b: ce(z.tanh(), torch.full_like(y, -100)),
    "soft teacher": lambda z, y, b: F.cross_entropy(z.mT, teacher(z).softmax(-1).mT, b.detach().abs()),
    "real teacher": lambda z, y, b: F.kl_div(z[:, 1:], torch.rand(4, 6, C, dtype=z.dtype)[:, 1:], reduction="sum"),
    "real student": lambda z, y, b: F.kl_div(b.expand(4, 6, C), z.softmax(-1), reduction="batchmean"),
    "matching logits": lambda z, y, b: F.mse_loss(z, teacher(z)) + F.binary_cross_entropy_with_logits(z, z.sigmoid()),
    "masks": lambda z, y, b: (torch.where(y[..., None] > 0, z, 0.0) * (y[..., None] < 9).expand_as(z)).sum((0, 2)),
    "banned classes": lambda z, y, b: z.masked_fill(torch.arange(C) < 2, -torch.inf).logsumexp((1, 2), keepdim=True),
    "top-k filter": lambda z, y, b: z.masked_fill(z < z.topk(4).values[..., -1:], -torch.inf).softmax(-1).std(-1),
    "temperature for each token": lambda z, y, b: ce(z / (1 + b[:6, None].square()), y),
    "manual softmax": lambda z, y, b: (z - z.max(-1, keepdim=True).values).exp().sum(-1).log(),
    "checks": lambda z, y, b: z.isnan().any() + (z > 0).sum(-1) + z.detach().max() + z.isfinite().all(-1),
    **{f"kl {r} {log}": kl(r, log) for r in ("none", "sum", "mean", "batchmean") for log in (False, True)},
    **{
        use.__name__: use
        for use in [
            selective_log_softmax,
            jensen_shannon,
            categorical,
            edit_seen_by_views_but_not_copies,
            edit_of_some_rows,
            edit_of_a_teacher,
            edit_of_a_mask,
        ]
    },
}


@pytest.mark.parametrize("name", DEFERRED)
def test_usual_uses_need_no_real_logits(name):
    assert check(DEFERRED[name]) == []


@pytest.mark.parametrize("name", ["view", "z-loss", "gather", "log-probabilities", "soft cap", "kl batchmean False"])
def test_second_derivatives_and_a_second_backward(name):
    def use(z, y, b):
        loss = DEFERRED[name](z + b, y, b).sum()
        first, again = (torch.autograd.grad(loss, b, retain_graph=True)[0] for _ in range(2))
        return torch.autograd.grad(loss, b, create_graph=True)[0] * first * again

    assert check(use) == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", DEFERRED)
def test_usual_uses_need_no_real_logits_in_evaluation(name, mode):
    with mode():
        assert check(DEFERRED[name]) == []


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward):
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


def edit_through_views(z, y, b):
    z[..., 0] = -5
    z[1].add_(b)
    z.diagonal().mul_(2)
    z[:, 2:] /= 3
    return ce(Square.apply(z), y) + ce(z, y)


def edit_without_gradient(z, y, b):
    z.data.clamp_(-1, 1)
    return ce(z, y)


def edit_of_the_shape(z, y, b):
    z.transpose_(1, 2).unsqueeze_(0).squeeze_(0)
    return F.cross_entropy(z, y)


def edit_of_an_added_bias(z, y, b):
    b = b * 1
    z = z + b
    b.mul_(2)
    return ce(z, y)


def hook(z, y, b):
    shifted = z[:, 1:].contiguous()
    z.register_hook(lambda gradient: 2 * gradient)
    return ce(shifted, y[:, 1:])


def retained_gradient(z, y, b):
    z.retain_grad()
    ce(z, y).backward()
    return z.grad


def new_leaf(z, y, b):
    leaf = z.detach().requires_grad_()
    return torch.autograd.grad(ce(leaf, y), leaf)[0]


def detached_in_place(z, y, b):
    z.detach_().requires_grad = True
    ce(z, y).backward()
    return z.grad


def computed_in_inference_mode(z, y, b):
    with torch.inference_mode():
        z[1:].reshape(-1, C).exp()
    return ce(z.diagonal(0, 0, 1).T.square(), y[:, 0])


OTHER = {
    "classes mixed up": lambda z, y, b: F.cross_entropy(z.view(4, C, 6), y),
    "across time": lambda z, y, b: F.cross_entropy(z, torch.ones(4, C).long()) + z.argmax(1) + z.argmax(),
    "log_softmax across time": lambda z, y, b: F.nll_loss(z.log_softmax(1).mT, y),
    "mask over classes": lambda z, y, b: z[torch.rand(4, 6, C) < 0.5],
    "joined along classes": lambda z, y, b: torch.cat([z, z + z], -1),
    "joined with a plain tensor": lambda z, y, b: torch.cat([z, torch.ones(1, 6, C)]),
    "sorted": lambda z, y, b: z.softmax(-1).sort(-1).values.cumsum(-1) * z,
    "product": lambda z, y, b: (z / b[0]).tanh().softmax(-1) @ b,
    "largest of all": lambda z, y, b: z.clamp(max=1).max(),
    "gather across time": lambda z, y, b: z.gather(1, torch.ones(4, 2, C).long()),
    "edit of a plain tensor": lambda z, y, b: ce(torch.ones(4, 6, C, dtype=z.dtype).mul_(z), y),
    "edit by the result of a function": lambda z, y, b: ce(z[:].add_(Reverse.apply(z, torch.clone)), y) + ce(z, y),
    "edit through a detached view": lambda z, y, b: ce(z.detach().mul_(2), y) * ce(z, y),
    "function among the operands": lambda z, y, b: (Reverse.apply(z, torch.clone) * z).sum(-1),
    "long loop": lambda z, y, b: sum(z * i for i in range(150)).sum(-1),
    "checkpoint": lambda z, y, b: checkpoint(lambda z: z.log_softmax(-1).square().sum(-1), z, use_reentrant=False),
    "function": lambda z, y, b: ce(Square.apply(z), y),
    "function returning its input": lambda z, y, b: ce(Reverse.apply(z, lambda x: x), y),
    "function returning a view": lambda z, y, b: ce(Reverse.apply(z, lambda x: x.view_as(x)), y),
    "function returning a copy": lambda z, y, b: ce(Reverse.apply(z, torch.clone), y),
    "function marking its input dirty": lambda z, y, b: ce(Dirty.apply(z), y),
    "numpy": lambda z, y, b: torch.from_numpy(z.detach().cpu().numpy()) + torch.tensor(z.tolist(), dtype=z.dtype),
    "item": lambda z, y, b: torch.tensor(z[0, 1, 2].item() + float(f"{z[0, 0, 0]:.3f}")),
    "new tensor": lambda z, y, b: torch.tensor(z.detach().numpy()) + torch.zeros_like(z).copy_(z),
    **{
        use.__name__: use
        for use in [
            edit_through_views,
            edit_without_gradient,
            edit_of_the_shape,
            edit_of_an_added_bias,
            hook,
            retained_gradient,
            new_leaf,
            detached_in_place,
            computed_in_inference_mode,
        ]
    },
}


@pytest.mark.parametrize("name", OTHER)
def test_other_uses_compute_the_right_logits(name):
    assert check(OTHER[name])


@pytest.mark.parametrize("seed", range(2))
def test_random_chains_of_operations_match_plain_tensors(seed):
    def use(z, y, b):
        rng, seen = random.Random(f"{seed} {attempt}"), [z]
        for _ in range(rng.randrange(1, 7)):
            i, j = rng.randrange(z.ndim), rng.randrange(z.ndim)
            steps = [
                lambda z, i, j: z.transpose(i, j),
                lambda z, i, j: z.narrow(i, z.size(i) // 2, (z.size(i) + 1) // 2),
                lambda z, i, j: z.flatten(min(i, j), max(i, j)),
                lambda z, i, j: z.unsqueeze(i),
                lambda z, i, j: z.contiguous(),
                lambda z, i, j: z * 1.5,
                lambda z, i, j: z[::2],
                lambda z, i, j: z[[0, -1]],
                lambda z, i, j: z.expand(2, *z.shape).clone(),
            ]
            seen.append(z := rng.choice(steps)(z, i, j))
        if rng.random() < 0.2:
            rng.choice(seen).mul_(2)
        if C not in z.shape:
            return z
        z = z.movedim(z.shape.index(C), 0)[None]
        return F.cross_entropy(z, torch.randint(C, (1, *z.shape[2:])), reduction="none") + z.argmax(1)

    for attempt in range(50):  # noqa: B007  (seeds `use`)
        check(use)


def test_the_operation_that_needs_real_logits_is_named_once():
    assert check(lambda z, y, b: z.cumsum(-1) + z.flip(-1)) == ["cumsum"]


def test_random_expressions_match_plain_tensors():
    def use(z, y, b):
        rng, seen = random.Random(attempt), [z, teacher(z)]

        def other(z):
            return rng.choice(
                [t for t in seen if t.shape == z.shape] + [b[0], torch.rand(z.shape[-1]), z.amax(-1, True)]
            )

        def edit(z):
            with torch.set_grad_enabled(rng.random() < 0.8):
                rng.choice([z, z[1:], z.mT, z.detach(), z[..., 1:]]).mul_(0.7)
            return z

        steps = [
            lambda z: z + other(z),
            lambda z: other(z) - z,
            lambda z: z.clone() * other(z).clone(),
            lambda z: z.clone().add_(other(z)),
            lambda z: z.clone().sin(),
            lambda z: z.log_softmax(rng.choice([-1, -1, 0])).clone(),
            lambda z: z.detach(),
            lambda z: z.transpose(0, 1),
            lambda z: z.mT.contiguous().mT,
            lambda z: z[:, : max(1, z.size(1) - 1)],
            lambda z: z[[0, -1, 0]],
            lambda z: z[..., 1:] if z.size(-1) > 3 else z,
            lambda z: torch.cat([z, z * 2], rng.randrange(2)),
            lambda z: Reverse.apply(z, torch.clone),
            lambda z: z.unflatten(1, (1, -1)).sum(1),
        ]
        for _ in range(rng.randrange(2, 9)):
            z = rng.choice(seen[-3:] + seen[:1])
            seen.append(edit(z) if rng.random() < 0.15 else rng.choice(steps)(z))
        index = [torch.randint(t.size(-1), (*t.shape[:-1], 1)) for t in seen]
        ends = [
            lambda z, i: z.gather(-1, i).square().sum(),
            lambda z, i: z.logsumexp(-1).square().sum(),
            lambda z, i: F.cross_entropy(z.mT, i[..., 0], ignore_index=1, reduction="sum"),
            lambda z, i: F.mse_loss(z, z.flip(-1) if rng.random() < 0.1 else torch.rand(z.shape, dtype=z.dtype)),
        ]
        return sum(rng.choice(ends)(*pair) for pair in zip(seen, index, strict=True))

    compared = deferred = 0
    for attempt in range(ATTEMPTS):  # noqa: B007  (seeds `use`)
        try:
            run(use, deferred=False)
        except RuntimeError:
            continue  # autograd forbids this edit
        compared, deferred = compared + 1, deferred + (not check(use))
    assert compared > ATTEMPTS / 2
    assert deferred > ATTEMPTS / 4


def test_saved_tensor_hooks_see_no_logits_and_edits_are_still_caught():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        for name in ("kl batchmean False", "soft cap", "jensen_shannon"):
            assert run(DEFERRED[name], deferred=True)[1] == []
        assert max(shape.numel() for shape in saved) < 4 * 6 * C / 2
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            run(lambda z, y, b: z.exp().mul_(2).cumsum(-1), deferred=True)


@pytest.mark.parametrize("edit", [lambda weight: weight.data.mul_(2), lambda weight: weight.mul_(2)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_teacher_may_be_updated_between_the_loss_and_backward(edit, mode):
    def use(z, y, b):
        operands = torch.randn(4, 6, 3, dtype=z.dtype), torch.randn(C, 3, dtype=z.dtype), None
        with mode():
            other = defer(*operands, print) if isinstance(z, DeferredLogits) else F.linear(*operands)
        loss = (other.softmax(-1) * z.log_softmax(-1)).sum(-1)
        edit(operands[1])
        return loss

    assert check(use) == []


def test_a_cast_to_float_stays_deferred():
    assert check(lambda z, y, b: ce(z.float().to("cpu"), y), {"rtol": 1e-5, "atol": 1e-6}) == []


def test_metrics_see_the_right_values():
    def accuracy(z, y, b):
        return torchmetrics.Accuracy("multiclass", num_classes=C, ignore_index=-100)(z.transpose(1, 2), y)

    assert check(accuracy) == []
    check(lambda z, y, b: torchmetrics.text.Perplexity(ignore_index=-100)(z, y))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda z: pickle.loads(pickle.dumps(z))])
def test_copies_and_pickles_are_plain_tensors(duplicate):
    check(lambda z, y, b: duplicate(z.detach()))


def test_materialized_logits_are_plain_and_can_be_edited():
    def use(z, y, b):
        real = z.materialize() if isinstance(z, DeferredLogits) else z.clone()
        assert type(real) is torch.Tensor
        return ce(real.mul_(2), y) + ce(z, y)

    assert check(use) == []


@pytest.mark.parametrize(
    "ask", [lambda loss, z: torch.autograd.grad(loss, z, allow_unused=True), lambda loss, z: z.retain_grad()]
)
def test_asking_too_late_for_the_gradient_at_the_logits_is_an_error(ask):
    with pytest.raises(SlicingError, match="before computing the loss"):
        run(lambda z, y, b: ask(ce(z, y), z), deferred=True)


def test_wrong_targets_raise_the_error_of_torch():
    with pytest.raises(ValueError, match="batch_size"):
        run(lambda z, y, b: ce(z, y[1:]), deferred=True)


def test_editing_the_hidden_states_later_changes_nothing():
    hidden, weight = torch.randn(3, 5), torch.randn(C, 5)
    want, logits = F.linear(hidden, weight), defer(hidden, weight, None, print)
    hidden.zero_()
    assert_close(logits.materialize(), want)


def test_editing_the_weight_before_the_logits_are_used_is_an_error():
    weight = torch.randn(C, 5)
    logits = defer(torch.randn(3, 5), weight, None, lambda operation: None)
    weight.zero_()
    with pytest.raises(SlicingError, match="changed in place"):
        F.cross_entropy(logits, torch.ones(3).long())


@pytest.mark.parametrize("at_head", [False, True])
@pytest.mark.parametrize("at_loss", [False, True])
def test_autocast_counts_where_the_head_was_called(at_head, at_loss):
    torch.manual_seed(0)
    hidden, weight, labels = torch.randn(9, 5), torch.randn(C, 5, requires_grad=True), torch.randint(C, (9,))

    def outcome(linear):
        with torch.autocast("cpu", enabled=at_head):
            logits = linear(hidden, weight)
        with torch.autocast("cpu", enabled=at_loss):
            loss, other = F.cross_entropy(logits, labels), logits.exp()
        return other, loss, torch.autograd.grad(loss, weight)[0]

    got, want = outcome(lambda *operands: defer(*operands, None, lambda operation: None)), outcome(F.linear)
    assert_close(got[0], want[0], rtol=0, atol=0)
    for ours, theirs in zip(got[1:], want[1:], strict=True):
        assert_close(ours, theirs, **({"rtol": 0.02, "atol": 0.005} if at_head else {}))
