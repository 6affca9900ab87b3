"""Every contender gets the same allocator, and noise alone decides how long a case is timed."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from building import run

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"

# A script's start, and then whether a freed block of 64 MB stays in the heap.
PROBE = """
import ctypes, json, os, sys
from harness import allocator
allocator.restart_as_asked()
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
block = libc.malloc(1 << 26)
libc.free(ctypes.c_void_p(block))
print(json.dumps([allocator.in_use(), libc.sbrk(0) > block, os.environ.get("GLIBC_TUNABLES")]))
"""


def probe(*flags, tunables=None):
    command = sys.executable, "-c", PROBE, *flags
    return json.loads(run(*command, cwd=BENCHMARKS, GLIBC_TUNABLES=tunables))


def test_the_heap_stays_warm_unless_the_default_allocator_is_asked_for():
    name, warm, tunables = probe("--op", "relu", tunables="glibc.malloc.arena_max=1")
    assert name != "default" and warm
    assert "arena_max=1" in tunables and "hugetlb=1" in tunables
    assert probe("--allocator", "default") == ["default", False, None]


@pytest.mark.parametrize("script", ["run.py", "models.py"])
def test_a_script_restarts_before_it_imports_torch(script):
    watch = f"""
import os, runpy, sys
os.environ.pop("GLIBC_TUNABLES", None)
os.execve = lambda *_: sys.exit(f"torch imported: {{'torch' in sys.modules}}")
runpy.run_path({script!r}, run_name="__main__")
"""
    ended = subprocess.run([sys.executable, "-c", watch], cwd=BENCHMARKS, capture_output=True)
    assert ended.stderr == b"torch imported: False\n"


@pytest.fixture
def race(monkeypatch):
    """Races with made-up times. Turns shorter than `calm` alternate between two times."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    timing = importlib.import_module("harness.timing")

    def race(speedup, calm, patience):
        stretches, turns = set(), {"ours": 0, "peer": 0}

        def turn(entrant, stretch):
            (name,) = entrant.calls
            stretches.add(stretch)
            turns[name] += 1
            seconds = speedup if name == "peer" else 1 + (stretch < calm) * (turns[name] % 2)
            return seconds, seconds

        monkeypatch.setattr(timing, "cpu_turn", turn)
        entrants = {name: timing.Entrant([name]) for name in turns}
        times = timing.race_until_steady(entrants, "cpu", 0, patience, lambda t: t["ours"].noise)
        return sorted(stretches), times["ours"].noise

    return race


@pytest.mark.parametrize("speedup", [0.5, 3])
def test_a_noisy_case_is_timed_longer_until_it_is_steady_win_or_lose(race, speedup):
    assert race(speedup, calm=1, patience=60) == ([1], 0)
    assert race(speedup, calm=4, patience=60) == ([1, 2, 4], 0)


def test_a_case_that_stays_noisy_ends_with_its_patience(race):
    stretches, noise = race(2, calm=4, patience=0)
    assert stretches == [1] and noise > 0.15
