"""Every op that the benchmark measures, by name."""

from . import activations, channels, rows

OPS = {op.name: op for part in (rows, activations, channels) for op in part.OPS}
