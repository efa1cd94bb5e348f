"""Graphs, overlap and the memory profile: on the CPU, and with `--gpu` on a GPU."""

import random
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import microengine
from helpers import (
    PLAIN,
    count_steps,
    greedy,
    is_idle,
    random_prompts,
    replies,
    reply,
    submit,
    use_clock,
)
from microengine import Engine, EngineConfig, InvalidInputError, SamplingParams
from microengine.cli.main import main
from microengine.core.batch import AttentionState
from microengine.core.sampling.sampler import PendingSamples
from microengine.core.scheduler.plan import Span
from microengine.core.scheduler.sequence import Sequence
from microengine.core.worker.runner import ModelRunner
from microengine.diagnostics import doctor
from microengine.models.cache import PagedRows
from microengine.startup import memory
from microengine.startup.pools import Pools
from microengine.structured_output.matching import MatcherState
from microengine_kernels import cuda

SEEDED = SamplingParams(max_tokens=30, seed=1, allowed_token_ids=range(60, 72))
PARAMS = [
    SEEDED.replace(stop_token_ids=[61], min_tokens=4),
    SEEDED.replace(frequency_penalty=1, repetition_penalty=1.3, logit_bias={62: 1}, top_p=0.9),
    SEEDED.replace(stop="a", presence_penalty=-1, logprobs=2),
    greedy(30, repetition_penalty=1.5, prompt_logprobs=1),
    SEEDED.replace(max_tokens=1),
    SEEDED.replace(
        max_tokens=8, allowed_token_ids=None, structured_outputs={"regex": "[a-f]{2}(x|yz)+"}
    ),
    SEEDED.replace(max_tokens=8, bad_words=["ab", "cd"]),
    SEEDED.replace(seed=2, frequency_penalty=2, top_k=3),
]
PROMPTS = [
    random.Random(length).choices(range(60, 64), k=length) for length in (9, 20, 3, 14, 8, 5, 1, 17)
]
TIGHT = {"block_size": 4, "num_kv_blocks": 24, "max_num_batched_tokens": 11}


def with_aborts(engine):
    """The replies, while other requests come and are aborted at every stage."""
    core, rng, doomed = engine.internals.core, random.Random(0), []
    step = core.step

    def disturbed():
        if rng.random() < 0.3:
            doomed.extend(submit(engine, rng.choice(PROMPTS), PARAMS[1]))
        if doomed and rng.random() < 0.3:
            core.abort([doomed.pop(rng.randrange(len(doomed)))])
        return step()

    core.step = disturbed
    outputs = replies(engine, PROMPTS, PARAMS)
    core.step = step
    core.abort(doomed)
    return outputs


@pytest.mark.grid
@pytest.mark.parametrize("limits", [{}, TIGHT, {"max_num_seqs": 3}])
@pytest.mark.parametrize(
    "mode", ["overlap", "graphs", "both", "graphs with drafts", "both with drafts"]
)
def test_the_cpu_gives_the_plain_loops_replies(tiny, monkeypatch, mode, limits):
    expected, replays = replies(Engine(tiny(), **PLAIN), PROMPTS, PARAMS), []
    if mode != "overlap":
        # a "graph" that, like a real one, sees only the tensors that it was recorded on
        monkeypatch.setattr(
            cuda, "graph_recorder", lambda device: lambda work: lambda: replays.append(work())
        )
    speculation = {"num_speculative_tokens": 3} if "drafts" in mode else {"speculation": "off"}
    with Engine(tiny(), **speculation, **limits) as engine:
        replays.clear()  # those of the check at start-up
        engine.internals.core.overlaps = mode.startswith(("overlap", "both"))
        assert with_aborts(engine) == expected and is_idle(engine)
        stats = engine.stats()
    # For three sequences a graph has 16 rows of logits. A scored prompt beside drafts has more.
    too_many_logits = "drafts" in mode and "max_num_seqs" in limits
    assert len(replays) == (mode != "overlap") * (sum(stats["steps"].values()) - too_many_logits)
    # With three places, the prompts are a large call, and make room for the other requests.
    assert bool(stats["preemptions"]) == bool(limits)
    assert bool(stats["accepted_tokens"]) == ("drafts" in mode)


