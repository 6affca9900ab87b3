"""What each of two gloo processes does for test_distributed.py.

A scenario runs on both ranks and compares with the same computation on whole tensors.
"""

import copy
import json
import os
import traceback
from datetime import timedelta
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import warpnorm
from probes import ops_run

WORLD = 2
SCENARIOS = {}

# Odd sizes, so that every sharding is uneven.
SHAPE = (3, 5, 7)
WIDTH = SHAPE[-1:]
BATCH, SEQUENCE, FEATURES = Shard(0), Shard(1), Shard(2)


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def distribute(tensor, mesh, *placements):
    if placements == (Partial(),):  # terms that differ, so that no rank can do without the sum
        term = tensor - tensor.cos() if mesh.get_rank() else tensor.cos()
        return DTensor.from_local(term, mesh, placements)
    return distribute_tensor(tensor, mesh, placements)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def compare(mesh, function, *operands, grad=None):
    """Checks results and gradients on (shape, placement) operands against whole tensors.

    Incoming gradients are placed as `grad`, or as the results. Returns the results, the
    gradients, and the number of collectives that both passes made.
    """
    whole = [torch.randn(shape).requires_grad_() for shape, *_ in operands]
    expected = as_tuple(function(*whole))
    grad_outputs = [torch.randn_like(output) for output in expected]
    expected_grads = torch.autograd.grad(expected, whole, grad_outputs)

    parts = [
        distribute(tensor.detach(), mesh, *placements).requires_grad_()
        for tensor, (_, *placements) in zip(whole, operands, strict=True)
    ]
    with CommDebugMode() as forward:
        outputs = as_tuple(function(*parts))
    incoming = [
        distribute(tensor, mesh, *([grad] if grad else output.placements))
        for tensor, output in zip(grad_outputs, outputs, strict=True)
    ]
    with CommDebugMode() as backward:
        grads = torch.autograd.grad(outputs, parts, incoming)
    for got, want in zip(outputs + grads, expected + expected_grads, strict=True):
        assert_close(got.full_tensor(), want)
    return outputs, grads, forward.get_total_counts() + backward.get_total_counts()


# Each is (function, number of full-size operands, number of parameters).
ROW_NORMS = [
    (lambda x, w, b: warpnorm.layer_norm(x, WIDTH, w, b), 1, 2),
    (lambda x: warpnorm.layer_norm(x, WIDTH), 1, 0),
    (lambda x, w: warpnorm.rms_norm(x, WIDTH, w, weight_offset=1.0), 1, 1),
    (lambda x, r, w, b: warpnorm.add_layer_norm(x, r, WIDTH, w, b), 2, 2),
    (lambda x, r, w: warpnorm.add_rms_norm(x, r, WIDTH, w), 2, 1),
    (lambda x, r, w: warpnorm.add_rms_norm(x, r, WIDTH, w)[0], 2, 1),
    (lambda x, w: warpnorm.add_layer_norm(x, None, WIDTH, w), 1, 1),
    (lambda x, z, w: warpnorm.gated_rms_norm(x, z, WIDTH, w, gate_first=True), 2, 1),
    (lambda x, s, w, b: warpnorm.modulated_layer_norm(x, s, None, w, b), 2, 2),
    (lambda x, r, w, g: warpnorm.add_rms_norm(x, r, WIDTH, w, branch_scale=g), 2, 2),
    (lambda x, r, s: warpnorm.add_modulated_rms_norm(x, r, s), 3, 0),
]
ACTIVATIONS = [
    (warpnorm.relu, 1, 0),
    (warpnorm.gelu, 1, 0),
    (lambda x, b: warpnorm.activation(x, "silu", b), 1, 1),
    (warpnorm.swiglu, 2, 0),
    (warpnorm.geglu, 2, 0),
    (partial(warpnorm.gated_activation, kind="sigmoid", limit=1.0, up_offset=1.0), 2, 0),
]


