"""A CUDA build, checked with no GPU: its registrations, its machine code and its launch plans."""

import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import host_runner
import launch_report
import machine_code
from op_table import DTYPES, OPS, channels_last

pytestmark = pytest.mark.skipif(
    not (machine_code.available() and host_runner.available()), reason="needs nvcc and cuobjdump"
)


@pytest.fixture(scope="module")
def kernels():
    library = machine_code.installed_library()
    if b"-arch sm_90" not in library.read_bytes():
        pytest.skip("needs a build for sm_90")
    return {host_runner.short_name(each.signature): each for each in machine_code.read(library)}


def test_each_op_with_a_cpu_kernel_has_a_cuda_kernel(kernels):
    names = [
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("warpnorm::")
    ]
    on_cpu, on_cuda = (
        {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}
        for key in ("CPU", "CUDA")
    )
    assert len(on_cpu) >= 7
    assert on_cuda == on_cpu


def test_the_host_runner_has_the_kernels_that_ship(kernels):
    assert set(host_runner.load().kernels.values()) == set(kernels)


def test_the_machine_code_passes_its_audit(kernels):
    assert any(machine_code.ALIGNED.search(name) for name in kernels)
    assert {name: kernel.faults() for name, kernel in kernels.items() if kernel.faults()} == {}


@pytest.mark.parametrize("op", OPS, ids=str)
@given(data=st.data())
def test_blocks_stay_within_their_kernels_launch_bounds(op, kernels, data):
    rank = {"row": 2, "pointwise": 2}.get(op.family, 3)
    shape = [data.draw(st.sampled_from([2, 4, 6, 34]))] * (rank - 1)
    shape.insert(
        data.draw(st.integers(1, rank - 1)),
        2 * data.draw(st.integers(1, 600)) * 2 ** data.draw(st.integers(0, 4)),
    )
    call = op.call(shape, data.draw(st.sampled_from(DTYPES)))
    if op.family == "channel" and data.draw(st.booleans()):
        call = call.map(channels_last, ["input"])
    with host_runner.load().serving(host_runner.H100, sample=True) as launches:
        outputs = call.with_leaves()()
        torch.autograd.backward(outputs, outputs)
    assert launches
    for launch in launches:
        assert launch.threads <= kernels[launch.kernel].max_threads


def test_the_launch_report_counts_one_pass_for_a_row_norm(kernels):
    case = launch_report.Untouched(
        launch_report.OPS["rms_norm"], (4096, 4096), "bf16", "contiguous", "cpu"
    )
    for _, lines in launch_report.analyse(case, kernels):
        assert sum(line.share(line.launch.data_bytes) for line in lines) == pytest.approx(
            1, abs=0.1
        )
        assert not any(line.starved for line in lines)


FAULTY = """
template <int N, bool Aligned> struct Floats {};
template <typename F> __global__ void faulty_kernel(float* data, int index) {
  float local[64];
  for (int i = 0; i < index; ++i) local[i % 64] = data[i];
  atomicAdd(data, local[index % 64]);
}
template __global__ void faulty_kernel<Floats<4, true>>(float*, int);
"""


def test_the_audit_finds_each_fault(tmp_path):
    (tmp_path / "faulty.cu").write_text(FAULTY)
    subprocess.run(["nvcc", "-arch=sm_90", "-c", "faulty.cu"], cwd=tmp_path, check=True)
    (kernel,) = machine_code.read(tmp_path / "faulty.o")
    assert kernel.faults() == [
        "spills or has a stack frame",
        "uses atomics",
        "lacks 128-bit loads in flight",
        "lacks 128-bit stores",
    ]
