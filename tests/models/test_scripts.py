"""The training example, the model benchmark and the coverage script, at a small size."""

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


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    """Runs models.py on a saved model, and returns the results in its file."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script = runpy.run_path(str(ROOT / "benchmarks/models.py"))

    def run(cls, sizes, flags):
        model_class = getattr(transformers, cls)
        config = model_class.config_class(vocab_size=32, decoder_start_token_id=0, **sizes)
        model_class(config).save_pretrained(tmp_path / "tiny")
        path = tmp_path / "run.json"
        script["main"]([str(tmp_path / "tiny"), *f"--seconds 0 --json {path} {flags}".split()])
        return script["ModelRun"].load(path).results

    return run


@pytest.mark.parametrize(
    ("cls", "sizes", "decodes"),
    [
        ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 1, "n_head": 2}, True),
        ("T5ForConditionalGeneration", {"d_model": 16, "num_layers": 1, "num_heads": 1}, False),
        ("BertForMaskedLM", {"hidden_size": 12, "num_hidden_layers": 1}, False),
    ],
)
def test_the_benchmark_reports_each_phase(benchmark, cls, sizes, decodes):
    results = benchmark(cls, sizes, "--tokens 8 --against patch")
    phases = ["inference", *["decode"] * decodes, "training"]
    assert [x.phase for x in results if x.treatment == "patch"] == phases
    assert all(x.rounds == 9 and x.quartiles[0] <= x.speedup <= x.quartiles[1] for x in results)
    assert all(0 < x.products < 1 for x in results if x.treatment == "eager")


def test_the_benchmark_finds_the_peak_of_each_treatment(benchmark):
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 1}
    flags = "--phases training --rounds 2 --against patch+recompute checkpointing"
    results = benchmark("LlamaForCausalLM", sizes | {"num_hidden_layers": 6}, flags)
    eager, ours, checkpointing = (result.peak for result in results)
    assert checkpointing < ours < 0.8 < eager == 1


@pytest.mark.parametrize("flags", ["--against frozen", "--against pach", "--rounds 1"])
def test_the_benchmark_refuses_a_bad_flag_by_name(flags, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "benchmarks/models.py"))["parse"](flags.split())
    assert flags.split()[1] in capsys.readouterr().err.splitlines()[-1]


def test_the_coverage_check_accepts_a_right_match_and_catches_wrong_ones():
    script = runpy.run_path(str(ROOT / "tools/patch_coverage.py"))
    verdict = script["examine"]("transformers.models.llama.modeling_llama", "LlamaRMSNorm")
    assert verdict == ("fused", "rms_norm")

    width = script["WIDTH"]
    original = randomised(torch.nn.RMSNorm(width, 1e-6))
    for wrong in (torch.nn.RMSNorm(width, 1e-5), torch.nn.LayerNorm(width, 1e-6, bias=False)):
        wrong.weight = original.weight
        assert "is off by" in script["disagreement"](original, wrong)
