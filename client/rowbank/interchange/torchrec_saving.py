"""Saving an offloaded model as the checkpoint that `DistributedModelParallel` would have."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.errors import InvalidInput

from ..checkpoint.dense import dense_state_dict
from ..checkpoint.manifest import Folder
from ..parameters.arrays import as_shown
from ..tables.rows import RowBlock, column_slices, reslice, state_widths
from ..tables.snapshot import Snapshot, read_at_one_step
from ..utils.progress import progress
from .dcp_writing import DcpWriter, KeyPath, writing_dcp
from .torchrec_model import (
    KeyedModel,
    TableRule,
    fused_names,
    in_collection,
    parameters_in,
    state_names,
)
from .torchrec_tables import equal_slices

_PAGES_IN_A_PIECE = 2  # DCP's metadata lists every piece, and all ranks read all of that.


class TorchRecSaving:
    def __init__(
        self, model: KeyedModel, model_path: KeyPath, optimizer_path: KeyPath, column_shards: Any
    ) -> None:
        self._model, self._model_path = model, model_path
        self._state_path = (*optimizer_path, "state")
        self._bounds = [table.readable() for table in model.tables.values()]
        for bound in self._bounds:
            if not bound.spec.num_embeddings:
                raise InvalidInput(
                    f"table {bound.name!r} has open ids, and TorchRec's tables have a fixed number"
                    " of rows; write it with cluster.export"
                )
        self._rules = {key: model.rule_of(table) for key, table in model.tables.items()}
        self._shards = self._checked({} if column_shards is None else column_shards)

    def _checked(self, column_shards: Any) -> Mapping[str, int]:
        dims = {t.name: t.dim for key, t in self._model.tables.items() if in_collection(key)}
        if not isinstance(column_shards, Mapping) or not all(
            name in dims and isinstance(count, int) and count > 0 and dims[name] % count == 0
            for name, count in column_shards.items()
        ):
            raise InvalidInput(
                "column_shards must map tables to numbers that divide their widths, which are"
                f" {dict(itertools.islice(dims.items(), 20))}; it is {column_shards!r}"
            )
        return column_shards

    def save(self, folder: Folder, extra: Any) -> None:
        model, dense = self._model, self._dense_state(extra)
        total = sum(bound.spec.num_embeddings for bound in self._bounds)

        def write(snapshot: Snapshot) -> None:
            snapshot.check_sound()
            with writing_dcp(folder) as writer, progress("saving", total) as advance:
                for state in dense:
                    writer.add_nested(state)
                for key in model.tables:
                    self._write_table(writer, snapshot, key, advance)

        model.catalog.job.on_rank_zero(
            lambda: read_at_one_step(model.catalog, self._bounds, write, lenient=False)
        )

    def _dense_state(self, extra: Any) -> list[Mapping[str, Any]]:
        """The nested dicts of all but the tables. Under FSDP2 this communicates."""
        model, states = self._model, dict[str, Any]()
        for optimizer in model.optimizers:
            keys = [model.keys[parameter] for parameter, _ in parameters_in(optimizer)]
            states |= {keys[at]: own for at, own in dense_state_dict(optimizer)["state"].items()}
        weights = dense_state_dict(model.module)
        taken = {self._state_path[0], *(self._model_path[:1] or (*weights, *model.tables))}
        extra = {} if extra is None else extra
        if not isinstance(extra, Mapping) or taken & extra.keys():
            raise InvalidInput(
                "extra must be a dict, without the keys that the model and the optimizer are under"
            )
        return [_nested(self._model_path, weights), _nested(self._state_path, states), extra]

    def _write_table(
        self, writer: DcpWriter, snapshot: Snapshot, key: str, advance: Callable[[int], None]
    ) -> None:
        """The state goes under the fused optimizer's names, and a data-parallel table's too."""
        table = self._model.tables[key]
        found = snapshot.tables[table.name]
        spec, slices = found.table.spec, column_slices(found.table)
        rule, initial_sum = self._rules[key] or TableRule(Rule.SGD, table.bound.initial_sum)
        if state_widths(spec, slices):  # Otherwise its optimizer may have yet to take a step.
            rule = Rule(spec.optimizer.rule)
        rows, fused, path = spec.num_embeddings, fused_names(key, rule), (*self._state_path, key)
        shards = equal_slices(spec.dim, self._shards.get(table.name, 1))
        for block in _joined(snapshot.dense_blocks(table.name)):
            start = int(block.ids[0])
            writer.add_piece([(*self._model_path, key)], (rows, spec.dim), start, block.weights)
            for name in state_names(rule):
                is_statistic = name in STATE[rule].scalars
                shape = (len(block.ids), len(slices) if is_statistic else spec.dim)
                values = block.state[name] if block.state else np.zeros(shape, np.float32)
                values = as_shown(initial_sum, name, values)
                plain, sharded = [(*path, name)], [(*path, fused[name])] if fused else []
                if not is_statistic:
                    writer.add_piece(plain + sharded, (rows, spec.dim), start, _copy(values))
                    continue
                whole = reslice(values, slices, [(0, spec.dim)])
                writer.add_piece(plain, (rows, 1), start, _copy(whole))
                for at, own in enumerate(reslice(values, slices, shards).T if fused else ()):
                    writer.add_piece(sharded, (rows * len(shards),), at * rows + start, _copy(own))
            advance(len(block.ids))
        if state_names(rule):
            steps = float(found.step - found.table.optimizer_start)
            writer.add_piece([(*path, "step")], (), 0, torch.tensor(steps, device="cpu"))


def _copy(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.float32, order="C"))


def _nested(path: KeyPath, state: Mapping[str, Any]) -> Mapping[str, Any]:
    return {path[0]: _nested(path[1:], state)} if path and state else state


def _joined(blocks: Iterator[RowBlock]) -> Iterator[RowBlock]:
    while some := list(itertools.islice(blocks, _PAGES_IN_A_PIECE)):
        yield RowBlock(
            np.concatenate([block.ids for block in some]),
            torch.cat([block.weights for block in some]),
            {name: np.concatenate([own.state[name] for own in some]) for name in some[0].state},
        )
