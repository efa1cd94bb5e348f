"""Loads transformers' own modules from a checkpoint."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ...errors import ModelLoadError, one_line
from ..checkpoint import Checkpoint


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers, which reports every weight that it leaves out, such as a talker's."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def load_language_model(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns transformers' model on the host, set up to run on `device`."""
    options = {} if device.type == "cuda" else {"experts_implementation": "eager"}
    auto_class = transformers.AutoModelForCausalLM
    return _load(auto_class, checkpoint, checkpoint.config, dtype=dtype, **options)


def load_encoders(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Returns a multimodal model without its decoder's layers. Of Omni, that is the thinker."""
    config = copy.deepcopy(getattr(checkpoint.config, "thinker_config", checkpoint.config))
    config.get_text_config().num_hidden_layers = 0
    return _load(transformers.AutoModelForImageTextToText, checkpoint, config, dtype=dtype)


def _load(auto_class: Any, checkpoint: Checkpoint, config: Any, **options: Any) -> Any:
    try:
        with quietly():
            model, report = auto_class.from_pretrained(
                checkpoint.folder,
                config=config,
                output_loading_info=True,
                trust_remote_code=False,
                use_safetensors=True,
                local_files_only=True,
                **options,
            )
    except Exception as error:  # transformers raises many unrelated types
        message = f"cannot load {checkpoint.folder}: {one_line(error)}"
        raise ModelLoadError(message, "model") from error
    if report["missing_keys"]:  # transformers would fill them at random
        name = min(report["missing_keys"])
        raise ModelLoadError(f"the checkpoint in {checkpoint.folder} has no tensor {name}", "model")
    # transformers has not been told of any scheme, and would take codes for weights.
    scaled = {
        name.partition("_scale")[0] for name in report["unexpected_keys"] if "weight_scale" in name
    }
    if quantized := scaled & model.state_dict().keys() - {"lm_head.weight"}:
        message = (
            f"{min(quantized)} in {checkpoint.folder} is quantised, which an encoder cannot be"
        )
        raise ModelLoadError(message, "model")
    return model.eval().requires_grad_(False)
