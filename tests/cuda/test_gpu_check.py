"""The GPU check's own promises. .ci/run also rehearses the whole of it."""

import importlib
import json
import os
import sys
import tarfile
from functools import partial

import pytest

import gpu_check
from building import ROOT, run
from checking.stages import Phase


def python(code):
    return lambda context: context.run(sys.executable, "-c", code)


def in_turn(**stages):
    return [Phase({name: stage}, share=1) for name, stage in stages.items()]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def check(monkeypatch, out):
    """Runs the check, and returns its verdict and each stage's record."""

    def check(phases, *arguments):
        monkeypatch.setattr(gpu_check, "PHASES", phases)
        status = gpu_check.main(["--out", str(out), *arguments])
        summary = json.loads((out / "summary.json").read_text())
        assert status == (summary["verdict"] != "passed")
        return summary["verdict"], summary["stages"]

    return check


def outcomes(records):
    return [record["outcome"] for record in records.values()]


def archived(out, name):
    with tarfile.open(out / "logs.tar.gz") as archive:
        return archive.extractfile(f"logs/{name}").read().decode()


# ---- Stages ----


def test_a_failing_stage_does_not_stop_the_rest_and_two_files_are_left(check, out):
    phases = in_turn(
        fails=python("raise SystemExit('broken')"),
        raises=lambda _: 1 / 0,
        passes=python("print(7)"),
    )
    verdict, records = check(phases)
    assert (verdict, outcomes(records)) == ("failed", ["failed", "failed", "passed"])
    assert records["fails"]["faults"] == ["exit status 1: broken"]
    assert sorted(os.listdir(out)) == ["logs.tar.gz", "summary.json"]
    assert archived(out, "passes.log").endswith("7\n")
    assert check(phases, "--stage", "passes")[0] == "passed"


def test_the_build_is_for_this_device_alone_and_its_failure_stops_the_check(
    check, monkeypatch, tmp_path
):
    stand_in = tmp_path / "python"
    stand_in.write_text(
        '#!/bin/sh\necho "[$TORCH_CUDA_ARCH_LIST] $WARPNORM_INSTRUCTION_SETS"; exit 1'
    )
    stand_in.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(stand_in))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;8.0;9.0")
    verdict, records = check(gpu_check.PHASES)
    assert (verdict, records.pop("build")["faults"]) == ("failed", ["exit status 1: [] baseline"])
    assert set(outcomes(records)) == {"not run"}


def test_a_stage_that_runs_out_of_time_leaves_the_next_its_share(check):
    phases = in_turn(hangs=python("import time; time.sleep(600)"), passes=lambda _: None)
    verdict, records = check(phases, "--minutes", "0.06")
    assert (verdict, outcomes(records)) == ("incomplete", ["timed out", "passed"])


def test_a_check_that_is_killed_has_left_the_earlier_stages_results(check, out):
    seen = []
    check(in_turn(first=python("1"), second=lambda _: seen.append(archived(out, "first.log"))))
    assert seen


# ---- Counting tests ----

SUITE = """
import pathlib, time, pytest
pytestmark = pytest.mark.gpu
def test_passes(): pass
def test_fails(): assert 1 == 2, "off by one"
def test_skips(): pytest.skip("needs two GPUs")
def test_hangs(): pathlib.Path(__file__).with_name("hanging").touch(); time.sleep(600)
def test_is_left_out(): pass
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_that_is_cut_short_says_what_ran_failed_and_was_left_out(check, tmp_path, workers):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "test_extra.py").write_text("import a_missing_package")

    def cut_short(context):
        while not (tmp_path / "hanging").exists() and not context.time_is_up.wait(0.1):
            pass
        context.time_is_up.wait(1)  # For the worker's last message to arrive.
        context.time_is_up.set()

    def tests(context):
        gpu_check.run_tests(context, f"-n{workers}", f"--rootdir={tmp_path}", str(tmp_path))

    verdict, records = check([Phase({"tests": tests, "clock": cut_short}, 1)], "--minutes", "2")
    found = records["tests"]
    assert verdict == "failed"
    assert found["counts"] == {"ran": 2, "failed": 1, "skipped": 1, "left out": 2}
    assert found["faults"] == ["test_suite.py::test_fails: AssertionError: off by one"]
    assert found["unfinished"] == ["test_suite.py::test_hangs"]
    assert found["skipped"] == {
        "all of test_extra.py: ModuleNotFoundError: No module named 'a_missing_package'": 1,
        "needs two GPUs": 1,
    }


@pytest.mark.parametrize(("marks", "selected"), [("gpu", False), ("gpu and download", True)])
def test_a_download_runs_only_if_it_is_asked_for_by_name(tmp_path, marks, selected):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n@pytest.mark.gpu\n@pytest.mark.download\ndef test_fetches(): pass"
    )
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "-p", "conftest"]
    listing = run(*command, "--collect-only", "-m", marks, tmp_path, fails=not selected)
    assert ("test_fetches" in listing) == selected


# ---- The sanitizer ----

BAD_WRITE = "========= Invalid __global__ write of size 4 bytes\n=========     at kernel()+0x70"
RACE = "========= Error: Race reported between Write access at kernel()+0x90"


@pytest.mark.parametrize(
    ("prints", "then", "outcome", "mentions"),
    [
        (BAD_WRITE, "exit 1", "failed", "write of size 4 bytes at kernel"),
        (RACE, "exec /bin/sleep 600", "failed", "Race reported"),
        ("========= COMPUTE-SANITIZER", "exec /bin/sleep 600", "timed out", "ran"),
        ("========= ERROR SUMMARY: 0 errors", "exit 0", "failed", "no test ran"),
        ("========= Error: Device not supported", "exit 1", "unavailable", "this device"),
        (None, None, "unavailable", "not on PATH"),
    ],
)
def test_a_sanitizer_s_verdict(check, monkeypatch, tmp_path, prints, then, outcome, mentions):
    if prints:
        sanitizer = tmp_path / "compute-sanitizer"
        sanitizer.write_text(f"#!/bin/sh\necho '{prints}'\n{then}\n")
        sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    phases = in_turn(memcheck=partial(gpu_check.sanitize, "memcheck"))
    _, records = check(phases, "--minutes", "0.08" if "sleep" in str(then) else "1")
    assert outcomes(records) == [outcome]
    assert mentions in str(records)


# ---- The benchmark ----


def test_the_benchmark_s_cases_suit_a_gpu_and_cover_every_op(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script = importlib.import_module("run")
    sweeps = (f"{each.cases} --shape {each.shapes}" for each in gpu_check.SWEEPS)
    covered = set()
    for options in [*gpu_check.BENCHMARKS.values(), *sweeps]:
        parsed = script.make_parser().parse_args([*options.split(), "--dtype", "bf16"])
        cases = list(script.select_cases(parsed, "cuda"))
        assert cases, options
        for case in cases:
            script.check_case(case)
            covered.add((case.op.name, case.layout))
    assert covered == {(op.name, each) for op in script.OPS.values() for each in op.grid.layouts}
