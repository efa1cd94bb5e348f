"""The small weights and constants that a layer gives an op. Tensors are on the backend's device."""

import math
from typing import NamedTuple

from torch import Tensor

MAX_STATE_DRAFTS = 16  # in one step, for a model with recurrent state
LEAST_SCORE = 1e-6  # in size, of what `stream_scores` takes the root of
STATE_COLUMNS = 32  # a recurrent matrix's columns are padded to a multiple of this


class Norm(NamedTuple):
    """An RMS norm, with a float32 weight."""

    weight: Tensor
    eps: float


class Gate(NamedTuple):
    """How a gated matrix joins its halves: `g * sigmoid(slope * g + cubic * g^3) * (u + offset)`.

    First, `g` is cut off above `limit`, and `u` beyond it on both sides.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


SILU = Gate()
# GELU's tanh form, since (1 + tanh(z)) / 2 is sigmoid(2z).
GELU = Gate(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
RELU = Gate(slope=1e20)  # with which the sigmoid is a step
HALF_PRODUCT = Gate(slope=0.0)  # `g * u / 2`


class HeadNorms(NamedTuple):
    """The RMS norms of each head in attention. They share one `eps`."""

    query: Norm
    key: Norm
    values: bool = False  # whether values have one too, with no weight; not with `across_heads`
    across_heads: bool = False  # whether all query heads share one norm, and all key heads another


class QueryScaling(NamedTuple):
    """Multiplies a query by `1 + beta * log(1 + position // period)`, as Llama 4 does."""

    beta: float = 0.0
    period: int = 1


class Scoring(NamedTuple):
    """Which keys a query sees, and how it weighs them."""

    window: int | None = None  # how many of the latest tokens it sees, if not all
    scale: float | None = None  # by default, one over the root of the head size
    softcap: float | None = None  # a score becomes `softcap * tanh(score / softcap)`
    sinks: Tensor | None = None  # float32 [heads]: the score of one more key, whose value is 0
    query_scaling: QueryScaling = QueryScaling()


PLAIN_SCORING = Scoring()


class Indexer(NamedTuple):
    """Chooses the keys that a query attends to, in groups of neighbours.

    A row of its input holds some small queries, and then one key. A whole group's key is the mean
    of its tokens' keys, with a norm, and rotated as its first token. Its score is the sum of its
    positive products with the queries. A query sees the best groups, of which the first wins a tie,
    and the tokens after the last whole group.

    Its cache has each token's key, except that a group's key replaces that of its last token.
    """

    group_size: int
    top_groups: int
    query_norm: Norm
    key_norm: Norm
    frequencies: Tensor  # these two are the arguments of `Ops.rotary`
    scale: float


class Convolution(NamedTuple):
    """A causal convolution of each channel by itself.

    A sequence's state is its latest inputs, in a ring that is indexed by position. The ring has
    room for drafts besides, so nothing is ever rolled back.
    """

    weights: Tensor  # float32 [taps, width], with the oldest tap first
    bias: Tensor | None = None
    dilation: int = 1  # the positions from one tap to the next
    silu: bool = False  # whether that is applied to the result

    @property
    def history_length(self) -> int:
        return (len(self.weights) - 1) * self.dilation + MAX_STATE_DRAFTS


class Routing(NamedTuple):
    """How a token's experts, and their weights, follow from the router's logits.

    The experts with the highest scores are chosen. Of two equal scores, the first wins.
    """

    top_k: int
    sigmoid: bool  # whether a score is a logit's sigmoid, and not its softmax
    normalize: bool  # whether the chosen scores are divided by their sum
    scales: Tensor  # float32 [experts], which then multiply them
    choice_bias: Tensor  # float32 [experts], added to the scores only for the choice
    # Experts come only from the best groups. A group counts as the sum of its best two.
    num_groups: int = 1
    top_groups: int = 1


class DeltaNet(NamedTuple):
    """All of a Gated DeltaNet layer that lies between its two projections.

    A row of its input holds queries, keys and values, which are convolved. They are followed by the
    output's gates, and by a rate and a decay for each value head.

    With `skips` it is Mamba-2, whose C, B and x are the queries, keys and values. Those keep their
    lengths. A rate is the softplus of its decay's formula, and a value is added to the matrix
    whatever that already recalls. The output gains `skips * values`, and has no norm.

    A sequence's state is one float32 vector, in four parts:

    - The matrices, `[value heads, key_dim, padded value_dim]` in an order of the backend's own.
    - The history: the convolution's latest inputs, in a ring that is indexed by position.
    - The latest step's drafts, ready for the matrices. The next step folds in those that stood, so
      nothing is ever rolled back.
    - How many positions the matrices hold.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: Tensor  # float32 [taps, mixed width], with the oldest tap first
    decay_rates: Tensor  # float32 [value heads]; a decay is `exp(-rate * softplus(input + bias))`
    decay_biases: Tensor  # float32 [value heads]
    norm: Norm | None  # of each head's output
    sigmoid_gates: bool = False  # whether the output's gates take a sigmoid, and not SiLU
    convolution_bias: Tensor | None = None
    skips: Tensor | None = None  # float32 [value heads]

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def mixed_width(self) -> int:
        """The width of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def prepared_width(self) -> int:
        """The width of a row that is ready for the matrices: those three, rates and decays."""
        return self.mixed_width + 2 * self.value_heads

    @property
    def history_length(self) -> int:
        return len(self.convolution) - 1 + MAX_STATE_DRAFTS

    @property
    def history_start(self) -> int:
        padded_dim = math.ceil(self.value_dim / STATE_COLUMNS) * STATE_COLUMNS
        return self.value_heads * self.key_dim * padded_dim

    @property
    def drafts_start(self) -> int:
        return self.history_start + self.history_length * self.mixed_width

    @property
    def count_index(self) -> int:
        return self.drafts_start + MAX_STATE_DRAFTS * self.prepared_width

    @property
    def state_size(self) -> int:
        """The length of a sequence's state, padded so that every slot is aligned alike."""
        return (self.count_index // STATE_COLUMNS + 1) * STATE_COLUMNS
