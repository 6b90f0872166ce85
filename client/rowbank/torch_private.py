"""Every private name of torch's that rowbank uses, where torch has no public way.

Any release of torch may change these, so tests/training/test_torch_private.py checks each one.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C

tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
# Unlike torch.compiler.disable, this does not import the compiler until the function is called.
not_compiled = torch._disable_dynamo
native = _C.DisableTorchFunctionSubclass  # Inside it, operations see a subclass's real tensor.
without_dispatch_modes = _C._DisableTorchDispatch
DispatchMode = _python_dispatch.TorchDispatchMode
tensor_without_storage = torch.Tensor._make_wrapper_subclass
swap_contents = _C._swap_tensor_impl  # torch.utils.swap_tensors would swap attributes too.
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_  # A GradScaler calls it.

backward_pass_id = _C._current_graph_task_id  # It is -1 outside a backward pass.
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
after_backward = torch.autograd.Variable._execution_engine.queue_callback  # Not if backward fails.
in_func_transform = _C._are_functorch_transforms_active
is_forward_grad_enabled = _C._is_fwd_grad_enabled

# Names that reach `__torch_function__`.
TENSOR_METADATA = {"_version", "_base", "_is_view"}
TENSOR_MEMORY = {"data_ptr", "untyped_storage", "storage", "_typed_storage"}
FOREACH_PREFIX = "_foreach_"
# torch's functions that move or copy a parameter, and the one that gives it an optimizer.
PARAMETER_MOVERS = {"_apply", "_sync_module_states", "_has_compatible_shallow_copy_type"}
PARAMETER_MARKERS = {"_apply_optimizer_in_backward_to_param"}
# A module's attributes, and the child in which torch.compile keeps the module that it wraps.
MODULE_REGISTRIES = ("_buffers", "_parameters", "_modules")
FORWARD_HOOKS = tuple(name for name in vars(nn.Module()) if name.startswith("_forward_"))
MODULE_HOOKS = tuple(name for name in vars(nn.Module()) if name.endswith("_hooks"))
COMPILED_CHILD = "_orig_mod"

_TRACING_MODES = (_C._TorchDispatchModeKey.PROXY, _C._TorchDispatchModeKey.FAKE)


def is_fx_or_fake() -> bool:
    """Whether torch.fx is tracing, or tensors are fake."""
    return is_fx_symbolic_tracing() or any(map(_C._get_dispatch_mode, _TRACING_MODES))


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def is_mutating(operator: Any) -> bool:
    return operator._schema.is_mutable


def version_of(tensor: torch.Tensor) -> int:
    """A count of the changes in place to a tensor and its views."""
    return tensor._version


def reference_counts(given: tuple[Any, ...]) -> tuple[int, ...]:
    """Python's and torch's references to the first tensor, to its memory and to its base.

    No variable names the tensor here, since a debugger could hold on to it.
    """
    counts = (
        sys.getrefcount(given[0]),
        given[0]._use_count(),
        sys.getrefcount(given[0].untyped_storage()),
        _C._storage_Use_Count(given[0].untyped_storage()._cdata),
    )
    if given[0]._base is None:
        return counts
    return (*counts, sys.getrefcount(given[0]._base), given[0]._base._use_count())


def gradient_hooks(tensor: Any, accumulated: bool = False) -> list[Any]:
    """The hooks that get a tensor's gradient, or those that run once it has been accumulated."""
    hooks = tensor._post_accumulate_grad_hooks if accumulated else tensor._backward_hooks
    return list((hooks or {}).values())


def optimizer_marks(weight: Any) -> list[tuple[type, dict[str, Any]]]:
    """The class and arguments of each optimizer that `apply_optimizer_in_backward` gave it."""
    own = vars(weight)
    return list(zip(own.get("_optimizer_classes", ()), own.get("_optimizer_kwargs", ())))


def marked_instances(weight: Any) -> list[Any]:
    """Those optimizers themselves, if they were made."""
    return vars(weight).get("_in_backward_optimizers", [])


def is_flattened_by_fsdp(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False)


def hide_from_fully_shard(kind: type) -> None:
    """Make FSDP2 treat every parameter of this class as if it were among `ignored_params`."""
    fsdp: Any = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_init")
    managed = fsdp._get_managed_states

    def without_kind(*args: Any, **kwargs: Any) -> Any:
        parameters, buffers = managed(*args, **kwargs)
        return [parameter for parameter in parameters if not isinstance(parameter, kind)], buffers

    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and vars(module).get("_get_managed_states") is managed:
            vars(module)["_get_managed_states"] = without_kind


def children_of(module: nn.Module) -> dict[str, Any]:
    """The module's own dict. Unlike `named_children`, it has every name of a shared child."""
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own dict. Unlike `register_parameter`, it takes names such as "type"."""
    return module._parameters


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any wrappers of torch.compile and DistributedDataParallel."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get(COMPILED_CHILD)
    return model if inner is None else unwrapped(inner)


def has_call_hooks(module: nn.Module) -> bool:
    """Whether any hook runs with the module's forward or backward."""
    return any(getattr(module, name) for name in MODULE_HOOKS if "state_dict" not in name)


def remove_forward_hook(module: nn.Module, hook: Any) -> None:
    """Remove a hook whose handle is lost, as it is in a copy of a module."""
    hooks = module._forward_pre_hooks | module._forward_hooks
    for key in [key for key, found in hooks.items() if found is hook]:
        for name in FORWARD_HOOKS:
            getattr(module, name).pop(key, None)


class ModuleWithOutsideState(nn.Module):
    """A module that hears of `to`, `state_dict` and `load_state_dict`, on itself or a parent.

    torch has no hook for the first. Its hooks for loading would run before those of the user.
    """

    def _convert(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        raise NotImplementedError

    def _outside_state(self, prefix: str) -> dict[str, Any]:
        raise NotImplementedError

    def _load_outside(self, entries: list[tuple[str, Any, Any]], errors: list[str]) -> None:
        """Each entry is a key, its value in `_outside_state`, and the value to load."""
        raise NotImplementedError

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        self._convert(fn)
        return super()._apply(fn, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self._outside_state(prefix))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        state, (missing, unexpected, errors) = self._outside_state(prefix), args[-3:]
        unexpected[:] = [key for key in unexpected if key not in state]
        missing += [key for key in state if key not in state_dict]
        # torch hands each module a copy, from which it then takes the children's entries.
        entries = [(key, state[key], state_dict.pop(key)) for key in state if key in state_dict]
        self._load_outside(entries, errors)
