"""Builds warpnorm in place and checks it on a GPU, in at most 9 minutes and with no network.

The stages that tell the most come first. It leaves summary.json, and an archive of the logs and the
benchmark's results. The exit status is 0 only if every stage passed.
"""

import argparse
import json
import math
import os
import re
import shutil
import signal
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from checking import stages, tally
from checking.stages import ROOT, Context, Phase, Unavailable

# ---- The build ----


def build(context: Context) -> None:
    """egg_info holds the entry point by which torch.compile finds the backend."""
    context.run(
        *(sys.executable, "setup.py", "egg_info", "build_ext", "--inplace"),
        WARPNORM_CUDA="1",
        WARPNORM_INSTRUCTION_SETS="baseline",
        TORCH_CUDA_ARCH_LIST="9.0" if context.rehearse else "",  # Empty is for the visible GPUs.
    )
    if not context.faults:
        context.run(sys.executable, "-m", "warpnorm")


# ---- Tests ----

VARIANTS = "tests/cuda/test_variants.py"
PARITY = [VARIANTS, "tests/test_parity.py"]
MAY_USE_A_GPU = re.compile(r"def \w+\([^)]*\b(backend|native_backend|device)\b|mark\.gpu")
SLOWEST = "test_compile.py"  # It starts first, or the other workers would be left waiting for it.
MAX_WORKERS = 12  # Each holds a CUDA context, and they take turns on the device.
LISTED_FAILURES = 50


def run_tests(context: Context, *arguments: str, under: str = "", **variables: str) -> None:
    notes = context.folder / f"{context.name}.jsonl"
    marks = ["-m", "host_runner", "--one-per-file"] if context.rehearse else ["-m", "gpu"]
    try:
        context.run(
            *under.split(),
            *(sys.executable, "-m", "pytest", "-p", "checking.tally", f"--tally={notes}"),
            *("-q", "--tb=short", "--continue-on-collection-errors", *marks, *arguments),
            OMP_NUM_THREADS="1",
            TORCHINDUCTOR_COMPILE_THREADS="4",
            **variables,
        )
    finally:
        found = tally.read(notes)
        failures = [f"{test}: {cause}" for test, cause in found.failures.items()]
        context.faults[:0] = failures[:LISTED_FAILURES]
        context.findings |= {
            "counts": found.counts,
            "skipped": found.skips,
            "unfinished": found.unfinished,
        }
    if not found.counts["ran"]:
        context.faults.append("no test ran")


def run_in_parallel(context: Context, files: list[str]) -> None:
    """Tests are handed out a few at a time, so that they run in about the order of the files."""
    workers = min(MAX_WORKERS, len(os.sched_getaffinity(0)))
    run_tests(context, f"-n{workers}", "--maxschedchunk=4", *files)


def parity(context: Context) -> None:
    run_in_parallel(context, PARITY)


def other_tests(context: Context) -> None:
    """Files with no test for a GPU are not even collected, since each worker would import them."""
    paths = sorted(ROOT.glob("tests/**/test_*.py"), key=lambda path: (path.name != SLOWEST, path))
    files = (str(x.relative_to(ROOT)) for x in paths if MAY_USE_A_GPU.search(x.read_text()))
    run_in_parallel(context, [file for file in files if file not in PARITY])


# ---- The sanitizer ----

OUR_KERNELS = "--kernel-name kns=warpnorm"
SANITIZER_TOOLS = {
    # torch makes calls that may fail, to see what the driver has. Our launches check themselves.
    "memcheck": f"{OUR_KERNELS} --padding 256 --report-api-errors no",
    "racecheck": OUR_KERNELS,
    "synccheck": OUR_KERNELS,
    "initcheck": "",  # It must see torch's kernels write the inputs.
}
SANITIZER_FINDING = re.compile(r"^=+ (\S.*\n=+ +at .*|.*Race reported.*)", re.MULTILINE)


def sanitize(tool: str, context: Context) -> None:
    """Runs every kernel variant once."""
    command = f"compute-sanitizer --tool {tool} --error-exitcode 1 --launch-timeout 0"
    if not (context.rehearse or shutil.which("compute-sanitizer")):
        raise Unavailable("compute-sanitizer is not on PATH")
    try:
        run_tests(
            context,
            f"{VARIANTS}::test_every_variant_matches_numpy",
            under="" if context.rehearse else f"{command} {SANITIZER_TOOLS[tool]}",
            PYTORCH_NO_CUDA_MEMORY_CACHING="1",  # Or an overrun would land in torch's own pool.
        )
    finally:  # A run that is cut short has no exit status to tell of these.
        log = context.log.read_text(errors="replace")
        findings = (re.sub(r"\n=+ +", " ", each) for each in SANITIZER_FINDING.findall(log))
        context.faults[:0] = list(dict.fromkeys(findings))[:LISTED_FAILURES]
        if "Device not supported" in log:
            raise Unavailable("compute-sanitizer does not support this device")


# ---- The benchmark ----

# All in bf16, and against eager unless they name other peers.
BENCHMARKS = {
    "every_op": "--quick --op *",
    "images": "--op group_norm_silu batch_norm batch_norm_eval batch_norm_residual "
    "channels_first_layer_norm --shape 256x512x7x7 1x256x64x64 32x256x128x128",
    "rows": "--op layer_norm rms_norm --shape 1x4096 524288x128 32768x16384 4096x65536",
    "peers": "--op layer_norm rms_norm swiglu --shape 32768x4096",
}
REHEARSAL_CASES = "--shape 8x64 2x32x4x8 --seconds 0 --patience 0 --peers eager"


