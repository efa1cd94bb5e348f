"""Reads a GGUF file's `general.sampling` keys, and refuses the samplers that we lack."""

from ..files import Json
from .metadata import Metadata

_PREFIX = "general.sampling."
_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_DEFAULT_SEQUENCE = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"
_HIGHEST_XTC_THRESHOLD = 0.5  # above it, XTC never removes a token
_FLOAT32_DIGITS = 6
_MOST = 2**31


def read_sampling(file: Metadata) -> Json:
    """Returns the settings by the names that generation_config.json has for them."""
    _refuse_other_samplers(file)
    settings: Json = {
        name: round(file.real(_PREFIX + key), _FLOAT32_DIGITS)
        for name, key in _KEYS.items()
        if _PREFIX + key in file
    }
    if _PREFIX + "top_k" in file:
        settings["top_k"] = file.integer(_PREFIX + "top_k", _MOST, least=-1)

    key = _PREFIX + "penalty_last_n"
    window = file.integer(key, _MOST, default=-1, least=-1)  # -1 is the whole context
    if window == 0:
        settings.pop("repetition_penalty", None)
    is_penalized = settings.get("repetition_penalty", 1) != 1
    if is_penalized and 0 < window < file.integer(".context_length", _MOST):
        raise file.fault(key, f"is {window}, but a penalty can only cover the whole context")
    return settings


def _refuse_other_samplers(file: Metadata) -> None:
    key = _PREFIX + "mirostat"
    if file.integer(key, _MOST, default=0, least=0):
        raise file.fault(key, "asks for Mirostat sampling, which is not supported")

    key = _PREFIX + "xtc_probability"
    threshold = file.real(_PREFIX + "xtc_threshold", 0.0)
    if file.real(key, 0.0) and threshold <= _HIGHEST_XTC_THRESHOLD:
        raise file.fault(key, "asks for XTC sampling, which is not supported")

    key = _PREFIX + "sequence"
    if file.text(key, "") not in ("", _DEFAULT_SEQUENCE):
        raise file.fault(key, "chooses the samplers and their order, which is not supported")
