"""The inputs of the sampling kernels. `RowSettings` in csrc/sampling_rows.h has the same layout."""

from typing import NamedTuple

import numpy
from torch import Tensor

NO_TOKEN = -1
NO_MASK = -1
UNSEEN = -1  # the count of a token that has a bias, and is in neither prompt nor output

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
        ("position", numpy.int32),  # of the token to sample, in the output
        ("entries_start", numpy.int32),  # the row's run of `SamplingRows.entries`
        ("num_entries", numpy.int32),
        ("recent_start", numpy.int32),  # the row's run of `SamplingRows.recent`
        ("num_recent", numpy.int32),
        # After that run come this many pairs: a distinct token, and the bits of a float32 that is
        # subtracted from its logit last of all. No such float is negative.
        ("num_subtracted", numpy.int32),
        ("mask_index", numpy.int32),  # into `SamplingRows.masks`, or NO_MASK
    ]
)
# Each field's column, when the settings are seen as int32 `[rows, NUM_SETTINGS]`.
SETTING_COLUMNS = {name: column for column, name in enumerate(ROW_SETTINGS.names or ())}
NUM_SETTINGS = len(SETTING_COLUMNS)


class SamplingRows(NamedTuple):
    """Says how to sample each row of logits.

    The tensors are int32, contiguous and on the logits' device.
    """

    settings: Tensor  # [rows * NUM_SETTINGS]
    # [entries, 3]: a distinct token, its count in the output, and the bits of its float32 bias
    entries: Tensor
    recent: Tensor  # output tokens that `entries` does not count yet; negative ones are ignored
    masks: Tensor  # [masks * ceil(vocabulary / 32)]: a bit for each token, set where it is allowed
    most_entries: int  # of any one row
    most_recent: int
    most_subtracted: int = 0
