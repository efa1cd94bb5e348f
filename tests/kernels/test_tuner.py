"""The check of tiles, the tuner and its command, with a planted matmul and a planted clock."""

import json
from collections import Counter

import pytest
import torch
from torch.nn import functional

from microengine_kernels import select_backend
from microengine_kernels.transfer import HOST
from triton_cases import REFERENCE, batch_of

triton = pytest.importorskip("triton")

from microengine_kernels.cuda import chain, linear, tile_store, tiles, tuner  # noqa: E402
from microengine_kernels.cuda.tile_table import Probe  # noqa: E402
from microengine_kernels.cuda.tiles import BUCKETS, Shape  # noqa: E402

SHAPE = Shape(channels=32, inputs=64, dtype=torch.float16, gated=False, has_bias=False)
BASE = tiles.base_tile(SHAPE)
NARROW = tiles.Tile(tokens=16, channels=16, depth=256, warps=2, stages=4)  # SHAPE's first default
FAST = tiles.Tile(tokens=16, channels=64, depth=128, warps=4, stages=4)
FASTEST = tiles.Tile(tokens=16, channels=32, depth=256, warps=4, stages=4)


class Card:
    """Stands in for the matmul and the clocks. Each timing takes one second of the wall clock."""

    def __init__(self):
        self.reordering = set()  # tiles that add in another order
        self.errors = {}  # what a tile raises
        self.seconds = {FAST: 0.5, FASTEST: 0.25}  # any other takes 1
        self.launches = []
        self.now = 0

    def linear(self, x, weight, tile, *, bias=None, gated=False, residual=None, **launch):
        self.launches.append(tile)
        if tile in self.errors:
            raise self.errors[tile]
        if len(x) in BUCKETS:  # it is only being timed
            return None

        terms = x.float()[:, None, :] * weight.float()
        if tile in self.reordering:
            terms = terms.flip(-1)
        sums = sum(terms.unbind(-1))
        if bias is not None:
            sums += bias
        if gated:
            sums = functional.silu(sums[:, ::2]) * sums[:, 1::2]
        return sums.to(x.dtype) if residual is None else sums + residual

    def device_seconds(self, work, device):
        work()
        self.now += 1
        return self.seconds.get(self.launches[-1], 1.0)


@pytest.fixture
def card(interpreted_engine, monkeypatch, tmp_path):
    card = Card()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tiles, "compute_capability", lambda: 90)
    monkeypatch.setattr(linear, "linear", card.linear)
    monkeypatch.setattr(tuner, "device_seconds", card.device_seconds)
    monkeypatch.setattr(tuner, "monotonic", lambda: card.now)
    return card


def start(dtype=SHAPE.dtype):
    """Returns a new backend that has packed a matrix of `SHAPE`."""
    backend = select_backend(HOST, None)
    backend.pack([torch.zeros(SHAPE.channels, SHAPE.inputs, dtype=dtype)])
    return backend


def tile_of_a_step(card, backend, dtype=SHAPE.dtype):
    """Returns the tile of a step of three tokens, which must launch no other matmul."""
    card.launches.clear()
    matrix = backend.pack([torch.zeros(SHAPE.channels, SHAPE.inputs, dtype=dtype)])
    forward = backend.compile(lambda ops: ops.linear(ops.embed(matrix), matrix))
    forward(batch_of([([0], 0, 3, 3)], 16, HOST))
    (tile,) = card.launches
    return tile


def test_a_first_start_checks_each_default_tile_once_and_times_nothing(card, caplog):
    backend = start()
    defaults = {tiles.default_tile(SHAPE, bucket) for bucket in BUCKETS}
    assert Counter(card.launches) == dict.fromkeys({BASE, *defaults}, 2)  # one has a residual
    assert tile_of_a_step(card, backend) == NARROW
    assert card.now == 0
    assert not tile_store.folder().exists()
    assert not caplog.text


def test_default_tiles_widen_with_the_batch(card, monkeypatch):
    shape = Shape(24576, 4096, torch.bfloat16, gated=True, has_bias=False)
    assert not any(tile.persistent for tile in tiles.candidates(shape, BUCKETS[-1]))
    assert "launch_pdl" not in chain.launch_options()
    monkeypatch.setattr(chain, "EXPERIMENTAL", True)
    chosen = [tiles.default_tile(shape, tiles.bucket_of(count)) for count in (1, 17, 64, 9000)]
    assert [tile.tokens for tile in chosen] == [16, 32, 64, 128]
    assert [tile.persistent for tile in chosen] == [False, False, False, True]
    assert not tiles.default_tile(shape._replace(inputs=4097), BUCKETS[-1]).persistent


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_the_probe_sees_another_order_of_addition_even_in_one_output(card, dtype, gated):
    card.reordering = {NARROW}
    probe = Probe(Shape(2, 75, dtype, gated, has_bias=True), HOST)
    assert probe.fault(NARROW) == "its results differ from the base tile's"
    assert probe.fault(FAST) is None


def test_a_default_tile_that_disagrees_gives_way(card, caplog):
    card.reordering = {NARROW}
    assert tile_of_a_step(card, start()) == BASE
    assert caplog.text.count(f"not {NARROW}: its results differ") == 1


@pytest.mark.parametrize(
    "error",
    [triton.OutOfResources(2**18, 2**16, "shared memory"), RuntimeError("PassManager::run failed")],
)
def test_a_default_tile_that_cannot_run_gives_way(card, caplog, error):
    card.errors = {NARROW: error}
    assert tile_of_a_step(card, start()) == BASE
    assert type(error).__name__ in caplog.text


