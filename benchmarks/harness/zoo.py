"""The models of `models.py`, each with an input.

They have random weights, and their published widths, heads and vocabularies. Only the depth is cut,
and each subject's `size` says by how much.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

_CLASSES = 1000  # ImageNet's


class Text(NamedTuple):
    """The size of a language model and of its input. None leaves the model's own choice."""

    layers: int | None = None
    batch: int | None = None
    tokens: int | None = None

    def over(self, usual: "Text") -> Any:
        return [given or default for given, default in zip(self, usual, strict=True)]


@dataclass(frozen=True)
class Subject:
    model: Any
    inputs: tuple[Tensor, ...]
    size: str
    labels: Tensor | None = None  # If the model computes its own loss.

    @property
    def generates(self) -> bool:
        is_decoder = isinstance(self.model, transformers.GenerationMixin)
        return is_decoder and not self.model.config.is_encoder_decoder

    def to(self, device: str, dtype: torch.dtype | None) -> "Subject":
        torch.nn.Module.to(self.model, device, dtype)
        inputs = (x.to(device, dtype if x.is_floating_point() else None) for x in self.inputs)
        labels = None if self.labels is None else self.labels.to(device)
        return replace(self, inputs=tuple(inputs), labels=labels)


def _on_text(model: Any, depth: str, batch: int, tokens: int) -> Subject:
    text = torch.randint(model.config.vocab_size, (batch, tokens))
    return Subject(model, (text,), f"{depth}, on {batch * tokens} tokens", text)


def _loader(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if config.model_type == "bert":
        return transformers.AutoModelForMaskedLM
    return transformers.AutoModelForCausalLM


def pretrained(name: str, text: Text) -> Subject:
    loader = _loader(transformers.AutoConfig.from_pretrained(name))
    model = loader.from_pretrained(name, dtype=torch.float32)
    return _on_text(model, "whole", text.batch or 1, text.tokens or 256)


def _language(kind: str, depth: int, usual: Text, **sizes: Any) -> Callable[[Text], Subject]:
    def build(text: Text) -> Subject:
        layers, batch, tokens = text.over(usual)
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **sizes)
        model = _loader(config).from_config(config)
        return _on_text(model, f"{layers} of {depth} layers", batch, tokens)

    return build


def _images(*shape: int) -> Tensor:
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def _classifier(kind: str, depth: str, batch: int, **sizes: Any) -> Callable[[Text], Subject]:
    def build(text: Text) -> Subject:
        config = transformers.AutoConfig.for_model(kind, num_labels=_CLASSES, **sizes)
        config.problem_type = "single_label_classification"  # Or the first call would set it.
        model = transformers.AutoModelForImageClassification.from_config(config)
        for module in model.modules():  # transformers' own initial values let activations vanish.
            if isinstance(module, (torch.nn.Conv2d, torch.nn.BatchNorm2d)):
                module.reset_parameters()
        images = _images(batch, 3, 224, 224)
        torch.optim.swa_utils.update_bn([images], model.to(memory_format=torch.channels_last))
        labels = torch.randint(_CLASSES, (batch,))
        return Subject(model, (images,), f"{depth}, on {batch} images of 224²", labels)

    return build


def _efficientnet(text: Text) -> Subject:
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "num_block_repeats": [1] * 7}
    subject = _classifier("efficientnet", "7 of 16 blocks", 4, hidden_dim=1280, **sizes)(text)
    # The same mean. transformers spells it as a window of 1280x1280, all of which Inductor visits.
    subject.model.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
    return subject


def _dit(text: Text) -> Subject:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(
        num_attention_heads=16, attention_head_dim=72, out_channels=8, num_layers=2
    )
    inputs = torch.randn(1, 4, 32, 32), torch.tensor([500]), torch.tensor([1])
    return Subject(model, inputs, "2 of 28 layers, for an image of 256²")


def _vae_decoder(text: Text) -> Subject:
    from diffusers.models.autoencoders.vae import Decoder

    model: Any = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=0)
    model.to(memory_format=torch.channels_last)
    return Subject(model, (_images(1, 4, 12, 12),), "6 of 14 blocks, for a tile of 96²")


BUILT: dict[str, Callable[[Text], Subject]] = {
    "smollm2": _language(  # SmolLM2-135M
        "llama",
        30,
        Text(layers=4, batch=1, tokens=1024),
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
    "qwen3": _language(  # Qwen3-0.6B
        "qwen3",
        28,
        Text(layers=2, batch=1, tokens=256),
        vocab_size=151936,
        hidden_size=1024,
        intermediate_size=3072,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    ),
    "bert": _language("bert", 12, Text(layers=2, batch=2, tokens=128)),  # BERT-base
    "vit": _classifier("vit", "2 of 12 layers", 8, num_hidden_layers=2),  # ViT-B/16
    "resnet50": _classifier("resnet", "4 of 16 blocks", 2, depths=[1] * 4),
    "efficientnet_b0": _efficientnet,
    "convnext": _classifier("convnext", "4 of 18 blocks", 2, depths=[1] * 4),  # ConvNeXt-T
    "dit": _dit,  # DiT-XL/2
    "vae_decoder": _vae_decoder,  # Stable Diffusion's
}
