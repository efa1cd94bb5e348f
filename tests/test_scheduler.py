"""The real scheduler against a fake model, whose tokens depend on the cache slots that it is told to read."""

import random
import subprocess
import sys

import pytest

from microengine.scheduler.blocks import BlockPool
from microengine.scheduler.scheduler import Scheduler
from microengine.scheduler.sequence import Sequence


def next_token(context):
    return hash(tuple(context)) % 50


def accept(sequence, token):
    sequence.token_ids.append(token)
    return token == 0 or len(sequence.token_ids) == sequence.max_length


def expected_tokens(sequence):
    alone = Sequence(sequence.token_ids[: sequence.prompt_length], sequence.max_length)
    while not accept(alone, next_token(alone.token_ids)):
        pass
    return alone.token_ids


class FakeModel:
    def __init__(self, block_size):
        self.block_size, self.cache, self.last_sampled = block_size, {}, {}

    def run(self, plan):
        samples = []
        for sequence, start, end, length, *_ in plan:
            slots = [(sequence.blocks[at // self.block_size], at % self.block_size) for at in range(end)]
            for at in range(start, end):
                seen = at < len(sequence.token_ids)
                self.cache[slots[at]] = sequence.token_ids[at] if seen else self.last_sampled[sequence]
            if end == length:
                self.last_sampled[sequence] = next_token([self.cache[slot] for slot in slots])
                samples.append(self.last_sampled[sequence])
        return samples


@pytest.mark.parametrize("plans_ahead", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_random_arrivals_aborts_and_tiny_pools(seed, plans_ahead):
    rng = random.Random(seed)
    pool = BlockPool(rng.randint(3, 14), rng.choice([2, 4, 16]))
    max_seqs, budget, capacity = rng.randint(1, 8), rng.choice([1, 3, 7, 64]), pool.num_blocks * pool.block_size
    scheduler, model = Scheduler(pool, max_seqs, budget, accept), FakeModel(pool.block_size)
    sequences, aborted, uncommitted = [], set(), []
    for _ in range(20000):
        if len(sequences) < 30 and rng.random() < 0.4:
            length = rng.randint(1, capacity // rng.choice([1, 4]) or 1)
            length = min(length, capacity - 1)
            sequences.append(Sequence(rng.choices(range(50), k=length), rng.randint(length + 1, capacity)))
            scheduler.add(sequences[-1])
        if sequences and rng.random() < 0.02:
            aborted.add(victim := rng.choice(sequences))
            scheduler.finish(victim)
        plan = scheduler.plan()
        if rng.random() < 0.05:
            scheduler.rewind(plan)
            continue
        assert len(plan) <= max_seqs and sum(span.end - span.start for span in plan) <= budget
        assert all(span.start < span.end for span in plan)
        if (oldest := next((s for s in sequences if not s.finished), None)) and oldest.length < oldest.max_length:
            assert plan[0].sequence is oldest
        held = [block for sequence in sequences for block in sequence.blocks]
        assert len(set(held)) == len(held) == pool.num_blocks - pool.num_free
        uncommitted.append((plan, model.run(plan)))
        while len(uncommitted) > plans_ahead:
            scheduler.commit(*uncommitted.pop(0))
        if len(sequences) == 30 and not scheduler.unfinished:
            break
    assert all(sequence.finished for sequence in sequences) and pool.num_free == pool.num_blocks
    for sequence in sequences:
        assert (
            sequence.token_ids == expected_tokens(sequence)[: len(sequence.token_ids) if sequence in aborted else None]
        )


def test_a_long_prompt_is_chunked_around_running_decodes():
    scheduler = Scheduler(BlockPool(100, 4), 8, 10, accept)
    scheduler.add(Sequence([1, 2], 50))
    scheduler.add(Sequence([1] * 20, 50))
    spans = []
    for _ in range(4):
        plan = scheduler.plan()
        scheduler.commit(plan, [1 for span in plan if span.samples])
        spans.append([(span.start, span.end) for span in plan])
    assert spans == [[(0, 2), (0, 8)], [(2, 3), (8, 17)], [(3, 4), (17, 20)], [(4, 5), (20, 21)]]


def test_neither_the_scheduler_nor_the_command_line_imports_torch():
    code = "import sys, microengine.scheduler.scheduler, microengine.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
