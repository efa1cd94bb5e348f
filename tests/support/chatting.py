"""Real chat templates, and tiny models that say what a test tells them to."""

import importlib.metadata
import shutil

import transformers

from microengine import SamplingParams

# The package is installed for these files alone, and is never imported.
_FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
TEMPLATES = {
    path.stem: path.read_text()
    for path in sorted(_FOLDER.glob("*.jinja"))
    if "training" not in path.stem
}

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
