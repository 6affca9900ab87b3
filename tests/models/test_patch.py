"""A patched model is still the same model to everything around it."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from model_support import assert_near, fused_calls, randomised, with_patched_copy
from torch import nn
from torch.nn.utils import parametrize

import warpnorm

TOKENS = torch.arange(14).view(2, 7)
LLAMA_KERNELS = 7  # Five norms and two MLPs.


def llama():
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return randomised(transformers.LlamaForCausalLM(config)).eval()


def gpt2():
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2)
    return randomised(transformers.GPT2LMHeadModel(config)).eval()


def make_up(model):
    return [(type(module), set(vars(module))) for module in model.modules()]


def assert_same_training_step(original, patched):
    expected, got = (model(TOKENS, labels=TOKENS) for model in (original, patched))
    assert_near(got.logits, expected.logits)
    (expected.loss + got.loss).backward()
    for have, want in zip(patched.parameters(), original.parameters(), strict=True):
        if want.requires_grad:
            assert_near(have.grad, want.grad)


@pytest.mark.parametrize("make", [llama, gpt2])
def test_logits_and_gradients_stay(make):
    original, patched, _ = with_patched_copy(make())
    assert fused_calls(patched, TOKENS) == 7
    assert_same_training_step(original, patched)


def test_the_report_says_what_was_fused_and_why_the_rest_was_not():
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4), nn.SiLU(inplace=True))
    report = warpnorm.patch(model.append(warpnorm.nn.RMSNorm(4)))
    assert str(report).splitlines() == [
        "Fused 2 modules, skipped 2.",
        "         count  class      first  formula or reason",
        "fused    2      LayerNorm  0      layer_norm",
        "skipped  1      SiLU       3      silu works in place",
        "skipped  1      RMSNorm    4      is already a warpnorm module",
    ]


def test_patch_is_idempotent_and_unpatch_undoes_it():
    model = llama()
    before, logits = make_up(model), model(TOKENS).logits
    first = warpnorm.patch(model)
    once = make_up(model)
    assert warpnorm.patch(model) == first
    assert make_up(model) == once != before
    warpnorm.unpatch(model)
    assert make_up(model) == before
    assert torch.equal(model(TOKENS).logits, logits)


def test_a_dry_run_reports_the_same_and_changes_nothing():
    model = llama()
    before = make_up(model)
    report = warpnorm.patch(model, dry_run=True)
    assert make_up(model) == before
    assert str(report).startswith("Would fuse 10 modules")
    assert report.fused == warpnorm.patch(model).fused


@pytest.mark.parametrize(
    ("exclude", "kernels"),
    [
        (lambda model: "model.layers.0", 4),
        (lambda model: ["*layernorm", "model.norm"], 2),
        (lambda model: type(model.model.norm), 2),
        (lambda model: [model.model.norm], 6),
        (lambda model: "*.act_fn", 5),
    ],
)
def test_exclude_takes_patterns_classes_and_modules(exclude, kernels):
    model = llama()
    report = warpnorm.patch(model, exclude=exclude(model))
    assert "is excluded" in report.skipped.values()
    assert fused_calls(model, TOKENS) == kernels


def test_bad_arguments_are_refused_before_any_change():
    model = llama()
    before = make_up(model)
    with pytest.raises(ValueError, match="'modle' matches no module"):
        warpnorm.patch(model, exclude="modle")
    with pytest.raises(TypeError, match="but got 3"):
        warpnorm.patch(model, exclude=[3])
    with pytest.raises(TypeError, match="but got dict"):
        warpnorm.patch({})
    assert make_up(model) == before


def test_parameters_keys_ties_names_and_signatures_stay():
    model = llama()

    def observe():
        signature = inspect.signature(model.model.norm.forward)
        return list(map(id, model.parameters())), list(model.state_dict()), repr(model), signature

    before, x = observe(), torch.randn(2, 16)
    warpnorm.patch(model)
    assert observe() == before
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert fused_calls(model.model.norm, hidden_states=x) == 1


def test_hooks_from_before_and_after_patching_all_fire():
    model, calls = llama(), []
    layer = model.model.layers[0]
    layer.input_layernorm.register_forward_hook(lambda *_: calls.append("norm"))
    layer.mlp.gate_proj.register_forward_pre_hook(lambda *_: calls.append("gate"))
    warpnorm.patch(model)
    layer.mlp.act_fn.register_forward_hook(lambda *_: calls.append("activation"))
    layer.mlp.register_full_backward_hook(lambda *_: calls.append("backward"))
    assert calls == []
    model(TOKENS, labels=TOKENS).loss.backward()
    assert calls == ["norm", "gate", "activation", "backward"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_patched_and_independent(duplicate):
    model = llama()
    warpnorm.patch(model)
    logits, twin = model(TOKENS).logits, duplicate(model)
    nn.init.zeros_(model.model.norm.weight)
    warpnorm.unpatch(model)
    assert fused_calls(twin, TOKENS) == LLAMA_KERNELS
    assert torch.equal(twin(TOKENS).logits, logits)


def test_the_names_that_stored_pickles_use_still_resolve():
    stored = b"cwarpnorm._patching.subclass\nnew_patched\n(ctorch.nn.modules.activation\nGELU\ntR."
    module = pickle.loads(stored)
    module.__setstate__(nn.GELU().__dict__)
    assert fused_calls(module, torch.randn(3)) == 1


def test_save_pretrained_writes_the_same_files(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "before")
    warpnorm.patch(model)
    model.save_pretrained(tmp_path / "after")
    before, after = (
        {file.name: file.read_bytes() for file in (tmp_path / folder).iterdir()}
        for folder in ("before", "after")
    )
    assert before == after
    assert "model.safetensors" in after


def test_the_trainers_weight_decay_groups_stay():
    original, patched, _ = with_patched_copy(gpt2())
    expected, got = (
        transformers.Trainer.get_decay_parameter_names(None, model) for model in (original, patched)
    )
    assert got == expected
    assert "transformer.ln_f.weight" not in got


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_captures_one_graph_with_the_fused_ops(dynamic):
    layer = llama().model.layers[0]
    model = nn.Sequential(layer.input_layernorm, layer.mlp, nn.LayerNorm(16), nn.GroupNorm(1, 3))
    original, patched, _ = with_patched_copy(model)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(patched, backend=backend, fullgraph=True, dynamic=dynamic)
    x = torch.randn(3, 5, 16).transpose(0, 1)
    for _ in range(2):
        assert_near(compiled(x), original(x))
    assert len(graphs) == 1
    assert sum("warpnorm" in str(node.target) for node in graphs[0].graph.nodes) == 4

    original[2].eps = patched[2].eps = 0.5
    assert_near(compiled(x), original(x))


def test_a_whole_compiled_model_trains_the_same():
    original, patched, _ = with_patched_copy(llama())
    patched.compile(backend="aot_eager", fullgraph=True)
    assert_same_training_step(original, patched)


def test_symbolic_tracing_and_transforms_work():
    original, patched, _ = with_patched_copy(nn.Sequential(nn.LayerNorm(6), nn.GELU()))
    x = torch.randn(2, 2, 2, 2, 6)
    assert_near(torch.func.vmap(patched)(x), original(x))
    assert_near(torch.fx.symbolic_trace(patched)(x), original(x))
    with torch.inference_mode():
        assert fused_calls(patched, x) == 2


def test_gradient_checkpointing_works():
    original, patched, _ = with_patched_copy(llama().train())
    patched.gradient_checkpointing_enable()
    assert_same_training_step(original, patched)


def test_a_model_patched_on_the_meta_device_runs_fused_once_loaded():
    original = llama().model.layers[0].input_layernorm
    patched = copy.deepcopy(original).to("meta")
    warpnorm.patch(patched)
    patched.load_state_dict(original.state_dict(), assign=True)
    assert fused_calls(patched, torch.randn(2, 16)) == 1


def test_lora_layers_are_called():
    import peft

    config = peft.LoraConfig(target_modules=["gate_proj", "up_proj"], init_lora_weights=False)
    original, patched, _ = with_patched_copy(peft.get_peft_model(llama(), config))
    assert fused_calls(patched, TOKENS) == LLAMA_KERNELS
    assert_same_training_step(original, patched)


def test_offloaded_modules_are_reported_if_wrapped_first_and_fused_if_patched_first():
    import accelerate

    original, patched, _ = with_patched_copy(llama())
    logits = original(TOKENS).logits
    for model in (original, patched):
        accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    report = warpnorm.patch(original)
    assert report.skipped["model.norm"] == "has a forward that is already wrapped"
    assert fused_calls(patched, TOKENS) == LLAMA_KERNELS
    for model in (original, patched):
        assert_near(model(TOKENS).logits, logits)
    warpnorm.unpatch(patched)
    assert fused_calls(patched, TOKENS) == 0


def test_unpatch_reaches_under_a_later_parametrization():
    norm, x = nn.LayerNorm(4), torch.randn(2, 4)
    warpnorm.patch(norm)
    parametrize.register_parametrization(norm, "weight", nn.Dropout(0.5))
    torch.manual_seed(0)
    output = norm(x)
    warpnorm.unpatch(norm)
    torch.manual_seed(0)
    assert torch.equal(norm(x), output)
    assert warpnorm.patch(norm).skipped == {"": "is parametrized"}
    parametrize.remove_parametrizations(norm, "weight")
    assert type(norm) is nn.LayerNorm
