"""The record of a run, and its JSON form.

A release reads every earlier format. A new field takes a default; any other change raises FORMAT,
and `load` converts the older files.
"""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

FORMAT = 1
OURS, LIMIT, ONNX_RUNTIME = "warpnorm", "limit", "onnxruntime"
STEADY = 0.15  # A case with more noise than this is timed again.


@dataclass(frozen=True)
class Measurement:
    seconds: float
    host_seconds: float
    noise: float
    error: float


@dataclass(frozen=True)
class Result:
    op: str
    family: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    mode: str
    bytes_moved: int
    times: dict[str, Measurement] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape)) + (" CL" if self.layout == "channels_last" else "")

    @property
    def label(self) -> str:
        return f"{self.op} {self.size} {self.dtype} {self.mode}"

    @property
    def best_peer(self) -> str | None:
        """The fastest rival that a PyTorch model can call. ONNX Runtime is compared apart."""
        peers = [name for name in self.times if name not in (OURS, LIMIT, ONNX_RUNTIME)]
        return min(peers, key=lambda name: self.times[name].seconds, default=None)

    @property
    def noise(self) -> float:
        """The most among the times that a speed-up is made of."""
        names = (OURS, self.best_peer, ONNX_RUNTIME)
        return max(time.noise for name, time in self.times.items() if name in names)

    def speedup(self, rival: str | None) -> float | None:
        """The rival's time over ours. Against LIMIT, that is our share of the limit."""
        if rival is None or rival not in self.times:
            return None
        return self.times[rival].seconds / self.times[OURS].seconds


@dataclass(frozen=True)
class Run:
    device: str
    peers: list[str]
    environment: dict[str, Any]
    results: list[Result] = field(default_factory=list)

    def save(self, path: Path) -> None:
        record = {"format": FORMAT, **asdict(self)}
        for result in record["results"]:
            for time in result["times"].values():
                if not math.isfinite(time["error"]):  # a peer's NaN, which JSON cannot hold
                    time["error"] = None
        write_record(path, record)

    @staticmethod
    def load(path: Path) -> "Run":
        """Raises ValueError, with the cause, if the file does not hold a run."""
        try:
            return Run._from(json.loads(path.read_text()))
        except KeyError as key:
            raise ValueError(f"cannot load {path}: it lacks the field {key}") from None
        except (TypeError, ValueError, AttributeError) as cause:
            raise ValueError(f"cannot load {path}: {cause}") from None

    @staticmethod
    def _from(record: Any) -> "Run":
        found = record.get("format") if isinstance(record, dict) else None
        if found != FORMAT:
            raise ValueError(f"expected benchmark results of format {FORMAT}, but found {found}")
        results = [_result(each) for each in record["results"]]
        return Run(record["device"], record["peers"], record["environment"], results)


def write_record(path: Path, record: dict[str, Any]) -> None:
    """As JSON, with a line for each of its results."""
    head = json.dumps({key: value for key, value in record.items() if key != "results"})
    results = ",\n".join(map(json.dumps, record["results"]))
    path.write_text(f'{head[:-1]}, "results": [\n{results}\n]}}\n')


def _result(record: dict[str, Any]) -> Result:
    times = {
        name: Measurement(**time | {"error": math.nan if time["error"] is None else time["error"]})
        for name, time in record["times"].items()
    }
    for name in {OURS, LIMIT, *times}:
        if not 0 < times[name].seconds < math.inf:
            raise ValueError(f"{name} has a time of {times[name].seconds} seconds")
    return replace(Result(**record), shape=tuple(record["shape"]), times=times)
