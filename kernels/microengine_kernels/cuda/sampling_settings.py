"""How the sampler's kernels read a row's settings, and the noise that follows from them.

`settings` points to one row of `SamplingRows.settings`, and each constant here is a column of it.
"""

import triton
import triton.language as tl

from .. import rows

# A kernel can read a global only if it is a constexpr.
INVERSE_TEMPERATURE = tl.constexpr(rows.SETTING_COLUMNS["inverse_temperature"])
LOG_MIN_P = tl.constexpr(rows.SETTING_COLUMNS["log_min_p"])
TOP_P = tl.constexpr(rows.SETTING_COLUMNS["top_p"])
REPETITION_PENALTY = tl.constexpr(rows.SETTING_COLUMNS["repetition_penalty"])
FREQUENCY_PENALTY = tl.constexpr(rows.SETTING_COLUMNS["frequency_penalty"])
PRESENCE_PENALTY = tl.constexpr(rows.SETTING_COLUMNS["presence_penalty"])
TOP_K = tl.constexpr(rows.SETTING_COLUMNS["top_k"])
KEY_LOW = tl.constexpr(rows.SETTING_COLUMNS["key_low"])
KEY_HIGH = tl.constexpr(rows.SETTING_COLUMNS["key_high"])
POSITION = tl.constexpr(rows.SETTING_COLUMNS["position"])
ENTRIES_START = tl.constexpr(rows.SETTING_COLUMNS["entries_start"])
NUM_ENTRIES = tl.constexpr(rows.SETTING_COLUMNS["num_entries"])
RECENT_START = tl.constexpr(rows.SETTING_COLUMNS["recent_start"])
NUM_SUBTRACTED = tl.constexpr(rows.SETTING_COLUMNS["num_subtracted"])
NUM_RECENT = tl.constexpr(rows.SETTING_COLUMNS["num_recent"])
MASK_INDEX = tl.constexpr(rows.SETTING_COLUMNS["mask_index"])
NUM_SETTINGS = tl.constexpr(rows.NUM_SETTINGS)

_LARGEST_BELOW_ONE = tl.constexpr(1 - 2.0**-24)  # in float32
_SERIES_LIMIT = tl.constexpr(0.125)  # below it, seven terms give -log(1 - u) in float32


@triton.jit
def load_float(pointer: tl.tensor) -> tl.tensor:
    """Loads a float32 whose bits are stored as an int32."""
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """Hashes a uint32 to a uint32."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def gumbel_noise(ids: tl.tensor, settings: tl.tensor) -> tl.tensor:
    """Returns noise that depends only on the row's key, its position and the token's id."""
    key_low = tl.load(settings + KEY_LOW).to(tl.uint32)
    key_high = tl.load(settings + KEY_HIGH).to(tl.uint32)
    position = tl.load(settings + POSITION).to(tl.uint32)
    seed_low = _mix(key_low + position)
    seed_high = _mix(key_high + _mix(seed_low))

    hashes = _mix(_mix(ids.to(tl.uint32) + seed_low) ^ seed_high)
    u = tl.minimum((hashes.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_BELOW_ONE)

    # 1 - u would round a small u away, so there -log(1 - u) comes from its series.
    tail = 1 / 4 + u * (1 / 5 + u * (1 / 6 + u * (1 / 7)))
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * tail)))
    exponential = tl.where(u < _SERIES_LIMIT, series, -tl.log(1 - u))
    return -tl.log(exponential)
