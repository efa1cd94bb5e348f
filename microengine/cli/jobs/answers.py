"""Makes a record's line of output, through the server's protocols with no HTTP in between."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable

from ...api.serving import ServingEngine
from ...errors import InvalidInputError
from ...options import reject_unknown
from ...server.errors import failure_of
from ...server.protocols import chat as chat_protocol
from ...server.protocols import completions as completions_protocol
from ...server.protocols import responses as responses_protocol
from ...server.reply import Reply
from ...server.service.service import Service
from ...server.wire import Json, decode_json, error_body
from .keys import BATCH_LINE_KEYS, REQUEST_FIELDS, refuse_near_misses, take_extra
from .output import Conventions
from .record import Record

log = logging.getLogger(__name__)

_Handler = Callable[[Service, object], Reply]

# The routes that a line of OpenAI's batch format may name.
_HANDLERS: dict[str, _Handler] = {
    "/v1/completions": completions_protocol.handle,
    "/v1/chat/completions": chat_protocol.handle,
    "/v1/responses": responses_protocol.handle,
}

_DEFAULT_MAX_TOKENS = 256
_SEED_BYTES = 7  # so that a seed fits a signed 64-bit integer


class Answerer:
    """Answers the records of one job."""

    def __init__(
        self, engine: ServingEngine, sampling: Json, conventions: Conventions, *, chat: bool
    ) -> None:
        """With `chat`, a plain prompt is sent as a user's message."""
        self.num_records = 0
        self.finish_reasons: Counter[str] = Counter()
        self.num_cut_structures = 0
        self._engine = engine
        self._chat = chat
        self._carries_extra = conventions.carries_extra
        self._job_seed: int | None = sampling.get("seed") if conventions.seeds_each_record else None
        self._noted_columns: set[str] = set()
        self._has_adapters = bool(engine.internals.adapters.names)

        # A line of OpenAI's batch format keeps its route's own default for max_tokens.
        model = engine.config.model
        plain_defaults = {"max_tokens": _DEFAULT_MAX_TOKENS} | sampling
        self._batch_line_service = Service(engine, model, sampling_defaults=sampling)
        self._plain_service = Service(engine, model, sampling_defaults=plain_defaults)

    async def answer(self, record: Record, index: int) -> Json:
        """Returns a line with either a reply or an error. `index` counts the job's records."""
        self.num_records += 1
        result: Json = {"id": record.id, "custom_id": None, "line": record.line}
        if self._carries_extra:
            result["extra"] = {}
        try:
            fields = _fields_of(record)
            id_key = "custom_id" if "custom_id" in fields else "id"
            result["custom_id"] = fields.pop(id_key, None)
            is_batch_line = "body" in fields and "prompt" not in fields and "messages" not in fields
            if is_batch_line:
                result["response"] = None  # stays so if the call fails

            if not self._carries_extra:
                fields.pop("id", None)
            elif record.row:
                result["extra"] = fields.pop("columns", {})
                self._note_columns(result["extra"])
            else:
                result["extra"] = take_extra(fields, is_batch_line=is_batch_line)
                refuse_near_misses(result["extra"])

            if record.error:
                raise InvalidInputError(record.error)
            if is_batch_line:
                result["response"] = await self._answer_batch_line(fields, index)
            else:
                if self._has_adapters:
                    fields.setdefault("model", _model_among(result.get("extra", {})))
                result |= await self._answer_plain(fields, index)
        except Exception as error:
            if self._engine.core.stop_reason:  # then a resumed run must try this record again
                raise
            return result | error_body(failure_of(error))
        return result | {"error": None}

    def _note_columns(self, columns: Json) -> None:
        """Says once that a column such as `temperature` does not set that option."""
        for name in columns:
            if name.lower() in REQUEST_FIELDS and name not in self._noted_columns:
                self._noted_columns.add(name)
                log.warning(
                    "the column %s is only carried along: use JSON Lines to set it for each record",
                    name,
                )

    async def _answer_batch_line(self, fields: Json, index: int) -> Json:
        """Answers a line of OpenAI's batch format, which names a route and holds a body for it."""
        reject_unknown(fields, (*BATCH_LINE_KEYS, "metadata"))
        url = fields.get("url")
        if (
            fields.get("method", "POST") != "POST"
            or not isinstance(url, str)
            or url not in _HANDLERS
        ):
            raise InvalidInputError(f"a batch line must POST to {' or '.join(_HANDLERS)}", "url")

        reply = await self._call(_HANDLERS[url], self._batch_line_service, fields["body"], index)
        return {"status_code": 200, "request_id": reply["id"], "body": reply}

    async def _answer_plain(self, body: Json, index: int) -> Json:
        """Answers a record that is itself a body, with a prompt or with messages."""
        if self._chat and "prompt" in body and "messages" not in body:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]

        if "messages" in body:
            reply = await self._call(chat_protocol.handle, self._plain_service, body, index)
            text = reply["choices"][0]["message"]["content"]
        else:
            reply = await self._call(completions_protocol.handle, self._plain_service, body, index)
            text = reply["choices"][0]["text"]
        return {"text": text, "choices": reply["choices"], "usage": reply["usage"]}

    async def _call(self, handle: _Handler, service: Service, body: object, index: int) -> Json:
        """Returns what the server would reply to a body."""
        if isinstance(body, dict):
            if not self._has_adapters:
                # So a file that was written for another service still runs.
                body.pop("model", None)
            if body.get("seed") is None and self._job_seed is not None:
                body["seed"] = _record_seed(self._job_seed, index)

        reply = await self._engine.internals.threads.run("inputs", lambda: handle(service, body))
        if reply.streamed:
            raise InvalidInputError("stream cannot be used in a file", "stream")
        answer = await reply.whole()
        reasons = reply.generation.finish_reasons
        self.finish_reasons += reasons
        if reply.generation.params.structured_outputs:
            self.num_cut_structures += reasons["length"] + reasons["repetition"]
        return answer


def _model_among(extra: Json) -> object:
    """Returns the `model` that a record carries along. A table's header may have any case."""
    for name, value in extra.items():
        if name.lower() == "model" and value != "":
            return value
    return None


def _record_seed(job_seed: int, index: int) -> int:
    """Hashes the two, since a sum would give the jobs of seeds 1 and 2 nearly the same noise.

    Jobs that are resumed rely on this, so it must never change.
    """
    digest = hashlib.blake2b(f"{job_seed} {index}".encode(), digest_size=_SEED_BYTES)
    return int.from_bytes(digest.digest())


def _fields_of(record: Record) -> Json:
    """Returns a record as a JSON object. Anything else is taken for a prompt."""
    if not record.text:  # it could not be read, and its error says why
        return {}
    if not record.is_json:
        return {"prompt": record.text}

    value = decode_json(record.text)
    if isinstance(value, dict):
        return value
    return {"prompt": value}
