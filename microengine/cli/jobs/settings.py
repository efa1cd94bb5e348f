"""Describes what a job's results depend on: the model's files, and some of the options."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ...chat.encoder import read_template
from ...config import EngineConfig
from ...core.sampling.params import SamplingParams
from ...models.find import find_files
from ...models.generation import read_generation_config
from ...options import Options, fields
from ...startup.devices import resolve_device
from ...startup.memory import check_download
from ...weights import peft_files
from ...weights.digests import FileVersion, digest_files, file_digest
from ...weights.folder import GENERATION_FILE, TEMPLATE_FILE, TOKENIZER_SETTINGS_FILE, FolderFiles

# These change how fast a job runs, and not its results. A new option counts until it is listed.
_NO_BEARING = {
    "block_size",
    "cache_salt",
    "draft_model",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
    "max_num_batched_tokens",
    "max_num_seqs",
    "max_step_ms",
    "num_kv_blocks",
    "num_speculative_tokens",
    "num_threads",
    "prediction",
    "prefix_cache_dir",
    "prefix_cache_max_bytes",
    "priority",
    "speculation",
    "trace",
}

# A model or a route has its own defaults for these, so to give one is never to leave it out.
_NO_FIXED_DEFAULT = {"max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"}

# Other files in a model's folder do not count, and the job's own may be among them.
_MODEL_FILE_PATTERNS = (
    "added_tokens.json",
    "chat_template.*",
    "config.json",
    "*_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.*",
    "vocab.json",
)
_SHORT_DIGEST_CHARS = 16
CHAT_FILES = "chat template and stop tokens"


class ModelDigest(msgspec.Struct, frozen=True):
    """A model is known by what its files hold, wherever they are."""

    name: str  # only for messages
    digests: dict[str, str]  # of its weights, and of each of its other files


def describe_model(config: EngineConfig) -> ModelDigest:
    files = find_files(config.model, config.revision)
    base = files.base if isinstance(files, peft_files.AdaptedFiles) else files
    digests = {"weights": digest_files(map(FileVersion.of, files.fetch_weights()))}
    if isinstance(base, FolderFiles):  # a GGUF file holds everything itself
        digests |= _digests_in(base.folder, _MODEL_FILE_PATTERNS)
    if files.lora_folder:
        patterns: Sequence[str] = (*_MODEL_FILE_PATTERNS, peft_files.WEIGHT_FILE)
        digests |= _digests_in(files.lora_folder, patterns, owner=" of the adapter")
    for lora_name, place in (config.lora_modules or {}).items():
        folder = peft_files.find_adapter(place)
        patterns = (peft_files.CONFIG_FILE, peft_files.WEIGHT_FILE)
        digests |= _digests_in(folder, patterns, owner=f" of the adapter {lora_name!r}")
        of_chats = _digests_in(folder, (TEMPLATE_FILE, TOKENIZER_SETTINGS_FILE, GENERATION_FILE))
        digests[f"{CHAT_FILES} of the adapter {lora_name!r}"] = _text_digest(str(of_chats))

    name = config.model
    if config.revision:
        name += f" at revision {config.revision}"
    return ModelDigest(name=name, digests=digests)


def describe_options(config: EngineConfig, sampling: dict[str, Any], chat: bool) -> dict[str, Any]:
    """Returns the options that can change results, as JSON values.

    Defaults are left out, so that a job can still be resumed after an option has been added.
    """
    params = SamplingParams(**sampling)
    options = _changed(config)
    options |= _changed(params)
    check_size = functools.partial(check_download, config, resolve_device(config.device))
    files = find_files(config.model, config.revision, check_size)
    generation = read_generation_config(config.model, files)
    no_fixed_default = _NO_FIXED_DEFAULT.union(_changed(generation.default_params))
    options |= {name: getattr(params, name) for name in no_fixed_default if name in sampling}
    if chat:
        options["chat"] = True

    # What these name matters, and not how it is spelled.
    options.pop("model", None)
    options.pop("revision", None)
    options.pop("lora_modules", None)
    options["device"] = resolve_device(config.device).type
    if config.chat_template:
        template = read_template(config.chat_template)
        options["chat_template"] = _text_digest(template)[:_SHORT_DIGEST_CHARS]

    return msgspec.json.decode(msgspec.json.encode(options), type=dict[str, Any])


def _changed(options: Options) -> dict[str, Any]:
    defaults = type(options)()
    names = [field.name for field in fields(type(options)) if field.name not in _NO_BEARING]
    return {
        name: getattr(options, name)
        for name in names
        if getattr(options, name) != getattr(defaults, name)
    }


def _digests_in(folder: Path, patterns: Sequence[str], owner: str = "") -> dict[str, str]:
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    return {path.name + owner: file_digest(path) for path in paths if path.is_file()}


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
