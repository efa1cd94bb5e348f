"""The persistent block tables, against tables that are built afresh for each step."""

import random

import pytest

from microengine.core.scheduler.plan import Span
from microengine.core.scheduler.sequence import Sequence
from microengine.core.worker.block_tables import BlockTables
from scheduler_simulation import Simulation


@pytest.mark.parametrize("seed", range(20))
def test_they_follow_arrivals_aborts_drafts_and_preemption(seed):
    simulation = Simulation(seed)
    tables = BlockTables()
    rng = random.Random(seed)
    run = simulation.model.run

    def checked(plan):
        # A draft model's tables see only some of the sequences, in only some of the steps.
        some = [span for span in plan if rng.random() < 0.8]
        if some:
            rows = [span.sequence.blocks for span in some]
            width = max(map(len, rows))
            assert tables.of(some).tolist() == [row + [0] * (width - len(row)) for row in rows]
        return run(plan)

    simulation.model.run = checked
    simulation.run()


def test_only_new_blocks_are_written():
    sequence = Sequence([0], 99)
    sequence.blocks = [4, 5]
    tables = BlockTables()
    plan = [Span(sequence, 0, 1, 1)]
    tables.of(plan)
    sequence.blocks[0] = 8  # the scheduler never does this, so it shows what is read again
    sequence.blocks.append(6)
    assert tables.of(plan).tolist() == [[4, 5, 6]]
