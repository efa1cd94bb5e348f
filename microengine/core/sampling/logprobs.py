"""Names the logprobs that a step reports."""

import math

from ...outputs import TokenLogprob


def entry_of(token: int, logprobs: list[float], best: list[int]) -> TokenLogprob:
    """Names a row of `ops.logprobs`, which has the token's own value and then the best tokens'."""
    top = dict(zip(best, logprobs[1:], strict=False))
    # Tokens that cannot be sampled come last, and JSON has no way to write their -inf.
    while top and top[best[len(top) - 1]] == -math.inf:
        top.popitem()
    return TokenLogprob(token, logprobs[0], top)
