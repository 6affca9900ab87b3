"""Single patched modules on one token. On a GPU, decoding is bound by this host time."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import warpnorm

from .model_results import ModelResult
from .timing import Entrant, race_until_steady
from .treatments import twin


def rows(device: str, seconds: float, patience: float) -> Iterator[ModelResult]:
    for width in (768, 4096):
        norms = [nn.LayerNorm(width), nn.RMSNorm(width), LlamaRMSNorm(width)]
        norms += [nn.GroupNorm(32, width), nn.BatchNorm1d(width).eval()]
        x = torch.randn(1, width, device=device)
        for stock in (*norms, nn.GELU(), nn.SiLU()):
            warpnorm.patch(patched := twin(stock.to(device)))
            calls = {str(i): Entrant([partial(each, x)]) for i, each in enumerate((stock, patched))}
            with torch.no_grad():
                pair = race_until_steady(
                    calls,
                    device,
                    seconds,
                    patience,
                    lambda pair: max(time.noise for time in pair.values()),
                )
            before, after = (each.host_seconds for each in pair.values())
            yield ModelResult(type(stock).__name__, f"1x{width}", "patch", after, before / after)
