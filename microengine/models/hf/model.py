"""The transformers backend: its own decoder modules, on our cache, scheduler and sampler."""

import functools
from typing import Any

import torch
from torch import Tensor

from microengine_kernels import Backend

from ...core.batch import Batch, InputFormat
from ...errors import one_line
from ...weights.precision import Precision
from ...weights.safetensors import plain_name
from ...weights.source import Source
from ..cache import Caches
from ..checkpoint import Checkpoint
from ..collectives import Collectives
from ..model import Forward, Model
from ..registry import is_tested
from .attention import (
    IMPLEMENTATION,
    AttentionModules,
    AttentionShape,
    PagedAttentionFunction,
    ShapeProbe,
)
from .packing import move_to_backend
from .pretrained import load_language_model
from .reference import plain_forward_pass

_MAX_HEAD_DIM = 512


class TransformersModel(Model):
    """Takes over the decoder and the output layer of a transformers model."""

    path = "transformers"
    input_format = InputFormat()

    def __init__(
        self, checkpoint: Checkpoint, source: Source, precision: Precision, backend: Backend
    ) -> None:
        self.backend = backend
        self.precision = precision
        self.collectives = Collectives()
        self.weight_bytes = source.bytes_in_memory(precision.unquantized())
        pretrained = load_language_model(checkpoint, precision.dtype, backend.device)
        _check_num_layers(pretrained, source)
        decoder = pretrained.get_decoder()
        self._config = decoder.config

        try:
            if not is_tested(checkpoint.config.model_type):
                self.expectation = plain_forward_pass(
                    pretrained, checkpoint.vocab_size, backend, precision
                )
            shapes = _probe(decoder)
            _check_layers(self._config, [*shapes.values()], checkpoint.max_positions)
        except Exception as error:  # the model's own code may raise anything
            reason = f"{one_line(error)}, and {checkpoint.why_not_native}"
            raise checkpoint.unsupported(reason) from error

        self._attention = AttentionModules(shapes, backend, precision)
        self.cache_specs = list(self._attention.cache_specs.values())
        self._decoder = move_to_backend(decoder, backend, precision)
        self._head = move_to_backend(pretrained.get_output_embeddings(), backend, precision)

    def bind(self, caches: Caches) -> Forward:
        return functools.partial(self._forward, caches)

    def logits(self, hidden: Tensor) -> Tensor:
        """Applies the output layer, with any scale and soft cap that the config declares."""
        logits: Tensor = self._head(hidden)
        scale = getattr(self._config, "logit_scale", None) or 1
        scale /= getattr(self._config, "logits_scaling", 1)
        if scale != 1:
            logits = logits * scale
        cap = getattr(self._config, "final_logit_softcapping", None)
        if cap:
            logits = (logits / cap).tanh() * cap
        return logits

    @torch.no_grad()
    def _forward(self, caches: Caches, batch: Batch) -> Tensor:
        hidden = self._decoder(
            input_ids=batch.token_ids.long()[None],
            position_ids=batch.positions.long()[None],
            use_cache=False,
            paged=PagedAttentionFunction(self._attention, caches, batch),
        )[0][0]
        return self.logits(hidden.index_select(0, batch.output_rows))


def _check_num_layers(pretrained: Any, source: Source) -> None:
    """Refuses the weights of more layers than the config has, which transformers would drop."""
    for name, module in pretrained.named_modules():
        if isinstance(module, torch.nn.ModuleList):
            source.check_num_layers(plain_name(name), len(module))
            # A file may have been saved without the output layer, as GPT-2's was.
            bare_name = name.removeprefix(f"{pretrained.base_model_prefix}.")
            source.check_num_layers(bare_name, len(module))


def _probe(decoder: Any) -> dict[torch.nn.Module, AttentionShape]:
    """Switches the decoder to our attention, and returns the shape of each module that uses it."""
    decoder.config._attn_implementation = IMPLEMENTATION
    probe = ShapeProbe()
    decoder(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False, paged=probe)
    return probe.shapes


def _check_layers(config: Any, shapes: list[AttentionShape], context: int) -> None:
    """Refuses what this backend would get wrong in ways that a short trial does not show."""
    if not shapes or len(shapes) != config.num_hidden_layers:
        raise ValueError(
            f"only {len(shapes)} of its {config.num_hidden_layers} layers "
            "use transformers' attention interface"
        )
    layer_types = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None)
    if window and window < context:
        declared = len(shapes) if layer_types is None else layer_types.count("sliding_attention")
        if declared != sum(shape.window is not None for shape in shapes):
            raise ValueError("its sliding_window is applied only through a mask")
    if max(shape.head_dim for shape in shapes) > _MAX_HEAD_DIM:
        raise ValueError(f"its heads are wider than {_MAX_HEAD_DIM}")
