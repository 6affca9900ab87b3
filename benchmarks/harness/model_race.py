"""Races the treatments of one model in one phase."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from . import phases
from .model_results import ModelResult
from .phases import Run
from .results import STEADY
from .treatments import EAGER, can_take, treat, twin
from .zoo import Subject

PHASES = {"inference": phases.inference, "decode": phases.decode, "training": phases.training}
_TOLERANCE = 0.05  # Of the largest value. It is to catch a broken treatment, in half types too.


@dataclass(frozen=True)
class Effort:
    """At least so many rounds and seconds. A noisy race goes on while its patience lasts."""

    rounds: int
    seconds: float
    patience: float


def _timed(run: Run) -> tuple[float, Tensor]:
    start = time.perf_counter()
    result = run()
    result.flatten()[0].item()  # Waits for the device.
    return time.perf_counter() - start, result.float()


def _quartiles(before: list[float], after: list[float]) -> list[float]:
    """Of the speed-ups of single rounds."""
    ratios = [a / b for a, b in zip(before, after, strict=True)]
    return statistics.quantiles(ratios, method="inclusive")


def _rounds(runs: dict[str, Run], effort: Effort) -> dict[str, list[float]]:
    """Each treatment's times. They take turns, in a new order in each round."""
    times: dict[str, list[float]] = {treatment: [] for treatment in runs}
    start = time.perf_counter()

    def is_enough() -> bool:
        spreads = (_quartiles(times[EAGER], own) for own in times.values())
        is_steady = all((high - low) / median < STEADY for low, median, high in spreads)
        return time.perf_counter() - start >= max(effort.seconds, effort.patience * (not is_steady))

    while len(times[EAGER]) < effort.rounds or not is_enough():
        for treatment in random.sample(list(runs), len(runs)):
            times[treatment].append(_timed(runs[treatment])[0])
    return times


def race(
    name: str, subject: Subject, phase: str, rivals: Sequence[str], effort: Effort
) -> Iterator[ModelResult]:
    """Checks that each rival agrees with eager, and then times them all."""
    runs, outputs, first_calls = {}, {}, {}
    for treatment in (each for each in (EAGER, *rivals) if can_take(subject.model, each)):
        model, start = twin(subject.model), time.perf_counter()
        with treat(model, treatment):
            runs[treatment] = PHASES[phase](model, subject)
            outputs[treatment] = _timed(runs[treatment])[1]
            first_calls[treatment] = time.perf_counter() - start
            runs[treatment]()  # If the first call changed the model, this one compiles again.
        error = (
            (outputs[treatment] - outputs[EAGER]).abs().max() / outputs[EAGER].abs().max()
        ).item()
        # Inductor draws other masks for dropout, so only a loss that is far off tells.
        if not error < (0.5 if phase == "training" and "inductor" in treatment else _TOLERANCE):
            raise SystemExit(f"{name} with {treatment} is off by {error:.1e}")

    times, device = _rounds(runs, effort), subject.inputs[0].device.type
    peaks = {
        key: phases.peak_bytes(run, device) for key, run in runs.items() if phase == "training"
    }
    steps = phases.DECODE_STEPS if phase == "decode" else 1
    for treatment, own in times.items():
        low, speedup, high = _quartiles(times[EAGER], own)
        result = ModelResult(
            name,
            phase,
            treatment,
            statistics.median(own) / steps,
            speedup,
            quartiles=[low, high],
            rounds=len(own),
            first_call_seconds=first_calls[treatment],
            size=subject.size,
        )
        if peaks:
            result = replace(
                result, peak=peaks[treatment] / peaks[EAGER], peak_bytes=peaks[treatment]
            )
        if treatment == EAGER:
            share = statistics.median(
                phases.share_of_products(runs[EAGER], device) for _ in range(3)
            )
            result = replace(result, products=share)
        yield result
