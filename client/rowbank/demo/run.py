"""Run the demo from end to end, and print what happened."""

from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

import rowbank as rb
from rowbank.demo.criteo import read_criteo
from rowbank.demo.dataset import Dataset, Ints
from rowbank.demo.generated import generate_clicks
from rowbank.demo.model import ROW_BYTES, ClickModel, InProcessBags, remote_bags
from rowbank.demo.movielens import is_named, read_movielens
from rowbank.demo.training import Result, schedule, train
from rowbank.utils.checks import ROW_TYPES, TYPE_NAMES

NAMESPACE = "rowbank-demo"
_LOCAL_SHARDS = 2
_HOT_SHARE = 1 / 3  # Of the data's rows; the rest must spill.
_MIN_HOT_KIB = 16


def load(path: Path | None, max_rows: int, seed: int) -> Dataset:
    if path is None:
        return generate_clicks(seed)
    if not path.exists():
        raise rb.Error(f"{path} does not exist; give a MovieLens folder or a Criteo file")
    if path.is_dir() or is_named(path, "rating"):
        return read_movielens(path, max_rows)
    return read_criteo(path, max_rows)


def run(
    data: Dataset,
    shards: str | None,
    device: str,
    compare: bool,
    wire_dtype: str,
    epochs: int,
    seed: int,
) -> None:
    # Paths may hold brackets, and figures should stay on one line for whoever greps them.
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    held_out = int(data.held_out.sum())
    console.print(f"Data: {data.description}")
    console.print(f"  {len(data.labels) - held_out:,} examples to train on, {held_out:,} held out")
    for note in data.notes:
        console.print(f"  {note}", style="dim")

    ids = {table.name: torch.from_numpy(data.distinct_ids(table)) for table in data.tables}
    steps = schedule(data, epochs, seed)
    with _open_cluster(console, shards, device, sum(map(len, ids.values())), wire_dtype) as cluster:
        model = ClickModel(data, remote_bags(cluster, data, seed), seed)
        initial = {
            name: (ids[name], cluster.table(name).read(ids[name])) for name in ids if compare
        }
        results = {"rowbank": _train(console, "rowbank", model, data, steps)}
        tiers = _tiers(cluster, data)
    if compare:
        model = ClickModel(data, InProcessBags(data, initial), seed)
        results["in process"] = _train(console, "in process", model, data, steps)

    console.print()
    console.print(tiers)
    console.print()
    for name, result in results.items():
        console.print(
            f"{name + ':':<12}held-out AUC {result.auc:.4f}, "
            f"{result.steps:,} steps at {result.steps_a_second:,.1f} a second",
            style="bold",
        )
    if compare:
        difference = abs(results["rowbank"].auc - results["in process"].auc)
        console.print(f"The AUCs differ by {difference:.6f}.")


def _open_cluster(
    console: Console, shards: str | None, device: str, rows: int, wire_dtype: str
) -> rb.Cluster:
    dtype = ROW_TYPES[TYPE_NAMES.index(wire_dtype)]
    if shards is not None:
        console.print(f"Shards: {shards}, in the namespace {NAMESPACE}, sending {wire_dtype}")
        return rb.connect(shards, namespace=NAMESPACE, wire_dtype=dtype)
    hot_kib = max(_MIN_HOT_KIB, int(rows * ROW_BYTES * _HOT_SHARE / _LOCAL_SHARDS / 1024))
    console.print(
        f"Shards: starting {_LOCAL_SHARDS} on this machine's {device}, "
        f"each with a hot tier of {hot_kib:,} KiB, sending {wire_dtype}"
    )
    return rb.local_cluster(
        _LOCAL_SHARDS, hot_memory=f"{hot_kib}KiB", device=device, wire_dtype=dtype
    )


def _train(
    console: Console, name: str, model: ClickModel, data: Dataset, steps: list[Ints]
) -> Result:
    columns = (
        TextColumn("{task.description:<11}"),
        BarColumn(bar_width=30),
        MofNCompleteColumn(),
        TextColumn("loss {task.fields[loss]:.3f}"),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, refresh_per_second=4) as progress:
        task = progress.add_task(name, total=len(steps), loss=float("nan"))
        return train(model, data, steps, lambda loss: progress.update(task, advance=1, loss=loss))


def _tiers(cluster: rb.Cluster, data: Dataset) -> Table:
    headings = {
        "rows": "rows",
        "hot_rows": "hot",
        "warm_rows": "warm",
        "cold_rows": "cold (RocksDB)",
    }
    stats = cluster.stats()["tables"]
    columns = (Column(text, justify="right") for text in headings.values())
    report = Table("table", *columns, box=None)
    for table in data.tables:
        report.add_row(table.name, *(f"{stats[table.name][key]:,}" for key in headings))
    totals = (sum(stats[table.name][key] for table in data.tables) for key in headings)
    report.add_row("all", *(f"{total:,}" for total in totals), style="bold")
    return report
