"""`microengine generate --input FILE --output FILE`: answers each record on a line, in order."""

import asyncio
import contextlib
import hashlib
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
from tqdm import tqdm

from ..config import EngineConfig, reject_unknown
from ..engine.serving import ServingEngine
from ..errors import InvalidInputError
from ..server.core.service import Service
from ..server.errors import failure_of
from ..server.protocols import chat as chat_protocol
from ..server.protocols import completions as completions_protocol
from ..server.protocols import responses as responses_protocol
from ..server.reply import Reply
from ..server.wire import Json, decode_json, error_body
from .records import Record, read_records

_Handler = Callable[[Service, object], Reply]

# The routes that a line of OpenAI's batch format may name.
_HANDLERS: dict[str, _Handler] = {
    "/v1/completions": completions_protocol.handle,
    "/v1/chat/completions": chat_protocol.handle,
    "/v1/responses": responses_protocol.handle,
}

_DEFAULT_MAX_TOKENS = 256
_RECORDS_PER_SEQUENCE = 4  # how many records are in progress for each that the engine can run
_ID_PREFIX = "batch_req_"
_ID_BYTES = 12
_LINE_START = b'{"id":"' + _ID_PREFIX.encode()


class _Tally(NamedTuple):
    """How many records have a line of output, and how many of those lines hold an error."""

    answered: int = 0
    failed: int = 0


def run_batch(
    source: Path,
    target: Path,
    config: EngineConfig,
    sampling: Json,
    *,
    form: str,
    chat: bool,
    resume: bool,
) -> int:
    """Answers the records of `source` in `target`, and returns the exit status."""
    total = _count_records(source, form)
    if total == 0:
        raise InvalidInputError(f"{source} holds no prompts", "input")
    _refuse_to_overwrite(source, target, resume)

    records = read_records(source, form)
    try:
        with target.open("a+b" if resume else "ab") as output:
            earlier = _Tally()
            if resume:
                earlier = _skip_answered(output, records)
            with (
                contextlib.closing(ServingEngine(config)) as engine,
                tqdm(total=total, initial=earlier.answered, unit="prompt", disable=None) as bar,
            ):
                answerer = _Answerer(engine, sampling, chat=chat)
                failed = earlier.failed + asyncio.run(answerer.answer_all(records, output, bar))
    except OSError as error:
        message = f"cannot write {target}: {error.strerror}; --resume goes on from it"
        raise InvalidInputError(message, "output") from None

    if failed:
        print(f"microengine: {failed} of the records in {target} hold an error", file=sys.stderr)
        return 1
    return 0


def _count_records(source: Path, form: str) -> int | None:
    """Counts the records, or returns None for a pipe or the like, which can be read only once."""
    if source.exists() and not source.is_file():
        return None
    return sum(1 for _ in read_records(source, form))


def _refuse_to_overwrite(source: Path, target: Path, resume: bool) -> None:
    has_content = target.is_file() and target.stat().st_size > 0
    if has_content and (not resume or target.samefile(source)):
        message = f"{target} exists: give --resume to go on with it, or name a new file"
        raise InvalidInputError(message, "output")


def _record_id(record: Record) -> str:
    """Ties a line of output to its input, so that a resumed run can tell it has the same file."""
    digest = hashlib.blake2b(f"{record.line} {record.text}".encode(), digest_size=_ID_BYTES)
    return _ID_PREFIX + digest.hexdigest()


def _skip_answered(output: BinaryIO, records: Iterator[Record]) -> _Tally:
    """Passes over the records that `output` already answers, and drops a torn last line."""
    answered = 0
    failed = 0
    size = 0
    output.seek(0)
    for line in output:
        if _is_torn(line):
            break
        result = _result_for(next(records, None), line)
        if result is None:
            message = f"cannot resume: line {answered + 1} of {output.name} is not from this input"
            raise InvalidInputError(message, "resume")

        answered += 1
        size += len(line)
        if result.get("error") is not None:
            failed += 1

    output.truncate(size)
    return _Tally(answered=answered, failed=failed)


def _is_torn(line: bytes) -> bool:
    """Tells whether a line is the start of a result that a killed run did not finish writing."""
    return not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)])


