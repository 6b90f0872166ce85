"""The chart in docs/performance.md."""

from __future__ import annotations

from pathlib import Path

from benchmarks.following import OURS, TORCHREC
from benchmarks.harness import Report


def draw(report: Report, path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rowbank"})
    cases = {
        title: times
        for title, times in report.figures.items()
        if "followed" in title and TORCHREC in times
    }
    figure, panels = pyplot.subplots(2, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for panel, (title, times) in zip(panels.flat, cases.items(), strict=True):
        colours = ["#1f6feb" if name.startswith(OURS) else "#9aa4af" for name in times]
        bars = panel.barh(list(times), list(times.values()), color=colours)
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set(title=title.replace(" followed,", "").removesuffix(", ms a step"), xticks=[])
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("ms a step (less is better)", fontsize="medium")
    panels[0, 0].invert_yaxis()
    figure.savefig(
        path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
    )
