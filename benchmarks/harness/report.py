"""A run as text: a line for each result, then a summary for each family."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean

from .results import LIMIT, ONNX_RUNTIME, OURS, STEADY, Result, Run

Groups = dict[tuple[str, str], list[Result]]  # keyed by a caption and a mode

MODE_NAMES = {"forward": "fwd", "forward+backward": "fwd+bwd"}
LARGE_OUTPUT_MB = 64


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def title(run: Run) -> str:
    facts = run.environment
    detail = f", {facts['threads']} threads, {facts['instruction_set']}"
    detail += f", {facts.get('allocator', 'default')} allocators"
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return f"{facts['hardware']}{detail if run.device == 'cpu' else ''}; {versions}"


def columns(op: str, size: str, dtype: str, mode: str, figures: Sequence[str]) -> str:
    return f"{op:<28}{size:<19}{dtype:<6}{mode:<8}" + "".join(f"{x:>12}" for x in figures)


def heading(run: Run) -> str:
    host = ["host", "eager host"] if run.device == "cuda" else []
    names = [OURS, *host, *run.peers, "GB/s", "speed-up", "of limit", "error", "peer error"]
    return columns("op", "shape", "dtype", "mode", names)


def line(run: Run, result: Result) -> str:
    times, best = result.times, result.best_peer
    ours = times[OURS]
    hosts = (OURS, "eager") if run.device == "cuda" else ()
    figures = [
        duration(ours.seconds),
        *(duration(times[name].host_seconds) if name in times else "-" for name in hosts),
        *(duration(times[name].seconds) if name in times else "-" for name in run.peers),
        f"{result.bytes_moved / ours.seconds / 1e9:.1f}",
        ratio(result.speedup(best)),
        f"{result.speedup(LIMIT):.0%}",
        f"{ours.error:.0e}",
        f"{times[best].error:.0e}" if best else "-",
    ]
    text = columns(result.op, result.size, result.dtype, MODE_NAMES[result.mode], figures)
    return "\n".join([text, *(f"  {name} failed: {why}" for name, why in result.failures.items())])


def families(run: Run) -> Groups:
    """The results by family, with each memory format apart, and by mode."""
    groups = defaultdict(list)
    for result in run.results:
        suffix = ", channels-last" if result.layout == "channels_last" else ""
        groups[result.family + suffix, result.mode].append(result)
    return groups


def ops(run: Run) -> Groups:
    groups = defaultdict(list)
    for result in run.results:
        groups[result.op, result.mode].append(result)
    return groups


def fp32_forward_by_size(run: Run) -> Groups:
    groups = defaultdict(list)
    for result in run.results:
        if (result.dtype, result.mode) == ("fp32", "forward"):
            large = 4 * math.prod(result.shape) >= LARGE_OUTPUT_MB << 20
            size = f"{'from' if large else 'under'} {LARGE_OUTPUT_MB} MB"
            groups[f"{result.family}, {size}", result.mode].append(result)
    return groups


def comparison(
    caption: str, groups: Groups, rival: str | None, style: Callable[[float], str]
) -> Iterator[str]:
    """Each group's mean and worst ratio to `rival`, or to each case's best peer if that is None."""
    rows = []
    for (family, mode), results in groups.items():
        scored = [(x, each) for each in results if (x := each.speedup(rival or each.best_peer))]
        if scored:
            mean = geometric_mean(x for x, _ in scored)
            least, worst = min(scored, key=lambda pair: pair[0])
            rows.append(
                f"{family:<37}{MODE_NAMES[mode]:<8}{len(scored):>6}{style(mean):>9}"
                f"{style(least):>9}  {worst.op} {worst.size} {worst.dtype}"
            )
    if rows:
        yield f"\n{caption:<45}{'cases':>6}{'geomean':>9}{'worst':>9}"
        yield from rows


def losses(run: Run) -> Iterator[tuple[Result, str, float]]:
    """Each case that a peer wins, with that peer and our speed-up over it."""
    for result in run.results:
        for rival in (result.best_peer, ONNX_RUNTIME):
            if rival and (speedup := result.speedup(rival)) and speedup < 1:
                yield result, rival, speedup


def summary(run: Run) -> str:
    groups = families(run)
    if run.device == "cpu":  # half types are bound by arithmetic there, large outputs by paging
        limit = "Share of the copy limit, fp32, by output size", fp32_forward_by_size(run)
    else:
        limit = "Share of the copy limit", groups
    lines = [
        *comparison(*limit, LIMIT, "{:.0%}".format),
        *comparison("Speed-up over ONNX Runtime", groups, ONNX_RUNTIME, ratio),
        *comparison("Speed-up over the best peer, by op", ops(run), None, ratio),
        *comparison("Speed-up over the best peer", groups, None, ratio),
    ]
    if slower := list(losses(run)):
        lines.append("\nSlower than a peer:")
        for result, rival, speedup in slower:
            lines.append(f"  {result.label}: {ratio(speedup)} {rival} (noise {result.noise:.0%})")
    if noisy := [result for result in run.results if result.noise >= STEADY]:
        lines.append(f"\nStill noisier than {STEADY:.0%}:")
        lines += [f"  {result.label}: {result.noise:.0%}" for result in noisy]
    if failed := sorted({name for result in run.results for name in result.failures}):
        lines.append(f"\nLeft out of the cases in which they failed: {', '.join(failed)}")
    return "\n".join(lines)
