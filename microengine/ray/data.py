"""A Ray Data stage that answers a dataset's prompts."""

import asyncio
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow
from ray.data import ActorPoolStrategy, Dataset

from ..config import DEFAULT_MODEL, EngineConfig
from ..core.sampling.params import SamplingParams
from ..errors import InvalidInputError
from ..options import Count, checked
from ..outputs import CompletionOutput, join_deltas
from ..server.options import check_adapter_names
from .resources import reserve

if TYPE_CHECKING:
    from ..core.request import Request

_INPUT_COLUMNS = ("prompt", "messages", "sampling_params", "model")
_RESULT_SCHEMA = pyarrow.schema(
    {
        "generated_text": pyarrow.string(),
        "generated_token_ids": pyarrow.list_(pyarrow.int32()),
        "finish_reason": pyarrow.string(),
        "error": pyarrow.string(),
    }
)


class _Result(NamedTuple):
    """The values that one row gets in the columns of `_RESULT_SCHEMA`."""

    generated_text: str | None = None
    generated_token_ids: list[int] | None = None
    finish_reason: str | None = None
    error: str | None = None


def generate(
    dataset: Dataset,
    model: str = DEFAULT_MODEL,
    params: SamplingParams | None = None,
    *,
    num_replicas: int = 1,
    batch_size: int = 1024,
    **options: Any,
) -> Dataset:
    """Adds to each row the reply to its `prompt` or `messages`.

    A row's own `sampling_params` override `params`. The options are the fields of `EngineConfig`.
    With `lora_modules` among them, a row's `model` picks its adapter.
    """
    checked("num_replicas", num_replicas, Count)
    checked("batch_size", batch_size, Count)
    if params is not None:
        _require_one_reply(params)

    config = EngineConfig(model=model, **options)
    check_adapter_names(config.lora_modules or {}, model, "lora_modules")
    reservation = reserve(config, num_replicas)
    return dataset.map_batches(
        _Generate,
        fn_constructor_args=(reservation.config, params),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(size=num_replicas),
        num_cpus=reservation.num_cpus - 1,  # Ray waits for ever if none is left to read and write
        num_gpus=reservation.num_gpus,
    )


class _Generate:
    """The stage's actor. It holds one engine, and answers a table of rows at a time."""

    def __init__(self, config: EngineConfig, params: SamplingParams | None) -> None:
        # These import torch, which only the actors need.
        from ..api.serving import ServingEngine
        from ..server.service.models import Models

        self._engine = ServingEngine(config)
        self._models = Models(config.model, self._engine.internals.adapters)
        self._params = params or self._engine.default_params

    def __call__(self, table: pyarrow.Table) -> pyarrow.Table:
        _check_columns(table.column_names)
        inputs = table.select([name for name in _INPUT_COLUMNS if name in table.column_names])
        results = self._answer([_without_nulls(row) for row in inputs.to_pylist()])

        for field in _RESULT_SCHEMA:
            values = [getattr(result, field.name) for result in results]
            table = table.append_column(field, pyarrow.array(values, field.type))
        return table

    def _answer(self, rows: list[dict[str, Any]]) -> list[_Result]:
        """Returns a result for each row. A row that is invalid fails alone."""
        results: dict[int, _Result] = {}
        requests: dict[int, Request] = {}
        for index, row in enumerate(rows):
            try:
                requests[index] = self._request(row)
            except InvalidInputError as error:
                results[index] = _Result(finish_reason="error", error=str(error))

        replies = asyncio.run(self._run(list(requests.values())))
        if (
            self._engine.core.stop_reason
        ):  # no fault of these rows, so they must not pass for answered
            raise RuntimeError("the engine has stopped")

        for index, reply in zip(requests, replies, strict=True):
            results[index] = _Result(
                generated_text=reply.text,
                generated_token_ids=reply.token_ids,
                finish_reason=reply.finish_reason,
                error=reply.error,
            )
        return [results[index] for index in range(len(rows))]

    def _request(self, row: dict[str, Any]) -> "Request":
        from ..api.inputs import Submission
        from ..chat.encoder import ChatOptions

        if ("prompt" in row) == ("messages" in row):
            raise InvalidInputError("a row needs a prompt or messages, and not both")

        overrides = checked("sampling_params", row.get("sampling_params", {}), dict)
        params = self._params.replace(**overrides)
        _require_one_reply(params)

        # With no adapters to choose from, the column is the dataset's own business.
        name = row.get("model") if self._engine.internals.adapters.names else None
        adapter = self._models.choose(checked("model", name, str | None)).adapter

        internals = self._engine.internals
        if "prompt" in row:
            prompt = internals.inputs.encode(row["prompt"])
        else:
            options = ChatOptions(encoder=adapter.chat.encoder if adapter else None)
            prompt = internals.chats.encode(row["messages"], options)._replace(plan=None)
        (request,) = internals.inputs.requests([Submission(prompt, params, adapter)])
        return request

    async def _run(self, requests: "list[Request]") -> list[CompletionOutput]:
        from ..api.base import ParentRequest

        call = ParentRequest([], requests)
        with self._engine.thread.running(requests, call.receive) as ended:
            await ended
        return list(map(join_deltas, call.deltas))


def _require_one_reply(params: SamplingParams) -> None:
    if params.n != 1 or params.logprobs is not None or params.prompt_logprobs is not None:
        message = "a row has room for one reply: n, logprobs and prompt_logprobs cannot be used"
        raise InvalidInputError(message)


def _check_columns(names: list[str]) -> None:
    taken = set(_RESULT_SCHEMA.names).intersection(names)
    if taken:
        raise InvalidInputError(f"the dataset already has a column {min(taken)!r}")
    if "prompt" not in names and "messages" not in names:
        raise InvalidInputError("the dataset has neither a 'prompt' nor a 'messages' column")


def _without_nulls(value: Any) -> Any:
    """Drops null fields, since Arrow gives each struct of a column every field that any has."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
