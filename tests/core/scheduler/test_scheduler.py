import inspect
import random
import subprocess
import sys
import types
from concurrent.futures import Future

import pytest

import scheduler_simulation
from microengine.core.scheduler import allocator, blocks, scheduler
from microengine.core.scheduler.blocks import BlockPool
from microengine.core.scheduler.cost import CostModel, Shape
from microengine.core.scheduler.scheduler import MIN_PREFILL_CHUNK, Scheduler
from microengine.core.scheduler.sequence import Sequence
from microengine.hybrid_cache import snapshots, windows
from scheduler_simulation import Sample, Simulation, accept

SEEDS = range(240)


def test_random_arrivals_aborts_drafts_and_tiny_pools():
    runs = [Simulation(seed) for seed in SEEDS]
    for run in runs:
        run.run()
    for counter in ("num_preemptions", "num_cached", "num_accepted"):
        for kind in range(3):  # of pool
            assert sum(getattr(run.scheduler, counter) for run in runs[kind::3]) > 100
    assert sum(run.hits_after_preemption for run in runs) > 20
    assert min(sum(run.num_blocked for run in runs), sum(run.num_large for run in runs)) > 100


@pytest.mark.grid
@pytest.mark.parametrize(
    ("module", "right", "wrong"),
    [
        (blocks, "parent + tokens.tobytes()", "tokens.tobytes()"),
        (blocks, "_root_key(sequence.cache_salt)", "_root_key(None)"),
        (
            blocks,
            "sequence.length - 1 - sequence.num_unscored",
            "sequence.length - sequence.num_unscored",
        ),
        (blocks, "sequence.length - 1 - sequence.num_unscored", "sequence.length - 1"),
        (allocator, "del self.block_of[self._key_of.pop(block)]", "self._key_of.pop(block)"),
        (allocator, "self._evictable.pop(block, None)", "pass"),
        (windows, "position - self._window + 1", "position - self._window + 2"),
        (windows, "run_start = index + 1", "pass"),
        (windows, "if growth and growth + spare > self.free_quota", "if False"),
        (snapshots, "if boundary in positions:", "if boundary:"),
        (snapshots, "self.snapshots.release(state.resumes_from)", "pass"),
        (snapshots, "and span.start == state.resumes_at", ""),
        (blocks, "del self._promised[key]", "pass"),
        (
            scheduler,
            "self.pool.publish(sequence, end)",
            "self.pool.publish(sequence, len(sequence.token_ids))",
        ),
        (scheduler, "if sequence.blocked_on or sequence in", "if sequence in"),
        (scheduler, "self.blocked if sequence.blocked_on else self.waiting", "self.waiting"),
        (scheduler, "self._num_large -= sequence.in_large_call", "pass"),
        (scheduler, "end += taken", "end += len(span.drafts)"),
        (scheduler, "end = len(sequence.token_ids)  #", "#"),
        (scheduler, "num_computed -= len(span.drafts) - taken", "num_computed -= 0"),
        (scheduler, "if over or samples", "if samples"),
        (scheduler, "sequence.finished or self._accept", "self._accept"),
        (scheduler, "sequence.max_length - span.length - 1", "sequence.max_length - span.length"),
    ],
)
def test_the_simulation_catches_a_planted_fault(monkeypatch, module, right, wrong):
    source, broken = inspect.getsource(module), types.ModuleType(module.__name__)
    assert source.count(right) == 1
    broken.__package__ = module.__package__
    exec(source.replace(right, wrong), vars(broken))
    if module is allocator:
        monkeypatch.setattr(blocks, "BlockAllocator", broken.BlockAllocator)
    else:
        names = {blocks: "BlockPool", windows: "WindowedPool", snapshots: "SnapshotPool"}
        name = names.get(module, "Scheduler")
        monkeypatch.setattr(scheduler_simulation, name, getattr(broken, name))
    with pytest.raises((AssertionError, LookupError, ValueError)):
        for seed in range(2000):
            Simulation(seed).run()


def new_scheduler(budget, max_seqs=8, num_blocks=1000, **options):
    return Scheduler(BlockPool(num_blocks, 4), max_seqs, budget, accept, **options)


def add(scheduler, prompt, new_tokens=50, **options):
    scheduler.add([sequence := Sequence(prompt, len(prompt) + new_tokens, **options)])
    return sequence


def step(scheduler):
    plan = scheduler.schedule()
    scheduler.commit(plan, [Sample(1) for span in plan if span.samples])
    return plan


def ranges(plan):
    return [(span.start, span.end) for span in plan]


def test_a_long_prompt_is_chunked_around_running_decodes():
    scheduler = new_scheduler(10)
    add(scheduler, [1, 2])
    add(scheduler, [3] * 20)
    steps = [ranges(step(scheduler)) for _ in range(4)]
    assert steps == [[(0, 2), (0, 8)], [(2, 3), (8, 17)], [(3, 4), (17, 20)], [(4, 5), (20, 21)]]


