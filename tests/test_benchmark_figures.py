"""The manual's figures are those of the committed result files."""

import importlib
import json
from pathlib import Path

import pytest

from test_benchmark import FORMAT_1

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


def test_a_block_is_rewritten_from_the_file_with_its_losses(publish, tmp_path):
    (tmp_path / "kernels.json").write_text(json.dumps(FORMAT_1))
    blocks = (f"<!-- figures: {name} -->\nstale\n<!-- end -->" for name in ("by_op", "losses"))
    page = publish.with_figures("\nprose\n".join(blocks), publish.Published(tmp_path))
    page = page.replace("\N{MULTIPLICATION SIGN}", "x")
    assert "stale" not in page and "\nprose\n" in page
    assert "| `rms_norm` | 2 | 4.00x (2.00) |  |" in page
    assert "| `rms_norm` | 1x8 | fp32 | Forward | onnxruntime | 0.50x | 10% |" in page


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
