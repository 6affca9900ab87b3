"""The path of one thread through an sm_90 kernel, under the real arguments of a launch."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from .integers import Registers, Unknown
from .listing import INSTRUCTION_BYTES, Instruction

PARAMETERS = 0x210  # Their address in constant bank 0, which starts with blockDim and gridDim.
MAX_STEPS = 10**6


@dataclass(frozen=True)
class Step:
    instruction: Instruction
    enabled: bool  # An instruction is issued even when its guard is false.


def _is_rare(code: list[Instruction], start: int, end: int) -> bool:
    """Whether the code that a branch may skip calls a subroutine or repeats a loop."""
    for index in range(start, end):
        instruction = code[index]
        if instruction.name == "CALL" or (
            instruction.opcode == "BRA" and instruction.target < start
        ):
            return True
        if instruction.name in ("BRA", "EXIT") and instruction.guard == "PT":
            break
    return False


def _branches(code: list[Instruction], index: int, registers: Registers) -> bool:
    """Where the data decides, the thread goes straight on, unless into a slow path or a repeat."""
    branch = code[index]
    if "DIV" in branch.modifiers:  # Taken only by a warp that has diverged.
        return False
    try:
        return all(registers[each] for each in (branch.guard, *branch.operands[:-1]))
    except Unknown:
        return _is_rare(code, index + 1, branch.target)


def walk(
    code: list[Instruction],
    parameters: bytes,
    *,
    blocks: int,
    block_shape: tuple[int, int],
    block: int,
    thread: int,
) -> Iterator[Step]:
    shape = struct.pack("<6I", *block_shape, 1, blocks, 1, 1)
    y, x = divmod(thread, block_shape[0])
    registers = Registers(
        {"SR_TID.X": x, "SR_TID.Y": y, "SR_CTAID.X": block},
        dict(enumerate(shape)) | dict(enumerate(parameters, PARAMETERS)),
    )
    index = 0
    for _ in range(MAX_STEPS):
        instruction = code[index]
        try:
            enabled, perhaps = bool(registers[instruction.guard]), False
        except Unknown:
            enabled = perhaps = True
        yield Step(instruction, enabled)

        following = index + 1
        if not enabled:
            pass
        elif instruction.name == "BRA":
            following = instruction.target if _branches(code, index, registers) else following
        elif instruction.name not in ("CALL", "RET", "EXIT"):
            registers.run(instruction, perhaps=perhaps)
        elif perhaps:
            pass
        elif instruction.name == "CALL":
            following = instruction.target
        elif instruction.name == "RET":
            following = registers[instruction.operands[0]] // INSTRUCTION_BYTES
        else:
            return
        index = following
    raise RuntimeError(f"a thread has not ended after {MAX_STEPS} instructions")
