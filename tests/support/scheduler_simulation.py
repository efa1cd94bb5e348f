"""The real scheduler against a fake model, whose tokens depend on the cache slots that it reads.

Run it as a script, with a number of steps, for a long test.
"""

import itertools
import random
import sys
from concurrent.futures import Future
from typing import NamedTuple

from microengine.core.scheduler.blocks import BlockPool
from microengine.core.scheduler.scheduler import Scheduler
from microengine.core.scheduler.sequence import Sequence
from microengine.hybrid_cache.snapshots import SnapshotPool
from microengine.hybrid_cache.windows import (
    WindowBlocks,
    WindowedPool,
    blocks_for_steps,
    largest_quota,
)

EOS, VOCABULARY = 0, 50


class Sample(NamedTuple):
    token: int


def accept(sequence, sample):
    sequence.token_ids.append(sample.token)
    return sample.token == EOS or len(sequence.token_ids) == sequence.max_length


def cache_entries(tokens, salt):
    """Like a key and a value, an entry depends on all the tokens before it.

    The salt stands for who may read it.
    """
    return list(
        itertools.accumulate(
            tokens, lambda entry, token: hash((entry, token)), initial=len(salt or "")
        )
    )[1:]


def continuation(sequence, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(hash(tuple(cache_entries(tokens, sequence.cache_salt))) % VOCABULARY)
    return tokens[len(tokens) - count :]


class FakeModel:
    """Like a device, it knows the tokens of its latest step before the scheduler does."""

    def __init__(self, block_size, window, recurrent):
        self.block_size = block_size
        self.window = window
        self.recurrent = recurrent
        self.window_cache = {}
        self.states = {}  # for each slot, the entry that it can resume after at each position
        self.cache = {}
        self.accepted = {}  # the tokens that each sequence's latest span added
        self.scored = {}

    def true_tokens(self, span):
        return span.sequence.token_ids + (self.accepted[span.sequence] if span.num_pending else [])

    def run(self, plan):
        for span in plan:
            if span.restore_from is not None:
                self.states[span.sequence.state_slot] = self.states[span.restore_from]
        samples = [Sample(token) for span in plan for token in self.run_span(span)]
        for span in plan:
            if span.save_to is not None:
                self.states[span.save_to] = self.states[span.sequence.state_slot]
        return samples

    def check_window(self, sequence, start, entries):
        """The windowed layers' blocks must hold the same entries, as far back as they are read."""
        for at in range(max(0, start - self.window + 1), len(entries)):
            slot = sequence.window_blocks[at // self.block_size], at % self.block_size
            if at >= start:
                self.window_cache[slot] = entries[at]
            assert self.window_cache[slot] == entries[at]

    def check_state(self, sequence, start, known, entries):
        """The state must resume at the span's start, and can then resume after any draft."""
        assert start == 0 or self.states[sequence.state_slot][start] == entries[start - 1]
        ends = range(min(known, len(entries)), len(entries) + 1)
        self.states[sequence.state_slot] = {end: entries[end - 1] for end in ends}

    def run_span(self, span):
        sequence = span.sequence
        tokens = self.true_tokens(span)
        lost = span.length - len(tokens)  # drafts that the step in flight rejected
        assert not lost or span.decoding
        tokens += span.drafts
        size = self.block_size
        slots = [(sequence.blocks[at // size], at % size) for at in range(span.end - lost)]
        for at in range(span.start - lost, span.end - lost):
            before = self.cache.get(slots[at - 1]) if at else len(sequence.cache_salt or "")
            self.cache[slots[at]] = hash((before, tokens[at]))
        entries = list(map(self.cache.get, slots))
        if self.window:
            self.check_window(sequence, span.start - lost, entries)
        if self.recurrent:
            self.check_state(sequence, span.start - lost, span.length - lost, entries)
        sampled = [
            hash(tuple(map(self.cache.get, slots[: at + 1 - lost]))) % VOCABULARY
            for at in span.sampled_positions
        ]
        if sampled:
            right = [token == draft for token, draft in zip(sampled, span.drafts, strict=False)]
            self.accepted[sequence] = sampled[: [*right, False].index(False) + 1]
        assert all(span.start <= at < span.end for at in span.scored)
        self.scored.setdefault(sequence, []).extend(span.scored)
        return sampled


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        num_blocks = rng.randint(3, 16)
        size = rng.choice([2, 4, 8])
        caching = rng.random() < 0.85
        self.max_seqs, self.budget = rng.randint(1, 8), rng.choice([1, 3, 7, 64])
        kind = ["plain", "windowed", "recurrent"][seed % 3]
        window = rng.randint(1, 20) if kind == "windowed" else None
        if window:
            quotas = largest_quota(window, size) + rng.randint(0, 8)
            windows = WindowBlocks(window, quotas, blocks_for_steps(self.budget, size))
            self.pool = WindowedPool(num_blocks, size, caching, windows)
        elif kind == "recurrent":
            self.pool = SnapshotPool(num_blocks, size, rng.randint(1, 8), self.max_seqs)
        else:
            self.pool = BlockPool(num_blocks, size, caching)
        self.scheduler = Scheduler(self.pool, self.max_seqs, self.budget, accept)
        self.model, self.plans_ahead = (
            FakeModel(size, window, kind == "recurrent"),
            rng.random() < 0.5,
        )
        self.sequences = []
        self.ended = []
        self.scheduler.on_finish = self.ended.append
        self.num_blocked = 0
        self.num_large = 0
        self.aborted = set()
        self.scoring = set()
        self.uncommitted = []
        self.hits_after_preemption = 0

    def arrive(self):
        """Adds one call. Some are blocked from the start, as by a pause or a cache load."""
        call = [self.new_sequence() for _ in range(self.rng.choice([1, 1, 1, 2, 6]))]
        self.scheduler.add(call)
        self.num_large += call[0].in_large_call
        if self.rng.random() < 0.1:
            for sequence in call:
                self.scheduler.block(sequence, Future())

    def block_and_unblock(self):
        for sequence in self.sequences:
            if sequence.blocked_on and self.rng.random() < 0.3:
                self.scheduler.block(sequence, None)
            elif not sequence.finished and self.rng.random() < 0.02:
                self.scheduler.block(sequence, Future())
                self.num_blocked += 1

    def new_sequence(self):
        rng, size = self.rng, self.pool.block_size
        capacity = self.pool.num_blocks * size
        at_boundary = size * rng.randint(1, 3) + rng.randint(-1, 1)
        length = max(1, min(rng.choice([rng.randint(1, capacity), at_boundary]), capacity - 1))
        # Most prompts begin with, or repeat, what an earlier request read or wrote.
        shared = (
            rng.choice(self.sequences[-4:]).token_ids
            if self.sequences and rng.random() < 0.7
            else []
        )
        shared = shared[: rng.choice([length, rng.randint(0, length)])]
        prompt = shared + rng.choices(range(1, 3), k=length - len(shared))
        sequence = Sequence(
            prompt,
            rng.randint(length + 1, capacity),
            rng.choice([0, 0, 1]),
            rng.choice([None] * 3 + ["s"]),
        )
        if rng.random() < 0.15:
            sequence.num_unscored = length - 1
            self.scoring.add(sequence)
        self.sequences.append(sequence)
        return sequence

    def maybe_abort(self, among):
        if among and self.rng.random() < 0.02:
            victim = self.rng.choice(among)
            if not victim.finished:
                self.aborted.add(victim)
            self.scheduler.finish(victim)

    def add_drafts(self, plan):
        for index, span in enumerate(plan):
            room = self.budget - sum(each.end - each.start for each in plan)
            if span.decoding and (
                count := self.scheduler.reserve_drafts(span, min(room, self.rng.randint(0, 5)))
            ):
                right = continuation(span.sequence, self.model.true_tokens(span), count)
                drafts = tuple(token if self.rng.random() < 0.7 else token + 1 for token in right)
                plan[index] = self.scheduler.add_drafts(span, drafts)

    def step(self):
        if len(self.sequences) < 30 and self.rng.random() < 0.3:
            self.arrive()
        self.block_and_unblock()
        self.maybe_abort(self.sequences)
        preempted = {s for s in self.scheduler.waiting if s.num_admissions}
        plan = self.scheduler.schedule()
        self.hits_after_preemption += sum(
            span.start > 0 for span in plan if span.sequence in preempted
        )
        if not self.uncommitted:
            assert plan or self.may_be_idle()
        if self.rng.random() < 0.4:
            self.add_drafts(plan)
        self.check(plan)
        if self.rng.random() < 0.05:
            return self.scheduler.rewind(plan)
        self.uncommitted.append((plan, self.model.run(plan)))
        self.maybe_abort([span.sequence for span in plan])
        while len(self.uncommitted) > (self.plans_ahead and bool(plan)):
            self.scheduler.commit(*self.uncommitted.pop(0))

    def may_be_idle(self):
        """Only a blocked sequence that holds a place and its blocks may keep others waiting."""
        running = self.scheduler.running
        return all(each.blocked_on for each in running) if running else not self.scheduler.waiting

    def check(self, plan):
        scheduler = self.scheduler
        unfinished = [sequence for sequence in self.sequences if not sequence.finished]
        assert sorted(scheduler.unfinished, key=self.sequences.index) == unfinished
        assert not any(span.sequence.blocked_on for span in plan)
        assert not any(sequence.blocked_on for sequence in scheduler.waiting)
        assert all(sequence.blocked_on for sequence in scheduler.blocked)
        assert len(self.scheduler.running) <= self.max_seqs
        assert sum(span.end - span.start for span in plan) <= self.budget
        assert all(span.start < span.end < span.sequence.max_length for span in plan)
        held = [block for sequence in self.scheduler.running for block in sequence.blocks]
        assert len(set(held)) == self.pool.num_blocks - self.pool.blocks.num_free
        for span in plan:  # no one writes to a block that another holds
            assert all(
                held.count(block) == 1
                for block in span.sequence.blocks[span.start // self.pool.block_size :]
            )

    def run(self):
        """Returns the number of steps."""
        for steps in itertools.count():
            assert steps < 20_000, "a request never ended"
            if len(self.sequences) >= 30 and not self.scheduler.unfinished:
                break
            self.step()
        assert self.pool.num_free == self.pool.num_blocks
        for name in ("window_blocks", "snapshots"):
            allocator = getattr(self.pool, name, None)
            assert allocator is None or allocator.num_free == allocator.size
        assert sorted(self.ended, key=self.sequences.index) == self.sequences
        for sequence in self.sequences:
            prompt, output = (
                sequence.token_ids[: sequence.prompt_length],
                sequence.token_ids[sequence.prompt_length :],
            )
            assert output == continuation(sequence, prompt, len(output)) and EOS not in output[:-1]
            if sequence not in self.aborted:
                assert output[-1] == EOS or len(sequence.token_ids) == sequence.max_length
                assert self.model.scored[sequence] == list(
                    range(len(prompt) - 1 if sequence in self.scoring else 0)
                )
        return steps


if __name__ == "__main__":
    total, seeds = 0, itertools.count()
    while total < int(sys.argv[1]):
        try:
            total += Simulation(seed := next(seeds)).run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(f"{total:,} steps in {seed + 1:,} runs, and no fault")
