"""Moves the weights and biases of norms into the linear layers that read them.

norms       which modules scale and shift a normalised row, and by which parameters
untouched   a run that leaves no trace
run         the model's one run, and the modules that each norm's result passes
readers     the ops that read each result and each parameter
folds       the new values, or why a norm has to stay
report      what was done
"""

from typing import Any

import torch
from torch import nn

from warpnorm._folding.folds import CannotFold, Folder
from warpnorm._folding.report import FoldReport
from warpnorm._folding.run import run_once


def fold_norms(model: nn.Module, /, *args: Any, **kwargs: Any) -> FoldReport:
    """Moves each LayerNorm's and RMSNorm's weight and bias into the layers that read it, in place.

    It calls `model(*args, **kwargs)` once, to see everything that reads each norm's result. Where
    that is only untied linear layers which read nothing else, their W and b become W * weight and
    b + W @ bias, and the norm then only normalises. Returns a printable report, with the reason for
    each norm that stays. If the call raises, nothing is changed.

    >>> model = torch.nn.Sequential(
    ...     torch.nn.LayerNorm(8), torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)
    ... )
    >>> report = warpnorm.fold_norms(model, torch.randn(2, 8))
    >>> report.folded, report.skipped
    ({'0': ('1',)}, {'2': 'has a result that the model returns'})
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    norms, readers = run_once(model, args, kwargs)
    folder = Folder(model, readers)
    folded, skipped, writes = {}, {}, []
    for norm in norms:
        try:
            writes += folder.new_values(norm)
            folded[norm.name] = folder.layers_of(norm)
        except CannotFold as reason:
            skipped[norm.name] = str(reason)
    with torch.inference_mode():  # In which a parameter that was made in it can be written too.
        for parameter, value in writes:
            parameter.copy_(value)
    torch.clear_autocast_cache()
    return FoldReport(folded, skipped, {norm.name: type(norm.module).__name__ for norm in norms})
