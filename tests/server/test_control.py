"""The routes that load adapters and weights, pause and sleep."""

import contextlib
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import safetensors.torch

import tiny_loras
from helpers import greedy, is_idle, use_clock, wait_until
from microengine import Engine, InvalidInputError
from microengine.cli.serve import check_control
from microengine.server.options import ServeOptions
from serving import HI, serving

PROMPT = "a prompt that is long enough to fill two blocks of the cache"
ASK = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}
LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
RELOAD = "/reload_weights"
POSTS = [LOAD, UNLOAD, RELOAD, "/reset_prefix_cache", "/pause", "/resume", "/sleep", "/wake_up"]
ROUTES = [("POST", path) for path in POSTS] + [("GET", "/is_paused"), ("GET", "/is_sleeping")]
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    """The control folder, with two checkpoints and two adapters. `outside` is a copy beside it."""
    root = tmp_path_factory.mktemp("control") / "root"
    shutil.copytree(tiny(), root / "old")
    shutil.copytree(tiny(), root / "new")
    tensors = safetensors.torch.load_file(root / "old" / WEIGHTS)
    changed = {name: tensor.flip(0) for name, tensor in tensors.items()}
    safetensors.torch.save_file(changed, root / "new" / WEIGHTS)
    for seed, name in enumerate(["red", "blue"]):
        tiny_loras.save(tiny(), root / name, seed)
    shutil.copytree(root, root.with_name("root-outside"))
    return root


@pytest.fixture(scope="module")
def bits(root):
    """The logprobs of `ASK` from new engines, by the name of a checkpoint or an adapter."""

    def of(model, **options):
        adapters = {name: root / name for name in ("red", "blue")}
        with Engine(root / model, lora_modules=adapters) as engine:
            (result,) = engine.generate(PROMPT, greedy(12, logprobs=0), **options)
        return [entry.logprob for entry in result.outputs[0].logprobs]

    bits = {name: of(name) for name in ("old", "new")}
    bits |= {name: of("old", lora_request=name) for name in ("red", "blue")}
    assert len(set(map(tuple, bits.values()))) == 4
    return bits


@pytest.fixture
def server(root):
    engine = {"speculation": "off"}  # so that a reply takes a step for each token
    with serving(root / "old", engine, control_folder=str(root)) as server:
        server.http.timeout = 60
        yield server


@pytest.fixture(scope="module")
def unchanged(root):
    """A server for the calls that are refused."""
    with serving(root / "old", control_folder=str(root)) as server:
        yield server


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def post(server, path, **body):
    return server.http.post(path, json=body or None)


def do(server, path, **body):
    response = post(server, path, **body)
    assert response.status_code == 200, response.text
    return response


def ask(server, **fields):
    return post(server, "/v1/completions", **ASK | fields)


def logprobs(response):
    return response.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]


def cached(server):
    return ask(server).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_fails(response, status, cause):
    assert response.status_code == status, response.text
    assert cause in response.json()["error"]["message"]


@contextlib.contextmanager
def in_first_step(server, pool, **fields):
    """Starts a reply, and holds the engine in its first step. Yields the reply's future."""
    began = threading.Event()
    may_end = threading.Event()
    launch = server.core.runner.launch

    def held_launch(*arguments):
        began.set()
        may_end.wait()
        return launch(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server.core.runner, "launch", held_launch)
        try:
            reply = pool.submit(ask, server, **fields)
            assert began.wait(60)
            yield reply
        finally:
            may_end.set()


def queued(server, pool, send, *arguments, **fields):
    """Sends a call while the engine is held, and returns its future once the engine has it."""
    before = len(server.core.inbox)
    future = pool.submit(send, server, *arguments, **fields)
    wait_until(lambda: len(server.core.inbox) > before)
    return future


