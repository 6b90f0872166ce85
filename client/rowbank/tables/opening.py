"""Opening a module's tables: attach to those that exist, and create the rest."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rowbank_proto.errors import Error, InvalidInput
from rowbank_proto.specs import covers, take_settings
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..utils.checks import one_of
from .bound import BoundTable
from .catalog import Catalog, same_rows, shape_of
from .config import Table, to_spec
from .growing import grow, is_ahead
from .planner import plan
from .rows import RowBlock, write_rows
from .survey import Found, Survey
from .update_rules import BY_RULE

log = logging.getLogger("rowbank")

_CHECK_RANKS_SECONDS = 2.0


class Opening(NamedTuple):
    table: Table  # With no optimizer, an existing table keeps its own and a new one gets SGD.
    padding_id: int | None = None
    # Writes a new table's first rows, on rank 0, before anyone else can see the table.
    fill: Callable[[table_pb2.Table], None] | None = None


def open_tables(catalog: Catalog, openings: Sequence[Opening], if_exists: str) -> list[BoundTable]:
    """Every rank may call this at once. Nothing changes unless all the tables can be opened."""
    one_of(if_exists, "if_exists", "attach", "error", "reset")
    job, names = catalog.job, [opening.table.name for opening in openings]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InvalidInput(f"two tables are named {twice!r}")
    specs = {o.table.name: to_spec(o.table, o.padding_id) for o in openings}
    reading = catalog.connection.options.read_only
    if reading and if_exists != "attach":
        catalog.connection.check_writable(f"use if_exists={if_exists!r}")
    job.drain()
    # Checked before claiming, so that a mistake does not fence a running job.
    survey = catalog.survey(names)
    if if_exists == "attach":
        existing = [o for o in openings if reading or o.table.name in survey.published]
        reading = reading or (len(existing) == len(names) and all(o.table.frozen for o in openings))
        for opening, found in zip(existing, catalog.find([o.table.name for o in existing], survey)):
            _check_fit(catalog, survey, opening, specs[opening.table.name], found.table, reading)
    elif if_exists == "error":
        _check_absent(catalog, survey, names)
    if reading:
        return list(map(catalog.bind, catalog.find(names, survey)))
    new = {name for name in names if if_exists != "attach" or name not in survey.published}
    plan([specs[name] for name in new], survey.loads(new))  # Raises if a request cannot be met.
    with job.changing("open tables for training"):
        if if_exists != "attach":
            catalog.openings.update(names)
        bound = catalog.connection.following(lambda: _open(catalog, openings, specs, if_exists))
    for opening, table in zip(openings, bound):
        catalog.asked_sizes[table.record.lineage] = specs[table.name].num_embeddings
        if opening.table.optimizer and not opening.table.frozen:
            table.use(opening.table.optimizer)
    return bound


def _open(
    catalog: Catalog,
    openings: Sequence[Opening],
    specs: dict[str, table_pb2.TableSpec],
    if_exists: str,
) -> list[BoundTable]:
    names = list(specs)
    alone = if_exists != "attach" or any(opening.fill for opening in openings)
    created = set()
    if alone and catalog.job.team.rank:
        _wait_for_rank_zero(catalog, names, if_exists != "attach")
    else:
        created = _create(catalog, openings, specs, if_exists)
    survey = catalog.survey(names)
    catalog.complete(survey, names)
    tables = catalog.find(names, survey)
    changed = []
    for opening, found in zip(openings, tables):
        spec = specs[opening.table.name]
        _check_fit(catalog, survey, opening, spec, found.table, reading=False)
        if spec.name not in created:
            _announce(spec, found)
        if not opening.table.frozen and _take_settings(opening, spec, found.table.spec):
            changed.append(found.table)
    catalog.configure(changed)
    if _grow_to_fit(catalog, specs, tables):
        tables = catalog.find(names)
    # rb.offload, whose openings have a fill, does more than warn.
    _warn_of_training(
        catalog, [f for o, f in zip(openings, tables) if not (o.table.frozen or o.fill)]
    )
    return list(map(catalog.bind, tables))


def _is_ours(catalog: Catalog, survey: Survey, name: str, opening: int) -> bool:
    """Whether a rank of this job made the table, for that opening of it or a later one."""
    records = map(survey.record, survey.published.get(name, ()))
    return any(r.job == catalog.job.team.job and r.opening >= opening for r in records)


def _check_absent(catalog: Catalog, survey: Survey, names: list[str]) -> None:
    for name in names:
        opening = catalog.openings[name] + 1
        if name in survey.published and not _is_ours(catalog, survey, name, opening):
            raise InvalidInput(
                f"table {name!r} already exists; pass if_exists='attach' to keep its rows,"
                " or 'reset' to discard them"
            )


def _create(
    catalog: Catalog,
    openings: Sequence[Opening],
    specs: dict[str, table_pb2.TableSpec],
    if_exists: str,
) -> set[str]:
    survey, replace = catalog.survey(list(specs)), if_exists == "reset"

    def is_due(name: str) -> bool:
        if replace:  # A move may have interrupted this opening after it had made the table.
            return not _is_ours(catalog, survey, name, catalog.openings[name])
        return name not in survey.published

    new = [opening for opening in openings if is_due(opening.table.name)]
    if new:
        records = catalog.design(survey, [specs[opening.table.name] for opening in new])
        for record in records:
            record.confirmed, record.unsaved = replace * time.time(), True
        with catalog.creating([pb.Creation(table=record) for record in records], replace):
            for opening, record in zip(new, records):
                if opening.fill:
                    opening.fill(record)
    return {opening.table.name for opening in new}


def _wait_for_rank_zero(catalog: Catalog, names: list[str], anew: bool) -> None:
    timeout = catalog.connection.options.timeout
    progress = checked = time.monotonic()
    while True:
        survey, now = catalog.survey(names), time.monotonic()
        missing = {
            name
            for name in names
            if name not in survey.published
            or (anew and not _is_ours(catalog, survey, name, catalog.openings[name]))
        }
        if not missing:
            return
        if any(s.hidden and s.table.spec.name in missing for s in survey.listings[0].tables):
            progress = now
        if now > progress + timeout:
            raise Error(
                f"rank 0 did not create tables {sorted(missing)} within {timeout:g} s;"
                " every rank must open them, in the same way"
            )
        if now > checked + _CHECK_RANKS_SECONDS:
            catalog.job.check_ranks()
            checked = time.monotonic()
        time.sleep(0.02)


def _check_fit(
    catalog: Catalog,
    survey: Survey,
    opening: Opening,
    wanted: table_pb2.TableSpec,
    record: table_pb2.Table,
    reading: bool,
) -> None:
    stored, size = record.spec, wanted.num_embeddings
    fits = covers(size, stored.num_embeddings) or is_ahead(catalog, survey, record, size)
    fallback = catalog.connection.fallback  # A mirror may have narrowed the rows.
    alike = (
        wanted.dim == stored.dim if fallback and fallback.is_in_use else same_rows(wanted, stored)
    )
    if not (fits and alike):
        raise InvalidInput(
            f"table {stored.name!r} is stored as {shape_of(stored)}, not {shape_of(wanted)};"
            " open it with that shape, choose another name, or pass if_exists='reset'"
        )
    if reading and not covers(stored.num_embeddings, size):
        raise InvalidInput(
            f"table {stored.name!r} is stored as {shape_of(stored)}, not {shape_of(wanted)}, and a"
            " read-only or frozen module does not change it; open it with that shape, or first"
            f" call cluster.table({stored.name!r}).resize({size or None})"
        )
    trains = opening.table.optimizer and not opening.table.frozen and not reading
    if trains and wanted.optimizer.rule != stored.optimizer.rule:
        old, new = (BY_RULE[spec.optimizer.rule].__name__ for spec in (stored, wanted))
        raise InvalidInput(
            f"table {stored.name!r} is trained with {old}, not {new}; to keep its weights and"
            f" change that, call cluster.table({stored.name!r}).reset_optimizer(...)"
        )


def _grow_to_fit(
    catalog: Catalog, specs: dict[str, table_pb2.TableSpec], tables: list[Found]
) -> bool:
    """Resize the tables that are smaller than their module asks for, and say whether any was."""
    pairs = [(found.table, specs[found.table.spec.name]) for found in tables]
    small = [(r, w) for r, w in pairs if not covers(r.spec.num_embeddings, w.num_embeddings)]
    if small:
        grow(catalog, [(record, wanted.num_embeddings) for record, wanted in small])
    for record, wanted in small:
        # A padding id among the new ids starts as zeros, as it would in a new table.
        if not 0 <= wanted.padding_id < record.spec.num_embeddings:
            zeros = RowBlock(
                np.array([wanted.padding_id]), torch.zeros(1, wanted.dim, device="cpu")
            )
            write_rows(catalog.connection, record, zeros)
    return bool(small)


def _warn_of_training(catalog: Catalog, tables: list[Found]) -> None:
    """Warn of the tables that an earlier job trained, and that this one has not trained since."""
    inherited = catalog.inherited_steps
    if trained := [f for f in tables if 0 < f.step == inherited.get(f.table.generation)]:
        log.warning(
            "training goes on from rows that are already trained, in %s%s. That is right for"
            ' resuming, but it spoils a second fold or trial: for those pass if_exists="reset",'
            " or connect to another namespace",
            ", ".join(f"table {f.table.spec.name!r} (step {f.step})" for f in trained[:5]),
            f" and {len(trained) - 5} more" if len(trained) > 5 else "",
        )


def _announce(wanted: table_pb2.TableSpec, found: Found) -> None:
    log.info("attached to table %r at step %d", wanted.name, found.step)
    if wanted.sharding and wanted.sharding != found.table.spec.sharding:
        log.warning("table %r keeps its placement; table.move changes it", wanted.name)


def _take_settings(
    opening: Opening, wanted: table_pb2.TableSpec, stored: table_pb2.TableSpec
) -> bool:
    """Let the caller's settings win, and say whether that changed any."""
    before = stored.SerializeToString()
    take_settings(stored, wanted)
    if opening.table.optimizer:
        stored.optimizer.settings = wanted.optimizer.settings
    return before != stored.SerializeToString()
