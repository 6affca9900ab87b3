"""The manual's blocks of figures, as Markdown. Each public function is one."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean
from typing import Any

from . import report
from .model_results import ModelResult, ModelRun
from .published import RUNS, Published, command
from .results import LIMIT, ONNX_RUNTIME, OURS, STEADY, Result

_MODES = {"forward": "Forward", "forward+backward": "Forward and backward"}
_NAMES = {
    "resnet50": "ResNet-50",
    "efficientnet_b0": "EfficientNet-B0",
    "convnext": "ConvNeXt-T",
    "vit": "ViT",
    "dit": "DiT",
    "vae_decoder": "VAE decoder",
    "llama": "Llama, bf16",
    "gemma3": "Gemma 3, bf16",
    "bert": "BERT",
    "mamba2": "Mamba-2",
    "SmolLM2-135M-Instruct": "SmolLM2-135M",
    "patch": "`patch`",
    "backend": "Backend",
    "inductor": "Inductor",
    "checkpointing": "Checkpointing",
    "patch+recompute": "`patch`, `recompute`",
    "backend+recompute": "Backend, `recompute`",
    "avx2": "AVX2",
    "avx512": "AVX-512",
    "avx512_bf16": "AVX-512 with BF16",
}
_X = "\N{MULTIPLICATION SIGN}"


def _name(key: str) -> str:
    return _NAMES.get(key, key)


def _times(ratio: float) -> str:
    return f"{ratio:.2f}{_X}"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def _table(head: Sequence[str], rows: Iterable[Sequence[object]], texts: int = 1) -> str:
    """The first `texts` columns are words, and the others figures."""
    rule = "|" + "---|" * texts + "--:|" * (len(head) - texts)
    first, *rest = ("| " + " | ".join(map(str, row)) + " |" for row in (head, *rows))
    return "\n".join([first, rule, *rest])


def commands(published: Published) -> str:
    lines = (
        " \\\n    ".join(textwrap.wrap(f"python {command(name)}", 94, break_on_hyphens=False))
        for name in RUNS
    )
    return "\n".join(["```sh", *lines, "```"])


def machine(published: Published) -> str:
    return _measured_on("The figures", published.kernels().environment)


def _measured_on(subject: str, facts: dict[str, Any]) -> str:
    return _paragraph(
        f"{subject} are from {facts['threads']} threads on {facts['hardware']} with "
        f"{_name(facts['instruction_set'])}, under torch {facts['versions']['torch']}."
    )


# ---- Kernels ----


def _speedups(results: Iterable[Result], mode: str) -> list[float]:
    return [x for each in results if each.mode == mode and (x := each.speedup(each.best_peer))]


def _means(results: list[Result]) -> list[str]:
    """For each mode, with the worst case in brackets."""
    modes = (_speedups(results, mode) for mode in _MODES)
    return [f"{_times(geometric_mean(each))} ({min(each):.2f})" if each else "" for each in modes]


def _by(caption: str, results: list[Result], key: Callable[[Result], str]) -> str:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    rows = [[name, len(own), *_means(own)] for name, own in [*groups.items(), ("**All**", results)]]
    return _table([caption, "Cases", *_MODES.values()], rows)


def by_family(published: Published) -> str:
    return _by("Ops", published.kernels().results, lambda x: x.family[0].upper() + x.family[1:])


def by_op(published: Published) -> str:
    return _by("Op", published.kernels().results, lambda result: f"`{result.op}`")


def without_dropout(published: Published) -> str:
    rest = [result for result in published.kernels().results if "dropout" not in result.op]
    forward, training = (_times(geometric_mean(_speedups(rest, mode))) for mode in _MODES)
    return _paragraph(
        f"Dropout lifts the means: without it they are {forward} forward and {training} with "
        "backward."
    )


def _case(result: Result) -> list[str]:
    size = result.size.replace("x", _X).replace(" CL", ", channels-last")
    return [f"`{result.op}`", size, result.dtype]


def loss_count(published: Published) -> str:
    run = published.kernels()
    lost = list(report.losses(run))
    if not lost:
        return f"None of the {len(run.results)} cases is slower than a peer."
    result, _, speedup = min(lost, key=lambda loss: loss[2])
    op, size, dtype = _case(result)
    return _paragraph(
        f"A peer is faster in {len({result.label for result, _, _ in lost})} of the "
        f"{len(run.results)} cases. The worst is {_times(speedup)}, for {op} on {size} in {dtype}."
    )


def losses(published: Published) -> str:
    rows = [
        [*_case(result), _MODES[result.mode], rival, _times(speedup), f"{result.noise:.0%}"]
        for result, rival, speedup in report.losses(published.kernels())
    ]
    head = ["Op", "Shape", "dtype", "Mode", "Peer", "Speed-up", "Noise"]
    return loss_count(published) + (f"\n\n{_table(head, rows, texts=5)}" if rows else "")


def noise(published: Published) -> str:
    levels = [result.noise for result in published.kernels().results]
    return _paragraph(
        f"The noise is under {STEADY:.0%} in {sum(level < STEADY for level in levels)} of the "
        f"{len(levels)} cases, and {max(levels):.0%} at most."
    )


def allocators(published: Published) -> str:
    default = published.kernels("default-allocator").results
    labels = {result.label for result in default}
    equal = [result for result in published.kernels().results if result.label in labels]
    rows = [
        [name, len(results), *_means(results)]
        for name, results in (("Equal", equal), ("glibc's defaults", default))
    ]
    return _table(["Allocators", "Cases", *_MODES.values()], rows)


def onnx_runtime(published: Published) -> str:
    run = published.kernels()
    rows = [[*_case(each), _times(x)] for each in run.results if (x := each.speedup(ONNX_RUNTIME))]
    head = ["Op", "Shape", "dtype", f"Over version {run.environment['versions'][ONNX_RUNTIME]}"]
    return _table(head, rows, texts=3)


def one_row(published: Published) -> str:
    rows = [
        [*_case(each), *(f"{each.times[name].seconds * 1e6:.1f} µs" for name in (OURS, "eager"))]
        for each in published.kernels().results
        if each.shape[:-1] == (1,) and each.mode == "forward"
    ]
    return _table(["Op", "Shape", "dtype", OURS, "Eager"], rows, texts=3)


def scaling(published: Published) -> str:
    def figures(result: Result) -> list[str]:
        seconds = result.times[OURS].seconds
        rate = result.bytes_moved / seconds / 1e9
        return [f"{seconds * 1e3:.1f} ms", f"{rate:.1f}", f"{result.speedup(LIMIT):.0%}"]

    rows = [[*_case(each), *figures(each)] for each in published.kernels("scaling").results]
    return _table(["Op", "Shape", "dtype", "Time", "GB/s", "Share of the limit"], rows, texts=3)


# ---- Models ----


def _of(run: ModelRun, treatment: str) -> dict[str, ModelResult]:
    return {result.model: result for result in run.results if result.treatment == treatment}


def _rivals(run: ModelRun) -> list[str]:
    return list(dict.fromkeys(x.treatment for x in run.results if x.treatment != "eager"))


def _mean(run: ModelRun, treatment: str) -> str:
    return _times(geometric_mean(result.speedup for result in _of(run, treatment).values()))


def _speed_table(run: ModelRun) -> str:
    def cell(result: ModelResult) -> str:
        low, high = result.quartiles
        return f"{_times(result.speedup)} ({low:.2f}\N{EN DASH}{high:.2f})"

    rivals, rows = _rivals(run), []
    for model, eager in _of(run, "eager").items():
        cells = (cell(_of(run, rival)[model]) for rival in rivals)
        rows.append([_name(model), f"{eager.seconds * 1e3:,.0f} ms", eager.rounds, *cells])
    rows.append(["**Geometric mean**", "", "", *(_mean(run, rival) for rival in rivals)])
    return _table(["Model", "Eager", "Rounds", *map(_name, rivals)], rows)


def inference(published: Published) -> str:
    return _speed_table(published.models("inference"))


def training(published: Published) -> str:
    return _speed_table(published.models("training"))


def memory(published: Published) -> str:
    run = published.models("training")
    columns = [_of(run, rival) for rival in _rivals(run)]
    rows = [
        [_name(model), *(f"{each[model].kept:.2f}, {each[model].peak:.2f}" for each in columns)]
        for model in _of(run, "eager")
    ]
    return _table(["Model", *map(_name, _rivals(run))], rows)


def one_line(published: Published) -> str:
    inferring = _of(published.models("inference"), "backend")
    rows = [
        [_name(model), _times(inferring[model].speedup), _times(x.speedup), f"{x.kept:.0%}"]
        for model, x in _of(published.models("training"), "backend+recompute").items()
    ]
    return _table(["Model", "Inference speed", "Training speed", "Memory kept for backward"], rows)


def inference_summary(published: Published) -> str:
    run = published.models("inference")
    ranked = sorted(_of(run, "backend").values(), key=lambda result: result.speedup)
    least, most = (f"{_times(x.speedup)} for {_name(x.model)}" for x in (ranked[0], ranked[-1]))
    return _paragraph(
        f"Over {len(ranked)} models, the backend runs inference at {_mean(run, 'backend')} of "
        f"eager's speed in the mean, from {least} to {most}. Inductor reaches "
        f"{_mean(run, 'inductor')}, and `patch` {_mean(run, 'patch')}."
    )


def training_summary(published: Published) -> str:
    run = published.models("training")

    def outcome(treatment: str) -> str:
        kept = geometric_mean(x.kept for x in _of(run, treatment).values() if x.kept is not None)
        return f"{_mean(run, treatment)} and keeps {kept:.0%}"

    return _paragraph(
        f"In training, the backend with `recompute` runs at {outcome('backend+recompute')} of "
        f"eager's memory for backward. Inductor runs at {outcome('inductor')}, and checkpointing "
        f"at {outcome('checkpointing')}."
    )


def first_call(published: Published) -> str:
    run = published.models("first-call")
    (ours,), (theirs,) = (_of(run, treatment).values() for treatment in ("backend", "inductor"))
    return _paragraph(
        f"{_name(ours.model)}'s first call takes {ours.first_call_seconds:.0f} s with the backend, "
        f"and {theirs.first_call_seconds:.0f} s with Inductor on an empty cache."
    )


def one_token(published: Published) -> str:
    shapes: dict[str, dict[str, str]] = defaultdict(dict)
    run = published.models("one-token")
    for result in run.results:
        shapes[result.phase.replace("x", _X)][f"`{result.model}`"] = _times(result.speedup)
    rows = [[shape, *cells.values()] for shape, cells in shapes.items()]
    table = _table(["Input", *next(iter(shapes.values()))], rows)
    return f"{table}\n\n{_measured_on('These', run.environment)}"
