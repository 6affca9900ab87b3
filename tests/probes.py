"""Ways to see what a call does besides return values."""

import math
import mmap

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def _cpu_events(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    return profiler.profiler.kineto_results.events()


def ops_called(function):
    """The name of each op that `function` reaches, at any depth, once for each call."""
    return [event.name() for event in _cpu_events(function)]


def ops_run(function):
    return set(ops_called(function))


def bytes_allocated(function):
    """The total of all tensor allocations, whether or not they outlive `function`.

    On a GPU the profiler sees whole blocks of torch's cache, which may be a megabyte larger.
    """
    before = _requested_of_the_gpu()
    events = (e for e in _cpu_events(function) if e.name() == "[memory]")
    on_cpu = sum(max(0, e.nbytes()) for e in events if e.device_type() == DeviceType.CPU)
    return on_cpu + _requested_of_the_gpu() - before


def _requested_of_the_gpu():
    if not torch.cuda.is_initialized():
        return 0
    return torch.cuda.memory_stats()["requested_bytes.all.allocated"]


def tensors_saved(function):
    """The tensors that autograd keeps for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function()
    return saved


def storage_bytes(tensors):
    storages = [x.untyped_storage() for x in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def untouched_zeros(shape, dtype, small_pages=False):
    """Zeros that take no memory until written, and whose pages each fault when first read."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_NOHUGEPAGE if small_pages else mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
