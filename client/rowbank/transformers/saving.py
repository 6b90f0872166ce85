"""`save_pretrained`: transformers or PEFT writes the dense weights, and the tables are streamed."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from rowbank_proto.errors import CheckpointError, InvalidInput

from ..checkpoint.dense import dense_state_dict
from ..checkpoint.files import as_folder, sizes_in, sync
from ..checkpoint.manifest import Folder
from ..interchange.stored import TensorIndex
from ..job.team import awaits_group
from ..offloading.trainers import has_adapters
from ..tables.rows import converted
from ..tables.snapshot import Snapshot, read_at_one_step
from ..utils.progress import progress
from ..utils.torch_private import unwrapped
from .adapters import adapter_weights, check_bounded
from .hiding import remote_weights, without_tables
from .writing import RowCursor, StreamedTensor, write_tensors

_WHOLE, _ADAPTER = "model.safetensors", "adapter_model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors")


def save_pretrained(
    model: nn.Module, path: str | os.PathLike[str], max_shard_size: int | str = "50GB"
) -> None:
    """Write a folder, or an fsspec URL, that transformers loads without rowbank.

    A PEFT model gives its adapters, whose files also hold every table that was trained.
    `max_shard_size` divides the dense weights. In a job every rank calls this, and rank 0 writes.
    """
    if not isinstance(model, nn.Module) or not (weights := remote_weights(model)):
        raise InvalidInput(
            "save_pretrained takes a model with a table on the shards; any other has its own"
            " save_pretrained"
        )
    model, folder = unwrapped(model), as_folder(path)
    dense = dense_state_dict(model)  # Under FSDP2 all ranks take part.
    trainers = {weight._table.trainer for weight in weights.values()}
    if len(trainers) > 1:
        raise InvalidInput("the model's tables must all be offloaded on one connection")
    job = trainers.pop().job

    def write() -> None:
        if job.team.rank == 0:
            try:
                _write(model, dense, folder, max_shard_size)
            except (OSError, safetensors.SafetensorError) as error:
                raise CheckpointError(f"cannot save in {folder}: {error}") from None

    if not awaits_group():
        job.on_rank_zero(write)


def _write(model: Any, dense: dict[str, Any], folder: Folder, max_shard_size: int | str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    beside = folder if isinstance(folder, Path) else None
    for left in beside.glob(".rowbank-saving-*") if beside else ():  # By a save that was killed.
        shutil.rmtree(left)
    with tempfile.TemporaryDirectory(prefix=".rowbank-saving-", dir=beside) as name:
        draft, kept = Path(name), None
        if has_adapters(model):
            _draft_adapters(model, dense, draft)
        elif isinstance(model, transformers.PreTrainedModel):
            save = type(model).save_pretrained
            save(model, draft, state_dict=dict(dense), max_shard_size=max_shard_size)
            kept = _write_shards(model, draft, folder)
        else:
            _draft_file(draft / _WHOLE, dense, remote_weights(model))
        # The index goes last. Until then, an earlier one still leads to the earlier weights.
        for file in sorted(draft.rglob("*"), key=lambda own: own.name == _INDEX):
            if file.is_file():
                _publish(file, folder / file.relative_to(draft).as_posix())
    for name in sizes_in(folder) if kept else ():
        if name == _WHOLE or (_SHARD.fullmatch(name) and name not in (kept or ())):
            (folder / name).unlink(missing_ok=True)


def _publish(file: Path, target: Folder) -> None:
    (target / "..").resolve().mkdir(parents=True, exist_ok=True)
    if isinstance(target, Path):
        sync(file)
        file.replace(target)
    else:
        target.upload(str(file))


def _draft_adapters(model: Any, dense: dict[str, Any], draft: Path) -> None:
    with without_tables(model):
        type(model).save_pretrained(model, str(draft), state_dict=dense)
    is_wrapped = not isinstance(model, transformers.PreTrainedModel)
    for adapter in model.peft_config if is_wrapped else model.active_adapters():
        file = draft / (adapter if is_wrapped and adapter != "default" else "") / _ADAPTER
        if weights := adapter_weights(model, adapter):
            own = safetensors.torch.load_file(file)
            file.unlink()  # Those tensors may still be mapped from it.
            _draft_file(file, own, weights)


def _draft_file(file: Path, dense: Mapping[str, torch.Tensor], weights: dict[str, Any]) -> None:
    """One file for everything, as PEFT and a plain module's `load_state_dict` need."""
    tensors = {k: StreamedTensor(v.dtype, tuple(v.shape), [v.cpu()]) for k, v in dense.items()}
    pieces = {key: {key: len(weight)} for key, weight in weights.items()}
    _stream(weights, pieces, lambda tables: write_tensors(file, tensors | tables))


