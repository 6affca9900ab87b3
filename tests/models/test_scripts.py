"""The training example, the model benchmark and the coverage script, at a small size."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers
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


@pytest.mark.parametrize(
    ("cls", "sizes", "phases"),
    [
        ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 1, "n_head": 2}, 3),
        ("T5ForConditionalGeneration", {"d_model": 16, "num_layers": 1, "num_heads": 1}, 3),
        ("BertForMaskedLM", {"hidden_size": 12, "num_hidden_layers": 1}, 2),
    ],
)
def test_the_benchmark_reports_each_phase(cls, sizes, phases, tmp_path, capsys, monkeypatch):
    model_class = getattr(transformers, cls)
    config = model_class.config_class(vocab_size=32, decoder_start_token_id=0, **sizes)
    model_class(config).save_pretrained(tmp_path / "tiny")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    main = runpy.run_path(str(ROOT / "benchmarks/models.py"))["main"]
    main([str(tmp_path / "tiny"), "--tokens", "8", "--seconds", "0", "--against", "patch"])
    output = capsys.readouterr().out
    assert output.count("in 3 rounds") == phases
    assert " MB" in output


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_benchmark_draws_what_each_treatment_keeps(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    main = runpy.run_path(str(ROOT / "benchmarks/models.py"))["main"]
    flags = "llama --memory --dtype float32 --seconds 0 --against checkpointing patch+recompute"
    main([*flags.split(), "--plot", str(tmp_path / "plot.png")])
    eager, checkpointing, ours = map(float, re.findall(r"MB (\S+) .* MB", capsys.readouterr().out))
    assert checkpointing < ours < 0.6 < eager
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_coverage_check_accepts_a_right_match_and_catches_wrong_ones():
    script = runpy.run_path(str(ROOT / "tools/patch_coverage.py"))
    verdict = script["examine"]("transformers.models.llama.modeling_llama", "LlamaRMSNorm")
    assert verdict == ("fused", "rms_norm")

    width = script["WIDTH"]
    original = randomised(torch.nn.RMSNorm(width, 1e-6))
    for wrong in (torch.nn.RMSNorm(width, 1e-5), torch.nn.LayerNorm(width, 1e-6, bias=False)):
        wrong.weight = original.weight
        assert "is off by" in script["disagreement"](original, wrong)
