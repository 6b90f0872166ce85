"""Refusing a run of transformers' `Trainer` that would fail at its first checkpoint.

`Trainer` asks nothing of a model before it trains, so the check joins the method that tells its
callbacks. That is done only in a program that has imported transformers and has such a table.
"""

import functools
import importlib
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from rowbank_proto.errors import InvalidInput
from rowbank_proto.sizes import format_size

from ..parameters import table as tables
from ..parameters.parameter import RemoteParameter
from ..utils.torch_private import unwrapped


class SavesTables:
    """The mark of a callback that keeps tables out of `Trainer`'s own files."""


def watch_trainers(model: nn.Module) -> None:
    if "transformers" in sys.modules and any(map(_excess, model.parameters())):
        _install()


def has_adapters(model: nn.Module) -> bool:
    """Whether `save_pretrained` writes PEFT's adapters, and not the whole model."""
    model, peft = unwrapped(model), sys.modules.get("peft")
    is_wrapped = peft is not None and isinstance(model, peft.PeftModel)
    return is_wrapped or getattr(model, "_hf_peft_config_loaded", False)


def _excess(weight: Any) -> str:
    """Why a parameter cannot be fetched whole, if it cannot."""
    if not isinstance(weight, RemoteParameter):
        return ""
    size = 4 * weight._table.dim * weight._table.bound.spec.num_embeddings
    if size > tables.MAX_WHOLE_BYTES:
        return f"takes {format_size(size)}, and the limit is {format_size(tables.MAX_WHOLE_BYTES)}"
    return "" if size else "has open ids"


@functools.cache
def _install() -> None:
    handler = importlib.import_module("transformers.trainer_callback").CallbackHandler
    begin = handler.on_train_begin

    @functools.wraps(begin)
    def on_train_begin(self: Any, args: Any, *rest: Any, **options: Any) -> Any:
        if args.save_strategy != "no":
            _check(self.model, self.callbacks)
        return begin(self, args, *rest, **options)

    handler.on_train_begin = on_train_begin


def _check(model: nn.Module, callbacks: Iterable[Any]) -> None:
    if any(isinstance(callback, SavesTables) for callback in callbacks):
        return
    weight: Any
    for key, weight in model.named_parameters():
        # An adapter's checkpoint has no frozen weight, but for an embedding that it adapts.
        is_saved = weight.requires_grad or not has_adapters(model) or ".base_layer." in key
        if is_saved and (why := _excess(weight)):
            raise InvalidInput(
                f"table {weight._table.name!r} does not fit in Trainer's checkpoints: it {why}."
                " Give Trainer callbacks=[rowbank.transformers.CheckpointTables(cluster)], or set"
                ' save_strategy="no"'
            )
