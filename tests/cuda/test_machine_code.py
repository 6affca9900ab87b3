"""A CUDA build, checked with no GPU: its registrations, its machine code and its launch plans."""

import struct
import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import host_runner
import instruction_counts
import launch_report
import machine_code
import plans
from op_table import DTYPES, OPS, channels_last
from sass import listing
from sass.walk import walk

pytestmark = pytest.mark.skipif(
    not (listing.available() and host_runner.available()), reason="needs nvcc and cuobjdump"
)


@pytest.fixture(scope="module")
def kernels():
    library = machine_code.installed_library()
    if b"-arch sm_90" not in library.read_bytes():
        pytest.skip("needs a build for sm_90")
    return {host_runner.short_name(each.signature): each for each in listing.read(library, "sm_90")}


def test_each_op_with_a_cpu_kernel_has_a_cuda_kernel():
    if b"-arch sm_" not in machine_code.installed_library().read_bytes():
        pytest.skip("needs a CUDA build")
    names = [
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("warpnorm::")
    ]
    on_cpu, on_cuda = (
        {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}
        for key in ("CPU", "CUDA")
    )
    assert {"warpnorm::_fused", "warpnorm::_fused_gradients"} <= on_cpu
    assert on_cuda == on_cpu


def test_the_host_runner_has_the_kernels_that_ship(kernels):
    assert set(host_runner.load().kernels.values()) == set(kernels)


def test_the_machine_code_passes_its_audit(kernels):
    assert any(machine_code.ALIGNED.search(name) for name in kernels)
    faults = {name: machine_code.faults(kernel) for name, kernel in kernels.items()}
    assert {name: found for name, found in faults.items() if found} == {}


def test_a_count_above_its_budget_is_a_fault(kernels, monkeypatch):
    limit = instruction_counts.Cost(forward=10, backward=100, waits={"pointwise_forward": 1})
    budget = instruction_counts.Budget("swiglu", (1024, 4096), limit)
    monkeypatch.setattr(instruction_counts, "BUDGETS", [budget])
    assert list(machine_code.over_budget(list(kernels.values()))) == [
        "swiglu 1024x4096 contiguous is over budget: forward",
        "swiglu 1024x4096 contiguous is over budget: pointwise_backward waits",
    ]


def test_every_kernel_has_a_budget_of_waits(kernels):
    budgeted = {name for budget in instruction_counts.BUDGETS for name in budget.limit.waits}
    assert budgeted == set(map(instruction_counts.family, kernels))


def test_no_load_follows_the_reduction_of_a_held_row(kernels):
    held = [kernel for name, kernel in kernels.items() if name.startswith("held_row_kernel")]
    assert held
    for kernel in held:
        names = [instruction.name for instruction in kernel.instructions]
        assert "LDG" not in names[names.index("BAR") :], kernel.signature


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "add_rms_norm"])
def test_the_next_row_is_in_flight_during_a_reduction_in_backward(op, dtype, kernels):
    case = plans.Untouched(plans.OPS[op], (2112, 4096), dtype, "contiguous", "cpu")
    _, (launch, _) = plans.launches_of(case)
    path, *_ = instruction_counts.busiest_block(launch, kernels[launch.kernel])
    rows = 2112 // (launch.blocks * launch.threads_y)
    # The first barrier shares the scale, and the last row has no next one.
    _, *reductions = instruction_counts.loads_in_flight_at_barriers(path)[:rows]
    assert reductions == [2 * machine_code.TILE_PACKS] * (rows - 1) != []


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
    case = plans.bf16_case("rms_norm", (4096, 4096))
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


def compile_kernel(source, folder):
    (folder / "kernel.cu").write_text(source)
    subprocess.run(["nvcc", "-arch=sm_90", "-cubin", "kernel.cu"], cwd=folder, check=True)
    assert listing.architectures(folder / "kernel.cubin") == ["sm_90"]
    (kernel,) = listing.read(folder / "kernel.cubin", "sm_90")
    return kernel


def test_the_audit_finds_each_fault(tmp_path):
    assert machine_code.faults(compile_kernel(FAULTY, tmp_path)) == [
        "spills or has a stack frame",
        "uses atomics",
        "lacks 128-bit loads in flight",
        "lacks 128-bit stores",
    ]


CHAIN = """
__global__ void chain_kernel(int* data) {
  const int a = data[threadIdx.x], b = data[threadIdx.x + 64], c = data[threadIdx.x + 128];
  data[threadIdx.x] = data[data[a + b + c]];
}
"""


def test_loads_in_flight_together_are_one_wait_and_each_dependent_load_another(tmp_path):
    assert listing.serial_waits(compile_kernel(CHAIN, tmp_path).instructions) == 3


LOOP = """
__global__ void loop_kernel(float* data, long total, long divisor) {
#pragma unroll 1
  for (long i = threadIdx.x; i < total / divisor - blockIdx.x; i += blockDim.x) data[i] *= 2;
}
"""


def test_a_path_follows_the_arguments_of_its_launch(tmp_path):
    code = compile_kernel(LOOP, tmp_path).instructions
    for total, divisor in [(0, 1), (1000, 3), (-1000, -7), (-1000, 7), (2**50 + 5, 2**41 + 1)]:
        parameters = struct.pack("<3q", 0, total, divisor)
        path = walk(code, parameters, blocks=4, block_shape=(32, 1), block=3, thread=11)
        stores = sum(step.enabled and step.instruction.name == "STG" for step in path)
        assert stores == len(range(11, int(total / divisor) - 3, 32))
