"""One library runs on every x86-64 machine, and uses the best kernels that each can run."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import warpnorm

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="is about x86-64")

# What gives each instruction set away in a disassembly, and the namespaces that may use it.
INSTRUCTIONS = [
    (r"\tv[a-z]", "avx2|avx512|avx512_bf16"),
    (r"%zmm|%k[0-7]", "avx512|avx512_bf16"),
    (r"\tvcvtne2?ps2bf16", "avx512_bf16"),
]


def test_vector_instructions_stay_in_their_own_namespace():
    # An inline function that two instruction sets share is merged by the linker, and shows here.
    library = Path(warpnorm.get_library_dir()) / "libwarpnorm.so"
    command = ["objdump", "--disassemble", "--no-show-raw-insn", "--no-addresses", library]
    parts = re.split(r"\n<(.+)>:\n", subprocess.check_output(command, text=True))
    for instruction, namespaces in INSTRUCTIONS:
        pairs = zip(parts[1::2], parts[2::2], strict=True)
        users = [name for name, code in pairs if re.search(instruction, code)]
        assert users
        assert [name for name in users if not re.search(rf"\d({namespaces})", name)] == []


def test_the_best_instruction_set_is_the_default():
    if "ATEN_CPU_CAPABILITY" in os.environ:
        pytest.skip("the environment chooses the instruction set")
    assert torch.ops.warpnorm._cpu_kernels() == torch.ops.warpnorm._instruction_sets()[-1]


def test_aten_cpu_capability_lowers_the_instruction_set():
    script = "import torch, warpnorm; print(torch.ops.warpnorm._cpu_kernels())"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    chosen = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert chosen.strip() == "baseline"
