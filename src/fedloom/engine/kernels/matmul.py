"""Matrix products with an epilogue, and the backward pass of a linear layer in one sweep of its weight."""

from collections.abc import Callable

from fedloom.engine.kernels.emit import Array, Index, Kernel, Target, Value

Finish = Callable[[Value, Index, Index], None]


def weight_strides(out_features: int, in_features: int, target: Target) -> tuple[int, int]:
    """The fastest strides for a linear layer's weight, of shape [out, in].

    One of them is 1. The other may leave a gap after each row, which no kernel reads or writes.
    """
    return 1, out_features


def matmul(k: Kernel, a: Array, b: Array, finish: Finish) -> None:
    """Emit `a[M, K] @ b[K, N]` for any strides, 0 included, and any sizes from 1.

    `finish(value, i, j)` gets the finished sums of out[i, j : j + value.lanes] and does the storing.
    Each element reaches it once. `value.lanes` is anything from 1 to `k.target.lanes` and never runs past N.
    Python calls `finish` once per unrolled vector, so its code is repeated some dozens of times.
    It may read and write any memory but that of `a` and `b`.
    """
    (rows, depth), columns = a.shape, b.shape[1]
    with k.loop(rows) as i:
        for j, lanes in k.tiles(columns, k.target.lanes if b.strides[1] == 1 else 1):
            total = k.variable(0.0, lanes)
            with k.loop(depth) as p:
                total.set(k.fma(a.load(i, p), b.load(p, j, lanes=lanes), total.get()))
            finish(total.get(), i, j)


def linear_backward(
    k: Kernel, grad_out: Array, x: Array, weight: Array, finish_input: Finish, finish_weight: Finish
) -> None:
    """Emit both gradients of `x[B, I] @ weight[O, I].T`, given `grad_out[B, O]`. Any strides.

    `finish_input(value, b, i)` gets grad_x[b, i : i + value.lanes], computed from the weight as it was.
    `finish_weight(value, o, i)` gets grad_weight[o, i : i + value.lanes] if `weight.strides[1] == 1`, and
    otherwise grad_weight[o : o + value.lanes, i]. It may overwrite those same elements of `weight`.
    Neither may write to `grad_out` or `x`. Their calls interleave; otherwise they are as in `matmul`.
    """
    matmul(k, grad_out, weight, finish_input)
    if weight.strides[1] == 1:
        matmul(k, grad_out.permute(1, 0), x, finish_weight)
    else:
        matmul(k, x.permute(1, 0), grad_out, lambda value, i, o: finish_weight(value, o, i))
