"""The benchmark checks what it times, and its saved results stay readable."""

import dataclasses
import importlib
import json
import sys
from pathlib import Path

import pytest
import torch

import warpnorm
from released import DATA

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"

FORMAT_1 = {
    "format": 1,
    "device": "cpu",
    "peers": ["eager", "compile", "onnxruntime"],
    "environment": {"hardware": "CPU", "threads": 2, "instruction_set": "avx2", "versions": {}},
    "results": [
        {
            "op": "rms_norm",
            "family": "row norms",
            "shape": [rows, 8],
            "dtype": "fp32",
            "layout": "contiguous",
            "mode": "forward",
            "bytes_moved": 64 * rows,
            "times": {
                name: {"seconds": seconds, "host_seconds": seconds, "noise": 0.1, "error": None}
                for name, seconds in zip(
                    ["warpnorm", "eager", "compile", "onnxruntime", "limit"], times, strict=True
                )
            },
            "failures": {},
        }
        for rows, times in [(1, [1, 2, 3, 0.5, 0.5]), (2, [1, 9, 8, 2, 0.5])]
    ],
}


@pytest.fixture
def benchmark_script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("run")


@pytest.fixture
def run(benchmark_script, monkeypatch, capsys):
    def run(options, *paths):
        arguments = ["run.py", "--device", "cpu", "--seconds", "0", *options.split(), *paths]
        monkeypatch.setattr(sys, "argv", [str(argument) for argument in arguments])
        benchmark_script.main()
        return capsys.readouterr().out

    return run


def test_every_op_is_measured_and_saved_results_print_the_same(run, benchmark_script, tmp_path):
    saved, picture = tmp_path / "results.json", tmp_path / "results.png"
    printed = run("--shape 9x40 2x64x3x8 --dtype bf16 --peers eager --json", saved)
    results = json.loads(saved.read_text())["results"]
    assert {result["op"] for result in results} == set(benchmark_script.OPS)
    assert all(set(result["times"]) == {"warpnorm", "eager", "limit"} for result in results)
    by_op = printed.partition("by op")[2]
    assert all(f"\n{name} " in by_op for name in benchmark_script.OPS)
    assert run("--load", saved, "--plot", picture) == printed
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_format_1_is_summarised_against_the_best_peer_of_each_case(run, tmp_path):
    saved = tmp_path / "results.json"
    saved.write_text(json.dumps(FORMAT_1))
    printed = " ".join(run("--load", saved).split())
    assert "best peer cases geomean worst row norms fwd 2 4.00x 2.00x rms_norm 1x8" in printed
    assert "0.50x onnxruntime" in printed


@pytest.mark.parametrize("path", sorted(DATA.glob("benchmark-*.json")), ids=lambda path: path.name)
def test_results_saved_by_a_release_still_print(run, path):
    printed = run("--load", path)
    for result in json.loads(path.read_text())["results"]:
        times = result["times"]
        assert f"{times['eager']['seconds'] / times['warpnorm']['seconds']:.2f}x" in printed


@pytest.mark.parametrize("path", sorted(DATA.glob("models-*.json")), ids=lambda path: path.name)
def test_results_on_models_saved_by_a_release_still_load(benchmark_script, path):
    loaded = importlib.import_module("harness.model_results").ModelRun.load(path).results
    for result, saved in zip(loaded, json.loads(path.read_text())["results"], strict=True):
        assert {name: getattr(result, name) for name in saved} == saved


def wrong_last_row(input, *rest):
    output = warpnorm.rms_norm(input, *rest)
    return torch.cat([output[:-1], output[-1:] * 1.001])


def drops_one_row_of_the_weight_gradient(input, shape, weight, eps):
    parts = zip(input.tensor_split([1, 2]), [weight, weight.detach(), weight], strict=True)
    return torch.cat([warpnorm.rms_norm(rows, shape, scale, eps) for rows, scale in parts])


@pytest.mark.parametrize("wrong", [wrong_last_row, drops_one_row_of_the_weight_gradient])
def test_a_wrong_result_fails_the_run(run, benchmark_script, monkeypatch, wrong):
    ops = benchmark_script.OPS
    monkeypatch.setitem(ops, "rms_norm", dataclasses.replace(ops["rms_norm"], ours=wrong))
    with pytest.raises(SystemExit, match="wrong result for rms_norm 512x4096"):
        run("--op rms_norm --shape 512x4096 --dtype fp32 --mode forward+backward --peers")


def test_a_failing_peer_is_only_reported(run, benchmark_script, monkeypatch):
    def refuse(case, mode):
        raise RuntimeError("too wide")

    peers = benchmark_script.PEERS
    monkeypatch.setitem(peers, "eager", dataclasses.replace(peers["eager"], enter=refuse))
    assert "eager failed: RuntimeError: too wide" in run("--op relu --shape 1x8 --peers eager")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--op softmax", "no op matches 'softmax'"),
        ("--op group_norm --shape 4x8", "shape of that rank"),
        ("--peers liger", "liger needs --device cuda"),
        ("--op batch_norm --shape 1x4x1x1", "batch_norm cannot take --shape 1x4x1x1"),
        ("--op relu --shape 9999999999x9999999999", "relu cannot take --shape"),
        ("--seconds nan", "--seconds must be finite"),
        ("--patience -1", "--patience must be finite and at least 0"),
        ("--op batch_norm_eval --mode forward+backward", "dtype and mode"),
        ("--plot results.doc", "cannot draw a .doc file"),
        ("--load missing.json", "missing.json"),
        ("--json missing/results.json", "cannot write missing/results.json"),
    ],
)
def test_bad_options_are_refused_before_any_work(run, capsys, options, message):
    with pytest.raises(SystemExit):
        run(options)
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line
    assert not printed.out


def with_result(**fields):
    return FORMAT_1 | {"results": [FORMAT_1["results"][0] | fields]}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"format": 1}, "results"),
        ({"format": 2}, "format 1, but found 2"),
        (FORMAT_1 | {"environment": {}}, "threads"),
        (FORMAT_1 | {"results": [7]}, "int"),
        (with_result(times={}), "lacks"),
        (with_result(mode="sideways"), "sideways"),
        (with_result(bytes_moved="many"), "str"),
    ],
)
def test_a_damaged_file_of_results_is_refused_in_one_line(run, capsys, tmp_path, record, message):
    saved = tmp_path / "damaged.json"
    saved.write_text(json.dumps(record))
    with pytest.raises(SystemExit):
        run("--load", saved)
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert "cannot load" in line and message in line
    assert not printed.out


def test_a_shape_beyond_memory_is_reported_in_one_line(run):
    with pytest.raises(SystemExit, match="out of memory in relu at shape 999999999x999999"):
        run("--op relu --shape 999999999x999999 --peers")
