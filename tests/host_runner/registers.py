"""Maps PTX's thousands of registers to a few slots, so that a warp's state stays in cache."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Flow:
    """What one instruction does to registers and to control."""

    reads: list[str]
    writes: list[str]
    target: int | None  # Where it may jump.
    continues: bool  # Whether the next instruction may follow.


def allocate(code: list[Flow]) -> dict[str, int]:
    """A slot for each register. Two share one only if their spans of the code are apart."""
    slots: dict[str, int] = {}
    taken: list[tuple[int, int]] = []  # A heap of (the end of the last span, the slot).
    for name, (first, last) in sorted(_spans(code).items(), key=lambda item: item[1]):
        slots[name] = heapq.heappop(taken)[1] if taken and taken[0][0] < first else len(taken)
        heapq.heappush(taken, (last, slots[name]))
    return slots


def _spans(code: list[Flow]) -> dict[str, tuple[int, int]]:
    """The first and the last instruction at which each register matters."""
    points: dict[str, list[int]] = {}
    for index, flow in enumerate(code):
        for name in flow.reads + flow.writes:
            points.setdefault(name, []).append(index)
    for index, live in _live_at_edges(code):
        for name in live:
            points[name].append(index)
    return {name: (min(indices), max(indices)) for name, indices in points.items()}


def _live_at_edges(code: list[Flow]) -> Iterator[tuple[int, set[str]]]:
    """The registers that may still be read, at the start and at the end of each basic block."""
    starts = {0, len(code)}
    for index, flow in enumerate(code):
        if flow.target is not None or not flow.continues:
            starts |= {index + 1, flow.target or 0}
    blocks = list(pairwise(sorted(starts)))

    live: dict[int, set[str]] = {start: set() for start in starts}
    written: dict[int, set[str]] = {start: set() for start in starts}
    for start, end in blocks:
        for flow in code[start:end]:
            live[start].update(name for name in flow.reads if name not in written[start])
            written[start].update(flow.writes)

    def live_after(end: int) -> set[str]:
        last = code[end - 1]
        return (live[end] if last.continues else set()) | live.get(last.target, set())

    grew = True
    while grew:
        grew = False
        for start, end in reversed(blocks):
            if more := live_after(end) - written[start] - live[start]:
                live[start] |= more
                grew = True
    for start, end in blocks:
        yield start, live[start]
        yield end - 1, live_after(end)
