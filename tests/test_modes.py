"""Autocast, inference mode, the meta device, threads and worker processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import parity
import warpnorm
from op_table import DROPPING, FULL_SIZE, HALF_DTYPES, OP, OPS, channels_last, family


def torch_equivalent(op, call):
    """torch's own function on the call's input, for the type that it returns."""
    x = call.input
    if op.family == "weight":
        return torch._weight_norm(**call.arguments)
    if op.family == "pointwise":
        return F.silu(x)
    if not hasattr(F, op.function.removeprefix("add_")):
        norm = F.layer_norm if op.function.endswith("layer_norm") else F.rms_norm
        return norm(x, x.shape[-1:], torch.ones(x.shape[-1], device=x.device))
    ignored = ("residual", "branch_scale", "activation")
    arguments = {name: x for name, x in call.arguments.items() if name not in ignored}
    return getattr(F, op.function.removeprefix("add_"))(**arguments)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("half", HALF_DTYPES)
@pytest.mark.parametrize("op", OPS)
def test_autocast_returns_the_type_that_torch_does(device, op, half):
    for dtype in (half, torch.float32):
        dtypes = {} if op.family == "weight" else dict.fromkeys(FULL_SIZE, dtype)
        call = op.call(None, torch.float32, device, **dtypes).with_leaves()
        want = torch.from_numpy(parity.expect(call)[0]["output"])
        with torch.autocast(device, half):
            output = call()[0]
            assert output.dtype == torch_equivalent(op, call.map(torch.clone)).dtype
        error = parity.error(parity.to_numpy(output), want.numpy())
        assert error <= parity.TOLERANCE[output.dtype]
        output.sum().backward()
        assert all(x.grad.dtype == x.dtype for x in call.differentiable.values())


@pytest.fixture
def cuda_autocast():
    """For fake tensors. `torch.autocast` turns itself off where there is no GPU."""
    dtype = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    yield
    torch.set_autocast_enabled("cuda", False)
    torch.set_autocast_dtype("cuda", dtype)


@pytest.mark.parametrize(
    "op", [op for op in OPS if op.function.endswith(("layer_norm", "rms_norm", "group_norm"))]
)
def test_cuda_autocast_takes_a_mix_of_half_types_as_torch_does(cuda_autocast, op):
    real = op.call(None, torch.float16, input=torch.bfloat16)
    with FakeTensorMode():
        call = real.map(lambda x: torch.empty(x.shape, dtype=x.dtype, device="cuda"))
        norm = "rms_norm" if op.function.endswith("rms_norm") else "layer_norm"
        want = getattr(F, norm)(call.input, call.input.shape[-1:])
        if want.dtype != torch.float32:
            pytest.skip("this torch has no autocast rule for that norm")
        assert call()[0].dtype == torch.float32


@pytest.mark.parametrize("op", family("row"))
def test_out_dtype_overrides_autocast(device, op):
    for out_dtype in (torch.bfloat16, torch.float32):
        with torch.autocast(device, torch.bfloat16):
            parity.check(op.using(out_dtype=out_dtype).call(None, torch.bfloat16, device))


@pytest.mark.parametrize("op", OPS + DROPPING)
def test_inference_mode(device, op):
    want = parity.run(op.call(device=device), wrt=[])
    made_outside = op.call(device=device).with_leaves()
    with torch.inference_mode():
        for call in (made_outside, op.call(device=device)):
            parity.assert_same_bits(parity.run(call, wrt=[]), want)


@pytest.mark.parametrize(
    "arrange", [torch.Tensor.contiguous, channels_last, torch.Tensor.mT.__get__]
)
@pytest.mark.parametrize("op", OPS + DROPPING)
def test_the_meta_device_predicts_shapes_types_and_strides(op, arrange):
    def described(device):
        call = op.call((2, 6, 4, 4), torch.bfloat16, device, weight=torch.float32)
        if not call.packed:
            call = call.map(arrange, FULL_SIZE)
        return {name: (x.shape, x.dtype, x.stride()) for name, x in parity.run(call).items()}

    assert described("meta") == described("cpu")


@pytest.mark.parametrize("op", OPS)
def test_a_tensor_subclass_is_kept_and_a_function_mode_sees_the_op(op):
    class Tagged(torch.Tensor):
        pass

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    call, seen = op.call(), []
    assert type(call.map(lambda x: x.as_subclass(Tagged))()[0]) is Tagged
    with Recorder():
        call()
    assert any(op.function in name for name in seen)


def test_calls_from_several_python_threads(device):
    def work(op):
        return parity.run(op.call((8, 32, 300), device=device))

    want = [work(op) for op in OPS]
    with ThreadPoolExecutor(4) as pool:
        for got, expected in zip(pool.map(work, OPS * 3), want * 3, strict=True):
            parity.assert_same_bits(got, expected)


def normalize(batch):
    return warpnorm.layer_norm(warpnorm.gelu(torch.stack(batch)), (4096,))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_calls_from_dataloader_workers(set_threads, start):
    set_threads(2)
    data = torch.randn(128, 4096)
    want = normalize(list(data))  # Starts the thread pool, which a forked child does not inherit.
    loader = DataLoader(
        data, 64, num_workers=1, collate_fn=normalize, multiprocessing_context=start
    )
    assert torch.equal(torch.cat(list(loader)), want)


@pytest.mark.parametrize("op", OPS)
def test_the_dispatcher_op_equals_the_python_function(op):
    call = op.call()
    got = getattr(torch.ops.warpnorm, op.function)(**call.map(torch.clone).arguments)
    assert all(map(torch.equal, got if isinstance(got, tuple) else [got], call()))


def test_deterministic_algorithms_are_satisfied(device):
    # This mode also fills new tensors with NaN, so it shows any element that is left unwritten.
    torch.use_deterministic_algorithms(True)
    try:
        for op in [*OPS, *DROPPING, OP["layer_norm"].using("input bias")]:
            parity.check(op.call(device=device))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", ["add_layer_norm_dropout", "gated_activation_clamped"])
def test_a_plain_definition_selects_only_among_tensors_of_one_device(name):
    """Otherwise `where` copies from the host, which a CUDA graph cannot capture."""
    devices = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket is torch.ops.aten.where:
                devices.update(x.device.type for x in args)
            return func(*args, **(kwargs or {}))

    call = OP[name].call(device="meta").with_leaves()
    with Recorder():
        torch.autograd.grad(sum(x.sum() for x in call()), call.input, create_graph=True)
    assert devices == {"meta"}
