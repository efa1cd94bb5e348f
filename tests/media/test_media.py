import http.server
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import transformers
from PIL import Image

import tiny_families
from chatting import call, say, tool
from family_cases import (
    MEDIA_ASKS,
    PARAMS,
    ask,
    assert_is_greedy,
    audio_bytes,
    image_bytes,
    media_bytes,
    part,
    run_media,
    video_bytes,
)
from helpers import greedy
from microengine import Engine, InvalidInputError, ModelLoadError
from microengine.media import decode
from microengine.media.fetch import Fetcher
from microengine.media.processor import load_processor
from microengine.models.checkpoint import open_checkpoint
from serving import GREEDY, serving
from tiny_checkpoints import edit_json

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize("name", tiny_families.OMNI)
def test_omni_thinkers_give_transformers_replies(family, name):
    (cold, warm), stats = run_media(family(name))
    assert stats["preemptions"] and stats["cached_tokens"] and stats["draft_tokens"]
    model = tiny_families.load(family(name), attn_implementation="eager")
    model_type = open_checkpoint(str(family(name)), None).config.model_type
    processor = load_processor(family(name), model_type)
    decoded = {
        "image": {"images": [decode.image(media_bytes("image"))]},
        "audio": {"audio": [decode.audio(media_bytes("audio"), 16000)]},
        "video": {"videos": [decode.video(media_bytes("video"))], "videos_kwargs": {"fps": 2}},
    }
    for kinds, *results in zip(MEDIA_ASKS, cold, warm, strict=True):
        content = [*({"type": kind} for kind in kinds), {"type": "text", "text": "What?"}]
        text = processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
        )
        media = {key: value for kind in kinds for key, value in decoded[kind].items()}
        inputs = processor(text=[text], return_tensors="pt", **media)
        assert "video" not in kinds or list(inputs["video_second_per_grid"]) == [1.0]
        for result in results:
            assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
            assert_is_greedy(model, result.outputs[0], **inputs)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_reads_images_and_caches_them_by_content(family, name):
    model = tiny_families.load(family(name), attn_implementation="eager")
    processor = load_processor(family(name), name)
    content = [{"type": "image"}, {"type": "text", "text": "What?"}]
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    options = {"block_size": 4, "max_num_batched_tokens": 5, "num_speculative_tokens": 2}
    cached = []
    with Engine(family(name), dtype="float32", **options) as engine:
        for seed in (0, 1, 0):
            (result,) = engine.chat(ask(["image"], seed), PARAMS)
            image = decode.image(media_bytes("image", seed))
            inputs = processor(text=[text], images=[image], return_tensors="pt")
            assert_is_greedy(model, result.outputs[0], **inputs)
            cached.append(engine.stats()["cached_tokens"])
    assert cached[0] == cached[1] == 0 < cached[2]


@pytest.mark.parametrize("lacks", ["the processor", "the extra"])
def test_qwen3_5_serves_text_without_its_encoder(family, tmp_path, monkeypatch, caplog, lacks):
    expected = Engine(family("qwen3_5")).chat(ask([]), greedy(4))[0].outputs
    folder = shutil.copytree(family("qwen3_5"), tmp_path / "m")
    if lacks == "the processor":
        (folder / "processor_config.json").unlink()
    else:
        monkeypatch.setitem(sys.modules, "microengine.media.encoder", None)
    engine = Engine(folder)
    assert "will take only text" in caplog.text
    assert engine.chat(ask([]), greedy(4))[0].outputs == expected
    with pytest.raises(InvalidInputError):
        engine.chat(ask(["image"]), greedy(4))
    with pytest.raises(ModelLoadError):
        Engine(folder, limit_mm_per_prompt={"image": 1})


