"""Inductor's settings, and the keys of the compilers' caches."""

from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule

from warpnorm._native import fingerprint
from warpnorm._torch_internals.tracing import is_faking


def key_compile_caches() -> None:
    """Each op calls this when it is traced, which is before any backend looks in a cache."""
    if is_faking():
        _add_build_to_cache_keys()


@cache
def _add_build_to_cache_keys() -> None:
    """A process-wide hook, which would be slow to install on import.

    The keys hold an op's name, and not what this build expands it to. They also hold Inductor's
    settings, but a user's would replace ours, and the id of each device's own pass. So the build
    is a pass for a device that no graph has.
    """
    from torch._inductor.codegen.common import custom_backend_passes
    from torch._inductor.custom_graph_pass import CustomGraphModulePass

    class Build(CustomGraphModulePass):
        def __call__(self, gm: GraphModule) -> None:
            pass

        def uuid(self) -> str:
            return fingerprint()

    custom_backend_passes["warpnorm"] = Build()


def allow_caching(functions: list[Any], settings: dict[str, Any]) -> None:
    """A graph that calls any other Python function is never cached. The user's entries stay."""
    from torch._inductor import config

    key = "unsafe_marked_cacheable_functions"
    ours = {f"{each.__module__}.{each.__name__}": fingerprint() for each in functions}
    if key in settings:
        settings[key] = settings[key] | ours
    else:
        setattr(config, key, getattr(config, key) | ours)


def inductor_option_names() -> list[str]:
    from torch._inductor import list_options

    return list_options()


def inductor_settings(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """What `torch.compile` makes of these for Inductor. It also refuses bad ones."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def inductor_setting(name: str, settings: dict[str, Any]) -> Any:
    """From `settings`, or else from its config, which the environment sets too."""
    from torch._inductor import config

    return settings.get(name, getattr(config, name))


def settings_if_inductor(context: Any) -> dict[str, Any] | None:
    """Inductor's settings, if it is the backend for which Dynamo is tracing."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    backend = tracer.output.compiler_fn
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend.config if type(backend) is torch._TorchCompileInductorWrapper else None


def compile_with_inductor(module: GraphModule, inputs: list[Any], settings: dict[str, Any]) -> Any:
    """A backend cannot hand its graph to another by name."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=settings)
