"""DDP, FSDP2 and DTensor, with two gloo processes on loopback."""

import json
import subprocess
import sys

import pytest
import torch

from distributed_scenarios import SCENARIOS, WORLD, run_all


@pytest.fixture(scope="module")
def failures_by_rank(tmp_path_factory):
    """Runs every scenario in one pair of processes, since starting them is most of the cost."""
    folder = tmp_path_factory.mktemp("distributed")
    torch.multiprocessing.spawn(run_all, args=(folder,), nprocs=WORLD)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(WORLD)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_processes(failures_by_rank, name):
    for rank, failures in enumerate(failures_by_rank):
        if failures[name]:
            pytest.fail(f"on rank {rank}:\n{failures[name]}", pytrace=False)


def test_dtensor_support_loads_when_dtensor_does_and_no_sooner():
    program = """
import importlib.util, sys, warpnorm
assert importlib.util.find_spec("torch.distributed.tensor")
assert not {"torch.distributed.tensor", "warpnorm._dtensor"} & set(sys.modules)
import torch.distributed.fsdp, torch.distributed.tensor
assert "warpnorm._dtensor" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
