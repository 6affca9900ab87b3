"""Turns a PTX kernel into the listing that emulator/program.cpp loads.

Every operand of a listing is a slot of 64 bits a lane, be it a register, a number or a special
register. Vectors are flattened. The lines are

    MAX_THREADS STATIC_SHARED_BYTES LOCAL_BYTES SLOTS
    parameter OFFSET BYTES
    constant SLOT VALUE
    special SLOT NAME
    OPCODE GUARD_SLOT NEGATED IMMEDIATE SLOT...

where the immediate is the offset of an address or the target of a branch, and -1 is no guard.
"""

import re
from dataclasses import dataclass, replace

from . import ptx, registers

SHARED_BASE = 1024  # kSharedBase in emulator/memory.h
SINK = "_"
ALWAYS = -1

# Advice to the caches, which changes no result.
_HINTS = re.compile(
    r"\.(ca|cg|cs|lu|cv|wb|wt|L[12]::(evict_\w+|no_allocate)|L2::(64|128|256)B|L2::cache_hint)\b"
)
_NO_RESULT = re.compile(r"(st|cp|prefetch|bra|ret|exit|trap|bar(?!.*\.red)\w*)\b")


@dataclass(frozen=True)
class Step:
    opcode: str
    results: list[str]
    sources: list[str]
    immediate: int = 0
    label: str | None = None
    guard: str | None = None
    negated: bool = False


def lower(text: str) -> str:
    kernel = ptx.parse(text)
    addresses, sizes = _lay_out(kernel.variables)
    steps, labels = _schedule(kernel)
    names = kernel.registers | {SINK} | {name for step in steps for name in step.results}
    slots = registers.allocate([_flow(step, names, labels) for step in steps])

    count = max(slots.values(), default=-1) + 1
    lines = [
        f"parameter {addresses[each.name]} {each.size}"
        for each in kernel.variables
        if each.space == "param"
    ]
    for name in dict.fromkeys(name for step in steps for name in step.sources):
        if name not in slots:
            special = name.startswith("%")
            value = name if special else addresses[name] if name in addresses else _number(name)
            lines.append(f"{'special' if special else 'constant'} {count} {value}")
            slots[name], count = count, count + 1
    for step in steps:
        guard = slots[step.guard] if step.guard else ALWAYS
        immediate = labels[step.label] if step.label else step.immediate
        operands = " ".join([str(slots[name]) for name in step.results + step.sources])
        lines.append(f"{step.opcode} {guard} {step.negated:d} {immediate} {operands}")
    return "\n".join([f"{kernel.max_threads} {sizes['shared']} {sizes['local']} {count}", *lines])


def _lay_out(variables: list[ptx.Variable]) -> tuple[dict[str, int], dict[str, int]]:
    """Each variable's address, and each space's size. Dynamic shared memory comes last."""
    addresses, sizes = {}, {"param": 0, "shared": 0, "local": 0}
    for each in sorted(variables, key=lambda each: each.size == 0):
        offset = sizes[each.space] + -sizes[each.space] % each.alignment
        addresses[each.name] = offset + SHARED_BASE * (each.space == "shared")
        sizes[each.space] = offset + each.size
    return addresses, sizes


def _number(text: str) -> int:
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0|[1-9]\d*|0[xX][0-9a-fA-F]+)U?", text):
        return int(text.removesuffix("U"), 0) % 2**64
    if text == "WARP_SZ":
        return 32
    raise ptx.Unsupported(f"the operand {text}")


def _steps(statement: ptx.Statement) -> list[Step]:
    """The statement's own step, after any that prepare its operands."""
    opcode, operands = statement.opcode, statement.operands
    guarded = {"guard": statement.guard, "negated": statement.negated}
    if opcode.startswith("bra"):
        return [Step(opcode, [], [], label=operands[0], **guarded)]
    if opcode.startswith(("ld.", "st.", "cp.", "prefetch", "createpolicy")):
        operands = operands[:-1] if ".L2::cache_hint" in opcode else operands
        opcode = _HINTS.sub("", opcode).replace("::cta", "")
    elif opcode.startswith("mov.") and "{" in operands[0] + operands[1]:
        opcode += ".split" if "{" in operands[0] else ".join"
    elif opcode.startswith("shfl.") and "|" not in operands[0]:
        operands = [f"{operands[0]}|{SINK}", *operands[1:]]

    steps, results, sources, immediate = [], [], [], 0
    if not _NO_RESULT.match(opcode):
        results, operands = re.split("[,|]", operands[0].strip("{}")), operands[1:]
    for index, operand in enumerate(operands):
        temporary = f"${index}"
        if operand.startswith("!"):
            steps.append(Step("not.pred", [temporary], [operand[1:]]))
            sources.append(temporary)
        elif operand.startswith("["):
            base, _, offset = operand.strip("[]").partition("+")
            if opcode.startswith("cp."):  # It has two addresses, and a step has one immediate.
                steps.append(Step("add.u64", [temporary], [base, offset or "0"]))
                sources.append(temporary)
            else:
                sources.append(base)
                immediate = int(offset or "0", 0)
        else:
            sources += operand.strip("{}").split(",")
    return [*steps, Step(opcode, results, sources, immediate, **guarded)]


def _schedule(kernel: ptx.Kernel) -> tuple[list[Step], dict[str, int]]:
    """The steps and their labels, with an `await` wherever a GPU would wait for its loads."""
    groups = [_steps(statement) for statement in kernel.statements]
    loaded = _loaded_registers([group[-1] for group in groups])
    targets = set(kernel.labels.values())
    steps, starts, awaited = [], [], False
    for index, group in enumerate(groups):
        starts.append(len(steps))
        step = group[-1]
        awaited &= index not in targets
        if not (awaited or step.opcode.startswith("mov.") or loaded.isdisjoint(step.sources)):
            steps.append(replace(step, opcode="await", results=[], sources=[], immediate=0))
            awaited = not step.guard
        awaited &= not _loads(step)
        steps += group
    starts.append(len(steps))
    steps.append(Step("ret", [], []))
    return steps, {label: starts[index] for label, index in kernel.labels.items()}


def _loads(step: Step) -> bool:
    return step.opcode.startswith("ld.") and not re.search("param|shared|local", step.opcode)


def _loaded_registers(steps: list[Step]) -> set[str]:
    """Those that hold what came from global memory, or a copy of it."""
    loaded = {name for step in steps if _loads(step) for name in step.results}
    moves = [step for step in steps if step.opcode.startswith("mov.")]
    while True:
        copies = {name for step in moves if loaded & set(step.sources) for name in step.results}
        if copies <= loaded:
            return loaded
        loaded |= copies


def _flow(step: Step, names: set[str], labels: dict[str, int]) -> registers.Flow:
    reads = [name for name in step.sources if name in names]
    if step.guard:  # Its results may keep their old values.
        reads += [step.guard, *step.results]
    stops = step.label or step.opcode in ("ret", "exit")
    return registers.Flow(
        reads, step.results, labels.get(step.label), bool(step.guard or not stops)
    )
