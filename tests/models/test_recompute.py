"""`recompute` keeps less for backward, and changes no bit of any gradient."""

import contextlib
import copy
import gc
import threading
from functools import partial
from unittest import mock

import pytest
import torch
from model_support import KernelCount, bytes_kept, memory_of, randomised
from test_backend import DECODER, Apply, transformer
from torch import nn
from torch.autograd.graph import allow_mutation_on_saved_tensors, save_on_cpu, saved_tensors_hooks
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import warpnorm
from op_table import DROPPING, DTYPES, OP, OPS, RUNNING, channels_last
from probes import tensors_saved
from warpnorm._recomputing.recipes import Recipe

TOKENS = torch.arange(128).view(2, 64) % 32
CHANGED = "modified by an inplace operation"


def same_bits(got, expected):
    assert len(got) == len(expected) > 0
    for have, want in zip(got, expected, strict=True):
        assert torch.equal(have, want)


@contextlib.contextmanager
def making_again(expected=True):
    """Asserts that an output is saved and made again within the block, or that none is."""
    with mock.patch.object(Recipe, "_make", autospec=True, side_effect=Recipe._make) as make:
        yield
    assert make.called == expected


def both_ways(function, remade=True):
    """What the function returns within `recompute`, which must be what it returns without."""
    results = []
    for context, expected in ((contextlib.nullcontext, False), (warpnorm.recompute, remade)):
        torch.manual_seed(0)
        with making_again(expected):
            results.append(function(context))
    same_bits(*results)
    return results[1]


def kernels_in_backward(loss):
    with KernelCount() as kernels:
        loss.backward()
    return {name: n for name, n in kernels.counts.items() if name.startswith("warpnorm::")}


def reads_its_output(call):
    """The gradient of `probe` is the op's output, as backward sees it."""

    def run(context):
        own = call.map(torch.clone).with_leaves()
        with context():
            output = own()[0]
            probe = torch.ones_like(output, requires_grad=True)
            loss = (output * probe).sum()
        grads = torch.autograd.grad(loss, [probe, *own.differentiable.values()])
        return [*grads, *(own[name] for name in RUNNING if name in own.tensors)]

    return run


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPS + DROPPING, ids=str)
def test_each_op_gives_the_same_bits_and_updates_its_statistics_once(op, dtype, backend):
    call = op.call(dtype=dtype, device=backend.device)
    remade = op.family != "weight"
    both_ways(reads_its_output(call), remade)
    both_ways(reads_its_output(call.map(channels_last, ["input", "residual"])), remade)


@pytest.mark.parametrize("name", ["input", "residual"])
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "op", [OP["add_layer_norm"], OP["add_rms_norm"].using(round_before_scale=True)], ids=str
)
def test_a_sum_of_mixed_types_gives_the_same_bits(op, name, out_dtype, backend):
    call = op.call((9, 2056), device=backend.device, **{name: torch.bfloat16})
    # From the sum alone, the op would lose the type of its input, which decides how it rounds.
    lost = call["input"].dtype not in (out_dtype, call["residual"].dtype)
    kept = lost and (name == "residual" or op.function == "add_rms_norm")
    both_ways(reads_its_output(call.replace(out_dtype=out_dtype)), not kept)


@pytest.mark.parametrize("op", [OP["add_rms_norm_scaled"], OP["add_modulated_layer_norm"]], ids=str)
def test_a_sum_whose_scale_alone_is_read_in_fp32_gives_the_same_bits(op, backend):
    call = op.call((3, 3, 2056), torch.bfloat16, backend.device)
    scale = call["branch_scale"]
    for each, remade in [(scale, True), (scale.float(), False), (scale[..., :1], False)]:
        both_ways(reads_its_output(call.replace(branch_scale=each)), remade)


