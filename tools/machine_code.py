"""Audits the machine code of the CUDA kernels. It needs no GPU.

No kernel may spill, have a stack frame or use atomics. Those for aligned data must have several
128-bit loads in flight at once, and write with 128-bit stores. On sm_90, the main ops' instructions
and each kernel's serial waits on memory must stay within their budgets: see instruction_counts.py.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sass import listing
from sass.listing import Kernel

CSRC = Path(__file__).resolve().parents[1] / "csrc"
ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
COUNTED = "sm_90"
TILE_PACKS = 4  # kTilePacks in csrc/cuda/plan.h
ALIGNED = re.compile(r"Halves<\w+, true>|Floats<4, true>")
ONLY_REDUCES = re.compile(r"(_means|_summary|_sums|loss_forward)_kernel")


def faults(kernel: Kernel) -> list[str]:
    found = {
        "spills or has a stack frame": kernel.stack_bytes or kernel.count("LDL|STL"),
        "uses atomics": kernel.count(r"(ATOM|RED)[GS]?\."),
    }
    if ALIGNED.search(kernel.signature):
        in_flight = max(listing.wide_loads_in_flight(kernel.instructions))
        writes = not ONLY_REDUCES.search(kernel.signature)
        found |= {
            "lacks 128-bit loads in flight": in_flight < TILE_PACKS,
            "lacks 128-bit stores": writes and kernel.count(r"STG.*\.128") < TILE_PACKS,
            "uses generic addresses": kernel.count(r"(LD|ST)\."),
        }
    return [fault for fault, present in found.items() if present]


def installed_library() -> Path:
    import warpnorm

    return Path(warpnorm.get_library_dir()) / "libwarpnorm.so"


def compiled(architecture: str) -> list[Kernel]:
    """The kernels in csrc/cuda, compiled with the build's flags."""
    recipe = json.loads((CSRC / "build.json").read_text())
    flags = [*recipe["cuda"]["flags"], *(f"-I{CSRC / folder}" for folder in recipe["include"])]
    kernels = []
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernels.cubin")
        for source in sorted(CSRC.glob("cuda/*.cu")):
            command = ["nvcc", *flags, f"-arch={architecture}", "-cubin", source, "-o", cubin]
            subprocess.run(command, check=True)
            kernels += listing.read(cubin, architecture)
    return kernels


def over_budget(kernels: list[Kernel]) -> Iterator[str]:
    """Prints what each case costs, and yields a line for each figure that is too high."""
    import instruction_counts  # Only this needs torch and the host runner.

    print("  instructions per bf16 element, and each kernel's serial waits on memory (budget)")
    for budget in instruction_counts.BUDGETS:
        cost, limit = instruction_counts.cost_of(budget, kernels), budget.limit
        figures = {
            "forward": (cost.forward, limit.forward),
            "backward": (cost.backward, limit.backward),
            **{f"{name} waits": (n, limit.waits.get(name, 0)) for name, n in cost.waits.items()},
        }
        cells = (f"{name} {round(got, 1):g} ({most:g})" for name, (got, most) in figures.items())
        print(f"  {budget}:", ", ".join(cells))
        yield from (
            f"{budget} is over budget: {name}"
            for name, (got, most) in figures.items()
            if got > most
        )


def audit(architecture: str, kernels: list[Kernel]) -> int:
    """Prints a report, and returns the number of faults."""
    aligned = sum(bool(ALIGNED.search(kernel.signature)) for kernel in kernels)
    print(f"{architecture}: {len(kernels)} kernels, {aligned} for aligned data", flush=True)
    found = [f"{kernel.signature} {fault}" for kernel in kernels for fault in faults(kernel)]
    if architecture == COUNTED and not found:  # A path cannot be followed through a spill.
        found += over_budget(kernels)
    for line in found:
        print(f"  {line}")
    return len(found)


def builds(options: argparse.Namespace) -> Iterator[tuple[str, list[Kernel]]]:
    if options.compile is not None:
        for architecture in options.compile or ARCHITECTURES:
            yield architecture, compiled(architecture)
    else:
        binary = options.binary or installed_library()
        for architecture in listing.architectures(binary):
            yield architecture, listing.read(binary, architecture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("binary", nargs="?", type=Path, help="default: the installed library")
    source.add_argument(
        "--compile",
        nargs="*",
        metavar="sm_NN",
        help=f"audit the sources instead, compiled for these; default: {' '.join(ARCHITECTURES)}",
    )
    options = parser.parse_args()
    if not listing.available():
        sys.exit("cuobjdump is neither on PATH nor in an installed Triton")
    try:
        total = sum(audit(architecture, kernels) for architecture, kernels in builds(options))
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    sys.exit(f"{total} faults" if total else 0)


if __name__ == "__main__":
    main()
