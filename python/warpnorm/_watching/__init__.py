"""Training diagnostics."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from warpnorm._watching.hooks import Watcher
from warpnorm._watching.report import WatchReport


@contextmanager
def watch(model: nn.Module) -> Iterator[WatchReport]:
    """Records what each norm sees while the context is open, to find why training is unstable.

    The report holds each norm's input RMS, outlier features and gradient norm, and the first
    layer to produce a NaN or inf, forward or backward. Print it for a table, or call `plot()`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
    >>> _ = torch.nn.init.constant_(model[0].bias, float("inf"))
    >>> with warpnorm.watch(model) as report:
    ...     _ = model(torch.ones(2, 4))
    >>> print(report.first_nonfinite)
    First NaN or inf: in 0, forward, step 0.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    watcher = Watcher(model)
    try:
        watcher.attach()
        yield watcher.report
    finally:
        watcher.detach()
