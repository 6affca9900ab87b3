"""A small language model, and the many ways in which a forward gets from its head to a loss."""

import copy

import torch
from model_support import assert_all_near, assert_near
from torch import nn
from torch.nn import functional as F

from probes import ops_run

CLASSES, WIDTH = 19, 8
TOKENS = torch.randint(CLASSES, (2, 6), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.roll(1).masked_fill(TOKENS % 4 == 0, -100)
ALONE, WITH_HEAD = "warpnorm::cross_entropy", "warpnorm::linear_cross_entropy"


class Model(nn.Module):
    """`tail(model, hidden, labels)` returns the loss, and then whatever else."""

    def __init__(self, tail, *, has_head=True, classes=CLASSES):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(classes, WIDTH), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, classes) if has_head else None
        self.register_buffer("offsets", torch.randn(1, classes))
        self.tail = tail

    def forward(self, tokens=TOKENS, labels=LABELS):
        return self.tail(self, self.norm(self.embedding(tokens)), labels)


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def spelt(loss=flat_loss, head=lambda model, hidden: model.head(hidden)):
    def tail(model, hidden, labels):
        logits = head(model, hidden)
        return loss(logits, labels), logits

    return tail


def unpacked(logits, labels):
    batch, time, classes = logits.shape
    return F.cross_entropy(logits.view(batch * time, classes), labels.view(batch * time))


def widened(logits, labels, **options):
    return flat_loss(logits.float(), labels, **options)


# The head of each of these can be taken in.
SPELLINGS = {
    "flat": spelt(),
    "widened": spelt(widened),
    "unpacked": spelt(unpacked),
    "shifted": spelt(lambda z, y: flat_loss(z.float()[..., :-1, :].contiguous(), y[..., 1:])),
    "last token": spelt(lambda z, y: F.cross_entropy(z.to(torch.float32)[:, -1], y[:, -1])),
    "transposed": spelt(lambda z, y: F.cross_entropy(z.float().transpose(1, 2), y)),
    "time first": spelt(lambda z, y: flat_loss(z.float().permute(1, 0, 2), y.t())),
    "module": spelt(lambda z, y: nn.CrossEntropyLoss()(z.flatten(0, 1), y.flatten())),
    "sum, scaled": spelt(lambda z, y: widened(z, y, reduction="sum") / torch.tensor(7)),
    "each row": spelt(lambda z, y: widened(z, y, reduction="none")),
    "options": spelt(lambda z, y: widened(z, y.abs() % 5, ignore_index=3, label_smoothing=0.1)),
    "soft cap": spelt(widened, lambda m, h: 1.5 * torch.tanh(m.head(h) * 3 / 1.5)),
    "odd cap": spelt(widened, lambda m, h: (m.head(h) / 2).tanh() * 5 / 2),
    "scale": spelt(widened, lambda m, h: m.head(h).float() * 0.25),
    "offsets": spelt(widened, lambda m, h: F.linear(h, m.embedding.weight) + m.offsets),
    "padded": spelt(lambda z, y: widened(z, y.clamp(max=16)), lambda m, h: m.head(h)[..., :17]),
    "tied by linear": spelt(widened, lambda m, h: F.linear(h, m.embedding.weight)),
    "tied by product": spelt(widened, lambda m, h: h @ m.embedding.weight.T),
}
# Here the logits have to be made.
NEAR_MISSES = {
    "also read": spelt(lambda z, y: widened(z, y) + z.float().logsumexp(-1).square().mean()),
    "read first": spelt(lambda z, y: z.square().mean() + widened(z, y)),
    "two caps": spelt(widened, lambda m, h: m.head(h).tanh().tanh()),
    "negated": spelt(widened, lambda m, h: m.head(h) * -1.0),
    "narrowed": spelt(widened, lambda m, h: m.head(h).half()),
    "in place": spelt(widened, lambda m, h: m.head(h).mul_(2)),
    "bias of rows": spelt(widened, lambda m, h: m.head(h) + h[..., :1]),
    "masked": spelt(lambda z, y: F.cross_entropy(z.float()[y >= 0], y[y >= 0])),
}
# And these are torch's to compute.
LEFT_ALONE = {
    "class weights": spelt(lambda z, y: widened(z, y, weight=torch.linspace(1, 2, CLASSES))),
    "soft targets": spelt(lambda z, y: F.cross_entropy(z[0], z[1].detach().softmax(-1))),
    "no batch": spelt(lambda z, y: F.cross_entropy(z[0, 0], y[0, 0].clamp(min=0) % 5)),
    "other classes": spelt(lambda z, y: F.cross_entropy(z.float(), y[:, :1].expand(2, 19) % 6)),
}


def model_for(name, dtype=torch.float32):
    tail = {**SPELLINGS, **NEAR_MISSES, **LEFT_ALONE}[name]
    return Model(tail, has_head=not name.startswith(("tied", "offsets"))).to(dtype)


def step(model, run=None, *args, **kwargs):
    """What the model returns, each gradient under a loss scale, and the fused losses that ran."""
    args, outputs = args or (TOKENS, LABELS), []
    torch.manual_seed(1)
    ops = ops_run(lambda: outputs.append((model if run is None else run)(*args, **kwargs)))
    trained = [x for x in model.parameters() if x.requires_grad]
    scale = torch.rand(outputs[0][0].shape).add(2).to(outputs[0][0])
    grads = torch.autograd.grad(outputs[0][0], trained, scale, materialize_grads=True)
    return outputs[0], grads, ops & {WITH_HEAD} or ops & {ALONE}


def compare(stock, change, *args, tolerance=None, **kwargs):
    """Returns both outputs, and the fused loss.

    `change` is the other model, or a function that changes a copy and may return what to call.
    """
    is_model = isinstance(change, nn.Module)
    model = change if is_model else copy.deepcopy(stock)
    run = model if is_model else change(model)
    want, wanted_grads, _ = step(stock, None, *args, **kwargs)
    got, grads, ops = step(model, run if callable(run) else None, *args, **kwargs)
    is_half = any(x.itemsize == 2 for x in stock.parameters())
    tolerance = tolerance or (0.04 if is_half else 2e-5)
    assert_near(got[0], want[0], tolerance)
    assert_all_near(grads, wanted_grads, tolerance)
    return got, want, next(iter(ops), None)
