"""Lets attention read shared keys and values in place, where the code copies them for each head.

    k = k[:, :, None].expand(b, groups, n, t, d).reshape(b, groups * n, t, d)    and so for v
    y = scaled_dot_product_attention(q, k, v, mask)

becomes `scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)`. In decoding on a static
cache, those copies take longer than all the norms and gates. Models make them because a GPU's fast
kernels refuse a mask with shared heads. The CPU's does not.
"""

from typing import Any

from torch.fx import Graph, Node
from torch.nn.functional import scaled_dot_product_attention

from warpnorm._fusing.dataflow import Dataflow
from warpnorm._fusing.notes import notes
from warpnorm._fusing.operands import only_reader
from warpnorm._fusing.spellings import op_of
from warpnorm._fusing.values import example, is_float_tensor, same_shape, same_sizes, storages_of

# The spellings of each step, from the copy back. The shapes say the rest.
_STEPS = ({"reshape", "flatten"}, {"expand"}, {"getitem", "unsqueeze"})


def share_heads(graph: Graph) -> None:
    flow = None
    for call in graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        if len(call.args) < 3 or not all(map(is_float_tensor, call.args[:3])):
            continue
        if not example(call).is_cpu or example(call).requires_grad:
            continue
        query, *repeated = call.args[:3]
        keys, values = (_repeat_before(each, query, call) for each in repeated)
        if not (keys and values and same_shape(keys[-1], values[-1])):
            continue
        steps = dict.fromkeys(keys[:-1] + values[:-1])  # They may be the same.
        flow = flow or Dataflow(graph)
        if not flow.obstacle({*steps, call}, call):
            call.args = query, keys[-1], values[-1], *call.args[3:]
            call.update_kwarg("enable_gqa", True)
            for step in steps:
                flow.remove(step)
                graph.erase_node(step)


def _repeat_before(copy: Any, query: Any, reader: Node) -> list[Node]:
    """The three steps that repeat each head for the query's, and then their source. Or nothing."""
    chain = [copy]
    for names in _STEPS:
        op = op_of(chain[-1])
        if not (op and op.name in names and only_reader(chain[-1]) is reader):
            return []
        reader = chain[-1]
        chain.append(op.input)
    if not all(is_float_tensor(x) and not notes(x).is_reshaped for x in chain):
        return []
    _, expanded, view, source = chain
    if (example(query).ndim, example(expanded).ndim, example(source).ndim) != (4, 5, 4):
        return []
    if notes(source).has_doubtful_strides or not same_sizes(example(source).stride()[3:], [1]):
        return []  # Another kernel would run, whose result has other strides.
    (batch, groups, *rest), times = example(source).shape, example(expanded).size(2)
    shapes = (
        [batch, groups * times, *rest],
        [batch, groups, times, *rest],
        [batch, groups, 1, *rest],
    )
    fits = all(same_sizes(example(x).shape, shape) for x, shape in zip(chain, shapes, strict=False))
    fits = fits and same_sizes(example(query).shape[:2], example(copy).shape[:2])
    return chain if fits and storages_of(view) == storages_of(source) else []
