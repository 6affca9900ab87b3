"""A patched model among the tools that copy, trace, convert, watch and compile models."""

import copy
import gc
import random
import threading
import weakref

import pytest
import torch
import transformers
from model_support import (
    KernelCount,
    assert_near,
    bytes_kept,
    fused_calls,
    randomised,
    with_patched_copy,
)
from test_patch import TOKENS, llama
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import warpnorm


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        self.act = nn.SiLU()
        nn.init.constant_(self.gate.weight, 1)
        nn.init.constant_(self.up.weight, 3)

    def forward(self, x):
        return self.up(x) * self.act(self.gate(x))


def conv_norm():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))


@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
def test_a_hook_in_one_pass_of_checkpointing_changes_no_gradient(hooked_in):
    block, x = Gated(), torch.ones(2, 2, 1, requires_grad=True)
    assert warpnorm.patch(block).fused[""] == "gated silu"
    calls = []

    def hook():
        return block.act.register_forward_hook(lambda *_: calls.append(1))

    handle = hook() if hooked_in == "forward" else None
    output = checkpoint(block, x, use_reentrant=False)
    handle.remove() if handle else hook()
    output.sum().backward()
    assert x.grad.flatten().tolist() == pytest.approx([4.976] * 4, abs=1e-3)
    assert calls or hooked_in == "backward"


def test_a_checkpointed_model_can_be_watched():
    original, patched, _ = with_patched_copy(llama().train())
    patched.gradient_checkpointing_enable()
    with warpnorm.watch(patched):
        loss = patched(TOKENS, labels=TOKENS).loss
    (loss + original(TOKENS, labels=TOKENS).loss).backward()
    for have, want in zip(patched.parameters(), original.parameters(), strict=True):
        assert_near(have.grad, want.grad)


def test_looking_neither_subclasses_nor_touches_a_random_generator():
    registry, drawn, stop = [], [], threading.Event()

    class Base(nn.Module):
        def __init_subclass__(cls):
            registry.append(cls)

    class Curve(Base):
        def forward(self, x):
            return x * torch.sigmoid(x)

    def draw():
        while not stop.is_set():
            drawn.append(random.random())

    thread = threading.Thread(target=draw)
    thread.start()
    report = warpnorm.patch(Curve())
    stop.set()
    thread.join()
    assert report.fused == {"": "silu"}
    assert registry == [Curve]
    assert len(set(drawn)) == len(drawn)


