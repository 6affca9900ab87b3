"""The parts of benchmarks/run.py: cases, contenders, checking, timing, results and reports."""
