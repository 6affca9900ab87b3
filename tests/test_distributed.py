"""DDP, FSDP2 and DTensor, with two gloo processes on loopback."""

import json
import os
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


def test_dtensor_support_needs_no_import_hook_and_loads_with_the_first_dtensor():
    program = """
import sys, torch
finders = list(sys.meta_path)
import warpnorm
assert sys.meta_path == finders
assert not {"torch.distributed.tensor", "torch._dynamo"} & set(sys.modules)
from torch.distributed import HashStore, init_process_group
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
x = torch.randn(4, 8)
sharded = DTensor.from_local(x, init_device_mesh("cpu", (1,)), [Shard(0)])
with torch.inference_mode():
    result = torch.ops.warpnorm.rms_norm(sharded, [8])
assert result.placements == (Shard(0),) and result.to_local().equal(warpnorm.rms_norm(x, [8]))
"""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)
