"""The table that stands for a weight."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from rowbank_proto.errors import InvalidInput

from ..optim.marks import marked_optimizer
from ..tables.config import Table
from ..update_rules import Optimizer
from .finding import Use, matching
from .initial import initialiser_of

# The rest of the model depends on these.
_FIXED = ("embedding_dim", "feature_names", "pooling")
_SETTINGS = [entry.name for entry in fields(Table) if entry.name not in _FIXED]


def settings_by_weight(uses: Sequence[Use], overrides: Any) -> dict[int, dict[str, Any]]:
    """The overrides for each weight, by its `id`. Where patterns overlap, the later one wins."""
    if not isinstance(overrides, Mapping) or not all(
        isinstance(pattern, str) and isinstance(own, Mapping) for pattern, own in overrides.items()
    ):
        raise InvalidInput(f"overrides must map table names to dicts of settings: {overrides!r}")
    settings: dict[int, dict[str, Any]] = {id(use.holder.weight): {} for use in uses}
    for pattern, own in overrides.items():
        if unknown := [name for name in own if name not in _SETTINGS]:
            raise InvalidInput(
                f"overrides for {pattern!r} cannot set {unknown[0]!r}; they may set {_SETTINGS}"
            )
        for use in matching(uses, pattern, "overrides"):
            settings[id(use.holder.weight)].update(own)
    return settings


def describe(uses: Sequence[Use], optimizer: Optimizer | None, overrides: dict[str, Any]) -> Table:
    """The table for all the uses of one weight. The first gives it its name."""
    first, weight = uses[0], uses[0].holder.weight
    rows, width = weight.shape
    init = initialiser_of(first)
    settings = {
        "name": first.name,
        "num_embeddings": rows,
        "dtype": weight.dtype,
        "frozen": not weight.requires_grad,
        "init": init,
        "pooling": getattr(first.holder, "mode", "sum"),
    } | overrides
    if weight.is_meta and init is None and "init" not in overrides:
        raise InvalidInput(
            "it is on the meta device, with an initialiser of its own that the shards cannot run;"
            " give it an 'init' from rb.init in overrides"
        )
    if not settings.get("optimizer") and not settings["frozen"]:
        settings["optimizer"] = marked_optimizer(weight) or optimizer
    elif not settings.get("optimizer") and "frozen" not in overrides:
        settings["optimizer"] = optimizer  # The weight may be unfrozen later.
    table = Table(embedding_dim=width, **settings)
    if (table.num_embeddings or rows) < rows:
        raise InvalidInput(
            f"it has {rows} rows, too many for num_embeddings={table.num_embeddings}"
        )
    features = [key for use in uses if use.config for key in use.config.feature_names]
    return replace(table, feature_names=list(dict.fromkeys(features)))