class TestAccess:
    def test_the_routes_are_off_without_the_flag(self, tiny):
        with serving(tiny()) as server:
            for method, path in ROUTES:
                assert server.http.request(method, path).status_code == 404

    def test_the_routes_need_the_key(self, tiny, root):
        with serving(tiny(), control_folder=str(root), api_key="key") as server:
            for method, path in ROUTES:
                assert server.http.request(method, path).status_code == 401
            server.http.headers["x-api-key"] = "key"
            assert server.http.get("/is_paused").json() == {"is_paused": False}
            assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}

    def test_an_address_that_others_can_reach_needs_a_key(self, root):
        public = SimpleNamespace(getsockname=lambda: ("0.0.0.0", 8000))
        options = ServeOptions(control_folder=str(root))
        with pytest.raises(InvalidInputError, match="set --api-key"):
            check_control(public, options)
        check_control(public, options.replace(api_key="key"))

    def test_a_missing_folder_is_refused_before_the_model_loads(self, run, tmp_path):
        flags = ["--port", 0, "--control-folder", tmp_path / "absent"]
        status, _, errors = run("serve", "/never/loaded", *flags)
        assert status == 2
        assert "is not a folder" in errors

    @pytest.mark.parametrize(
        ("path", "body", "cause"),
        [
            ("/pause?mode=stop", {}, "abort, keep, wait"),
            ("/pause?mod=keep", {}, "did you mean 'mode'"),
            ("/pause?clear_cache=perhaps", {}, "clear_cache="),
            ("/pause?mode=keep", {"mode": "wait"}, "mode is given twice"),
            ("/sleep?level=0", {}, "one of 1, 2"),
            ("/sleep?mode=keep", {}, "one of abort, wait"),
            ("/wake_up?tags=graphs", {}, "tags="),
            ("/reset_prefix_cache?reset_external=true", {}, "takes no arguments"),
            (LOAD, {"lora_name": "red"}, "lora_path is required"),
            (LOAD, {"lora_name": "", "lora_path": "red"}, "lora_name="),
            (LOAD, {"lora_name": "tiny", "lora_path": "red"}, "served model's name"),
            (LOAD, {"lora_name": "red", "lora_path": "old"}, "no PEFT adapter"),
            (RELOAD, {"weights_path": "red"}, "holds a PEFT adapter"),
            (RELOAD, [], "must be a JSON object"),
        ],
    )
    def test_a_bad_argument_is_refused_by_name(self, unchanged, bits, path, body, cause):
        assert_fails(unchanged.http.post(path, json=body), 400, cause)
        assert logprobs(ask(unchanged)) == bits["old"]


