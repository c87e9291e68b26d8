"""Draws what each contender did during one save."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.harness import Row

# Colour, and the lane's offset and height within a contender's row.
_LANES = {
    "training": ("#9ecae1", -0.4, 0.4),
    "paused": ("#d55e00", -0.4, 0.4),
    "staging": ("#f0c808", 0.03, 0.17),
    "uploading": ("#009e73", 0.22, 0.17),
}


def draw(rows: list[Row], title: str, path: Path) -> None:
    rows = [row for row in rows if "saves" in row]
    conditions = list(dict.fromkeys(row["condition"] for row in rows))
    if not conditions:
        return
    groups = [[row for row in rows if row["condition"] == name] for name in conditions]
    figure = Figure(figsize=(10, 1.3 + 0.5 * len(rows) + 0.6 * len(groups)), layout="constrained")
    heights = [len(group) for group in groups]
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for panel, name, group in zip(panels, conditions, groups):
        # From measured times only: a row ends where its measurement did.
        for y, row in enumerate(group):
            save = row["saves"][-1]
            for kind, (colour, offset, height) in _LANES.items():
                if kind in save["spans"]:
                    start, end = save["spans"][kind]
                    bar = [(start, end - start)]
                    panel.broken_barh(bar, (y + offset, height), color=colour, linewidth=0.6)
            if save["committed"] is not None:
                panel.plot(save["committed"], y + 0.3, "kD", markersize=5)
        end = max(row["saves"][-1]["spans"]["training"][1] for row in group)
        panel.set_xlim(-0.03 * end, 1.02 * end)
        panel.set_ylim(len(group) - 0.45, -0.55)
        panel.set_yticks(range(len(group)), [row["contender"] for row in group])
        panel.set_title(name, loc="left", fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("seconds since the step that is saved")
    keys = [Patch(color=colour, label=kind) for kind, (colour, _, _) in _LANES.items()]
    keys.append(Line2D([], [], color="k", marker="D", linestyle="", label="committed"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=130)
