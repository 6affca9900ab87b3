"""A benchmark's record says which operators eager PyTorch ran."""

import dataclasses
import importlib
from pathlib import Path

import pytest
import torch


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("harness.environment")


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_takes_over_an_aten_operator_shows_in_the_record(environment):
    stock = environment.describe("cpu", ["eager"])["eager_operators"]
    assert stock.keys() == environment.OPS.keys()
    assert {"aten::silu", "aten::silu_backward"} <= set(stock["swiglu"])

    # As torch itself sends rms_norm to quack.
    with (
        torch.library._scoped_library("elsewhere", "FRAGMENT") as elsewhere,
        torch.library._scoped_library("aten", "IMPL") as aten,
    ):
        elsewhere.define("silu(Tensor x) -> Tensor")
        elsewhere.impl("silu", lambda x: x * x.sigmoid(), "CPU")
        aten.impl("silu", lambda x: torch.ops.elsewhere.silu(x), "CPU")
        taken = environment.describe("cpu", ["eager"])["eager_operators"]
    assert "elsewhere::silu" in set(taken["swiglu"]) - set(stock["swiglu"])
    assert taken["geglu"] == stock["geglu"]


def test_an_op_that_eager_cannot_run_is_recorded_and_stops_nothing(environment, monkeypatch):
    def refuse(*operands):
        raise RuntimeError("no kernel")

    ops = environment.OPS
    monkeypatch.setitem(ops, "relu", dataclasses.replace(ops["relu"], stock=refuse))
    record = environment.describe("cpu", ["eager"])["eager_operators"]
    assert record["relu"] == ["failed: RuntimeError"]
    assert "aten::gelu" in record["gelu"]
