"""What `patch` is handed: a model, or an object that holds models, as a pipeline does."""

from torch import nn

from warpnorm._torch_internals.modules import children_of


class _Holder(nn.Module):
    """Stands for such an object, and has its models as children under their own names."""

    def get_submodule(self, target: str) -> nn.Module:
        """Also under a name such as `eval`, which a module has a method of."""
        first, _, rest = target.partition(".")
        return dict(self.named_children())[first].get_submodule(rest) if target else self


def as_module(model: object) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    attributes = getattr(model, "__dict__", {})
    held = {name: value for name, value in attributes.items() if isinstance(value, nn.Module)}
    if not held:
        raise TypeError(
            f"model must be a torch.nn.Module, but got {type(model).__name__}, which has none "
            "among its attributes either"
        )
    holder = _Holder()
    children_of(holder).update(held)
    return holder


def called_parts(model: nn.Module) -> list[nn.Module]:
    """The modules that the user calls, on which the options for a whole call act."""
    if not isinstance(model, _Holder):
        return [model]
    return [part for part in model.children() if type(part).forward is not nn.Module.forward]
