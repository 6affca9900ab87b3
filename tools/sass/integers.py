"""The sm_90 instructions that decide a thread's path: integers, predicates and constants.

Whatever comes from memory or from floating point is unknown, and so is all that depends on it.
"""

import functools
import operator
import re
import struct
from collections.abc import Callable

import numpy as np

from .listing import Instruction

MASK = 2**32 - 1
PREDICATE = re.compile(r"!?U?P[\dT]")
COMPARISONS = {
    name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
LOGIC = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}

# These give unknown results, and these give none.
ON_DATA = re.compile(
    r"LD[GSL]|[FDH](ADD|MUL|FMA|SETP|SEL|MNMX|CHK|SET)2?|F2FP?|I2FP|SHFL|VOTEU?|B2R"
)
WITHOUT_RESULT = re.compile(r"ST[GSL]|BAR|BSSY|BSYNC|BREAK|WARPSYNC|NOP|YIELD|DEPBAR")


class Unknown(Exception):
    """An operand depends on the data."""


def _signed(value: int) -> int:
    return (value ^ 2**31) - 2**31


def _look_up(table: int, a: int, b: int, c: int) -> int:
    """A function of three inputs, given by its truth table, on each bit."""
    result = 0
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


class Registers:
    """One thread's registers and predicates, by name. Those that are missing are unknown."""

    def __init__(self, special: dict[str, int], constants: dict[int, int]) -> None:
        self._values = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1} | special
        self._constants = constants  # The bytes of constant bank 0, by address.

    def __getitem__(self, operand: str) -> int:
        if operand in self._values:
            return self._values[operand]
        match operand[0]:
            case "!":
                return 1 - self[operand[1:]]
            case "~":
                return ~self[operand[1:]] & MASK
            case "-":  # Not reduced, so that a subtraction carries as the hardware's does.
                return 2**32 - self[operand[1:]]
            case "0":
                return int(operand, 16)
            case "c":
                return self._constant(operand, 4)
        raise Unknown

    def _constant(self, operand: str, size: int) -> int:
        bank, index = operand[2:-1].split("][")
        first = sum(self[term] for term in index.split("+"))
        addresses = range(first, first + size)
        if bank != "0x0" or any(address not in self._constants for address in addresses):
            raise Unknown
        return int.from_bytes(bytes(self._constants[address] for address in addresses), "little")

    def _word(self, operand: str) -> int:
        return self[operand] & MASK

    def _pair(self, operand: str) -> int:
        if operand.startswith("-"):
            return 2**64 - self._pair(operand[1:])
        if operand.startswith("c"):
            return self._constant(operand, 8)
        low, high = self._span(operand, 2)
        return self[low] | self[high] << 32

    @staticmethod
    @functools.cache
    def _span(register: str, words: int) -> list[str]:
        file = register.rstrip("0123456789")
        if words == 1 or file == register:
            return [register] * words
        return [f"{file}{int(register[len(file) :]) + i}" for i in range(words)]

    def run(self, instruction: Instruction, *, perhaps: bool = False) -> None:
        """Executes an instruction. With `perhaps`, its guard is unknown, and so is its result."""
        if WITHOUT_RESULT.fullmatch(instruction.name):
            return
        name = instruction.name.removeprefix("U")
        evaluate: Callable[..., list[int]] | None = getattr(self, f"_{name.lower()}", None)
        if evaluate is None and not ON_DATA.fullmatch(name):
            raise NotImplementedError(f"cannot follow {instruction.opcode}")
        targets, sources = self._split(instruction)
        try:
            if perhaps or evaluate is None:
                raise Unknown
            results = evaluate(instruction.modifiers, *sources)
            if name == "LOP3" and len(targets) == 2:  # A test for zero comes first.
                results.insert(0, results[0] & MASK != 0)
        except Unknown:
            results = []
        for index, target in enumerate(targets):
            if target.endswith(("Z", "T")):
                continue
            if index < len(results):
                self._values[target] = results[index] & MASK
            else:
                self._values.pop(target, None)

    @staticmethod
    @functools.cache
    def _split(instruction: Instruction) -> tuple[list[str], tuple[str, ...]]:
        """The registers and predicates that an instruction writes, and the operands it reads."""
        name, operands = instruction.name.removeprefix("U"), instruction.operands
        if name == "R2P":
            return [f"P{i}" for i in range(7) if int(operands[2], 16) >> i & 1], operands[1:]
        # A predicate that comes first is followed by another result. Carries follow their sum.
        count = (
            2 if PREDICATE.fullmatch(operands[0]) and name not in ("FCHK", "VOTE", "VOTEU") else 1
        )
        if name == "B2R":  # A barrier's vote is the last operand.
            return list(operands), ()
        while name in ("IADD3", "LEA", "IMAD") and PREDICATE.fullmatch(operands[count]):
            count += 1
        wide = re.search(
            r"^D|^CS2R$|\.WIDE|\.64|^\w+\.[FUS]64(?!\.RP|\.HI)|64H", instruction.opcode
        )
        words = 4 if "128" in instruction.modifiers else 2 if wide else 1
        if name in ("SHF", "MUFU") or instruction.opcode == "I2F.S64":
            words = 1
        first = Registers._span(operands[0], 1 if PREDICATE.fullmatch(operands[0]) else words)
        return [*first, *operands[1:count]], operands[count:]

    # ---- Each takes the modifiers and the source operands, and returns the results in order ----

    def _mov(self, _: list[str], source: str) -> list[int]:
        return [self[source]]

    _s2r = _s2ur = _r2ur = _mov

    def _cs2r(self, _: list[str], source: str) -> list[int]:
        return [self[source]] * 2

    def _hfma2(self, _: list[str], *sources: str) -> list[int]:
        """Only as the compiler uses it to load a constant."""
        if sources[:2] != ("-RZ", "RZ") or len(sources) != 4 or "NAN" in "".join(sources):
            raise Unknown
        return [int.from_bytes(struct.pack(">ee", *map(float, sources[2:])), "big")]

    def _ldc(self, modifiers: list[str], source: str) -> list[int]:
        (kind,) = modifiers or ["32"]
        bits = int(kind.lstrip("US"))
        value = self._constant(source, bits // 8)
        if kind.startswith("S"):
            value -= (value >> bits - 1) << bits
        return [value, value >> 32]

    def _iadd3(self, _: list[str], *terms: str) -> list[int]:
        total = sum(self[term] for term in terms)
        return [total, total >> 32 > 0, total >> 32 > 1]

    _viadd = _iadd3

    def _imad(self, modifiers: list[str], a: str, b: str, c: str, carry: str = "RZ") -> list[int]:
        extend = int if "U32" in modifiers else _signed
        product = extend(self._word(a)) * extend(self._word(b))
        if "WIDE" not in modifiers and "HI" not in modifiers:
            return [product + self[c] + self[carry]]
        total = product % 2**64 + self._pair(c) + self[carry]
        return (
            [total, total >> 32, total >> 64] if "WIDE" in modifiers else [total >> 32, total >> 64]
        )

    def _lea(self, modifiers: list[str], a: str, b: str, *rest: str) -> list[int]:
        carry = self[rest[-1]] if "X" in modifiers else 0
        *high, shift = rest[:-1] if "X" in modifiers else rest
        value = self._word(a.lstrip("-~"))
        value = _signed(value) if "SX32" in modifiers else value | sum(map(self._word, high)) << 32
        value = (value << self[shift] >> 32 * ("HI" in modifiers)) & MASK
        value = {"-": 2**32 - value, "~": MASK - value}.get(a[0], value)
        total = value + self[b] + carry
        return [total, total >> 32]

    def _shf(self, modifiers: list[str], low: str, shift: str, high: str) -> list[int]:
        extend = _signed if "S32" in modifiers or "S64" in modifiers else int
        value = extend(self._word(high)) << 32 | self._word(low)
        limit = 64 if "U64" in modifiers or "S64" in modifiers else 32
        by = self[shift] % limit if "W" in modifiers else min(self[shift], limit)
        return [(value << by if "L" in modifiers else value >> by) >> 32 * ("HI" in modifiers)]

    def _lop3(self, _: list[str], *sources: str) -> list[int]:
        a, b, c, table, _unused = map(self._word, sources)
        return [_look_up(table, a, b, c)]

    def _plop3(self, _: list[str], *sources: str) -> list[int]:
        a, b, c, *tables = map(self._word, sources)
        return [_look_up(table, a, b, c) & 1 for table in tables]

    def _prmt(self, _: list[str], low: str, selectors: str, high: str) -> list[int]:
        source = struct.pack("<II", self[low], self[high])
        picks = [self[selectors] >> 4 * i & 15 for i in range(4)]
        picked = (255 * (source[pick & 7] >> 7) if pick & 8 else source[pick] for pick in picks)
        return [int.from_bytes(bytes(picked), "little")]

    def _isetp(self, modifiers: list[str], a: str, b: str, other: str, low: str = "") -> list[int]:
        extend = int if "U32" in modifiers else _signed
        left, right = extend(self._word(a)), extend(self._word(b))
        holds = self[low] if low and left == right else COMPARISONS[modifiers[0]](left, right)
        (combine,) = (LOGIC[each] for each in modifiers if each in LOGIC)
        return [combine(holds, self[other]), combine(1 - holds, self[other])]

    def _sel(self, _: list[str], a: str, b: str, first: str) -> list[int]:
        return [self[a if self[first] else b]]

    def _iabs(self, _: list[str], source: str) -> list[int]:
        return [abs(_signed(self._word(source)))]

    def _vimnmx(self, modifiers: list[str], *sources: str) -> list[int]:
        *terms, other, least = sources
        extend = int if "U32" in modifiers else _signed
        values = extend(sum(map(self._word, terms)) & MASK), extend(self._word(other))
        return [min(values) if self[least] else max(values)]

    _viaddmnmx = _vimnmx

    def _vimnmx3(self, modifiers: list[str], a: str, b: str, c: str, least: str) -> list[int]:
        extend = int if "U32" in modifiers else _signed
        return [(min if self[least] else max)(extend(self._word(each)) for each in (a, b, c))]

    def _p2r(self, _: list[str], _predicates: str, base: str, mask: str) -> list[int]:
        bits = sum(self[f"P{i}"] << i for i in range(7) if self[mask] >> i & 1)
        return [self[base] & ~self[mask] | bits]

    def _r2p(self, _: list[str], source: str, mask: str) -> list[int]:
        return [self[source] >> i & 1 for i in range(7) if self[mask] >> i & 1]

    # An integer division starts from a reciprocal in floating point, which it then corrects.

    def _i2f(self, modifiers: list[str], source: str) -> list[int]:
        if "RP" not in modifiers:
            raise Unknown
        value = self._pair(source) if "U64" in modifiers else self[source]
        nearest = np.float32(value)
        return [int(nearest.view(np.uint32)) + (int(nearest) < value)]

    def _mufu(self, modifiers: list[str], source: str) -> list[int]:
        if modifiers != ["RCP"]:
            raise Unknown
        return [int((1 / np.uint32(self._word(source)).view(np.float32)).view(np.uint32))]

    def _f2i(self, _: list[str], source: str) -> list[int]:
        value = int(np.uint32(self._word(source)).view(np.float32))
        return [value, value >> 32]
