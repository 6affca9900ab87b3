import logging
import sys

import pytest
import torch


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def log(caplog):
    """A function that returns what the backend has logged."""
    caplog.set_level(logging.INFO, "warpnorm")
    return lambda: "\n".join(r.getMessage() for r in caplog.records if r.name == "warpnorm")


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """It keeps one state for the process, and refuses a later test another precision."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
