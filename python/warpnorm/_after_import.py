"""Defers work until another module is imported, so that those who never use it do not pay."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self.name, self.callback = name, callback
        self.searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True  # the other finders do the finding
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            spec.loader = _Loader(spec.loader, self.callback)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module is executed."""

    def __init__(self, loader: Any, callback: Callable[[], object]) -> None:
        self.loader, self.callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.callback()


def import_after(ours: str, *, theirs: str) -> None:
    """Imports the module `ours` as soon as `theirs` has been imported, which may be now."""
    if theirs in sys.modules:
        importlib.import_module(ours)
    else:
        sys.meta_path.insert(0, _Watcher(theirs, lambda: importlib.import_module(ours)))
