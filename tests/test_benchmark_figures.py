"""The manual's figures are those of the committed result files."""

import importlib
import json
import shutil
from pathlib import Path

import pytest

from test_benchmark import DATA

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("publish")


def test_the_pages_agree_with_the_result_files(publish):
    published = publish.Published(BENCHMARKS / "results")
    for page in (path.read_text() for path in publish.PAGES):
        assert len(publish.BLOCK.findall(page)) == page.count("<!-- figures") > 0
        assert publish.with_figures(page, published) == page, "run benchmarks/publish.py"


def filled(publish, folder, *names):
    blocks = (f"<!-- figures: {name} -->\nstale\n<!-- end -->" for name in names)
    page = publish.with_figures("\nprose\n".join(blocks), publish.Published(folder))
    assert "stale" not in page
    page = page.replace("\N{MULTIPLICATION SIGN}", "x").replace("\N{PLUS-MINUS SIGN}", "+-")
    return " ".join(page.split())


def test_a_block_is_rewritten_from_the_file_with_its_losses(publish, tmp_path):
    shutil.copy(DATA / "benchmark-0.1.0.json", tmp_path / "kernels.json")
    record = json.loads((tmp_path / "kernels.json").read_text())
    for result in record["results"]:
        result["times"] = {
            name: dict(result["times"]["limit"]) for name in ("warpnorm", "eager", "limit")
        }
        result["times"]["eager"]["seconds"] *= 3 if result["mode"] == "forward" else 0.5
    (tmp_path / "kernels.json").write_text(json.dumps(record))
    page = filled(publish, tmp_path, "kernels", "jobs")
    assert "3.00x forward and 0.50x with backward" in page and "the worst is 0.50x" in page
    assert "prose <!-- figures: jobs --> Not measured." in page


def test_a_run_on_models_that_was_cut_short_shows_what_it_has(publish, tmp_path):
    records = importlib.import_module("harness.model_results")
    machine = records.ModelRun.load(DATA / "models-format2.json").environment
    line = "patch+recompute"
    speeds = {"eager": 1, line: 1.1, f"{line}+backend": 1.2, "inductor": 1.25}
    speeds[f"{line}+backend+inductor"] = 1.5
    facts = {"peak": 0.4, "peak_bytes": 7_000_000, "size": "cut", "products": 0.9}
    results = [
        records.ModelResult(model, "training", name, 0.2, x, [x - 0.01, x + 0.03], **facts)
        for model in ("smollm2", "resnet50")
        for name, x in speeds.items()
    ]
    records.ModelRun(machine, results[:-3]).save(tmp_path / "training.json")
    page = filled(publish, tmp_path, "jobs", "sizes", "training", "over_inductor", "inference")
    assert "| SmolLM2-135M, training | 1.10x | 1.20x | 1.25x | 1.50x | 40% | 40% |" in page
    assert "| ResNet-50 | 200 | 90% | 1.10+-0.02 | | | |" in page
    assert "| ResNet-50 | 7 | 40% | | | |" in page
    assert "1.20x of Inductor's own speed" in page
    assert page.count("Not measured.") == 1


def test_the_scripts_accept_every_published_command(publish):
    parsers = {
        "benchmarks/run.py": importlib.import_module("run").make_parser().parse_args,
        "benchmarks/models.py": importlib.import_module("models").parse,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(publish.ROOT)
        for name in publish.RUNS:
            script, *arguments = publish.command(name).split()
            assert parsers[script](arguments).json.name == f"{name}.json"
