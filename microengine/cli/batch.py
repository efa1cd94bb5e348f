"""`microengine generate --input FILE --output FILE`: a line of output for each record, in order."""

import asyncio
import contextlib
import hashlib
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from tqdm import tqdm

from ..config import EngineConfig, reject_unknown
from ..engine.core import EngineCore
from ..engine.thread import Driver
from ..errors import InvalidInputError
from ..server.api import Api
from ..server.protocol import Json, decode_json
from ..server.wire import describe_error
from .records import Record, read_records

_ROUTES = {"/v1/completions": Api.completion, "/v1/chat/completions": Api.chat}
_DEFAULT_MAX_TOKENS = 256


def _record_id(record: Record) -> str:
    """Ties a line of output to its input, so that a resumed run can tell that it has the same file."""
    return (
        "batch_req_"
        + hashlib.blake2b(f"{record.line} {record.text}".encode(), digest_size=12).hexdigest()
    )


def _skip_finished(output: BinaryIO, records: Iterator[Record]) -> tuple[int, int]:
    """Passes the records that `output` already answers, and drops a torn last line. Counts them and the failed."""
    done = failed = size = 0
    output.seek(0)
    for line in output:
        if not line.endswith(b"\n") and b'{"id":"batch_req_'.startswith(line[:17]):
            break
        result, record = None, next(records, None)
        with contextlib.suppress(InvalidInputError):
            result = decode_json(line)
        if record is None or not isinstance(result, dict) or result.get("id") != _record_id(record):
            raise InvalidInputError(
                f"cannot resume: line {done + 1} of {output.name} is not from this input", "resume"
            )
        done, failed, size = done + 1, failed + (result.get("error") is not None), size + len(line)
    output.truncate(size)
    return done, failed


async def _answer(api: Api, record: Record, chat: bool, defaults: Json) -> Json:
    result: Json = {"id": _record_id(record), "custom_id": None, "line": record.line}
    try:
        if record.error:
            raise InvalidInputError(record.error)
        value = decode_json(record.text) if record.is_json else record.text
        body: Any = value if isinstance(value, dict) else {"prompt": value}
        result["custom_id"] = body.pop("custom_id", body.pop("id", None))
        if is_batch_line := "body" in body:
            result["response"] = None
            reject_unknown(body, ("method", "url", "body", "metadata"))
            if (
                body.get("method", "POST") != "POST"
                or not isinstance(url := body.get("url"), str)
                or url not in _ROUTES
            ):
                raise InvalidInputError(f"a batch line must POST to {' or '.join(_ROUTES)}", "url")
            handle, body = _ROUTES[url], body["body"]
        else:
            if chat and "prompt" in body and "messages" not in body:
                body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
            handle, api = (
                Api.chat if "messages" in body else Api.completion,
                Api(api.driver, api.model, defaults),
            )
        if isinstance(body, dict):
            body.pop("model", None)  # the command line names the model
        call = await asyncio.to_thread(handle, api, body)
        if call.streamed:
            raise InvalidInputError("stream cannot be used in a file", "stream")
        reply = await call.whole()
    except Exception as error:
        if api.driver.core.stopped:  # not this record's fault, so a resumed run must try it again
            raise
        return result | {"error": describe_error(error)[1]}
    if is_batch_line:
        return result | {
            "response": {"status_code": 200, "request_id": reply["id"], "body": reply},
            "error": None,
        }
    first = reply["choices"][0]
    text = first["message"]["content"] if "message" in first else first["text"]
    return result | {
        "text": text,
        "choices": reply["choices"],
        "usage": reply["usage"],
        "error": None,
    }


async def _answer_all(
    api: Api,
    records: Iterator[Record],
    output: BinaryIO,
    bar: "tqdm[Any]",
    chat: bool,
    window: int,
    defaults: Json,
) -> int:
    """Returns how many failed."""
    pending: deque[asyncio.Task[Json]] = deque()
    failed = 0
    while True:
        while len(pending) < window and (record := next(records, None)):
            pending.append(asyncio.create_task(_answer(api, record, chat, defaults)))
        if not pending:
            return failed
        result = await pending.popleft()
        output.write(msgspec.json.encode(result) + b"\n")
        output.flush()
        if result["error"]:
            failed += 1
            bar.write(f"line {result['line']}: {result['error']['message']}", sys.stderr)
        bar.update()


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
    total = (
        sum(1 for _ in read_records(source, form))
        if source.is_file() or not source.exists()
        else None
    )
    if total == 0:
        raise InvalidInputError(f"{source} holds no prompts", "input")
    if target.is_file() and target.stat().st_size and (not resume or target.samefile(source)):
        raise InvalidInputError(
            f"{target} exists: give --resume to go on with it, or name a new file", "output"
        )
    records = read_records(source, form)
    try:
        with target.open("a+b" if resume else "ab") as output:
            done, failed = _skip_finished(output, records) if resume else (0, 0)
            with (
                contextlib.closing(Driver(EngineCore(config))) as driver,
                tqdm(total=total, initial=done, unit="prompt", disable=None) as bar,
            ):
                defaults = {"max_tokens": _DEFAULT_MAX_TOKENS} | sampling
                api, window = Api(driver, config.model, sampling), 4 * config.max_num_seqs
                failed += asyncio.run(
                    _answer_all(api, records, output, bar, chat, window, defaults)
                )
    except OSError as error:
        raise InvalidInputError(
            f"cannot write {target}: {error.strerror}; --resume goes on from it", "output"
        ) from None
    if failed:
        print(f"microengine: {failed} of the records in {target} hold an error", file=sys.stderr)
    return 1 if failed else 0
