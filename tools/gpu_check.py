"""Builds warpnorm in place and checks it on a GPU, in at most 9 minutes and with no network.

Each stage leaves a log in the output folder, beside summary.json and the benchmark's results. A
stage that fails or runs out of time does not stop the rest.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 3  # For an interrupted command to save its results.


@dataclass(frozen=True)
class Sweep:
    """Settings of `Tuning` in csrc/cuda/plan.h, and the benchmark cases that they bear on."""

    name: str
    cases: str
    shapes: str
    settings: str


SWEEPS = [
    Sweep(
        "row_forward",
        "--op layer_norm rms_norm --mode forward",
        "524288x128 32768x1024 32768x4096 32768x16384 4096x65536",
        "row_packs=2 row_block=256 row_cache_kb=1",
    ),
    Sweep(
        "row_backward",
        "--op layer_norm add_rms_norm --mode forward+backward",
        "524288x128 32768x1024 8192x4096 32768x8192",
        "backward_elements=16 backward_block=128 backward_block=512",
    ),
    Sweep(
        "pointwise",
        "--op gelu swiglu",
        "512x3072 16384x14336",
        "pointwise_packs=2 pointwise_block=256",
    ),
    Sweep(
        "channels",
        "--op group_norm_silu",
        "2x320x64x64 1x128x256x256 16x320x128x128",
        "contiguous_steps=4,channels_last_steps=4 contiguous_steps=64,channels_last_steps=32",
    ),
]
REHEARSAL_SHAPES = "8x64 1x32x4x4"


@dataclass(frozen=True)
class Context:
    """What one stage has to work with."""

    folder: Path
    log: TextIO
    deadline: float
    rehearse: bool

    def run(self, *command: str | Path, **variables: str) -> bool:
        """Whether the command succeeded. Raises TimeoutExpired at the deadline."""
        arguments = [str(part) for part in command]
        settings = [f"{name}={value}" for name, value in variables.items()]
        print("$", *settings, shlex.join(arguments), file=self.log, flush=True)
        process = subprocess.Popen(
            arguments,
            cwd=ROOT,
            env=os.environ
            | {"PYTHONPATH": str(ROOT / "python"), "PYTHONUNBUFFERED": "1"}
            | variables,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return process.wait(self.deadline - GRACE_SECONDS - time.monotonic()) == 0
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            stop(process)
            raise

    def pytest(self, *selection: str) -> list[str]:
        marker = "host_runner" if self.rehearse else "gpu"
        return [sys.executable, "-m", "pytest", "-q", "-m", marker, *selection]

    def benchmark(self, name: str, options: str, **variables: str) -> bool:
        device = "cpu" if self.rehearse else "cuda"
        results = self.folder / f"{name}.json"
        results.unlink(missing_ok=True)
        command = [sys.executable, "benchmarks/run.py", "--device", device, "--json", str(results)]
        return self.run(*command, *options.split(), **variables)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupts the process and its children, and kills those that linger."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def build(context: Context) -> bool:
    variables = {"WARPNORM_CUDA": "1"} | (
        {"TORCH_CUDA_ARCH_LIST": "9.0"} if context.rehearse else {}
    )
    built = context.run(sys.executable, "setup.py", "build_ext", "--inplace", **variables)
    return built and context.run(sys.executable, "-m", "warpnorm")


def tests(context: Context) -> bool:
    """A missing package, such as transformers, fails the stage but lets the other tests run."""
    report = f"--junitxml={context.folder / 'tests.xml'}"
    return context.run(*context.pytest(report, "--continue-on-collection-errors"))


def sanitize(context: Context, tool: str) -> bool:
    """Runs every kernel variant once."""
    sanitizer = f"compute-sanitizer --tool {tool} --error-exitcode 1"
    if tool != "initcheck":  # That one must see torch's kernels write the inputs.
        sanitizer += " --kernel-name kns=warpnorm"
    return context.run(
        *([] if context.rehearse else sanitizer.split()),
        *context.pytest("tests/cuda/test_variants.py", "-k", "every_variant_matches"),
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",  # Or an overrun would land in torch's own pool.
    )


def benchmark(context: Context) -> bool:
    """One large case of each family against every peer, then more shapes against eager alone."""
    headline, grid = "32768x4096 16x320x128x128", "1x4096 524288x128 32768x16384 4096x65536"
    if context.rehearse:
        headline = grid = REHEARSAL_SHAPES
    others = "layer_norm add_layer_norm rms_norm add_rms_norm gelu weight_norm"
    runs = {
        "headline": f"--op layer_norm rms_norm swiglu group_norm_silu --shape {headline}",
        "shapes": f"--op {others} --peers eager --shape {grid}",
    }
    common = "--dtype bf16 --seconds 0.05"
    outcomes = [context.benchmark(name, f"{options} {common}") for name, options in runs.items()]
    return all(outcomes)


def sweep(context: Context) -> bool:
    """Times other launch plans, and tabulates them against the default in sweep.txt."""
    passed = True
    with (context.folder / "sweep.txt").open("w") as table:
        print("Time with each setting over time with the defaults: below 1 is better.", file=table)
        for each in SWEEPS:
            shapes = REHEARSAL_SHAPES if context.rehearse else each.shapes
            options = f"{each.cases} --shape {shapes} --dtype bf16 --seconds 0.03 --peers"
            default: dict[str, float] = {}
            for setting in ["", *each.settings.split()]:
                name = f"sweep-{each.name}-{setting or 'default'}".replace("=", "").replace(
                    ",", "-"
                )
                if not context.benchmark(name, options, WARPNORM_CUDA_TUNING=setting):
                    passed = False
                elif not setting:
                    default = times(context.folder / f"{name}.json")
                elif default:
                    for case, seconds in times(context.folder / f"{name}.json").items():
                        print(f"{setting:<40}{case:<64}{seconds / default[case]:.3f}", file=table)
    return passed


def times(results: Path) -> dict[str, float]:
    return {
        f"{case['op']} {'x'.join(map(str, case['shape']))} {case['layout']} {case['mode']}": (
            case["times"]["warpnorm"]["seconds"]
        )
        for case in json.loads(results.read_text())["results"]
    }


# Each stage's share of the time. What a stage leaves unused passes to those after it.
STAGES: dict[str, tuple[Callable[[Context], bool], int]] = {
    "build": (build, 130),
    "tests": (tests, 90),
    "memcheck": (lambda context: sanitize(context, "memcheck"), 35),
    "racecheck": (lambda context: sanitize(context, "racecheck"), 45),
    "synccheck": (lambda context: sanitize(context, "synccheck"), 25),
    "initcheck": (lambda context: sanitize(context, "initcheck"), 35),
    "benchmark": (benchmark, 90),
    "sweep": (sweep, 90),
}


def run_stage(stage: Callable[[Context], bool], context: Context) -> str:
    try:
        return "passed" if stage(context) else "failed"
    except subprocess.TimeoutExpired:
        return "timed out"
    except OSError as error:  # Such as a tool that is not installed.
        print(error, file=context.log)
        return "failed"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--stage", nargs="+", choices=STAGES, default=list(STAGES), help="default: all")
    add("--out", type=Path, default=ROOT / "gpu-check", help="default: %(default)s")
    add("--minutes", type=float, default=9, help="for all the chosen stages; default: %(default)s")
    add("--rehearse", action="store_true", help="use the host runner and the CPU in place of a GPU")
    options = parser.parse_args(arguments)

    folder = options.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    chosen = {name: stage for name, stage in STAGES.items() if name in options.stage}
    seconds_per_share = 60 * options.minutes / sum(share for _, share in chosen.values())
    deadline = time.monotonic()
    summary = {}
    for name, (stage, share) in chosen.items():
        deadline += share * seconds_per_share
        start = time.monotonic()
        with (folder / f"{name}.log").open("w") as log:
            outcome = run_stage(stage, Context(folder, log, deadline, options.rehearse))
        seconds = round(time.monotonic() - start)
        print(f"{name:<10}{outcome:<10}{seconds:>4} s  {log.name}", flush=True)
        summary[name] = {"outcome": outcome, "seconds": seconds}
        record = {"rehearsal": options.rehearse, "stages": summary}
        (folder / "summary.json").write_text(json.dumps(record, indent=1) + "\n")
    return any(stage["outcome"] != "passed" for stage in summary.values())


if __name__ == "__main__":
    sys.exit(main())
