"""The table that stands for a weight."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from torch import nn

from rowbank_proto.errors import InvalidInput

from ..parameters.marks import marked_optimizer
from ..tables.config import Table
from ..tables.update_rules import Optimizer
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


def describe(
    model: nn.Module, uses: Sequence[Use], optimizer: Optimizer | None, overrides: dict[str, Any]
) -> Table:
    """The table for all the uses of one weight. The first gives it its name.

    It has no optimizer if it is to follow the user's.
    """
    first, weight = uses[0], uses[0].holder.weight
    rows, width = weight.shape
    init = initialiser_of(first, model)
    settings = {
        "name": first.name,
        "num_embeddings": rows,
        "dtype": weight.dtype,
        "init": init,
        "pooling": "mean" if getattr(first.holder, "mode", "") == "mean" else "sum",
    } | overrides
    if weight.is_meta and init is None and "init" not in overrides:
        raise InvalidInput(
            "it is on the meta device, with an initialiser of its own that the shards cannot run;"
            " give it an 'init' from rb.init in overrides"
        )
    settings["optimizer"] = settings.get("optimizer") or marked_optimizer(weight) or optimizer
    table = Table(embedding_dim=width, **settings)
    if (table.num_embeddings or rows) < rows:
        raise InvalidInput(
            f"it has {rows} rows, too many for num_embeddings={table.num_embeddings}"
        )
    features = [key for use in uses if use.config for key in use.config.feature_names]
    return replace(table, feature_names=list(dict.fromkeys(features)))
