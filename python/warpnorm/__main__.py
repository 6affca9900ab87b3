"""``python -m warpnorm`` prints the build and checks each family of kernels on each device."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import warpnorm
from warpnorm._native import BUILD

_Op = Callable[[torch.Tensor], torch.Tensor]
_TOLERANCE = 1e-5
_CHECKS: dict[str, tuple[_Op, _Op]] = {
    "layer_norm": (lambda x: warpnorm.layer_norm(x, [130]), lambda x: F.layer_norm(x, [130])),
    "rms_norm": (lambda x: warpnorm.rms_norm(x, [130], eps=0), lambda x: F.rms_norm(x, [130])),
    "group_norm": (lambda x: warpnorm.group_norm(x, 2), lambda x: F.group_norm(x, 2)),
    "gelu": (warpnorm.gelu, F.gelu),
    "swiglu": (warpnorm.swiglu, lambda x: F.silu(x[..., :65]) * x[..., 65:]),
}


def _output_and_gradient(op: _Op, x: torch.Tensor) -> Iterator[torch.Tensor]:
    x = x.detach().requires_grad_()
    output = op(x)
    (gradient,) = torch.autograd.grad(output.sin().sum(), x)
    return (tensor.detach().cpu() for tensor in (output, gradient))


def _error(ours: _Op, reference: _Op, device: str) -> float:
    x = torch.randn(4, 6, 130, generator=torch.Generator().manual_seed(0))
    pairs = zip(
        _output_and_gradient(ours, x.to(device)),
        _output_and_gradient(reference, x.double()),
        strict=True,
    )
    errors = [(got - want).abs().max() / want.abs().max().clamp_min(1) for got, want in pairs]
    return float(torch.stack(errors).max())


def _main() -> None:
    cuda = ", ".join(BUILD["cuda_architectures"]) or f"not built ({BUILD['no_cuda']})"
    print(f"warpnorm {warpnorm.__version__}, built against torch {BUILD['torch']}")
    print(f"CUDA architectures: {cuda}")
    print(f"Instruction set:    {torch.ops.warpnorm._cpu_kernels()}")
    print(f"Threads:            {torch.get_num_threads()}")
    devices = ["cpu", "cuda"] if not BUILD["no_cuda"] and torch.cuda.is_available() else ["cpu"]
    for device in devices:
        for name, (ours, reference) in _CHECKS.items():
            error = _error(ours, reference, device)
            if not error <= _TOLERANCE:
                raise SystemExit(f"Self-check failed: {name} on {device} is off by {error:.1e}")
    print(f"Self-check passed on {' and '.join(devices)}")


if __name__ == "__main__":
    _main()
