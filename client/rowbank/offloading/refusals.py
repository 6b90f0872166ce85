"""The models and weights that cannot be offloaded. Each check raises InvalidInput."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from rowbank_proto.errors import InvalidInput

from ..parameters import is_remote
from ..utils.torch_private import MODULE_REGISTRIES, parameters_of
from .finding import Use, base_of, memory_of, walk

# They keep their own references to parameters, or have scattered them already.
_WRAPPERS = {
    *("DistributedModelParallel", "DistributedDataParallel", "DataParallel"),
    *("FullyShardedDataParallel", "FSDPModule", "ShardedModule"),
}
_MANAGED_COLLISION = "BaseManagedCollisionEmbeddingCollection"


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(
            f"cannot offload table {name!r}: {error}. To keep it local, pass exclude=[{name!r}]"
        ) from None


def _class_names(module: nn.Module) -> list[str]:
    return [kind.__name__ for kind in type(module).__mro__]


def check_unwrapped(model: nn.Module) -> None:
    for path, module in walk(model):
        for kind in filter(_WRAPPERS.__contains__, _class_names(module)):
            if any(base_of(m) or "ShardedModule" in _class_names(m) for m in module.modules()):
                where = f"module {path!r}" if path else "the model"
                raise InvalidInput(
                    f"{where} is already wrapped in {kind}; offload the plain model, and then wrap"
                    " it in DistributedDataParallel"
                )


def check_weights(model: nn.Module, uses: Sequence[Use]) -> None:
    managers = (module for module in model.modules() if _MANAGED_COLLISION in _class_names(module))
    managed = {inner for module in managers for inner in module.modules()}
    for use in uses:
        weight = parameters_of(use.holder).get("weight")
        with refusing(use.name):
            if is_remote(weight):
                raise InvalidInput("it is on the shards already")
            if (
                type(weight) is not nn.Parameter
                or weight.dim() != 2
                or weight.layout != torch.strided
            ):
                raise InvalidInput("its weight is not a plain 2-D parameter")
            if use.holder in managed:
                raise InvalidInput(
                    "managed collision needs DistributedModelParallel to reset its slots. Offload"
                    " the plain collection with open ids, by overrides={'*': {'num_embeddings':"
                    " None}}, and give it the raw ids"
                )
    # Another tensor on a weight's memory would go on with the old values.
    owners = {memory_of(use.holder.weight): use for use in uses}
    for path, tensor in _tensors(model, "", set()):
        if (owner := owners.get(memory_of(tensor))) and tensor is not owner.holder.weight:
            with refusing(owner.name):
                raise InvalidInput(
                    f"{path!r} is another tensor on its memory; tie the parameter itself, or take"
                    " that view after rb.offload"
                )


def _tensors(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor that a model holds, at any depth of modules and containers."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, nn.Module | dict | list | tuple):
        held = vars(value) if isinstance(value, nn.Module) else value
        for key, item in held.items() if isinstance(held, dict) else enumerate(held):
            hidden = key in MODULE_REGISTRIES
            yield from _tensors(item, path if hidden else f"{path}.{key}".lstrip("."), seen)
