"""A run as a picture: each family's speed-up over the best peer."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from .report import families, title
from .results import Run

COLOURS = {"forward": "#2a78b5", "forward+backward": "#e58a2d"}
BAR = 0.38


def check_format(path: Path) -> None:
    known = FigureCanvasBase.get_supported_filetypes()
    if path.suffix and path.suffix[1:].lower() not in known:
        raise ValueError(f"cannot draw a {path.suffix} file: choose from {', '.join(known)}")


def plot(run: Run, path: Path) -> None:
    groups = families(run)
    names = list(dict.fromkeys(family for family, _ in groups))
    figure = Figure(figsize=(9, 1.6 + 0.55 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars: dict[str, Any] = {}
    for (family, mode), results in groups.items():
        speedups = [x for result in results if (x := result.speedup(result.best_peer))]
        if not speedups:
            continue
        mean = geometric_mean(speedups)
        y = names.index(family) + (-BAR if mode == "forward" else BAR) / 2
        bars[mode] = axes.barh(y, mean - 1, BAR, left=1, color=COLOURS[mode])
        axes.plot(speedups, [y] * len(speedups), ".", color="black", markersize=3, alpha=0.6)
        axes.text(1.01, y, f"{mean:.2f}x", va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel("Speed-up over the best peer (bars: geometric mean; dots: cases)")
    figure.suptitle(title(run), fontsize="medium", wrap=True)
    figure.legend(bars.values(), bars.keys(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)
