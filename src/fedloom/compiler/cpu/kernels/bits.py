"""Sets of terms as the bits of an integer, by which the sparse kernels pass over zeros."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from fedloom.compiler.cpu.kernels.emit import BOOL, I64, Kernel, Value

WORD = 64  # bits


def as_bits(k: Kernel, flags: Value) -> Value:
    """The lanes of `flags` as the lowest bits of a word."""
    return Value(k, k.builder.zext(k.builder.bitcast(flags.ir, ir.IntType(flags.lanes)), I64))


@contextmanager
def set_bits(k: Kernel, word: Value) -> Iterator[Value]:
    """A loop over the positions of the ones in `word`, from the lowest."""
    rest = k.variable(word)
    with k.loop(k.intrinsic("ctpop", word)):
        yield Value(k, k.call("llvm.cttz.i64", I64, rest.get().ir, BOOL(True)))
        rest.set(rest.get() & (rest.get() - 1))
