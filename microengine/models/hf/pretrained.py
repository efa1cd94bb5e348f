"""Loads transformers' own modules, and puts their matmuls on the packed kernel."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from microengine_kernels.cpu.backend import CpuBackend
from microengine_kernels.int8 import dequantize, quantize

from ...errors import ModelLoadError, one_line
from ..checkpoint import Checkpoint


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """transformers reports every weight that it leaves out, such as a talker's. Missing ones are checked here."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def load_pretrained(checkpoint: Checkpoint, dtype: torch.dtype, **options: Any) -> Any:
    config = getattr(checkpoint.config, "thinker_config", checkpoint.config)
    auto: Any = (
        transformers.AutoModelForImageTextToText
        if checkpoint.media_kinds
        else transformers.AutoModelForCausalLM
    )
    safe: dict[str, Any] = {
        "trust_remote_code": False,
        "use_safetensors": True,
        "local_files_only": True,
    }
    try:
        with quietly():
            model, report = auto.from_pretrained(
                checkpoint.folder,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                **safe,
                **options,
            )
    except Exception as error:  # transformers raises many unrelated types
        raise ModelLoadError(
            f"cannot load {checkpoint.folder}: {one_line(error)}", "model"
        ) from error
    if report["missing_keys"]:  # transformers would fill them at random
        raise ModelLoadError(
            f"the checkpoint in {checkpoint.folder} has no tensor {min(report['missing_keys'])}",
            "model",
        )
    return model.eval().requires_grad_(False)


class _PackedLinear(nn.Module):
    def __init__(self, backend: CpuBackend, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self._backend, self._matrix = backend, backend.pack([weight.contiguous()], bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._backend.multiply(x.reshape(-1, x.shape[-1]), self._matrix).view(
            *x.shape[:-1], self._matrix.layout.outputs
        )


class _PackedExperts(nn.Module):
    def __init__(self, backend: CpuBackend, experts: Any) -> None:
        super().__init__()
        self._backend = backend
        self._gate_up = [
            backend.pack(weight.contiguous().chunk(2), gated=True)
            for weight in experts.gate_up_proj
        ]
        self._down = [backend.pack([weight.contiguous()]) for weight in experts.down_proj]

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        out, multiply = torch.zeros_like(x), self._backend.multiply
        for expert in chosen.unique().tolist():
            rows, ranks = (chosen == expert).nonzero(as_tuple=True)
            result = multiply(multiply(x[rows], self._gate_up[expert]), self._down[expert])
            out.index_add_(0, rows, result * weights[rows, ranks, None])
        return out


def _are_plain_experts(module: nn.Module) -> bool:
    return type(module).__name__.startswith(("Qwen", "DeepseekV3", "Mixtral")) and (
        {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and "silu" in type(getattr(module, "act_fn", None)).__name__.lower()
    )


def packed(module: Any, backend: CpuBackend) -> Any:
    """`module` with float32 activations, and its matrices packed in the type that they have."""
    if type(module) is nn.Linear or type(module) is Conv1D:
        return _PackedLinear(
            backend, module.weight.T if type(module) is Conv1D else module.weight, module.bias
        )
    if _are_plain_experts(module):
        return _PackedExperts(backend, module)
    if type(module) is nn.Embedding:  # it may be large, so only its rows are widened
        module.register_forward_hook(lambda _, inputs, rows: rows.float())
        return module
    for name, child in module.named_children():
        if "rout" not in name and name != "gate":  # a router's weight may be read directly
            setattr(module, name, packed(child, backend))
        else:
            child.float()
    for name, tensor in [
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False),
    ]:
        if tensor.is_floating_point():
            setattr(
                module,
                name,
                nn.Parameter(tensor.float(), False)
                if isinstance(tensor, nn.Parameter)
                else tensor.float(),
            )
    return module


def rounded_to_int8(module: Any) -> Any:
    """The values of int8 matrices in the type that `module` has, since transformers' layers cannot hold int8."""
    for part in module.modules():
        plain = type(part) is nn.Linear or type(part) is Conv1D or _are_plain_experts(part)
        for name, weight in list(part.named_parameters(recurse=False)) if plain else ():
            if weight.dim() > 1:
                rows = weight.T if type(part) is Conv1D else weight
                rounded = dequantize(*quantize(rows.flatten(0, -2)), weight.dtype).reshape(
                    rows.shape
                )
                setattr(
                    part, name, nn.Parameter(rounded.T if type(part) is Conv1D else rounded, False)
                )
    return module
