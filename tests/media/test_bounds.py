"""Work on media stops when its client leaves, and takes one piece's memory at a time."""

import base64
import http.server
import shutil
import threading

import numpy
import pytest
import torch
from PIL import Image, ImageOps

import tiny_families
from family_cases import ask, image_bytes, media_bytes
from microengine import EngineConfig
from microengine.chat.encoder import ChatEncoder, ChatOptions
from microengine.media import decode, strips
from microengine.media.encoder import MediaEncoder
from microengine.models.checkpoint import open_checkpoint
from microengine.text.tokenizer import Tokenizer
from tiny_checkpoints import edit_json

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Reader:
    """A model's media encoder, without an engine."""

    def __init__(self, folder, **options):
        checkpoint = open_checkpoint(str(folder), None)
        config = EngineConfig(model=str(folder), **options)
        self.encoder = MediaEncoder(config, checkpoint, torch.float32, torch.device("cpu"))
        self.chat = ChatEncoder(Tokenizer(checkpoint.load_tokenizer()), self.encoder.chat_template)

    def read(self, messages, check=lambda: None):
        media = []
        text = self.chat.render(messages, ChatOptions(), media).text
        inputs = self.encoder.process(text, self.encoder.decode(media, check), check)
        return self.encoder.encode(inputs["input_ids"][0].tolist(), inputs, check)


class Leaver:
    """A check that raises at its given call, with a type that bad media also raise."""

    def __init__(self, at_call=None):
        self.at_call = at_call
        self.calls = 0
        self.error = ValueError("left")

    def __call__(self):
        self.calls += 1
        if self.calls == self.at_call:
            raise self.error


def assert_stops(reader, messages, at_call):
    check = Leaver(at_call)
    with pytest.raises(ValueError) as raised:
        reader.read(messages, check)
    assert raised.value is check.error and check.calls == at_call


def noise(width, height, channels=3):
    rng = numpy.random.default_rng(width)
    return Image.fromarray(rng.integers(256, size=(height, width, channels), dtype="uint8"))


def about_urls(urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": parts}]


def about_images(*images):
    encoded = [base64.b64encode(image_bytes(image)).decode() for image in images]
    return about_urls(f"data:image/png;base64,{text}" for text in encoded)


def test_it_stops_at_any_check_and_then_serves_the_next_request(family):
    reader = Reader(family("qwen3_omni"))
    messages = ask(["image", "audio", "video"])
    staying = Leaver()
    expected = reader.read(messages, staying)
    for at_call in [*range(1, 40), *range(40, staying.calls, 7)]:
        assert_stops(reader, messages, at_call)
    assert reader.read(messages).digests == expected.digests


def test_each_layer_of_the_encoders_follows_a_check(family):
    reader = Reader(family("qwen2_5_omni"))
    model = reader.encoder._model
    check = Leaver()
    calls_so_far = []
    layers = [*model.visual.encoder.blocks, *model.audio_tower.layers]
    for layer in layers:
        layer.register_forward_hook(lambda *_: calls_so_far.append(check.calls))
    reader.read(ask(["image", "audio"]), check)
    assert len(set(calls_so_far)) == len(calls_so_far) == len(layers)


@pytest.mark.parametrize("lock", ["_lock", "_decoding_lock"])
def test_it_stops_while_it_waits_for_another_request(family, lock):
    reader = Reader(family("qwen3_5"))
    with getattr(reader.encoder, lock):
        assert_stops(reader, ask(["image"]), at_call=6)


def test_it_stops_in_a_download_that_has_no_end(family):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            while not left.wait(0.01):
                self.wfile.write(b"x")

    left = threading.Event()
    reader = Reader(family("qwen3_5"), allowed_media_domains=["127.0.0.1"])
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert_stops(reader, about_urls([f"http://127.0.0.1:{server.server_port}/"]), at_call=4)
        left.set()


@pytest.mark.slow
def test_tiles_are_kept_as_bytes_and_encoded_one_at_a_time(tmp_path):
    folder = shutil.copytree(open_checkpoint(SMOLVLM, None).folder, tmp_path / "m")
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 1024})
    reader = Reader(folder)
    model = reader.encoder._model
    del model.vision_model.encoder.layers[1:]  # to be quick
    batches = []
    model.vision_model.post_layernorm.register_forward_pre_hook(
        lambda _, inputs: batches.append(len(inputs[0]))
    )
    wide = noise(1501, 403)
    alone = reader.read(about_images(wide))
    beside = reader.read(about_images(wide, noise(8, 8)))
    assert batches == [1] * (3 + 3 + 5)
    assert beside.digests[: len(alone.digests)] == alone.digests
    tiles = reader.encoder.process("<image>", {"image": [wide]})["pixel_values"]
    assert tiles.dtype == torch.uint8

    inputs = reader.encoder._processor.image_processor([wide], return_tensors="pt")
    (expected,) = model.get_image_features(**inputs).pooler_output
    torch.testing.assert_close(torch.from_numpy(alone.embeds), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", tiny_families.OMNI)
def test_images_and_frames_are_encoded_one_at_a_time(family, name):
    reader = Reader(family(name))
    grids = []
    reader.encoder._model.visual.encoder.register_forward_pre_hook(
        lambda _, inputs, options: grids.append(options["grid_thw"].tolist()), with_kwargs=True
    )
    reader.read(ask(["image", "image", "video"]))
    num_frame_pairs = (len(decode.video(media_bytes("video"))) + 1) // 2
    assert [[duration for duration, _, _ in grid] for grid in grids] == [[1]] * (
        2 + num_frame_pairs
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_image_is_shrunk_in_strips_to_the_processors_own_pixels(
    family, monkeypatch, orientation
):
    monkeypatch.setattr(strips, "_STRIP_PIXELS", 50_000)
    encoder = Reader(family("qwen3_5")).encoder
    processor = encoder._processor.image_processor
    processor.size.longest_edge = 128 * 128
    stored = noise(701, 503, channels=4)
    stored.getexif()[0x0112] = orientation
    content = image_bytes(stored, exif=stored.getexif())
    upright = ImageOps.exif_transpose(stored)
    whole = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    assert decode.image(content).tobytes() == whole.tobytes()

    shrunk = decode.image(content, encoder._shrinking)
    assert shrunk.width * shrunk.height <= 128 * 128
    pixels = [processor([image], return_tensors="pt").pixel_values for image in (shrunk, whole)]
    assert torch.equal(*pixels)


@pytest.mark.parametrize("size", [(1, 2_000_000), (2_000_000, 1)])
def test_an_image_whose_side_would_take_gigabytes_to_resize_is_refused(size):
    with pytest.raises(ValueError, match="pixels on a side"):
        decode.image(image_bytes(Image.new("1", size)))
