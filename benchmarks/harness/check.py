"""Checks results against the stock function in float64.

Outputs and gradients are compared on a sample of the op's independent slices, from the first to
the last. The gradient of an operand that the slices share is summed over every one of them.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .cases import DTYPES, Case, Check, Function, Operand
from .workload import Workload, as_tuple

SAMPLE_ELEMENTS = 1 << 18  # small enough to stay in cache as float64
MIN_SAMPLE_SLICES = 8
GPU_SAMPLES_AT_ONCE = 64  # or a sum over all slices would wait on thousands of launches


class Reference:
    def __init__(self, stock: Function, workload: Workload) -> None:
        self.stock, self.workload = stock, workload
        input = workload.operands[0]
        assert input.axis is not None
        self.axis, self.device = input.axis, input.value.device
        self.slices = min(
            operand.value if isinstance(operand.value, int) else operand.value.shape[operand.axis]
            for operand in workload.operands
            if operand.axis is not None
        )
        fitting = SAMPLE_ELEMENTS * self.slices // input.value.numel()
        count = min(self.slices, max(MIN_SAMPLE_SLICES, fitting))
        self.sample = torch.linspace(0, self.slices - 1, count, dtype=torch.float64).round().long()

        self.expected = list(self.evaluate(self.sample))
        learned = [x.axis for x in workload.operands if x.learned and workload.grad_outputs]
        self.axes = [self.axis] * (len(self.expected) - len(learned)) + learned
        shared = [i for i, axis in enumerate(self.axes) if axis is None]
        if shared and count < self.slices:
            for i in shared:
                self.expected[i] = torch.zeros_like(self.expected[i])
            at_once = count * (GPU_SAMPLES_AT_ONCE if self.device.type == "cuda" else 1)
            for chunk in torch.arange(self.slices).split(at_once):
                results = self.evaluate(chunk)
                for i in shared:
                    self.expected[i] += results[i]

    def take(self, value: Any, axis: int | None, slices: Tensor) -> Any:
        """The part of `value` that belongs to `slices`, in float64."""
        if not isinstance(value, Tensor):
            return value if axis is None else len(slices)
        if axis is not None:
            index = (*(slice(None) for _ in range(axis)), slices.to(self.device))
            value = value.unflatten(axis, (self.slices, -1))[index].flatten(axis, axis + 1)
        return (
            value.detach()
            .to(torch.int64 if value.dtype == torch.int64 else torch.float64)
            .contiguous()
        )

    def evaluate(self, slices: Tensor) -> tuple[Tensor, ...]:
        operands: list[Operand] = [
            replace(operand, value=self.take(operand.value, operand.axis, slices))
            for operand in self.workload.operands
        ]
        grads = [self.take(grad, self.axis, slices) for grad in self.workload.grad_outputs]
        return tuple(x.detach() for x in as_tuple(Workload(operands, grads).bind(self.stock)()))

    def largest(self, sampled: Tensor, axis: int | None) -> Tensor:
        """The largest magnitude in each sampled slice, or in all of a parameter's gradient."""
        if axis is None or sampled.squeeze().dim() <= 1:
            return sampled.abs().max()
        return sampled.abs().movedim(axis, 0).reshape(len(self.sample), -1).amax(1)

    def error(self, results: Any) -> float:
        """The worst max|got - ref| / max(1, max|ref|) of any slice; NaN if a result holds NaN.

        The operands are of order 1, so a slice of zeros cannot pass under that floor.
        """
        errors = []
        for result, axis, expected in zip(as_tuple(results), self.axes, self.expected, strict=True):
            got = self.take(torch.as_tensor(result), axis, self.sample)
            wrong, size = (self.largest(x, axis) for x in (got - expected, expected))
            errors.append((wrong / size.clamp(min=1)).max())
        return torch.stack(errors).max().item()


class Judge:
    """Finds the error of any contender in one case."""

    def __init__(self, case: Case, workload: Workload) -> None:
        self.check = case.op.check or Check(case.op.stock)
        usual = 1e-5 if case.dtype == "fp32" else torch.finfo(DTYPES[case.dtype]).eps
        self.tolerance = self.check.tolerance or usual
        self.shared = None if self.check.choice else Reference(self.check.definition, workload)

    def error(self, function: Function, workload: Workload) -> float:
        """`workload` is the case's, or a copy of it."""

        def run(values: list[Any]) -> tuple[Tensor, ...]:
            torch.manual_seed(1)
            return as_tuple(workload.with_values(values).bind(function)())

        reference = self.shared
        if self.check.choice:
            choice = Operand(self.check.choice(run, workload.values), workload.operands[0].axis)
            chosen = replace(workload, operands=[*workload.operands, choice])
            reference = Reference(self.check.definition, chosen)
        assert reference is not None
        results = run(workload.values)
        return reference.error(self.check.decode(*results) if self.check.decode else results)
