"""A language model and an image model, fused, match stock on every kind of kernel.

The tests with real weights and real input need `-m download`.
"""

import copy

import pytest
import torch
import transformers
from model_support import assert_all_near, assert_near, randomised
from torch import nn

import host_runner
import probes
import warpnorm
from op_table import channels_last

pytestmark = pytest.mark.usefixtures("fresh_compiler")

ROUTES = {"patch": warpnorm.patch, "backend": lambda model: model.compile(backend="warpnorm")}
each_route = pytest.mark.parametrize("route", ROUTES)
each_format = pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
TEXT = "The first computer bug was a moth, which was found in a relay of the Harvard Mark II."
MILITARY_UNIFORM = 652  # Among ImageNet's classes.


def step(model, input, labels):
    """The logits, the gradients of the loss, and the buffers afterwards."""
    output = model(input, labels=labels)
    gradients = torch.autograd.grad(output.loss, list(model.parameters()))
    return output.logits, gradients, list(model.buffers())


def assert_matches_stock(stock, route, input, labels, kernels):
    """Also that the gradients came through at least `kernels` fused ops.

    In fp32, rounding puts one ReLU in a million on the other side of zero, which moves stock's own
    gradients by 0.3%. So those of a model with ReLU are compared in fp64 alone.
    """
    fused, results = copy.deepcopy(stock), []
    ROUTES[route](fused)
    names = probes.ops_called(lambda: results.extend(step(fused, input, labels)))
    ours = [name for name in names if name == "warpnorm::_fused_gradients"]
    assert len(ours) >= kernels
    logits, gradients, buffers = step(stock, input, labels)
    assert_near(results[0], logits)
    torch.testing.assert_close(results[2], buffers)
    if logits.dtype == torch.float64 or not any(isinstance(x, nn.ReLU) for x in stock.modules()):
        assert_all_near(results[1], gradients, 1e-4)
    return results[0]


def smollm2(layers=30):
    name = "HuggingFaceTB/SmolLM2-135M"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, num_hidden_layers=layers
    )
    return model, tokens


def resnet18(size=224, **changes):
    """With a photograph of Grace Hopper in uniform, and its mirror image."""
    from matplotlib import cbook, image

    model = transformers.ResNetForImageClassification.from_pretrained(
        "microsoft/resnet-18", ignore_mismatched_sizes=bool(changes), **changes
    )
    photo = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))) / 255
    photo = (photo - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    photos = torch.stack([photo, photo.flip(1)]).movedim(-1, 1)
    photos = nn.functional.interpolate(photos, (size, size), mode="area")
    return model, photos, torch.full([2], MILITARY_UNIFORM)


@pytest.mark.download
@each_route
def test_smollm2_matches_stock(route, device):
    model, tokens = (each.to(device) for each in smollm2())
    logits = assert_matches_stock(model, route, tokens, tokens, kernels=3 * 30 + 1)
    assert (logits[0, :-1].argmax(-1) == tokens[0, 1:]).sum() >= 5  # It knows English.


@pytest.mark.download
@each_route
@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_resnet18_matches_stock(route, arrange, dtype):
    model, photos, labels = resnet18()
    photos = arrange(photos.to(dtype))
    logits = assert_matches_stock(model.to(dtype), route, photos, labels, kernels=20)
    assert torch.equal(logits.argmax(-1), labels)


@pytest.fixture
def launches():
    """nvcc's code serves the ops, under an H100's plans."""
    if not host_runner.available():
        pytest.skip("the host runner needs g++ and nvcc")
    with host_runner.load().serving(host_runner.H100) as launches:
        yield launches


def passes_over_data(launches, word=""):
    """The launches that read or wrote a full-size tensor, with a kernel that has this word."""
    return sum(word in each.kernel and each.data_bytes > 0 for each in launches)


@pytest.mark.download
@pytest.mark.host_runner
@each_route
def test_two_layers_of_smollm2_match_stock_on_nvcc_s_code(route, launches):
    model, tokens = smollm2(layers=2)
    assert_matches_stock(model, route, tokens, tokens, kernels=3 * 2 + 1)
    assert passes_over_data(launches, "row") >= 2 * 5
    assert passes_over_data(launches, "pointwise") >= 2 * 2


@pytest.mark.download
@pytest.mark.host_runner
@each_route
@each_format
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_three_blocks_of_resnet18_match_stock_on_nvcc_s_code(
    route, arrange, training, activation, launches
):
    """Their maps are 28x28, 14x14 and 7x7. The head, which is narrower, is random."""
    model, photos, labels = resnet18(112, depths=[1, 1, 1], hidden_sizes=[64, 128, 256])
    for module in list(model.modules()):
        if isinstance(getattr(module, "activation", None), nn.ReLU):
            module.activation = activation()
    assert_matches_stock(model.train(training), route, arrange(photos), labels, kernels=9)
    assert passes_over_data(launches) >= 2 * 9


@each_route
def test_a_small_llama_matches_stock(route, device):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = randomised(transformers.LlamaForCausalLM(config)).to(device)
    tokens = torch.randint(50, (2, 9)).to(device)
    assert_matches_stock(model, route, tokens, tokens, kernels=4)


@each_route
@each_format
def test_a_small_resnet_matches_stock(route, arrange, device):
    """In fp64, as a GPU's convolutions would round fp32 to ten bits."""
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic"
    )
    model = randomised(transformers.ResNetForImageClassification(config)).to(device, torch.float64)
    images = arrange(torch.randn(2, 3, 28, 28).to(device, torch.float64))
    assert_matches_stock(model, route, images, torch.arange(2, device=device), kernels=4)
