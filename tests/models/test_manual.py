"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from model_support import fused_calls

import warpnorm
from test_docstrings import run_examples

ROOT = Path(__file__).parents[2]
TOKENS = torch.arange(16).view(2, 8)
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")])


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def recipes():
    sections = (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
    return {each.partition("\n")[0]: blocks(each, "python") for each in sections}


def run_script(name, **names):
    for block in blocks((ROOT / f"{name}.md").read_text(), "python"):
        exec(block, names)
    return names


@pytest.fixture
def tiny_pretrained():
    """Stands in for the download."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    with mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", lambda _: model):
        yield model
    torch.compiler.reset()


def test_the_readmes_line_patches_a_model(tiny_pretrained):
    run_script("README", model=tiny_pretrained, warpnorm=warpnorm)
    assert fused_calls(tiny_pretrained, TOKENS)


@pytest.mark.parametrize("name", ["models", "memory", "analysis"])
def test_a_pages_examples_run_on_a_language_model(name, tiny_pretrained):
    assert run_script(f"docs/{name}")["model"] is tiny_pretrained


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("section", recipes())
def test_a_recipe_runs(section, tiny_pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"model": tiny_pretrained, "inputs": {"input_ids": TOKENS}, "pipeline": None}
    names["dataset"] = [{"input_ids": row, "labels": row} for row in TOKENS]
    for block in recipes()[section]:
        for library in re.findall(r"^import (\w+)", block, re.MULTILINE):
            pytest.importorskip(library)
        if "pipeline" in block:
            diffusers = pytest.importorskip("diffusers")
            vae = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2)
            names["pipeline"] = SimpleNamespace(unet=torch.nn.LayerNorm(4), vae=vae)
        exec(block, names)
    model = names["pipeline"].vae if names["pipeline"] else names["model"]
    assert any("_warpnorm" in vars(each) for each in model.modules()) or "explain" in block


def test_the_distributed_example_runs():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert "mesh" in run_script("docs/distributed")
    finally:
        dist.destroy_process_group()


def test_the_shipping_examples_run_and_folding_keeps_the_function(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    names = run_script("docs/shipping")
    assert {"model.onnx", "model.pt2"} <= {path.name for path in tmp_path.iterdir()}
    torch.testing.assert_close(*(names[each](*names["example"]) for each in ("folded", "model")))


@pytest.mark.parametrize(
    "page", [each for each in PAGES if "```pycon" in each.read_text()], ids=lambda page: page.stem
)
def test_a_pages_sessions_print_what_they_show(page):
    assert run_examples("\n".join(blocks(page.read_text(), "pycon")), page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_within_the_project_leads_somewhere(page):
    prose = re.sub(r"`[^`\n]+`", "code", page.read_text())
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
