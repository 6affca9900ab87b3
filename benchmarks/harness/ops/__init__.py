"""Every op that the benchmark measures, by name."""

from . import activations, channels, fusions, rows

OPS = {op.name: op for part in (rows, activations, channels, fusions) for op in part.OPS}
