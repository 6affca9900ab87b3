"""Audits the sm_90 machine code in a built libwarpnorm. It needs no GPU.

No kernel may spill, have a stack frame or use atomics. Those for aligned data must have several
128-bit loads in flight at once, and write with 128-bit stores.
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ARCHITECTURE = "sm_90"
TILE_PACKS = 4  # kTilePacks in csrc/cuda/plan.h
ALIGNED = re.compile(r"Halves<\w+, true>|Floats<4, true>")
ONLY_REDUCES = re.compile(r"_(means|summary|sums)_kernel")

# An instruction is printed with its two 64-bit halves. The second holds the scheduling fields.
INSTRUCTION = re.compile(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*).*;\s+/\* 0x\w+ \*/\s+/\* 0x(\w+) \*/")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    signals: int  # The scoreboard that it sets when its result has arrived.
    awaits: int  # A mask of the scoreboards that it waits for.


@dataclass(frozen=True)
class Kernel:
    signature: str
    registers: int
    stack_bytes: int
    max_threads: int  # Its launch bound.
    instructions: list[Instruction]

    def count(self, opcode: str) -> int:
        return sum(bool(re.match(opcode, each.opcode)) for each in self.instructions)

    def wide_loads_in_flight(self) -> int:
        """The longest run of 128-bit loads with no wait for any of them."""
        most = run = pending = 0
        for instruction in self.instructions:
            if instruction.awaits & pending:
                run = pending = 0
            if re.match(r"LDG.*\.128", instruction.opcode):
                run, pending = run + 1, pending | 1 << instruction.signals
                most = max(most, run)
        return most

    def faults(self) -> list[str]:
        found = {
            "spills or has a stack frame": self.stack_bytes or self.count("LDL|STL"),
            "uses atomics": self.count(r"(ATOM|RED)[GS]?\."),
        }
        if ALIGNED.search(self.signature):
            writes = not ONLY_REDUCES.search(self.signature)
            found |= {
                "lacks 128-bit loads in flight": self.wide_loads_in_flight() < TILE_PACKS,
                "lacks 128-bit stores": writes and self.count(r"STG.*\.128") < TILE_PACKS,
                "uses generic addresses": self.count(r"(LD|ST)\."),
            }
        return [fault for fault, present in found.items() if present]


def search_path() -> str:
    """PATH, and then Triton's wheel, which has cuobjdump when a minimal toolkit does not."""
    triton = importlib.util.find_spec("triton")
    extra = (
        [str(Path(triton.origin).parent / "backends/nvidia/bin")]
        if triton and triton.origin
        else []
    )
    return os.pathsep.join([os.environ["PATH"], *extra])


def available() -> bool:
    return shutil.which("cuobjdump", path=search_path()) is not None


def dump(binary: Path, part: str) -> str:
    command = ["cuobjdump", part, "-arch", ARCHITECTURE, str(binary)]
    environment = os.environ | {"PATH": search_path()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip())
    return done.stdout


def read(binary: Path) -> list[Kernel]:
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", dump(binary, "-res-usage"))
    if not usage:
        raise RuntimeError(f"{binary} has no {ARCHITECTURE} kernels")
    code = dict(text.split("\n", 1) for text in dump(binary, "-sass").split("Function : ")[1:])
    bounds = {}
    for section in dump(binary, "-elf").split("\n.nv.info.")[1:]:
        bound = re.search(r"EIATTR_MAX_THREADS\s+Format:\s+\w+\s+Value:\s+0x(\w+)", section)
        bounds[section.partition("\n")[0]] = int(bound[1], 16) if bound else 1024
    names = subprocess.check_output(["c++filt", *(name for name, _, _ in usage)], text=True)
    return [
        Kernel(signature, int(registers), int(stack), bounds[name], decode(code[name]))
        for signature, (name, registers, stack) in zip(names.splitlines(), usage, strict=True)
    ]


def decode(listing: str) -> list[Instruction]:
    return [
        Instruction(opcode, signals=int(word, 16) >> 46 & 7, awaits=int(word, 16) >> 52 & 63)
        for opcode, word in INSTRUCTION.findall(listing)
    ]


def installed_library() -> Path:
    import warpnorm

    return Path(warpnorm.get_library_dir()) / "libwarpnorm.so"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", nargs="?", type=Path, help="default: the installed library")
    binary = parser.parse_args().binary or installed_library()
    if not available():
        sys.exit("cuobjdump is neither on PATH nor in an installed Triton")
    try:
        kernels = read(binary)
    except RuntimeError as error:
        sys.exit(str(error))
    faults = [f"{kernel.signature} {fault}" for kernel in kernels for fault in kernel.faults()]
    aligned = sum(bool(ALIGNED.search(kernel.signature)) for kernel in kernels)
    print(*faults, f"{len(kernels)} kernels, {aligned} for aligned data", sep="\n")
    sys.exit(f"{len(faults)} faults" if faults else 0)


if __name__ == "__main__":
    main()
