"""Fixtures that run a test on each backend. Select with `-m gpu` or `-m "not host_runner"`."""

import os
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
if "WARPNORM_TEST_ARM" in os.environ:
    import arm_runner

    INSTRUCTION_SETS = [arm_runner.start(os.environ["WARPNORM_TEST_ARM"])]
HOST_RUNNER = [pytest.param("host_runner", marks=pytest.mark.host_runner)]
# The host runner with approximate instructions at each end of their error, and what runs there.
ERRING = [
    pytest.param(f"host_runner-{end}", marks=pytest.mark.host_runner) for end in ("low", "high")
]
ACCURACY_TESTS = ("test_accuracy", "test_activations")
GPU = [pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.is_available() else []


@dataclass(frozen=True)
class Backend:
    name: str
    device: str


def _serve(name):
    if name == "cuda":
        yield Backend(name, "cuda")
        return
    if name.startswith("host_runner"):
        import host_runner

        if not host_runner.available():
            pytest.skip("the host runner needs g++ and nvcc")
        with host_runner.load().serving(error=name.partition("-")[2] or "none"):
            yield Backend("host_runner", "cpu")
        return
    previous = torch.ops.warpnorm._cpu_kernels()
    torch.ops.warpnorm._use_cpu_kernels(name)
    yield Backend(name, "cpu")
    torch.ops.warpnorm._use_cpu_kernels(previous)


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and all(mark.args[0] != "backend" for mark in marks):
        erring = ERRING if metafunc.module.__name__ in ACCURACY_TESTS else []
        metafunc.parametrize(
            "backend", INSTRUCTION_SETS + HOST_RUNNER + erring + GPU, indirect=True
        )


@pytest.fixture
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
