"""The table of patterns. `patch` and the backend both apply it.

A formula's pattern looks at the form of a site, and a mixture's at its columns. A call's pattern
looks at one node, which may be the result of an earlier pattern. Each proposes a `Fusion`, and
`rewrite` decides if that is safe.
"""

from warpnorm._fusing.patterns import (
    channels,
    gated_norms,
    gates,
    losses,
    quantized,
    residuals,
    rotary,
    rows,
    unit_rows,
)

FORMULAS = (
    rows.row_norm,
    rows.modulated_norm,
    gates.gate,
    gates.activation,
    channels.frozen_batch_norm,
)
LOSSES = (losses.head_then_loss, losses.loss)
MIXTURES = (rotary.rotation,)
# In this order: each builds on those before it.
CALLS = (
    channels.channel_norm,
    channels.batch_norm_then_add,
    channels.norm_then_activation,
    channels.block_end,
    channels.permuted_row_norm,
    gated_norms.gated_norm,
    gates.glu,
    gates.offset_gate,
    gates.clamped_gate,
    gates.packed_gate,
    unit_rows.unit_rows,
    rotary.norm_then_rotary,
    residuals.dropout_add_then_norm,
    residuals.scaled_add_then_norm,
    residuals.add_then_norm,
    quantized.norm_then_quantize,
    *LOSSES,
)
# These apply only where they are asked for.
OPTIONAL = (channels.block_end, *LOSSES)