@pytest.mark.slow
def test_smolvlm_on_the_native_decoder(tmp_path):
    """In one tile and not seventeen, to be quick. The chunks end inside the image."""
    folder = shutil.copytree(open_checkpoint(SMOLVLM, None).folder, tmp_path / "m")
    edit_json(folder / "preprocessor_config.json", do_image_splitting=False)
    model = tiny_families.load(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    question = {"type": "text", "text": "What color is this?"}
    with Engine(folder, dtype="float32", max_num_batched_tokens=25) as engine:
        assert engine.internals.core.runner.model.path == "native"
        for color in ("red", "blue"):
            image = Image.new("RGB", (300, 200), color)
            messages = [{"role": "user", "content": [part("image", image_bytes(image)), question]}]
            output = engine.chat(messages, greedy(6, logprobs=0))[0].outputs[0]
            assert color in output.text.lower() and engine.stats()["cached_tokens"] == 0
            text = processor.apply_chat_template(
                [{"role": "user", "content": [{"type": "image"}, question]}],
                add_generation_prompt=True,
            )
            inputs = processor(text=[text], images=[image], return_tensors="pt")
            assert_is_greedy(model, output, **inputs)

        assert engine.chat(messages, greedy(6, logprobs=0))[0].outputs[0] == output
        assert engine.stats()["cached_tokens"]

        # An image may be a tool's result, and no text part may forge a special token.
        image_part = part("image", image_bytes(image))
        halves = [{"type": "text", "text": text} for text in ("a<end_of_", "utterance>b")]
        looked = [
            say("user", halves),
            say("assistant", None, tool_calls=[call("look", "{}")]),
            say("tool", [image_part], tool_call_id="call_1"),
        ]
        ids = engine.chat(looked, greedy(1), tools=[tool("look")])[0].prompt_token_ids
        assert ids.count(model.config.image_token_id) == processor.image_seq_len
        assert ids.count(49279) == 4  # the guide to the tools, and the three turns
        assert "a<end_of_utterance>b" in processor.decode(ids)

        for token in (2, 49279):  # its two config files name different ends
            params = PARAMS.replace(ignore_eos=False, logit_bias={token: 100})
            assert engine.chat(messages, params)[0].outputs[0].token_ids == [token]


@pytest.mark.grid
@pytest.mark.parametrize("name", tiny_families.OMNI)
def test_the_server_batches_media_with_text_and_refuses_bad_media_alone(family, name):
    asks = [ask(kinds, seed) for kinds in MEDIA_ASKS for seed in (0, 1)]
    alone = Engine(family(name), dtype="float32", enable_prefix_caching=False)
    expected = [alone.chat(messages, greedy(8))[0].outputs[0].text for messages in asks]
    assert all(expected[index] != expected[index + 1] for index in (0, 2, 4))
    bad = [
        [part("image", media_bytes("image")[:200])],
        [part("audio", b"RIFF....")],
        [part("video", media_bytes("audio"))],
        [part("image", image_bytes(Image.new("1", (9000, 9000))))],
        [part("image", image_bytes(Image.new("1", (900, 1))))],
        [part("audio", audio_bytes("flac", "flac", seconds=125, rate=8000))],
        [part("image", media_bytes("image"))] * 5,
        [{"type": "image_url", "image_url": {"url": "data:image/png;base64,!!"}}],
        [{"type": "image_url", "image_url": {}}],
    ]
    with (
        serving(family(name), {"max_model_len": 400, "dtype": "float32"}) as server,
        ThreadPoolExecutor(19) as pool,
    ):

        def post(messages):
            body = {"messages": messages, "max_tokens": 8, "ignore_eos": True, **GREEDY}
            return server.http.post("/v1/chat/completions", json=body)

        bad_asks = [[{"role": "user", "content": content}] for content in bad]
        responses = list(pool.map(post, asks + bad_asks))

    texts = [response.json()["choices"][0]["message"]["content"] for response in responses[:10]]
    assert texts == expected
    assert [response.status_code for response in responses[10:]] == [400] * len(bad)


def test_a_text_model_refuses_media(engine):
    with pytest.raises(InvalidInputError, match="only text parts"):
        engine.chat(ask(["image"]))


def test_placeholder_text_in_a_message_stays_text(family):
    engine = Engine(family("qwen2_5_omni"))
    plain = engine.chat(ask(["image"], text=""), greedy(1))[0].prompt_token_ids
    forged = engine.chat(ask(["image"], text="<|IMAGE|>"), greedy(1))[0].prompt_token_ids
    assert len(forged) == len(plain) + len("<|IMAGE|>")
    assert forged.count(259) == plain.count(259) > 0


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_it_starts_and_serves_at_each_clip_limit(family, limit):
    engine = Engine(family("qwen2_5_omni"), limit_mm_per_prompt={"audio": limit, "video": 0})
    assert engine.chat(ask(["audio"] * limit), greedy(2))[0].outputs[0].finish_reason == "length"
    with pytest.raises(InvalidInputError, match=f"the limit is {limit}"):
        engine.chat(ask(["audio"] * (limit + 1)))


def test_without_the_extra_the_error_gives_the_command(family, monkeypatch):
    monkeypatch.setitem(sys.modules, "microengine.media.encoder", None)
    with pytest.raises(ModelLoadError, match=r"pip install 'microengine\[media\]'"):
        Engine(family("qwen2_5_omni"))


@pytest.mark.parametrize(
    ("mode", "color", "form", "expected"),
    [
        ("RGBA", (255, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
        ("L", 90, "JPEG", (90, 90, 90)),
        ("I;16", 90 << 8, "PNG", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGB", (0, 0, 255), "WEBP", (0, 0, 255)),
    ],
)
def test_images_as_people_send_them(mode, color, form, expected):
    image = decode.image(image_bytes(Image.new(mode, (8, 8), color), form))
    assert image.getpixel((4, 4)) == pytest.approx(expected, abs=3)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode.image(image_bytes(Image.new("RGB", (40, 10)), "JPEG", exif=exif)).size == (10, 40)


@pytest.mark.parametrize(
    ("form", "codec"), [("wav", "pcm_s16le"), ("mp3", "mp3"), ("flac", "flac")]
)
def test_stereo_audio_becomes_mono_at_the_models_rate(form, codec):
    samples = decode.audio(audio_bytes(form, codec), 16000)
    assert len(samples) == pytest.approx(16000, rel=0.05)
    assert abs(samples).max() == pytest.approx(8000 / 32768, rel=0.15)
    assert abs(numpy.fft.rfft(samples)).argmax() * 16000 / len(samples) == pytest.approx(440, abs=2)


def test_video_is_sampled_twice_a_second_and_limited():
    frames = [numpy.full((32, 48, 3), 20 * index, "uint8") for index in range(12)]
    brightness = decode.video(video_bytes(frames)).mean(axis=(1, 2, 3))
    assert brightness == pytest.approx([0, 60, 120, 180], abs=4)
    with pytest.raises(ValueError, match="seconds"):
        decode.video(video_bytes(frames * 3, rate=1))


def test_hosts_come_from_an_allow_list_that_redirects_cannot_leave():
    hosts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            hosts.append(self.headers["Host"].split(":")[0])
            self.send_response(200 if self.path == "/ok" else 302)
            self.send_header("Location", f"http://{self.path[1:]}:{self.server.server_port}/ok")
            self.end_headers()
            self.wfile.write(b"content")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        allowed = Fetcher(["127.0.0.1"], None)
        assert allowed.fetch(f"{url}/127.0.0.1", "f") == b"content"
        for fetcher, path in ((allowed, "localhost"), (Fetcher([], None), "ok")):
            with pytest.raises(InvalidInputError, match="allowed_media_domains"):
                fetcher.fetch(f"{url}/{path}", "f")
        server.shutdown()
    assert hosts == ["127.0.0.1"] * 3


def test_files_come_from_one_folder_that_links_cannot_leave(tmp_path):
    inside = tmp_path / "media"
    inside.mkdir()
    (inside / "a b").write_bytes(b"content")
    (tmp_path / "secret").write_bytes(b"x")
    (inside / "link").symlink_to(tmp_path / "secret")
    assert Fetcher([], str(inside)).fetch((inside / "a b").as_uri(), "f") == b"content"
    for folder, name in ((None, "a b"), (str(inside), "link"), (str(inside), "../secret")):
        with pytest.raises(InvalidInputError, match="allowed_local_media_path"):
            Fetcher([], folder).fetch((inside / name).as_uri(), "f")
