"""The peak of one training step of whole language models, as a share of stock's.

The models have their published sizes, in bf16, and nothing is downloaded. A CPU without bf16
instructions takes many minutes for such a step, and the peak depends on no value. So on a CPU the
matrix products and attention allocate their results as usual, and fill them with zeros. All else
runs as it is, on torch's own allocator.
"""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import peft
import torch
import transformers
from torch import Tensor

import warpnorm

from .model_results import ModelResult
from .phases import peak_bytes

TOKENS = 1024

_SHAPE = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
_SHAPE += ["num_attention_heads", "num_key_value_heads", "head_dim"]


def _config(kind: str, *shape: int, **rest: Any) -> Any:
    sizes = dict(zip(_SHAPE, shape, strict=True))
    return transformers.AutoConfig.for_model(
        kind, **sizes, **rest, tie_word_embeddings=True, use_cache=False
    )


MODELS = {
    "Qwen3-0.6B": lambda: _config("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "Gemma 3 270M": lambda: _config(
        "gemma3_text", 262144, 640, 2048, 18, 4, 1, 256, sliding_window=512
    ),
    "SmolLM2-135M": lambda: _config("llama", 49152, 576, 1536, 30, 9, 3, 64),
}


class Setting(NamedTuple):
    lora_dropout: float | None  # None for a full fine-tune.
    checkpoints: bool


SETTINGS = {
    "LoRA, checkpointing": Setting(0.0, checkpoints=True),
    "full fine-tune": Setting(None, checkpoints=False),
    "LoRA with dropout 0.05": Setting(0.05, checkpoints=False),
}
TREATMENTS = {
    "eager": None,
    "patch+recompute": {"recompute": True},
    "patch+recompute, no logits": {"recompute": True, "logits": False},
}


def rows(device: str) -> Iterator[ModelResult]:
    """The peak is above the weights, so it counts their gradients, and no optimiser."""
    size = f"whole, bf16, {TOKENS:,} tokens"
    with without_arithmetic() if device == "cpu" else nullcontext():
        for name, config in MODELS.items():
            base = build(config(), device)
            for phase, setting in SETTINGS.items():
                peaks: dict[str, int] = {}
                for treatment, options in TREATMENTS.items():
                    peak = peaks[treatment] = step_peak(base, setting, options, TOKENS)
                    share = peak / peaks["eager"]
                    yield ModelResult(
                        name, phase, treatment, 0, 0, peak=share, peak_bytes=peak, size=size
                    )


def build(config: Any, device: str) -> Any:
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def step_peak(base: Any, setting: Setting, options: dict[str, Any] | None, tokens: int) -> int:
    """On a copy that shares the weights' memory. `options` are `patch`'s, or None for stock."""
    model = copy.deepcopy(base, {id(x): torch.nn.Parameter(x.detach()) for x in base.parameters()})
    if setting.checkpoints:
        model.activation_checkpointing_enable()
    if setting.lora_dropout is not None:
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=16,
            target_modules="all-linear",
            lora_dropout=setting.lora_dropout,
        )
        model = peft.get_peft_model(model, lora)
    if options is not None:
        warpnorm.patch(model, **options)
    ids = torch.randint(base.config.vocab_size, (1, tokens), device=base.device)
    return peak_bytes(lambda: model(ids, labels=ids).loss.backward(), base.device.type)


# ---- Kernels that only allocate ----


def _product(*operands: Tensor, out: Tensor | None = None, **_: Any) -> Tensor:
    left, right = operands[-2:]
    shape = (*left.shape[:-1], right.size(-1))
    return left.new_zeros(shape) if out is None else out.resize_(shape).zero_()


def _by_token(like: Tensor) -> Tensor:
    """Attention's own layout: [batch, heads, tokens, ...], with the tokens outermost."""
    batch, heads, tokens, *rest = like.shape
    return like.new_zeros(batch, tokens, heads, *rest).transpose(1, 2)


def _attention(query: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(query), _by_token(query[..., 0].float())


def _attention_backward(grad: Tensor, *operands: Any, **_: Any) -> tuple[Tensor, ...]:
    return tuple(map(_by_token, operands[:3]))


_KERNELS: dict[str, Any] = {
    **dict.fromkeys(("mm", "mm.out", "addmm", "addmm.out", "bmm"), _product),
    "addmm_": lambda total, *_, **__: total.zero_(),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}


@contextmanager
def without_arithmetic() -> Iterator[None]:
    """A dispatch mode would not do: it cannot see the products within `linear_cross_entropy`."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is replaced.
            for name, kernel in _KERNELS.items():
                library.impl(name, kernel, "CPU")
        yield
