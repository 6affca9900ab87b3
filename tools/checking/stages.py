"""Runs stages within a time limit. Whenever it is cut short, it has left what it knew so far."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tarfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SUMMARY, ARCHIVE = "summary.json", "logs.tar.gz"
POLL_SECONDS = 0.05
GRACE_SECONDS = 2  # For ninja to end its compilers, which it puts in process groups of their own.
PRINTED_LINES = 8  # Of a stage's faults. The summary has more, and the logs have all.


class OutOfTime(Exception):
    """The stage's time is up."""


class Unavailable(Exception):
    """This machine cannot run the stage, which says nothing about the kernels."""


@dataclass
class Context:
    """What one stage works with, and what it has found."""

    name: str
    folder: Path
    rehearse: bool
    time_is_up: threading.Event
    faults: list[str] = field(default_factory=list)
    findings: dict[str, Any] = field(default_factory=dict)

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name}.log"

    def run(self, *command: str | Path, **variables: str) -> None:
        """Runs a command on the sources in ROOT. Its failure is a fault of the stage."""
        words = shlex.join(map(str, command))
        usual = {
            "PYTHONPATH": f"{ROOT / 'python'}:{ROOT / 'tools'}",
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
        }
        with self.log.open("a") as log:
            print("$", *map("=".join, variables.items()), words, file=log, flush=True)
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | usual | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        while process.poll() is None:
            if self.time_is_up.wait(POLL_SECONDS):
                _end(process)
                raise OutOfTime
        if process.returncode:
            last_line = self.log.read_text(errors="replace").rstrip().rpartition("\n")[2]
            self.faults.append(f"exit status {process.returncode}: {last_line}")


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


Stage = Callable[[Context], None]


@dataclass(frozen=True)
class Phase:
    """Stages that run at the same time.

    They get their share of the time that is left when they start. A phase with no share is one
    that the later ones need: it takes as long as it must, and unless it passes they do not run.
    """

    stages: dict[str, Stage]
    share: int | None


def _attempt(stage: Stage, context: Context) -> dict[str, Any]:
    """A fault counts even if the stage then runs out of time."""
    start, outcome = time.monotonic(), "passed"
    try:
        stage(context)
    except OutOfTime:
        outcome = "timed out"
    except Unavailable as reason:
        outcome, context.faults, context.findings = "unavailable", [], {"reason": str(reason)}
    except Exception as error:  # The check's own mistake must not cost the other stages.
        context.faults.append(repr(error))
        with context.log.open("a") as log:
            traceback.print_exc(file=log)
    record = {"outcome": outcome, "seconds": round(time.monotonic() - start)}
    if context.faults:
        record |= {"outcome": "failed", "faults": context.faults}
    return record | context.findings


def _run_together(
    stages: dict[str, Stage], seconds: float, folder: Path, rehearse: bool
) -> tuple[dict[str, dict[str, Any]], bool]:
    """Each stage's record, and whether the user interrupted them."""
    time_is_up, interrupted = threading.Event(), False
    with ThreadPoolExecutor(len(stages)) as pool:
        attempts = {
            name: pool.submit(_attempt, stage, Context(name, folder, rehearse, time_is_up))
            for name, stage in stages.items()
        }
        try:
            wait(attempts.values(), seconds)
        except KeyboardInterrupt:
            interrupted = True
        time_is_up.set()
    return {name: attempt.result() for name, attempt in attempts.items()}, interrupted


def _verdict(records: dict[str, dict[str, Any]]) -> str:
    outcomes = {record["outcome"] for record in records.values()}
    return "failed" if "failed" in outcomes else "incomplete" if outcomes - {"passed"} else "passed"


def _save(summary: dict[str, Any], logs: Path, out: Path) -> None:
    (out / SUMMARY).write_text(json.dumps(summary, indent=1) + "\n")
    with tarfile.open(out / ARCHIVE, "w:gz") as archive:
        archive.add(logs, arcname="logs")


def _print(name: str, record: dict[str, Any]) -> None:
    counts = (f"{count} {what}" for what, count in record.get("counts", {}).items())
    detail = record.get("reason") or ", ".join(counts)
    print(
        f"{name:<11}{record['outcome']:<12}{record['seconds']:>4} s  {detail}".rstrip(), flush=True
    )
    for fault in record.get("faults", [])[:PRINTED_LINES]:
        print(f"  {fault:.200}", flush=True)


def run(phases: list[Phase], seconds: float, logs: Path, out: Path, rehearse: bool) -> str:
    """Returns the verdict. The summary and the archive in `out` are renewed after each phase."""
    deadline = time.monotonic() + seconds - GRACE_SECONDS
    records = {name: {"outcome": "not run"} for phase in phases for name in phase.stages}

    def save() -> None:
        _save({"verdict": _verdict(records), "rehearsal": rehearse, "stages": records}, logs, out)

    save()
    for index, phase in enumerate(phases):
        allowed = deadline - time.monotonic()
        if phase.share:
            allowed *= phase.share / sum(each.share or 0 for each in phases[index:])
        found, interrupted = _run_together(phase.stages, allowed, logs, rehearse)
        records |= found
        save()
        for name, record in found.items():
            _print(name, record)
        if interrupted or (not phase.share and _verdict(found) != "passed"):
            break
    return _verdict(records)
