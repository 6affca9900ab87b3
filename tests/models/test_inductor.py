"""The backend with Inductor after it. Most tests stop at the graph that Inductor would get."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def handed(monkeypatch):
    """The graphs that reach Inductor, with its settings. They run as they are."""
    calls = []

    def compile_fx(module, inputs, config_patches):
        calls.append((module, config_patches))
        return module.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    torch.compiler.reset()
    return calls


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"mode": "reduce-overhead"}, {"triton.cudagraphs": True}),
        ({"mode": "max-autotune-no-cudagraphs"}, {"max_autotune": True}),
        ({"options": {"epilogue-fusion": False, "recompute": True}}, {"epilogue_fusion": False}),
        ({"options": {"inductor": True}}, {}),
    ],
)
def test_a_mode_or_an_option_of_inductor_s_reaches_it(handed, asked, expected):
    torch.compile(nn.LayerNorm(8), backend="warpnorm", **asked)(torch.randn(2, 8))
    ((_, settings),) = handed
    assert settings.items() >= expected.items()
    assert "recompute" not in settings


@pytest.mark.parametrize("asked", [{}, {"mode": "default"}, {"options": {"recompute": True}}])
def test_inductor_is_not_used_unasked(handed, asked):
    torch.compile(nn.LayerNorm(8), backend="warpnorm", **asked)(torch.randn(2, 8))
    assert not handed
