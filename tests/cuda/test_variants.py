"""Every compiled CUDA kernel, on shapes chosen to reach it."""

from dataclasses import dataclass, field

import pytest
import torch

import gpu_check
import host_runner
import parity
import test_quantized
from op_table import OP, QUANTIZED, channels_last

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def far_from_zero(x):
    """Every other slice gets a mean that forces a second pass, which its neighbours sit out."""
    x = x.clone()
    x[::2] += 100
    return x


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple
    dtype: torch.dtype
    change: object = None  # Applied to the first tensor.
    dtypes: dict = field(default_factory=dict)

    def __str__(self):
        words = [self.op, "x".join(map(str, self.shape)), str(self.dtype).removeprefix("torch.")]
        words += [self.change.__name__] if self.change else []
        return "-".join([*words, *self.dtypes])

    def call(self, device="cpu"):
        call = OP[self.op].call(self.shape, self.dtype, device, **self.dtypes)
        return call.map(self.change, list(call.tensors)[:1]) if self.change else call

    def grads(self, call):
        """Backward reads a sum that forward allocated, so only its gradient can be misaligned."""
        grads = parity.random_grads(call)
        return [*map(misaligned, grads)] if call.adds and self.change is misaligned else grads

    def check(self, device="cpu"):
        call = self.call(device)
        if self.op == QUANTIZED.name:
            test_quantized.check(call)
        else:
            parity.check(call, self.grads(call))

    def run(self):
        torch.manual_seed(0)
        call = self.call()
        if self.op == QUANTIZED.name:
            return test_quantized.results_of(call)
        return parity.run(call, self.grads(call))


# A type, and an amount to add to a multiple of 8, for each format.
FORMATS = [(BF16, 0), (FP16, 0), (FP32, 0), (BF16, 1), (FP64, 0)]
FP32_PARAMETERS = {"weight": FP32, "bias": FP32}