class TestFolder:
    @pytest.fixture
    def outside(self, root):
        return root.with_name("root-outside")

    @pytest.fixture
    def own(self, root, tmp_path):
        """A new folder inside the control folder."""
        (root / tmp_path.name).mkdir()
        return root / tmp_path.name

    def assert_both_refuse(self, server, path_to, cause):
        assert_fails(post(server, LOAD, lora_name="a", lora_path=path_to("red")), 400, cause)
        assert_fails(post(server, RELOAD, weights_path=path_to("new")), 400, cause)

    def test_a_path_may_not_lead_outside(self, unchanged, outside, own):
        (own / "link").symlink_to(outside)
        for start in (
            outside,
            "../root-outside",
            "old/../../root-outside",
            own / "link",
            "/absent",
        ):
            self.assert_both_refuse(unchanged, f"{start}/{{}}".format, "leads outside")

    def test_a_hub_name_or_a_home_folder_is_only_a_missing_path(self, unchanged):
        for start in ("org", "~"):
            self.assert_both_refuse(unchanged, f"{start}/{{}}".format, "has no file or folder")

    def test_a_path_that_cannot_be_read(self, unchanged, outside, own):
        (own / "loop").symlink_to(own / "loop")
        (own / "link").symlink_to(outside)
        for start in ("a\0", "a" * 300, own / "loop", own / "loop/../link"):
            self.assert_both_refuse(unchanged, f"{start}/{{}}".format, "_path: ")

    @pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
    def test_an_adapters_file_may_not_lead_outside(self, unchanged, root, outside, own, name):
        shutil.copytree(root / "red", own, dirs_exist_ok=True)
        (own / name).unlink()
        (own / name).symlink_to(outside / "red" / name)
        assert_fails(post(unchanged, LOAD, lora_name="a", lora_path=str(own)), 400, "leads outside")

    @pytest.mark.parametrize("name", [WEIGHTS, INDEX, "config.json", "hf_quant_config.json"])
    def test_a_checkpoints_file_may_not_lead_outside(self, unchanged, outside, own, name):
        (own / name).symlink_to(outside / "new" / name)
        assert_fails(post(unchanged, RELOAD, weights_path=str(own)), 400, "leads outside")

    def test_an_index_may_name_only_files_inside(self, server, bits, outside, own):
        for folder in (outside / "new", "../../root-outside/new"):
            (own / INDEX).write_text(json.dumps({"weight_map": {"a": f"{folder}/{WEIGHTS}"}}))
            assert_fails(post(server, RELOAD, weights_path=str(own)), 400, "leads outside")
        assert logprobs(ask(server)) == bits["old"]

        (own / INDEX).write_text(json.dumps({"weight_map": {"a": f"../new/{WEIGHTS}"}}))
        do(server, RELOAD, weights_path=str(own))
        assert logprobs(ask(server)) == bits["new"]

    def test_a_link_that_stays_inside_is_followed(self, server, bits, root, own):
        (own / "latest").symlink_to(root / "blue")
        do(server, LOAD, lora_name="a", lora_path=f"{own.name}/latest")
        assert logprobs(ask(server, model="a")) == bits["blue"]


class TestAdapters:
    def test_one_is_loaded_replaced_and_unloaded(self, server, bits, root):
        do(server, LOAD, lora_name="a", lora_path=str(root / "red"))
        assert [card.id for card in server.client.models.list()] == ["tiny", "a"]
        assert_fails(post(server, LOAD, lora_name="a", lora_path="blue"), 400, "load_inplace")
        assert post(server, LOAD, lora_name="a", lora_path="old", load_inplace=True).is_error
        assert logprobs(ask(server, model="a")) == bits["red"]

        do(server, LOAD, lora_name="a", lora_path="blue", load_inplace=True)
        assert logprobs(ask(server, model="a")) == bits["blue"]
        assert logprobs(ask(server)) == bits["old"]

        do(server, UNLOAD, lora_name="a")
        assert_fails(ask(server, model="a"), 404, "not served here")
        assert_fails(post(server, UNLOAD, lora_name="a"), 404, "no adapter 'a'")
        assert_fails(post(server, UNLOAD, lora_name="tiny"), 404, "no adapter 'tiny'")

    def test_a_reply_ends_with_the_adapter_that_it_began_with(self, server, pool, bits):
        """These are the calls of a trainer that shares its adapter through a folder."""
        do(server, LOAD, lora_name="a", lora_path="red")
        with in_first_step(server, pool, model="a") as reply:
            pausing = queued(server, pool, do, "/pause?mode=keep&clear_cache=false")
        pausing.result()
        do(server, UNLOAD, lora_name="a")
        do(server, LOAD, lora_name="a", lora_path="blue")
        assert not reply.done()

        do(server, "/resume")
        assert logprobs(reply.result()) == bits["red"]
        assert logprobs(ask(server, model="a")) == bits["blue"]


