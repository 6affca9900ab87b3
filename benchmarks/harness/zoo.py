"""The models of `models.py`, each with an input of a usual size."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor


@dataclass
class Subject:
    model: Any
    inputs: tuple[Any, ...]
    is_language_model: bool = False

    def to(self, device: str, dtype: torch.dtype | None) -> "Subject":
        inputs = (x.to(device, dtype if x.is_floating_point() else None) for x in self.inputs)
        return Subject(self.model.to(device, dtype), tuple(inputs), self.is_language_model)


def pretrained(name: str, tokens: int) -> Subject:
    config = transformers.AutoConfig.from_pretrained(name)
    loader: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        loader = transformers.AutoModelForSeq2SeqLM
    elif config.model_type == "bert":
        loader = transformers.AutoModelForMaskedLM
    model = loader.from_pretrained(name, dtype=torch.float32)
    return Subject(model, (torch.randint(config.vocab_size, (1, tokens)),), True)


def _images(*shape: int) -> Tensor:
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def _convolutional(name: str, batch: int) -> Subject:
    import timm

    model = timm.create_model(name).to(memory_format=torch.channels_last)
    images = _images(batch, 3, 160, 160)
    # With their initial statistics, the activations would shrink to denormals in evaluation.
    torch.optim.swa_utils.update_bn([images], model)
    return Subject(model, (images,))


def _vit() -> Subject:
    config = transformers.ViTConfig(num_hidden_layers=4)
    model = transformers.ViTModel(config, add_pooling_layer=False)
    return Subject(model, (torch.randn(1, 3, 224, 224),))


def _vae_decoder() -> Subject:
    from diffusers.models.autoencoders.vae import Decoder

    blocks, widths = ("UpDecoderBlock2D",) * 3, (32, 64, 128)
    model: Any = Decoder(4, 3, blocks, widths, layers_per_block=1)
    return Subject(model.to(memory_format=torch.channels_last), (_images(1, 4, 32, 32),))


def _unet() -> Subject:
    from diffusers import UNet2DConditionModel

    model: Any = UNet2DConditionModel(
        block_out_channels=(64, 128),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=128,
    )
    inputs = _images(2, 4, 32, 32), torch.tensor([10, 500]), torch.randn(2, 16, 128)
    return Subject(model.to(memory_format=torch.channels_last), inputs)


def _dit() -> Subject:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=4)
    steps, labels = torch.tensor([10, 500]), torch.tensor([1, 2])
    return Subject(model, (torch.randn(2, 4, 32, 32), steps, labels))


def _four_layers(name: str, dtype: torch.dtype, tokens: int = 128, **sizes: Any) -> Subject:
    """Without a head, whose logits would outweigh so few layers."""
    cls = getattr(transformers, name)
    config = cls.config_class(vocab_size=1000, num_hidden_layers=4, use_cache=False, **sizes)
    return Subject(cls(config).to(dtype), (torch.randint(1000, (1, tokens)),))


def _smollm2() -> Subject:
    """The whole of SmolLM2-135M, on a batch that keeps a GPU busy."""
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return Subject(model, (torch.randint(config.vocab_size, (8, 1024)),), True)


# With random weights. The transformers but the last have four layers: of base size, of DiT-S and
# Mamba-2 130M, or narrow ones in the proportions of Llama 3 8B and Gemma 3 270M.
BUILT: dict[str, Callable[[], Subject]] = {
    "efficientnet_b0": lambda: _convolutional("efficientnet_b0", 8),
    "resnet50": lambda: _convolutional("resnet50", 4),
    "convnext": lambda: _convolutional("convnext_tiny", 4),
    "vit": _vit,
    "dit": _dit,
    "vae_decoder": _vae_decoder,
    "unet": _unet,
    "llama": lambda: _four_layers(
        "LlamaModel",
        torch.bfloat16,
        hidden_size=256,
        intermediate_size=896,
        num_attention_heads=4,
        num_key_value_heads=1,
    ),
    "gemma3": lambda: _four_layers(
        "Gemma3TextModel",
        torch.bfloat16,
        hidden_size=320,
        intermediate_size=1024,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=128,
    ),
    "bert": lambda: _four_layers("BertModel", torch.float32),
    "mamba2": lambda: _four_layers(
        "Mamba2Model", torch.float32, hidden_size=768, num_heads=24, n_groups=1, chunk_size=32
    ),
    "smollm2": _smollm2,
}
