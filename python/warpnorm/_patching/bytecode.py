"""Steps through a function's bytecode. The cases in `Frame.steps` are all that is allowed.

Nothing here looks at a value: `language` is asked what each step means for its operands, and may
refuse. So the function is never really run, and reaches nothing that it was not handed.
"""

import builtins
import dis
import inspect
import operator
import re
import sys
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

_MAX_STEPS = 10_000
_NULL = object()  # Python's filler, as in the slot for `self` of a call that has none.

# Spellings that differ between versions of Python in nothing that matters here.
_VARIANT = re.compile("_(FORWARD|BACKWARD|ABSOLUTE|NO_INTERRUPT|BORROW|CHECK)")
_IDLE = {"NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "POP_BLOCK", "GEN_START"}
_IDLE |= {"MAKE_CELL", "COPY_FREE_VARS"}
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"}
_OPERATORS |= {"**": "pow", "@": "matmul"}
_OPERATORS |= {f"{sign}=": f"i{name}" for sign, name in _OPERATORS.items()} | {"[]": "getitem"}
_OPERATORS |= {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
# Python 3.10 has an instruction for each.
_WORDS = {"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "TRUE_DIVIDE": "/", "FLOOR_DIVIDE": "//"}
_WORDS |= {"MODULO": "%", "POWER": "**", "MATRIX_MULTIPLY": "@"}
_BINARY = {f"BINARY_{word}": sign for word, sign in _WORDS.items()} | {"BINARY_SUBSCR": "[]"}
_BINARY |= {f"INPLACE_{word}": f"{sign}=" for word, sign in _WORDS.items()}
_REASONS = {"STORE_ATTR": "sets an attribute", "STORE_GLOBAL": "changes a global"}
_REASONS |= {"SETUP_FINALLY": "has a try block"}


class Refusal(Exception):
    """The code leaves the language, and runs as written. The argument is the report's reason."""


@dataclass
class Frame:
    language: Any
    function: FunctionType
    code: CodeType  # The function's own, or that of a comprehension in it.
    variables: dict[str, Any]
    outer: "Frame | None" = None  # The frame around a comprehension.

    def run(self) -> Any:
        if self.code.co_name == "<genexpr>":
            return self.steps()
        if self.code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
            raise Refusal("yields")
        try:
            next(self.steps())
        except StopIteration as returned:
            return returned.value

    def load(self, name: str) -> Any:
        if name not in self.code.co_freevars:
            return self.variables[name]
        return self.outer.load(name) if self.outer else self.language.enclosed(self.function, name)

    def call(self, slots: list[Any], kwargs: dict[str, Any]) -> Any:
        callee, *args = (slot for slot in slots if slot is not _NULL)
        if callee is super and not args:
            args = [self.load("__class__"), self.load(self.code.co_varnames[0])]
        if isinstance(callee, Frame):
            return replace(callee, variables={".0": args[0]}).run()
        return self.language.call(callee, args, kwargs)

    def steps(self) -> Generator[Any, None, Any]:
        language, code, (instructions, index_at) = self.language, self.code, _decode(self.code)
        stack: list[Any] = []
        push, pop, index, keywords = stack.append, stack.pop, 0, ()

        def take(count: int) -> list[Any]:
            return [pop() for _ in range(count)][::-1]

        for _ in range(_MAX_STEPS):
            name, number, value = instructions[index]
            index += 1
            match name:
                # Variables and attributes
                case "LOAD_CONST" | "LOAD_SMALL_INT":
                    push(value)
                case "LOAD_FAST" | "LOAD_CLOSURE" if value in code.co_cellvars + code.co_freevars:
                    push(_NULL)  # For a comprehension, which reads this frame instead.
                case "LOAD_FAST" | "LOAD_DEREF":
                    push(self.load(value))
                case "LOAD_FAST_AND_CLEAR" if value not in code.co_cellvars:
                    push(self.variables.pop(value, _NULL))
                case "STORE_FAST" | "STORE_DEREF" if value not in code.co_freevars:
                    self.variables[value] = pop()
                case "DELETE_FAST":
                    del self.variables[value]
                case "LOAD_GLOBAL":
                    push(language.global_(self.function, value))
                case "IMPORT_NAME" if take(2) == [0, None] and value in sys.modules:
                    push(sys.modules[value.partition(".")[0]])
                case "LOAD_ATTR":
                    push(language.attribute(pop(), value))
                case "LOAD_SUPER_ATTR":
                    push(language.attribute(self.call(take(3), {}), value))
                # The stack
                case "PUSH_NULL" | "RETURN_GENERATOR":
                    push(_NULL)
                case "POP_TOP" | "POP_ITER" | "END_FOR":
                    take(2 if name == "END_FOR" and sys.version_info < (3, 13) else 1)
                case "COPY" | "DUP_TOP" | "DUP_TOP_TWO":
                    stack += stack[-2:] if name == "DUP_TOP_TWO" else [stack[-(number or 1)]]
                case "SWAP":
                    stack[-1], stack[-number] = stack[-number], stack[-1]
                case "ROT_TWO" | "ROT_THREE":
                    stack.insert(-1 if name == "ROT_TWO" else -2, pop())
                # Operators
                case "BINARY_OP" | "COMPARE_OP" if value in _OPERATORS:
                    push(language.operate(getattr(operator, _OPERATORS[value]), *take(2)))
                case "UNARY_NEGATIVE":
                    push(language.operate(operator.neg, pop()))
                case "BINARY_SLICE":
                    part = slice(*take(2))
                    push(language.operate(operator.getitem, pop(), part))
                case "STORE_SUBSCR":
                    language.operate(operator.setitem, *take(2), pop())
                case "IS_OP":
                    push(language.is_same(*take(2)) != bool(number))
                case "CONTAINS_OP":
                    push(language.operate(operator.contains, pop(), pop()) != bool(number))
                case "TO_BOOL" | "UNARY_NOT":
                    push(language.truth(pop()) != (name == "UNARY_NOT"))
                # Displays, which are all that makes or fills a container
                case "BUILD_TUPLE" | "BUILD_LIST":
                    push(tuple(take(number)) if name == "BUILD_TUPLE" else take(number))
                case "BUILD_SLICE":
                    push(slice(*take(number)))
                case "BUILD_SET":
                    push(language.call(frozenset, [take(number)], {}))
                case "LIST_APPEND" | "LIST_EXTEND":
                    items = take(1) if name == "LIST_APPEND" else language.items(pop())
                    stack[-number].extend(items)
                case "LIST_TO_TUPLE" | "INTRINSIC_LIST_TO_TUPLE":
                    push(tuple(pop()))
                case "BUILD_MAP" if number == 0:
                    push({})
                case "DICT_MERGE" if type(stack[-1]) is dict:
                    push(dict(**pop(-2), **pop()))
                case "FORMAT_VALUE" | "FORMAT_SIMPLE" if not number:
                    push(language.call(format, take(1), {}))
                case "BUILD_STRING":
                    push("".join(take(number)))
                case "UNPACK_SEQUENCE":
                    stack += reversed(language.unpack(pop(), number))
                case "UNPACK_EX":
                    items, (after, before) = [*language.items(pop())], divmod(number, 256)
                    starred = items[before : len(items) - after]
                    items[before : len(items) - after] = [starred]
                    stack += reversed(language.unpack(items, before + 1 + after))
                # Calls
                case "KW_NAMES":
                    keywords = code.co_consts[number]
                case "CALL" | "CALL_METHOD" | "CALL_KW" | "CALL_FUNCTION" | "CALL_FUNCTION_KW":
                    names, keywords = pop() if name.endswith("KW") else keywords, ()
                    kwargs = dict(zip(names, take(len(names)), strict=True))
                    push(self.call(take(number - len(names) + 2 - ("FUNCTION" in name)), kwargs))
                case "CALL_FUNCTION_EX":
                    given: Any = pop() if number != 0 else _NULL
                    args = [*language.items(pop())]
                    slots = take(1 if sys.version_info < (3, 11) else 2)
                    push(self.call(slots + args, {} if given is _NULL else {**given}))
                case "MAKE_FUNCTION" if number in (None, 0, 8):  # At most a closure.
                    inner = take(bool(number) + (2 if sys.version_info < (3, 11) else 1))
                    if (body := inner[bool(number)]).co_name not in ("<genexpr>", "<listcomp>"):
                        raise Refusal("defines a function")
                    push(Frame(language, self.function, body, {}, self))
                case "SET_FUNCTION_ATTRIBUTE" if number == 8:
                    pop(-2)
                case "BEFORE_WITH" | "SETUP_WITH":
                    push(language.attribute(manager := pop(), "__exit__"))
                    push(language.call(language.attribute(manager, "__enter__"), [], {}))
                # Control
                case "JUMP":
                    index = index_at[value]
                case "POP_JUMP_IF_TRUE" | "POP_JUMP_IF_FALSE":
                    index = index_at[value] if language.truth(pop()) == ("TRUE" in name) else index
                case "POP_JUMP_IF_NONE" | "POP_JUMP_IF_NOT_NONE":
                    jumps = language.is_same(pop(), None) != ("NOT" in name)
                    index = index_at[value] if jumps else index
                case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
                    if language.truth(stack[-1]) == ("TRUE" in name):
                        index = index_at[value]
                    else:
                        pop()
                case "GET_ITER":
                    push(language.items(pop()))
                case "FOR_ITER":
                    push(next(stack[-1], _NULL))
                    if stack[-1] is _NULL:
                        index = index_at[value]
                        take(2 if sys.version_info < (3, 12) else 0)
                case "YIELD_VALUE" if code.co_name == "<genexpr>":
                    yield stack[-1]
                case "RETURN_VALUE" | "RETURN_CONST":
                    return pop() if name == "RETURN_VALUE" else value
                case _:
                    raise Refusal(_REASONS.get(name, f"has the instruction {name}"))
        raise Refusal("loops for too long")


@cache
def _decode(code: CodeType) -> tuple[list[tuple[str, Any, Any]], dict[int, int]]:
    """Each instruction's name, argument and what that stands for, and where each offset leads."""
    listing = list(dis.get_instructions(code))
    # From Python 3.11, a `try` leaves no mark but its handler. So does a `with`, which is allowed.
    for first, second in pairwise(listing):
        if first.opname == "PUSH_EXC_INFO" and second.opname != "WITH_EXCEPT_START":
            raise Refusal("has a try block")
    instructions: list[tuple[str, Any, Any]] = []
    index_at = {}
    for each in listing:
        index_at[each.offset] = len(instructions)
        name, value = _VARIANT.sub("", each.opname), each.argval
        if name in _BINARY or name == "BINARY_OP":
            name, value = "BINARY_OP", _BINARY.get(name, each.argrepr)
        elif name == "CALL_INTRINSIC_1":
            name = each.argrepr
        elif name == "LOAD_COMMON_CONSTANT" and (word := re.search("any|all|tuple", each.argrepr)):
            name, value = "LOAD_CONST", getattr(builtins, word[0])
        elif name in ("LOAD_METHOD", "LOAD_SPECIAL"):
            name, value = "LOAD_ATTR", each.argrepr
        if name.count("_FAST") == 2:  # Two in one.
            halves = re.findall("[A-Z]+_FAST", name)
            instructions += zip(halves, (None, None), value, strict=True)
        elif name not in _IDLE:
            instructions.append((name, each.arg, value))
        # What is about to be called fills a second slot.
        pushed = {"LOAD_GLOBAL": 1, "LOAD_ATTR": 0, "LOAD_SUPER_ATTR": -2}.get(name)
        if pushed is not None and dis.stack_effect(each.opcode, each.arg) > pushed:
            instructions.insert(len(instructions) - (name == "LOAD_GLOBAL"), ("PUSH_NULL", 0, 0))
    return instructions, index_at
