"""The largest step that the limits allow, on dummy requests and through the real path."""

from ..sampling.params import SamplingParams
from ..sampling.sampler import Sampler
from ..sampling.state import SamplingState
from ..scheduler.plan import Span
from ..scheduler.scheduler import MAX_EXTRA_ROWS
from .batch_builder import dummy_sequence
from .runner import Runner

_COSTLIEST = SamplingParams(
    top_k=50,
    top_p=0.9,
    repetition_penalty=1.1,
    logprobs=100,
    logits_processors=(lambda ids, logits: None,),
)


def run_worst_step(
    runner: Runner, sampler: Sampler, max_num_seqs: int, budget: int, context: int
) -> None:
    """It writes only to the spare block."""
    sequence = dummy_sequence(context, runner.block_size, runner.spare_block)
    longest = context - runner.model.reads_ahead
    seqs, plan, extra = min(max_num_seqs, budget), [], MAX_EXTRA_ROWS
    for later in reversed(range(seqs)):
        count = min(longest, budget - later)
        scored = range(context - 1 - min(extra, count - 1), context - 1)
        plan.append(Span(sequence, context - count, context, context, scored=scored))
        budget, extra = budget - count, extra - len(scored)
    state = SamplingState(_COSTLIEST, [0])
    work = sampler.prepare(
        [(state, ())] * (seqs + MAX_EXTRA_ROWS - extra)
    )  # a draw costs more than a score
    batch = runner.build_batch(plan, work.uploads)
    sampler(runner.forward(batch), work, batch.extras).wait()
    sampler.packer.release(state)