def operands(tensors, parameters, placement, parameter_placement=None):
    shared = (WIDTH, parameter_placement or Replicate())
    return [(SHAPE, placement)] * tensors + [shared] * parameters


@scenario
def batch_and_sequence_shards_need_no_communication(mesh):
    for function, tensors, parameters in ROW_NORMS + ACTIVATIONS:
        for placement in (BATCH, SEQUENCE):
            outputs, grads, collectives = compare(
                mesh, function, *operands(tensors, parameters, placement)
            )
            assert collectives == 0
            assert all(x.placements == (placement,) for x in outputs + grads[:tensors])
            assert all(x.placements == (Partial(),) for x in grads[tensors:])


@scenario
def trainable_parameters_serve_for_inference(mesh):
    x, weight = torch.randn(SHAPE), torch.randn(WIDTH)
    expected = warpnorm.rms_norm(x, WIDTH, weight)
    for placement in (Replicate(), Shard(0)):
        parts = distribute(x, mesh, SEQUENCE), distribute(weight, mesh, placement).requires_grad_()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                output = warpnorm.rms_norm(parts[0], WIDTH, parts[1])
                assert_close(output.full_tensor(), expected)


@scenario
def activations_keep_feature_shards(mesh):
    for function, tensors, parameters in ACTIVATIONS:
        outputs, grads, collectives = compare(
            mesh, function, *operands(tensors, parameters, FEATURES, Shard(0))
        )
        assert collectives == 0
        assert outputs[0].placements == (FEATURES,)
        assert all(x.placements == (Shard(0),) for x in grads[tensors:])


@scenario
def packed_halves_are_gathered_only_when_features_are_sharded(mesh):
    assert compare(mesh, warpnorm.swiglu, ((3, 5, 8), SEQUENCE))[2] == 0
    assert compare(mesh, warpnorm.swiglu, ((3, 5, 8), FEATURES))[2] > 0
    interleaved = partial(warpnorm.gated_activation, kind="silu", interleaved=True)
    assert compare(mesh, interleaved, ((3, 5, 6), SEQUENCE))[2] == 0
    compare(mesh, interleaved, ((3, 5, 6), FEATURES))  # The shards part a gate from its up.


@scenario
def the_groups_of_a_gated_norm_stay_whole(mesh):
    def norm(x, gate, weight, groups=4):
        return warpnorm.gated_rms_norm(x, gate, (12,), weight, groups=groups)

    shape = (3, 5, 12)
    assert compare(mesh, norm, *[(shape, SEQUENCE)] * 2, ((12,), Replicate()))[2] == 0
    by_features = *[(shape, FEATURES)] * 2, ((12,), Shard(0))
    assert compare(mesh, norm, *by_features)[2] == 0
    with pytest.raises(RuntimeError, match=r"redistribut(e|ion)"):
        compare(mesh, partial(norm, groups=3), *by_features)


@scenario
def a_modulation_is_divided_only_where_it_is_not_broadcast(mesh):
    sample, vector = (3, 1, 7), (WIDTH, Replicate())
    for norm in (warpnorm.modulated_layer_norm, warpnorm.modulated_rms_norm):
        for placement, scale, shift, of_gradients in [
            (BATCH, (sample, BATCH), (sample, BATCH), [BATCH, BATCH]),
            (BATCH, (sample, BATCH), vector, [BATCH, Partial()]),
            (SEQUENCE, (sample, Replicate()), (SHAPE, SEQUENCE), [Partial(), SEQUENCE]),
            (SEQUENCE, ((5, 7), Shard(0)), vector, [Shard(0), Partial()]),
        ]:
            (output,), grads, collectives = compare(mesh, norm, (SHAPE, placement), scale, shift)
            assert (output.placements, collectives) == ((placement,), 0)
            assert [grad.placements[0] for grad in grads[1:]] == of_gradients
        for placement, other in product((BATCH, SEQUENCE, FEATURES, Replicate()), repeat=2):
            compare(mesh, norm, (SHAPE, placement), (sample, other), (sample, Partial()))


