"""The runs behind the manual's figures."""

from dataclasses import dataclass
from pathlib import Path

from .model_results import ModelRun
from .results import Run

_BRIEFLY = "--seconds 4 --patience 0 --warm-cache"
RUNS = {
    "training": f"models.py smollm2 resnet50 vit --phases training {_BRIEFLY}",
    "inference": "models.py smollm2 efficientnet_b0 dit qwen3 resnet50 vae_decoder"
    f" --phases inference decode {_BRIEFLY}",
    "peaks": "models.py --peaks",
    "kernels": "run.py --dtype fp32 --patience 1",
    "one-token": "models.py --one-token --seconds 0.3",
}


def command(name: str) -> str:
    return f"benchmarks/{RUNS[name]} --json benchmarks/results/{name}.json"


@dataclass(frozen=True)
class Published:
    folder: Path

    def kernels(self) -> Run:
        return Run.load(self.folder / "kernels.json")

    def models(self, name: str) -> ModelRun:
        return ModelRun.load(self.folder / f"{name}.json")
