"""Shows, without any thread, that the items of every stage of a program are independent."""

import functools
import itertools

import numpy as np
import torch

from fedloom.compiler.cpu.plan import Piece
from fedloom.compiler.cpu.program import Program


class Divided(Program):
    """Does each stage in three runs from the last to the first, each with its own scratch memory of NaN."""

    def __init__(self, plan):
        self._common, self._own = (np.empty(plan.scratch_bytes // 4 + 16, np.int32) for _ in range(2))
        super().__init__(plan)

    def _call(self, part):
        return functools.partial(self._piece, part) if isinstance(part, Piece) else super()._call(part)

    def _piece(self, piece, steps=1):
        for operation in piece.operations * steps:
            if not operation.stages:
                self._run(operation, 0, 0)
            for first, last in itertools.pairwise(itertools.accumulate(operation.stages, initial=0)):
                written = np.zeros(len(self._common), bool)
                cuts = sorted({first + (last - first) * sevenths // 7 for sevenths in (0, 2, 5, 7)})
                for start, stop in reversed(list(itertools.pairwise(cuts))):
                    before = self._common.copy()
                    self._run(operation, start, stop - start)
                    changed = before != self._common
                    assert not (written & changed).any(), f"threads of {operation.name} share scratch memory"
                    written |= changed

    def _run(self, operation, first, count):
        self._own[:] = -1
        self._own[:8].view(np.int64)[:] = first, count, self._common.ctypes.data - self._own.ctypes.data, 0
        self._library.function(operation.symbol, 3)(self._own.ctypes.data, *self._pointers[1:])


def same_bits(first, second):
    return all(
        torch.equal(
            *(each.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8) for each in pair)
        )
        for pair in zip(first, second, strict=True)
    )


def assert_divisible(plan, carry, feed):
    """Assert that dividing the stages changes no bit."""
    found = []
    for kind in (Program, Divided):
        with torch.random.fork_rng([]):
            found.append([*itertools.chain(*kind(plan)(carry, feed))])
    assert same_bits(*found), "the result depends on how threads share the stages"
