"""References to a weight that outlive its swap, and so no longer mean the table."""

import functools
import gc
import logging
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from rowbank_proto.errors import InvalidInput

from ..torch_private import optimizer_marks
from .finding import Use, memory_of

log = logging.getLogger("rowbank")

_MOST_OBJECTS = 200_000  # A model may hold its whole data set.
_WAY_OUT = (
    'Use rb.offload(..., optimizer="follow"), which keeps the same parameter, or take the'
    " reference after rb.offload"
)


class StaleGradient:
    """The gradient hook of a weight that has been swapped out."""

    def __init__(self, name: str, in_model: bool) -> None:
        self._in_model, self._warned = in_model, False
        self._message = (
            f"a gradient reached the local weight that table {name!r} had before rb.offload, and"
            f" will never reach the table. {_WAY_OUT}"
        )

    def __call__(self, gradient: torch.Tensor) -> None:
        if self._in_model:
            raise InvalidInput(self._message)
        if not self._warned:  # The caller may be training the original on purpose.
            self._warned = True
            log.warning("%s", self._message)


def watch(model: nn.Module, uses: Sequence[Use], in_place: bool) -> "functools.partial[None]":
    """Guard the old weights of a swapped model, and return a check for its first lookup."""
    held = {memory_of(tensor) for tensor in _tensors_in(model)} if in_place else set()
    outside = {}
    for use in {id(use.holder.weight): use for use in reversed(uses)}.values():
        weight = use.holder.weight
        if not weight.requires_grad:
            continue
        in_model = memory_of(weight) in held
        weight.register_hook(StaleGradient(use.name, in_model))
        if in_model:
            _warn([use.name], "the model")
        elif in_place and not optimizer_marks(weight):  # Torch keeps a marked one.
            outside[use.name] = weakref.ref(weight)
    return functools.partial(_check_released, outside)


def _check_released(weights: dict[str, "weakref.ref[Any]"]) -> None:
    if any(weight() is not None for weight in weights.values()):
        gc.collect()
        if names := [name for name, weight in weights.items() if weight() is not None]:
            _warn(names, "something, such as an optimizer or a list of parameters,")
    weights.clear()


def _warn(names: list[str], holder: str) -> None:
    log.warning(
        "%s still holds the local weights that the tables %s had before rb.offload. Reading,"
        " writing or optimizing those does not touch the tables. %s",
        *(holder, sorted(names), _WAY_OUT),
    )


def _tensors_in(model: nn.Module) -> Iterator[torch.Tensor]:
    """The tensors that a model holds at any depth, nearest first, but not through globals."""
    queue: list[Any] = [model]
    seen = {id(model)}
    for item in queue:
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            yield item
        elif len(queue) < _MOST_OBJECTS and not _is_boundary(kind):
            inner = gc.get_referents(item)
            if kind is types.FunctionType:
                inner = [item.__closure__, item.__defaults__]
            for child in filter(gc.is_tracked, inner):
                if id(child) not in seen:
                    seen.add(id(child))
                    queue.append(child)


def _is_boundary(kind: type) -> bool:
    shared = issubclass(kind, type | types.ModuleType | types.FrameType | logging.Logger)
    return shared or str(kind.__module__).startswith(("rowbank.cluster", "rowbank.exchange"))
