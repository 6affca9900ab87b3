"""The manual's blocks of figures, as Markdown. Each public function is one.

A run that was cut short lacks some results. Their rows are left out, and their cells left empty.
"""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from statistics import geometric_mean, median
from typing import Any

from . import report
from .model_results import ModelResult, ModelRun
from .published import Published
from .results import Result
from .treatments import BACKEND, EAGER, LINE

Race = dict[str, ModelResult]  # By treatment.
Races = dict[tuple[str, str], Race]  # By model and phase.

_BOTH = f"{BACKEND}+inductor"
_COLUMNS = {
    LINE: "`patch`",
    BACKEND: "Backend",
    "inductor": "Inductor",
    _BOTH: "Both",
    "inductor+frozen": "Frozen",
    f"{_BOTH}+frozen": "Both, frozen",
    "checkpointing": "Checkpointing",
    f"{LINE}+checkpointing": "Checkpointing, `patch`",
}
_NAMES = {
    "smollm2": "SmolLM2-135M",
    "qwen3": "Qwen3-0.6B",
    "bert": "BERT-base",
    "vit": "ViT-B/16",
    "resnet50": "ResNet-50",
    "efficientnet_b0": "EfficientNet-B0",
    "convnext": "ConvNeXt-T",
    "dit": "DiT-XL/2",
    "vae_decoder": "VAE decoder",
    "decode": "decoding",
    "avx2": "AVX2",
    "avx512": "AVX-512",
    "avx512_bf16": "AVX-512 with BF16",
}
# The README's: one for each kind of work, whatever it shows.
_JOBS = [
    ("smollm2", "training"),
    ("resnet50", "training"),
    ("smollm2", "decode"),
    ("qwen3", "inference"),
    ("dit", "inference"),
    ("efficientnet_b0", "inference"),
]
_X = "\N{MULTIPLICATION SIGN}"


def _name(key: str) -> str:
    return _NAMES.get(key, key)


def _times(ratio: float) -> str:
    return f"{ratio:.2f}{_X}"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first column is words, and the others figures."""
    first, *rest = ("| " + " | ".join(map(str, row)) + " |" for row in (head, *rows))
    return "\n".join([first, "|---|" + "--:|" * (len(head) - 1), *rest])


def _hardware(facts: dict[str, Any]) -> str:
    threads = f"{facts['threads']} thread{'s' * (facts['threads'] > 1)}"
    return (
        f"{threads} of {facts['hardware']} ({_name(facts['instruction_set'])}), "
        f"torch {facts['versions']['torch']}"
    )


def _source(script: str, facts: dict[str, Any]) -> str:
    """The command, as the file has recorded it, and the hardware."""
    arguments = takewhile(lambda word: word not in ("--json", "--plot"), facts["arguments"])
    return _paragraph(
        f"From `{' '.join([f'benchmarks/{script}', *arguments])}`, on {_hardware(facts)}."
    )


# ---- Models ----


def _races(run: ModelRun) -> Races:
    races: Races = defaultdict(dict)
    for result in run.results:
        races[result.model, result.phase][result.treatment] = result
    return dict(races)


def _cells(race: Race, treatments: Iterable[str], cell: Callable[[Any], str]) -> list[str]:
    return [cell(race[each]) if each in race else "" for each in treatments]


def _by_treatment(
    run: ModelRun, eager: dict[str, Callable[[Any], str]], cell: Callable[[Any], str]
) -> str:
    """A row for each race: the columns that describe eager's result, then a cell for each rival."""
    rivals = [each for each in _COLUMNS if any(x.treatment == each for x in run.results)]
    rows = [
        [
            _name(model) + f", {_name(phase)}" * (phase == "decode"),
            *(describe(race[EAGER]) for describe in eager.values()),
            *_cells(race, rivals, cell),
        ]
        for (model, phase), race in _races(run).items()
    ]
    return _table(["Model", *eager, *map(_COLUMNS.__getitem__, rivals)], rows)


def _speeds(run: ModelRun) -> str:
    def with_spread(result: ModelResult) -> str:
        low, high = result.quartiles
        return f"{result.speedup:.2f}\N{PLUS-MINUS SIGN}{(high - low) / 2:.2f}"

    eager: dict[str, Callable[[Any], str]] = {
        "Eager, ms": lambda result: f"{result.seconds * 1e3:,.0f}",
        "Products": lambda result: f"{result.products:.0%}",
    }
    return _by_treatment(run, eager, with_spread)


def _runs(published: Published) -> list[ModelRun]:
    """Those of training and inference that there are."""
    runs = []
    for name in ("training", "inference"):
        with suppress(FileNotFoundError):
            runs.append(published.models(name))
    if not runs:
        raise FileNotFoundError
    return runs


def _all_races(published: Published) -> Races:
    return {job: race for run in _runs(published) for job, race in _races(run).items()}


