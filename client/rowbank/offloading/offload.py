"""`rb.offload`: check everything, open the tables together, and only then change the weights."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from torch import nn

from rowbank_proto.errors import Error, InvalidInput

from ..cluster.connecting import Cluster
from ..job.team import awaits_group
from ..parameters.batching import LookupBatcher
from ..parameters.holders import watch_holder
from ..parameters.parameter import make_remote
from ..parameters.table import RemoteTable, Stepper
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog
from ..tables.config import to_spec
from ..tables.opening import Opening, open_tables
from ..tables.update_rules import Optimizer, check_optimizer
from ..utils.checks import check_cluster, one_of
from . import refusals, torchrec
from .describing import describe, settings_by_weight
from .finding import Use, choose, find_uses
from .initial import Blocks, FirstRows, first_rows, initialiser_of, is_as_given, upload
from .trainers import watch_trainers

Model = TypeVar("Model", bound=nn.Module)


def offload(
    model: Model,
    cluster: Cluster,
    optimizer: Optimizer | Literal["follow"] | None = None,
    fused: bool = True,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    if_exists: str | None = None,
) -> Model:
    """Move a model's embedding tables to the shards, in place, and return it.

    It finds `nn.Embedding`, `nn.EmbeddingBag` and TorchRec's collections. They stay, and each
    weight becomes a remote parameter that your own optimizer steps. A table that has a rule, from
    `overrides`, from a mark or from `optimizer`, is instead stepped as backward ends or, without
    `fused`, by `rb.optim.SparseOptimizer`.

    A table is named as in its TorchRec config, or else by its module's path. `include`, `exclude`
    and the keys of `overrides` are globs over those names. A new table takes rank 0's weights, or
    on the meta device the model's distribution. One that is stored with other rows cannot be used
    until a checkpoint is loaded, unless `if_exists` is "attach" or "reset".
    Call this on every rank, before wrapping the model in DDP. If it raises, the model is as it was.
    """
    return offload_rows(
        model, cluster, {}, optimizer, fused, include, exclude, overrides, if_exists
    )


def offload_rows(
    model: Model,
    cluster: Cluster,
    rows: Mapping[nn.Module, Blocks],
    optimizer: Optimizer | Literal["follow"] | None = None,
    fused: bool = True,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    if_exists: str | None = None,
) -> Model:
    """As `offload`. The holders in `rows` start with those rows, in place of their weights."""
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"offload takes an nn.Module, not {type(model).__name__}")
    check_cluster(cluster)
    one_of(fused, "fused", True, False)
    if isinstance(optimizer, str):
        one_of(optimizer, "optimizer, if it is not one of rowbank's,", "follow")
        optimizer = None
    elif optimizer is not None:
        check_optimizer(optimizer, "optimizer")
    refusals.check_unwrapped(model)
    chosen = choose(find_uses(model), include, exclude)
    refusals.check_weights(model, chosen)
    by_weight: dict[int, list[Use]] = {}
    for use in chosen:
        by_weight.setdefault(id(use.holder.weight), []).append(use)
    settings, openings = settings_by_weight(chosen, {} if overrides is None else overrides), []
    starts = []
    for key, uses in by_weight.items():
        given = next((rows[use.holder] for use in uses if use.holder in rows), None)
        with refusals.refusing(uses[0].name):
            if given:  # It has all its rows, so its distribution need not be known.
                settings[key].setdefault("init", initialiser_of(uses[0], model))
            config = describe(model, uses, optimizer, settings[key])
            if not (fused or config.optimizer or config.frozen):
                raise InvalidInput(
                    "fused=False needs a rule, such as optimizer=rb.optim.SGD(lr=0.1)"
                )
        # On the meta device too, so that such a rank waits for a rank 0 that has real weights.
        starts.append(first_rows(uses[0].holder.weight, given))
        fill = functools.partial(upload, cluster._connection, starts[-1])
        padding = uses[0].holder.padding_idx
        openings.append(Opening(config, None if padding is None else int(padding), fill))

    catalog, names = cluster._catalog, [opening.table.name for opening in openings]
    catalog.job.follows_group = True
    before = {g for own in catalog.survey(names).published.values() for g in own}
    if awaits_group():
        bound = _wait_for_rank_zero(catalog, names)
    else:
        bound = open_tables(catalog, openings, if_exists or "attach")
    is_guarded = if_exists is None and not cluster._connection.options.read_only
    for uses, opening, start, stored in zip(by_weight.values(), openings, starts, bound):
        weight, config = uses[0].holder.weight, opening.table
        by_rule = Stepper.BACKWARD if fused else Stepper.SPARSE_OPTIMIZER
        stepper = by_rule if config.optimizer else Stepper.TORCH_OPTIMIZER
        is_old = is_guarded and stored.record.generation in before
        earlier = list(stored.parameters) if is_old else []
        table = RemoteTable(cluster._trainer, stored, stepper, len(weight), config.frozen)
        if is_old:
            _guard(table, start, opening, earlier)
        table.may_be_trained = if_exists == "attach"
        table.is_sparse = any(use.holder.sparse for use in uses)
        make_remote(weight, table)
        for use in uses:
            watch_holder(use.holder, table)
    torchrec.adopt(model, {use.owner for use in chosen if use.config})
    holders = {use.holder for use in chosen if not use.config}
    for module in model.modules():
        if sum(inner in holders for inner in module.modules()) > 1:
            LookupBatcher(module)
    watch_trainers(model)
    return model


def _guard(
    table: RemoteTable, start: FirstRows, opening: Opening, earlier: list[RemoteTable]
) -> None:
    """Keep the model from a stored table, unless that is just what it would have made."""
    for other in earlier:  # Two models, such as a teacher and a student, easily share a name.
        other.refusal = (
            "a later rb.offload has taken it for another model. Give one model's tables other"
            ' names in overrides, or pass if_exists="attach" to share the rows'
        )
    job, found = table.trainer.job, table.handle._find()
    is_follower = awaits_group() or job.team.rank > 0  # Only rank 0's weights count.
    if is_follower and not job.is_synchronous and found.table.job == job.team.job and not earlier:
        return  # Rank 0 has made it, and may be training already.
    wanted = to_spec(opening.table, opening.padding_id)
    if found.step or not (is_follower or is_as_given(job.connection, start, wanted, found)):
        table.unwanted_rows, table.has_unwanted_state = start.length, found.step > 0
        table.wanted = opening


def _wait_for_rank_zero(catalog: Catalog, names: list[str]) -> list[BoundTable]:
    """Before the ranks have a process group, only rank 0 writes. The others wait for its tables."""
    timeout = catalog.connection.options.timeout
    deadline = time.monotonic() + timeout
    while not (survey := catalog.survey(names)).published.keys() >= set(names):
        if len(survey.states) > len(survey.published):  # Rank 0 is filling hidden tables.
            deadline = time.monotonic() + timeout
        if time.monotonic() > deadline:
            raise Error(
                f"rank 0 did not create tables {names[:20]} within {timeout:g} s. Every rank must"
                " offload them, in one namespace; to train alone, unset WORLD_SIZE"
            )
        time.sleep(0.05)
    return list(map(catalog.bind, catalog.find(names)))
