"""The private names of torch that slicewise uses, and what needs each. Any release of torch may drop one.

A feature that lacks a name is never entered: it steps aside with a warning, or is refused before training where the
result depends on it. Code uses such names as usual, except that it takes them from here while it is being imported.
"""

import importlib
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from slicewise.errors import Notices, SlicingError

if TYPE_CHECKING:
    from torch.autograd.function import _SingleLevelFunction as _SingleLevelFunction
    from torch.nn.modules.batchnorm import _BatchNorm as _BatchNorm
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._python_dispatch import _get_current_dispatch_mode as _get_current_dispatch_mode
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as _get_current_dispatch_mode_stack
    from torch.utils._python_dispatch import _pop_mode as _pop_mode
    from torch.utils._python_dispatch import _push_mode as _push_mode
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map_only as tree_map_only
    from torch.utils._pytree import tree_unflatten as tree_unflatten
    from torch.utils.checkpoint import _StopRecomputationError as _StopRecomputationError


class Feature(Enum):
    """What can step aside, in the words of the warning. All the others need `CORE` too."""

    CORE = "slicewise"
    SLICES = "calling the step on slices"
    RECOMPUTE = "recomputing submodules in slices"
    ACTIVATIONS = "checkpointing and offloading"
    LOGITS = "computing logits in chunks"
    WORKSPACES = "measuring the workspaces of kernels"
    SAVED_SIZES = "weighing what a leaked graph has saved"
    SHARDING = "sharding"


def _under(owner: str, names: str) -> list[str]:
    return [f"{owner}.{name}" for name in names.split()]


_NODES, _FSDP = "torch._C._functions", "torch.distributed.fsdp._fully_shard"
_SAVED_TENSOR_HOOKS = "torch._C._autograd._top_saved_tensors_default_hooks"
_PROOF = [
    _SAVED_TENSOR_HOOKS,
    "torch._C._autograd._push_saved_tensors_default_hooks",
    *_under("torch.Tensor", "_base _cdata"),
    "torch._C._FunctionBase.apply",
    "torch.autograd.function._SingleLevelFunction",
]
_RECOMPUTE = [
    "torch._C._will_engine_execute_node",
    "torch.nn.utils.parametrize._cache_enabled",
    *_under("torch._C._functorch", "is_batchedtensor is_legacy_batchedtensor"),
]

NEEDS: dict[Feature, list[str]] = {
    Feature.CORE: [
        *_under("torch", "_foreach_add_ _foreach_copy_ _foreach_lerp_ _foreach_mul_ _foreach_zero_ _ops.OpOverload"),
        *_under("torch._C", "DisableTorchFunction _DisableTorchDispatch _DisableAutocast _current_graph_task_id"),
        *_under("torch._C", "_are_functorch_transforms_active _dispatch_keyset_full_after"),
        *_under("torch._C", "_current_autograd_node _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key"),
        "torch.autograd._is_checkpoint_valid",
        "torch.library.Library._destroy",
        "torch.nn.parallel.DistributedDataParallel._check_reducer_finalized",
        *_under("torch._C._autograd", "_get_sequence_nr _get_current_graph_task_keep_graph"),
        "torch._C._autograd._unsafe_set_version_counter",
        "torch.autograd.forward_ad._current_level",
        *_under("torch._C._dynamo.eval_frame", "_FrameAction.SKIP _FrameExecStrategy set_code_exec_strategy"),
        *_under(_NODES, "AccumulateGrad MeanBackward1._sequence_nr"),
        f"{_NODES}.ViewBackward0._set_sequence_nr",
        *_under("torch.nn.modules.batchnorm", "_BatchNorm _BatchNorm._check_input_dim"),
        *_under("torch.ops.aten", "_local_scalar_dense.default add.Tensor._schema add.Tensor._op add.Tensor._op_dk"),
        *_under("torch.utils._python_dispatch", "TorchDispatchMode _pop_mode _push_mode _get_current_dispatch_mode"),
        "torch.utils._python_dispatch._get_current_dispatch_mode_stack",
        *_under("torch.utils._pytree", "tree_leaves tree_map_only tree_unflatten"),
        "torch.utils.checkpoint._StopRecomputationError",
        *_under("torch.Tensor", "_version _values _indices _backward_hooks _post_accumulate_grad_hooks"),
        "torch.UntypedStorage._cdata",
        *_under("Module", "_parameters _buffers _modules _call_impl _compiled_call_impl"),
        *_under("Module", "_forward_pre_hooks _forward_pre_hooks_with_kwargs _backward_pre_hooks _backward_hooks"),
        *_under("Module", "_forward_hooks _forward_hooks_with_kwargs _forward_hooks_always_called"),
        "Function._backward_cls._forward_cls",
    ],
    Feature.SLICES: [
        *_PROOF,
        "torch.nn.modules.conv._ConvNd",
    ],
    Feature.RECOMPUTE: [*_PROOF, *_RECOMPUTE],
    Feature.ACTIVATIONS: [
        _SAVED_TENSOR_HOOKS,
        "torch._dynamo.eval_frame._stance.stance",
        "torch.autograd.Variable._execution_engine.queue_callback",
        "torch.nn.attention._cur_sdpa_kernel_backends",
        "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
        "torch.Tensor._base",
    ],
    Feature.LOGITS: [
        _SAVED_TENSOR_HOOKS,
        "torch._C.DisableTorchFunctionSubclass",
        "torch._dynamo.symbolic_convert.tls",
        *_under("torch.ops.aten", "_log_softmax.default _softmax.default _to_copy.default"),
        *_under("torch.ops.aten", "_reshape_alias.default _unsafe_view.default"),
        "torch.Tensor._make_wrapper_subclass",
    ],
    Feature.WORKSPACES: [
        "torch._C._profiler._ExperimentalConfig",
        *_under("torch.autograd", "_profiler_enabled _enable_profiler_legacy _disable_profiler_legacy"),
    ],
    Feature.SAVED_SIZES: ["torch._C._autograd.SavedTensor.data"],
    Feature.SHARDING: [
        *_under("torch.distributed.fsdp.FSDPModule", "reset_iter_state _get_fsdp_state"),
        *_under(f"{_FSDP}._fsdp_state.FSDPState", "_lazy_init _pre_forward _post_forward _pre_backward"),
        *_under(f"{_FSDP}._fsdp_state.FSDPState", "_register_pre_backward_hook _root_post_backward_final_callback"),
        *_under(f"{_FSDP}._fsdp_state.FSDPState", "_register_root_post_backward_final_callback _reset_iter_state"),
        *_under(f"{_FSDP}._fsdp_param_group.FSDPParamGroup", "_to_sharded _reshard_after_forward post_backward"),
        f"{_FSDP}._fsdp_param.FSDPParam._setattr_on_modules",
        "torch.Tensor._is_view",
        "Module._apply",
    ],
}
"""Dotted paths. `Module` stands for an instance, and `Function` for a subclass, since only those have the names."""

