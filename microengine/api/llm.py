"""vLLM's offline interface, over an `Engine`. It only translates arguments and results."""

import base64
import dataclasses
import functools
import io
import itertools
import os
import random
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from ..chat.encoder import ChatEncoder, read_template
from ..chat.messages import Medium
from ..config import EngineConfig
from ..core.sampling.params import SamplingParams
from ..errors import InvalidInputError
from ..lora.registry import Adapter, LoraChoice, LoraChoices
from ..options import checked, reject_unknown
from ..outputs import CompletionOutput, RequestOutput, TokenLogprob
from ..startup.devices import resolve_device
from .arguments import as_batch, for_each_prompt
from .base import Params, ParentRequest
from .chat_inputs import Conversation, TokenizedChat, Tools, Variables, chat_options, options_for
from .engine import Engine, run_call
from .inputs import EncodedPrompt, Prompt, Submission

AnyPrompt = Prompt | Mapping[str, Any]

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
# vLLM's names for a checkpoint's own scheme, some of which also choose a kernel, and ours.
_QUANTIZED_FILES = {
    **{name: name for name in ("awq", "gptq", "fp8", "mxfp4", "compressed-tensors", "modelopt")},
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "modelopt_fp4": "modelopt",
    "auto_awq": "awq",
    "auto_gptq": "gptq",
    "auto-round": "autoround",
    "inc": "autoround",
}

# vLLM's permissions and capacities, with their types. No value of them changes a result here.
_MET_BY_ANY_VALUE = {
    "disable_custom_all_reduce": bool,  # there is no custom one
    "enable_chunked_prefill": bool,  # a prompt has the same bits whole or in chunks
    "enable_lora": bool,  # adapters and sleep need nothing set aside
    "enable_sleep_mode": bool,
    "max_cpu_loras": int,
    "max_lora_rank": int,
    "max_loras": int,
    "swap_space": float,  # none is used
}

# vLLM's other arguments, with the values that ask for what this engine does.
_MET_BY_ONLY: dict[str, Sequence[object]] = {
    "cpu_offload_gb": [0],
    "data_parallel_size": [1],
    "disable_log_stats": [True],
    "distributed_executor_backend": ["mp"],
    "generation_config": ["auto"],
    "kv_cache_dtype": ["auto"],
    "load_format": ["auto"],
    "max_logprobs": range(101),
    "pipeline_parallel_size": [1],
    "runner": ["auto", "generate"],
    "skip_tokenizer_init": [False],
    "task": ["auto", "generate"],
    "tokenizer_mode": ["auto"],
    # These can only be None, which always stands for the default.
    "compilation_config": [],
    "download_dir": [],
    "hf_overrides": [],
    "hf_token": [],
    "mm_processor_kwargs": [],
    "speculative_config": [],
}


@dataclasses.dataclass(slots=True)
class Logprob:
    """One token's log-probability at one position."""

    logprob: float
    rank: int | None  # 1 is the best; None if it is not among the best that were asked for
    decoded_token: str


@dataclasses.dataclass
class LLMCompletion:
    """One reply, with the fields of vLLM's `CompletionOutput`."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # None unless logprobs were asked for
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclasses.dataclass
class LLMOutput:
    """A prompt and its replies, with the fields of vLLM's `RequestOutput`."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[LLMCompletion]
    lora_request: LoraChoice
    finished: bool = True