def _result_for(record: Record | None, line: bytes) -> Json | None:
    """Decodes a line of output, or returns None if it is not the answer to this record."""
    try:
        result = decode_json(line)
    except InvalidInputError:
        return None
    if record is None or not isinstance(result, dict) or result.get("id") != _record_id(record):
        return None
    return result


class _Answerer:
    """Answers records through the server's protocols, with no HTTP in between."""

    def __init__(self, engine: ServingEngine, sampling: Json, *, chat: bool) -> None:
        """With `chat`, a plain prompt is sent as a user's message."""
        self._engine = engine
        self._chat = chat
        self._window = _RECORDS_PER_SEQUENCE * engine.config.max_num_seqs

        # A line of OpenAI's batch format keeps its route's own default for max_tokens.
        model = engine.config.model
        plain_defaults = {"max_tokens": _DEFAULT_MAX_TOKENS} | sampling
        self._batch_line_service = Service(engine, model, sampling_defaults=sampling)
        self._plain_service = Service(engine, model, sampling_defaults=plain_defaults)

    async def answer_all(
        self, records: Iterator[Record], output: BinaryIO, bar: "tqdm[Any]"
    ) -> int:
        """Writes a line for each record, and returns how many of them hold an error."""
        pending: deque[asyncio.Task[Json]] = deque()
        failed = 0
        while True:
            for record in itertools.islice(records, self._window - len(pending)):
                pending.append(asyncio.create_task(self._answer(record)))
            if not pending:
                return failed

            result = await pending.popleft()
            output.write(msgspec.json.encode(result) + b"\n")
            output.flush()

            if result["error"]:
                failed += 1
                bar.write(f"line {result['line']}: {result['error']['message']}", sys.stderr)
            bar.update()

    async def _answer(self, record: Record) -> Json:
        """Returns the record's line of output, which holds either a reply or an error."""
        result: Json = {"id": _record_id(record), "custom_id": None, "line": record.line}
        try:
            fields = _fields_of(record)
            plain_id = fields.pop("id", None)
            result["custom_id"] = fields.pop("custom_id", plain_id)
            if "body" in fields:
                result["response"] = None  # stays so if the call fails
                result["response"] = await self._answer_batch_line(fields)
            else:
                result |= await self._answer_plain(fields)
        except Exception as error:
            if self._engine.stopped:  # not this record's fault, so a resumed run must try it again
                raise
            return result | error_body(failure_of(error))
        return result | {"error": None}

    async def _answer_batch_line(self, fields: Json) -> Json:
        """Answers a line of OpenAI's batch format, which names a route and holds a body for it."""
        reject_unknown(fields, ("method", "url", "body", "metadata"))
        url = fields.get("url")
        if (
            fields.get("method", "POST") != "POST"
            or not isinstance(url, str)
            or url not in _HANDLERS
        ):
            raise InvalidInputError(f"a batch line must POST to {' or '.join(_HANDLERS)}", "url")

        reply = await _call(_HANDLERS[url], self._batch_line_service, fields["body"])
        return {"status_code": 200, "request_id": reply["id"], "body": reply}

    async def _answer_plain(self, body: Json) -> Json:
        """Answers a record that is itself a body, with a prompt or with messages."""
        if self._chat and "prompt" in body and "messages" not in body:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]

        if "messages" in body:
            reply = await _call(chat_protocol.handle, self._plain_service, body)
            text = reply["choices"][0]["message"]["content"]
        else:
            reply = await _call(completions_protocol.handle, self._plain_service, body)
            text = reply["choices"][0]["text"]
        return {"text": text, "choices": reply["choices"], "usage": reply["usage"]}


def _fields_of(record: Record) -> Json:
    """Returns a record as a JSON object. Anything else is taken for a prompt."""
    if record.error:
        raise InvalidInputError(record.error)
    if not record.is_json:
        return {"prompt": record.text}

    value = decode_json(record.text)
    if isinstance(value, dict):
        return value
    return {"prompt": value}


async def _call(handle: _Handler, service: Service, body: object) -> Json:
    """Returns what the server would reply to a body."""
    if isinstance(body, dict):
        body.pop("model", None)  # the command line names the model
    reply = await asyncio.to_thread(handle, service, body)
    if reply.streamed:
        raise InvalidInputError("stream cannot be used in a file", "stream")
    return await reply.whole()