SINCE = {Feature.SAVED_SIZES: "2.10", Feature.SHARDING: "2.13"}
"""The features that torch 2.9 lacks, with the release that has their names."""


class _Absent:
    """Takes the place of a missing name, so that a class can inherit from it and an annotation can name it."""


class _Function(torch.autograd.Function):
    pass


def find(path: str) -> Any:
    """What a dotted path names, or a stand-in that is good for nothing but to let an import finish."""
    first, *names = path.split(".")
    found: Any = {"torch": torch, "Module": torch.nn.Module(), "Function": _Function}[first]
    try:
        for name in names:
            if not hasattr(found, name) and hasattr(found, "__path__"):
                importlib.import_module(f"{found.__name__}.{name}")
            found = getattr(found, name)
    except (AttributeError, ImportError):
        return _Absent
    return found


@cache
def missing(feature: Feature) -> str | None:
    """The first name that a feature needs and this torch lacks."""
    return next((path for path in NEEDS[Feature.CORE] + NEEDS[feature] if find(path) is _Absent), None)


def has(feature: Feature) -> bool:
    """Whether this torch has all that a feature needs."""
    return missing(feature) is None


def why_not(feature: Feature) -> str:
    """Why a feature is off, in words that can follow "because"."""
    return f"torch {torch.__version__} lacks `{missing(feature)}`"


def require(user: str, feature: Feature) -> None:
    """Refuse something that the user asked for, and that cannot be done in another way."""
    if not has(feature):
        raise SlicingError(f"{user} cannot run, because {why_not(feature)}. {_cure(feature)}")


def warn_of_missing(notices: Notices) -> None:
    """Say in one warning which routes and remedies step aside."""
    off = [feature for feature in Feature if feature not in SINCE and not has(feature)]
    if not has(Feature.CORE):
        notices.warn(
            f"Every batch runs whole, as without slicewise and whatever `size` and `memory` say, because "
            f"{why_not(Feature.CORE)}. {_cure(Feature.CORE)}"
        )
    elif off:
        reasons = "; ".join(f"{feature.value}, because {why_not(feature)}" for feature in off)
        notices.warn(f"Switched off: {reasons}. Batches may need more memory or time. {_cure(off[0])}")


def _cure(feature: Feature) -> str:
    return f"Install torch {SINCE.get(feature, '2.9')} to 2.14, or a later slicewise."


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Serves `from slicewise.torch_names import _BatchNorm`, and the like."""
        for paths in NEEDS.values():
            for path in paths:
                if path.endswith(f".{name}"):
                    return find(path)
        raise AttributeError(name)
