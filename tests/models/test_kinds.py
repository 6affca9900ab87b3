"""Python's table of activations agrees with the kernels, and the rewriter follows it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import warpnorm
from op_table import FUSED_KINDS
from op_table import KINDS as TESTED
from warpnorm._ops.kinds import KINDS

X = torch.arange(-32, 32, dtype=torch.float64).view(8, 8) / 4  # With every kink.


class Curved(torch.Tensor):
    """Stands for a polynomial of the rewriter's."""

    def apply(self, name):
        return getattr(F if hasattr(F, name) else torch, name)(self)


class Gate(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, up):
        return self.function(x) * up


def test_the_table_has_the_kernels_kinds():
    def offered(call):
        with pytest.raises(RuntimeError, match="expected one of") as error:
            call()
        return set(str(error.value).partition("one of")[2].replace("'", " ").split())

    assert offered(lambda: warpnorm.activation(X, "")) == set(KINDS) == set(TESTED)
    following = {name for name, kind in KINDS.items() if kind.follows_norms}
    assert (
        offered(lambda: warpnorm.group_norm(X, 1, activation="")) == following == set(FUSED_KINDS)
    )


@pytest.mark.parametrize("name", KINDS)
def test_both_definitions_of_a_kind_are_the_kernel_s(name):
    want = warpnorm.activation(X, name)
    assert_close(KINDS[name].stock(X), want)
    assert_close(KINDS[name].formula(X.as_subclass(Curved)).as_subclass(torch.Tensor), want)


def value_and_slope(module):
    x = X.clone().requires_grad_()
    y = module(x, X.cos())
    return y, torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: F.relu6(x), "relu6"),
        (lambda x: F.hardtanh(x, 0.0, 6.0), "relu6"),
        (lambda x: F.hardswish(x), "hardswish"),
        (lambda x: x * F.relu6(x + 3) / 6, "hardswish"),
        (lambda x: F.hardtanh(x, 0.0, 5.0), None),
        (lambda x: x * F.relu6(x + 3) / 5, "relu6"),  # Only a gate, of x + 3 and x.
    ],
)
def test_the_rewriter_knows_a_kind_in_each_spelling(fresh_compiler, function, kind):
    gate, seen = Gate(function), []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.warpnorm._fused_gradients.default:
                seen.append(args[14])
            return func(*args, **(kwargs or {}))

    compiled = torch.compile(gate, backend="warpnorm")
    assert_close(value_and_slope(compiled), value_and_slope(gate))
    loss = compiled(X.clone().requires_grad_(), X).sum()
    with Recorder():
        loss.backward()
    assert seen == [kind] * (kind is not None)
