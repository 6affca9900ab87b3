"""Every function and module survives torch.export, AOTInductor and both ONNX exporters."""

import copy
import sys

import pytest
import torch
from torch.testing import assert_close

import probes
import warpnorm
from building import run
from op_table import OP, rows
from shipping import MODULES, VARIANTS, EveryFunction, Everything

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def test_the_packed_model_leaves_nothing_out():
    assert set(MODULES) == set(warpnorm.nn.__all__)
    assert {op.function for op in VARIANTS} == set(warpnorm.functional.__all__)


def export(model, **options):
    inputs = model.inputs(3)
    shapes = [{0: torch.export.Dim("batch")}] * len(inputs)
    return torch.export.export(copy.deepcopy(model), inputs, dynamic_shapes=shapes, **options)


def test_strict_export_with_a_dynamic_batch():
    model = Everything()
    exported, inputs = export(model, strict=True).module(), model.inputs(5)
    assert_close(exported(*inputs), model(*inputs), rtol=0, atol=0)


def test_an_aotinductor_package_runs_the_fused_ops_at_any_batch_size(tmp_path):
    model, path = Everything(), str(tmp_path / "model.pt2")
    options = {"aot_inductor.compile_wrapper_opt_level": "O0"}
    torch._inductor.aoti_compile_and_package(
        export(model), package_path=path, inductor_configs=options
    )
    loaded = torch._inductor.aoti_load_package(path)
    for inputs in map(model.inputs, (5, 1)):
        assert_close(loaded(*inputs), model(*inputs), **CLOSE)
    assert "warpnorm::_fused" in probes.ops_run(lambda: loaded(*inputs))


def assert_same_in_onnx_runtime(path, model, **tolerance):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session, inputs = runtime.InferenceSession(path), model.inputs(5)
    feed = {arg.name: x.numpy() for arg, x in zip(session.get_inputs(), inputs, strict=True)}
    got = [torch.from_numpy(x) for x in session.run(None, feed)]
    for have, want in zip(got, model(*inputs), strict=True):
        if want.dtype == torch.int8:  # Next to a tie, either neighbour is right.
            assert_close(have, want, rtol=0, atol=1)
            assert (have != want).float().mean() < 0.01
        else:
            assert_close(have, want, **tolerance)


def export_by_tracing(model, path):
    inputs = model.inputs(3)
    names = [f"input{i}" for i in range(len(inputs))]
    axes = {name: {0: "batch"} for name in names}
    torch.onnx.export(
        copy.deepcopy(model), inputs, path, dynamo=False, input_names=names, dynamic_axes=axes
    )


def export_the_module(model, path):
    inputs = model.inputs(3)
    shapes = [{0: "batch"}] * len(inputs)
    torch.onnx.export(copy.deepcopy(model), inputs, path, dynamo=True, dynamic_shapes=shapes)


def export_its_program(model, path):
    torch.onnx.export(export(model), (), path, dynamo=True)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("exporter", [export_by_tracing, export_the_module])
def test_onnx_runtime_gives_the_same_values(tmp_path, exporter):
    pytest.importorskip("onnxscript")
    model = Everything().eval()
    exporter(model, tmp_path / "model.onnx")
    assert_same_in_onnx_runtime(tmp_path / "model.onnx", model, **CLOSE)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("exporter", [export_by_tracing, export_its_program])
def test_onnx_keeps_half_types_and_computes_in_fp32(tmp_path, exporter):
    pytest.importorskip("onnxscript")
    ops = [
        *rows("add_layer_norm", "group_norm_silu", "batch_norm_eval", "swiglu"),
        *rows("gated_rms_norm", "modulated_layer_norm", "channels_first_rms_norm"),
        OP["rms_norm"].using(out_dtype=torch.float32, weight_offset=1.0),
    ]
    model = EveryFunction(ops, torch.float16)
    exporter(model, tmp_path / "model.onnx")
    assert_same_in_onnx_runtime(tmp_path / "model.onnx", model, rtol=2e-3, atol=2e-3)


class DropsAndQuantises(torch.nn.Module):
    def forward(self, x):
        _, half = warpnorm.add_rms_norm(x, None, (64,), dropout=0.5)
        _, none = warpnorm.add_layer_norm(x, x, (64,), dropout=1.0)
        q, scale = warpnorm.quantized_rms_norm(x, (64,))
        return half, none, q.float(), scale

    def inputs(self, batch):
        return (torch.randn(batch, 16, 64),)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("exporter", [export_by_tracing, export_the_module])
def test_onnx_keeps_dropout_and_fp8(tmp_path, exporter):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    model = DropsAndQuantises().eval()
    exporter(model, tmp_path / "model.onnx")
    session, (x,) = runtime.InferenceSession(tmp_path / "model.onnx"), model.inputs(5)
    x[0, 0] = 0
    outputs = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    half, none, q, scale = map(torch.from_numpy, outputs)
    assert 0.45 < (half != 0).float().mean() < 0.55
    assert_close(half, 2 * x * (half != 0))
    assert_close(none, x)
    *_, want_q, want_scale = model(x)
    assert (q != want_q).float().mean() < 0.01
    assert (scale > 0).all()
    assert_close(scale, want_scale)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_gets_standard_norms_and_folds_a_batch_norm(tmp_path, dynamo):
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("onnxscript")
    norms = warpnorm.nn.BatchNorm2d(4, activation="relu"), warpnorm.nn.LayerNorm(5)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), *norms).eval()
    torch.onnx.export(model, (torch.randn(2, 3, 5, 5),), tmp_path / "model.onnx", dynamo=dynamo)
    operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert operators == ["Conv", "Relu", "LayerNormalization"]


class SmallEps(torch.nn.Module):
    """Each spelling of an RMS, with an eps that the exporter's optimiser would take for zero."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(8, eps=1e-8)
        torch.nn.init.normal_(self.norm.weight)
        warpnorm.patch(self.norm)

    def forward(self, x):
        return (
            self.norm(x),
            warpnorm.gated_rms_norm(x, x + 1, (8,), eps=1e-12, groups=2),
            warpnorm.modulated_rms_norm(x, x, eps=1e-9),
            warpnorm.channels_first_rms_norm(x, eps=1e-8),
            warpnorm.rms_norm(x.double(), (8,)),
        )

    def inputs(self, batch):
        return (torch.randn(batch, 2, 8) * torch.arange(batch).view(-1, 1, 1) * 1e-4,)


@pytest.mark.parametrize("opset", [18, 23])
def test_onnx_keeps_a_small_eps_and_uses_the_standard_rms_norm(tmp_path, opset):
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("onnxscript")
    model, path = SmallEps().eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, model.inputs(5), path, dynamo=True, opset_version=opset)
    assert_same_in_onnx_runtime(path, model, **CLOSE)
    operators = [node.op_type for node in onnx.load(path).graph.node]
    assert operators.count("RMSNormalization") == (3 if opset == 23 else 0)


def test_dynamic_quantisation_reaches_the_projections_of_a_block():
    block, x = warpnorm.nn.SwiGLU(16), torch.randn(4, 16)
    quantised = torch.ao.quantization.quantize_dynamic(block, {torch.nn.Linear})
    assert quantised.gate_proj.weight().is_quantized
    assert_close(quantised(x), block(x), rtol=0, atol=0.03)


def test_importing_warpnorm_imports_no_exporter_or_compiler():
    ask = "import sys, warpnorm; print({'onnx', 'torch.onnx', 'torch._dynamo'} & set(sys.modules))"
    assert run(sys.executable, "-c", ask).splitlines()[-1] == "set()"