@scenario
def a_branch_scale_is_divided_only_where_it_is_not_broadcast(mesh):
    def norm(x, residual, branch_scale, scale):
        return warpnorm.add_modulated_layer_norm(x, residual, scale, branch_scale=branch_scale)

    for placement, branch_scale in [
        (BATCH, ((3, 1, 7), BATCH)),
        (BATCH, ((3, 1, 1), BATCH)),
        (SEQUENCE, ((3, 1, 1), Replicate())),
        (SEQUENCE, ((), Replicate())),
    ]:
        stream = SHAPE, placement
        assert compare(mesh, norm, stream, stream, branch_scale, (WIDTH, Replicate()))[2] == 0


@scenario
def rotary_embedding_divides_by_batch_heads_or_tokens(mesh):
    shape, angles, whole = (3, 5, 7, 6), (7, 4), Replicate()
    cos, sin = torch.randn(2, *angles)

    def with_fixed_angles(x):
        tables = (distribute(t, mesh, whole) if isinstance(x, DTensor) else t for t in (cos, sin))
        return warpnorm.rotary(x, *tables, interleaved=True)

    for placement, of_angles, of_weight in [
        (Shard(0), Partial(), Partial()),
        (Shard(1), Partial(), Shard(0)),
        (Shard(2), Shard(0), Partial()),
    ]:
        others = (angles, whole), (angles, whole), ((5, 1, 6), whole)
        (output,), grads, collectives = compare(
            mesh, warpnorm.rotary_rms_norm, (shape, placement), *others
        )
        assert (output.placements, collectives) == ((placement,), 0)
        assert [x.placements[0] for x in grads] == [placement, of_angles, of_angles, of_weight]
        assert compare(mesh, with_fixed_angles, (shape, placement))[1][0].placements == (placement,)
    compare(mesh, warpnorm.rotary, (shape, Shard(3)), (angles, Shard(1)), (angles, whole))


@scenario
def dropout_differs_between_shards_and_agrees_between_replicas(mesh):
    def dropped(placement):
        x = distribute(torch.ones(4, 6, 64), mesh, placement).requires_grad_()
        ones = torch.ones_like(x)
        with CommDebugMode() as communication:
            normed, summed = warpnorm.add_rms_norm(x, None, (64,), dropout=0.5)
            (grad,) = torch.autograd.grad(summed, x, ones)
        assert placement == Replicate() or communication.get_total_counts() == 0
        assert_close(grad.full_tensor(), summed.full_tensor())
        assert_close(normed.full_tensor(), warpnorm.rms_norm(summed.full_tensor(), (64,)))
        parts = [torch.empty_like(summed.to_local()) for _ in range(WORLD)]
        dist.all_gather(parts, summed.to_local().detach())
        return parts

    for seed in (0, mesh.get_rank()):
        torch.manual_seed(seed)
        for placement in (BATCH, SEQUENCE):
            assert 0.4 < torch.eq(*dropped(placement)).float().mean() < 0.6
        assert torch.equal(*dropped(Replicate()))


@scenario
def quantised_rows_stay_where_they_lie(mesh):
    def quantise(x, residual, weight):
        return warpnorm.quantized_rms_norm(x, WIDTH, weight, residual=residual, dtype=torch.int8)

    whole = torch.randn(SHAPE), torch.randn(SHAPE), torch.randn(WIDTH)
    for placement in (BATCH, SEQUENCE, FEATURES):
        placements = (placement, placement, Replicate())
        parts = [distribute(x, mesh, p) for x, p in zip(whole, placements, strict=True)]
        with CommDebugMode() as communication:
            results = quantise(*parts)
        assert (communication.get_total_counts() > 0) == (placement == FEATURES)
        assert_close([x.full_tensor() for x in results], list(quantise(*whole)), rtol=0, atol=0)


