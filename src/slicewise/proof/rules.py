"""How the rows of samples pass through each family of operations. An operator without a rule cannot be followed."""

import math

import torch
from torch import Tensor

from slicewise.proof import indexing  # noqa: F401 (it adds its rules)
from slicewise.proof.call import RULES, Answer, Call, CountsRows, Mixes, Reduced, Rule, axes, rule
from slicewise.proof.roles import Split
from slicewise.state.operations import Operation

_NONE, _MEAN = 0, 1  # torch's codes for `reduction`


def rule_for(operation: Operation) -> Rule | None:
    """The rule of an operator."""
    if not operation.is_aten:
        return None
    return RULES.get(operation.name) or (pointwise if operation.pointwise else None)


# Element by element


@rule(
    """where masked_fill copy fill zero complex polar floor_divide rsub __and__ __or__ __xor__ __iand__ __ior__ __ixor__
    hardtanh hardswish hardsigmoid softplus elu celu gelu leaky_relu mish threshold softshrink hardshrink _prelu_kernel
    log_sigmoid_forward rrelu_with_noise _conj_physical native_dropout bernoulli uniform normal random exponential
    log_normal cauchy geometric poisson binomial _standard_gamma
    elu_backward gelu_backward hardtanh_backward leaky_relu_backward mish_backward softplus_backward
    hardswish_backward hardsigmoid_backward native_dropout_backward"""
)
def pointwise(call: Call) -> Split:
    """All inputs are broadcast to the result."""
    return call.aligned(call.tensors, call.out.shape)


@rule("clone _to_copy _pin_memory", takes_indices=True)
def _copy(call: Call) -> Answer:
    role = pointwise(call)
    if role.target is not None and call.out.dtype not in (torch.int32, torch.int64):
        raise Mixes("uses the position of a sample in the batch")
    return role


@rule("zeros_like ones_like full_like empty_like rand_like randn_like randint_like", takes_indices=True)
def _like(call: Call) -> Answer:
    return pointwise(call).plain()


@rule("eq ne", takes_indices=True)
def _equality(call: Call) -> Answer:
    """Two indices into the same rows are equal in the whole if they are in a slice."""
    roles = [call.split(call[0]), call.split(call[1])]
    if len({role and role.target for role in roles}) > 1:
        raise Mixes("uses the position of a sample in the batch")
    return pointwise(call).plain()


@rule("isin bucketize searchsorted")
def _look_up(call: Call) -> Answer:
    """Each element is looked up in one shared table."""
    elements = call["elements"] if call.operation.name == "isin" else call["self"]
    if call.operation.name == "searchsorted" and call[0].ndim > 1:
        return _along(call)
    call.only(elements)
    return call.aligned([elements], call.out.shape)


# Reductions

_REDUCTIONS = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), "sum"),
    **dict.fromkeys(("amax", "max", "any", "_is_any_true"), "max"),
    **dict.fromkeys(("amin", "min", "all", "_is_all_true"), "min"),
    "mean": "mean",
}
_BY_ELEMENT = (
    "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss"
)
_BY_ROW = "nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward"
_LOSSES = frozenset(f"{_BY_ELEMENT} {_BY_ROW}".split())


def is_reduction(call: Call) -> bool:
    """Whether an operation's results on parts of what it reduces give its result on the whole."""
    name = call.operation.name
    if name in _LOSSES:
        return bool(call["reduction"] != _NONE)
    return name == "dot" or (name in _REDUCTIONS and len(call.tensors) == 1)


