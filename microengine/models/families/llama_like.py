"""What the families share whose blocks are attention and then a gated MLP or experts."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from ..layers.attention import Attention
from ..layers.experts import Mixture, MixtureConfig
from ..layers.layer import LayerFactory
from ..layers.mamba import WHY_UNSPLIT, Mamba, MambaConfig
from ..layers.mlp import GatedMLP, MLPConfig
from ..layers.rope import NUM_AXES, Rope
from .common import attention_of, block_prefix, decoder_of, head_dim_of, mlp_of
from .positions import rope_of
from .support import require_positive


def llama_like(
    config: Any,
    *,
    windows: Sequence[int | None] | None = None,
    mixtures: Mapping[int, MixtureConfig] | None = None,
    mambas: Mapping[int, MambaConfig] | None = None,
    rope: Rope | Sequence[Rope] | None = None,
    norms: NormStyle | None = None,
    mlp: MLPConfig | None = None,
    mlp_bias: bool = False,
    **attention_options: Any,
) -> DecoderSpec:
    """Describes a Llama-like decoder. `attention_options` are fields of `AttentionConfig`.

    `windows` has each block's sliding window, if it has one. `mixtures` has the experts of the
    blocks that have those in place of an MLP, and `mambas` is for those that have no attention.
    `rope` is that of all blocks, or of each. It, `norms` and `mlp` are Llama's by default.
    """
    require_positive(config, "num_hidden_layers")
    norms = norms or NormStyle(config.rms_norm_eps)
    rope = rope or rope_of(config, head_dim_of(config))
    ropes = [rope] * config.num_hidden_layers if isinstance(rope, Rope) else rope
    attention = attention_of(config, norms, ropes[0])._replace(**attention_options)

    layers: list[LayerFactory] = []
    for index, window in enumerate(windows or [None] * config.num_hidden_layers):
        prefix = block_prefix(index)
        own = attention._replace(window=window, rope=ropes[index])
        if mambas and index in mambas:
            layers.append(functools.partial(Mamba, prefix=prefix, config=mambas[index]))
        else:
            layers.append(functools.partial(Attention, prefix=prefix, config=own))
        if mixtures and index in mixtures:
            layers.append(functools.partial(Mixture, prefix=prefix, config=mixtures[index]))
        else:
            mlp = mlp or mlp_of(config, norms)._replace(bias=mlp_bias)
            layers.append(functools.partial(GatedMLP, prefix=prefix, config=mlp))

    spec = decoder_of(config, norms, layers)._replace(why_unsplit=WHY_UNSPLIT if mambas else None)
    return spec if attention.rope.axes is None else spec._replace(rope_axes=NUM_AXES)
