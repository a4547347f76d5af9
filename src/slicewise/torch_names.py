"""The private names of torch that slicewise uses. Any release of torch may drop one, so the import checks them all."""

import importlib
from typing import Any

import torch

from slicewise.errors import SlicingError


def _under(owner: str, names: str) -> list[str]:
    return [f"{owner}.{name}" for name in names.split()]


_NODES, _FSDP = "torch._C._functions", "torch.distributed.fsdp._fully_shard"

NAMES = [
    *_under("torch", "_foreach_add_ _foreach_copy_ _foreach_lerp_ _foreach_mul_ _foreach_zero_ _ops.OpOverload"),
    *_under("torch._C", "DisableTorchFunction _DisableTorchDispatch _DisableAutocast _current_graph_task_id"),
    *_under("torch._C", "_are_functorch_transforms_active _dispatch_keyset_full_after"),
    *_under("torch._C", "_len_torch_dispatch_stack _get_dispatch_stack_at"),
    *_under("torch._C", "_pop_torch_function_stack _push_on_torch_function_stack"),
    *_under("torch._C", "_current_autograd_node _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key"),
    "torch.autograd._is_checkpoint_valid",
    "torch.library.Library._destroy",
    "torch.nn.parallel.DistributedDataParallel._check_reducer_finalized",
    *_under("torch._C._autograd", "_get_sequence_nr _get_current_graph_task_keep_graph"),
    "torch._C._autograd._unsafe_set_version_counter",
    # It also rules out torch 2.9, where a weight loses its gradient hooks once a saved copy of it is freed.
    "torch._C._autograd.SavedTensor.data",
    "torch.autograd.forward_ad._current_level",
    *_under("torch._C._dynamo.eval_frame", "_FrameAction.SKIP _FrameExecStrategy set_code_exec_strategy"),
    *_under(_NODES, "AccumulateGrad MeanBackward1._sequence_nr"),
    f"{_NODES}.ViewBackward0._set_sequence_nr",
    *_under("torch.nn.modules.batchnorm", "_BatchNorm _BatchNorm._check_input_dim"),
    *_under("torch.ops.aten", "_local_scalar_dense.default add.Tensor._schema add.Tensor._op add.Tensor._op_dk"),
    *_under("torch.utils._python_dispatch", "TorchDispatchMode _pop_mode _push_mode _get_current_dispatch_mode"),
    *_under("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack _disable_current_modes"),
    "torch._subclasses.fake_tensor.FakeTensorMode",
    *_under("torch.utils._pytree", "tree_leaves tree_map_only tree_unflatten"),
    *_under("torch.overrides", "_get_current_function_mode"),
    "torch.utils.checkpoint._StopRecomputationError",
    *_under("torch.Tensor", "_version _values _indices _backward_hooks _post_accumulate_grad_hooks"),
    "torch.UntypedStorage._cdata",
    "torch._C._disabled_torch_function_impl",
    *_under("optimizers", "_global_optimizer_pre_hooks _global_optimizer_post_hooks"),
    *_under("Module", "_parameters _buffers _modules _call_impl _compiled_call_impl"),
    *_under("Module", "_forward_pre_hooks _forward_pre_hooks_with_kwargs _backward_pre_hooks _backward_hooks"),
    *_under("Module", "_forward_hooks _forward_hooks_with_kwargs _forward_hooks_always_called"),
    "Function._backward_cls._forward_cls",
    *_under("torch._C._autograd", "_top_saved_tensors_default_hooks _push_saved_tensors_default_hooks"),
    *_under("torch.Tensor", "_base _cdata _make_wrapper_subclass"),
    *_under("torch._C", "_FunctionBase.apply _will_engine_execute_node DisableTorchFunctionSubclass"),
    *_under("torch._C._functorch", "is_batchedtensor is_legacy_batchedtensor"),
    *_under("torch.autograd", "function._SingleLevelFunction Variable._execution_engine.queue_callback"),
    *_under("torch.autograd", "_profiler_enabled _enable_profiler_legacy _disable_profiler_legacy"),
    "torch._C._profiler._ExperimentalConfig",
    *_under("torch.nn", "modules.conv._ConvNd utils.parametrize._cache_enabled attention._cur_sdpa_kernel_backends"),
    "torch._dynamo.convert_frame.FRAME_COUNTER",
    *_under("torch._dynamo", "config.recompile_limit eval_frame._stance.stance symbolic_convert.tls"),
    *_under("torch.ops.aten", "_log_softmax _softmax _to_copy _reshape_alias _unsafe_view"),
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
]
"""Dotted paths. `Module` stands for an instance, and `Function` for a subclass, since only those have the
names. `optimizers` is the module of `Optimizer`, which torch hides."""

SHARDING_NAMES = [
    *_under("torch.distributed.fsdp.FSDPModule", "reset_iter_state _get_fsdp_state"),
    *_under(f"{_FSDP}._fsdp_state.FSDPState", "_lazy_init _pre_forward _post_forward _pre_backward"),
    *_under(f"{_FSDP}._fsdp_state.FSDPState", "_register_pre_backward_hook _root_post_backward_final_callback"),
    *_under(f"{_FSDP}._fsdp_state.FSDPState", "_register_root_post_backward_final_callback _reset_iter_state"),
    *_under(f"{_FSDP}._fsdp_param_group.FSDPParamGroup", "_to_sharded _reshard_after_forward post_backward"),
    f"{_FSDP}._fsdp_param.FSDPParam._setattr_on_modules",
    "torch.Tensor._is_view",
    "Module._apply",
]


class _Function(torch.autograd.Function):
    pass


_ROOTS = {"torch": torch, "Module": torch.nn.Module(), "Function": _Function}
_ROOTS["optimizers"] = importlib.import_module("torch.optim.optimizer")


def exists(path: str) -> bool:
    """Whether this torch has what a dotted path names."""
    first, *names = path.split(".")
    found: Any = _ROOTS[first]
    try:
        for name in names:
            if not hasattr(found, name) and hasattr(found, "__path__"):
                importlib.import_module(f"{found.__name__}.{name}")
            found = getattr(found, name)
    except (AttributeError, ImportError):
        return False
    return True


def require(user: str, paths: list[str], since: str) -> None:
    """Refuse a torch that lacks one of the names, and say which releases have them."""
    for path in paths:
        if not exists(path):
            raise SlicingError(
                f"{user} cannot run, because torch {torch.__version__} lacks `{path}`. "
                f"Install torch {since} to 2.14, or a later slicewise."
            )


require("slicewise", NAMES, since="2.10")
