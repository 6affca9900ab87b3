"""The runs behind the manual's figures."""

from dataclasses import dataclass
from pathlib import Path

from .model_results import ModelRun
from .results import Run

RUNS = {
    "kernels": "run.py --peers eager compile onnxruntime --patience 4 --plot docs/speedup.png",
    "inference": "models.py resnet50 efficientnet_b0 convnext vit dit vae_decoder llama gemma3 bert"
    " mamba2 HuggingFaceTB/SmolLM2-135M-Instruct --phases inference --seconds 5 --warm-cache",
    "training": "models.py --memory --against inductor checkpointing patch+recompute"
    " backend+recompute --seconds 10 --patience 20 --warm-cache --plot docs/memory.png",
    "default-allocator": "run.py --allocator default --op layer_norm rms_norm swiglu --patience 2",
    "scaling": "run.py --op layer_norm rms_norm swiglu --shape 2048x4096 20480x4096 --dtype fp32"
    " --mode forward --peers",
    "first-call": "models.py vit --phases inference --against backend inductor --seconds 0",
    "one-token": "models.py --one-token --seconds 0.3",
}


def command(name: str) -> str:
    return f"benchmarks/{RUNS[name]} --json benchmarks/results/{name}.json"


@dataclass(frozen=True)
class Published:
    folder: Path

    def kernels(self, name: str = "kernels") -> Run:
        return Run.load(self.folder / f"{name}.json")

    def models(self, name: str) -> ModelRun:
        return ModelRun.load(self.folder / f"{name}.json")
