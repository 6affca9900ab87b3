"""The training example and the coverage script, at a small size."""

import runpy
from pathlib import Path

import pytest
import torch
from model_support import randomised

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("flags", ["", "--norm rms --mlp swiglu"])
def test_the_example_learns_and_plots(flags, tmp_path):
    main = runpy.run_path(str(ROOT / "examples/train_char_transformer.py"))["main"]
    plot = tmp_path / "plot.png"
    runs = main(["--layers", "1", "--steps", "15", "--plot", str(plot), *flags.split()])
    assert [len(run.stream_rms) for run in runs] == [3, 3, 2, 2]
    assert all(run.losses[-1] < run.losses[0] - 1 for run in runs)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_coverage_check_accepts_a_right_match_and_catches_wrong_ones():
    script = runpy.run_path(str(ROOT / "tools/patch_coverage.py"))
    verdict = script["examine"]("transformers.models.llama.modeling_llama", "LlamaRMSNorm")
    assert verdict == ("fused", "rms_norm")

    width = script["WIDTH"]
    original = randomised(torch.nn.RMSNorm(width, 1e-6))
    for wrong in (torch.nn.RMSNorm(width, 1e-5), torch.nn.LayerNorm(width, 1e-6, bias=False)):
        wrong.weight = original.weight
        assert "is off by" in script["disagreement"](original, wrong)
