"""Which modules `watch` and `fold_norms` report on."""

from torch import nn

from warpnorm._patching.survey import obstacle, typical_plan
from warpnorm._torch_internals.modules import AnyBatchNorm, AnyInstanceNorm

CHANNEL_NORMS = (nn.GroupNorm, AnyBatchNorm, AnyInstanceNorm)


def is_norm(module: nn.Module, model: nn.Module) -> bool:
    if isinstance(module, (nn.LayerNorm, nn.RMSNorm, *CHANNEL_NORMS)):
        return True
    if list(module.children()):
        return False
    # A norm that cannot be fused is still worth a line, so its name is enough.
    if "norm" in type(module).__name__.lower():
        return True
    return obstacle(module) is None and "norm" in str(typical_plan(module, model).fused)
