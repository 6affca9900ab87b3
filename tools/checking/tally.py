"""A pytest plugin that notes each result as it comes, so that a killed run can still be counted.

pytest -p checking.tally --tally=FILE, and then `read(FILE)`.
"""

import json
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--tally", type=Path, help="the file to note results in")
    parser.addoption("--one-per-file", action="store_true", help="run each file's first test alone")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to the main process.
        config.pluginmanager.register(_Notes(config.getoption("tally")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("one_per_file"):
        first = {item.path: item for item in reversed(items)}
        items[:] = reversed(first.values())


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """A file that needs a package which this machine lacks is skipped."""
    report = yield
    if report.failed and "ImportError while importing" in report.longreprtext:
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, _cause(report))
    return report


def _cause(report: Any) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    lines = report.longreprtext.splitlines()
    return next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])


class _Notes:
    def __init__(self, path: Path) -> None:
        self.path = path

    def note(self, **fields: object) -> None:
        with self.path.open("a") as file:
            print(json.dumps(fields), file=file)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.note(selected=len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.note(selected=len(ids))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.note(file=report.nodeid, outcome=report.outcome, cause=_cause(report))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.note(test=nodeid, outcome="started")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            text = report.longreprtext  # pytest itself prints it only if it gets to the end.
            self.note(test=report.nodeid, outcome=report.outcome, cause=_cause(report), text=text)
        elif report.when == "call":
            self.note(test=report.nodeid, outcome="passed")


@dataclass
class Tally:
    selected: int | None = None  # None until the tests have been collected.
    outcomes: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # The first cause, by test or file.
    skips: Counter[str] = field(default_factory=Counter)  # By cause.

    @property
    def unfinished(self) -> list[str]:
        return [test for test, outcome in self.outcomes.items() if outcome == "started"]

    @property
    def counts(self) -> dict[str, int]:
        if self.selected is None:
            return {"ran": 0}
        each = Counter(self.outcomes.values())
        ran = each["passed"] + each["failed"]
        return {
            "ran": ran,
            "failed": each["failed"],
            "skipped": each["skipped"],
            "left out": self.selected - ran - each["skipped"],
        }


def read(path: Path) -> Tally:
    tally = Tally()
    text = path.read_text() if path.exists() else ""
    for note in map(json.loads, text.split("\n")[:-1]):  # The last line may be half written.
        tally.selected = note.get("selected", tally.selected)
        if "test" in note:
            tally.outcomes[note["test"]] = note["outcome"]
        if note.get("outcome") == "failed":
            tally.failures.setdefault(note.get("test") or note["file"], note["cause"])
        elif note.get("outcome") == "skipped":
            where = f"all of {note['file']}: " if "file" in note else ""
            tally.skips[where + note["cause"]] += 1
    return tally
