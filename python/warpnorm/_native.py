"""Loads the compiled library, after checking that it was built for this torch."""

import hashlib
import importlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import torch

PACKAGE = Path(__file__).resolve().parent
_RECORD = PACKAGE / "_build.json"
_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir ."

if not _RECORD.exists():
    raise ImportError(f"warpnorm in {PACKAGE} is not built. In its source folder, run: {_REBUILD}")

BUILD: dict[str, Any] = json.loads(_RECORD.read_text())

if BUILD["torch"] != str(torch.__version__):
    raise ImportError(
        f"warpnorm was built against torch {BUILD['torch']}, but this is torch "
        f"{torch.__version__}. Rebuild it from its source folder: {_REBUILD}"
    )

torch.ops.load_library(PACKAGE / "lib/libwarpnorm.so")
bindings: Any = importlib.import_module("warpnorm._C")


@cache
def fingerprint() -> str:
    """Of this build: its libraries, its record and its Python code."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*")):
        if path.suffix in (".so", ".json", ".py"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