class LLM:
    """Runs a script that was written for vLLM's class of this name."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        seed: int | None = 0,
        trust_remote_code: bool = False,
        quantization: str | None = None,
        **options: Any,
    ) -> None:
        """`options` are vLLM's or `Engine`'s. Requests that have no seed derive one from `seed`."""
        self._seeds = random.Random(checked("seed", seed, int | None))
        self._request_ids = itertools.count()
        names_the_files = quantization in tuple(_QUANTIZED_FILES)
        if not names_the_files:
            options["quantization"] = quantization

        self.engine = Engine(model, **_engine_options(model, options))
        self._inputs = self.engine.internals.inputs
        self._chats = self.engine.internals.chats
        self._checkpoint = self.engine.internals.checkpoint
        try:
            if trust_remote_code:
                self._require_no_remote_code()
            if names_the_files:
                self._require_quantized_as(quantization)
        except BaseException:
            self.engine.close()
            raise

    def generate(
        self,
        prompts: AnyPrompt | Sequence[AnyPrompt] | None = None,
        sampling_params: Params = None,
        *,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        use_tqdm: bool = True,
        lora_request: LoraChoices = None,
        priority: Sequence[int] | None = None,
        **others: object,
    ) -> list[LLMOutput]:
        """Completes a prompt or a list of them. Each is a text, a list of ids or a dict."""
        _refuse_all(others)
        if (prompts is None) == (prompt_token_ids is None):
            raise InvalidInputError("give either prompts or prompt_token_ids", "prompts")
        listed = as_batch(prompt_token_ids if prompts is None else prompts, str, list, Mapping)
        encoded = [self._encode(each, f"prompt {index}") for index, each in enumerate(listed)]
        loras = self._loras(lora_request, len(encoded))
        return self._run(encoded, sampling_params, use_tqdm, loras, priority)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: LoraChoices = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Tools = None,
        chat_template_kwargs: Variables = None,
        **others: object,
    ) -> list[LLMOutput]:
        """Replies to a conversation or a list of them. Reasoning and calls stay in the text."""
        _refuse_all(others)
        _require_among("chat_template_content_format", chat_template_content_format, ["auto"])
        if continue_final_message and add_generation_prompt:
            _refuse("continue_final_message", True, "it needs add_generation_prompt=False")
        options = chat_options(tools, "auto", chat_template_kwargs)._replace(
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        if chat_template is not None:
            template = read_template(checked("chat_template", chat_template, str))
            options = options._replace(encoder=ChatEncoder(self._inputs.tokenizer, template))

        conversations = as_batch(messages, list)
        loras = self._loras(lora_request, len(conversations))
        encoded = []
        for conversation, (_, adapter) in zip(conversations, loras, strict=True):
            prompt = self._chats.encode(conversation, options_for(options, None, adapter))
            text = self._inputs.tokenizer.decode(prompt.token_ids)
            encoded.append(prompt._replace(text=text, plan=None))  # a plan would split the reply
        return self._run(encoded, sampling_params, use_tqdm, loras, priority=None)

    def get_tokenizer(self) -> Any:
        """Returns transformers' tokenizer for the model."""
        return self._callers_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the parameters that the model's generation_config.json asks for."""
        return self.engine.default_params

    def reset_prefix_cache(self) -> bool:
        """Has later requests compute their whole prompts. It always succeeds."""
        self.engine.reset_prefix_cache()
        return True

    def sleep(self, level: int = 1) -> None:
        """Frees the KV cache, and moves the weights to the host, or at level 2 drops them."""
        self.engine.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes back the memory of "weights", of "kv_cache", or by default of both."""
        self.engine.wake_up(tags)

    @functools.cached_property
    def _callers_tokenizer(self) -> Any:
        """A second one, since a call that pads or truncates would reconfigure the engine's."""
        return self._checkpoint.load_tokenizer()

    def _require_no_remote_code(self) -> None:
        """Trust makes a difference only if the model brings code, which its `auto_map` names."""
        configs = [self._checkpoint.files.config(), self._inputs.tokenizer.pretrained.init_kwargs]
        if any(config.get("auto_map") for config in configs):
            _refuse("trust_remote_code", True, "this model brings code, and that is never run")

    def _require_quantized_as(self, method: str | None) -> None:
        stored = self.engine.internals.control.worker.runner.model.precision.scheme
        if stored is None or stored.lower() != _QUANTIZED_FILES[str(method)]:
            _refuse("quantization", method, f"the model's files are {stored or 'not quantised'}")

    def _encode(self, prompt: Any, field: str) -> EncodedPrompt:
        if not isinstance(prompt, Mapping):
            return self._inputs.encode(prompt, field)

        reject_unknown(map(str, prompt), ["prompt", "prompt_token_ids", "multi_modal_data"])
        text = checked("prompt", prompt.get("prompt"), str | None)
        ids = prompt.get("prompt_token_ids")
        if media := prompt.get("multi_modal_data"):
            if text is None or ids is not None:
                _refuse("multi_modal_data", media, "it needs a prompt that is text, and not ids")
            return self._encode_with_images(text, media, field)._replace(text=text)
        return self._inputs.encode(text if ids is None else ids, field)._replace(text=text)

    def _encode_with_images(self, text: str, media: object, field: str) -> EncodedPrompt:
        """`text` holds the model's own placeholder for each image."""
        encoder = self._chats.media
        if encoder is None:
            _refuse("multi_modal_data", media, "this model reads only text")
        if not isinstance(media, Mapping) or set(media) != {"image"}:
            _refuse("multi_modal_data", media, "it takes only 'image'; give other media to chat")
        images = media["image"]
        if not isinstance(images, list | tuple):
            images = [images]

        self._inputs.tokenizer.check(text)
        processed = encoder.process(text, encoder.decode([_as_medium(each) for each in images]))
        ids = self._inputs.encode(processed["input_ids"][0], field).token_ids
        return self._chats.with_media(TokenizedChat(ids, processed, plan=None))

    def _loras(self, given: LoraChoices, count: int) -> list[tuple[LoraChoice, Adapter | None]]:
        choices = for_each_prompt("lora_request", given, count)
        return list(zip(choices, self.engine.internals.adapters.find_each(choices), strict=True))

    def _run(
        self,
        prompts: list[EncodedPrompt],
        given: Params,
        use_tqdm: bool,
        loras: list[tuple[LoraChoice, Adapter | None]],
        priority: Sequence[int] | None,
    ) -> list[LLMOutput]:
        progress = checked("use_tqdm", use_tqdm, bool)
        priorities = for_each_prompt("priority", priority, len(prompts))
        all_given = for_each_prompt("sampling_params", given, len(prompts))
        params = list(map(self._settled, all_given, priorities))
        call = list(map(Submission, prompts, params, [adapter for _, adapter in loras]))
        parent = ParentRequest(call, self._inputs.requests(call))
        results = run_call(self.engine.internals, parent, progress)
        return list(map(self._output, results, params, [choice for choice, _ in loras]))

    def _settled(self, params: object, priority: int | None) -> SamplingParams:
        """Returns one request's parameters, with a seed of its own if it samples."""
        if params is None:
            params = self.engine.default_params
        if not isinstance(params, SamplingParams):
            _refuse("sampling_params", params, "it must be microengine's SamplingParams")
        if params.seed is None and params.temperature:
            params = params.replace(seed=self._seeds.getrandbits(63))
        if priority is not None:
            params = params.replace(priority=priority)
        return params

    def _output(
        self, result: RequestOutput, params: SamplingParams, lora_request: LoraChoice
    ) -> LLMOutput:
        prompt_logprobs = None
        if result.prompt_logprobs is not None:
            prompt_logprobs = [
                self._by_id(entry) if entry else None for entry in result.prompt_logprobs
            ]
        return LLMOutput(
            request_id=str(next(self._request_ids)),
            prompt=result.prompt,
            prompt_token_ids=result.prompt_token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=[self._completion(reply, params.logprobs) for reply in result.outputs],
            lora_request=lora_request,
        )

    def _completion(self, reply: CompletionOutput, num_best: int | None) -> LLMCompletion:
        if reply.error:  # a script for vLLM would take the broken reply for a whole one
            raise RuntimeError(f"a reply failed: {reply.error}")
        logprobs = None
        cumulative_logprob = None
        if reply.logprobs is not None:
            logprobs = [self._by_id(entry, num_best) for entry in reply.logprobs]
            cumulative_logprob = sum((entry.logprob for entry in reply.logprobs), 0.0)
        return LLMCompletion(
            index=reply.index,
            text=reply.text,
            token_ids=reply.token_ids,
            cumulative_logprob=cumulative_logprob,
            logprobs=logprobs,
            finish_reason=reply.finish_reason,
            stop_reason=reply.stop_reason,
        )

    def _by_id(self, entry: TokenLogprob, num_best: int | None = None) -> dict[int, Logprob]:
        """The position's own token comes first, and then the best ones in order."""
        ranks = {token: rank for rank, token in enumerate(list(entry.top_logprobs)[:num_best], 1)}
        logprobs = {}
        for token, value in ({entry.token_id: entry.logprob} | entry.top_logprobs).items():
            text = self._inputs.tokenizer.token_bytes(token).decode(errors="replace")
            logprobs[token] = Logprob(value, ranks.get(token), text)
        return logprobs


