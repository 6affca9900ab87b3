"""The parts of benchmarks/run.py: cases, contenders, checking, timing, results and reports."""

import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or torch's profiler announces each use.
