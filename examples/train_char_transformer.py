"""Trains a deep character-level Transformer with pre-norm and post-norm, with and without warm-up.

The text is Python's own language reference, which comes with the interpreter.
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

import warpnorm

WIDTH, HEADS, CONTEXT, BATCH = 64, 4, 32, 16
VOCABULARY = 128  # ASCII

Placement = Literal["pre", "post"]


class CausalAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self, placement: Placement, options: argparse.Namespace) -> None:
        super().__init__()
        # The default sizes give these two the same number of parameters.
        feed_forward = {"gelu": warpnorm.nn.FeedForward, "swiglu": warpnorm.nn.SwiGLU}[options.mlp]
        sublayers = []
        for _ in range(options.layers):
            sublayers += [CausalAttention(), feed_forward(WIDTH)]
        self.characters = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.stack = warpnorm.nn.ResidualStack(
            sublayers, WIDTH, placement=placement, norm=options.norm
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each character of `text` from those before it."""
        logits = self.head(self.stack(self.characters(text[:, :-1]) + self.positions.weight))
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


@dataclass
class Run:
    label: str
    losses: list[float]
    stream_rms: list[float]  # At each norm's input, after training.


def sample(text: Tensor, count: int) -> Tensor:
    starts = torch.randint(len(text) - CONTEXT, (count, 1))
    return text[starts + torch.arange(CONTEXT + 1)]


def train(text: Tensor, placement: Placement, warm_up: bool, options: argparse.Namespace) -> Run:
    label = f"{placement}-norm, {'warm-up' if warm_up else 'no warm-up'}"
    torch.manual_seed(options.seed)
    model = Transformer(placement, options)
    optimizer = torch.optim.Adam(model.parameters(), options.lr, betas=(0.9, 0.98), fused=True)
    ramp = max(1, options.steps // 3) if warm_up else 1
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / ramp))

    losses, start = [], time.perf_counter()
    for step in range(options.steps):
        loss = model(sample(text, BATCH))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 10 == 0:
            print(f"{label:22} step {step:4}  loss {losses[-1]:.2f}", end="\r", flush=True)

    with torch.no_grad(), warpnorm.watch(model) as report:
        final = model(sample(text, 16 * BATCH)).item()
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"{label:22} loss {final:.2f}  {size:,} parameters  {time.perf_counter() - start:.0f} s")
    return Run(label, losses, [history.input_rms[-1] for history in report.norms.values()])


def plot(runs: list[Run], options: argparse.Namespace) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss_axes, stream_axes = figure.subplots(1, 2)
    window = min(10, options.steps)
    for run, style in zip(runs, ("C0-", "C0--", "C3-", "C3--"), strict=True):
        smoothed = torch.tensor(run.losses).unfold(0, window, 1).mean(1)
        loss_axes.plot(range(window, options.steps + 1), smoothed, style, label=run.label)
        stream_axes.plot(run.stream_rms, style)
    loss_axes.set(xlabel="step", ylabel=f"training loss (mean of {window} steps)")
    loss_axes.legend(frameon=False)
    stream_axes.set(xlabel="norm, by depth", ylabel="RMS of the residual stream", yscale="log")
    norm = {"layer": "LayerNorm", "rms": "RMSNorm"}[options.norm]
    mlp = {"gelu": "GELU", "swiglu": "SwiGLU"}[options.mlp]
    figure.suptitle(f"{options.layers} layers, {norm}, {mlp}, Adam at {options.lr:g}")
    figure.savefig(options.plot, dpi=110)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but got {text}")
    return int(text)


def main(argv: list[str] | None = None) -> list[Run]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--norm", choices=["layer", "rms"], default="layer")
    parser.add_argument("--mlp", choices=["gelu", "swiglu"], default="gelu")
    parser.add_argument("--layers", type=positive, default=12)
    parser.add_argument("--steps", type=positive, default=750)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("norm_placement.png"))
    options = parser.parse_args(argv)
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")

    words = " ".join(topics.values()).split()
    text = torch.tensor(list(" ".join(words).encode("ascii", "ignore")))
    placements: tuple[Placement, ...] = ("pre", "post")
    runs = [train(text, p, warm_up, options) for p in placements for warm_up in (True, False)]
    plot(runs, options)
    print(f"Wrote {options.plot}")
    return runs


if __name__ == "__main__":
    main()
