"""Counts an op's sm_90 instructions and its waits on memory, along the path that it takes.

The host runner plans the op for an H100 and records the arguments of each launch. The first thread
of each warp of a block is then followed through the machine code, with all its integer arithmetic
carried out. Of the first block and the last, the busier stands for all. The count is

    sum over launches of blocks * 32 * (instructions of those threads) / elements

so it includes prologues, reductions, the small kernels, idle lanes, and instructions whose guard is
false. Where a branch depends on the data, the thread takes no slow path and repeats no pass.

A kernel's serial waits are the round trips to memory that the slowest of those threads makes one
after another. Loads that are in flight together count once.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache, partial
from math import prod

from plans import Launch, bf16_case, launches_of, short_name
from sass.listing import Instruction, Kernel, serial_waits, wide_loads_in_flight
from sass.walk import Step, walk

ROWS = (32768, 4096)


@dataclass(frozen=True)
class Cost:
    """Instructions for each bf16 element, and the serial waits of each kernel over its launches."""

    forward: float
    backward: float
    waits: dict[str, int]


@dataclass(frozen=True)
class Budget:
    """The most that a case may cost. Lower it when the kernels improve."""

    op: str
    shape: tuple[int, ...]
    limit: Cost
    layout: str = "contiguous"

    def __str__(self) -> str:
        return f"{self.op} {'x'.join(map(str, self.shape))} {self.layout}"


def cost(forward: float, backward: float, **waits: int) -> Cost:
    return Cost(forward, backward, waits)


def two_passes(forward: float, backward: float, waits: tuple[int, ...]) -> Cost:
    """On the channels-last kernels, whose waits are given in the order of their launches."""
    reduce_and_apply = ("channels_last_summary", "merge_summaries", "channels_last_apply")
    in_backward = ("channels_last_sums", "channel_totals", "channels_last_gradient")
    return Cost(forward, backward, dict(zip(reduce_and_apply + in_backward, waits, strict=True)))


LAST = "channels_last"
BUDGETS = [
    Budget("rms_norm", ROWS, cost(14.5, 15.5, held_row=1, held_row_backward=63, column_sums=3)),
    Budget("layer_norm", ROWS, cost(21, 21.5, held_row=2, held_row_backward=63, column_sums=3)),
    Budget("add_rms_norm", ROWS, cost(20, 18.5, held_row=1, held_row_backward=64, column_sums=3)),
    Budget("gated_rms_norm", ROWS, cost(31, 50.5, streamed_row=2, row_backward=63, column_sums=3)),
    Budget(
        "add_layer_norm_scaled",
        ROWS,
        cost(39.5, 76.5, streamed_row=9, row_backward=750, column_sums=6),
    ),
    Budget(
        "add_modulated_layer_norm",
        (8, 4096, 3072),
        cost(44, 70, streamed_row=2, row_backward=250, column_sums=6),
    ),
    Budget("quantized_rms_norm_fp8", ROWS, cost(24, 0, held_row=1)),
    Budget("cross_entropy", (4096, 50257), cost(16.5, 19, loss_forward=6, loss_backward=3)),
    Budget(
        "cross_entropy_softcap", (1024, 262144), cost(29.5, 36.5, loss_forward=18, loss_backward=3)
    ),
    Budget("swiglu", ROWS, cost(14.5, 22.5, pointwise_forward=1, pointwise_backward=1)),
    Budget("rotary", (8, 32, 4096, 128), cost(14, 14, rotary=2)),
    Budget(
        "rotary_rms_norm",
        (8, 16, 4096, 128),
        cost(23, 32, rotary_norm=2, rotary_norm_backward=64, column_sums=3),
    ),
    Budget(
        "group_norm_silu", (16, 320, 128, 128), two_passes(21.5, 41, (21, 1, 22, 45, 1, 45)), LAST
    ),
    Budget("group_norm_silu", (2, 320, 64, 64), two_passes(48.5, 66, (1, 1, 1, 3, 1, 3)), LAST),
    Budget(
        "batch_norm_residual",
        (256, 256, 56, 56),
        two_passes(17.5, 30, (48, 2, 96, 65, 1, 65)),
        LAST,
    ),
    Budget("batch_norm", (256, 2048, 7, 7), two_passes(18, 19.5, (8, 2, 8, 17, 1, 17))),
    Budget("batch_norm", (32, 512, 7, 7), two_passes(28.5, 30.5, (4, 2, 4, 5, 1, 5))),
    Budget("batch_norm", (32, 256, 14, 14), two_passes(28, 30, (4, 2, 4, 5, 1, 5))),
    Budget(
        "batch_norm_residual",
        (32, 128, 28, 28),
        cost(28.5, 43, contiguous_forward=7, running_update=2, contiguous_backward=7),
    ),
    Budget(
        "channels_first_layer_norm",
        (128, 96, 56, 56),
        cost(22, 40, channels_first_forward=7, channels_first_backward=12, column_sums=14),
    ),
    Budget(
        "channels_first_layer_norm",
        (1, 256, 64, 64),
        cost(24.5, 43.5, channels_first_forward=13, channels_first_backward=21, column_sums=2),
    ),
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


@cache
def _skipped(awaits: int) -> Instruction:
    return Instruction("PT", "NOP", (), signals=0, awaits=awaits)


def _executed(path: list[Step]) -> list[Instruction]:
    """A wait holds a thread up even under a false guard, but nothing else happens there."""
    return [
        step.instruction if step.enabled else _skipped(step.instruction.awaits) for step in path
    ]


def _bytes_moved(path: list[Step]) -> int:
    sizes = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
    accesses = (each for each in _executed(path) if each.name in ("LDG", "STG"))
    return sum(next((sizes[m] for m in each.modifiers if m in sizes), 4) for each in accesses)


def busiest_block(launch: Launch, kernel: Kernel) -> list[list[Step]]:
    """The path of the first thread of each warp, in the first or the last block."""
    ends = (_block_paths(launch, kernel, block) for block in {0, launch.blocks - 1})
    paths = max(ends, key=lambda paths: sum(map(len, paths)))
    # The host runner has executed a block too. A path that left a loop early would move less.
    if 32 * sum(map(_bytes_moved, paths)) < launch.data_bytes:
        raise RuntimeError(f"lost the path through {launch.kernel}")
    return paths


def family(kernel: str) -> str:
    """The name that all variants of a kernel have in a budget."""
    return kernel.partition("_kernel")[0]


def cost_of(budget: Budget, kernels: list[Kernel]) -> Cost:
    by_name = {short_name(kernel.signature): kernel for kernel in kernels}
    waits: Counter[str] = Counter()

    def per_element(launches: list[Launch]) -> float:
        issued = 0
        for launch in launches:
            paths = busiest_block(launch, by_name[launch.kernel])
            issued += launch.blocks * 32 * sum(map(len, paths))
            waits[family(launch.kernel)] += max(serial_waits(_executed(path)) for path in paths)
        return issued / prod(budget.shape)

    forward, backward = launches_of(bf16_case(budget.op, budget.shape, budget.layout))
    return Cost(per_element(forward), per_element(backward), dict(waits))


def loads_in_flight_at_barriers(path: list[Step]) -> list[int]:
    """How many 128-bit loads the thread has not yet waited for, at each barrier on its path."""
    executed = _executed(path)
    flights = zip(executed, wide_loads_in_flight(executed), strict=True)
    return [loads for instruction, loads in flights if instruction.name == "BAR"]
