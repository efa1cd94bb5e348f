"""Loads transformers' own modules from a checkpoint."""

import contextlib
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


def load_pretrained(checkpoint: Checkpoint, dtype: torch.dtype, **options: Any) -> Any:
    """Returns transformers' model on the host. Of an Omni model, only the thinker is loaded."""
    auto_class: Any = transformers.AutoModelForCausalLM
    if checkpoint.media_kinds:
        auto_class = transformers.AutoModelForImageTextToText
    try:
        with quietly():
            model, report = auto_class.from_pretrained(
                checkpoint.folder,
                config=getattr(checkpoint.config, "thinker_config", checkpoint.config),
                dtype=dtype,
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
    return model.eval().requires_grad_(False)
