"""Times warpnorm against eager PyTorch, torch.compile and a plain copy of the same bytes.

Each result is checked against float64 before it is timed, and a wrong one from warpnorm stops the
run. The speed-up is over the fastest peer of each case. CL marks a channels-last tensor.
"""

import argparse
import importlib.util
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from itertools import product
from pathlib import Path

from harness import allocator

if __name__ == "__main__":
    allocator.restart_as_asked()

import torch

from harness import environment, report
from harness.cases import DTYPES, LAYOUTS, MODES, Case, Shape
from harness.contenders import PEERS
from harness.measure import WrongResult, measure
from harness.ops import OPS
from harness.results import ONNX_RUNTIME, STEADY, Run

# Few, because torch.compile takes seconds over each.
QUICK_OPS = ("layer_norm", "rms_norm", "swiglu")
QUICK_SHAPES = {"cpu": (512, 768), "cuda": (32768, 4096)}
PATIENCE = 30


def shape(text: str) -> Shape:
    sizes = tuple(int(size) for size in text.split("x"))
    if min(sizes) < 1:
        raise ValueError(text)
    return sizes


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, parents=[allocator.PARSER])
    add = parser.add_argument
    add("--quick", action="store_true", help="a few cases, in under a minute")
    add("--full", action="store_true", help="more shapes for each op; takes over an hour")
    add("--op", nargs="+", help=f"names, or patterns such as '*rms_norm', of: {', '.join(OPS)}")
    add("--shape", nargs="+", type=shape, help="such as 512x768 or 2x320x64x64, in the grid or not")
    add("--dtype", nargs="+", choices=DTYPES, help="default: fp32, bf16, and fp16 on a GPU")
    add("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="default: both")
    add("--mode", nargs="+", choices=MODES, default=MODES, help="default: both")
    add("--device", choices=("cpu", "cuda"), help="default: the GPU if there is one")
    add("--threads", type=int, default=torch.get_num_threads(), help="default: %(default)s")
    add("--peers", nargs="*", choices=PEERS, help="default: those installed, but for onnxruntime")
    add("--seconds", type=float, default=0.3, help="time for each case; default: %(default)s")
    add(
        "--patience",
        type=float,
        metavar="SECONDS",
        help=f"how long to keep timing a case whose noise is {STEADY:.0%}% or more; "
        f"default: {PATIENCE} times --seconds",
    )
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--plot", type=Path, metavar="FILE", help="draw the speed-ups (needs matplotlib)")
    add("--load", type=Path, metavar="FILE", help="print saved results, and measure nothing")
    return parser


def select_cases(options: argparse.Namespace, device: str) -> Iterator[Case]:
    patterns = options.op or (QUICK_OPS if options.quick else ["*"])
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in OPS):
            raise ValueError(f"no op matches {pattern!r}; choose from {', '.join(OPS)}")
    on_gpu = device == "cuda"
    dtypes = list(DTYPES) if on_gpu else ["fp32", "bf16"]
    if options.quick:
        dtypes = ["bf16" if on_gpu else "fp32"]
    for op in OPS.values():
        if not any(fnmatch(op.name, pattern) for pattern in patterns):
            continue
        if not set(options.mode) & set(op.modes):
            continue
        shapes = op.grid.shapes + (op.grid.more_shapes if options.full else ())
        shapes += op.grid.gpu_shapes if on_gpu else ()
        if options.quick:
            shapes = (QUICK_SHAPES[device],) if op.grid.ranks == (2,) else shapes[:1]
        for size, dtype, layout in product(
            options.shape or shapes, options.dtype or dtypes, options.layout
        ):
            if len(size) in op.grid.ranks and layout in op.grid.layouts and dtype in op.grid.dtypes:
                yield Case(op, size, dtype, layout, device)


def select_peers(options: argparse.Namespace, device: str) -> list[str]:
    available = [name for name, peer in PEERS.items() if peer.available(device)]
    if options.peers is None:
        return [name for name in available if name != ONNX_RUNTIME]
    for name in options.peers:
        if name not in available:
            peer = PEERS[name]
            raise ValueError(
                f"{name} needs --device {peer.devices[0]} and {' and '.join(peer.modules)}"
            )
    return options.peers


def check_case(case: Case) -> None:
    """Lets the op refuse a shape, on the meta device so that nothing is allocated."""
    try:
        case.op.ours(*(each.value for each in case.op.operands(replace(case, device="meta"))))
    except (ValueError, RuntimeError, TypeError) as refusal:
        size, cause = "x".join(map(str, case.shape)), str(refusal).partition("\n")[0]
        raise ValueError(f"{case.op.name} cannot take --shape {size}: {cause}") from None


def load(path: Path) -> Run:
    run = Run.load(path)
    try:  # The report reads every field, so it finds any that is missing or of the wrong type.
        report.title(run), report.heading(run), report.summary(run)
        for result in run.results:
            report.line(run, result)
    except KeyError as key:
        raise ValueError(f"cannot load {path}: it lacks or misnames {key}") from None
    except (TypeError, ValueError, AttributeError) as cause:
        raise ValueError(f"cannot load {path}: {cause}") from None
    return run


def plan(options: argparse.Namespace) -> tuple[Run, list[Case]]:
    """The run so far and the cases still to measure. Refuses bad options before any work."""
    for path in filter(None, (options.json, options.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: name a file in a directory that exists")
    if options.plot:
        if not importlib.util.find_spec("matplotlib"):
            raise ValueError("--plot needs matplotlib")
        from harness.plot import check_format

        check_format(options.plot)
    if options.load:
        return load(options.load), []
    if options.patience is None:
        options.patience = PATIENCE * options.seconds
    for flag, value in (("--seconds", options.seconds), ("--patience", options.patience)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{flag} must be finite and at least 0, but is {value}")
    if options.threads < 1:
        raise ValueError(f"--threads must be at least 1, but is {options.threads}")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: torch sees no GPU")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(options.threads)
    peers, cases = select_peers(options, device), list(select_cases(options, device))
    if not cases:
        raise ValueError(
            "none of the chosen ops takes a shape of that rank in that layout, dtype and mode"
        )
    for case in cases:
        check_case(case)
    return Run(device, peers, environment.describe(device, peers)), cases


def status(text: str) -> None:
    """Shows progress on a terminal, in a line that the next output replaces."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    try:
        run, cases = plan(options)
    except (ValueError, OSError) as mistake:
        parser.exit(2, f"{parser.prog}: error: {mistake}\n")

    print(f"{report.title(run)}\n\n{report.heading(run)}", flush=True)
    for result in run.results:
        print(report.line(run, result))
    try:
        for number, case in enumerate(cases, 1):
            status(f"case {number} of {len(cases)}: {case.op.name}")
            results = list(
                measure(case, options.mode, run.peers, options.seconds, options.patience)
            )
            status("")
            run.results.extend(results)
            print(*(report.line(run, result) for result in results), sep="\n", flush=True)
            if options.json:  # A run that is killed keeps what it has measured.
                run.save(options.json)
    except WrongResult as wrong:
        sys.exit(f"warpnorm gave a wrong result for {wrong}")
    except RuntimeError as failure:
        if not isinstance(failure, torch.OutOfMemoryError) and "allocate memory" not in str(
            failure
        ):
            raise
        sys.exit(f"out of memory in {case.op.name} at shape {'x'.join(map(str, case.shape))}")
    finally:
        status("")
    if options.json and options.load:
        run.save(options.json)
    print(report.summary(run))
    if options.plot:
        from harness.plot import plot

        plot(run, options.plot)


if __name__ == "__main__":
    main()