@pytest.mark.parametrize(
    "options",
    [{}, {"bad_words": ["ab"]}, {"structured_outputs": {"regex": "[a-f]+"}, "ignore_eos": False}],
)
def test_a_forward_pass_is_launched_before_the_last_step_is_seen(tiny, options):
    engine = Engine(tiny(), speculation="off")
    core = engine.internals.core
    core.overlaps, deltas, seen = True, [], []
    forward = core.runner.forward
    core.runner.forward = lambda batch: seen.append(len(deltas)) or forward(batch)
    submit(engine, [1, 2], greedy(9, min_tokens=9).replace(**options), deltas.append)
    for _ in range(4):
        core.step()
    assert seen == [0, 0, 1, 2] and len(deltas) == 3


@pytest.mark.parametrize("name", ["gemma3", "qwen3_next"])
def test_a_late_mask_holds_no_other_row_back_and_changes_no_bit(family, monkeypatch, name):
    params = [
        SEEDED.replace(allowed_token_ids=None, structured_outputs={"regex": "[a-f]{9}"}),
        SEEDED,
    ]
    expected = replies(Engine(family(name), **PLAIN), PROMPTS[:2], params)
    engine = Engine(family(name), speculation="off")
    core = engine.internals.core
    core.overlaps, release, masks = True, threading.Event(), MatcherState.masks

    def late_once(self, num_tokens, runs):
        assert num_tokens != 3 or release.wait(60)
        return masks(self, num_tokens, runs)

    monkeypatch.setattr(MatcherState, "masks", late_once)
    (slow,), (other,) = (submit(engine, *each) for each in zip(PROMPTS, params, strict=False))
    core.run_until(lambda: other.finished)
    assert len(slow.sampling.output) == 3 and engine.stats()["preemptions"] == 1
    release.set()
    core.run_until(lambda: slow.finished)
    assert [slow.sampling.output, other.sampling.output] == [each.token_ids for each in expected]


def keep_drafts_on_the_device(engine):
    core = engine.internals.core
    core.overlaps = core.speculator.drafter.sources[-1].sees_past_pending = True
    return engine


@pytest.mark.grid
@pytest.mark.parametrize("limits", [TIGHT, {}])
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v3", "draft"])
def test_a_models_drafts_need_no_wait_and_change_no_bit(
    tiny, family, monkeypatch, name, graphs, limits
):
    model, options = tiny(), {"draft_model": tiny(rms_norm_eps=0.2)}
    if name != "draft":
        model, options = family(name), {"speculation": "mtp"}
    expected = replies(Engine(model, **PLAIN), PROMPTS, PARAMS)
    if graphs:
        monkeypatch.setattr(cuda, "graph_recorder", lambda device: lambda work: work)
    engine = keep_drafts_on_the_device(Engine(model, num_speculative_tokens=3, **options, **limits))
    assert with_aborts(engine) == expected and is_idle(engine)
    assert 0 < engine.stats()["accepted_tokens"] < engine.stats()["draft_tokens"]


@pytest.mark.parametrize("name", ["deepseek_v3", "draft"])
def test_drafts_on_the_device_are_those_that_the_host_would_have_made(tiny, family, name):
    model, options = tiny(), {"draft_model": tiny(rms_norm_eps=0.2)}
    if name != "draft":
        model, options = family(name), {"speculation": "mtp"}
    params = SEEDED.replace(max_tokens=60, allowed_token_ids=[60, 61], frequency_penalty=0.1)
    verified = []
    for change in (lambda engine: engine, keep_drafts_on_the_device):
        engine = change(Engine(model, num_speculative_tokens=3, **options))
        scheduler, seen = engine.internals.core.scheduler, []
        commit = scheduler.commit
        scheduler.commit = lambda plan, samples, c=commit, s=seen: (
            s.append(plan[0].drafts) or c(plan, samples)
        )
        reply(engine, PROMPTS[1], params)
        verified.append(seen[:12])
        assert 5 < engine.stats()["accepted_tokens"] < engine.stats()["draft_tokens"]
    assert verified[0] == verified[1]


