"""The examples in public docstrings run, and print what they show."""

import doctest

import pytest
import torch

import warpnorm
from op_table import OP

PUBLIC = {
    f"{module.__name__}.{name}": member
    for module in (warpnorm, warpnorm.nn)
    for name in module.__all__
    if callable(member := getattr(module, name))
}


def run_examples(text, name):
    test = doctest.DocTestParser().get_doctest(
        text, {"torch": torch, "warpnorm": warpnorm}, name, None, 0
    )
    results = doctest.DocTestRunner(
        optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    ).run(test)
    assert not results.failed
    return results.attempted


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_whose_examples_run(name):
    assert PUBLIC[name].__doc__
    attempted = run_examples(PUBLIC[name].__doc__, name)
    assert attempted or name not in {f"warpnorm.{op.function}" for op in OP.values()}
