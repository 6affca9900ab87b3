"""What `watch` recorded."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from warpnorm._table import format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class NormHistory:
    """One entry for each forward call of a norm, or each backward pass through it."""

    input_rms: list[float] = field(default_factory=list)
    # Feature index -> its RMS over the median feature's, largest first.
    outliers: list[dict[int, float]] = field(default_factory=list)
    # The L2 norm of the loss's gradient with respect to the norm's input.
    grad_norm: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class NonFinite:
    """Where a NaN or inf first appeared."""

    layer: str | None  # A module's name, "" for the model's own code, or None for outside it.
    direction: str  # "forward" or "backward".
    step: int  # Counts calls of the model, from 0.

    def __str__(self) -> str:
        place = "outside the model" if self.layer is None else f"in {self.layer or 'the model'}"
        return f"First NaN or inf: {place}, {self.direction}, step {self.step}."


@dataclass(repr=False)
class WatchReport:
    """`norms` maps each norm's name to its history, in the order of their first calls."""

    norms: dict[str, NormHistory] = field(default_factory=dict)
    first_nonfinite: NonFinite | None = None

    def __repr__(self) -> str:
        def last(values: list[float]) -> str:
            return f"{values[-1]:.3g}" if values else "-"

        def peak(values: list[float]) -> str:
            return f"{max(values):.3g}" if values else "-"

        rows = [
            (
                name or "(model)",
                *(show(values) for values in (h.input_rms, h.grad_norm) for show in (last, peak)),
                ", ".join(f"{index} ({ratio:.0f}x)" for index, ratio in h.outliers[-1].items()),
            )
            for name, h in self.norms.items()
        ]
        header = ("norm", "input RMS", "peak", "grad norm", "peak", "outlier features")
        return f"{format_table(header, rows)}\n{self.first_nonfinite or 'No NaN or inf.'}"

    def plot(self) -> "Figure":
        """Input RMS and gradient norm over time, one line to a norm. Needs matplotlib."""
        from matplotlib import cm, colors
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 4), layout="constrained")
        left, right = figure.subplots(1, 2)
        deepest = max(1, len(self.norms) - 1)
        depth = cm.ScalarMappable(colors.Normalize(0, deepest), "viridis")
        for index, (name, history) in enumerate(self.norms.items()):
            color = depth.cmap(index / deepest)
            left.plot(history.input_rms, ".-", color=color, label=name)
            right.plot(history.grad_norm, ".-", color=color, label=name)
        left.set(xlabel="call", ylabel="input RMS", yscale="log")
        right.set(xlabel="backward pass", ylabel="gradient norm", yscale="log")
        figure.colorbar(depth, ax=right, label="norm, in order of execution")
        return figure
