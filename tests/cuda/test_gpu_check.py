"""The GPU check's own promises."""

import json
import sys

import pytest

import gpu_check


def python(code):
    return lambda context: context.run(sys.executable, "-c", code), 1


def check(monkeypatch, folder, stages, *arguments):
    monkeypatch.setattr(gpu_check, "STAGES", stages)
    status = gpu_check.main(["--out", str(folder), *arguments])
    summary = json.loads((folder / "summary.json").read_text())["stages"]
    return status, {name: stage["outcome"] for name, stage in summary.items()}


def test_a_failing_stage_does_not_stop_the_rest(monkeypatch, tmp_path):
    stages = {
        "fails": python("raise SystemExit('broken')"),
        "missing": (lambda context: context.run(tmp_path / "no-such-tool"), 1),
        "passes": python("print('fine')"),
    }
    outcomes = {"fails": "failed", "missing": "failed", "passes": "passed"}
    assert check(monkeypatch, tmp_path, stages) == (1, outcomes)
    assert (tmp_path / "fails.log").read_text().endswith("broken\n")
    assert "No such file" in (tmp_path / "missing.log").read_text()
    assert check(monkeypatch, tmp_path, stages, "--stage", "passes") == (0, {"passes": "passed"})


def test_a_stage_is_stopped_when_its_time_is_up(monkeypatch, tmp_path):
    stages = {"hangs": python("import time; time.sleep(600)"), "passes": (lambda _: True, 1)}
    outcomes = {"hangs": "timed out", "passes": "passed"}
    assert check(monkeypatch, tmp_path, stages, "--minutes", "0.12") == (1, outcomes)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_what_a_sanitizer_finds_fails_the_check(tool, monkeypatch, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "$2 found an error"\nexit $4\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert check(monkeypatch, tmp_path, gpu_check.STAGES, "--stage", tool) == (1, {tool: "failed"})
    assert (tmp_path / f"{tool}.log").read_text().endswith(f"{tool} found an error\n")
