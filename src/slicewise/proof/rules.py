"""How the rows of samples pass through each family of operations. An operator without a rule cannot be followed."""

import dis
from types import FunctionType
from typing import Any

import torch
from torch.nn.attention.flex_attention import noop_mask

from slicewise.proof import indexing, products, reductions  # noqa: F401 (they add their rules)
from slicewise.proof.call import BY_POSITION, RULES, Answer, Call, CannotFollow, Mixes, Reduced, Rule, axes, rule
from slicewise.proof.roles import Split
from slicewise.state.operations import Operation


def rule_for(operation: Operation) -> Rule | None:
    """The rule of an operator."""
    if not operation.is_aten:
        return _flex_attention if operation.name == "flex_attention" else None
    return RULES.get(operation.name) or (pointwise if operation.pointwise else None)


# Element by element


@rule(
    """where masked_fill copy fill zero complex polar floor_divide rsub
    hardtanh hardswish hardsigmoid softplus elu celu gelu leaky_relu mish threshold softshrink hardshrink _prelu_kernel
    log_sigmoid_forward rrelu_with_noise _conj_physical native_dropout bernoulli uniform normal random exponential
    log_normal cauchy geometric poisson binomial _standard_gamma
    elu_backward gelu_backward hardtanh_backward leaky_relu_backward mish_backward softplus_backward
    hardswish_backward hardsigmoid_backward native_dropout_backward log_sigmoid_backward softshrink_backward
    hardshrink_backward _prelu_kernel_backward"""
)
def pointwise(call: Call) -> Split:
    """All inputs are broadcast to the result."""
    return call.aligned(call.tensors, call.out.shape)


@rule("clone _to_copy _pin_memory", takes_indices=True)
def _copy(call: Call) -> Answer:
    role = pointwise(call)
    if role.target is not None and call.out.dtype not in (torch.int32, torch.int64):
        raise Mixes(BY_POSITION)
    return role


@rule("zeros_like ones_like full_like empty_like rand_like randn_like randint_like", takes_indices=True)
def _like(call: Call) -> Answer:
    return pointwise(call).plain()


@rule("eq ne", takes_indices=True)
def _equality(call: Call) -> Answer:
    """Two indices into the same rows are equal in the whole if they are in a slice."""
    roles = [call.split(call[0]), call.split(call[1])]
    if len({role and role.target for role in roles}) > 1:
        raise Mixes(BY_POSITION)
    return pointwise(call).plain()


@rule("isin bucketize searchsorted")
def _look_up(call: Call) -> Answer:
    """Each element is looked up in one shared table."""
    elements = call["elements"] if call.operation.name == "isin" else call["self"]
    if call.operation.name == "searchsorted" and call[0].ndim > 1:
        return _along(call)
    call.only(elements)
    return call.aligned([elements], call.out.shape)


# Along an axis


@rule(
    """_softmax _safe_softmax _log_softmax cumsum cumprod logcumsumexp cummax cummin sort topk flip roll glu
    _fft_r2c _fft_c2c _fft_c2r _softmax_backward_data _log_softmax_backward_data glu_backward multinomial
    _sample_dirichlet linalg_cross"""
)
def _along(call: Call) -> Split:
    _, role = call.first_split()
    call.agreed((tensor, role.dim) for tensor in call.tensors)
    named = next((call[name] for name in ("dim", "dims") if name in call.operation.arguments), -1)
    if role.dim in axes(named, call.tensors[0].ndim):
        raise Mixes("runs along the samples")
    return role


@rule("renorm")
def _renorm(call: Call) -> Answer:
    return call.agreed([(call[0], call["dim"] % call[0].ndim)])


@rule("diag_embed")
def _diagonal_matrices(call: Call) -> Answer:
    _, role = call.first_split()
    kept = sorted(set(range(call.out.ndim)) - axes([call["dim1"], call["dim2"]], call.out.ndim))
    if role.dim >= len(kept):
        raise Mixes("runs along the samples")
    return role.at(kept[role.dim])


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
    runs = [(order, length / order) for order, length in pieces if isinstance(order, int)]
    is_regular = len(runs) == len(pieces) and len({length for _, length in runs}) == 1
    selected = any(role and role.selected for role in roles)
    return Split(first.dim, sum(count for count, _ in runs) if is_regular else pieces, first.target, selected)


@rule("stack", takes_indices=True)
def _stack(call: Call) -> Answer:
    first = _same_target([call.split(tensor) for tensor in call.tensors])
    call.agreed((tensor, first.dim) for tensor in call.tensors)
    return first.at(first.dim + (call["dim"] % call.out.ndim <= first.dim))


def _same_target(roles: list[Split | None]) -> Split:
    if len({role and role.target for role in roles}) > 1:
        raise Mixes(BY_POSITION)
    return next(role for role in roles if role)


@rule("repeat", takes_indices=True)
def _repeat(call: Call) -> Answer:
    role = call.aligned(call.tensors, call[0].shape)
    dim = role.dim + call.out.ndim - call[0].ndim
    times = call["repeats"][dim]
    if times == 1:
        return role.at(dim)
    if not times or not isinstance(role.order, int):  # only the order shows whether `times` is a number of samples
        raise Mixes("repeats rows in an order that slices do not give")
    return role._replace(dim=dim, order=role.order * times)