def jobs(published: Published) -> str:
    races, speeds = _all_races(published), [LINE, BACKEND, "inductor", _BOTH]
    rows = [
        [
            ", ".join(map(_name, job)),
            *_cells(races[job], speeds, lambda x: _times(x.speedup)),
            *_cells(races[job], [LINE, BACKEND], lambda x: f"{x.peak:.0%}" if x.peak else ""),
        ]
        for job in _JOBS
        if job in races
    ]
    head = ["Job", "`patch`", "And the backend", "Inductor alone", "With Inductor"]
    caption = (
        "Speed and peak memory against eager PyTorch, in fp32, at published widths with the depth "
        f"cut, on {_hardware(_runs(published)[0].environment)}."
    )
    return f"{_table([*head, 'Peak, `patch`', 'Peak, backend'], rows)}\n\n{_paragraph(caption)}"


def sizes(published: Published) -> str:
    found = {model: race[EAGER].size for (model, _), race in _all_races(published).items()}
    each = (f"{_name(model)}, {size}" for model, size in found.items())
    return _paragraph("; ".join(each) + ".")


def inference(published: Published) -> str:
    run = published.models("inference")
    return f"{_speeds(run)}\n\n{_source('models.py', run.environment)}"


def training(published: Published) -> str:
    run = published.models("training")
    eager: dict[str, Callable[[Any], str]] = {"Eager, MB": lambda x: f"{x.peak_bytes / 1e6:,.0f}"}
    peaks = _by_treatment(run, eager, lambda result: f"{result.peak:.0%}")
    parts = (
        _speeds(run),
        "The peak of the same steps:",
        peaks,
        _source("models.py", run.environment),
    )
    return "\n\n".join(parts)


def over_inductor(published: Published) -> str:
    races = _all_races(published).values()
    pairs = [("inductor", _BOTH), ("inductor+frozen", f"{_BOTH}+frozen")]
    ratios = [x[b].speedup / x[a].speedup for x in races for a, b in pairs if {a, b} <= x.keys()]
    ours, theirs = (
        median(race[name].first_call_seconds for race in races if name in race)
        for name in (BACKEND, "inductor")
    )
    cache = "an empty" if _runs(published)[0].environment["cold_cache"] else "a partly warm"
    return _paragraph(
        f"Above, both together run at {_times(geometric_mean(ratios))} of Inductor's own speed in "
        f"the mean, from {_times(min(ratios))} to {_times(max(ratios))}. A first call took "
        f"{ours:.0f} s with the backend alone, and {theirs:.0f} s with Inductor on {cache} cache, "
        "in the median."
    )


_NO_LOGITS = f"{LINE}, no logits"


def peaks(published: Published) -> str:
    run = published.models("peaks")
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for (model, setting), race in _races(run).items():
        if {LINE, _NO_LOGITS} <= race.keys():
            rows[model][setting] = f"{race[LINE].peak:.0%} ({race[_NO_LOGITS].peak:.0%})"
    settings = list(next(iter(rows.values())))
    table = _table(
        ["Model", *(each[0].upper() + each[1:] for each in settings)],
        [[model, *(cells.get(each, "") for each in settings)] for model, cells in rows.items()],
    )
    return f"{table}\n\n{_source('models.py', run.environment)}"


def fine_tuning(published: Published) -> str:
    results = published.models("peaks").results

    def span(treatment: str) -> str:
        shares = [x.peak for x in results if x.treatment == treatment and x.peak]
        return f"{min(shares):.0%} to {max(shares):.0%}"

    return _paragraph(
        f"In fine-tuning whole language models in bf16, a step's peak above the weights is "
        f"{span(LINE)} of stock's, and {span(_NO_LOGITS)} with `logits=False`."
    )


def one_token(published: Published) -> str:
    run = published.models("one-token")
    ranked = sorted(run.results, key=lambda result: result.speedup)
    least, most = (f"{_times(x.speedup)} (`{x.model}`)" for x in (ranked[0], ranked[-1]))
    text = f"On one token, a patched module runs at {least} to {most} of the stock one's speed."
    return f"{_paragraph(text)}\n{_source('models.py', run.environment)}"


# ---- Kernels ----


def _mean(results: Iterable[Result], mode: str) -> str:
    speedups = (each.speedup(each.best_peer) for each in results if each.mode == mode)
    return _times(geometric_mean(filter(None, speedups)))


def kernels(published: Published) -> str:
    run = published.kernels()
    rest = [result for result in run.results if "dropout" not in result.op]
    dtypes = " and ".join(dict.fromkeys(result.dtype for result in run.results))
    version = run.environment["versions"]["warpnorm"]
    text = (
        f"Over the faster of eager PyTorch and `torch.compile`, in {dtypes}, the kernels of "
        f"version {version} reach {_mean(rest, 'forward')} forward and "
        f"{_mean(rest, 'forward+backward')} with backward. These geometric means leave out "
        "dropout, where torch is unusually slow. "
    )
    if not (lost := list(report.losses(run))):
        return _paragraph(f"{text}None of the {len(run.results)} cases is slower than a peer.")
    result, _, speedup = min(lost, key=lambda loss: loss[2])
    return _paragraph(
        f"{text}A peer is faster in {len({each.label for each, _, _ in lost})} of the "
        f"{len(run.results)} cases; the worst is {_times(speedup)}, for `{result.op}` on "
        f"{result.size.replace('x', _X).replace(' CL', ', channels-last')}."
    )


def kernels_source(published: Published) -> str:
    return _source("run.py", published.kernels().environment)