@scenario
def other_placements_are_redistributed(mesh):
    for function, tensors, parameters in ROW_NORMS + ACTIVATIONS:
        for placement in (FEATURES, Partial(), Replicate()):
            compare(mesh, function, *operands(tensors, parameters, placement))
        compare(mesh, function, *operands(tensors, parameters, BATCH, Shard(0)))
        for grad in (SEQUENCE, FEATURES, Partial(), Replicate()):
            compare(mesh, function, *operands(tensors, parameters, BATCH), grad=grad)
        if tensors == 2:
            for first, second in [(BATCH, SEQUENCE), (Partial(), SEQUENCE), (Replicate(), BATCH)]:
                mixed = [(SHAPE, first), *operands(1, parameters, second)]
                compare(mesh, function, *mixed)


@scenario
def a_norm_over_several_dimensions_gathers_each_of_them(mesh):
    def norm(x, weight):
        return warpnorm.layer_norm(x, SHAPE[1:], weight)

    assert compare(mesh, norm, (SHAPE, BATCH), (SHAPE[1:], Replicate()))[2] == 0
    compare(mesh, norm, (SHAPE, SEQUENCE), (SHAPE[1:], Shard(1)))


@scenario
def a_rank_may_hold_no_rows(mesh):
    for function, tensors, parameters in ROW_NORMS + ACTIVATIONS:
        rows = [((1, *WIDTH), BATCH)] * tensors
        compare(mesh, function, *rows, *operands(0, parameters, None))


@scenario
def each_dimension_of_a_mesh_is_treated_alone(_):
    replicated = (WIDTH, Replicate(), Replicate())
    for sizes in [(WORLD, 1), (1, WORLD)]:
        mesh = init_device_mesh("cpu", sizes)
        for function, tensors, parameters in ROW_NORMS + ACTIVATIONS:
            for placements in [(BATCH, SEQUENCE), (BATCH, FEATURES)]:
                sharded = [(SHAPE, *placements)] * tensors
                compare(mesh, function, *sharded, *[replicated] * parameters)


@scenario
def results_keep_their_strides_and_types(mesh):
    whole = torch.randn(4, 6, 8).bfloat16().transpose(0, 1)
    sharded = distribute(whole.transpose(0, 1), mesh, BATCH).transpose(0, 1)
    for function in (
        warpnorm.silu,
        partial(warpnorm.rms_norm, normalized_shape=(8,), out_dtype=torch.float32),
    ):
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                got, want = function(sharded), function(whole)
            assert got.stride() == want.stride()
            assert_close(got.full_tensor(), want, rtol=0, atol=0)


@scenario
def channel_norms_keep_batch_shards_unless_they_reduce_over_them(mesh):
    channels = ((6,), Replicate())
    for function, across_samples in [
        (lambda x, w, b: warpnorm.group_norm(x, 3, w, b), False),
        (lambda x, w, b: warpnorm.instance_norm(x, weight=w, bias=b, activation="silu"), False),
        (lambda x, w, b: warpnorm.batch_norm(x, None, None, w, b, training=True), True),
    ]:
        for placement in (BATCH, Shard(1), Shard(2), Partial()):
            *_, collectives = compare(mesh, function, ((3, 6, 5), placement), channels, channels)
            assert (collectives > 0) == (across_samples or placement != BATCH)


@scenario
def channels_first_norms_keep_every_shard_but_the_channels(mesh):
    for norm, parameters in [
        (warpnorm.channels_first_layer_norm, 2),
        (warpnorm.channels_first_rms_norm, 1),
    ]:
        channels = [((6,), Replicate())] * parameters
        for placement in (BATCH, Shard(1), Shard(2), Shard(3), Partial()):
            *_, collectives = compare(mesh, norm, ((3, 6, 5, 3), placement), *channels)
            assert (collectives > 0) == (placement in (Shard(1), Partial()))