@pytest.mark.parametrize("op", [op for op in OPS + DROPPING if op.family != "weight"], ids=str)
def test_each_ops_output_is_not_kept(op):
    call = op.call((32, 128, 64)).with_leaves()
    probe = torch.ones(64, requires_grad=True)

    def forward():
        return (call()[0] * probe).sum()

    saving = bytes_kept(forward) - bytes_kept(warpnorm.recompute()(forward))
    assert saving > 0.95 * call()[0].nbytes


@pytest.mark.parametrize("tokens", [1, 16], ids=["per_sample", "per_token"])
def test_a_modulation_by_slices_of_one_projection_is_made_again(tokens):
    x, condition = torch.randn(4, 16, 256), torch.randn(4, tokens, 512, requires_grad=True)
    probe = torch.ones(256, requires_grad=True)

    def forward(context):
        with context():
            return (warpnorm.modulated_layer_norm(x, *(2 * condition).chunk(2, -1)) * probe).sum()

    both_ways(lambda context: torch.autograd.grad(forward(context), [condition, probe]))
    kept = [bytes_kept(partial(forward, c)) for c in (contextlib.nullcontext, warpnorm.recompute)]
    assert kept[0] - kept[1] > 0.85 * x.nbytes


def llama(**config):
    return randomised(transformer("LlamaModel", **DECODER | config))


def lora():
    import peft

    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(llama().bfloat16(), config)


def checkpointed(reentrant):
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def loss_of(model):
    torch.manual_seed(0)
    return model(TOKENS)[0].float().sin().sum()


