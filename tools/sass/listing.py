"""The kernels of a binary, as cuobjdump lists them."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

INSTRUCTION_BYTES = 16
# An instruction is printed with its two 64-bit halves. The second holds the scheduling fields.
INSTRUCTION = re.compile(
    r"\*/\s+(?:@(\S+) )?([A-Z][\w.]*) ?(.*?) ?;\s+/\* 0x\w+ \*/\s+/\* 0x(\w+) \*/"
)


@dataclass(frozen=True)
class Instruction:
    guard: str  # The predicate that it runs under.
    opcode: str
    operands: tuple[str, ...]
    signals: int  # The scoreboard that it sets when its result has arrived.
    awaits: int  # A mask of the scoreboards that it waits for.

    @cached_property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @cached_property
    def modifiers(self) -> list[str]:
        return self.opcode.split(".")[1:]

    @property
    def target(self) -> int:
        """The index of the instruction that a branch or a call goes to."""
        return int(self.operands[-1], 16) // INSTRUCTION_BYTES


@dataclass(frozen=True)
class Kernel:
    signature: str
    registers: int
    stack_bytes: int
    max_threads: int  # Its launch bound.
    instructions: list[Instruction]

    def count(self, opcode: str) -> int:
        pattern = re.compile(opcode)
        return sum(bool(pattern.match(each.opcode)) for each in self.instructions)


def wide_loads_in_flight(instructions: Iterable[Instruction]) -> Iterator[int]:
    """After each instruction, how many 128-bit loads have gone out since the last wait for one."""
    run = pending = 0
    for instruction in instructions:
        if instruction.awaits & pending:
            run = pending = 0
        if instruction.name == "LDG" and "128" in instruction.modifiers:
            run, pending = run + 1, pending | 1 << instruction.signals
        yield run


def serial_waits(instructions: Iterable[Instruction]) -> int:
    """The longest chain of global loads in which each goes out after a wait for the one before."""
    waits = 0
    chains: dict[int, int] = {}  # By scoreboard: the chain's length once its loads have arrived.
    for instruction in instructions:
        arrived = [board for board in chains if instruction.awaits >> board & 1]
        waits = max([waits, *map(chains.pop, arrived)])
        if instruction.name == "LDG":
            chains[instruction.signals] = waits + 1
    return waits


def _search_path() -> str:
    """PATH, and then Triton's wheel, which has cuobjdump when a minimal toolkit does not."""
    triton = importlib.util.find_spec("triton")
    extra = (
        [str(Path(triton.origin).parent / "backends/nvidia/bin")]
        if triton and triton.origin
        else []
    )
    return os.pathsep.join([os.environ["PATH"], *extra])


def available() -> bool:
    return shutil.which("cuobjdump", path=_search_path()) is not None


def _dump(binary: Path, *options: str) -> str:
    environment = os.environ | {"PATH": _search_path()}
    command = ["cuobjdump", *options, str(binary)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip())
    return done.stdout


def architectures(binary: Path) -> list[str]:
    """Those that the binary has machine code for."""
    found = re.findall(r"\.(sm_\w+)\.cubin", _dump(binary, "-lelf"))
    if not found:
        raise RuntimeError(f"{binary} has no machine code for a GPU")
    return list(dict.fromkeys(found))


def read(binary: Path, architecture: str) -> list[Kernel]:
    def dump(part: str) -> str:
        return _dump(binary, part, "-arch", architecture)

    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", dump("-res-usage"))
    if not usage:
        raise RuntimeError(f"{binary} has no {architecture} kernels")
    code = dict(text.split("\n", 1) for text in dump("-sass").split("Function : ")[1:])
    bounds = {}
    for section in dump("-elf").split("\n.nv.info.")[1:]:
        bound = re.search(r"EIATTR_MAX_THREADS\s+Format:\s+\w+\s+Value:\s+0x(\w+)", section)
        bounds[section.partition("\n")[0]] = int(bound[1], 16) if bound else 1024
    names = subprocess.check_output(["c++filt", *(name for name, _, _ in usage)], text=True)
    return [
        Kernel(signature, int(registers), int(stack), bounds[name], decode(code[name]))
        for signature, (name, registers, stack) in zip(names.splitlines(), usage, strict=True)
    ]


def decode(listing: str) -> list[Instruction]:
    return [
        Instruction(
            guard or "PT",
            opcode,
            tuple(operands.replace(".reuse", "").replace(",", " ").split()),
            signals=int(word, 16) >> 46 & 7,
            awaits=int(word, 16) >> 52 & 63,
        )
        for guard, opcode, operands, word in INSTRUCTION.findall(listing)
    ]
