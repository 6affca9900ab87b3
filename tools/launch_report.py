"""Works out, with no GPU, what the benchmark's GPU cases ask of an H100. Nothing here is a timing.

The host runner takes each op through its real launch plans and counts the bytes of one full
block of each. The compiler's report gives the registers, and so the occupancy. For each launch:

  traffic    bytes of full-size operands, over the least that the whole op must move. A second
             read counts in full, although a cache may serve it.
  partials   bytes of partial sums written or read, on the same scale
  in flight  what a multiprocessor's resident threads load before they wait. Under 32 KB is marked.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import product
from pathlib import Path

import machine_code
from plans import H100, MODES, OPS, Launch, Untouched, launches_of, short_name
from sass import listing

# An H100 multiprocessor.
REGISTER_FILES, REGISTERS_PER_FILE, MAX_WARPS, MAX_BLOCKS = 4, 16384, 64, 32
SHARED_BYTES, RESERVED_SHARED_BYTES = 228 * 1024, 1024
# Its share of 3 TB/s is 23 bytes a nanosecond. Twice what a latency of 700 ns then needs.
ENOUGH_IN_FLIGHT = 32 * 1024

HEADER = (
    f"  {'kernel':<62}{'blocks':>8}{'threads':>9}{'shared':>8}{'registers':>10}{'occupancy':>10}"
    f"{'traffic':>9}{'partials':>9}{'in flight':>10}"
)


@dataclass(frozen=True)
class Line:
    launch: Launch  # With the counts of one block.
    kernel: listing.Kernel
    least_bytes: int

    @property
    def warps(self) -> int:
        return math.ceil(self.launch.threads / 32)

    @property
    def resident_blocks(self) -> float:
        """On one multiprocessor, by its limits and the size of the grid."""
        warp_registers = math.ceil(self.kernel.registers / 8) * 8 * 32
        warps = min(MAX_WARPS, REGISTERS_PER_FILE // warp_registers * REGISTER_FILES)
        by_shared = SHARED_BYTES // (self.launch.shared_bytes + RESERVED_SHARED_BYTES)
        by_grid = self.launch.blocks / H100.multiprocessors
        return min(MAX_BLOCKS, warps // self.warps, by_shared, by_grid)

    @property
    def in_flight(self) -> float:
        return self.launch.bytes_in_flight * self.resident_blocks

    @property
    def starved(self) -> bool:
        return bool(self.launch.data_bytes) and self.in_flight < ENOUGH_IN_FLIGHT

    def share(self, block_bytes: int) -> float:
        return block_bytes * self.launch.blocks / self.least_bytes

    def __str__(self) -> str:
        launch = self.launch
        return (
            f"  {launch.kernel.replace('_kernel', ''):<62}{launch.blocks:>8}"
            f"{f'{launch.threads_x}x{launch.threads_y}':>9}{launch.shared_bytes // 1024:>5} KB"
            f"{self.kernel.registers:>10}{self.resident_blocks * self.warps / MAX_WARPS:>10.0%}"
            f"{self.share(launch.data_bytes):>9.2f}{self.share(launch.scratch_bytes):>9.3f}"
            f"{self.in_flight / 1024:>7.0f} KB{' !' * self.starved}"
        )


def analyse(
    case: Untouched, kernels: dict[str, listing.Kernel]
) -> Iterator[tuple[str, list[Line]]]:
    """The launches of forward, and then of backward."""
    forward, backward = launches_of(case)
    forward_bytes, all_bytes = map(case.bytes_moved, MODES)
    for name, part, least in (
        ("forward", forward, forward_bytes),
        ("backward", backward, all_bytes - forward_bytes),
    ):
        yield name, [Line(launch, kernels[launch.kernel], least) for launch in part]


def select_cases(options: argparse.Namespace) -> Iterator[Untouched]:
    for op in OPS.values():
        if any(fnmatch(op.name, pattern) for pattern in options.op):
            shapes = options.shape or op.grid.gpu_shapes or op.grid.shapes
            for shape, dtype, layout in product(shapes, options.dtype, op.grid.layouts):
                if len(shape) in op.grid.ranks and dtype in op.grid.dtypes:
                    yield Untouched(op, shape, dtype, layout, "cpu")


def sizes(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split("x"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--op", nargs="+", default=["*"], help="names or patterns; default: all")
    parser.add_argument("--shape", nargs="+", type=sizes, help="default: the grid's GPU shapes")
    # fp16 has the plans of bf16.
    parser.add_argument("--dtype", nargs="+", choices=("fp32", "bf16"), default=["fp32", "bf16"])
    parser.add_argument("--library", type=Path, help="an sm_90 build; default: the installed one")
    options = parser.parse_args()
    cases = list(select_cases(options))
    if not cases:
        parser.error(f"no case matches; the ops are {', '.join(OPS)}")

    compiled = listing.read(options.library or machine_code.installed_library(), "sm_90")
    kernels = {short_name(kernel.signature): kernel for kernel in compiled}
    starved = 0
    print(HEADER)
    for case in cases:
        for direction, lines in analyse(case, kernels):
            print(case.op.name, "x".join(map(str, case.shape)), case.dtype, case.layout, direction)
            print(*lines, sep="\n")
            starved += sum(line.starved for line in lines)
    print(f"{len(cases)} cases; {starved} launches have too few bytes in flight")


if __name__ == "__main__":
    main()
