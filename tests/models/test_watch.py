"""`watch` measures each norm, finds the first NaN or inf, and then disappears."""

import pytest
import torch
from model_support import randomised
from torch import nn
from torch.utils.checkpoint import checkpoint

import warpnorm

WIDTH = 32


class Apply(nn.Module):
    def __init__(self, function, *children):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(children)

    def forward(self, x):
        return self.function(x, *self.parts)


def rms(x):
    return x.square().mean().sqrt().item()


def test_statistics_match_those_computed_directly(device):
    model = randomised(nn.Sequential(nn.LayerNorm(WIDTH), nn.ReLU(inplace=True))).to(device)
    model[1] = nn.Sequential(nn.Linear(WIDTH, WIDTH, device=device), model[1])
    x = torch.randn(50, WIDTH, device=device)
    x[:, 7] *= 100
    x.requires_grad_()
    with warpnorm.watch(model) as report:
        for _ in range(2):
            x.grad = None
            model(x).sum().backward()
    (history,) = report.norms.values()
    assert history.input_rms == pytest.approx([rms(x)] * 2)
    assert history.grad_norm == pytest.approx([x.grad.norm().item()] * 2)
    assert history.outliers == [{7: pytest.approx(100, rel=0.3)}] * 2
    assert report.first_nonfinite is None
    assert f"{rms(x):.3g}" in str(report)
    assert " 7 (" in str(report)


def test_norms_are_found_by_what_they_compute_and_channels_by_their_axis():
    class Rescale(nn.Module):
        def forward(self, x):
            return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)

    model, x = nn.Sequential(nn.BatchNorm1d(6), nn.GELU(), Rescale()), torch.randn(9, 6, 20)
    x[:, 2] *= 100
    with warpnorm.watch(model) as report:
        model(x)
    assert list(report.norms) == ["0", "2"]
    assert list(report.norms["0"].outliers[0]) == [2]


class ChannelsFirstNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class ChannelsLastBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class PixelNorm(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(self.dim, keepdim=True) + 1e-6)


@pytest.mark.parametrize(
    ("norm", "rank", "dim"),
    [
        (nn.InstanceNorm2d(8), 3, 0),
        (warpnorm.nn.InstanceNorm1d(8, affine=True), 2, 0),
        (warpnorm.nn.ChannelsFirstLayerNorm(8), 4, 1),
        (nn.InstanceNorm2d(8), 4, 1),
        (nn.LayerNorm(8), 4, 3),
        (ChannelsFirstNorm(8), 4, 1),
        (ChannelsLastBatchNorm(8), 3, 2),
        (PixelNorm(1), 4, 1),
        (PixelNorm(-1), 4, 3),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else None,
)
def test_the_outlier_feature_is_found_when_all_dimensions_have_one_size(norm, rank, dim):
    x = torch.randn([8] * rank)
    x.select(dim, 5).mul_(100)
    with warpnorm.watch(randomised(norm)) as report:
        norm(x)
    assert list(report.norms[""].outliers[0]) == [5]


class Cast(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        return x.to(self.dtype)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_8_bit_floats_are_checked_too(dtype):
    model = nn.Sequential(nn.LayerNorm(4), Cast(dtype), Cast(torch.float32))
    x = torch.randn(3, 4)
    with warpnorm.watch(model) as report:
        model(x).sum().backward()
        assert report.first_nonfinite is None
        model[0].register_forward_hook(lambda module, args, output: output * 1e6)
        overflows = not model(x).isfinite().all()
    assert (report.first_nonfinite and report.first_nonfinite.layer) == ("1" if overflows else None)
    assert overflows or dtype == torch.float8_e4m3fn  # Some versions of torch saturate this one.


def test_a_gate_is_not_taken_for_a_residual():
    norm = warpnorm.nn.GatedRMSNorm(4)
    with warpnorm.watch(norm) as report:
        norm(torch.full((3, 4), 2.0), torch.ones(3, 4))
    assert report.norms[""].input_rms == [2.0]


def test_a_fused_add_reports_the_sum():
    stack, x = (
        warpnorm.nn.ResidualStack([nn.Identity()], WIDTH, placement="post"),
        torch.randn(WIDTH),
    )
    with warpnorm.watch(stack) as report:
        stack(x)
    assert report.norms["norms.0"].input_rms == pytest.approx([rms(2 * x)])


def bad_gradient(x):
    return (x - x.detach()).abs().sqrt() + x


def around(function):
    """A layer whose own code, between its two children, is `function`."""
    return Apply(lambda x, a, b: x + b(function(a(x))), nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH))


@pytest.mark.parametrize(
    ("culprit", "direction"),
    [
        (Apply(torch.log), "forward"),
        (Apply(lambda x: x / 0), "forward"),
        (around(torch.log), "forward"),
        (Apply(bad_gradient), "backward"),
        (around(bad_gradient), "backward"),
    ],
)
def test_the_first_bad_layer_is_named(culprit, direction):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Identity(), nn.LayerNorm(WIDTH))
    x = torch.randn(4, WIDTH)
    model[1] = Apply(lambda x, layer: layer(x) if len(x) == 4 else x, culprit)
    with warpnorm.watch(model) as report:
        for batch in (x[:2], x, x):
            model(batch).square().sum().backward()
    found = report.first_nonfinite
    assert (found.layer, found.direction, found.step) == ("1.parts.0", direction, 1)
    assert str(report).endswith(f"in 1.parts.0, {direction}, step 1.")