@pytest.mark.parametrize("count", [None, 1, 5])
@pytest.mark.parametrize("limits", [{}, TIGHT])
def test_drafts_need_no_wait_and_change_no_bit(tiny, limits, count):
    """No request here reads its tokens, so a step with drafts is followed before it is seen."""
    loops = SEEDED.replace(max_tokens=60, temperature=0.3, allowed_token_ids=[60, 61], logprobs=1)
    params = [
        loops,
        loops.replace(frequency_penalty=0.02, repetition_penalty=1.05, logit_bias={61: 0.1}),
        loops.replace(temperature=0, presence_penalty=0.5),
        loops.replace(allowed_token_ids=[60, 61, 62], stop_token_ids=[62], min_tokens=9),
        loops.replace(temperature=2),
        loops.replace(stop="]]^]^"),
    ]
    prompts = [[60, 61] * length for length in (9, 1, 4, 2, 7, 3)]
    expected = replies(Engine(tiny(), **PLAIN), prompts, params)
    with Engine(tiny(), num_speculative_tokens=count, **limits) as engine:
        core = engine.internals.core
        core.overlaps = True
        forward = core.runner.forward
        moved = []

        def watched(batch):
            moved.append(batch.positions.tolist() != batch.host.positions.tolist())
            return forward(batch)

        core.runner.forward = watched
        assert replies(engine, prompts, params) == expected and is_idle(engine)
        stats = engine.stats()
    if count:
        assert sum(moved) > 5 and 0 < stats["accepted_tokens"] < stats["draft_tokens"]
        assert bool(stats["preemptions"]) == (limits is TIGHT)


def test_drafts_run_on_from_tokens_that_the_host_has_not_seen(tiny):
    engine = Engine(tiny(), num_speculative_tokens=4)
    engine.internals.core.overlaps = True
    assert reply(engine, [5] * 9, greedy(50, allowed_token_ids=[5])).token_ids == [5] * 50
    assert engine.stats()["accepted_tokens"] == engine.stats()["draft_tokens"]
    assert count_steps(engine) == 1 + 10


def test_the_search_for_drafts_takes_only_time_that_the_host_would_spend_waiting(tiny, monkeypatch):
    for wait_seconds, searches_all in ((1.0, True), (0.0, False)):
        now = [0.0]
        use_clock(monkeypatch, lambda now=now: now[0])
        engine = Engine(tiny())
        core = engine.internals.core
        core.overlaps = True
        searched = []

        def chances(span, limit, now=now, searched=searched):
            now[0] += 1e-3
            searched.append(span.sequence)
            return []

        def slow_wait(samples, now=now, seconds=wait_seconds, wait=PendingSamples.wait):
            now[0] += seconds
            return wait(samples)

        core.speculator.drafter.chances = chances
        for prompt in random_prompts([3] * 20):
            submit(engine, prompt, greedy(30))
        with mock.patch.object(PendingSamples, "wait", slow_wait):
            while core.step():
                pass
        assert len(searched) > 20 * 20 if searches_all else len(searched) < 20


def test_a_short_prompt_replays_a_graph_with_few_rows_of_logits(tiny, monkeypatch):
    monkeypatch.setattr(cuda, "graph_recorder", lambda device: lambda work: work)
    worker = Engine(tiny(), max_num_batched_tokens=4096).internals.core.runner

    def padding(*lengths):
        plan = [Span(Sequence(range(length), 9999), 0, length, length) for length in lengths]
        return worker.passes[0].graphs.padding(plan, AttentionState.of(plan))

    assert padding(128) == (128, 17, 16)
    assert padding(100, 29) == (192, 17, 16)
    assert padding(600, *[1] * 255) == (896, 257, 256)
    assert padding(2049) is None


def test_a_row_that_fails_in_flight_harms_no_other(tiny, monkeypatch):
    with Engine(tiny(), speculation="off") as engine:
        expected, core = reply(engine, [2], greedy(6)), engine.internals.core
        core.overlaps, forward = True, core.runner.forward

        def spoil_the_first_row(batch):
            logits = forward(batch)
            if len(logits) == 2 and batch.positions[0] == 2:
                logits[0] = torch.nan
            return logits

        monkeypatch.setattr(core.runner, "forward", spoil_the_first_row)
        failed, other = replies(engine, [[1], [2]], greedy(6))
        assert (failed.finish_reason, len(failed.token_ids), other) == (
            "error",
            2,
            expected,
        ) and is_idle(engine)


