"""The inputs of the sampling kernels. `RowSettings` in csrc/sampler.h has the same layout."""

import struct
from typing import NamedTuple

from torch import Tensor

NO_TOKEN = -1
NO_MASK = -1
UNSEEN = -1  # the count of a token that has a bias, and is in neither prompt nor output

# 1 / temperature (0 for greedy), log(min-p), top-p; repetition, frequency and presence penalties;
# top-k (0 for off); the 64 bits of the noise key.
FIXED_SETTINGS = struct.Struct("=6fi8s")
# The output position; start and length in `entries`; start and length in `recent`; the row of `masks`.
STEP_SETTINGS = struct.Struct("=6i")
NUM_SETTINGS = (FIXED_SETTINGS.size + STEP_SETTINGS.size) // 4


class SamplingRows(NamedTuple):
    """What to do with each row of logits. The tensors are int32, contiguous and on the logits' device."""

    settings: Tensor  # [rows * NUM_SETTINGS]
    entries: Tensor  # [entries, 3]: a distinct token, its count in the output, and the bits of its float32 bias
    recent: Tensor  # output tokens that `entries` does not count yet
    masks: Tensor  # [masks * ceil(vocabulary / 32)]: a bit for each token, set where it is allowed
    most_entries: int  # of any one row
    most_recent: int
