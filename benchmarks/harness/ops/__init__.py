"""Every op that the benchmark measures, by name."""

from . import activations, channels, fusions, losses, residuals, rotary, rows

OPS = {
    op.name: op
    for part in (rows, activations, channels, fusions, residuals, rotary, losses)
    for op in part.OPS
}
