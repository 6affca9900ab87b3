"""BatchNorm's kernel updates the running statistics itself only where nothing can tell."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import parity
from op_table import DTYPES, OP, RUNNING, channels_last

LAYOUTS = pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


@LAYOUTS
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dispatch_mode_sees_the_update_and_changes_no_bit(backend, arrange, dtype):
    call = OP["batch_norm"].call((9, 8, 7, 7), dtype, backend.device).map(arrange, ["input"])
    grads = parity.random_grads(call)
    unwatched = parity.run(call.map(torch.clone), grads)
    with Watcher() as watcher:
        watched = parity.run(call, grads)
    assert torch.ops.warpnorm._update_running_stats.default in watcher.ops
    parity.assert_same_bits(watched, unwatched)


@LAYOUTS
def test_a_running_statistic_that_is_also_the_bias_is_read_before_it_is_written(backend, arrange):
    call = OP["batch_norm"].call((9, 8, 7, 7), device=backend.device).map(arrange, ["input"])
    (want,) = call.map(torch.clone)()
    (got,) = call.replace(running_mean=call["bias"])()
    assert torch.equal(got, want)


@LAYOUTS
def test_strided_running_statistics_are_updated_in_place(backend, arrange):
    call = OP["batch_norm"].call((9, 8, 7, 7), device=backend.device).map(arrange, ["input"])
    parity.check(call.map(lambda x: x.repeat_interleave(2)[::2], RUNNING))
