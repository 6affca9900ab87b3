import logging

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
