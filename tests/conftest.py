"""Fixtures that run a test on each backend. Select with `-m gpu` or `-m "not host_runner"`."""

import fcntl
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
ACCURACY_TESTS = ("test_accuracy", "test_activations", "test_cross_entropy")
GPU = [pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.is_available() else []
SPARE_GIGABYTES = 2  # Of a GPU, for the tests in other processes.
ONLY_IF_NAMED = ("download", "packaging")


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


def pytest_collection_modifyitems(config, items):
    """A default for -m would not do, since any other -m would replace it."""
    unnamed = [mark for mark in ONLY_IF_NAMED if mark not in config.getoption("markexpr")]
    unwanted = {item for item in items if any(map(item.get_closest_marker, unnamed))}
    config.hook.pytest_deselected(items=list(unwanted))
    items[:] = [item for item in items if item not in unwanted]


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


@pytest.fixture
def need_gpu_memory(worker_id, tmp_path_factory):
    """Takes the gigabytes that a test needs. Such tests run one at a time, or are skipped."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent

    def need(gigabytes):
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < (gigabytes + SPARE_GIGABYTES) * 2**30:
            pytest.skip(f"needs {gigabytes + SPARE_GIGABYTES} GB of free GPU memory")

    with (shared / "gpu-memory.lock").open("w") as lock:
        yield need
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)
    if GPU:
        torch.cuda.manual_seed_all(0)


@pytest.fixture(autouse=True)
def _working_gpu(request):
    """A bad access or a broken capture spoils a process, which would then fail every later test.

    The test that did it fails, and xdist replaces its worker.
    """
    yield
    if request.node.get_closest_marker("gpu"):
        try:
            torch.rand((), device="cuda").item()
        except RuntimeError as error:
            if hasattr(request.config, "workerinput"):
                os._exit(1)
            pytest.exit(f"{request.node.nodeid} left the GPU unusable: {error}", returncode=1)


def pytest_make_parametrize_id(val):
    if isinstance(val, torch.dtype):
        return str(val).removeprefix("torch.")
    if isinstance(val, tuple) and val and all(isinstance(size, int) for size in val):
        return "x".join(map(str, val))
    return getattr(val, "name", None) if hasattr(val, "family") else None