def test_short_prompts_and_a_long_one_do_not_starve_each_other():
    scheduler = new_scheduler(20)
    long = add(scheduler, [1] * 400)
    step(scheduler)
    for turn in range(20):
        short, before = add(scheduler, [2 + turn] * 8, 1), long.num_computed
        step(scheduler)
        assert short.finished and long.num_computed - before >= 10


@pytest.mark.parametrize("cached", [0, 800])
def test_a_short_prompt_does_not_wait_behind_several_long_ones(cached):
    scheduler = Scheduler(BlockPool(10_000, 16), 64, 512, accept)
    earlier = add(scheduler, [1] * (cached + 1), 1)
    while not earlier.finished:
        step(scheduler)
    for token in range(2, 6):
        add(scheduler, [token] * 8000, 1)
    add(scheduler, [6] * 1900, 1)  # which is short beside those, and takes half of each step
    step(scheduler)

    short = add(scheduler, [1] * cached + [7] * 20, 1)
    for token in range(8, 12):
        add(scheduler, [token] * 8000, 1)
    step(scheduler)
    assert short.finished


def test_long_prompts_finish_in_order_under_a_flood_of_short_ones():
    scheduler = new_scheduler(100, max_seqs=64, num_blocks=4000)
    long = [add(scheduler, [token] * 1000, 1) for token in (2, 3, 4)]
    finished = []
    for turn in range(3 * 1000 // 50 + 3):  # they get half of each step
        for index in range(10):
            add(scheduler, [5 + 10 * turn + index] * 12, 1)
        step(scheduler)
        finished += [each for each in long if each.finished and each not in finished]
    assert finished == long


def test_a_sequence_is_in_no_step_while_it_is_blocked():
    scheduler = new_scheduler(99)
    late, other = add(scheduler, [2, 3]), add(scheduler, [4, 5])
    step(scheduler)
    scheduler.block(late, Future())
    assert [span.sequence for span in step(scheduler)] == [other]
    scheduler.block(late, None)
    assert ranges(step(scheduler)) == [(2, 3), (3, 4)]


def test_priority_orders_admission_and_preemption():
    scheduler = new_scheduler(99, max_seqs=1)
    sequences = [add(scheduler, [7], 1, priority=priority) for priority in (1, 0, -1, 0)]
    assert [sequences.index(step(scheduler)[0].sequence) for _ in sequences] == [2, 1, 3, 0]

    scheduler = new_scheduler(99, num_blocks=6)
    older = add(scheduler, [2] * 4, 20, priority=1)
    step(scheduler)
    urgent = add(scheduler, [3] * 4, 20)
    while scheduler.unfinished:
        step(scheduler)
    assert (older.num_admissions, urgent.num_admissions) == (2, 1)


def add_call(scheduler, count, new_tokens, priority=0):
    call = [Sequence([2], 1 + new_tokens, priority) for _ in range(count)]
    scheduler.add(call)
    return call


def test_a_large_call_fills_the_batch_and_still_lets_a_small_one_in_at_once():
    scheduler = new_scheduler(512, max_seqs=32, num_blocks=9999)
    add_call(scheduler, 128, 150)
    step(scheduler)
    assert len(scheduler.running) == 32
    for _ in range(10):
        small = add(scheduler, [3], 1)
        step(scheduler)
        assert small.finished
    assert scheduler.num_preemptions == 1


def test_priority_holds_for_every_choice_of_a_call():
    scheduler = new_scheduler(512, max_seqs=32, num_blocks=9999)
    patient = add_call(scheduler, 512, 4, priority=10)
    step(scheduler)
    urgent = add_call(scheduler, 512, 4, priority=-10)
    while not all(each.finished for each in urgent):
        step(scheduler)
    assert sum(each.finished for each in patient) == 32  # those that had begun


def test_large_calls_of_one_priority_take_turns():
    scheduler = new_scheduler(512, max_seqs=32, num_blocks=9999)
    first = add_call(scheduler, 512, 4)
    step(scheduler)
    second = add_call(scheduler, 64, 4)
    while not all(each.finished for each in second):
        step(scheduler)
    assert sum(each.finished for each in first) < 150


def test_a_sequence_preempted_with_drafts_in_flight_waits_to_learn_its_length():
    scheduler = new_scheduler(99, max_seqs=2)
    other, sequence = Sequence([3], 50), Sequence([2] * 5, 50)
    scheduler.add([other, sequence])
    step(scheduler)
    scheduler.block(other, Future())
    (span,) = scheduler.schedule()
    assert scheduler.reserve_drafts(span, 3) == 3
    in_flight = [scheduler.add_drafts(span, [7, 8, 9])]
    add(scheduler, [4], 1)  # a small call, which takes its place for one step
    step(scheduler)
    assert scheduler.num_preemptions == 1
    scheduler.finish(other)

    assert scheduler.schedule() == []
    scheduler.commit(in_flight, [Sample(7), Sample(3), Sample(9), Sample(9)])
    assert sequence.token_ids[5:] == [1, 7, 3] and ranges(scheduler.schedule()) == [(4, 8)]


def test_a_tight_pool_does_not_thrash():
    scheduler = new_scheduler(64, max_seqs=32, num_blocks=60)
    sequences = [add(scheduler, [2 + index] * 20, 60) for index in range(40)]
    computed = 0
    while scheduler.unfinished:
        computed += sum(span.end - span.start for span in step(scheduler))
    assert scheduler.num_preemptions > 0 and computed < 1.5 * sum(
        len(each.token_ids) for each in sequences
    )


def test_a_shared_prefix_is_computed_once_and_holds_up_no_one_else():
    scheduler = new_scheduler(999)
    for index in range(5):
        add(scheduler, [1] * 40 + [2 + index] * 3, 1)
    add(scheduler, [9] * 5, 1)
    assert [ranges(step(scheduler)) for _ in range(2)] == [[(0, 43), (0, 5)], [(40, 43)] * 4]


def test_the_cache_keeps_replies_and_evicts_what_was_used_least_recently():
    scheduler = new_scheduler(99, num_blocks=7)

    def cached(prompt, new_tokens=1, **options):
        sequence = add(scheduler, prompt, new_tokens, **options)
        while scheduler.unfinished:
            step(scheduler)
        return sequence.num_cached

    assert [cached([2] * 4, 5), cached([3] * 9), cached([2] * 4 + [1] * 5)] == [0, 0, 8]
    assert [cached([4] * 13), cached([2] * 4 + [1] * 5), cached([3] * 9)] == [0, 8, 4]
    assert [cached([3] * 9, cache_salt="a"), cached([3] * 9, cache_salt="a")] == [0, 8]


def true_seconds(shape):
    return (
        max(6e-3, 4e-4 * shape.tokens)
        + 4e-7 * shape.keys
        + 8e-8 * shape.pairs
        + 2e-5 * shape.outputs
    )


@pytest.mark.parametrize("max_step_ms", [100, 1])
def test_max_step_ms_sizes_chunks_from_measured_steps(max_step_ms):
    scheduler, rng = new_scheduler(2048, num_blocks=4000, max_step_ms=max_step_ms), random.Random(0)

    def timed_step(slowdown=1):
        shape = Shape.of(step(scheduler))
        scheduler.cost.observe(shape, slowdown * true_seconds(shape) * rng.uniform(0.95, 1.05))
        return shape

    add(scheduler, [2] * 30, 2000)
    for _ in range(20):
        timed_step()
    prompt, shapes = add(scheduler, [3] * 8000, 1), []
    while not prompt.finished:
        shapes.append(timed_step())
    if max_step_ms == 1:
        assert {shape.tokens for shape in shapes[:-1]} == {1 + MIN_PREFILL_CHUNK}
        return
    assert all(0.075 < true_seconds(shape) < 0.11 for shape in shapes[3:-1])
    add(scheduler, [4] * 8000, 1)  # the machine halves its speed
    assert all(
        0.035 < true_seconds(shape) < 0.055 for shape in [timed_step(2) for _ in range(40)][12:]
    )


def test_with_no_stream_to_protect_a_prompt_takes_the_whole_budget():
    scheduler = new_scheduler(300, max_step_ms=1)
    scheduler.cost.observe(Shape(1, 1, 1, 1), 1.0)
    add(scheduler, [1] * 900)
    assert [ranges(step(scheduler)) for _ in range(2)] == [[(0, 300)], [(300, 600)]]


def test_the_cost_model_shrugs_off_a_stall():
    cost, shapes = (
        CostModel(),
        [Shape().with_chunk(start, count) for start in (0, 3000) for count in (1, 8, 60, 500)],
    )
    cost.observe(Shape().with_chunk(0, 200), 30.0)
    for shape in shapes * 8:
        cost.observe(shape, true_seconds(shape))
    assert [cost.seconds(shape) for shape in shapes] == pytest.approx(
        list(map(true_seconds, shapes)), rel=0.2
    )


def test_no_step_is_predicted_to_be_free_however_wild_the_times():
    rng = random.Random(0)
    for _ in range(500):
        cost = CostModel()
        for _ in range(6):
            tokens, length = rng.randint(1, 40), rng.randint(1, 60)
            cost.observe(
                Shape(tokens, rng.randint(0, tokens), length, length * tokens),
                10 ** rng.uniform(-3, 0),
            )
            assert cost.seconds(Shape(1, 0, 1, 1)) > 0


def test_neither_the_scheduler_nor_the_command_line_imports_torch():
    modules = "microengine.core.scheduler.scheduler, microengine.cli.main"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
