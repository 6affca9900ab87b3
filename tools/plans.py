"""The launches that a benchmark case would make on an H100, as the host runner records them."""

import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "benchmarks")]

import host_runner  # noqa: E402
from harness.cases import DTYPES, MODES, Case  # noqa: E402
from harness.ops import OPS  # noqa: E402
from harness.workload import Workload  # noqa: E402
from host_runner import H100, Launch, short_name  # noqa: E402

__all__ = ["H100", "MODES", "OPS", "Launch", "Untouched", "bf16_case", "launches_of", "short_name"]


class Untouched(Case):
    """A case whose tensors take address space but hardly any memory."""

    def random(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=DTYPES[self.dtype])


def bf16_case(op: str, shape: tuple[int, ...], layout: str = "contiguous") -> Untouched:
    return Untouched(OPS[op], shape, "bf16", layout, "cpu")


def launches_of(case: Untouched) -> tuple[list[Launch], list[Launch]]:
    """Those of forward, as in training, and those of backward, if the op has one."""
    forward = Workload.forward(case)
    with host_runner.load().serving(H100, sample=True) as launches:
        forward.bind(case.op.ours)()
        count = len(launches)
        forward.with_backward(case).bind(case.op.ours)()
    return launches[count : 2 * count], launches[2 * count :]
