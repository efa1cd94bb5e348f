"""Finding a model on the hub, or in its cache."""

import contextlib
import hashlib
import http.server
import json
import socket
import threading

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_gguf
import tiny_loras
import tiny_schemes
from helpers import REAL_MODEL, assert_load_refused, greedy, reply
from microengine import Engine, InvalidInputError
from microengine.models.find import find_files
from microengine.weights.gguf import choice
from microengine.weights.peft_files import find_adapter
from tiny_checkpoints import edit_json


@contextlib.contextmanager
def no_network_call():
    attempts = []
    huggingface_hub.close_session()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", lambda *args: attempts.append(args))
        patch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: attempts.append(args))
        yield
    assert not attempts


def test_a_downloaded_model_loads_with_no_network(real_engine):
    with no_network_call():
        engine = Engine(REAL_MODEL)
    assert reply(engine, "Hello", greedy(2)) == reply(real_engine, "Hello", greedy(2))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback. `repos` maps a name to its files, or to the real hub's error code."""
    repos, downloads = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
            files = repos.get("/".join(parts[1:3]), "RepoNotFound")
            if isinstance(files, str):
                return self.send(401, b"", {"X-Error-Code": files})
            commit = files.get("commit", b"a" * 40).decode()
            if parts[3] == "revision":
                return self.send(
                    200, json.dumps({"id": "/".join(parts[1:3]), "sha": commit}).encode()
                )
            if parts[3] == "tree":
                entries = [
                    {"type": "file", "path": name, "size": len(data), "oid": name}
                    for name, data in files.items()
                ]
                return self.send(200, json.dumps(entries).encode())
            name = "/".join(parts[5:])
            if name not in files:
                return self.send(
                    404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
                )
            if span := self.headers["Range"]:
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                return self.send(206, files[name][first : last + 1])
            downloads.append(name)
            tag = hashlib.sha1(name.encode() + files[name]).hexdigest()
            self.send(200, files[name], {"ETag": f'"{tag}"', "X-Repo-Commit": commit})

        do_HEAD = do_GET

        def send(self, status, body, headers=None):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(
            huggingface_hub.constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            url + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield repos, downloads
        server.shutdown()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_hub_model_downloads_only_what_it_needs(hub, tiny):
    repos, downloads = hub
    repos["org/model"] = files_of(tiny(shard_size="100KB")) | {
        "consolidated.safetensors": b"x",
        "model.bin": b"x",
    }
    assert reply(Engine("org/model"), "abc", greedy(4)) == reply(Engine(tiny()), "abc", greedy(4))
    assert not {"consolidated.safetensors", "model.bin"} & set(downloads)


def fill_cache(name, files, lacking=(), listed=True):
    """Only a snapshot leaves a list of the commit's files. transformers takes them one by one."""
    if listed:
        huggingface_hub.snapshot_download(name, ignore_patterns=list(lacking))
    else:
        for file in files.keys() - set(lacking):
            huggingface_hub.hf_hub_download(name, file)


either_cache = pytest.mark.parametrize("listed", [True, False], ids=["snapshot", "file by file"])


@either_cache
def test_a_whole_cache_needs_no_hub(hub, tiny, listed):
    repos, _ = hub
    repos["org/m"] = files_of(tiny()) | {"trainer_state.json": b"{}"}
    fill_cache("org/m", repos["org/m"], ["trainer_state.json"], listed)
    with no_network_call():
        assert reply(Engine("org/m"), "abc", greedy(4)) == reply(Engine(tiny()), "abc", greedy(4))


@either_cache
def test_a_cache_gets_the_stop_ids_defaults_and_template_that_it_lacks(hub, folder, listed):
    repos, downloads = hub
    edit_json(folder / "generation_config.json", temperature=0.25, eos_token_id=list(range(256)))
    lacking = {"generation_config.json", "tokenizer_config.json", "chat_template.jinja"}
    repos["org/m"] = files_of(folder)
    fill_cache("org/m", repos["org/m"], lacking, listed)
    downloads.clear()
    engine = Engine("org/m")
    assert set(downloads) == lacking and engine.default_params.temperature == 0.25
    (result,) = engine.chat([{"role": "user", "content": "Hi"}])
    assert len(result.outputs[0].token_ids) == 1


@either_cache
def test_a_cache_gets_the_processor_and_the_scheme_that_it_lacks(hub, tiny, tmp_path, listed):
    repos, _ = hub

    def as_fp8(tensors):
        name = "model.layers.0.mlp.up_proj.weight"
        return tensors | {name: tensors[name].to(torch.float8_e4m3fn)}

    folder = tiny_schemes.rewrite(tiny(), tmp_path / "m", as_fp8, None)
    edit_json(folder / "config.json", vision_config={})
    lacking = {
        "hf_quant_config.json": b'{"quantization": {"quant_algo": "FP8"}}',
        "preprocessor_config.json": b"{}",
        "processor_config.json": b"{}",
    }
    repos["org/m"] = files_of(folder) | lacking
    fill_cache("org/m", repos["org/m"], lacking, listed)
    files = find_files("org/m")
    assert files_of(files.folder) == repos["org/m"] and not files.is_readable_by_transformers
    with no_network_call():  # what the hub lacks is not asked for twice
        find_files("org/m")


def test_offline_a_cache_that_is_known_to_lack_a_file_is_refused(hub, tiny, monkeypatch):
    repos, _ = hub
    repos["org/m"] = files_of(tiny())
    fill_cache("org/m", repos["org/m"], ["generation_config.json"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_load_refused("org/m", r"lacks generation_config\.json, which could not be downloaded")


def test_offline_a_cache_that_may_be_whole_loads_and_names_the_doubt(
    hub, tiny, monkeypatch, caplog
):
    repos, _ = hub
    repos["org/m"] = files_of(tiny())
    fill_cache("org/m", repos["org/m"], ["generation_config.json"], listed=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert reply(Engine("org/m"), "abc", greedy(4)) == reply(Engine(tiny()), "abc", greedy(4))
    assert "has no generation_config.json, and the hub may have one" in caplog.text


@either_cache
def test_a_cached_adapter_gets_its_chat_template(hub, tiny, tmp_path, listed):
    repos, _ = hub
    lacking = {"chat_template.jinja": b"{{ messages }}", "tokenizer_config.json": b"{}"}
    repos["org/tuned"] = files_of(tiny_loras.save(tiny(), tmp_path / "adapter")) | lacking
    fill_cache("org/tuned", repos["org/tuned"], lacking, listed)
    assert files_of(find_adapter("org/tuned")) == repos["org/tuned"]


def test_an_adapter_beside_weights_is_refused_before_and_after_a_download(hub, tiny, tmp_path):
    repos, downloads = hub
    adapter = files_of(tiny_loras.save(tiny(), tmp_path / "adapter"))
    gguf = tiny_gguf.write(tiny(), tmp_path / "m.Q8_0.gguf", ["Q8_0"])
    repos["org/merged"] = adapter | files_of(tiny())
    repos["org/gguf"] = adapter | {gguf.name: gguf.read_bytes()}
    names = ["org/merged", "org/gguf", "org/gguf:Q8_0"]
    for name in names:
        assert_load_refused(name, "is ambiguous")
    assert not [file for file in downloads if file.endswith((".safetensors", ".gguf"))]

    for name, files in repos.items():
        fill_cache(name, files, ["adapter_model.safetensors"])
    with no_network_call():
        for name in names:
            assert_load_refused(name, "is ambiguous")


def test_a_tag_downloads_its_gguf_files_alone_and_then_needs_no_hub(hub, tiny, tmp_path):
    repos, downloads = hub
    (tmp_path / "Q4_0").mkdir()
    whole = tiny_gguf.write(tiny(), tmp_path / "m.Q8_0.gguf", ["Q8_0"])
    tiny_gguf.write(tiny(), tmp_path / "Q4_0/m-Q4_0.gguf", ["Q4_0"], split_max_tensors=12)
    parts = {f"Q4_0/{name}": data for name, data in files_of(tmp_path / "Q4_0").items()}
    others = ["m-UD-Q8_0.gguf", "mmproj-Q8_0.gguf", "m-IQ4_0.gguf", "a-F16.gguf", "b-F16.gguf"]
    repos["org/m"] = {whole.name: whole.read_bytes()} | parts | dict.fromkeys(others, b"x")
    assert_load_refused("org/m:Q5_0", "no GGUF file for 'Q5_0': give org/m:TAG, .* m-IQ4_0, m-Q4_0")
    assert_load_refused("org/m:F16", "several GGUF files for 'F16'")

    local = {"org/m:q8_0": whole, "org/m:Q4_0": tmp_path / "Q4_0"}
    for _ in range(2):
        for name, path in local.items():
            assert reply(Engine(name), "abc", greedy(4)) == reply(Engine(path), "abc", greedy(4))
        assert set(downloads) == {whole.name, *parts}
        repos.clear()


def test_hub_models_that_are_refused(hub, folder, monkeypatch):
    repos, downloads = hub
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq", "bits": 3})
    repos |= {"org/gated": "GatedRepo", "org/awq": files_of(folder), "org/gguf": {"q4.gguf": b"x"}}
    assert_load_refused("org/absent", "was not found")
    assert_load_refused("org/gated", "is gated: accept its terms")
    assert_load_refused("org/gguf", "holds GGUF files: give org/gguf:TAG, where TAG is one of q4")
    assert_load_refused("org/absent:Q4_0", "was not found")
    assert_load_refused("org/awq", "AWQ")
    assert "config.json" in downloads and "model.safetensors" not in downloads
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_load_refused("org/absent", "could not be downloaded.*[Oo]ffline")


@pytest.mark.parametrize(
    ("config", "cause"),
    [("Llama4TextConfig", "chunked attention"), ("GlmMoeDsaConfig", "not supported")],
)
def test_an_architecture_is_refused_before_its_weights_are_fetched(hub, tiny, config, cause):
    repos, downloads = hub
    text = getattr(transformers, config)().to_json_string().encode()
    repos["org/m"] = files_of(tiny()) | {"config.json": text}
    assert_load_refused("org/m", cause)
    assert "model.safetensors" not in downloads


def test_a_gguf_is_refused_from_its_header(hub, tiny, tmp_path):
    repos, downloads = hub
    whole = tiny_gguf.write(tiny(), tmp_path / "m.gguf", ["Q8_0"]).read_bytes()
    repos["org/m"] = {"m-Q8_0.gguf": whole.replace(b"llama", b"alpac")}
    assert_load_refused("org/m:Q8_0", "general.architecture .* is 'alpac'")
    assert not downloads


def test_a_model_beyond_the_memory_is_refused_before_it_is_fetched(
    hub, tiny, tmp_path, monkeypatch
):
    repos, downloads = hub
    gguf = tiny_gguf.write(tiny(), tmp_path / "m-Q8_0.gguf", ["Q8_0"])
    repos["org/m"] = files_of(tiny()) | {gguf.name: gguf.read_bytes()}
    monkeypatch.setattr("microengine.startup.memory.available_memory", lambda: 100_000)
    for name in ("org/m", "org/m:Q8_0"):
        with pytest.raises(InvalidInputError, match="weights take"):
            Engine(name)
    assert not {"model.safetensors", gguf.name} & set(downloads)
    assert Engine("org/m", quantization="int4", max_model_len=16).vocab_size


@pytest.mark.parametrize("own", ["m-Q8_0.gguf", "m-Q8_0-00001-of-00001.gguf", "m-Q8_0-v2.gguf"])
def test_a_tag_is_the_models_own_file_among_its_companions(own):
    drafts = [f"{kind}-m-Q8_0.gguf" for kind in ("dflash", "eagle3", "dspark", "mtp", "mmproj")]
    others = [*drafts, "m-Q8_0-imatrix.gguf", "m-mmproj-Q8_0.gguf", "m-Q4_0.gguf"]
    assert choice.choose("org/m", [*others, own], "Q8_0") == own


@either_cache
def test_a_cached_variant_does_not_stand_for_the_plain_file(hub, tiny, tmp_path, listed):
    repos, _ = hub
    whole = tiny_gguf.write(tiny(), tmp_path / "m.gguf", ["Q8_0"]).read_bytes()
    repos["org/m"] = {"m-UD-Q8_0.gguf": whole, "m-Q8_0.gguf": whole + bytes(32)}
    fill_cache("org/m", repos["org/m"], ["m-Q8_0.gguf"], listed)
    assert [path.name for path in find_files("org/m:Q8_0").fetch_weights()] == ["m-Q8_0.gguf"]


def test_an_index_may_list_model_safetensors_among_others(folder, tiny):
    tensors = load_file(folder / "model.safetensors")
    places = dict.fromkeys(tensors, "model.safetensors")
    for name, file in {
        "lm_head.weight": "a.safetensors",
        "model.norm.weight": "b.safetensors",
    }.items():
        save_file({name: tensors.pop(name).clone()}, folder / file)
        places[name] = file
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert reply(Engine(folder), "abc", greedy(4)) == reply(Engine(tiny()), "abc", greedy(4))


@pytest.mark.parametrize("name", ["org/m", "org/m:Q8_0"])
def test_a_named_revision_asks_the_hub_and_the_summary_names_the_commit(
    hub, tiny, tmp_path, caplog, monkeypatch, name
):
    repos, _ = hub
    gguf = tiny_gguf.write(tiny(), tmp_path / "m-Q8_0.gguf", ["Q8_0"])
    repos["org/m"] = files_of(tiny()) | {gguf.name: gguf.read_bytes()}
    caplog.set_level("INFO", "microengine")

    def commit_of(**options):
        Engine(name, **options).close()
        return caplog.text.rpartition("commit: ")[2][:40]

    assert commit_of() == "a" * 40
    repos["org/m"]["commit"] = b"b" * 40
    assert (commit_of(), commit_of(revision="main")) == ("a" * 40, "b" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert commit_of(revision="main") == "b" * 40


def test_a_model_is_not_run_without_its_adapter(hub, folder):
    repos, downloads = hub
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    repos["org/tuned"] = files_of(folder)
    assert_load_refused(folder, "has no adapter_model.safetensors")
    assert_load_refused("org/tuned", "has no adapter_model.safetensors")
    assert "model.safetensors" not in downloads


def test_an_adapter_and_its_base_come_from_the_hub(hub, tiny, tmp_path, monkeypatch):
    repos, downloads = hub
    adapter = tiny_loras.save(tiny(), tmp_path / "adapter")
    expected = reply(Engine(adapter), "abc", greedy(4, logprobs=0))
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/model")
    repos["org/model"] = files_of(tiny())
    repos["org/tuned"] = files_of(adapter) | {"optimizer.pt": b"x"}
    assert_load_refused(
        "org/model", "adapter 'org/absent' was not", lora_modules={"a": "org/absent"}
    )

    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        engine = Engine("org/model", lora_modules={"a": "org/tuned"})
        assert tiny_loras.reply(engine, "abc", greedy(4, logprobs=0), "a") == expected
        assert reply(Engine("org/tuned"), "abc", greedy(4, logprobs=0)) == expected
    assert "optimizer.pt" not in downloads
