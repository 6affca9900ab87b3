"""A timm model trains as stock's does, with timm's own optimiser groups and moving average."""

import copy

import pytest
import torch
import torch.nn.functional as F
from model_support import assert_all_near, randomised

import warpnorm
from probes import ops_run

timm = pytest.importorskip("timm")
pytest.importorskip("timm.optim")
pytestmark = pytest.mark.usefixtures("fresh_compiler")

MODELS = {
    "test_efficientnet": ({}, "warpnorm::batch_norm", "aten::native_batch_norm"),
    "test_convnext": ({}, "warpnorm::layer_norm", "aten::native_layer_norm"),
    "test_vit": ({"img_size": 32}, "warpnorm::layer_norm", "aten::native_layer_norm"),
}


def trained(model):
    """The weights and statistics of the model and of its average, and the ops of the last step."""
    torch.manual_seed(0)
    optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.01, weight_decay=0.1)
    average = timm.utils.ModelEmaV3(model, decay=0.5)

    def step():
        images = torch.randn(4, 3, 32, 32).double().contiguous(memory_format=torch.channels_last)
        optimizer.zero_grad()
        F.cross_entropy(model(images), torch.arange(4)).backward()
        optimizer.step()
        average.update(model)

    step()
    ops = ops_run(step)
    return [x.double() for each in (model, average) for x in each.state_dict().values()], ops


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_training_gives_stocks_weights_on_the_fused_ops(name, compiles):
    settings, fused_op, stock_op = MODELS[name]
    stock = timm.create_model(name, num_classes=4, drop_path_rate=0.2, **settings)
    stock = randomised(stock).double().to(memory_format=torch.channels_last)
    warpnorm.patch(model := copy.deepcopy(stock), recompute=True)
    if compiles:
        model.compile(backend="warpnorm")
    (expected, _), (got, ops) = trained(stock), trained(model)
    assert_all_near(got, expected, 1e-9)
    assert fused_op in ops and stock_op not in ops