@scenario
def a_batch_norm_s_residual_may_lie_anywhere(mesh):
    def norm(x, residual):
        return warpnorm.batch_norm(
            x, None, None, training=True, activation="silu", residual=residual
        )

    for placement in (BATCH, Shard(2), Replicate()):
        compare(mesh, norm, ((3, 6, 5), BATCH), ((3, 6, 5), placement))


@scenario
def weight_norm_takes_sharded_weights(mesh):
    for placement in (Shard(0), Shard(1)):
        compare(mesh, warpnorm.weight_norm, ((4, 6), placement), ((4, 1), Shard(0)))


@scenario
def running_statistics_cover_the_whole_batch_and_must_be_replicated(mesh):
    whole = torch.randn(3, 6, 5)
    x = distribute(whole, mesh, BATCH)
    for norm in (partial(warpnorm.batch_norm, training=True), warpnorm.instance_norm):
        expected = torch.zeros(6), torch.ones(6)
        running = [distribute(tensor.clone(), mesh, Replicate()) for tensor in expected]
        sharded = distribute(torch.ones(6), mesh, Shard(0))
        with pytest.raises(RuntimeError, match="running_var must be replicated"):
            norm(x, running[0], sharded)
        norm(x, *running)
        norm(whole, *expected)
        assert_close([tensor.to_local() for tensor in running], expected)
    got = warpnorm.batch_norm(x, *running)
    assert_close(got.full_tensor(), warpnorm.batch_norm(whole, *expected))


@scenario
def plain_tensors_and_other_meshes_are_refused(mesh):
    x = distribute(torch.randn(SHAPE), mesh, BATCH)
    with pytest.raises(RuntimeError, match="input is a DTensor but weight is a plain tensor"):
        warpnorm.rms_norm(x, WIDTH, torch.ones(WIDTH))
    elsewhere = distribute_tensor(torch.ones(WIDTH), init_device_mesh("cpu", (1, WORLD)))
    with pytest.raises(RuntimeError, match="but weight is on DeviceMesh"):
        warpnorm.rms_norm(x, WIDTH, elsewhere)


@scenario
def a_rank_outside_the_mesh_gets_an_empty_part(mesh):
    first_rank, whole = DeviceMesh("cpu", [0]), torch.randn(SHAPE)
    got = warpnorm.rms_norm(distribute(whole, first_rank, BATCH), WIDTH)
    assert got.shape == SHAPE
    want = torch.empty(0) if mesh.get_rank() else warpnorm.rms_norm(whole, WIDTH)
    assert_close(got.to_local(), want)


@scenario
def second_derivatives_are_right(mesh):
    def gradient(x, weight):
        loss = warpnorm.silu(warpnorm.rms_norm(x, WIDTH, weight)).sum()
        return torch.autograd.grad(loss, x, create_graph=True)

    compare(mesh, gradient, *operands(1, 1, SEQUENCE))


@scenario
def compiled_functions_take_dtensors(mesh):
    def block(x, residual, weight):
        normed, summed = warpnorm.add_rms_norm(x, residual, WIDTH, weight)
        return warpnorm.swiglu(normed, summed)

    # Not through compare(): nothing compiles under its CommDebugMode.
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=False)
    whole = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 7), (2, 4, 7), WIDTH)]
    parts = [
        distribute(tensor.detach(), mesh, placement).requires_grad_()
        for tensor, placement in zip(whole, (SEQUENCE, Replicate(), Replicate()), strict=True)
    ]
    got, want = compiled(*parts), block(*whole)
    assert got.placements == (SEQUENCE,)
    assert_close(got.full_tensor(), want)
    grads = torch.autograd.grad(got.full_tensor().sum(), parts)
    assert_close([x.full_tensor() for x in grads], list(torch.autograd.grad(want.sum(), whole)))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.group_norm = warpnorm.nn.GroupNorm(2, 6, activation="silu")
        self.first_norm = warpnorm.nn.LayerNorm(16)
        self.feed_forward = warpnorm.nn.SwiGLU(16, 24)
        self.last_norm = warpnorm.nn.RMSNorm(16)
        self.head = warpnorm.nn.weight_norm(torch.nn.Linear(16, 3))

    def forward(self, x):
        x = self.group_norm(x)
        normed, _ = self.last_norm(self.feed_forward(self.first_norm(x)), x)
        return self.head(normed)


