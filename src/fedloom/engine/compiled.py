"""The fast path on a CPU: each recorded step becomes machine code."""

from fedloom.core.runner import Step
from fedloom.core.streams import restoring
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
        tensors = flatten(carry)[0]
        try:
            program = Program(module, len(tensors))
            with restoring():  # a trial step, so that a program that cannot run is never chosen
                program(tensors, [tensor[None] for tensor in flatten(batch)[0]])
        except Exception as error:
            reason = error if isinstance(error, Unsupported) else repr(error)
            raise Unrecordable(f"the step cannot be compiled: {reason!s:.200}") from error
        return program, results
