"""Fixtures that run a test on each backend. Select with `-m gpu` or `-m "not host_runner"`."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

import warpnorm  # noqa: F401 (registers torch.ops.warpnorm)

pytest.register_assert_rewrite("parity")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

INSTRUCTION_SETS = list(torch.ops.warpnorm._instruction_sets())
HOST_RUNNER = [pytest.param("host_runner", marks=pytest.mark.host_runner)]
GPU = [pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.is_available() else []


@dataclass(frozen=True)
class Backend:
    name: str
    device: str


def _serve(name):
    if name == "cuda":
        yield Backend(name, "cuda")
        return
    if name == "host_runner":
        import host_runner

        if not host_runner.available():
            pytest.skip("the host runner needs g++ and the CUDA toolkit's headers")
        host_runner.load()
    previous = torch.ops.warpnorm._cpu_kernels()
    torch.ops.warpnorm._use_cpu_kernels(name)
    yield Backend(name, "cpu")
    torch.ops.warpnorm._use_cpu_kernels(previous)


@pytest.fixture(params=INSTRUCTION_SETS + HOST_RUNNER + GPU)
def backend(request):
    """Each CPU instruction set, the CUDA kernels on the host runner, and a GPU if there is one."""
    yield from _serve(request.param)


@pytest.fixture(params=INSTRUCTION_SETS + GPU)
def native_backend(request):
    """As `backend` without the host runner, for shapes too large to emulate."""
    yield from _serve(request.param)


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu_backend(request):
    yield from _serve(request.param)


@pytest.fixture(params=["cpu", *GPU])
def device(request):
    """Each device with its default kernels, for tests of what lies above the kernels."""
    return request.param


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)


def pytest_make_parametrize_id(val):
    if isinstance(val, torch.dtype):
        return str(val).removeprefix("torch.")
    if isinstance(val, tuple) and val and all(isinstance(size, int) for size in val):
        return "x".join(map(str, val))
    return getattr(val, "name", None) if hasattr(val, "family") else None
