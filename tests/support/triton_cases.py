"""What the tests of the Triton kernels share."""

import torch

from microengine.core.scheduler.plan import Span
from microengine.core.scheduler.sequence import Sequence
from microengine.diagnostics.trial import build_batch
from microengine_kernels.reference.backend import ReferenceBackend
from microengine_kernels.transfer import HOST

SUM_ROUNDINGS = 64
REFERENCE = ReferenceBackend(HOST)


def batch_of(spans, block_size, device):
    """Builds a batch from (blocks, start, end, known tokens) spans. Its token i has id i."""
    plan = []
    first_id = 0
    for blocks, start, end, known in spans:
        ids = range(first_id, first_id + end - start)
        first_id = ids.stop
        sequence = Sequence([0] * start + list(ids), end + 1)
        sequence.blocks = blocks
        plan.append(Span(sequence, start, end, known))
    return build_batch(plan, block_size, device)


def assert_close(actual, expected, dtype, roundings=4):
    """Allows each value the error of so many roundings to `dtype` of the largest expected value.

    Sums are float32 whatever the type, and their order may cost some more of its last bits.
    """
    one_rounding = torch.finfo(dtype).eps / 2
    sum_error = SUM_ROUNDINGS * torch.finfo(torch.float32).eps / 2
    largest = float(expected.nan_to_num().abs().max())
    tolerance = largest * (roundings * one_rounding + sum_error)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, equal_nan=True)