@rule("constant_pad_nd")
def _pad(call: Call) -> Answer:
    role = call.aligned(call.tensors, call[0].shape)
    start = 2 * (call[0].ndim - 1 - role.dim)
    if any(call["pad"][start : start + 2]):
        raise Mixes("adds other rows to those of the samples")
    return role


# Operators that work on their last axes, and treat all others as a batch

_LAST_AXES = {
    1: """reflection_pad1d replication_pad1d upsample_nearest1d upsample_linear1d _upsample_nearest_exact1d
        reflection_pad1d_backward replication_pad1d_backward""",
    2: """triu tril reflection_pad2d replication_pad2d max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d
        adaptive_max_pool2d max_unpool2d upsample_nearest2d upsample_bilinear2d upsample_bicubic2d
        _upsample_nearest_exact2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa col2im
        reflection_pad2d_backward replication_pad2d_backward max_pool2d_with_indices_backward avg_pool2d_backward
        _adaptive_avg_pool2d_backward adaptive_max_pool2d_backward upsample_nearest2d_backward
        upsample_bilinear2d_backward
        linalg_cholesky_ex cholesky_inverse linalg_inv_ex _linalg_det _linalg_slogdet _linalg_svd _linalg_eigh
        linalg_qr linalg_matrix_exp""",
    3: """reflection_pad3d replication_pad3d max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d
        adaptive_max_pool3d max_unpool3d upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact3d
        pixel_shuffle pixel_unshuffle im2col max_pool3d_with_indices_backward avg_pool3d_backward
        _adaptive_avg_pool3d_backward""",
}


def _before_last(count: int) -> Rule:
    def before_last(call: Call) -> Answer:
        first, role = call.first_split()
        if role.dim >= first.ndim - count or any(tensor.ndim != first.ndim for tensor in call.tensors):
            raise Mixes("runs along the samples")
        role = call.agreed((tensor, role.dim) for tensor in call.tensors)
        is_left_out = call["compute_uv"] is False or call["mode"] == "r"  # the first factor of a matrix
        return [None, role] if is_left_out else role

    return before_last


for _count, _names in _LAST_AXES.items():
    rule(_names)(_before_last(_count))


@rule("convolution _convolution native_group_norm channel_shuffle")
def _first_axis(call: Call) -> Answer:
    """The first input has its rows on the first axis, or on one that no kernel spans. The others are weights."""
    call.only(call[0])
    dim = call.first_split()[1].dim
    if dim > 1 and call["stride"] and call[1].shape[dim] == max(call["stride"]) == 1 and not any(call["padding"]):
        return call.agreed([(call[0], 0 if call["transposed"] else dim)])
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
    tensor, role = call.first_split()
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


def _flex_attention(call: Call) -> Answer:
    """The functions of its scores and its mask are not followed, so they must not know of the sample."""
    _, _, _, score, (*_, mask), *_ = call.args
    if not (_ignores_sample(score, 1) and (mask is noop_mask or _ignores_sample(mask, 0))):
        raise CannotFollow("has a function that may use the position of a sample in the batch")
    call.only(*call.tensors[:3])
    return call.agreed((tensor, 0) for tensor in call.tensors)


def _ignores_sample(function: Any, position: int) -> bool:
    if not isinstance(function, FunctionType) or function.__closure__ or function.__code__.co_argcount <= position:
        return False
    name = function.__code__.co_varnames[position]
    used = (step.argval for step in dis.get_instructions(function))
    return all(name not in (one if isinstance(one, tuple) else (one,)) for one in used)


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


# Backward passes, for a step that takes gradients itself


@rule("slice_backward select_backward unfold_backward")
def _undo_view(call: Call) -> Answer:
    role, dim = call.aligned(call.tensors, call[0].shape), call["dim"] % max(call.out.ndim, 1)
    if call.operation.name == "select_backward":
        return role.at(role.dim + (dim <= role.dim))
    is_all = call.operation.name == "slice_backward" and call.out.shape == call[0].shape
    if role.dim >= call.out.ndim or (role.dim == dim and not is_all):
        raise Mixes("takes samples by their position")
    return role


@rule("convolution_backward native_group_norm_backward native_layer_norm_backward")
def _layer_backward(call: Call) -> Answer:
    """The input's gradient has the rows. Those of the weight and the bias are sums over them."""
    by_sample = call[0], call[1], call["mean"], call["rstd"]
    call.only(*by_sample)
    _, role = call.first_split()
    call.agreed((tensor, role.dim) for tensor in by_sample)
    normalized = call["normalized_shape"]
    if role.dim >= (call[1].ndim - len(normalized) if normalized else 1):
        raise Mixes("runs along the samples")
    roles: list[Split | Reduced | None] = [role, Reduced("sum"), Reduced("sum")]
    count = [*call["output_mask"], False].index(False)  # a kernel may or may not leave out what is not asked for
    return roles[:count] or [None]