ROWS = [
    # Several rows to a warp; several warps to a row; more than a block can hold.
    *(
        Case(op, (rows, width + odd), dtype)
        for op in ("layer_norm", "add_rms_norm")
        for rows, width in ((37, 72), (5, 2056), (2, 33000))
        for dtype, odd in FORMATS
    ),
    *(
        Case(op, shape, dtype, misaligned)
        for op, shape in (("layer_norm", (2, 17000)), ("add_rms_norm", (9, 264)))
        for dtype in (BF16, FP16, FP32)
    ),
    Case("layer_norm", (37, 72), FP32, far_from_zero),
    Case("add_layer_norm", (2, 70000), FP32, far_from_zero),  # Past shared memory too.
    *(Case("layer_norm", (300, 1024), dtype, dtypes=FP32_PARAMETERS) for dtype in (BF16, FP16)),
    *(Case("rms_norm", (50, 2056), dtype, dtypes={"weight": FP32}) for dtype in (BF16, FP16)),
    Case("layer_norm", (3, 1024), BF16, dtypes={"bias": FP32}),
    Case("layer_norm", (7, 12000), FP32),  # One tile in backward, but too wide to read ahead.
    Case("add_layer_norm", (9, 1152), BF16, dtypes={"residual": FP32}),
    Case("add_rms_norm", (2, 20000), FP16, dtypes={"residual": FP32}),
]
STEPS = [
    "gated_rms_norm",
    "gated_rms_norm_first",
    "modulated_layer_norm",
    "modulated_rms_norm",
    "add_layer_norm_dropout",
    "add_rms_norm_dropout_alone",
    "add_layer_norm_dropout_scaled",
    "add_rms_norm_scaled",
    "add_modulated_layer_norm",
    "add_modulated_rms_norm",
    "quantized_rms_norm",
]
ROWS += [
    *(
        Case(op, (3, 5, 72 + odd), dtype)
        for op in STEPS
        for dtype, odd in FORMATS
        if (op, dtype) != ("quantized_rms_norm", FP64)
    ),
    *(Case(op, (2, 3, 264), dtype, misaligned) for op in STEPS for dtype in (BF16, FP16, FP32)),
    *(Case(op, (1, 2, 17000), BF16) for op in STEPS),  # Several tiles.
    *(Case("quantized_rms_norm", (2, 17000), dtype) for dtype in (FP16, FP32)),
    *(
        Case("quantized_rms_norm", (5, 2056), half, dtypes={"weight": FP32})
        for half in (BF16, FP16)
    ),
    Case("modulated_layer_norm", (3, 70, 1152), BF16),  # Several blocks to a sample.
    Case("add_modulated_layer_norm", (2, 70, 264), BF16, dtypes={"residual": FP32}),
    Case("modulated_rms_norm", (2, 3, 2056), BF16, dtypes={"scale": FP32, "shift": FP32}),
]
CHANNELS = [
    # Positions in two blocks, and more channels than one batch of loads.
    *(Case("channels_first_layer_norm", (3, 41, 104 + odd), dtype) for dtype, odd in FORMATS),
    Case("channels_first_layer_norm", (4, 5, 24), FP32, far_from_zero),
    Case("channels_first_rms_norm", (2, 3, 40), BF16, dtypes={"weight": FP32}),
    # More lanes, the last of which run out early; too many channels to cache their parameters.
    Case("channels_first_layer_norm", (2, 130, 32), BF16),
    Case("channels_first_layer_norm", (3, 300, 7, 7), FP16, far_from_zero),
    Case("channels_first_layer_norm", (1, 9, 7), FP32),  # The last block has one position.
    Case("channels_first_layer_norm", (1, 3100, 8), BF16),
    *(Case("batch_norm_residual", (3, 5, 808 + odd), dtype) for dtype, odd in FORMATS),
    *(
        Case("batch_norm_residual", (2, 24 + odd, 29, 17), dtype, channels_last)
        for dtype, odd in FORMATS
    ),
    # Flattened maps: several to a pack; across tiles; larger than a tile; a batch in slices.
    *(
        Case(op, shape, dtype)
        for op, shape, dtype in (
            ("batch_norm", (9, 200, 3), BF16),
            ("batch_norm_residual", (19, 24, 7, 7), BF16),
            ("batch_norm_gelu", (8, 6, 14, 14), FP16),
            ("batch_norm", (8, 8, 1535), BF16),
            ("batch_norm", (300, 4, 7, 7), FP32),
            ("batch_norm_eval", (1, 24, 7, 7), BF16),
            ("batch_norm_eval", (300, 8, 7, 7), BF16),
            ("weight_norm_dim1", (16, 8, 3, 3), BF16),
        )
    ),
    # A team to a group; a group in slices; channels in two tiles, and positions in slices.
    *(
        Case(op, (*leading, last + odd), dtype, change)
        for op, leading, last, change in (
            ("instance_norm", (3, 5), 40, None),
            ("group_norm_silu", (1, 4), 36000, None),
        )
        for dtype, odd in FORMATS
    ),
    *(
        Case("batch_norm_gelu", (2, 520 + odd, 9, 7), dtype, channels_last)
        for dtype, odd in FORMATS
    ),
    Case("group_norm_silu", (2, 40, 33, 31), BF16, channels_last, FP32_PARAMETERS),
    Case("group_norm", (70, 12), FP32),
    Case("batch_norm", (90, 2, 28, 28), FP32, far_from_zero),
    Case("batch_norm_eval", (3, 6, 20), FP32),
    Case("batch_norm_eval", (3, 6, 20), FP64, channels_last),
    Case("weight_norm", (7, 3000), BF16),
    Case("weight_norm_dim1", (300, 24), FP16),
]
POINTWISE = [
    *(
        Case(op, (rows, width + odd), dtype)
        for op, rows, width in (
            ("activation", 45, 4200),
            ("swiglu_packed", 19, 800),
            ("gated_activation_clamped", 5, 800),
        )
        for dtype, odd in FORMATS
    ),
    Case("activation", (700, 24), BF16, dtypes={"bias": FP32}),
    Case("swiglu_packed", (3, 3420), FP16),
    Case("geglu", (70003,), BF16),  # Whole packs, and then a tail.
]
ROTARY = [
    # A few lanes to a head, the last of which run out early.
    *(
        Case(op, (2, 19, 160 + odd), dtype)
        for op in ("rotary", "rotary_rms_norm", "rotary_rms_norm_heads")
        for dtype, odd in FORMATS
    ),
    Case("rotary_rms_norm_heads", (700, 2, 32), BF16),  # Several blocks to a head of the weight.
    Case("rotary_rms_norm", (3, 5, 128), BF16, dtypes={"cos": FP32, "sin": FP32}),
    Case("rotary_rms_norm", (3, 2, 2064), BF16),  # Several warps to a head.
    *(Case(op, (3, 1, 8224), BF16) for op in ("rotary", "rotary_rms_norm_heads")),  # Two tiles.
    Case("rotary_rms_norm", (3, 5, 64), FP16, misaligned),
]
LOSSES = [
    # Several rows to a warp; rows at every alignment; several batches of loads, and several tiles.
    *(
        Case(op, shape, dtype, change)
        for op, shape in (("cross_entropy_capped", (37, 21)), ("cross_entropy", (9, 1003)))
        for dtype in (BF16, FP16, FP32, FP64)
        for change in (None, misaligned)
    ),
    Case("cross_entropy_capped", (3, 17001), BF16),
    Case("linear_cross_entropy", (11, 301), FP32),  # The gradient takes the logits' place.
]
CASES = LOSSES + ROWS + CHANNELS + POINTWISE + ROTARY


