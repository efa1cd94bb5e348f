"""The engine's options. Each is an `Engine` keyword, a `--flag` and a TOML key."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from .errors import InvalidInputError
from .options import Count, Options

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_Name = Annotated[str, Meta(min_length=1)]

DeviceOption = Annotated[
    str, Meta(description="a torch device; auto is CUDA if present, else the CPU")
]
CpuKernelsOption = Annotated[
    Literal[
        "auto",
        "avx512_bf16",
        "avx512_vnni",
        "avx512",
        "avx_vnni",
        "avx2",
        "neon_dot",
        "portable",
        "reference",
    ],
    Meta(description="the instruction set of the C++ kernels, or reference for plain torch"),
]
GpuKernelsOption = Annotated[
    Literal["auto", "reference"],
    Meta(
        description="auto takes each Triton kernel that passes its check; reference is plain torch"
    ),
]
SamplerDeviceOption = Annotated[
    Literal["auto", "model", "cpu"],
    Meta(
        description="where penalties and sampling run; "
        "auto is the model's device if it has a fast kernel"
    ),
]


class EngineConfig(Options, frozen=True, kw_only=True):
    """Which model an engine loads, where it runs, and within what limits."""

    model: Annotated[
        str,
        Meta(min_length=1, description="a HuggingFace hub name or a folder"),
    ] = DEFAULT_MODEL
    revision: Annotated[
        str | None,
        Meta(description="a branch, tag or commit of a hub model"),
    ] = None
    chat_template: Annotated[
        _Name | None, Meta(description="a Jinja template, or its file, in place of the model's")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, Meta(description="the template's variables, where a call gives none")
    ] = None
    device: DeviceOption = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        Meta(
            description="of the weights; auto keeps them as stored, "
            "and only float32 has a 32-bit KV cache"
        ),
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "int4"] | None, Meta(description="quantise 16-bit weights at load")
    ] = None
    lora_modules: Annotated[
        dict[_Name, _Name] | None,
        Meta(description="LoRA adapters, each as a name and a PEFT folder or hub name"),
    ] = None
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        Meta(description="whether logprobs are the model's own, or those that were sampled from"),
    ] = "raw_logprobs"
    max_model_len: Annotated[
        Count | None,
        Meta(
            description="the most tokens of prompt and output in a request (default: the model's)"
        ),
    ] = None
    max_num_seqs: Annotated[Count, Meta(description="the most requests that run at once")] = 256
    max_num_batched_tokens: Annotated[
        Count | None,
        Meta(description="the token budget of one step (default: 512, or 4096 on CUDA)"),
    ] = None
    max_step_ms: Annotated[
        Annotated[float, Meta(ge=0)] | None,
        Meta(
            description="the pace that running streams keep while prompts are read; "
            "0 is off (serve: 250 by default)"
        ),
    ] = None
    block_size: Annotated[
        int, Meta(ge=2, le=4096, multiple_of=2, description="tokens in a KV block, an even number")
    ] = 16
    num_kv_blocks: Annotated[
        Count | None, Meta(description="blocks in the KV pool (default: sized from free memory)")
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Meta(description="the share of a device's memory that the engine may take (default: 0.9)"),
    ] = None
    enable_prefix_caching: Annotated[
        bool, Meta(description="reuse the KV blocks of text seen before")
    ] = True
    prefix_cache_dir: Annotated[
        _Name | None,
        Meta(description="a folder that keeps the prefix cache, and so reveals the prompts"),
    ] = None
    prefix_cache_max_bytes: Annotated[
        int, Meta(ge=1, le=1 << 62, description="the most that that folder's entries take")
    ] = 16 << 30
    speculation: Annotated[
        Literal["auto", "off", "ngram", "draft", "mtp"],
        Meta(
            description="where drafts come from; "
            "auto is ngram if the output is exact to the bit, else off"
        ),
    ] = "auto"
    draft_model: Annotated[
        _Name | None, Meta(description="a smaller model with the same tokenizer")
    ] = None
    num_speculative_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        Meta(description="drafts in a step (default: as many as pay)"),
    ] = None
    num_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(description="CPU threads (default: the usable cores)"),
    ] = None
    tensor_parallel_size: Annotated[
        int, Meta(ge=1, le=1024, description="the devices or CPU processes to split the model over")
    ] = 1
    cpu_kernels: CpuKernelsOption = "auto"
    gpu_kernels: GpuKernelsOption = "auto"
    sampler_device: SamplerDeviceOption = "auto"
    exact: Annotated[
        bool, Meta(description="keep replies the same under any schedule; off, a GPU takes cuBLAS")
    ] = True
    enforce_eager: Annotated[bool, Meta(description="use no CUDA graphs")] = False
    limit_mm_per_prompt: Annotated[
        dict[Literal["image", "audio", "video"], Annotated[int, Meta(ge=0, le=64)]] | None,
        Meta(
            description="the most media of each kind in a request "
            "(default: 4 images, 2 audio clips, 1 video)"
        ),
    ] = None
    allowed_media_domains: Annotated[
        tuple[_Name, ...], Meta(description="a host that media may be fetched from")
    ] = ()
    allowed_local_media_path: Annotated[
        _Name | None, Meta(description="a folder that file: URLs may name")
    ] = None
    trace: Annotated[
        _Name | None,
        Meta(description="a file to write a Perfetto timeline to"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.speculation == "draft" and self.draft_model is None:
            raise InvalidInputError("speculation='draft' needs a draft_model", "draft_model")
        if self.draft_model and self.speculation in ("off", "ngram", "mtp"):
            raise InvalidInputError(
                f"draft_model has no effect with speculation={self.speculation!r}", "draft_model"
            )
        if self.num_speculative_tokens and self.speculation == "off":
            raise InvalidInputError(
                "num_speculative_tokens has no effect with speculation='off'", "speculation"
            )
        if self.prefix_cache_dir and not self.enable_prefix_caching:
            message = "prefix_cache_dir needs prefix caching, which is off"
            raise InvalidInputError(message, "prefix_cache_dir")
        if self.gpu_memory_utilization and self.num_kv_blocks:
            raise InvalidInputError(
                "give gpu_memory_utilization or num_kv_blocks, not both", "gpu_memory_utilization"
            )
