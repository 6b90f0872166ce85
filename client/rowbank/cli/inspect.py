"""`rowbank inspect`."""

import collections
import json
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from rowbank_proto.arrays import STORED
from rowbank_proto.limits import MAX_ADMIT_AFTER

from ..cluster.connecting import Cluster, connect
from ..tables.config import from_spec
from ..tables.placement import Plan
from ..tables.snapshot import Snapshot
from ..utils.progress import progress
from .arguments import Namespace, Shards, Timeout
from .text import columns, show

_TITLES = {
    "norm": "Norms of the stored rows",
    "count": f"Steps that trained each row, which are counted up to {MAX_ADMIT_AFTER:,}",
    "age": "Steps since each row last changed",
}
_ZERO, _NOT_FINITE = -10_000, 10_000  # Beside the exponents of two that name the other bins.
_BAR = 40


def inspect(
    table: Annotated[str, typer.Argument(help="The table's name.", show_default=False)],
    shards: Shards = None,
    namespace: Namespace = "default",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    timeout: Timeout = 120,
) -> None:
    """Show a table's settings, placement, tiers and histograms. It reads every stored row."""
    with connect(shards, namespace, timeout, read_only=True) as cluster:
        report, plan = _survey(cluster, cluster.table(table).name)
    show(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report, plan)))


def _survey(cluster: Cluster, name: str) -> tuple[dict[str, Any], Plan]:
    bins: dict[str, collections.Counter[int]] = {key: collections.Counter() for key in _TITLES}
    figures, waiting = cluster.stats()["tables"].get(name, {}), 0
    with Snapshot(cluster._catalog, [name], lenient=True) as snapshot:
        found = snapshot.tables[name]
        with progress("reading", found.rows) as advance:
            for block in snapshot.blocks(name):
                assert block.history is not None
                rows = block.select(block.history["flags"] & STORED > 0)
                assert rows.history is not None
                waiting += len(block.ids) - len(rows.ids)
                bins["norm"].update(_binned(rows.weights.double().norm(dim=1).numpy()))
                bins["count"].update(_binned(rows.history["count"]))
                bins["age"].update(_binned(found.step - rows.history["step"].astype(np.int64)))
                advance(len(rows.ids))
    plan = Plan(cluster._connection, [found.table])
    settings = vars(from_spec(found.table.spec))
    report = {
        "settings": {key: _plain(value) for key, value in settings.items()},
        "step": found.step,
        "rows": bins["norm"].total(),
        "awaiting_admission": waiting,
        "tiers": {tier: figures.get(f"{tier}_rows", 0) for tier in ("hot", "warm", "cold")},
        "placement": [cell._asdict() for cell in plan],
        "histograms": {key: _histogram(own) for key, own in bins.items()},
    }
    return report, plan


def _plain(value: Any) -> Any:
    return value if isinstance(value, int | str | list | None) else str(value)


def _binned(values: NDArray[Any]) -> dict[int, int]:
    exponents = np.where(values == 0, _ZERO, np.frexp(values.astype(np.float64))[1])
    found = np.unique(np.where(np.isfinite(values), exponents, _NOT_FINITE), return_counts=True)
    return dict(zip(*(own.tolist() for own in found)))


def _histogram(bins: collections.Counter[int]) -> list[dict[str, Any]]:
    """Each bin has the values from one power of two up to the next. The edges of NaN are None."""
    usual = bins.keys() - {_ZERO, _NOT_FINITE}
    edges: dict[int, tuple[Any, Any]] = {_ZERO: (0, 0), _NOT_FINITE: (None, None)}
    edges |= {
        at: (2.0 ** (at - 1), 2.0**at)
        for at in range(min(usual, default=1), max(usual, default=0) + 1)
    }
    shown = (at for at in sorted(edges) if bins[at] or abs(at) < _NOT_FINITE)
    return [{"from": edges[at][0], "below": edges[at][1], "rows": bins[at]} for at in shown]


def _lines(report: dict[str, Any], plan: Plan) -> Iterator[str]:
    facts = report["settings"] | {key: f"{report[key]:,}" for key in ("step", "rows")}
    facts["rows by tier"] = ", ".join(f"{n:,} {tier}" for tier, n in report["tiers"].items())
    facts["ids awaiting admission"] = f"{report['awaiting_admission']:,}"
    yield from columns([[key, str(value)] for key, value in facts.items()], 2)
    yield from ("", repr(plan))
    for key, bins in report["histograms"].items() if report["rows"] else ():
        most = max(own["rows"] for own in bins)
        rows = [[_label(key, own), f"{own['rows']:,}"] for own in bins]
        yield from ("", _TITLES[key])
        for line, own in zip(columns(rows, 0), bins):
            yield f"{line}  {'#' * -(-_BAR * own['rows'] // most)}".rstrip()


def _label(key: str, own: dict[str, Any]) -> str:
    low, high = own["from"], own["below"]
    if not low:
        return "not finite" if low is None else "0"
    if key == "norm":
        return f"{low:.3g} to {high:.3g}"
    return "1" if low == 1 else f"{low:,.0f} to {high - 1:,.0f}"