class TestWeights:
    def test_a_reload_comes_between_whole_replies(self, server, pool, bits):
        with in_first_step(server, pool) as earlier:
            reloading = queued(server, pool, do, RELOAD, weights_path="new")
            later = queued(server, pool, ask)
            assert server.http.get("/health").status_code == 200
        assert logprobs(earlier.result()) == bits["old"]
        assert reloading.result().json() == {"weights_version": 1}
        assert logprobs(later.result()) == bits["new"]

    def test_a_reload_never_comes_between_the_choices_of_a_call(self, root, bits, monkeypatch):
        readings = []

        def reload_at_the_second_arrival():
            readings.append(None)
            if len(readings) == 2:
                server.internals.control.update_weights(root / "new")
            return time.perf_counter()

        use_clock(monkeypatch, reload_at_the_second_arrival)
        with serving(root / "old") as server:
            choices = ask(server, n=3).json()["choices"]
        assert [choice["logprobs"]["token_logprobs"] for choice in choices] == [bits["new"]] * 3

    @pytest.mark.parametrize("last", [(RELOAD, {"weights_path": "old"}), ("/sleep?mode=wait", {})])
    def test_a_request_between_two_changes_runs_between_them(self, server, pool, bits, last):
        with in_first_step(server, pool) as slow:
            queued(server, pool, do, RELOAD, weights_path="new")
            between = queued(server, pool, ask)
            later = queued(server, pool, do, last[0], **last[1])
        later.result()
        assert (logprobs(slow.result()), logprobs(between.result())) == (bits["old"], bits["new"])

    def test_the_fingerprint_names_the_weights_that_a_reply_ran_on(self, server, pool, root):
        def of(response):
            return response.json()["system_fingerprint"]

        old = of(ask(server))
        with in_first_step(server, pool) as earlier:
            queued(server, pool, do, RELOAD, weights_path="new")
            later = queued(server, pool, ask)
        new = of(later.result())
        assert of(earlier.result()) == old != new
        assert f'"system_fingerprint":"{new}"' in ask(server, stream=True).text
        do(server, LOAD, lora_name="a", lora_path="red")
        assert of(ask(server, model="a")) not in (old, new)
        for options, is_same in [
            ({"cpu_kernels": "portable"}, True),
            ({"dtype": "float16"}, False),
        ]:
            with serving(root / "new", options) as other:
                assert (of(ask(other)) == new) == is_same

    def test_reloads_that_overlap_get_a_version_each(self, server, pool):
        with in_first_step(server, pool):
            reloads = [queued(server, pool, do, RELOAD, weights_path="new") for _ in range(3)]
        assert [each.result().json()["weights_version"] for each in reloads] == [1, 2, 3]

    def test_a_reload_that_fails_changes_nothing(self, server, bits, root):
        tensors = safetensors.torch.load_file(root / "new" / WEIGHTS)
        last = max(tensors)
        safetensors.torch.save_file(tensors | {last: tensors[last][1:]}, root / "misshapen")
        (root / "cut").write_bytes((root / "new" / WEIGHTS).read_bytes()[:-100])

        assert_fails(post(server, RELOAD, weights_path="misshapen"), 400, f"{last} has shape")
        assert_fails(post(server, RELOAD, weights_path="cut"), 400, "cut")
        assert logprobs(ask(server)) == bits["old"]
        assert do(server, RELOAD, weights_path=f"new/{WEIGHTS}").json() == {"weights_version": 1}

    def test_the_prefix_cache_is_emptied_only_on_request(self, server):
        assert cached(server) == 0
        do(server, "/pause?clear_cache=false")
        do(server, "/resume")
        assert cached(server) > 0
        for path in ("/reset_prefix_cache", "/pause"):
            do(server, path)
            do(server, "/resume")
            assert cached(server) == 0