def test_a_passing_failure_is_not_remembered():
    class OutOfMemory(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise torch.OutOfMemoryError("for now")

    norm, x = nn.LayerNorm(13), torch.randn(2, 13)
    warpnorm.patch(norm)
    with torch.no_grad():
        with pytest.raises(torch.OutOfMemoryError), OutOfMemory():
            norm(x)
        assert fused_calls(norm, x) == 1


def test_a_first_call_runs_only_the_fused_op_and_on_the_callers_thread(monkeypatch):
    norm, x = nn.LayerNorm(17), torch.randn(2, 3, 2, 2, 2, 17)
    warpnorm.patch(norm)
    monkeypatch.delattr(threading.Thread, "start")
    with KernelCount() as kernels:
        norm(x)
    assert kernels.counts == {"warpnorm::_fused(row_norm)": 1}


@pytest.mark.filterwarnings("ignore")
def test_tools_that_look_up_exact_types_see_a_stock_model():
    from torch.ao import quantization
    from torch.fx.experimental.optimization import fuse

    original, patched, _ = with_patched_copy(conv_norm().eval())
    x = torch.randn(2, 3, 5, 5)
    assert list(map(type, patched.modules())) == list(map(type, original.modules()))
    for folded in (fuse(patched), quantization.fuse_modules(patched, ["0", "1"])):
        assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
        assert_near(folded(x), original(x))

    def quantised(model):
        model = quantization.QuantWrapper(model)
        model.qconfig = quantization.default_qconfig
        prepared = quantization.prepare(model)
        prepared(x)
        return quantization.convert(prepared)(x)

    assert torch.equal(quantised(patched), quantised(original))


@pytest.mark.parametrize("duplicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_or_a_replica_computes_with_its_own_state(duplicate):
    norm, x = nn.LayerNorm(8), torch.randn(2, 8)
    warpnorm.patch(norm)
    twin = duplicate(norm)
    twin._parameters = {}
    twin.weight, twin.bias, twin.eps = torch.full((8,), 3.0), None, 0.5
    del norm
    assert fused_calls(twin, x) == 1
    assert_near(twin(x), 3 * nn.functional.layer_norm(x, (8,), eps=0.5))


def test_a_deleted_model_is_freed_without_the_garbage_collector():
    block = Gated()
    warpnorm.patch(block, recompute=True)
    block(torch.ones(2, 2, 1))
    gc.collect()
    weight = weakref.ref(block.up.weight)
    gc.disable()
    try:
        del block
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_a_loaded_model_stays_fused_when_its_mode_changes(duplicate, tmp_path):
    llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    warpnorm.patch(model)
    model = duplicate(model)
    assert [fused_calls(model.train(mode), TOKENS) for mode in (True, False)] == [7, 7]
    warpnorm.unpatch(model)
    assert fused_calls(model.train(), TOKENS) == 0


def test_train_says_why_it_cannot_run_on_a_model_that_has_no_name():
    warpnorm.patch(model := llama())
    with pytest.raises(ReferenceError, match="assign the model to a name"):
        copy.deepcopy(model).train()


def test_nothing_that_was_looked_at_is_kept_alive():
    class Dense(nn.ModuleDict):
        def forward(self, x):
            return sum(layer(x) for _, layer in self.items())

    class Enclosing(nn.Linear):
        def forward(self, x):
            return self.function(x)

    def look():
        enclosing = Enclosing(2, 2)
        enclosing.function = lambda x: x * enclosing.weight
        model = Dense({"a": nn.Linear(2, 2), "b": enclosing})
        warpnorm.patch(model)
        return [weakref.ref(parameter) for parameter in model.parameters()]

    parameters = look()
    gc.collect()
    assert [parameter() for parameter in parameters] == [None] * 4


def test_a_hooked_gate_runs_under_torch_func():
    block = Gated()
    warpnorm.patch(block)
    block.act.register_forward_hook(lambda *_: None)
    gradient = torch.func.grad(lambda x: block(x).sum())(torch.ones(2, 2, 1))
    assert gradient.flatten().tolist() == pytest.approx([4.976] * 4, abs=1e-3)


def test_a_forward_that_a_wrapper_has_restored_is_fused():
    import accelerate

    model = llama()
    accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert len(warpnorm.patch(model).fused) == 10


@pytest.mark.parametrize("strict", [False, True])
def test_export_has_the_fused_ops(strict):
    layer = llama().model.layers[0]
    model = nn.Sequential(layer.input_layernorm, layer.mlp, nn.LayerNorm(16), nn.BatchNorm1d(3))
    original, patched, _ = with_patched_copy(model.eval())
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(
        patched, (torch.randn(2, 3, 16),), dynamic_shapes=batch, strict=strict
    )
    assert sum("warpnorm" in str(node.target) for node in program.graph.nodes) == 4
    assert program.state_dict.keys() == original.state_dict().keys()
    assert_near(program.module()(x := torch.randn(5, 3, 16)), original(x))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_has_the_stock_ops():
    original, patched, _ = with_patched_copy(conv_norm().append(nn.GELU()).eval())
    patched(x := torch.randn(2, 3, 5, 5))
    traced = torch.jit.trace(patched, x)
    assert "warpnorm::" not in str(traced.inlined_graph)
    assert torch.equal(traced(x), original(x))


def test_compiled_layers_of_one_class_share_their_code():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for _ in range(3):
        original, patched, _ = with_patched_copy(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)))
        compiled = torch.compile(patched, backend=backend)
        assert_near(compiled(x := torch.randn(2, 8)), original(x))
    assert len(graphs) == 1


def test_compiling_keeps_no_more_memory_than_for_the_stock_model():
    model = nn.Sequential(nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1))
    original, patched, _ = with_patched_copy(model)
    x, kept = torch.randn(4, 32, 32, 32, requires_grad=True), []
    for each in (original, patched):
        # Inductor's choice of what to keep, without its slow code generation.
        compiled = torch.compile(each, backend="aot_eager_decomp_partition")
        compiled(x).sum().backward()
        kept.append(bytes_kept(lambda: compiled(x).sum()))  # noqa: B023
    assert kept[1] <= kept[0]
    assert_near(patched[0].weight.grad, original[0].weight.grad)


def test_the_report_lists_gates_that_stay_and_no_activation_that_never_runs():
    sizes = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 1}
    mixtral = transformers.MixtralConfig(**sizes, intermediate_size=8, num_attention_heads=8)
    skipped = warpnorm.patch(transformers.MixtralModel(mixtral)).skipped
    assert "the product with act_fn stays unfused" in skipped["layers.0.mlp.experts"]

    mamba = transformers.Mamba2Config(**sizes, num_heads=4, head_dim=8, n_groups=1, state_size=4)
    report = warpnorm.patch(randomised(transformers.Mamba2Model(mamba)))
    assert report.skipped["layers.0.mixer.act"] == "is never called by the modules around it"
    assert "layers.0.mixer.act" not in report.fused
