"""Runs a model on dummy input at start-up, to measure its memory and to check its logits."""

from typing import TYPE_CHECKING

import torch

from ..chat.encoder import ChatEncoder, ChatOptions
from ..core.sampling.params import SamplingParams
from ..core.sampling.state import SamplingState
from ..core.scheduler.plan import MAX_EXTRA_ROWS, Span
from ..core.worker.batch_builder import dummy_sequence
from ..core.worker.runner import ModelRunner
from ..diagnostics.trial import Setting, scratch_runner
from ..models.model import Model, ReferenceLogits

if TYPE_CHECKING:
    from ..media.encoder import MediaEncoder

_COSTLIEST_PARAMS = SamplingParams(
    top_k=50,
    top_p=0.9,
    repetition_penalty=1.1,
    logprobs=100,
    logits_processors=(lambda ids, logits: None,),
)


def run_largest_step(runner: ModelRunner, max_num_seqs: int, budget: int, context: int) -> None:
    """Runs the largest possible step, to measure peak memory. It writes only to the spare block."""
    sequence = dummy_sequence(context, runner.cache)
    longest_chunk = context - runner.model.input_format.input_shift
    plan = []
    num_scored = 0
    for num_later in reversed(range(min(max_num_seqs, budget))):
        num_tokens = min(longest_chunk, budget - num_later)
        num_scores = min(MAX_EXTRA_ROWS - num_scored, num_tokens - 1)
        scored = range(context - 1 - num_scores, context - 1)
        plan.append(Span(sequence, context - num_tokens, context, context, scored=scored))
        budget -= num_tokens
        num_scored += num_scores

    # Every row is sampled from, since sampling costs more than a score.
    state = SamplingState(_COSTLIEST_PARAMS, [0])
    work = runner.sampler.prepare([(state, ())] * (len(plan) + num_scored))
    batch = runner.build_batch(plan, work.uploads)
    runner.sampler.sample(runner.forward(batch), work, batch.extras).wait()
    runner.sampler.packer.release(state)


def run_dummy_media(encoder: "MediaEncoder", chat: ChatEncoder, at_full_size: bool) -> None:
    """Takes as many media as a request may hold through the processor.

    At full size they are encoded too, to measure peak memory.
    """
    dummies = encoder.dummies(at_full_size)
    if not dummies:
        return
    parts = []
    for kind, values in dummies.items():
        parts += [{"type": f"{kind}_url", f"{kind}_url": ""}] * len(values)
    text = chat.render([{"role": "user", "content": parts}], ChatOptions(), []).text
    inputs = encoder.process(text, dummies)
    if at_full_size:
        encoder.encode(inputs["input_ids"][0].tolist(), inputs)


def logit_error(model: Model, expected: ReferenceLogits, setting: Setting) -> float:
    """Returns the mean relative error of a model's logits for a text.

    The text is computed in two chunks, beside another sequence, as the scheduler might.
    """
    length = len(expected.token_ids)
    texts = [expected.token_ids[::-1], expected.token_ids]
    runner, sequences = scratch_runner(model, setting, texts)
    chunks = []
    for positions in (range(length // 2), range(length // 2, length)):
        plan = [
            Span(sequence, positions.start, positions.stop, length + 1, scored=positions)
            for sequence in sequences
        ]
        logits = runner.forward(runner.build_batch(plan))
        chunks.append(logits[len(positions) :].float().cpu())
    errors = (torch.cat(chunks) - expected.logits).norm(dim=-1)
    spreads = (expected.logits - expected.logits.mean(-1, keepdim=True)).norm(dim=-1)
    return float((errors / spreads).mean())
