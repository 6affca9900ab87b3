"""All that warpnorm needs of torch beyond its public API, and its process-wide hooks.

Each says why nothing public serves. When a new torch breaks something, look here first.

ops, autograd, tensors, modules   eager torch
tracing, dynamo, inductor         the compilers
"""
