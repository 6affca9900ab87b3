"""Reads the text of a PTX module."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)\{")
_TOKEN = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")
_STATEMENT = re.compile(r"(?:@(!?)([%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,]+")
_NAME = re.compile(r"(?<![\w.])[%a-zA-Z_$][\w$]*")
_VARIABLE = re.compile(
    r"\.(param|shared|local)(?:\s+\.align (\d+))?\s+\.[a-z]+(\d+)"
    r"(?:\s+\.ptr(?:\s+\.global)?\s+\.align \d+)?\s+([\w$]+)(?:\[(\d*)\])?\s*$"
)


class Unsupported(NotImplementedError):
    """PTX that the host runner cannot execute."""


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    alignment: int
    size: int  # In bytes. Zero for dynamic shared memory.


@dataclass
class Statement:
    opcode: str
    operands: list[str]
    guard: str | None = None  # The predicate that it runs under.
    negated: bool = False


@dataclass
class Kernel:
    name: str
    max_threads: int
    variables: list[Variable]
    registers: set[str] = field(default_factory=set)
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # Indices into `statements`.


def split(module: str) -> dict[str, str]:
    """A module for each kernel of `module`, by the kernel's mangled name."""
    module = re.sub(r"//.*", "", module)
    shared = "".join(re.findall(r"^(?:\.\w+ )?(\.shared .*\n)", module, re.MULTILINE))
    entries = re.split(r"(?=\.entry\s)", module)[1:]
    return {re.match(r"\.entry\s+([\w$]+)", entry)[1]: shared + entry for entry in entries}


def parse(text: str) -> Kernel:
    """One of the modules that `split` returns."""
    entry = _ENTRY.search(text)
    name, parameters, directives = entry.groups()
    shared = [_variable(line) for line in text[: entry.start()].split(";")[:-1]]
    variables = [_variable(each) for each in parameters.split(",") if each.strip()]
    variables += [each for each in shared if each.name in text[entry.end() :]]
    kernel = Kernel(name, _max_threads(directives), variables)

    # Inline assembly declares names in braces, again and again. Each gets a name of its own.
    scopes: list[dict[str, str]] = []
    for brace, label, line in _tokens(text, entry.end()):
        if brace == "{":
            scopes.append(dict(scopes[-1]) if scopes else {})
        elif brace:
            if not scopes:
                return kernel
            scopes.pop()
        elif label:
            if label in kernel.labels:
                raise Unsupported(f"a second label {label}")
            kernel.labels[label] = len(kernel.statements)
        elif line.startswith(".reg"):
            for register in _registers(line):
                if scopes:
                    scopes[-1][register] = f"{register}${len(kernel.registers)}"
                    register = scopes[-1][register]
                kernel.registers.add(register)
        elif not line.startswith("."):
            kernel.statements.append(_statement(line, scopes[-1] if scopes else {}))
        elif not line.startswith(".pragma"):
            kernel.variables.append(_variable(line))
    raise Unsupported("a kernel with no end")


def _tokens(text: str, position: int) -> Iterator[tuple[str, str, str]]:
    while token := _TOKEN.match(text, position):
        position = token.end()
        yield token.groups()


def _max_threads(directives: str) -> int:
    for directive in re.findall(r"\.\w+", directives):
        if directive not in (".maxntid", ".minnctapersm", ".maxnreg"):
            raise Unsupported(directive)
    bound = re.search(r"\.maxntid([\d,\s]+)", directives)
    return prod(map(int, bound[1].split(","))) if bound else 1024


def _variable(declaration: str) -> Variable:
    found = _VARIABLE.match(declaration.strip())
    if not found:
        raise Unsupported(declaration.strip())
    space, alignment, bits, name, count = found.groups()
    size = int(bits) // 8
    return Variable(space, name, int(alignment or size), size * int(count or count is None))


def _registers(declaration: str) -> Iterator[str]:
    kind, names = re.match(r"\.reg\s*(\.\w+)\s+(.*)", declaration, re.DOTALL).groups()
    if kind in (".b128", ".v2", ".v4"):
        raise Unsupported(f".reg {kind}")
    for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", names):
        yield from (f"{name}{index}" for index in range(int(count))) if count else [name]


def _statement(line: str, renamed: dict[str, str]) -> Statement:
    negated, guard, opcode, operands = _STATEMENT.match(line).groups()
    if renamed:
        operands = _NAME.sub(lambda name: renamed.get(name[0], name[0]), operands)
    operands = _OPERAND.findall("".join(operands.split()))
    return Statement(opcode, operands, renamed.get(guard, guard), bool(negated))
