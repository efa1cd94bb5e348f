"""Writes the engine's outputs as OpenAI choices. One writer serves one choice, whole or in deltas."""

import codecs
import uuid

from ..outputs import CompletionOutput, TokenLogprob
from ..text.reply_parser import ReplyParser
from ..text.tokenizer import Tokenizer
from .protocol import Json

_LOGPROB_FLOOR = -9999.0  # JSON has no -inf


class ChoiceWriter:
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, index: int, tokenizer: Tokenizer, streamed: bool) -> None:
        self._index, self._tokenizer, self._streamed = index, tokenizer, streamed
        self._started = False

    def write(self, output: CompletionOutput) -> Json | None:
        """None for a delta with nothing to show."""
        if not (output.text or output.logprobs or output.prompt_logprobs or output.finish_reason):
            return None
        choice = {
            "index": self._index,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        choice |= self._fields(output)
        self._started = True
        return choice

    def _fields(self, output: CompletionOutput) -> Json:
        raise NotImplementedError

    def _name(self, token_id: int) -> str:
        """Tokens that are not text by themselves get names that still tell them apart."""
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _prompt_logprobs(self, output: CompletionOutput) -> Json:
        """vLLM's extra field."""

        def by_id(entry: TokenLogprob) -> Json:
            ranks = {token: rank for rank, token in enumerate(entry.top_logprobs, 1)}
            return {
                str(token): {
                    "logprob": _floored(value),
                    "rank": ranks.get(token),
                    "decoded_token": self._name(token),
                }
                for token, value in ({entry.token_id: entry.logprob} | entry.top_logprobs).items()
            }

        entries = output.prompt_logprobs
        return (
            {}
            if entries is None
            else {"prompt_logprobs": [entry and by_id(entry) for entry in entries]}
        )


def _floored(logprob: float) -> float:
    return max(_LOGPROB_FLOOR, logprob)


class CompletionWriter(ChoiceWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, index: int, tokenizer: Tokenizer, streamed: bool, echo: tuple[str, int] | None
    ) -> None:
        """`echo` has the prompt's text and its first token."""
        super().__init__(index, tokenizer, streamed)
        self._echo, self._text_offset = echo, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def _fields(self, output: CompletionOutput) -> Json:
        echo = None if self._started else self._echo
        fields: Json = {"text": echo[0] + output.text if echo else output.text, "logprobs": None}
        if output.logprobs is not None:
            rows = []
            if echo:
                rows = [
                    self._row(e.token_id if e else echo[1], e) for e in output.prompt_logprobs or ()
                ]
                self._text_offset = len(echo[0])
                rows = [(*row[:3], min(row[3], self._text_offset)) for row in rows]
            rows += [self._row(entry.token_id, entry) for entry in output.logprobs]
            names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
            fields["logprobs"] = {
                name: [row[column] for row in rows] for column, name in enumerate(names)
            }
        return (
            fields
            if echo and output.logprobs is not None
            else fields | self._prompt_logprobs(output)
        )

    def _row(
        self, token: int, entry: TokenLogprob | None
    ) -> tuple[str, float | None, dict[str, float] | None, int]:
        offset = self._text_offset
        written = (
            self._echo and not self._started and self._echo[0].startswith(self._name(token), offset)
        )
        if written or token not in self._tokenizer.special_tokens:
            self._text_offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        if entry is None:
            return self._name(token), None, None, offset
        top = {
            self._name(id): _floored(value)
            for id, value in (entry.top_logprobs | {token: entry.logprob}).items()
        }
        return self._name(token), _floored(entry.logprob), top, offset


class ChatWriter(ChoiceWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, index: int, tokenizer: Tokenizer, streamed: bool, parser: ReplyParser
    ) -> None:
        super().__init__(index, tokenizer, streamed)
        self._parser, self._num_calls = parser, 0

    def _fields(self, output: CompletionOutput) -> Json:
        reasoning, content, calls = self._parser.push(
            output.text, last=output.finish_reason is not None
        )
        message: Json = {} if self._started else {"role": "assistant"}
        message["content"] = content or (None if calls or reasoning else "")
        if reasoning:
            message["reasoning"] = message["reasoning_content"] = (
                reasoning  # clients differ on the name
            )
        for call in calls:
            entry = {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": call._asdict(),
            }
            message.setdefault("tool_calls", []).append(
                entry | {"index": self._num_calls} if self._streamed else entry
            )
            self._num_calls += 1
        fields: Json = {"delta" if self._streamed else "message": message, "logprobs": None}
        if output.logprobs is not None:
            fields["logprobs"] = {
                "content": [self._entry_with_top(entry) for entry in output.logprobs]
            }
        if self._num_calls and output.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields | self._prompt_logprobs(output)

    def _entry_with_top(self, entry: TokenLogprob) -> Json:
        top = [self._entry(*pair) for pair in entry.top_logprobs.items()]
        return self._entry(entry.token_id, entry.logprob) | {"top_logprobs": top}

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._name(token_id), "logprob": _floored(logprob), "bytes": data}