def test_a_base_tile_that_cannot_run_is_left_to_the_start_up_check(card):
    card.errors = {BASE: RuntimeError("no compiler")}
    backend = start()
    with pytest.raises(RuntimeError, match="no compiler"):
        tile_of_a_step(card, backend)


def test_the_fastest_tile_that_agrees_is_used_now_and_at_the_next_start(card):
    card.reordering = {FASTEST}
    backend = start()
    tunings = tuner.tune(backend, seconds=1000)
    assert [tuning.tokens for tuning in tunings] == list(BUCKETS)
    assert tunings[0] == tuner.Tuning(SHAPE, 16, FAST, 0.5, seconds_before=1.0, finished=True)
    assert tile_of_a_step(card, backend) == FAST
    assert tile_of_a_step(card, start()) == FAST
    assert [path.suffix for path in tile_store.folder().iterdir()] == [".json"]
    with pytest.raises(ValueError, match="cannot use the tile"):
        backend.tiles.choose(SHAPE, 16, FASTEST)


def test_a_gain_that_may_be_noise_changes_nothing(card):
    card.seconds = {FAST: 0.99}
    assert tuner.tune(start(), seconds=1000)[0].tile == NARROW


def test_a_stored_tile_is_checked_again_at_each_start(card):
    tuner.tune(start(), seconds=1000)
    assert tile_of_a_step(card, start()) == FASTEST
    card.reordering = {FASTEST}
    assert tile_of_a_step(card, start()) == BASE


def test_the_tuner_stops_in_time_and_the_next_run_goes_on_from_there(card):
    seconds = len(tiles.candidates(SHAPE, 16)) + 2
    tunings = tuner.tune(start(), seconds)
    assert card.now == seconds
    assert [(tuning.tokens, tuning.finished) for tuning in tunings] == [(16, True), (32, False)]
    assert tile_store.load(HOST, SHAPE) == {16: FASTEST}

    assert tuner.tune(start(), 2 * seconds)[0].tokens == 32
    assert tile_store.load(HOST, SHAPE) == {16: FASTEST, 32: FASTEST}


@pytest.mark.parametrize("change", ["triton", "source", "dtype"])
def test_a_choice_holds_only_for_what_it_was_made_with(card, monkeypatch, caplog, change):
    tuner.tune(start(), seconds=1000)
    dtype = torch.bfloat16 if change == "dtype" else SHAPE.dtype
    if change == "triton":
        monkeypatch.setattr(triton, "__version__", "0.1")
    if change == "source":
        monkeypatch.setattr(tile_store, "_source_digest", lambda: "other")
    assert tile_of_a_step(card, start(dtype), dtype) == NARROW
    assert not caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\xfe{",
        b"[]",
        {"key": {"card": "another"}},
        {"tiles": None},
        {"tiles": {"17": str(FAST)}},
        {"tiles": {"many": str(FAST)}},
        {"tiles": {"16": str(FAST._replace(tokens=17))}},
        {"tiles": {"16": [16]}},
    ],
)
def test_an_unfit_file_is_named_and_ignored_and_then_replaced(card, caplog, damage):
    tile_store.save(HOST, SHAPE, {16: FAST})
    (path,) = tile_store.folder().iterdir()
    if isinstance(damage, dict):
        damage = json.dumps(json.loads(path.read_bytes()) | damage).encode()
    path.write_bytes(damage)

    backend = start()
    assert tile_of_a_step(card, backend) == NARROW
    assert str(path) in caplog.text
    tuner.tune(backend, seconds=len(tiles.candidates(SHAPE, 16)))
    assert tile_store.load(HOST, SHAPE) == {16: FASTEST}


def test_only_the_exact_matmul_can_be_tuned(card):
    for backend in (REFERENCE, select_backend(HOST, None, exact=False)):
        with pytest.raises(ValueError, match="only the exact matmul"):
            tuner.tune(backend, seconds=1)


@pytest.mark.slow
def test_the_command_tunes_a_models_shapes_and_says_what_is_left(card, run, tiny):
    status, output, _ = run("tune", tiny(dtype=torch.bfloat16), "--seconds", 40)
    assert status == 0
    assert f"us  {FASTEST}" in output
    assert "bfloat16 gated" in output
    assert str(tile_store.folder()) in output
    assert "Run the command again" in output


@pytest.mark.slow
def test_the_command_reports_a_folder_that_it_cannot_write(card, run, tiny, tmp_path):
    (tmp_path / "microengine").write_text("a file in the way")
    status, _, errors = run("tune", tiny(dtype=torch.bfloat16))
    assert status == 2
    assert "cannot keep the tiles" in errors
    assert str(tmp_path) in errors


def test_the_command_refuses_a_model_on_the_adapter(card, run, family):
    status, _, errors = run("tune", family("gpt2"))
    assert status == 2
    assert "nothing to tune" in errors


@pytest.mark.parametrize(
    ("flags", "message"), [([], "needs a CUDA card"), (["--seconds", 0], "seconds=0.0 is invalid")]
)
def test_the_command_fails_before_it_loads_a_model(run, tmp_path, flags, message):
    status, _, errors = run("tune", tmp_path / "no model", *flags)
    assert status == 2
    assert message in errors


@pytest.mark.gpu
def test_the_tuner_times_real_tiles(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuner, "BUCKETS", (16,))
    backend = select_backend(torch.device("cuda:0"), None)
    backend.pack([torch.zeros(1024, 1024, dtype=torch.bfloat16)])
    (tuning,) = tuner.tune(backend, seconds=600)
    assert 0 < tuning.seconds <= tuning.seconds_before
    assert tile_store.load(backend.device, tuning.shape) == {16: tuning.tile}