def gradients(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


def pair(model, how):
    """The model fused without and with the flag."""
    twins = [copy.deepcopy(model) for _ in range(2)]
    torch.compiler.reset()
    for index, flag in enumerate((False, True)):
        if how == "patch":
            warpnorm.patch(twins[index], recompute=flag)
        else:
            twins[index].compile(backend="warpnorm", options={"recompute": flag})
    return twins


# A model, what its forward runs under, and whether less is kept there.
SETTINGS = {
    "plain": (llama, contextlib.nullcontext, True),
    "autocast": (llama, lambda: torch.autocast("cpu"), True),
    "LoRA": (lora, contextlib.nullcontext, True),
    "post-norm": (
        lambda: transformer("BertModel", **DECODER, attention_probs_dropout_prob=0),
        contextlib.nullcontext,
        True,
    ),
    "save_on_cpu": (llama, torch.autograd.graph.save_on_cpu, True),
    "checkpointing": (lambda: checkpointed(False), contextlib.nullcontext, False),
    "reentrant checkpointing": (lambda: checkpointed(True), contextlib.nullcontext, False),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("setting", "how"),
    [(name, "patch") for name in SETTINGS] + [("autocast", "backend"), ("post-norm", "backend")],
)
def test_models_keep_less_and_get_the_same_gradients(setting, how):
    make, context, saves = SETTINGS[setting]
    twins, kept = pair(make(), how), []
    for model in twins:

        def forward(model=model):
            with context():
                return loss_of(model)

        with making_again(saves and model is twins[1]):
            forward().backward()
        kept.append(bytes_kept(forward))
    same_bits(*map(gradients, twins))
    assert kept[1] < (0.9 if saves else 1.01) * kept[0]


def with_a_break(x, first, second):
    hidden = first(x)
    torch._dynamo.graph_break()
    return second(hidden)


@pytest.mark.parametrize("breaks", [False, True], ids=["whole", "broken"])
def test_a_patched_model_still_recomputes_once_it_is_compiled(breaks, fresh_compiler):
    blocks = small_block()[:3], small_block()[:3]
    model = Apply(with_a_break if breaks else lambda x, first, second: second(first(x)), *blocks)
    twins, x, kept = [model, copy.deepcopy(model)], torch.randn(512, 8), []
    for twin, flag in zip(twins, (False, True), strict=True):
        warpnorm.patch(twin, recompute=flag)
        twin.compile(backend="warpnorm", fullgraph=not breaks)
        with making_again(flag):
            twin(x).sum().backward()
        kept.append(bytes_kept(lambda twin=twin: twin(x).sum()))
    same_bits(*map(gradients, twins))
    assert kept[1] < 0.75 * kept[0]


def residual_block(x, first, norm, second, last):
    hidden = last(second(F.relu(norm(first(x)), inplace=True)))
    hidden += x
    return F.relu(hidden, inplace=True)


def test_a_resnet_keeps_only_what_its_convolutions_return():
    def block():
        convs = [nn.Conv2d(8, 8, 1, bias=False) for _ in range(2)]
        return Apply(residual_block, convs[0], nn.BatchNorm2d(8), convs[1], nn.BatchNorm2d(8))

    stack = nn.Sequential(*(block() for _ in range(3)))
    twins = pair(Apply(lambda x, stack: stack(x), stack), "backend")
    x = torch.randn(4, 8, 32, 32)
    for model in twins:
        with making_again(model is twins[1]):
            model(x).square().sum().backward()
    same_bits(*([*gradients(model), *model.buffers()] for model in twins))
    assert [round(bytes_kept(lambda m=m: m(x).sum()) / x.nbytes) for m in twins] == [11, 6]


def test_the_peak_of_a_step_falls():
    twins = pair(llama(num_hidden_layers=4, intermediate_size=64), "patch")
    peaks = [memory_of(lambda model=model: loss_of(model).backward())[1] for model in twins]
    assert peaks[1] < 0.85 * peaks[0]


def small_block():
    return nn.Sequential(
        nn.Linear(8, 8), warpnorm.nn.LayerNorm(8), warpnorm.nn.SwiGLU(8), nn.Dropout()
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_within_a_checkpoint_can_be_run_backward_twice(reentrant):
    def run(context):
        block, x = small_block(), torch.randn(4, 8, requires_grad=True)

        def inner(x):
            with context():
                return block(x)

        loss = checkpoint(inner, x, use_reentrant=reentrant).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return [x.grad, *gradients(block)]

    both_ways(run)


def test_second_derivatives_are_the_same():
    def run(context):
        block, x = small_block(), torch.randn(4, 8, requires_grad=True)
        with context():
            loss = block(x).square().sum()
        first = torch.autograd.grad(loss, [x, *block.parameters()], create_graph=True)
        sum(grad.square().sum() for grad in first).backward()
        return [x.grad, *gradients(block)]

    both_ways(run)


def test_offloading_that_changes_the_strides_changes_no_gradient():
    def run(context):
        probe = torch.ones(2, 4, 5, 5, requires_grad=True)
        x = channels_last(torch.randn(2, 4, 5, 5)).requires_grad_()
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t)
        with hooks, context():
            output = warpnorm.group_norm(x, 2, activation="silu")
            loss = (output * probe).sum()
        return torch.autograd.grad(loss, [x, probe])

    both_ways(run)


def test_an_output_with_three_readers_is_made_once():
    x, readers = torch.randn(2, 3, 8, requires_grad=True), [nn.Linear(8, 8) for _ in range(3)]
    with warpnorm.recompute():
        normed = warpnorm.rms_norm(x, [8])
        loss = sum(reader(normed).sum() for reader in readers)
    assert kernels_in_backward(loss) == {
        "warpnorm::_fused(row_norm)": 1,
        "warpnorm::_fused_gradients(row_norm)": 1,
    }


class WritesUnseen(torch.autograd.Function):
    """As a Triton kernel may: in place, and without a new version."""

    @staticmethod
    def forward(ctx, x):
        x.data.mul_(2)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def quietly(y):
    with torch.no_grad():
        y.mul_(2)
    return y


def binarised(y):
    y.data = y.data.sign()
    return y


def with_one_value_written(y):
    y.data[-1, -1] = 3
    return y


CHANGES = {
    "none": lambda y: y,
    "in place": lambda y: y.mul_(2),
    "through a view": lambda y: y[0].zero_()._base,
    "without a gradient": quietly,
    "in a custom function": WritesUnseen.apply,
    "other data": binarised,
    "other data in a view": lambda y: binarised(y.view(1, 3, 7)),
    "through its data": with_one_value_written,
}


@pytest.mark.parametrize("cast", ["never", "before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_an_output_that_was_changed_is_kept(change, cast):
    def run(context):
        linear, x = nn.Linear(7, 7), torch.randn(3, 7, requires_grad=True)
        with context(), torch.autocast("cpu", enabled=cast != "never"):
            y = warpnorm.layer_norm(x, [7]).to(torch.bfloat16 if cast == "before" else x.dtype)
            loss = linear(CHANGES[change](y)).sum()
        return torch.autograd.grad(loss, [x, linear.weight])

    both_ways(run, remade=change == "none")


def test_an_input_that_is_given_other_data_later_changes_no_output():
    def run(context):
        norm, linear, x = warpnorm.nn.LayerNorm(8), nn.Linear(8, 8), torch.randn(3, 8)
        with context():
            loss = linear(norm(x)).sum()
        binarised(x)
        return torch.autograd.grad(loss, [linear.weight])

    both_ways(run)


@pytest.mark.parametrize("victim", ["input", "output", "weight", "matrix"])
@pytest.mark.parametrize(
    "hooks",
    [allow_mutation_on_saved_tensors, partial(saved_tensors_hooks, torch.clone, lambda x: x)],
    ids=["allow_mutation", "copies"],
)
def test_a_change_that_the_hooks_around_it_allow_is_allowed(hooks, victim):
    def run(context):
        norm, linear = warpnorm.nn.LayerNorm(8), nn.Linear(8, 8)
        x = torch.randn(3, 8, requires_grad=True)
        with hooks():
            with context():
                loss = linear(output := norm(input := x * 2)).square().sum()
            with torch.no_grad():
                tensors = {"input": input, "output": output, "weight": norm.weight}
                tensors.get(victim, linear.weight).sin_()
            return torch.autograd.grad(loss, [x, norm.weight, linear.weight])

    both_ways(run)


@pytest.mark.parametrize(
    ("victim", "offload"),
    [(victim, contextlib.nullcontext) for victim in ("input", "output", "weight", "matrix")]
    + [
        (victim, save_on_cpu) for victim in ("input", "weight", "matrix")
    ],  # It copies nothing here.
)
def test_a_change_before_backward_raises_torchs_error(victim, offload):
    norm, linear = warpnorm.nn.LayerNorm(8), nn.Linear(8, 8)
    with offload(), warpnorm.recompute():
        input = torch.randn(3, 8, requires_grad=True) * 2
        loss = linear(output := norm(input)).sum()
    tensors = {"input": input, "output": output, "weight": norm.weight, "matrix": linear.weight}
    with torch.no_grad():
        tensors[victim].add_(1)
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()


def test_running_statistics_that_move_before_backward_change_nothing():
    def run(context):
        norm, linear = warpnorm.nn.BatchNorm1d(8), nn.Linear(8, 8)
        with context():
            loss = linear(norm.eval()(torch.randn(3, 8))).sum()
        norm.train()(torch.randn(3, 8) + 5)
        return torch.autograd.grad(loss, [linear.weight])

    both_ways(run)


@pytest.mark.parametrize("ending", ["backward", "dropped", "retained"])
def test_nothing_stays_alive(ending):
    block, x = small_block(), torch.randn(4096, 8)

    def step():
        with warpnorm.recompute():
            loss = block(x).sum()
            if ending != "dropped":
                torch.autograd.grad(
                    loss, list(block.parameters()), retain_graph=ending == "retained"
                )
                return loss

    gc.disable()
    try:
        graph = bytes_kept(warpnorm.recompute()(lambda: block(x).sum()))
        assert bytes_kept(step) == {"backward": 4, "dropped": 0, "retained": graph}[ending]
    finally:
        gc.enable()


def test_the_flag_is_copied_and_undone():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    warpnorm.patch(model, recompute=True)
    twin, x = copy.deepcopy(model), torch.randn(3, 8)
    warpnorm.unpatch(model)
    assert kernels_in_backward(twin(x).sum())["warpnorm::_fused(row_norm)"] == 1
    assert kernels_in_backward(model(x).sum()) == {}


def test_accelerates_mixed_precision_keeps_the_flag():
    import accelerate

    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    warpnorm.patch(model, recompute=True)
    prepared = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    assert kernels_in_backward(prepared(torch.randn(3, 8)).sum())["warpnorm::_fused(row_norm)"] == 1


def test_a_model_that_is_never_called_is_refused_and_left_unpatched():
    parts = nn.ModuleList([nn.LayerNorm(8)])
    with pytest.raises(ValueError, match="ModuleList has no forward"):
        warpnorm.patch(parts, recompute=True)
    assert "forward" not in vars(parts[0])


def test_the_meta_device_runs_as_without_it():
    x = torch.empty(3, 8, device="meta", requires_grad=True)
    with warpnorm.recompute():
        warpnorm.layer_norm(x, [8]).sin().sum().backward()
    assert x.grad.shape == x.shape


def test_transforms_run_as_without_it():
    x = torch.randn(3, 8)

    def loss(x):
        return warpnorm.layer_norm(x, [8]).sin().sum()

    assert torch.equal(torch.func.grad(warpnorm.recompute()(loss))(x), torch.func.grad(loss)(x))


class Force(nn.Module):
    """Takes a gradient within its forward, as a learnt potential does."""

    def __init__(self):
        super().__init__()
        self.before, self.after = small_block()[:3], small_block()[:3]

    def forward(self, x):
        force = torch.func.grad(lambda x: x.sin().square().sum())(self.before(x))
        return self.after(force)


@pytest.mark.parametrize("how", ["patch", "backend"])
def test_a_transform_within_the_forward_runs_and_leaves_the_hooks_on(how):
    twins, x = pair(Force(), how), torch.randn(64, 8)
    for model in twins:
        with making_again(model is twins[1]):
            loss = model(x).sum()
            torch.autograd.grad(loss, list(model.after.parameters()), retain_graph=True)
        loss.backward()
    same_bits(*map(gradients, twins))
    assert tensors_saved(lambda: x.requires_grad_().sin())


def test_compiled_autograd_gives_the_same_bits(fresh_compiler):
    def run(context):
        block, x = small_block()[:3], torch.randn(4, 8, requires_grad=True)
        with context():
            loss = block(x).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return [x.grad, *gradients(block)]

    both_ways(run)


@contextlib.contextmanager
def while_another_thread_compiles():
    begun, may_end = threading.Event(), threading.Event()

    def backend(graph, inputs):
        begun.set()
        may_end.wait()
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    thread = threading.Thread(target=compiled, args=(torch.ones(1),))
    thread.start()
    try:
        assert begun.wait(60)
        yield
    finally:
        may_end.set()
        thread.join()


def test_a_checkpoint_is_rerun_alike_while_another_thread_compiles(fresh_compiler):
    def run(context):
        block, x = small_block()[:3], torch.randn(4, 8, requires_grad=True)

        def inner(x):
            with context():
                return block(x)

        loss = checkpoint(inner, x, use_reentrant=False).square().sum()
        with while_another_thread_compiles():
            loss.backward()
        return [x.grad, *gradients(block)]

    both_ways(run)


def test_a_compiled_model_redoes_only_what_is_patched(fresh_compiler):
    stack = warpnorm.nn.ResidualStack([nn.Linear(64, 64) for _ in range(3)], 64)
    model = nn.Sequential(stack, nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    x, counts = torch.randn(256, 64), []
    for prepare in (lambda: None, lambda: warpnorm.patch(model)):
        prepare()
        torch.compiler.reset()
        kernels = kernels_in_backward(torch.compile(model, backend="aot_eager")(x).sum())
        counts.append(sum(n for name, n in kernels.items() if name.startswith("warpnorm::_fused(")))
    assert counts == [0, 1]
