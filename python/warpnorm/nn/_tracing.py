"""Lets `torch.fx` record a drop-in as one call, as it does torch's own module."""

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from warpnorm._torch_internals.modules import forward_hooks


def as_leaf(
    module: nn.Module, cls: type[nn.Module], input: Proxy, *rest: Any, **keywords: Any
) -> Any:
    """Records a call of `module`, whose modes and buffers then count when the graph runs.

    None if the tracer has to enter `cls.forward`: the module is the root, or a call of it would
    repeat hooks or a subclass's code that the tracer has already recorded.
    """
    tracer: Any = input.tracer
    own_forward = getattr(module.forward, "__func__", None) is cls.forward
    if module is tracer.root or not own_forward or forward_hooks(module):
        return None
    arguments = (input, *(each for each in rest if each is not None))
    keywords = {
        name: value
        for name, value in keywords.items()
        if isinstance(value, Proxy | Tensor) or value
    }
    return tracer.create_proxy("call_module", tracer.path_of_module(module), arguments, keywords)
