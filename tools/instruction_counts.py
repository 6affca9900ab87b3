"""Counts the sm_90 instructions that an op issues for each element, along the path it takes.

The host runner plans the op for an H100 and records the arguments of each launch. The first thread
of each warp of a block is then followed through the machine code, with all its integer arithmetic
carried out. Of the first block and the last, the busier stands for all. The count is

    sum over launches of blocks * 32 * (instructions of those threads) / elements

so it includes prologues, reductions, the small kernels, idle lanes, and instructions whose guard is
false. Where a branch depends on the data, the thread takes no slow path and repeats no pass.
"""

from dataclasses import dataclass
from functools import partial
from math import prod

from plans import Launch, bf16_case, launches_of, short_name
from sass.listing import Kernel, wide_loads_in_flight
from sass.walk import Step, walk

ROWS = (32768, 4096)


@dataclass(frozen=True)
class Budget:
    """The most instructions for each bf16 element. Lower them when the kernels improve."""

    op: str
    shape: tuple[int, ...]
    forward: float
    backward: float
    layout: str = "contiguous"

    def __str__(self) -> str:
        return f"{self.op} {'x'.join(map(str, self.shape))} {self.layout}"


BUDGETS = [
    Budget("rms_norm", ROWS, 14.5, 15.5),
    Budget("layer_norm", ROWS, 21, 21.5),
    Budget("add_rms_norm", ROWS, 20, 18.5),
    Budget("swiglu", ROWS, 14.5, 22.5),
    Budget("group_norm_silu", (16, 320, 128, 128), 21.5, 41, "channels_last"),
    Budget("group_norm_silu", (2, 320, 64, 64), 48.5, 66.5, "channels_last"),
]


def _block_paths(launch: Launch, kernel: Kernel, block: int) -> list[list[Step]]:
    follow = partial(
        walk,
        kernel.instructions,
        launch.parameters,
        blocks=launch.blocks,
        block_shape=(launch.threads_x, launch.threads_y),
        block=block,
    )
    return [list(follow(thread=thread)) for thread in range(0, launch.threads, 32)]


def _wide_bytes(path: list[Step]) -> int:
    executed = (step.instruction for step in path if step.enabled)
    return 16 * sum(each.name in ("LDG", "STG") and "128" in each.modifiers for each in executed)


def busiest_block(launch: Launch, kernel: Kernel) -> list[list[Step]]:
    """The path of the first thread of each warp, in the first or the last block."""
    ends = (_block_paths(launch, kernel, block) for block in {0, launch.blocks - 1})
    paths = max(ends, key=lambda paths: sum(map(len, paths)))
    # The host runner has executed a block too. A path that left a loop early would move less.
    if 32 * sum(map(_wide_bytes, paths)) < launch.data_bytes:
        raise RuntimeError(f"lost the path through {launch.kernel}")
    return paths


def per_element(budget: Budget, kernels: list[Kernel]) -> tuple[float, float]:
    """In forward and in backward."""
    by_name = {short_name(kernel.signature): kernel for kernel in kernels}

    def issued(launches: list[Launch]) -> int:
        return sum(
            launch.blocks * 32 * len(path)
            for launch in launches
            for path in busiest_block(launch, by_name[launch.kernel])
        )

    forward, backward = launches_of(bf16_case(budget.op, budget.shape, budget.layout))
    return issued(forward) / prod(budget.shape), issued(backward) / prod(budget.shape)


def loads_in_flight_at_barriers(path: list[Step]) -> list[int]:
    """How many 128-bit loads the thread has not yet waited for, at each barrier on its path."""
    executed = [step.instruction for step in path if step.enabled]
    flights = zip(executed, wide_loads_in_flight(executed), strict=True)
    return [loads for instruction, loads in flights if instruction.name == "BAR"]
