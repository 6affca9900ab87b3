"""`patch` reads bytecode as Python does, or refuses it.

This needs nothing but the standard library and `bytecode.py`, so any Python can run it.
"""

import builtins
import contextlib
import importlib.util
import inspect
import sys
from pathlib import Path

import pytest

_path = Path(importlib.util.find_spec("warpnorm").origin).parent / "_patching" / "bytecode.py"
_spec = importlib.util.spec_from_file_location("bytecode_alone", _path)
_spec.loader.exec_module(bytecode := sys.modules.setdefault(_spec.name, type(sys)(_spec.name)))


class Permissive:
    """A language in which every value is itself, and anything goes."""

    attribute, truth, items = staticmethod(getattr), bool, staticmethod(iter)

    def global_(self, function, name):
        return (vars(builtins) | function.__globals__)[name]

    def enclosed(self, function, name):
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents

    def operate(self, function, *operands):
        return function(*operands)

    def is_same(self, left, right):
        return left is right

    def unpack(self, value, count):
        return list(value)

    def call(self, callee, args, kwargs):
        return callee(*args, **kwargs)


def interpreted(function, *args):
    bound = inspect.signature(function).bind(*args)
    bound.apply_defaults()
    return bytecode.Frame(Permissive(), function, function.__code__, dict(bound.arguments)).run()


def given(*args, **kwargs):
    return args, kwargs


def arithmetic(a, b):
    c = -a + b * 2 - a / 4 + a // 2 + a % 2 + a**2
    c += 1
    c *= a
    a, b, c = c, a, b
    a, b = b, a
    return a, b, c, a < b, 0 <= c < 9, a != b


def branches(a, b, c=None):
    if (a and not b) or c is not None:
        return 1
    if c is None and a in {0, 7} and b not in [a, 9]:
        return 2
    assert a, "no"
    return (a or b, a and b, not a, a if b else c, (d := a is c), d)


def containers(a, b):
    first, *middle, last = items = [a, b, *range(3)]
    items[1] = 8
    items[0] += 1
    del last
    return first, middle, items[1:3], items[::2], (*items, b), {a, b} == {b, a}, f"{a} and {b}"


def calls(a, b, **options):
    import math

    spread = given(a, *[b, 1], **options)
    return given(a, k=b), str(a).split(",", maxsplit=1), spread, given(*[a]), math.sqrt(a)


def loops(a, b):
    total = 0
    for index in range(5):
        if index == a:
            continue
        if index == 4:
            break
        total += index
    left, right = (x + a for x in (a, b))
    return total, left, right, [x * 2 for x in (a, b) if x], any(x > b for x in range(a))


def blocks(a, b):
    with contextlib.nullcontext(a) as entered:
        a = entered + 1
    with contextlib.nullcontext():
        return a + b


class Child(dict):
    def method(self, a):
        return super().get(a, 1), super(Child, self).__len__(), super().copy  # noqa: UP008


@pytest.mark.parametrize("function", [arithmetic, branches, containers, calls, loops, blocks])
@pytest.mark.parametrize("args", [(3, 5), (0, 2), (7, 0)])
def test_allowed_code_gives_what_python_gives(function, args):
    assert interpreted(function, *args) == function(*args)


def test_super_is_pythons():
    assert interpreted(Child.method, child := Child(a=2), "a") == child.method("a")


def trying(a):
    try:
        return a + 1
    except TypeError:
        return a


def finishing(a):
    try:
        return a + 1
    finally:
        a = 0


def setting(a):
    Child.seen = a


def rebinding(a):
    global seen
    seen = a


def enclosing():
    count = 0

    def counting(a):
        nonlocal count
        count = a

    return counting


def yielding(a):
    yield a


def spinning(a):
    while a:
        pass


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (trying, "has a try block"),
        (finishing, "has a try block"),
        (setting, "sets an attribute"),
        (rebinding, "changes a global"),
        (enclosing(), "has the instruction STORE_DEREF"),
        (yielding, "yields"),
        (spinning, "loops for too long"),
        (lambda a: lambda: a, "defines a function"),
        (lambda a: {a: 1}, "has the instruction BUILD_MAP"),
        (lambda a: ~a, "has the instruction UNARY_INVERT"),
    ],
)
def test_all_else_is_refused_with_a_reason(function, reason):
    with pytest.raises(bytecode.Refusal, match=reason):
        interpreted(function, 1)
