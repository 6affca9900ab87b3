"""Fake tensors and graphs, under any compiler or exporter."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Dynamo's graphs carry fake tensors, and nothing else has a real tensor's device and no memory.
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes


def is_faking() -> bool:
    """Whether this thread computes on fake tensors, as every compiler and exporter does."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def compiling_here() -> bool:
    """`torch.compiler.is_compiling` also holds while another thread compiles."""
    return torch.compiler.is_dynamo_compiling() or (torch.compiler.is_compiling() and is_faking())


def rename(node: Node, name: str) -> None:
    """To that name, or a like one that is free."""
    node._rename(name)


@contextmanager
def fake_errors_unlogged() -> Iterator[None]:
    """A fake tensor logs an op's error before it raises it. Other threads' still do."""
    log, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()
    log.addFilter(quiet := lambda record: record.thread != thread)
    try:
        yield
    finally:
        log.removeFilter(quiet)


@contextmanager
def on_fake_tensors_only() -> Iterator[None]:
    """Unseen by the caller's modes, subclasses and transforms, which have no public off switch."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        FakeTensorMode(),
    ):
        yield
