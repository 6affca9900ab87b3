"""Helpers for the tests that run compilers and installers."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]

# The worked example of the docs, as examples/libtorch prints it.
LIBTORCH_EXAMPLE_OUTPUT = """\
layer_norm: -1.000 -0.333 -0.333 1.667
weight gradient: 0.343 0.686 0.686 1.715
"""


def run(*command, fails=False, cwd=None, **variables):
    """Returns all that a command prints. A variable set to None is taken out of its environment."""
    environment = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
    process = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert (process.returncode != 0) == fails, process.stdout
    return process.stdout


def cmake(source, build, *prefixes, **variables):
    search = ";".join(map(str, prefixes))
    run("cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={search}", **variables)
    run("cmake", "--build", build, "--parallel", str(len(os.sched_getaffinity(0))), **variables)


def run_libtorch_example(build, *prefixes):
    cmake(ROOT / "examples/libtorch", build, *prefixes)
    return run(build / "example")


def exported_names(library):
    symbols = run("nm", "--dynamic", "--defined-only", "--demangle", "--just-symbols", library)
    return sorted(symbol.partition("(")[0] for symbol in symbols.splitlines())


def declared_names(include):
    header = Path(include, "warpnorm/warpnorm.h").read_text()
    names = re.findall(r"^WARPNORM_API [^(]*?(\w+)\(", header, re.MULTILINE)
    return sorted(f"warpnorm::{name}" for name in names)
