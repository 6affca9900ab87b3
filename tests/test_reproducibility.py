"""The same bits on every run, at any thread count and in any batch, with all threads at work."""

import resource
import sys

import pytest
import torch

import parity
import probes
from op_table import DROPPING, DTYPES, FULL_SIZE, MODULATION, OPS, channels_last, family, rows

SHAPES = {
    "row": [(1031, 257), (3, 70001)],
    "pointwise": [(1031, 257), (3, 70001)],
    "channel": [(1, 6, 201, 203), (37, 70, 9, 11)],
    "weight": [(130, 257, 7), (2, 3, 40001)],
}


def formats(op):
    return [torch.Tensor.contiguous] + [channels_last] * (op.family == "channel")


@pytest.mark.parametrize("op", OPS + DROPPING)
def test_the_same_bits_run_to_run(backend, op):
    first, second = (parity.run(op.call((4, 18, 67), device=backend.device)) for _ in range(2))
    parity.assert_same_bits(first, second)


@pytest.mark.parametrize("op", OPS + DROPPING[:1])
def test_the_same_bits_at_any_thread_count(cpu_backend, set_threads, op):
    for shape in [(3, 347, 257), (1, 3, 70001)] if op.per_sample else SHAPES[op.family]:
        for arrange in formats(op):
            call = op.call(shape).map(arrange, FULL_SIZE)
            grads = parity.random_grads(call)
            runs = []
            for threads in (1, 2, 5):
                set_threads(threads)
                runs.append(parity.run(call.map(torch.clone), grads))
                parity.assert_same_bits(runs[-1], runs[0])


def check_batch_invariance(call, batches):
    grads = parity.random_grads(call)
    whole = parity.run(call, grads)
    for part in batches:
        sliced = call.map(lambda x, part=part: x[part], FULL_SIZE + MODULATION)
        some = parity.run(sliced, [grad[part] for grad in grads])
        per_row = [n for n in whole if n.removeprefix("grad_") in ("output", "summed", *FULL_SIZE)]
        parity.assert_same_bits({n: some[n] for n in per_row}, {n: whole[n][part] for n in per_row})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", family("row", "pointwise"))
def test_a_row_has_the_same_bits_in_any_batch(backend, op, dtype):
    call = op.call((256, 37), dtype, backend.device)
    call.input[4] += 100  # A neighbour that needs a second pass must not change the others.
    check_batch_invariance(call, [slice(0, 1), slice(5, 6), slice(0, 255), slice(1, 256)])


@pytest.mark.parametrize("shape", [(256, 128), (256, 769), (256, 4096), (9, 70001)])
@pytest.mark.parametrize("op", rows("add_layer_norm", "rms_norm", "gelu", "swiglu_packed"))
def test_a_wide_row_has_the_same_bits_in_any_batch(native_backend, op, shape):
    call = op.call(shape, device=native_backend.device)
    check_batch_invariance(call, [slice(0, 1), slice(5, 6), slice(1, None)])


def share_of_other_threads(function):
    """The share of page faults taken off the calling thread. A spinning thread takes none."""

    def faults():
        whose = (resource.RUSAGE_SELF, resource.RUSAGE_THREAD)
        return torch.tensor([resource.getrusage(who).ru_minflt for who in whose])

    before = faults()
    function()
    everyone, caller = (faults() - before).tolist()
    return 1 - caller / everyone


@pytest.mark.skipif(sys.platform != "linux", reason="counts page faults by thread")
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("op", "shape", "last"),
    [(op, (1024, 2048), False) for op in rows("layer_norm", "weight_norm", "gelu", "activation")]
    + [
        (op.using(**options), (1, 8, 512, 512), last)
        for op, options in zip(
            rows("group_norm", "batch_norm", "channels_first_layer_norm"),
            [{"num_groups": 1}, {}, {}],
            strict=True,
        )
        for last in (False, True)
    ],
)
def test_every_thread_takes_a_share_even_of_one_image(set_threads, op, shape, last, threads):
    # Whoever first reads a page of a fresh mapping takes its fault.
    def fresh():
        stored = (shape[0], *shape[2:], shape[1]) if last else shape
        x = probes.untouched_zeros(stored, torch.float32, small_pages=True)
        return x.movedim(-1, 1) if last else x

    set_threads(threads)
    call = op.call(shape).map(lambda _: fresh(), FULL_SIZE).with_leaves()
    outputs, grad = [], fresh()
    forward = share_of_other_threads(lambda: outputs.extend(call()))
    backward = share_of_other_threads(lambda: torch.autograd.grad(outputs, call.input, grad))
    for share in (forward, backward):
        assert share < 0.05 if threads == 1 else 0.25 < share < 0.75
