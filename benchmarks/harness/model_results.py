"""The record of a run of `models.py`, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .results import write_record

FORMAT = 1


@dataclass(frozen=True)
class ModelResult:
    model: str
    phase: str
    treatment: str
    seconds: float
    speedup: float  # over eager: the median of the rounds
    quartiles: list[float] = field(default_factory=list)
    rounds: int = 0
    first_call_seconds: float = 0
    # As shares of eager's. Files without `peak_bytes` also have what was kept for backward, and
    # leave the weights' gradients out of the peak.
    kept: float | None = None
    peak: float | None = None
    peak_bytes: int | None = None  # Of a training step, above the weights.
    size: str = ""  # The model's depth, and its input.
    products: float | None = None  # Of eager's time, the share of matrix products and convolutions.


@dataclass(frozen=True)
class ModelRun:
    environment: dict[str, Any]
    results: list[ModelResult] = field(default_factory=list)

    def save(self, path: Path) -> None:
        write_record(path, {"models_format": FORMAT, **asdict(self)})

    @staticmethod
    def load(path: Path) -> "ModelRun":
        record = json.loads(path.read_text())
        if record.get("models_format") != FORMAT:
            raise ValueError(f"cannot load {path}: it holds no models' results of format {FORMAT}")
        return ModelRun(record["environment"], [ModelResult(**each) for each in record["results"]])
