"""The fast path on a CPU: each recorded step becomes machine code."""

from fedloom.core.runner import Step
from fedloom.core.trees import Outline, Record, flatten
from fedloom.engine.native.program import Program
from fedloom.engine.native.rewrite import DECOMPOSITIONS
from fedloom.engine.native.values import Unsupported
from fedloom.engine.recording import Unrecordable, record
from fedloom.engine.replay import Replaying, Scan


class Compiled(Replaying):
    path = "compiled"

    def sweep_size(self, rows: int, most: int) -> int:
        """Two sizes at most, since each is compiled. Repeated rows fill the last batch."""
        return min(most, 64 if rows > 48 else 16)

    def prepare(self, step: Step, carry: Record, batch: Record) -> tuple[Scan, Outline]:
        module, results = record(step, carry, batch, DECOMPOSITIONS)
        try:
            return Program(module, len(flatten(carry)[0])), results
        except Unsupported as reason:
            raise Unrecordable(f"the step cannot be compiled: {reason}") from reason