def train(model, batches):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in batches:
        optimiser.zero_grad()
        model(batch).sin().mean().backward()
        optimiser.step()


def assert_same_parameters(parallel, single):
    for got, want in zip(parallel.parameters(), single.parameters(), strict=True):
        assert_close(got.full_tensor() if isinstance(got, DTensor) else got, want)


def compare_data_parallel_training(mesh, wrap):
    single, batches = Model(), torch.randn(3, 4, 6, 16)
    parallel = wrap(copy.deepcopy(single))
    train(single, batches)
    train(parallel, batches.chunk(WORLD, dim=1)[mesh.get_rank()])
    assert_same_parameters(parallel, single)


@scenario
def ddp_training_matches_one_process(mesh):
    compare_data_parallel_training(mesh, DistributedDataParallel)


@scenario
def fsdp2_training_matches_one_process(mesh):
    def shard(model):
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh)
        return model

    compare_data_parallel_training(mesh, shard)


class StockBlock(torch.nn.Module):
    """It ends on its norm, so the next block reads the output after FSDP has freed the weight."""

    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(16, 24), torch.nn.Linear(24, 16)
        self.act, self.norm = torch.nn.GELU(), torch.nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(x + self.down(self.act(self.up(x))))


class StockModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = StockBlock(), StockBlock(), torch.nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.second(self.first(x)))


def shard_blocks(model, mesh):
    for module in (model.first, model.second, model):
        fully_shard(module, mesh=mesh)
    return model


def split_by_ddp(model):
    """torch.compile cuts the graph at each bucket of gradients."""
    return DistributedDataParallel(model, bucket_cap_mb=0.002)


def fused_ops_in(function):
    return {name for name in ops_run(function) if name.startswith("warpnorm::")}


@mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024)
def fused_training_matches_one_process(mesh, wrap, how, recompute):
    torch.compiler.reset()
    single, batches = StockModel(), torch.randn(3, 4, 6, 16)
    parallel = copy.deepcopy(single)
    if how == "patch":
        warpnorm.patch(parallel, recompute=recompute)
    parallel = split_by_ddp(parallel) if wrap == "ddp" else shard_blocks(parallel, mesh)
    if how == "backend":
        parallel.compile(backend="warpnorm", options={"recompute": recompute})
    train(single, batches)
    train(parallel, batches.chunk(WORLD, dim=1)[mesh.get_rank()])
    assert_same_parameters(parallel, single)
    loss = parallel(batches[0]).sum()
    in_backward = fused_ops_in(loss.backward)
    assert "warpnorm::_fused_gradients" in in_backward
    assert ("warpnorm::_fused" in in_backward) == recompute


for wrap, how, recompute in product(("ddp", "fsdp2"), ("patch", "backend"), (False, True)):
    SCENARIOS[f"{wrap}_with_{how}{'_and_recompute' * recompute}_matches_one_process"] = partial(
        fused_training_matches_one_process, wrap=wrap, how=how, recompute=recompute
    )


class LanguageModel(torch.nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.embedding, self.block = torch.nn.Embedding(12, 16), StockBlock()
        self.head = torch.nn.Linear(16, 12, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.block(self.embedding(tokens))) / 4
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens.roll(1, 1)), logits


