"""What `torch.compile(mode=..., options=...)` asks of the backend."""

from dataclasses import dataclass
from typing import Any

from warpnorm._torch_internals.inductor import inductor_option_names, inductor_settings

_OWN = ("inductor", "recompute", "dropout")


@dataclass(frozen=True)
class Options:
    inductor: dict[str, Any] | None = None  # Its settings, if it is to compile the rest.
    recompute: bool = False
    dropout: bool = False


def parse(mode: str | None, given: dict[str, Any]) -> Options:
    """A mode, or any option of Inductor's, hands the rest of the graph to Inductor."""
    own = {name: value for name, value in given.items() if name in _OWN}
    others = {name: value for name, value in given.items() if name not in _OWN}
    for name, value in own.items():
        if value not in (False, True):
            raise ValueError(f"warpnorm: option {name!r} must be True or False, but is {value!r}")
    for name in others:
        if name.replace("-", "_") not in inductor_option_names():
            raise ValueError(
                f"warpnorm: unknown option {name!r}; the options are {list(_OWN)}, and those of "
                "Inductor, which torch._inductor.list_options() gives"
            )
        if not own.get("inductor", True):
            raise ValueError(f"warpnorm: option {name!r} is Inductor's, but 'inductor' is False")
    uses_inductor = own.pop("inductor", bool(mode or others))
    return Options(inductor_settings(mode, others) if uses_inductor else None, **own)
