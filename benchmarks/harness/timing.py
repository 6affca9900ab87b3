"""Times rivals in shuffled rounds, each turn after an untimed call."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch

from .results import STEADY

Call = Callable[[], Any]

MIN_ROUNDS, MAX_ROUNDS = 5, 41
TURN_SECONDS = 1e-3  # a turn repeats a short call for about this long, far above the clock's cost
SPIN_SECONDS = 0.06  # an idle thread pool spins for less than this, and would slow another pool
MAX_QUEUED_CALLS = 32  # few enough that the GPU's launch queue never blocks the host
GPU_CYCLES_PER_SECOND = 2e9


@dataclass(frozen=True)
class Entrant:
    calls: Sequence[Call]  # the same work on different buffers, taken in rotation
    own_threads: bool = False


@dataclass(frozen=True)
class Time:
    """Medians, per call. On a GPU `seconds` is the device's time."""

    seconds: float
    host_seconds: float
    noise: float  # the rounds' interquartile range over their median


def l2_bytes() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size


def rotation(device: str, bytes_moved: int) -> int:
    """How many sets of buffers keep a GPU's inputs out of its L2 cache."""
    return 1 if device == "cpu" else min(MAX_QUEUED_CALLS, 1 + 4 * l2_bytes() // bytes_moved)


def host_seconds(calls: Sequence[Call]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) / len(calls)


def cpu_turn(entrant: Entrant, stretch: int) -> tuple[float, float]:
    if entrant.own_threads:
        time.sleep(SPIN_SECONDS)
    (call,) = entrant.calls
    # The first call brings the caches and the heap to this rival's own steady state.
    estimate = host_seconds([call])
    if estimate < TURN_SECONDS / 2:
        estimate = host_seconds([call] * 4)
    seconds = host_seconds([call] * stretch * max(1, round(TURN_SECONDS / estimate)))
    if entrant.own_threads:
        time.sleep(SPIN_SECONDS)
    return seconds, seconds


def gpu_turn(entrant: Entrant, stretch: int) -> tuple[float, float]:
    device, host = zip(*(gpu_burst(entrant) for _ in range(stretch)), strict=True)
    return statistics.mean(device), statistics.mean(host)


def gpu_burst(entrant: Entrant) -> tuple[float, float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    estimate = host_seconds(entrant.calls[:1])
    calls = list(islice(cycle(entrant.calls), max(4, len(entrant.calls))))
    torch.ones(2 * l2_bytes(), dtype=torch.uint8, device="cuda").max()  # leaves L2 cold and clean
    # The device waits while the host queues the calls, so its time holds no gaps between launches.
    torch.cuda._sleep(int(2 * estimate * len(calls) * GPU_CYCLES_PER_SECOND))
    start.record()
    host = host_seconds(calls)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / len(calls), host


def race(
    entrants: dict[str, Entrant], device: str, seconds: float, stretch: int = 1
) -> dict[str, Time]:
    """Runs rounds for about `seconds`, but never fewer than MIN_ROUNDS.

    `stretch` multiplies that time, and the calls in a turn.
    """
    turn = cpu_turn if device == "cpu" else gpu_turn
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in entrants}
    deadline = time.perf_counter() + stretch * seconds
    for done in range(MAX_ROUNDS):
        if done >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name in random.sample(list(entrants), len(entrants)):
            turns[name].append(turn(entrants[name], stretch))
    return {name: summarise(times) for name, times in turns.items()}


def race_until_steady(
    entrants: dict[str, Entrant],
    device: str,
    seconds: float,
    patience: float,
    noise_of: Callable[[dict[str, Time]], float],
) -> dict[str, Time]:
    """Races afresh, twice as long each time, while the noise is too high and `patience` lasts.

    More rounds alone would not narrow their spread; longer turns do. The steadiest race counts,
    whoever won it.
    """
    deadline = time.perf_counter() + patience
    races = [race(entrants, device, seconds)]
    while noise_of(races[-1]) >= STEADY and time.perf_counter() < deadline:
        races.append(race(entrants, device, seconds, stretch=2 ** len(races)))
    return min(races, key=noise_of)


def summarise(turns: list[tuple[float, float]]) -> Time:
    device, host = zip(*turns, strict=True)
    low, median, high = statistics.quantiles(device, n=4, method="inclusive")
    return Time(median, statistics.median(host), (high - low) / median)
