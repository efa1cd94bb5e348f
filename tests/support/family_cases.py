"""One mixed run of a family, and the media to ask it about.

As a script, it takes pairs of a folder and a mode, runs each on the simulated device, and prints
the tokens, the logprobs and the number of waits for the device as JSON.
"""

import base64
import io
import json
import random
import sys

import numpy
import pytest
import torch

from helpers import greedy, replies
from microengine import Engine
from on_demand import Image, av

PROMPTS = [random.Random(length).choices(range(60, 66), k=length) for length in (21, 3, 14, 9)]
PARAMS = greedy(20, logprobs=1)
ROUNDS = PARAMS, PARAMS.replace(max_tokens=2)  # cold, then warm
TIGHT = {
    "dtype": "float32",
    "max_num_batched_tokens": 9,
    "block_size": 4,
    "num_kv_blocks": 16,
    "max_num_seqs": 4,
}


def assert_is_greedy(model, output, **inputs):
    settings = {
        "do_sample": False,
        "max_new_tokens": len(output.token_ids),
        "eos_token_id": -1,
        "pad_token_id": 0,
    }
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    result = model.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True)
    values, ids = torch.cat(result.logits).log_softmax(-1).max(-1)
    assert output.token_ids == ids.tolist()
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(values.tolist(), abs=1e-3)


def data_url(content):
    return "data:application/octet-stream;base64," + base64.b64encode(content).decode()


def image_bytes(image, form="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


def audio_bytes(form="wav", codec="pcm_s16le", seconds=1.0, pitch=440, rate=44100):
    phase = 2 * numpy.pi * pitch * numpy.arange(int(seconds * rate)) / rate
    wave = (8000 * numpy.sin(phase)).astype("int16")
    buffer = io.BytesIO()
    with av.open(buffer, "w", form) as container:
        stream = container.add_stream(codec, rate=rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(wave.repeat(2)[None], format="s16", layout="stereo")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def video_bytes(frames, rate=6):
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=rate)
        stream.height, stream.width = frames[0].shape[:2]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def media_bytes(kind, seed=0):
    rng = numpy.random.default_rng(seed)
    if kind == "image":
        return image_bytes(Image.fromarray(rng.integers(0, 256, (60, 90, 3), dtype="uint8")))
    if kind == "audio":
        return audio_bytes(pitch=300 + 500 * seed)
    return video_bytes(rng.integers(0, 256, (12, 64, 96, 3), dtype="uint8"))


def part(kind, content):
    if kind == "audio":
        return {
            "type": "input_audio",
            "input_audio": {"data": base64.b64encode(content).decode(), "format": "wav"},
        }
    return {"type": f"{kind}_url", f"{kind}_url": {"url": data_url(content)}}


def ask(kinds, seed=0, text="What?"):
    content = [part(kind, media_bytes(kind, seed)) for kind in kinds]
    content.append({"type": "text", "text": text})
    return [{"role": "user", "content": content}]


MEDIA_ASKS = [["image"], ["audio"], ["video"], ["image", "audio", "video"], []]


def run(folder, speculation, **options):
    """Returns the replies, cold and then warm, and the engine's counts."""
    settings = TIGHT | {"speculation": speculation, "num_speculative_tokens": 3}
    with Engine(folder, **settings, **options) as engine:
        rounds = [replies(engine, PROMPTS, params) for params in ROUNDS]
        return rounds, engine.stats()


def run_media(folder, **options):
    """Returns the results of MEDIA_ASKS, cold and then warm, and the engine's counts."""
    settings = TIGHT | {"num_kv_blocks": 33, "num_speculative_tokens": 2}
    conversations = [ask(kinds) for kinds in MEDIA_ASKS]
    with Engine(folder, **settings, **options) as engine:
        rounds = [engine.chat(conversations, params) for params in ROUNDS]
        return rounds, engine.stats()


def tokens_and_logprobs(folder, mode, **options):
    """Returns all that one run generates. `mode` is "media" or a kind of speculation."""
    if mode == "media":
        rounds, _ = run_media(folder, **options)
        outputs = [result.outputs[0] for results in rounds for result in results]
    else:
        rounds, _ = run(folder, mode, **options)
        outputs = [output for outputs in rounds for output in outputs]
    entries = [entry for output in outputs for entry in output.logprobs]
    return [entry.token_id for entry in entries], [entry.logprob for entry in entries]


if __name__ == "__main__":
    import simulated_device
    from microengine.core.worker.runner import ModelRunner
    from microengine.media import decode

    forward = ModelRunner.forward
    waits = []

    def watched(worker, batch):
        """Counts a forward pass's waits and read-backs."""
        before = simulated_device.traffic.copy()
        logits = forward(worker, batch)
        waits.extend((simulated_device.traffic - before).keys() & {"sync", "to_host"})
        return logits

    ModelRunner.forward = watched
    torch.set_num_threads(1)
    decode.MAX_AUDIO_SECONDS = decode.MAX_VIDEO_SECONDS = 3  # keeps the start-up profile short
    for folder, mode in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        waits.clear()
        result = tokens_and_logprobs(folder, mode, device="sim", sampler_device="model")
        print(json.dumps([*result, len(waits)]))
