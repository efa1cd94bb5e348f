"""The type of each token, and which tokens end a reply, as llama.cpp works them out."""

import enum
from collections.abc import Sequence


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # a special token
    USER_DEFINED = 4  # an added one that is plain text, such as <think>
    UNUSED = 5  # an id that only pads the embedding


# The keys of the ids that end a reply are `tokenizer.ggml.NAME_token_id`.
END_ID_NAMES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

# A file has no generation config, and often names only one of a model's end markers.
_END_MARKERS = {
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek's, in its distilled Qwens and Llamas
    "[EOS]",
    "[EOT]",
    # These end the code that a model fills in.
    "<fim_pad>",
    "<reponame>",
    "<|file_sep|>",
    "<|fim_pad|>",
    "<|fim_repo|>",
    "<|repo_name|>",
}


def end_marker_ids(tokens: Sequence[str], types: Sequence[int]) -> list[int]:
    """Finds end markers by their text, since converters often give them the wrong type."""
    found = {token: id for id, token in enumerate(tokens) if token in _END_MARKERS}
    # In gpt-oss's harmony format, <|end|> closes each message of a reply.
    if "<|return|>" in found and "<|call|>" in found:
        found.pop("<|end|>", None)
    # Gemma 4 and Qwen have </s> as an ordinary token: it is HTML.
    if "</s>" in found and types[found["</s>"]] == TokenType.NORMAL:
        del found["</s>"]
    return list(found.values())
