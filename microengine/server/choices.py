"""Writes the engine's outputs as OpenAI choices. One writer serves one choice, whole or in deltas."""

import codecs
from typing import Any

from ..outputs import CompletionOutput, TokenLogprob
from ..text.tokenizer import Tokenizer

Json = dict[str, Any]

_LOGPROB_FLOOR = -9999.0  # JSON has no -inf


class ChoiceWriter:
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, index: int, tokenizer: Tokenizer, streamed: bool) -> None:
        self._index, self._tokenizer, self._streamed = index, tokenizer, streamed
        self._started = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._text_offset = 0

    def write(self, output: CompletionOutput) -> Json:
        logprobs = None if output.logprobs is None else self._logprobs(output.logprobs)
        choice = {"index": self._index, **self._text(output.text), "logprobs": logprobs}
        self._started = True
        return choice | {"finish_reason": output.finish_reason}

    def _text(self, text: str) -> Json:
        raise NotImplementedError

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        raise NotImplementedError

    def _name(self, token_id: int) -> str:
        """Tokens that are not text by themselves get names that still tell them apart."""
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionWriter(ChoiceWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        return {
            "tokens": [self._name(entry.token_id) for entry in entries],
            "token_logprobs": [max(entry.logprob, _LOGPROB_FLOOR) for entry in entries],
            "top_logprobs": [self._top(entry) for entry in entries],
            "text_offset": [self._advance(entry.token_id) for entry in entries],
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top = entry.top_logprobs | {entry.token_id: entry.logprob}
        return {self._name(token): max(value, _LOGPROB_FLOOR) for token, value in top.items()}

    def _advance(self, token_id: int) -> int:
        offset = self._text_offset
        if token_id not in self._tokenizer.special_tokens:
            self._text_offset += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        return offset


class ChatWriter(ChoiceWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, text: str) -> Json:
        role = {} if self._started else {"role": "assistant"}
        return {"delta" if self._streamed else "message": {**role, "content": text}}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        return {
            "content": [
                self._entry(entry.token_id, entry.logprob)
                | {"top_logprobs": [self._entry(*pair) for pair in entry.top_logprobs.items()]}
                for entry in entries
            ]
        }

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._name(token_id), "logprob": max(logprob, _LOGPROB_FLOOR), "bytes": data}