def _write_shards(model: Any, draft: Path, folder: Folder) -> set[str]:
    """Give each table's tensors files in the folder, and the draft an index. Returns its files."""
    tied, every = model.get_expanded_tied_weights_keys(all_submodels=True), remote_weights(model)
    weights = {key: own for key, own in every.items() if every.get(tied.get(key)) is not own}
    pieces = {key: _pieces(model, key, weight) for key, weight in weights.items()}
    dense_files = sorted(draft.glob("model*.safetensors"))
    count = len(dense_files) + sum(map(len, pieces.values()))
    names = [f"model-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)]
    if sizes_in(folder).keys() & names:  # The earlier model must stay whole until this one is.
        mark = uuid.uuid4().hex[:8]
        names = [name.replace("model", f"model-{mark}") for name in names]
    files, total = {}, 0
    for file, name in zip(dense_files, names):
        for key, stored in TensorIndex(file.rename(draft / name)).items():
            files[key] = name
            total += StreamedTensor(stored.dtype or torch.uint8, stored.shape, ()).bytes
    files |= zip((key for own in pieces.values() for key in own), names[len(dense_files) :])
    total += sum(weight.numel() * weight.dtype.itemsize for weight in weights.values())

    def write(tables: dict[str, StreamedTensor]) -> None:
        for key, tensor in tables.items():
            write_tensors(folder / files[key], {key: tensor})

    try:
        _stream(weights, pieces, write)
    except BaseException:
        for name in names:
            with contextlib.suppress(OSError):
                (folder / name).unlink(missing_ok=True)
        raise
    metadata = {"total_parameters": model.num_parameters(), "total_size": total}
    index = {"metadata": metadata, "weight_map": files}
    (draft / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return set(names)


def _pieces(model: Any, key: str, weight: Any) -> dict[str, int]:
    """The rows of each tensor that holds a table in this model's files, by name and in order.

    If its format does more than rename and divide the table, the model's own key serves instead.
    """
    whole = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    parts, start = revert_weight_conversion(model, {key: whole}), 0
    for part in parts.values():
        is_view = part.untyped_storage() is whole.untyped_storage()
        form = (part.shape[1:], part.stride(), part.storage_offset())
        if not is_view or form != (whole.shape[1:], whole.stride(), start * whole.shape[1]):
            return {key: len(whole)}
        start += len(part)
    return {name: len(part) for name, part in parts.items()}


def _stream(
    weights: dict[str, Any],
    pieces: dict[str, dict[str, int]],
    write: Callable[[dict[str, StreamedTensor]], None],
) -> None:
    """Call `write` with the tables' pieces, all from one step. It must read a table's in order."""
    tables = list(dict.fromkeys(weight._table for weight in weights.values()))
    for table in tables:
        check_bounded(table)

    def rows(snapshot: Snapshot, weight: Any) -> Iterator[torch.Tensor]:
        for block in snapshot.dense_blocks(name := weight._table.name):
            yield converted(name, block, weight.dtype)

    def read(snapshot: Snapshot) -> None:
        snapshot.check_sound()
        tensors = {}
        with progress("saving tables", sum(map(len, weights.values()))) as advance:
            for key, weight in weights.items():
                cursor, dim = RowCursor(rows(snapshot, weight), advance), weight.shape[1]
                for name, count in pieces[key].items():
                    tensors[name] = StreamedTensor(weight.dtype, (count, dim), cursor.take(count))
            write(tensors)

    bound = [table.readable() for table in tables]
    read_at_one_step(tables[0].trainer.catalog, bound, read, lenient=False)