def _engine_options(model: object, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `Engine`'s keywords for vLLM's, and refuses those that ask for something else."""
    met_by_only = _MET_BY_ONLY | {
        "tokenizer": [model],
        "tokenizer_revision": [given.get("revision")],
    }
    reject_unknown(given, [*EngineConfig.__struct_fields__, *_MET_BY_ANY_VALUE, *met_by_only])

    options = {}
    for name, value in given.items():
        if value is None or (name, value) == ("allowed_local_media_path", ""):
            continue
        if name in _MET_BY_ANY_VALUE:
            checked(name, value, _MET_BY_ANY_VALUE[name])
        elif name in met_by_only:
            _require_among(name, value, met_by_only[name])
        else:
            options[name] = value

    if isinstance(options.get("dtype"), str | torch.dtype):
        dtype = str(options["dtype"]).removeprefix("torch.")
        options["dtype"] = _DTYPE_ALIASES.get(dtype, dtype)
    if "gpu_memory_utilization" in options:
        config = EngineConfig(gpu_memory_utilization=options["gpu_memory_utilization"])
        if resolve_device(options.get("device", config.device)).type == "cpu":
            del options["gpu_memory_utilization"]  # an engine on the CPU is within any such limit
    return options


def _as_medium(image: object) -> Medium:
    """Makes a file of a PIL image, so that it is checked and shrunk like any other."""
    from PIL import Image  # it is optional, but a model that reads images has it

    if not isinstance(image, Image.Image):
        _refuse("multi_modal_data", image, "an image must be a PIL image")
    file = io.BytesIO()
    image.convert("RGBA").save(file, "PNG", compress_level=0)
    content = base64.b64encode(file.getvalue()).decode()
    return Medium("image", content, is_url=False, field="multi_modal_data")


def _require_among(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        _refuse(name, value, f"it must be in {allowed!r}" if allowed else "leave it out")


def _refuse_all(others: Mapping[str, object]) -> None:
    for name, value in others.items():
        if value is not None:
            _refuse(name, value, "leave it out")


def _refuse(name: str, value: object, reason: str) -> NoReturn:
    raise InvalidInputError(f"{name}={reprlib.repr(value)} is not supported: {reason}", name)