def test_bad_data_and_a_bad_loss_are_not_blamed_on_a_layer():
    model = nn.Sequential(nn.LayerNorm(WIDTH))
    with warpnorm.watch(model) as forward:
        model(torch.full((WIDTH,), torch.nan))
    with warpnorm.watch(model) as backward:
        bad_gradient(model(torch.randn(WIDTH))).sum().backward()
    assert "outside the model, forward" in str(forward)
    assert "outside the model, backward" in str(backward)


def test_a_mask_of_minus_infinity_raises_no_alarm():
    mask = torch.full((4, 4), -torch.inf).triu(1)
    model = Apply(lambda x, softmax: softmax(x + mask), nn.Softmax(-1))
    with warpnorm.watch(model) as report:
        model(torch.randn(4, 4, requires_grad=True)).square().sum().backward()
    assert report.first_nonfinite is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_are_counted_once(reentrant):
    inner = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
    model = Apply(lambda x, inner: checkpoint(inner, x, use_reentrant=reentrant), inner)
    with warpnorm.watch(model) as report:
        model(torch.randn(4, WIDTH, requires_grad=True)).square().sum().backward()
    (history,) = report.norms.values()
    assert (len(history.input_rms), len(history.grad_norm)) == (1, 1)


def test_no_hook_is_left_behind_even_after_an_error():
    model = nn.Sequential(nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), Apply(bad_gradient))
    x = torch.randn(4, WIDTH, requires_grad=True)
    with pytest.raises(RuntimeError), warpnorm.watch(model) as report:
        output = model(x)
        model(x[:, :3])
    output.sum().backward()
    assert report.first_nonfinite is None
    assert not any(history.grad_norm for history in report.norms.values())
    assert not x._backward_hooks
    for module in model.modules():
        assert not any(hooks for name, hooks in vars(module).items() if "hooks" in name)


def test_the_plot_draws_each_history(tmp_path):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH))
    with warpnorm.watch(model) as report:
        for _ in range(3):
            model(torch.randn(4, WIDTH)).sum().backward()
    figure = report.plot()
    figure.savefig(tmp_path / "watch.png")
    drawn = [list(line.get_ydata()) for line in figure.axes[1].lines]
    assert drawn == [history.grad_norm for history in report.norms.values()]
