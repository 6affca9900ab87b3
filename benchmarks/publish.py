"""Writes the figures in README.md and docs/performance.md from the files in benchmarks/results.

A page asks for a block of figures with `<!-- figures: name -->`, and ends it with `<!-- end -->`.
Each name is a function of harness/figures.py. It also draws docs/speedup.png, with matplotlib.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

from harness import figures
from harness.plot import plot
from harness.published import RUNS, Published, command

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md"]
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_figures(page: str, published: Published) -> str:
    def fill(block: re.Match[str]) -> str:
        try:
            text = getattr(figures, block[2])(published)
        except FileNotFoundError:
            text = "Not measured."
        return f"{block[1]}\n{text}\n\n{block[3]}"

    return BLOCK.sub(fill, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--measure",
        nargs="*",
        choices=RUNS,
        help="first make these runs again, or with no name all of them",
    )
    options = parser.parse_args()
    for name in [] if options.measure is None else options.measure or RUNS:
        if subprocess.call([sys.executable, *shlex.split(command(name))], cwd=ROOT):
            sys.exit(f"the run {name!r} failed, and the pages are unchanged")
    published = Published(ROOT / "benchmarks/results")
    for path, text in [(path, with_figures(path.read_text(), published)) for path in PAGES]:
        path.write_text(text)
    plot(published.kernels(), ROOT / "docs/speedup.png")


if __name__ == "__main__":
    main()
