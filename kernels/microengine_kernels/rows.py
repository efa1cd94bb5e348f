"""The inputs of the sampling kernels. `RowSettings` in csrc/sampler.h has the same layout."""

import struct
from typing import NamedTuple

import numpy
from torch import Tensor

NO_TOKEN = -1
NO_MASK = -1
UNSEEN = -1  # the count of a token that has a bias, and is in neither prompt nor output

# 1 / temperature (0 for greedy), log(min-p), top-p; repetition, frequency and presence penalties;
# top-k (0 for off); the 64 bits of the noise key.
FIXED_SETTINGS = struct.Struct("=6fi8s")
# The output position; start and length in `entries`; start and length in `recent`; the row of `masks`.
STEP_SETTINGS = struct.Struct("=6i")

# What the kernels need to know about one row of logits. Every field has 32 bits.
ROW_SETTINGS = numpy.dtype(
    [
        ("inverse_temperature", numpy.float32),  # 0 means greedy
        ("log_min_p", numpy.float32),
        ("top_p", numpy.float32),
        ("repetition_penalty", numpy.float32),
        ("frequency_penalty", numpy.float32),
        ("presence_penalty", numpy.float32),
        ("top_k", numpy.int32),  # 0 means off
        ("key_low", numpy.int32),  # the two halves of the noise key
        ("key_high", numpy.int32),
        ("position", numpy.int32),  # of the token to draw, in the output
        ("entries_start", numpy.int32),  # the row's run of `SamplingRows.entries`
        ("num_entries", numpy.int32),
        ("recent_start", numpy.int32),  # the row's run of `SamplingRows.recent`
        ("num_recent", numpy.int32),
        ("mask_index", numpy.int32),  # into `SamplingRows.masks`, or NO_MASK
    ]
)
# Each field's column, when the settings are seen as int32 `[rows, NUM_SETTINGS]`.
SETTING_COLUMNS = {name: column for column, name in enumerate(ROW_SETTINGS.names or ())}
NUM_SETTINGS = len(SETTING_COLUMNS)


class SamplingRows(NamedTuple):
    """What to do with each row of logits. The tensors are int32, contiguous and on the logits' device."""

    settings: Tensor  # [rows * NUM_SETTINGS]
    entries: Tensor  # [entries, 3]: a distinct token, its count in the output, and the bits of its float32 bias
    recent: Tensor  # output tokens that `entries` does not count yet
    masks: Tensor  # [masks * ceil(vocabulary / 32)]: a bit for each token, set where it is allowed
    most_entries: int  # of any one row
    most_recent: int
