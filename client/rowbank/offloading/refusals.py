"""What a swap would silently lose. Each check raises InvalidInput with the reason."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from rowbank_proto.errors import InvalidInput

from ..torch_private import (
    FORWARD_HOOKS,
    MODULE_HOOKS,
    MODULE_REGISTRIES,
    gradient_hooks,
    parameters_of,
)
from .finding import Use, base_of, is_plain, walk
from .stale import StaleGradient

# They keep their own references to parameters, or have scattered them already.
_WRAPPERS = (
    "DistributedModelParallel",
    "DistributedDataParallel",
    "DataParallel",
    "FullyShardedDataParallel",
    "FSDPModule",
    "ShardedModule",
)
HARMLESS = ("__init__", "__repr__", "extra_repr", "reset_parameters", "__dict__", "__weakref__")


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(
            f"cannot offload table {name!r}: {error}. To keep it local, pass exclude=[{name!r}]"
        ) from None


def check_unwrapped(model: nn.Module) -> None:
    for path, module in walk(model):
        for kind in type(module).__mro__:
            if kind.__name__ in _WRAPPERS and any(map(_is_sparse, module.modules())):
                where = f"module {path!r}" if path else "the model"
                raise InvalidInput(
                    f"{where} is already wrapped in {kind.__name__}; offload the plain model, and"
                    " then wrap it in DistributedDataParallel"
                )


def _is_sparse(module: nn.Module) -> bool:
    sharded = any(kind.__name__ == "ShardedModule" for kind in type(module).__mro__)
    return sharded or base_of(module) is not None


def check_module(module: nn.Module, parts: set[str], swapped: bool = True) -> None:
    """Check that the module does nothing but what its base class does with `parts`."""
    base, label = base_of(module), type(module).__name__
    if base is None:
        raise InvalidInput(f"{label} is not an embedding module")
    if extra := {name for kind in MODULE_REGISTRIES for name in vars(module)[kind]} - parts:
        raise InvalidInput(f"{label} also holds {min(extra)!r}")
    added = [vars(kind) for kind in type(module).__mro__ if kind not in base.__mro__]
    for name, value in (entry for entries in added for entry in entries.items()):
        if hasattr(value, "__get__") and name not in HARMLESS:
            raise InvalidInput(f"{label} defines {name}, which its replacement would lack")
    if "forward" in vars(module):
        raise InvalidInput(f"the forward of {label} has been replaced")
    for name in MODULE_HOOKS:  # A swapped module's forward hooks move to its replacement.
        if getattr(module, name) and not (swapped and name in FORWARD_HOOKS):
            raise InvalidInput(f"{label} has {name.strip('_').replace('_', ' ')}")


def plain_weight(holder: nn.Module) -> nn.Parameter:
    weight = parameters_of(holder).get("weight")
    if type(weight) is not nn.Parameter or weight.dim() != 2 or weight.layout != torch.strided:
        raise InvalidInput("its weight is not a plain 2-D parameter")
    return weight


def check_use(use: Use) -> None:
    holder = use.holder
    check_module(holder, {"weight"}, swapped=holder is use.owner)
    if holder is not use.owner:
        check_module(use.owner, {"embedding_bags", "embeddings"})
    weight = plain_weight(holder)
    hooks = [hook for hook in gradient_hooks(weight) if not isinstance(hook, StaleGradient)]
    if hooks or gradient_hooks(weight, accumulated=True):
        raise InvalidInput("its weight has gradient hooks, and its gradient is never local")
    if getattr(holder, "mode", "sum") not in ("sum", "mean"):
        raise InvalidInput(f"mode={holder.mode!r} is not supported, only 'sum' and 'mean'")
    if holder.max_norm is not None:
        raise InvalidInput("max_norm rewrites rows as they are read, and lookups never write")
    if holder.scale_grad_by_freq:
        raise InvalidInput("scale_grad_by_freq is not supported")
    if holder is not use.owner and holder.padding_idx is not None:
        raise InvalidInput("a collection's tables cannot have a padding_idx")


def check_sharing(model: nn.Module, uses: Sequence[Use], chosen: Sequence[Use]) -> None:
    """Check that nothing would go on using a local copy of a chosen weight."""
    by_memory: dict[Any, Use] = {}
    in_collections = set()
    for use in chosen:
        weight = use.holder.weight
        first = by_memory.setdefault(_memory(weight), use)
        with refusing(use.name):
            if first.holder.weight is not weight or (use.owner, id(weight)) in in_collections:
                raise InvalidInput(f"it shares its memory with table {first.name!r}")
        in_collections.add((use.owner, id(weight)))
    holders = {use.holder for use in chosen} - {use.holder for use in set(uses) - set(chosen)}
    swapped = {id(part): use for use in chosen for part in (use.owner, use.holder)}
    for path, module in model.named_modules():
        if module in holders:
            continue
        for name, value in _attributes(module):
            if isinstance(value, torch.Tensor):
                found, reason = by_memory.get(_memory(value)), "its weight is tied to"
            else:
                found = swapped.get(id(getattr(value, "__self__", value)))
                reason = "it is also held, outside the module tree, in"
            if found:
                with refusing(found.name):
                    raise InvalidInput(f"{reason} {f'{path}.{name}'.lstrip('.')!r}")


def _memory(tensor: torch.Tensor) -> Any:
    has_address = is_plain(tensor) and tensor.data_ptr()
    return (tensor.device, tensor.data_ptr()) if has_address else id(tensor)


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """All that a module holds but its children, looking one level into containers."""
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False)
    for name, value in vars(module).items():
        if name not in MODULE_REGISTRIES:
            value = list(value.values()) if isinstance(value, dict) else value
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, torch.Tensor | nn.Module) or inspect.ismethod(item):
                    yield name, item
