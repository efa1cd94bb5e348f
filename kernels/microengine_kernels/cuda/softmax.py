"""The arithmetic of attention: a running softmax over pieces of keys, and the fold of two such.

Every form of attention takes the same pieces and folds them in the same order, and nothing here
depends on a row's neighbours or on a tile's layout. So a query gets the same bits in all of them.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no visible key gives no NaN
_LOG2_E = tl.constexpr(math.log2(math.e))

# From 2 to 4, the bits of a float32 count in units of 2^-22.
_BITS_OF_TWO = tl.constexpr(0x40000000)
_UNIT = tl.constexpr(2.0**-22)


class Softmax(NamedTuple):
    """A softmax over some of the keys, before its division. A key's weight is 2^(score - best)."""

    best: tl.tensor  # [rows]: the highest score
    total: tl.tensor  # [rows]: the sum of the weights
    result: tl.tensor  # [rows, dim]: the weighted sum of the values


@triton.jit
def empty_softmax(ROWS: tl.constexpr, DIM: tl.constexpr) -> Softmax:
    """Returns the softmax over no keys. Folding with it changes at most the sign of a zero."""
    return Softmax(
        best=tl.full((ROWS,), _NO_SCORE, tl.float32),
        total=tl.zeros((ROWS,), tl.float32),
        result=tl.zeros((ROWS, DIM), tl.float32),
    )


@triton.jit
def with_sinks(softmax: Softmax, sinks: tl.tensor) -> Softmax:
    """Returns the softmax with one more key in each row, which has this score and the value 0."""
    sink = Softmax(
        best=sinks * _LOG2_E,
        total=tl.full(sinks.shape, 1.0, tl.float32),
        result=tl.zeros(softmax.result.shape, tl.float32),
    )
    return fold(softmax, sink)  # type: ignore[no-any-return]


@triton.jit
def scores_of(products: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Returns each query's score for each key, as a power of 2. A `SOFTCAP` of 0 means none."""
    if SOFTCAP > 0:
        tanh = tl.fma(tl.sigmoid(products * (2 * SCALE / SOFTCAP)), 2.0, -1.0)
        scores = tanh * (SOFTCAP * _LOG2_E)
    else:
        scores = products * (SCALE * _LOG2_E)
    return scores


@triton.jit
def _row_sums(weights: tl.tensor) -> tl.tensor:
    """Sums up to 511 weights from 0 to 1 in each row.

    The order of a sum follows the tile's layout, so they are added as integers.
    """
    units = (weights + 2.0).to(tl.int32, bitcast=True) - _BITS_OF_TWO
    return tl.sum(units, axis=1).to(tl.float32) * _UNIT


@triton.jit
def with_piece(softmax: Softmax, scores: tl.tensor, values: tl.tensor) -> Softmax:
    """Returns the softmax with one more piece of keys. Scores of -inf leave a row as it was."""
    best = tl.maximum(tl.max(scores, axis=1), softmax.best)
    earlier_scale = tl.exp2(softmax.best - best)
    weights = tl.exp2(scores - best[:, None])
    earlier = softmax.result * earlier_scale[:, None]
    return Softmax(
        best=best,
        total=tl.fma(softmax.total, earlier_scale, _row_sums(weights)),
        result=tl.dot(weights.to(values.dtype), values, earlier, input_precision="ieee"),
    )


@triton.jit
def fold(earlier: Softmax, later: Softmax) -> Softmax:
    """Returns the softmax over the keys of both."""
    best = tl.maximum(earlier.best, later.best)
    earlier_scale = tl.exp2(earlier.best - best)
    later_scale = tl.exp2(later.best - best)
    return Softmax(
        best=best,
        total=tl.fma(later.total, later_scale, earlier.total * earlier_scale),
        result=tl.fma(later.result, later_scale[:, None], earlier.result * earlier_scale[:, None]),
    )


@triton.jit
def output_of(softmax: Softmax) -> tl.tensor:
    """Returns the weighted mean of the values.

    Adding 0 turns -0 into 0, which hides how many empty pieces were folded in.
    """
    return tl.fma(softmax.result, (1 / softmax.total)[:, None], 0.0)
