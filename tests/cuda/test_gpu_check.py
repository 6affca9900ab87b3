"""The GPU check's own promises."""

import json
import sys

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
