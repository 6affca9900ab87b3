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

# In Python's own order. A virtual environment does not see the user's packages.
_user_packages = [site.getusersitepackages()] if sys.base_prefix in site.PREFIXES else []
for _folder in [*_user_packages, *site.getsitepackages()]:
    site.addsitedir(_folder)  # This follows .pth files, as an editable torch needs.


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [] if importlib.util.find_spec("torch") else ["torch>=2.11", "numpy"]


get_requires_for_build_editable = get_requires_for_build_wheel
get_requires_for_build_sdist = get_requires_for_build_wheel