def reduction_of(call: Call, results: list[Tensor]) -> Reduced:
    """How they do."""
    name, first = call.operation.name, call.tensors[0]
    if name in _REDUCTIONS:
        return Reduced(_REDUCTIONS[name], first.numel() // max(call.out.numel(), 1))
    if call["reduction"] != _MEAN:
        return Reduced("sum")
    if name.startswith("nll_loss"):
        weight = results[1].clone()
        results[1].masked_fill_(weight == 0, 1)  # backward divides by it, also in a slice with nothing to score
        return Reduced("mean", weight)
    if name in _BY_ROW.split():
        return Reduced("mean", math.prod(first.shape[:-1]))
    return Reduced("mean", math.prod(torch.broadcast_shapes(call[0].shape, call[1].shape)))


REDUCES = Reduced("")
"""A rule's answer for an operation that reduces the samples in the way that `reduction_of` gives."""


@rule(" ".join(_REDUCTIONS), takes_indices=True)
@rule("prod var std var_mean std_mean logsumexp argmax argmin linalg_vector_norm norm median nanmedian kthvalue mode")
@rule("aminmax")
def _reduction(call: Call) -> Answer:
    if any(role and role.target is not None for role in map(call.split, call.tensors)):
        counts = call.operation.name == "max" and len(call.tensors) == 1 and not call.out.ndim
        raise (CountsRows if counts else Mixes)("uses the position of a sample in the batch")
    if len(call.tensors) > 1:  # `max(a, b)`
        return pointwise(call)
    role, over = call.aligned(call.tensors, call[0].shape), axes(call["dim"], call[0].ndim)
    if call["dim"] == [] and call.operation.name in ("any", "all"):  # these alone take that for no axis
        return role
    if role.dim not in over:
        return role if call["keepdim"] else role.at(role.dim - sum(dim < role.dim for dim in over))
    if call.operation.name not in _REDUCTIONS:
        raise Mixes("takes a statistic of the batch that does not follow from sums")
    return REDUCES


@rule("bincount")
def _histogram(call: Call) -> Answer:
    call.aligned(call.tensors, call[0].shape)
    return Reduced("sum")


@rule(_BY_ELEMENT)
def _loss_by_element(call: Call) -> Answer:
    role = call.aligned(call.tensors, torch.broadcast_shapes(call[0].shape, call[1].shape))
    return role if call["reduction"] == _NONE else REDUCES


@rule(_BY_ROW)
def _loss_by_row(call: Call) -> Answer:
    """The classes are on the second axis of the scores, and on none of the targets'."""
    scores, targets = call[0], call[1]
    call.only(scores, targets)
    role = call.split(scores)
    if role is None or role.dim == 1 or scores.ndim == 1:
        raise Mixes("takes samples for classes")
    dim = role.dim - (role.dim > 1)
    call.agreed([(scores, role.dim), (targets, dim)])
    return [role.at(dim), None] if call["reduction"] == _NONE else REDUCES


@rule("_ctc_loss _cudnn_ctc_loss")
def _ctc(call: Call) -> Answer:
    """Time comes first in the scores. Lengths in Python would differ between slices, which rules those out."""
    targets = call[1]
    by_sample = call.tensors[1:] if targets.ndim > 1 else call.tensors[2:]
    role = call.agreed([(call[0], 1), *((tensor, 0) for tensor in by_sample)])
    flat = call.split(targets)  # those of all samples, one after the other
    if targets.ndim == 1 and (flat is None or flat.order != 1 or role.order != 1):
        raise Mixes("takes the targets of all samples in one row")
    return [role.at(0), None]


# Along an axis


@rule(
    """_softmax _safe_softmax _log_softmax cumsum cumprod logcumsumexp cummax cummin sort topk flip roll glu
    _fft_r2c _fft_c2c _fft_c2r _softmax_backward_data _log_softmax_backward_data multinomial _sample_dirichlet"""
)
def _along(call: Call) -> Split:
    role = call.aligned(call.tensors[:1], call.tensors[0].shape)
    call.agreed((tensor, role.dim) for tensor in call.tensors)
    named = next((call[name] for name in ("dim", "dims") if name in call.operation.arguments), -1)
    if role.dim in axes(named, call.tensors[0].ndim):
        raise Mixes("runs along the samples")
    return role


@rule("cat", takes_indices=True)
def _cat(call: Call) -> Answer:
    tensors = [tensor for tensor in call.tensors if tensor.shape != (0,) or call.split(tensor)]  # torch skips those
    roles = [call.split(tensor) for tensor in tensors]
    first = _same_target(roles)
    if first.dim != call["dim"] % call.out.ndim:
        return call.agreed((tensor, first.dim) for tensor in tensors)
    if any(role is None or role.dim != first.dim for role in roles):
        raise Mixes("adds other rows to those of the samples")
    pieces = tuple((role.order, tensor.shape[role.dim]) for role, tensor in zip(roles, tensors, strict=True) if role)
    orders = [order for order, _ in pieces if isinstance(order, int)]
    regular = (
        len(orders) == len(pieces) and len({length / k for k, (_, length) in zip(orders, pieces, strict=True)}) == 1
    )
    selected = any(role and role.selected for role in roles)
    return Split(first.dim, sum(orders) if regular else pieces, first.target, selected)


@rule("stack", takes_indices=True)
def _stack(call: Call) -> Answer:
    first = _same_target([call.split(tensor) for tensor in call.tensors])
    call.agreed((tensor, first.dim) for tensor in call.tensors)
    return first.at(first.dim + (call["dim"] % call.out.ndim <= first.dim))


def _same_target(roles: list[Split | None]) -> Split:
    if len({role and role.target for role in roles}) > 1:
        raise Mixes("uses the position of a sample in the batch")
    return next(role for role in roles if role)


@rule("repeat", takes_indices=True)
def _repeat(call: Call) -> Answer:
    role = call.aligned(call.tensors, call[0].shape)
    dim = role.dim + call.out.ndim - call[0].ndim
    times = call["repeats"][dim]
    if times == 1:
        return role.at(dim)
    return role._replace(dim=dim, order=role.order * times if isinstance(role.order, int) else (role.order, times))


@rule("constant_pad_nd")
def _pad(call: Call) -> Answer:
    role = call.aligned(call.tensors, call[0].shape)
    start = 2 * (call[0].ndim - 1 - role.dim)
    if any(call["pad"][start : start + 2]):
        raise Mixes("adds other rows to those of the samples")
    return role


# Operators that work on their last axes, and treat all others as a batch

_LAST_AXES = {
    1: "reflection_pad1d replication_pad1d upsample_nearest1d upsample_linear1d _upsample_nearest_exact1d",
    2: """triu tril reflection_pad2d replication_pad2d max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d
        adaptive_max_pool2d max_unpool2d upsample_nearest2d upsample_bilinear2d upsample_bicubic2d
        _upsample_nearest_exact2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa col2im _cdist_forward
        _euclidean_dist""",
    3: """reflection_pad3d replication_pad3d max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d
        adaptive_max_pool3d max_unpool3d upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact3d
        pixel_shuffle pixel_unshuffle im2col""",
}


def _before_last(count: int) -> Rule:
    def before_last(call: Call) -> Answer:
        first = call.tensors[0]
        role = next(filter(None, map(call.split, call.tensors)))
        if role.dim >= first.ndim - count or any(tensor.ndim != first.ndim for tensor in call.tensors):
            raise Mixes("runs along the samples")
        return call.agreed((tensor, role.dim) for tensor in call.tensors)

    return before_last


for _count, _names in _LAST_AXES.items():
    rule(_names)(_before_last(_count))


@rule("convolution _convolution native_group_norm channel_shuffle")
def _first_axis(call: Call) -> Answer:
    """The first input has the samples on its first axis. The others are weights."""
    call.only(call[0])
    return call.agreed([(call[0], 0)])


@rule("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler cudnn_affine_grid_generator affine_grid_generator")
def _all_on_first_axis(call: Call) -> Answer:
    return call.agreed((tensor, 0) for tensor in call.tensors)


@rule(
    """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_attention_math_for_mps _scaled_dot_product_fused_attention_overrideable"""
)
def _attention(call: Call) -> Answer:
    rank = call.out.ndim
    tensor, role = next((tensor, role) for tensor in call.tensors if (role := call.split(tensor)))
    dim = role.dim + rank - tensor.ndim
    if dim >= rank - 2 or (dim and call[0].shape[dim] != call[1].shape[dim]):
        raise Mixes("lets samples attend to other samples")
    return call.agreed((tensor, dim - rank + tensor.ndim) for tensor in call.tensors).at(dim)


@rule("native_layer_norm _fused_rms_norm")
def _layer_norm(call: Call) -> Answer:
    call.only(call[0])
    role = call.aligned([call[0]], call[0].shape)
    if role.dim >= call[0].ndim - len(call["normalized_shape"]):
        raise Mixes("normalises over the samples")
    return role


@rule(
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_no_update
    _batch_norm_with_update cudnn_batch_norm miopen_batch_norm"""
)
def _batch_norm(call: Call) -> Answer:
    role = call.split(call[0])
    if role is not None and role.dim == 1:  # instance norm gives each sample channels of its own
        return [call.agreed([(call[0], 1), *((tensor, 0) for tensor in call.tensors[1:])])]
    if call["training"] or "with_update" in call.operation.name:
        raise Mixes("normalises each sample by the statistics of the batch")
    call.only(call[0])
    return [call.aligned([call[0]], call[0].shape)]


@rule("_transformer_encoder_layer_fwd _native_multi_head_attention")
def _fused_transformer(call: Call) -> Answer:
    """In evaluation. A mask of type 0 is one for all samples."""
    inputs = [call[name] for name in ("src", "query", "key", "value")] + [call["mask"]] * (call["mask_type"] != 0)
    call.only(*inputs)
    return call.agreed((tensor, 0) for tensor in inputs)


# Recurrent layers


@rule("mkldnn_rnn_layer")
def _recurrent_layer(call: Call) -> Answer:
    states = call["hx_"], call["cx_"]
    call.only(call[0], *states)
    role = call.agreed([(call[0], 1), *((state, state.ndim - 2) for state in states)])
    return [role.at(1), *(role.at(state.ndim - 2) for state in states)]


@rule("_cudnn_rnn miopen_rnn")
def _recurrent_stack(call: Call) -> Answer:
    if call["batch_sizes"]:
        raise Mixes("takes a packed sequence")
    dim = 0 if call["batch_first"] else 1
    call.only(call[0], call["hx"], call["cx"])
    role = call.agreed([(call[0], dim), (call["hx"], 1), (call["cx"], 1)])
    return [role.at(dim), role.at(1), None if call["cx"] is None else role.at(1)]


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def _recurrent_cell(call: Call) -> Answer:
    call.only(*call.tensors[:3])
    return call.agreed((tensor, 0) for tensor in call.tensors[:3])


# Products

_PRODUCTS = {
    "mm": "ij,jk->ik",
    "addmm": "ik,ij,jk->ik",
    "_addmm_activation": "ik,ij,jk->ik",
    "bmm": "bij,bjk->bik",
    "baddbmm": "bik,bij,bjk->bik",
    "mv": "ij,j->i",
    "addmv": "i,ij,j->i",
    "dot": "i,i->",
    "addr": "ij,i,j->ij",
}


@rule(" ".join(_PRODUCTS))
def _product(call: Call) -> Answer:
    """A letter names each axis, as in `einsum`. The samples have one, and are summed if the result lacks it."""
    inputs, result = _PRODUCTS[call.operation.name].split("->")
    lettered = [(t, own[len(own) - t.ndim :]) for t, own in zip(call.tensors, inputs.split(","), strict=True)]
    letters = {own[role.dim] for tensor, own in lettered if (role := call.split(tensor))}
    if len(letters) > 1 or any(call.split(tensor) and not letters & set(own) for tensor, own in lettered):
        raise Mixes("compares samples with other samples")
    letter = letters.pop()
    role = call.agreed((tensor, own.index(letter)) for tensor, own in lettered if letter in own)
    if letter in result:
        return role.at(result.index(letter))
    if len(lettered) > 2:
        raise Mixes("adds a bias to a sum over the samples")
    return Reduced("sum")


# The backward passes of views, for a step that takes gradients itself


@rule("slice_backward select_backward")
def _undo_view(call: Call) -> Answer:
    role, dim = call.aligned(call.tensors, call[0].shape), call["dim"] % call.out.ndim
    if call.operation.name == "select_backward":
        return role.at(role.dim + (dim <= role.dim))
    if role.dim == dim and call.out.shape != call[0].shape:
        raise Mixes("takes samples by their position")
    return role
