"""The setuptools backend, made to compile against the torch that will run the package.

A torch named in ``build-system.requires`` would be a second copy, often of another version. pip
hides the target environment from a build but still runs it with that environment's interpreter, so
a torch installed there can be found. Only if there is none does the build ask for one.
"""

import importlib.util
import site
import sys
from typing import Any

from setuptools.build_meta import *  # noqa: F403

sys.path += [*site.getsitepackages(), site.getusersitepackages()]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [] if importlib.util.find_spec("torch") else ["torch>=2.11", "numpy"]


get_requires_for_build_editable = get_requires_for_build_wheel
get_requires_for_build_sdist = get_requires_for_build_wheel
