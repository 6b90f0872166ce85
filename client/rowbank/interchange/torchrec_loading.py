"""Loading a TorchRec checkpoint: check it, read the dense state, and switch all tables at once."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from rowbank_proto.errors import InvalidInput
from rowbank_proto.v1 import shard_pb2 as pb

from ..checkpoint.dense import load_dense_state_dict
from ..checkpoint.manifest import Folder
from ..parameters import is_remote
from ..parameters.holders import STEPS
from ..parameters.rules import reader_for
from ..tables.catalog import Catalog
from ..tables.config import optimizer_spec
from ..tables.rows import column_slices
from ..tables.update_rules import BY_RULE
from .creating import write_blocks
from .dcp_reading import read_value
from .torchrec_keys import SavedKeys
from .torchrec_model import KeyedModel, parameters_in, state_names
from .torchrec_tables import TorchRecTable

_ACTION = "load a TorchRec checkpoint"


def load_torchrec(model: KeyedModel, folder: Folder, model_key: Any, weights_only: bool) -> None:
    catalog = model.catalog
    catalog.connection.check_writable(_ACTION)
    catalog.job.finish_saves()
    saved = SavedKeys(folder, model, model_key)
    first_keys = {table.name: key for key, table in reversed(model.tables.items())}
    tables = [
        TorchRecTable(saved, key, table, model.rule_of(table), weights_only)
        for key, table in model.tables.items()
        if key == first_keys[table.name]
    ]
    dense = {key: _dense_value(saved, key, own, weights_only) for key, own in model.dense.items()}
    optimizers = [] if weights_only else model.optimizers
    states = [_optimizer_state(saved, model, optimizer) for optimizer in optimizers]

    catalog.job.on_rank_zero(lambda: catalog.connection.following(lambda: _fill(catalog, tables)))
    catalog.job.note_change()
    catalog.refresh()
    for own in tables:
        for table in list(own.table.stored().parameters):
            table.note_load()
    load_dense_state_dict(model.module, dense)
    for optimizer, state in zip(optimizers, states):
        load_dense_state_dict(optimizer, state)


def _dense_value(saved: SavedKeys, key: str, own: Any, weights_only: bool) -> Any:
    entry = saved.entries[saved.value(key)]
    if isinstance(own, torch.Tensor) and (entry.dtype is None or entry.shape != own.shape):
        raise InvalidInput(
            f"{saved.folder} has {key!r} as {list(entry.shape)}, and the model as"
            f" {list(own.shape)}; give it the saved shape"
        )
    if not weights_only and any(name.endswith(".momentum1") for name in saved.state(key)):
        raise InvalidInput(
            f"{saved.folder} has a fused optimizer's state for {key!r}, which is local in this"
            " model; offload that table too, or pass weights_only=True"
        )
    return read_value(saved.value(key), entry)


def _optimizer_state(saved: SavedKeys, model: KeyedModel, optimizer: Optimizer) -> dict[str, Any]:
    """Its `state_dict` with the saved state of the dense parameters, and its own settings."""
    dense = {
        number: (model.keys[parameter], group)
        for number, (parameter, group) in enumerate(parameters_in(optimizer))
        if not is_remote(parameter) and parameter.requires_grad
    }
    found = {number: saved.state(key) for number, (key, _) in dense.items()}
    for number, (key, group) in dense.items():
        needed: list[str] = []
        with contextlib.suppress(InvalidInput):  # Only the usual optimizers' names are known.
            needed = state_names(reader_for(optimizer, key)(group).rule)
        is_unused = not found[number] and any(found.values())  # It has never had a gradient.
        if not is_unused and not found[number].keys() >= set(needed):
            raise InvalidInput(
                f"{saved.folder} has the state {sorted(found[number])} for {key!r}, and"
                f" {type(optimizer).__name__} needs {needed}; use the optimizer that trained it,"
                " or leave this one out"
            )
    state = {
        number: {name: read_value(key, saved.entries[key]) for name, key in own.items()}
        for number, own in found.items()
        if own
    }
    return {"state": state, "param_groups": optimizer.state_dict()["param_groups"], STEPS: {}}


def _fill(catalog: Catalog, tables: Sequence[TorchRecTable]) -> None:
    with catalog.job.changing(_ACTION):
        creations = []
        for own, found in zip(tables, catalog.find([own.table.name for own in tables])):
            record = catalog.renew(found.table)
            record.optimizer_start, record.confirmed, record.unsaved = 0, time.time(), False
            if record.spec.optimizer.rule != own.rule:  # Each step brings the settings.
                record.spec.optimizer.CopyFrom(optimizer_spec(BY_RULE[own.rule]()))
            creations.append(pb.Creation(table=record, step=own.step))
        with catalog.creating(creations, replace=True):
            for own, creation in zip(tables, creations):
                blocks = own.blocks(column_slices(creation.table))
                write_blocks(catalog.connection, creation.table, blocks, own.rows)
