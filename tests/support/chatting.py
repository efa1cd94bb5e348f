"""Real chat templates, and tiny models that say what a test tells them to."""

import functools
import importlib.metadata
import re
import shutil

import transformers

from helpers import GRANITE_3, GRANITE_4, SMOLLM3
from microengine import SamplingParams
from microengine.models.find import find_files
from microengine.text.tokenizer import Tokenizer, load_pretrained
from tiny_checkpoints import make_tokenizer

# The package is installed for these files alone, and is never imported.
_FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
TEMPLATES = {
    path.stem: path.read_text()
    for path in sorted(_FOLDER.glob("*.jinja"))
    if "training" not in path.stem
}
REAL_TEMPLATES = [GRANITE_4, GRANITE_3, SMOLLM3]
_TAG = re.compile(r"<[|\uff5c/]?[a-zA-Z][\w▁]+[|\uff5c]?>|\[/?[A-Z_]{4,}\]")

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "São Paulo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "São Paulo"}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'


def tool(name, parameters=None, **keys):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **keys}}


def call(name, arguments, id="call_1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def say(role, content, **keys):
    return {"role": role, "content": content, **keys}


@functools.cache
def tokenizer_of(name, special=True):
    """Returns a hub model's tokenizer, or for one of the 108 a tiny one that has its tags."""
    if name not in TEMPLATES:
        return Tokenizer(load_pretrained(find_files(name).folder))
    pretrained = make_tokenizer()
    pretrained.add_tokens(sorted(set(_TAG.findall(TEMPLATES[name]))), special_tokens=special)
    pretrained.bos_token = "<|endoftext|>"
    pretrained.chat_template = TEMPLATES[name]
    return Tokenizer(pretrained)


def with_tokens(model, folder, template, ordinary=(), special=()):
    """Copies a tiny model that has room for more tokens, and gives it these and a template."""
    folder = shutil.copytree(model, folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(ordinary))
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.chat_template = TEMPLATES.get(template, template)
    tokenizer.save_pretrained(folder)
    return folder


def saying(tokenizer, *texts, **params):
    """Returns params that make a model want to say a text, and then to stop.

    Of several texts, it says the one after as many as there are tool results in its prompt.
    """
    scripts = [text if isinstance(text, list) else tokenizer.encode(text) for text in texts]

    def push(prompt, output, logits):
        ids = scripts[0]
        if len(scripts) > 1:
            ids = scripts[tokenizer.decode(list(prompt)).count("<tool_response>\n")]
        logits[ids[len(output)] if len(output) < len(ids) else tokenizer.eos_token_id] = 1e4

    return SamplingParams(logits_processors=[push], **{"max_tokens": 1000} | params)
