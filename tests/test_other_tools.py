"""Tools that find norms by their type neither miss one of warpnorm's, nor drop what it adds."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import probes
from warpnorm import nn


def encoder_layer(norm, **options):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, **options)
    layer.norm1, layer.norm2 = norm(), norm()
    return layer.eval()


def offset_afterwards():
    norm = nn.LayerNorm(8)
    norm.weight_offset = 1.0
    return norm


def pickled_without_its_hook():
    norm = nn.LayerNorm(8, weight_offset=1.0)
    norm._forward_pre_hooks.clear()
    return pickle.loads(pickle.dumps(norm))


@pytest.mark.parametrize(
    "norm",
    [partial(nn.LayerNorm, 8, weight_offset=1.0), offset_afterwards, pickled_without_its_hook],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_evaluates_as_it_trains(norm):
    layer, x = encoder_layer(norm), torch.randn(2, 3, 8)
    encoder = torch.nn.TransformerEncoder(layer, 2).eval()
    padding = torch.tensor([[False, False, True], [False, False, False]])

    def results():
        return layer(x), encoder(x, src_key_padding_mask=padding)[~padding]

    expected = results()
    with torch.no_grad():
        assert_close(results(), expected)


def test_an_encoder_keeps_its_fast_path_for_a_norm_that_adds_nothing():
    layer, x = encoder_layer(offset_afterwards), torch.randn(2, 3, 8)
    layer.norm1.weight_offset = layer.norm2.weight_offset = 0.0
    with torch.no_grad():
        assert "aten::_transformer_encoder_layer_fwd" in probes.ops_run(lambda: layer(x))


def sharing_statistics(norm):
    """As the tools that freeze a BatchNorm do."""
    frozen = torch.nn.Module()
    frozen.register_buffer("running_mean", norm.running_mean.data)
    return frozen


def copying_into(new):
    return lambda norm: (new.load_state_dict(norm.state_dict()), new)[1]


def trained(norm):
    torch.nn.init.normal_(norm.weight)
    return norm


def activated():
    return nn.BatchNorm2d(4, activation="relu")


@pytest.mark.parametrize(
    ("make", "rebuild", "addition"),
    [
        (activated, sharing_statistics, "activation='relu'"),
        (activated, torch.nn.Identity, "activation='relu'"),
        (
            lambda: torch.nn.SyncBatchNorm.convert_sync_batchnorm(activated()),
            sharing_statistics,
            "activation='relu'",
        ),
        (
            lambda: trained(nn.GroupNorm(2, 4, activation="silu")),
            copying_into(torch.nn.GroupNorm(2, 4)),
            "activation='silu'",
        ),
        (
            lambda: nn.LayerNorm(4, weight_offset=1.0),
            copying_into(torch.nn.LayerNorm(4)),
            "weight_offset=1.0",
        ),
        (
            lambda: trained(nn.ChannelsFirstLayerNorm(4)),
            copying_into(torch.nn.LayerNorm(4)),
            "dimension 1",
        ),
        (lambda: trained(nn.GatedRMSNorm(4)), copying_into(torch.nn.RMSNorm(4)), "a gate"),
    ],
)
def test_a_rebuilt_norm_that_would_drop_an_addition_is_refused(make, rebuild, addition):
    model = torch.nn.Sequential(norm := make())
    with pytest.raises(ValueError, match=addition):
        model[0] = rebuild(norm)
    assert model[0] is norm


@pytest.mark.parametrize(
    "replace",
    [
        lambda norm: torch.nn.BatchNorm2d(4),
        lambda norm: torch.nn.ReLU(),
        lambda norm: torch.nn.Sequential(sharing_statistics(norm), torch.nn.ReLU()),
        lambda norm: sharing_statistics((setattr(norm, "activation", None), norm)[1]),
        copy.deepcopy,
        torch.nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
def test_any_other_replacement_goes_through(replace):
    model = torch.nn.Sequential(activated())
    model[0] = new = replace(model[0])
    assert model[0] is new


def test_timm_freezes_a_batch_norm_only_if_it_has_no_activation():
    utils = pytest.importorskip("timm.utils")
    model, x = torch.nn.Sequential(nn.BatchNorm2d(4), activated()).eval(), torch.randn(2, 4, 3, 3)
    expected = model(x)
    with pytest.raises(ValueError, match="activation='relu'"):
        utils.freeze(model)
    assert not isinstance(model[0], nn.BatchNorm2d)
    assert_close(model(x), expected)


def test_a_filter_for_torchs_norms_spares_ours_weight_decay():
    utils = pytest.importorskip("transformers.trainer_pt_utils")
    norms = nn.ChannelsFirstLayerNorm(4), nn.ChannelsFirstRMSNorm(4), nn.GatedRMSNorm(4)
    model = torch.nn.Sequential(torch.nn.PReLU(), *norms)
    assert utils.get_parameter_names(model, [torch.nn.LayerNorm, torch.nn.RMSNorm]) == ["0.weight"]
    assert "1.weight" not in utils.get_parameter_names(model, [torch.nn.LayerNorm])