def fused_loss_matches_one_process(mesh, wrap, logits):
    single, batches = LanguageModel(tied=wrap != "fsdp2_head"), torch.randint(12, (3, 4, 6))
    parallel = copy.deepcopy(single)
    warpnorm.patch(parallel, recompute=True, logits=logits)
    if wrap == "ddp":
        parallel = DistributedDataParallel(parallel, find_unused_parameters=True)
    else:
        for module in (parallel.block, *[parallel.head] * (wrap == "fsdp2_head"), parallel):
            fully_shard(module, mesh=mesh)
    for model, own in ((single, batches), (parallel, batches.chunk(WORLD, 1)[mesh.get_rank()])):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in own:
            model(batch)[0].backward()
            optimiser.step()
    assert_same_parameters(parallel, single)
    assert (parallel(batches[0])[1] is None) != logits
    ops = fused_ops_in(lambda: parallel(batches[0]))
    assert f"warpnorm::{'' if logits or wrap == 'fsdp2_head' else 'linear_'}cross_entropy" in ops


for wrap, logits in product(("ddp", "fsdp2", "fsdp2_head"), (True, False)):
    SCENARIOS[f"{wrap}_with_a_fused_loss{'' if logits else '_and_no_logits'}"] = partial(
        fused_loss_matches_one_process, wrap=wrap, logits=logits
    )


@scenario
def unpatching_one_sharded_model_leaves_another_fused(mesh):
    first, second = StockModel(), StockModel()
    warpnorm.patch(first)
    for model in (first, second):
        shard_blocks(model, mesh)
    warpnorm.patch(second)  # Its parameters are DTensors now, and plain within a call.
    warpnorm.unpatch(first)
    x = torch.randn(2, 16)
    assert not fused_ops_in(lambda: first(x))
    assert "warpnorm::_fused" in fused_ops_in(lambda: second(x))


@scenario
def tensor_and_sequence_parallel_training_matches_one_process(mesh):
    linear = torch.nn.Linear
    single = torch.nn.Sequential(
        warpnorm.nn.RMSNorm(16), linear(16, 24), warpnorm.nn.GELU(), linear(24, 16)
    )
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=SEQUENCE, use_local_output=False),
        "3": RowwiseParallel(),
    }
    parallel = parallelize_module(copy.deepcopy(single), mesh, plan)
    batches = torch.randn(3, 4, 6, 16)
    train(single, batches)
    train(parallel, batches.chunk(WORLD, dim=2)[mesh.get_rank()])
    assert_same_parameters(parallel, single)


@scenario
def losses_have_the_global_mean_under_any_sharding(mesh):
    target = torch.tensor([3, -100, -100, 0, 6])  # The ranks count unlike numbers of rows.

    def with_target(function, placement, **options):
        def call(input, *head):
            labels = distribute(target, mesh, placement) if isinstance(input, DTensor) else target
            return function(input, *head[:1], labels, *head[1:], **options)

        return call

    everywhere = Replicate()
    for reduction in ("mean", "none"):
        for logits, labels in ((Shard(0), Shard(0)), (Shard(1), everywhere), (Partial(), Shard(0))):
            loss = with_target(warpnorm.cross_entropy, labels, reduction=reduction, softcap=2.0)
            (result,), (grad,), _ = compare(mesh, loss, ((5, 7), logits))
            assert reduction == "none" or result.placements == (everywhere,)
            assert logits != Shard(0) or grad.placements == (Shard(0),)
        for rows, classes in ((Shard(0), everywhere), (Shard(0), Shard(0)), (everywhere, Shard(0))):
            loss = with_target(warpnorm.linear_cross_entropy, rows, reduction=reduction)
            compare(mesh, loss, ((5, 3), rows), ((7, 3), classes), ((7,), classes))


def run_all(rank, folder):
    """Writes each scenario's traceback, or null if it passed, to `folder`/<rank>.json."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=WORLD,
        timeout=timedelta(minutes=5),
    )
    mesh = init_device_mesh("cpu", (WORLD,))
    failures = dict.fromkeys(SCENARIOS)
    for name, function in SCENARIOS.items():
        torch.manual_seed(0)
        try:
            function(mesh)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()
