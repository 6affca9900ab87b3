"""Gives every contender the same memory: a warm heap on huge pages.

warpnorm asks for huge pages for its large outputs and torch does not, so under glibc's defaults
much of a race is over page faults. This file imports nothing slow, since it may restart Python.
"""

import argparse
import os
import platform
import sys

TUNABLES = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736:glibc.malloc.hugetlb=1"
OLDEST_GLIBC = (2, 35)  # Earlier ones ignore `hugetlb`.

PARSER = argparse.ArgumentParser(add_help=False)
PARSER.add_argument(
    "--allocator",
    choices=("equal", "default"),
    default="equal",
    help="a warm heap on huge pages for all, or the process's own; default: %(default)s",
)


def restart_as_asked() -> None:
    """Runs the command again if need be, since glibc reads its settings when a process starts."""
    current = os.environ.get("GLIBC_TUNABLES", "")
    if PARSER.parse_known_args()[0].allocator == "equal" and TUNABLES not in current:
        tunables = f"{current}:{TUNABLES}" if current else TUNABLES
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": tunables})


def in_use() -> str:
    if TUNABLES not in os.environ.get("GLIBC_TUNABLES", ""):
        return "default"
    name, version = platform.libc_ver()
    obeyed = name == "glibc" and tuple(map(int, version.split("."))) >= OLDEST_GLIBC
    return "equal" if obeyed else "unequal"