def test_padding_touches_only_the_spare_block_and_enforce_eager_turns_it_off(tiny, monkeypatch):
    monkeypatch.setattr(cuda, "graph_recorder", lambda device: lambda work: work)
    batches, forward = [], ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner, "forward", lambda self, batch: batches.append(batch) or forward(self, batch)
    )
    for eager, size in ((True, 5), (False, 8)):
        Engine(tiny(), num_kv_blocks=20, enforce_eager=eager, **PLAIN).generate(
            random_prompts([3] * 5), greedy(2)
        )
        paging = batches[-1].attention
        assert (
            (paging.slot_mapping[5:] // 16).tolist()
            == paging.block_tables[5:, 0].tolist()
            == [20] * (size - 5)
        )


def test_the_pool_is_what_the_profile_leaves(monkeypatch):
    def blocks(free_at_start, free_now, kept_back=0, **options):
        monkeypatch.setattr(
            memory, "device_memory", lambda device: memory.DeviceMemory(free_now << 20, 1000 << 20)
        )
        at_start = memory.DeviceMemory(free_at_start << 20, 1000 << 20)
        config = EngineConfig(**options)
        model = SimpleNamespace(cache_specs=[PagedRows(width=1 << 16, dtype=torch.int8)])
        pools = Pools(config, [model], context=4096, budget=512, num_sharing=1)  # 1 MiB a block
        device = torch.device("meta")
        return memory.size_pools(config, device, pools, at_start, kept_back << 20).num_blocks

    assert blocks(1000, 700) == 600
    assert blocks(1000, 700, gpu_memory_utilization=0.5) == 200
    assert blocks(1000, 700, kept_back=50) == 550  # for media encoders
    assert blocks(500, 200) == 180  # another program holds half
    with pytest.raises(InvalidInputError, match=r"take 300\.0 MiB.*lower max_num_batched_tokens"):
        blocks(1000, 700, gpu_memory_utilization=0.3)


def test_memory_errors_at_start_up(tiny, monkeypatch):
    with pytest.raises(InvalidInputError, match="gpu_memory_utilization has no effect on cpu"):
        Engine(tiny(), gpu_memory_utilization=0.5)

    def no_memory(work):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(cuda, "graph_recorder", lambda device: no_memory)
    with pytest.raises(
        InvalidInputError, match="ran out of memory at start-up: lower max_num_batched_tokens"
    ):
        Engine(tiny())


def test_only_the_cuda_backend_calls_torch_cuda():
    backend = Path(cuda.__file__).parent
    sources = [*Path(microengine.__file__).parent.rglob("*.py"), *backend.parent.rglob("*.py")]
    sources = [path for path in sources if path.parent != backend]
    assert [path.name for path in sources if "torch.cuda" in path.read_text()] == []


@pytest.mark.parametrize(
    "flags",
    [[], ["--cpu-kernels", "reference"], pytest.param(["--device", "cuda"], marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_doctor(capsys, flags, dtype):
    assert main(["doctor", "--dtype", dtype, *flags]) == 0
    # The references do not promise exactness, and a card also compares each op.
    num_checks = 1 + len(doctor.CASES) * (2 - ("reference" in flags) + ("cuda" in flags))
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("ok ") for line in lines) == num_checks


def test_doctor_finds_a_wrong_op(capsys, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "silu", torch.relu)
    assert main(["doctor"]) == 1
    assert [
        line.split()[1] for line in capsys.readouterr().out.splitlines() if "WRONG" in line
    ] == ["DeltaNet,"]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["odd_sizes", "mistral", "qwen3"])
@pytest.mark.parametrize(
    "options",
    [{}, {"enforce_eager": True}, {"sampler_device": "cpu"}, {"num_speculative_tokens": 3}],
)
def test_a_card_gives_the_cpus_tokens(tiny, family, options):
    expected = replies(
        Engine(tiny(family), device="cpu", dtype="float32", **PLAIN), PROMPTS, PARAMS
    )
    last_card = f"cuda:{torch.cuda.device_count() - 1}"
    with Engine(tiny(family), device=last_card, dtype="float32", **options, **TIGHT) as engine:
        assert [output.token_ids for output in with_aborts(engine)] == [
            output.token_ids for output in expected
        ]
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_a_step_on_a_card_has_no_hidden_wait(tiny):
    with Engine(tiny(dtype=torch.bfloat16), gpu_memory_utilization=0.2) as engine:
        torch.cuda.set_sync_debug_mode("error")
        try:
            outputs = replies(engine, PROMPTS, PARAMS)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [output.error for output in outputs] == [None] * len(PROMPTS)