class TestPause:
    def test_new_calls_wait_and_health_holds(self, server, pool, bits):
        assert do(server, "/pause").json() == {"status": "paused"}
        reply = pool.submit(ask, server)
        wait_until(lambda: server.core.scheduler.blocked)
        assert server.http.get("/is_paused").json() == {"is_paused": True}
        assert server.http.get("/health").status_code == 200

        do(server, RELOAD, weights_path="new")
        assert do(server, "/resume").json() == {"status": "resumed"}
        assert logprobs(reply.result()) == bits["new"]
        assert server.http.get("/is_paused").json() == {"is_paused": False}

    @pytest.mark.parametrize("path", ["/pause", "/pause?mode=abort", "/sleep"])
    def test_abort_fails_a_reply_with_503(self, server, pool, path):
        with in_first_step(server, pool) as reply:
            aborting = queued(server, pool, do, path)
        aborting.result()
        assert_fails(reply.result(), 503, "aborted, because the engine was paused")
        assert is_idle(server.core)

    def test_abort_ends_a_stream_with_the_cause(self, server, pool):
        with in_first_step(server, pool, stream=True) as reply:
            queued(server, pool, do, "/pause")
        *_, error, end = reply.result().text.split("data: ")
        assert "aborted" in json.loads(error)["error"]["message"]
        assert end == "[DONE]\n\n"

    @pytest.mark.parametrize("path", ["/pause?mode=wait", "/sleep?mode=wait"])
    def test_wait_lets_a_reply_end(self, server, pool, bits, path):
        with in_first_step(server, pool) as reply:
            waiting = queued(server, pool, do, path)
        waiting.result()
        assert logprobs(reply.result()) == bits["old"]

    def test_resume_cancels_a_pause_that_is_pending(self, server, pool, bits):
        with in_first_step(server, pool) as reply:
            pausing = queued(server, pool, post, "/pause?mode=wait")
            queued(server, pool, do, "/resume")
        assert_fails(pausing.result(), 409, "cancelled by /resume")
        assert logprobs(reply.result()) == logprobs(ask(server)) == bits["old"]
        assert server.http.get("/is_paused").json() == {"is_paused": False}

    def test_shutdown_does_not_wait_for_a_request_that_a_pause_holds(self, server, pool):
        do(server, "/pause")
        reply = pool.submit(ask, server)
        wait_until(lambda: server.core.scheduler.blocked)
        server.uvicorn.should_exit = True  # which is all that SIGTERM does
        assert_fails(reply.result(), 503, "shutting down")

    def test_a_reply_that_is_kept_forbids_new_weights(self, server, pool, bits):
        with in_first_step(server, pool) as reply:
            pausing = queued(server, pool, do, "/pause?mode=keep")
        pausing.result()
        assert_fails(post(server, RELOAD, weights_path="new"), 400, "in the middle of replies")
        do(server, "/resume")
        assert logprobs(reply.result()) == bits["old"]


class TestSleep:
    def test_calls_get_503_until_all_is_awake(self, server, bits):
        assert do(server, "/sleep?level=1").json() == {"is_sleeping": True}
        assert_fails(ask(server, stream=True), 503, "asleep")
        assert_fails(post(server, "/v1/messages", messages=HI, max_tokens=1), 503, "asleep")
        do(server, "/tokenize", prompt="a")
        for path in ("/health", "/metrics", "/v1/models"):
            assert server.http.get(path).status_code == 200

        assert do(server, "/wake_up?tags=weights").json() == {"is_sleeping": True}
        assert_fails(ask(server), 503, "asleep")
        do(server, "/wake_up?tags=weights&tags=kv_cache")
        assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}
        assert logprobs(ask(server)) == bits["old"]

    def test_a_call_that_waited_behind_the_sleep_gets_503(self, server, pool):
        with in_first_step(server, pool):
            queued(server, pool, do, "/sleep?mode=wait")
            later = queued(server, pool, ask)
        assert_fails(later.result(), 503, "asleep")

    def test_level_2_needs_new_weights(self, server, bits):
        do(server, "/sleep?level=2")
        do(server, "/wake_up")
        assert_fails(ask(server), 503, "dropped the weights")
        do(server, RELOAD, weights_path="new")
        assert logprobs(ask(server)) == bits["new"]

    def test_level_2_after_level_1_drops_the_weights(self, server):
        for path in ("/sleep?level=1", "/sleep?level=2", "/wake_up"):
            do(server, path)
        assert_fails(ask(server), 503, "dropped the weights")

    def test_an_engine_that_has_stopped_says_so(self, server):
        server.core.close()
        assert_fails(post(server, "/sleep"), 503, "closed")
        assert_fails(server.http.get("/is_sleeping"), 503, "closed")
