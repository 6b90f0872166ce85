"""The chart in docs/performance.md."""

from __future__ import annotations

from pathlib import Path

from benchmarks.harness import Report
from benchmarks.steps import FBGEMM, OURS, RPC, TORCHREC
from benchmarks.workloads import WORKLOADS


def draw(report: Report, path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rowbank"})
    names = [OURS, FBGEMM, TORCHREC, RPC]
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 2.4), sharey=True, layout="constrained")
    for panel, workload in zip(panels, WORKLOADS):
        times = report.figures[f"{workload}, ms a step"]
        colours = ["#1f6feb" if name.startswith(OURS) else "#9aa4af" for name in names]
        bars = panel.barh(names, [times[name] for name in names], color=colours)
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set(title=workload, xlabel="ms a step (less is better)")
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(
        path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
    )
