"""The start-up check notices planted faults, and the engine then gives the reference's tokens."""

import logging

import pytest
import torch

import tiny_loras
from helpers import PLAIN, greedy, random_prompts, replies, reply
from microengine import Engine, InvalidInputError, ModelLoadError
from microengine.core.worker.runner import ModelRunner
from microengine.diagnostics import trial
from microengine_kernels import cuda
from microengine_kernels.caches import cache_folder
from schedules import alone, mixed_params

triton = pytest.importorskip("triton")

from microengine_kernels.cuda import fallback  # noqa: E402
from microengine_kernels.cuda.ops import TritonOps, as_tensor  # noqa: E402

SMALL = {"dtype": "float32", "max_num_seqs": 3, "cpu_kernels": "reference"}
PROMPT = [1, 2, 3]
PARAMS = greedy(3, logprobs=1, repetition_penalty=1.5)


@pytest.fixture
def start(tiny, interpreted_triton, caplog, monkeypatch, tmp_path):
    """Starts an engine on the Triton kernels, and returns it with what it logged."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(trial, "LENGTH", 10)  # the interpreter is slow
    monkeypatch.setattr(trial, "SHORT_LENGTH", 9)
    monkeypatch.setattr("microengine.diagnostics.self_check._SAMPLED_ROWS", 4)

    def start(model=None, **options):
        model = model or tiny(
            "qwen3", num_hidden_layers=1, num_key_value_heads=1, num_attention_heads=2
        )
        caplog.clear()
        with caplog.at_level(logging.INFO, "microengine"):
            return Engine(model, **SMALL | options), caplog.text

    return start


def plant(monkeypatch, owner, name, spoil):
    """Passes every result of a function through `spoil`."""
    if isinstance(owner, str):
        owner = pytest.importorskip(f"microengine_kernels.cuda.{owner}")
    kernel = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: spoil(kernel(*args, **options)))


def follows_the_batch(result):
    return result.mul_(1 + 1e-6 * (len(result) > 8))


def cannot_compile(result):
    raise triton.CompilationError(None, None, "ptxas is missing")


def cannot_launch(result):
    raise triton.OutOfResources(2**18, 2**16, "shared memory")


SABOTAGE = {
    "zeros": torch.zeros_like,
    "noise": lambda x: x + 0.05 * x.abs().mean() * torch.randn_like(x),
    "NaN": lambda x: x.index_fill(1, torch.tensor([0]), torch.nan),
    "a small bias": lambda x: x + 0.01 * x.abs().mean(),
    "a compile error": cannot_compile,
    "a launch error": cannot_launch,
}
# A family that has each op.
FAMILY_OF = dict.fromkeys(
    ["embed", "rotary", "linear", "attention", "norm", "scale", "soft_cap"], "gemma2"
)
FAMILY_OF |= dict.fromkeys(["experts", "delta_net", "sigmoid_gate"], "qwen3_next")
FAMILY_OF |= dict.fromkeys(["latent_attention", "linear_by_head"], "deepseek_v3")
FAMILY_OF |= {"gated": "lfm2", "convolve": "lfm2", "shared_attention": "gemma4_edge"}
FAMILY_OF |= dict.fromkeys(
    ["to_streams", "mix_streams", "stream_scores", "indexed_attention"], "qwen4_exp"
)


def assert_same_reply(actual, expected):
    assert actual.token_ids == expected.token_ids
    logprobs = ([entry.logprob for entry in each.logprobs] for each in (actual, expected))
    assert next(logprobs) == pytest.approx(next(logprobs), abs=1e-4)


def test_every_op_with_a_kernel_is_sabotaged():
    assert {*FAMILY_OF, "lora"} == set(fallback.OPS)


@pytest.mark.grid
@pytest.mark.parametrize("sabotage", SABOTAGE)
@pytest.mark.parametrize("op", FAMILY_OF)
def test_a_sabotaged_op_gives_way_to_its_reference(start, family, monkeypatch, op, sabotage):
    """So that the interpreter need not run, the other kernels are stood in for by references."""
    for name in FAMILY_OF:
        monkeypatch.setattr(
            TritonOps, name, lambda self, *a, n=name, **k: getattr(self._copies, n)(*a, **k)
        )
    monkeypatch.setattr("microengine_kernels.cuda.tile_table.TileTable.add", lambda *_: None)
    monkeypatch.setattr("microengine.diagnostics.self_check.sampler_fault", lambda *_: None)
    model = family(FAMILY_OF[op])
    plant(monkeypatch, TritonOps, op, lambda x: SABOTAGE[sabotage](as_tensor(x)))

    engine, log = start(model, speculation="off")
    assert f"{op} runs on its reference on cpu: " in log
    assert f"triton kernels but the reference for {op}" in log
    assert set(engine.internals.core.runner.model.backend.on_reference) <= {op, "lora"}
    assert op in fallback.ROW_BY_ROW or ", not exact" in log
    forced, log = start(model, gpu_kernels="reference")
    assert "reference kernels" in log
    assert_same_reply(reply(engine, PROMPT, PARAMS), reply(forced, PROMPT, PARAMS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name", "op", "options"),
    [
        ("ops", "rope_and_cache", "attention", {}),
        ("stack", "multiply_by_head", "linear", {"quantization": "int4"}),
        ("linear", "linear", "linear", {}),
    ],
)
def test_a_kernel_that_writes_nothing_gives_way_among_real_ones(
    start, monkeypatch, module, name, op, options
):
    expected = reply(start(gpu_kernels="reference", **options)[0], PROMPT, PARAMS)
    plant(monkeypatch, module, name, lambda x: x if x is None else torch.zeros_like(x))
    if name == "rope_and_cache":
        monkeypatch.setattr("microengine_kernels.cuda.ops.rope_and_cache", lambda *_: None)
    engine, log = start(**options)
    assert f"but the reference for {op}" in log and not engine.internals.core.speculator
    assert_same_reply(reply(engine, PROMPT, PARAMS), expected)


@pytest.mark.slow
def test_with_no_compiler_every_op_takes_its_reference(start, monkeypatch):
    expected = reply(start(gpu_kernels="reference")[0], PROMPT, PARAMS)
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: cannot_compile(None))
    engine, log = start()
    assert "the reference for embed and rotary and linear and lora and attention and sampler" in log
    assert_same_reply(reply(engine, PROMPT, PARAMS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("spoil", [lambda drawn: drawn.roll(1), cannot_compile])
def test_a_faulty_sampler_gives_way(start, monkeypatch, spoil):
    expected = reply(start(gpu_kernels="reference")[0], PROMPT, PARAMS)
    plant(monkeypatch, "sampler", "sample", spoil)
    engine, log = start()
    assert "but the reference for sampler, " in log and ", not exact" in log
    assert_same_reply(reply(engine, PROMPT, PARAMS), expected)


@pytest.mark.slow
def test_faulty_lora_kernels_give_way(start, tiny, monkeypatch, tmp_path):
    from microengine_kernels.cuda.loras import TritonPartLoras

    model = tiny(num_hidden_layers=1)
    options = {"lora_modules": {"a": str(tiny_loras.save(model, tmp_path / "a"))}}
    plant(monkeypatch, TritonPartLoras, "terms", torch.zeros_like)
    outputs = []
    for kernels in ("reference", "auto"):
        engine, log = start(model, gpu_kernels=kernels, **options)
        outputs.append(engine.generate([PROMPT], PARAMS, lora_request="a")[0].outputs[0])
    assert "but the reference for lora, " in log
    assert_same_reply(*outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "qwen3_next", "deepseek_v3", "gpt2"])
def test_right_kernels_pass_in_16_bits(start, family, name):
    _, log = start(family(name), dtype="float16")
    assert "reference" not in log and (", exact" in log) == (name != "gpt2")


@pytest.mark.slow
def test_the_triton_path_is_exact_and_drafts_by_default(start):
    engine, log = start(max_num_batched_tokens=16)
    assert "triton kernels, " in log and ", exact" in log and "speculation=ngram" in log
    prompts = [[1, 2] * 10, *random_prompts([3])]
    params = [each.replace(allowed_token_ids=[1, 2]) for each in mixed_params(2, 4)]
    engine.internals.core.overlaps = True
    together = replies(engine, prompts, params)
    plain, _ = start(**PLAIN)
    assert together == alone(plain, prompts, params)


@pytest.mark.slow
def test_a_kept_verdict_shortens_the_trial_and_hides_no_new_fault(start, monkeypatch):
    from microengine_kernels.cuda.attention import StepAttention

    lengths = []
    plant(monkeypatch, trial, "random_text", lambda text: lengths.append(len(text)) or text)
    start()
    assert ", exact" in start()[1] and lengths == [10, 9]
    start(dtype="float16")
    assert lengths[2:] == [10] and len(list(cache_folder("verdicts").iterdir())) == 2

    plant(monkeypatch, StepAttention, "attend", torch.zeros_like)
    assert "but the reference for attention" in start()[1]


@pytest.mark.slow
def test_attention_that_follows_the_batch_is_reported(start, monkeypatch):
    from microengine_kernels.cuda.attention import StepAttention

    plant(monkeypatch, StepAttention, "attend", follows_the_batch)
    for _ in range(2):  # the second start reads the verdict
        engine, log = start()
        assert "The engine is not exact on cpu" in log and ", not exact" in log
        assert not engine.internals.core.speculator


@pytest.mark.slow
def test_a_tall_attention_tile_that_differs_gives_way_to_the_short_one(start, monkeypatch):
    from microengine_kernels.cuda.attention import StepAttention

    attend = StepAttention.attend

    def tall_differs(self, *args):
        is_short = self._paging.short_queries or self._uniform_tiles
        return attend(self, *args) * (1 if is_short else 1 + 1e-6)

    monkeypatch.setattr(StepAttention, "attend", tall_differs)
    _, log = start()
    assert "prompts take the slower, short ones" in log and ", exact" in log


@pytest.mark.slow
def test_logits_that_are_not_finite_refuse_the_start(start, monkeypatch):
    plant(monkeypatch, ModelRunner, "forward", lambda logits: logits * torch.nan)
    with pytest.raises(ModelLoadError, match="logits are not finite in float32"):
        start()


@pytest.mark.slow
@pytest.mark.parametrize("is_old_card", [False, True])
def test_exact_false_and_old_cards_never_run_our_matmul(start, tiny, monkeypatch, is_old_card):
    plant(monkeypatch, "linear", "linear", cannot_compile)
    monkeypatch.setattr(cuda, "lacks_tensor_cores", lambda device: is_old_card)
    monkeypatch.setattr(cuda, "card_name", lambda device: "a T4")
    if is_old_card:
        engine, log = start(tiny(dtype=torch.bfloat16), dtype="auto")
        assert "for a T4, so the engine takes cuBLAS and float16" in log and "float16 on cpu" in log
    else:
        engine, log = start(exact=False)
    assert ", not exact" in log and "speculation=off" in log and "reference" not in log
    assert reply(engine, PROMPT, greedy(2)).finish_reason == "length"


def test_other_makers_gpus_get_no_option_that_only_cuda_has(monkeypatch):
    from microengine_kernels.cuda import chain

    monkeypatch.setattr(chain, "EXPERIMENTAL", True)
    monkeypatch.setattr(chain, "compute_capability", lambda: 0)
    assert chain.launch_options(all_registers=True).keys() == {"CHAINED", "enable_fp_fusion"}


@pytest.mark.parametrize("option", [{"exact": False}, {"gpu_kernels": "reference"}])
def test_a_gpus_option_is_refused_where_it_changes_nothing(tiny, option):
    with pytest.raises(InvalidInputError, match=f"{next(iter(option))}=.* has no effect"):
        Engine(tiny(), **option)


@pytest.mark.parametrize("stale_after", [0, 1, 2])
def test_a_graph_of_any_kind_that_replays_wrongly_turns_graphs_off(
    tiny, monkeypatch, caplog, stale_after
):
    replays = []

    def record(work):
        work()
        return lambda: replays.append(len(replays) == stale_after or work())

    expected = reply(Engine(tiny()), PROMPT, PARAMS)
    monkeypatch.setattr(cuda, "graph_recorder", lambda device: record)
    assert reply(Engine(tiny()), PROMPT, PARAMS) == expected
    assert "CUDA graphs are off: a replay's logits differ" in caplog.text and len(replays) == 3


def test_doctor_finds_a_request_that_depends_on_its_batch(run, monkeypatch):
    forward = ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner, "forward", lambda *args: forward(*args) + 1e-3 * len(args[1].positions)
    )
    status, output, _ = run("doctor")
    wrong = [line for line in output.splitlines() if "WRONG" in line]
    assert status == 1 and wrong and all("alone and batched" in line for line in wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_card_passes_the_start_up_check(tiny, caplog, dtype):
    with caplog.at_level(logging.INFO, "microengine"):
        Engine(tiny("qwen3", dtype), gpu_memory_utilization=0.2).close()
    assert "triton kernels, " in caplog.text and ", exact" in caplog.text, caplog.text
    assert "graphs are off" not in caplog.text
