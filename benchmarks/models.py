"""What warpnorm does for whole models, beside eager PyTorch and Inductor.

Needs transformers, and diffusers for dit and vae_decoder. Runs on the GPU if there is one.
"""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from harness import allocator

if __name__ == "__main__":
    allocator.restart_as_asked()

import torch
import transformers

from harness import one_token, zoo
from harness.environment import describe
from harness.model_race import PHASES, Effort, race
from harness.model_results import ModelResult, ModelRun
from harness.phases import DECODE_STEPS
from harness.treatments import EAGER, RIVALS, STEPS, treat, treatment


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, parents=[allocator.PARSER])
    add, steps = parser.add_argument, "; ".join(f"{name}: {x}" for name, x in STEPS.items())
    add("models", nargs="*", help=f"Hub names, folders, or by default {', '.join(zoo.BUILT)}")
    add("--phases", nargs="+", choices=PHASES, default=list(PHASES), help="default: all")
    add("--against", nargs="+", type=treatment, help=f"beside eager; steps joined by +. {steps}")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--one-token", action="store_true", help="in place of all that, time single modules")
    instead("--peaks", action="store_true", help="or find whole language models' peaks; needs peft")
    for size in zoo.Text._fields:
        add(f"--{size}", type=int, help="of a language model")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--rounds", type=int, default=9, help="the fewest for a phase; default: %(default)s")
    add("--seconds", type=float, default=8, help="the least time for a phase; default: %(default)s")
    add("--patience", type=float, help="the most for a noisy phase; default: thrice --seconds")
    add("--warm-cache", action="store_true", help="let Inductor use what it has compiled before")
    add("--json", type=Path, metavar="FILE", help="save the results, after each one")
    options = parser.parse_args(argv)
    if options.patience is None:
        options.patience = 3 * options.seconds
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"cannot write {options.json}: name a file in a directory that exists")
    for name, least in {"layers": 1, "batch": 1, "tokens": DECODE_STEPS, "rounds": 2}.items():
        if (given := getattr(options, name)) is not None and given < least:
            parser.error(f"--{name} must be at least {least}, but is {given}")
    return options


def race_models(options: argparse.Namespace) -> Iterator[ModelResult]:
    effort = Effort(options.rounds, options.seconds, options.patience)
    text = zoo.Text(options.layers, options.batch, options.tokens)
    rivals = {phase: options.against or RIVALS[phase] for phase in options.phases}
    steps = {step for each in rivals.values() for rival in each for step in rival.split("+")}
    for step in steps & {"patch", "backend", "inductor"}:  # Imports and probes, paid once.
        with treat(gelu := transformers.activations.NewGELUActivation(), step):
            gelu(torch.randn(2, 8, device=options.device))
    for name in options.models or zoo.BUILT:
        torch.manual_seed(0)
        subject = zoo.BUILT[name](text) if name in zoo.BUILT else zoo.pretrained(name, text)
        subject = subject.to(options.device, getattr(torch, options.dtype))
        print(f"\n{name}: {subject.size}")
        for phase in options.phases:
            if phase != "decode" or subject.generates:
                torch.compiler.reset()
                yield from race(Path(name).name, subject, phase, rivals[phase], effort)


def line(result: ModelResult) -> str:
    cells = []
    if result.seconds:
        cells += [f"{result.seconds * 1e3:9.4g} ms", f"{result.speedup:.2f}x"]
    if result.rounds:
        low, high = result.quartiles
        cells += [f"({low:.2f} to {high:.2f} in {result.rounds} rounds)"]
        cells += [f"first call {result.first_call_seconds:4.1f} s"]
    if result.peak_bytes:
        cells += [f"peak {result.peak_bytes / 1e6:.0f} MB {result.peak:.2f}"]
    if result.products:
        cells += [f"{result.products:.0%} in matrix products and convolutions"]
    return f"{result.model:16} {result.phase:9} {result.treatment:40}{'  '.join(cells)}"


def measure(options: argparse.Namespace) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    machine = describe(options.device, peers=[])
    machine["cold_cache"] = not options.warm_cache
    machine["versions"]["transformers"] = transformers.__version__
    print(
        f"{machine['hardware']}, {machine['instruction_set']}, {machine['threads']} threads, "
        f"{machine['allocator']} allocators, torch {torch.__version__}, "
        f"transformers {transformers.__version__}"
    )
    if options.one_token:
        results = one_token.rows(options.device, options.seconds, options.patience)
    elif options.peaks:
        from harness import peaks  # Only this run needs peft.

        results = peaks.rows(options.device)
    else:
        results = race_models(options)
    run, speedups = ModelRun(machine), defaultdict(list)
    for result in results:
        print(line(result), flush=True)
        run.results.append(result)
        if options.json:
            run.save(options.json)
        if result.rounds and result.treatment != EAGER:
            speedups[result.phase, result.treatment].append(result.speedup)
    print()
    for (phase, name), values in speedups.items():
        print(f"{'geometric mean':16} {phase:9} {name:54}{statistics.geometric_mean(values):.2f}x")


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    with tempfile.TemporaryDirectory() as empty:
        cold = {} if options.warm_cache else {"TORCHINDUCTOR_CACHE_DIR": empty}
        # The treatments of a model share its code, and so Dynamo's count of recompilations.
        with mock.patch.dict(os.environ, cold), torch._dynamo.config.patch(recompile_limit=64):
            measure(options)


if __name__ == "__main__":
    main()