def results_in(path: Path) -> list[dict[str, Any]]:
    return json.loads(path.read_text())["results"] if path.exists() else []


def run_benchmark(context: Context, name: str, options: str, **variables: str) -> None:
    device = "cpu" if context.rehearse else "cuda"
    common = f"--device {device} --dtype bf16 --seconds 0.05 --patience 0.1"
    context.run(
        *(sys.executable, "benchmarks/run.py", "--json", f"{context.folder / name}.json"),
        *f"{common} {options} {REHEARSAL_CASES if context.rehearse else ''}".split(),
        **variables,
    )


def times_of(context: Context, name: str) -> dict[str, dict[str, float]]:
    """Each contender's seconds in each case that a run has measured."""
    return {
        f"{case['op']} {'x'.join(map(str, case['shape']))} {case['layout']} {case['mode']}": {
            contender: time["seconds"] for contender, time in case["times"].items()
        }
        for case in results_in(context.folder / f"{name}.json")
    }


def benchmark(context: Context) -> None:
    """A wrong result is a fault. A slow one is a figure."""
    try:
        for name, options in BENCHMARKS.items():
            run_benchmark(context, name, options if name == "peers" else f"{options} --peers eager")
    finally:
        cases = {case: x for name in BENCHMARKS for case, x in times_of(context, name).items()}
        slower = [case for case, x in cases.items() if x["warpnorm"] > x.get("eager", math.inf)]
        context.findings |= {
            "counts": {"cases": len(cases), "slower than eager": len(slower)},
            "slower than eager": slower,
            "figures": {case: figures(times) for case, times in cases.items()},
        }


def figures(times: dict[str, float]) -> str:
    ours, peers = times["warpnorm"], (name for name in times if name not in ("warpnorm", "limit"))
    speedups = (f"{times[peer] / ours:.2f}x {peer}" for peer in peers)
    return ", ".join([f"{ours * 1e6:.1f} us", f"{times['limit'] / ours:.0%} of a copy", *speedups])


def model(context: Context) -> None:
    """A whole language model. It is too deep to compile in the time, so `patch` fuses it."""
    size = "--layers 30 --batch 8 --tokens 1024 --dtype bfloat16 --device cuda --rounds 3"
    if context.rehearse:
        size = "--layers 1 --tokens 8 --device cpu --rounds 2"
    path = context.folder / "model.json"
    try:
        context.run(
            *(sys.executable, "benchmarks/models.py", "smollm2", *size.split()),
            *("--json", str(path)),
            *("--against", "patch", "patch+recompute", "--seconds", "1", "--patience", "1"),
        )
    finally:
        context.findings["figures"] = {
            f"{each['model']} {each['phase']} {each['treatment']}": (
                f"{each['seconds'] * 1e3:.1f} ms, {each['speedup']:.2f}x eager"
            )
            for each in results_in(path)
        }


# ---- Other launch plans ----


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


def sweep(context: Context) -> None:
    """Times other launch plans. A figure is a time over the default's, so below 1 is better."""
    ratios = context.findings["figures"] = {}
    for each in SWEEPS:
        options = f"{each.cases} --shape {each.shapes} --peers"
        default = f"sweep-{each.name}"
        run_benchmark(context, default, options, WARPNORM_CUDA_TUNING="")
        before = times_of(context, default)
        for setting in each.settings.split()[: 1 if context.rehearse else None]:
            name = f"{default}-{setting}"
            run_benchmark(context, name, options, WARPNORM_CUDA_TUNING=setting)
            for case, times in times_of(context, name).items():
                ratios[f"{setting} {case}"] = round(times["warpnorm"] / before[case]["warpnorm"], 3)


# The shares are about the seconds that each should get of nine minutes, after a build of 100.
PHASES = [
    Phase({"build": build}, share=None),
    Phase({"parity": parity}, share=70),
    Phase({"tests": other_tests}, share=130),
    Phase({tool: partial(sanitize, tool) for tool in SANITIZER_TOOLS}, share=70),
    Phase({"benchmark": benchmark}, share=130),
    Phase({"model": model}, share=40),
    Phase({"sweep": sweep}, share=130),
]


def main(arguments: list[str] | None = None) -> int:
    names = [name for phase in PHASES for name in phase.stages]
    usual = [name for name in names if name != "sweep"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--stage", nargs="+", choices=names, help="default: all but sweep; to rehearse, all")
    add("--out", type=Path, default=ROOT / "gpu-check", help="default: %(default)s")
    add("--minutes", type=float, default=9, help="for all the chosen stages; default: %(default)s")
    add("--rehearse", action="store_true", help="use the host runner and the CPU in place of a GPU")
    options = parser.parse_args(arguments)
    if not 0 < options.minutes < math.inf:
        parser.error(f"--minutes must be finite and above 0, but is {options.minutes}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to --out: {error}")

    chosen = options.stage or (names if options.rehearse else usual)
    phases = [
        Phase(stages_of_phase, phase.share)
        for phase in PHASES
        if (stages_of_phase := {name: x for name, x in phase.stages.items() if name in chosen})
    ]
    with tempfile.TemporaryDirectory() as logs:
        verdict = stages.run(
            phases, 60 * options.minutes, Path(logs), options.out, options.rehearse
        )
    print(f"Verdict: {verdict}. See {stages.SUMMARY} and {stages.ARCHIVE} in {options.out}")
    return int(verdict != "passed")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