@pytest.fixture
def runner():
    if not host_runner.available():
        pytest.skip("the host runner needs g++ and the CUDA toolkit's headers")
    return host_runner.load()


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    "backend",
    [pytest.param("host_runner", marks=pytest.mark.host_runner)]
    + [pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available(),
    indirect=True,
)
def test_every_variant_matches_numpy(case, backend):
    case.check(backend.device)


@pytest.mark.host_runner
def test_the_cases_reach_every_variant(runner):
    with runner.serving(sample=True) as launches:
        for case in CASES:
            case.run()
    assert {launch.kernel for launch in launches} == set(runner.kernels.values())


@pytest.mark.host_runner
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_order_of_threads_changes_no_bit(case, runner):
    results = []
    for order in host_runner.ORDERS:
        with runner.serving(order=order):
            results.append(case.run())
    for result in results[1:]:
        parity.assert_same_bits(result, results[0])


DEVICES = {
    "sm_75": host_runner.Device(shared_bytes=64 * 1024),
    "sm_86": host_runner.Device(shared_bytes=99 * 1024),
    "h100": host_runner.H100,
    "grid_needs_several_launches": host_runner.Device(max_blocks=2),
} | {
    setting: host_runner.Device(tuning=setting)
    for sweep in gpu_check.SWEEPS
    for setting in sweep.settings.split()
}


@pytest.mark.host_runner
@pytest.mark.parametrize("name", DEVICES)
def test_other_devices_and_swept_plans_match_numpy(name, runner):
    with runner.serving(DEVICES[name]):
        for case in CASES:
            if case.dtype == BF16 and case.change is not misaligned:
                case.check()


@pytest.mark.host_runner
@pytest.mark.parametrize(
    "setting", ["row_packs=5", "row_block=48", "rows=1", "row_packs", "row_packs=2x"]
)
def test_an_invalid_tuning_is_refused(setting, runner):
    device = host_runner.Device(tuning=setting)
    with runner.serving(device), pytest.raises(RuntimeError, match=f"invalid entry: {setting}"):
        OP["relu"].call()()


@pytest.mark.host_runner
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("width", [72, 2056, 33000])
@pytest.mark.parametrize("op", ["add_layer_norm", "rms_norm"])
def test_alignment_changes_the_kernel_but_no_bit(op, width, dtype, runner):
    call = OP[op].call((3, width), dtype)
    with runner.serving() as launches:
        aligned = parity.run(call)
        first = launches[0].kernel
        launches.clear()
        parity.assert_same_bits(parity.run(call.map(misaligned)), aligned)
    assert launches[0].kernel != first


@pytest.mark.host_runner
@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "activation"])
def test_equal_gradients_add_up_over_many_rows(name, runner):
    """Equal terms round the same way each time, so one long float sum would drift."""
    call = OP[name].call((2**21, 1))
    if name == "activation":
        call = call.replace(input=call.input.abs() + 5, kind="relu")
    with runner.serving(host_runner.Device(multiprocessors=1)):
        parity.check(call, [torch.full(call.input.shape, 0.1)], wrt=["bias"])
