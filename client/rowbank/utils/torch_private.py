"""Every private name of torch's that rowbank uses, where torch has no public way.

Any release of torch may change these, so tests/training/test_torch_private.py checks each one.
"""

import functools
import inspect
import sys
from collections.abc import Container
from types import FrameType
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
# Those that choose DDP's parameters, that unscale or zero an optimizer's, and that choose FSDP2's.
DDP_CHOOSERS = {
    "_build_parameters_for_reducer",
    "_build_params_for_reducer",
    "_build_debug_param_to_name_mapping",
}
OPTIMIZER_CHORES = {"_unscale_grads_", "zero_grad"}
FSDP_CHOOSERS = {"_get_managed_states"}
# A module's attributes, and the child in which torch.compile keeps the module that it wraps.
MODULE_REGISTRIES = ("_buffers", "_parameters", "_modules")
FORWARD_HOOKS = tuple(name for name in vars(nn.Module()) if name.startswith("_forward_"))
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
COMPILED_CHILD = "_orig_mod"
# The method that loads a module's own entries, and what its metadata says of `assign=True`.
STATE_LOADER, ASSIGNS = "_load_from_state_dict", "assign_to_params_buffers"

_TRACING_MODES = (_C._TorchDispatchModeKey.PROXY, _C._TorchDispatchModeKey.FAKE)


def torch_caller(names: Container[str], depth: int = 7) -> FrameType | None:
    """The nearest of that many calling functions that is torch's or TorchRec's, and so named.

    Only this and `function_inputs` read the call stack, for calls that torch offers no hook into.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame and (depth := depth - 1) >= 0:
        if frame.f_code.co_name in names and frame.f_globals["__name__"].startswith("torch"):
            return frame
        frame = frame.f_back
    return None


def is_inside_function() -> bool:
    """A custom Function's forward turns both kinds of gradient off, and `no_grad` only one."""
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def function_inputs(depth: int = 7) -> list[Any]:
    """The inputs of an `autograd.Function` whose `forward` is among that many callers."""
    if not is_inside_function():
        return []
    kinds = [torch.autograd.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
    forwards = {id(getattr(kind.forward, "__code__", None)) for kind in kinds}
    frame: FrameType | None = sys._getframe(1)
    while frame and (depth := depth - 1) >= 0:
        if id(frame.f_code) in forwards:
            names, rest, _, values = inspect.getargvalues(frame)
            return [*map(values.get, names), *values.get(rest or "", ())]
        frame = frame.f_back
    return []


def will_accumulate(leaf: Any) -> bool | None:
    """Whether this backward pass gives a leaf a gradient. None if `autograd.grad` takes it."""
    try:
        return leaf is not None and _C._will_engine_execute_node(leaf)
    except RuntimeError:
        return None


def hide_from_compiler(*kinds: type) -> None:
    """Make torch.compile break its graph at these tensors, and not guard on their real shapes."""
    import torch._dynamo

    torch._dynamo.config.nontraceable_tensor_subclasses.update(kinds)
    # Nor may it compile their properties. `not_compiled` would slow every use of one.
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for own in (value for kind in kinds for value in vars(kind).values()):
        for accessor in filter(None, (own.fget, own.fset) if isinstance(own, property) else ()):
            frames.set_code_exec_strategy(accessor.__code__, skip)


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


def gradient_hooks(tensor: Any, accumulated: bool = False) -> dict[int, Any]:
    """The hooks that get a tensor's gradient, or those that run once it has been accumulated."""
    return (tensor._post_accumulate_grad_hooks if accumulated else tensor._backward_hooks) or {}


def optimizer_marks(weight: Any) -> list[tuple[type, dict[str, Any]]]:
    """The class and arguments of each optimizer that `apply_optimizer_in_backward` gave it."""
    own = vars(weight)
    return list(zip(own.get("_optimizer_classes", ()), own.get("_optimizer_kwargs", ())))


def marked_instances(weight: Any) -> list[Any]:
    """Those optimizers themselves, if they were made."""
    return vars(weight).get("_in_backward_optimizers", [])


@functools.cache
def hide_marks_from_ddp(kind: type) -> None:
    """Let DDP pass over the marks of parameters of this class, whose optimizers run elsewhere.

    One mark makes it step that optimizer itself, on an accelerator's stream.
    """
    ddp: Any = nn.parallel.DistributedDataParallel
    set_up = ddp._setup_in_backward_optimizers

    def set_up_others(self: Any) -> None:
        every = self._module_parameters
        self._module_parameters = [own for own in every if not isinstance(own, kind)]
        set_up(self)
        self._module_parameters = every

    ddp._setup_in_backward_optimizers = set_up_others


def is_flattened_by_fsdp(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False)


def metadata_of(state_dict: Any) -> dict[str, Any]:
    """What a model's `state_dict` carries beside its entries, which `torch.save` keeps."""
    return getattr(state_dict, "_metadata", {})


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


def dcp_place(file: str, offset: int, length: int) -> Any:
    """How the metadata of torch.distributed.checkpoint says where a value's bytes are."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def call_hooks(module: nn.Module) -> list[Any]:
    """The hooks that run with the module's forward or backward."""
    return [hook for name in CALL_HOOKS for hook in vars(module)[name].values()]


class AnyNames(nn.ModuleDict):
    """A ModuleDict whose keys may have dots, or be names such as "items"."""

    def __init__(self, children: dict[str, nn.Module]) -> None:
        super().__init__()
        self._modules.update(children)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        known = tuple(f"{prefix}{name}." for name in self._modules)
        args[-2].extend(k for k in state_dict if k.startswith(prefix) and not k.startswith(known))
