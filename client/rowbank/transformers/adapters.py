"""PEFT: which tables belong to an adapter, and giving one its own copy of a table."""

import contextlib
import functools
import glob
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
from torch import nn

from rowbank_proto.errors import InvalidInput

from ..cluster.connecting import Cluster
from ..offloading.offload import offload_rows
from ..offloading.trainers import has_adapters
from ..parameters import is_remote
from ..parameters.table import RemoteTable, Stepper
from ..tables.rows import RowBlock
from ..tables.snapshot import Snapshot
from ..utils.checks import check_cluster
from .hiding import remote_weights, replaced

_ADAPTERS_OWN = ".modules_to_save."  # In the key of a weight that PEFT has copied for an adapter.
_NOT_INHERITED = ("name", "embedding_dim", "feature_names", "pooling", "optimizer", "frozen")


def get_peft_model(model: nn.Module, peft_config: Any, cluster: Cluster, **options: Any) -> Any:
    """Like `peft.get_peft_model`, but a table in `modules_to_save` is copied on the shards.

    The adapter trains the copy, which is named `<table>.<adapter>`, and the original stays frozen.
    `if_exists` is as in `rb.offload`, and other `options` go to PEFT. Call this on every rank.
    """
    import peft

    check_cluster(cluster)
    if_exists = options.pop("if_exists", None)
    copies: dict[Any, Any] = {}  # The weight that each of PEFT's copies was made from.

    def copy(weight: Any, memo: Any) -> nn.Parameter:
        values = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        copies[new := nn.Parameter(values, weight.requires_grad)] = weight
        return new

    with contextlib.ExitStack() as stack:
        for weight in set(remote_weights(model).values()):
            stack.enter_context(replaced(weight, "__deepcopy__", functools.partial(copy, weight)))
        adapted = peft.get_peft_model(model, peft_config, **options)
    adapter = options.get("adapter_name", "default")
    for path, holder in adapted.named_modules():
        if isinstance(holder, nn.Embedding | nn.EmbeddingBag) and holder.weight in copies:
            original = copies.pop(holder.weight)
            _offload_copy(adapted, path, original._table, adapter, cluster, if_exists)
            holder.to(original.device)
    for new, original in copies.items():  # A tied head, which PEFT unties.
        torch.utils.swap_tensors(new, nn.Parameter(original.full_tensor(), new.requires_grad))
    return adapted


def _offload_copy(
    model: nn.Module, path: str, table: RemoteTable, adapter: str, cluster: Cluster, if_exists: Any
) -> None:
    def blocks() -> Iterator[RowBlock]:
        with Snapshot(table.trainer.catalog, [table.readable().name]) as snapshot:
            for block in snapshot.dense_blocks(table.name):
                yield RowBlock(block.ids, block.weights)

    check_bounded(table)
    config, pattern = table.handle.config, glob.escape(path)
    names = [entry.name for entry in fields(config) if entry.name not in _NOT_INHERITED]
    settings = {name: getattr(config, name) for name in names} | {"name": f"{table.name}.{adapter}"}
    offload_rows(
        model,
        cluster,
        {model.get_submodule(path): blocks},
        optimizer=None if table.stepper is Stepper.TORCH_OPTIMIZER else config.optimizer,
        fused=table.stepper is not Stepper.SPARSE_OPTIMIZER,
        include=pattern,
        overrides={pattern: settings},
        if_exists=if_exists,
    )


def check_bounded(table: RemoteTable) -> None:
    if not table.stored().spec.num_embeddings:
        raise InvalidInput(
            f"table {table.name!r} has open ids, so no tensor can hold it; give it a"
            " num_embeddings, or write it with cluster.save or cluster.export"
        )


def saved_weights(model: nn.Module) -> dict[str, Any]:
    """The tables that a checkpoint needs. Beside an adapter, the base model has the untrained."""
    return {
        key: weight
        for key, weight in remote_weights(model).items()
        if not has_adapters(model) or _ADAPTERS_OWN in key or _is_trained(weight._table)
    }


def _is_trained(table: RemoteTable) -> bool:
    return table.is_trainable() or table.handle.step > 0


def adapter_weights(model: Any, adapter: str) -> dict[str, Any]:
    """The tables for an adapter's file, by their keys there: PEFT's choice, and any trained one."""
    import peft

    chosen = peft.get_peft_model_state_dict(model, adapter_name=adapter)
    others = {key: own for key, own in saved_weights(model).items() if _ADAPTERS_OWN not in key}
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    return {
        prefix + key: own._recipe.source.table.parameter
        for key, own in (others | chosen).items()
        if is_remote(own)
    }
