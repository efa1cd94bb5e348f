"""A Ray Data stage that answers a dataset's prompts."""

from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow
from ray.data import ActorPoolStrategy, Dataset

from ..config import DEFAULT_MODEL, Count, EngineConfig, checked
from ..errors import InvalidInputError
from ..sampling.params import SamplingParams
from .resources import reserve

if TYPE_CHECKING:
    from ..engine.base import Job

_RESULT = pyarrow.schema(
    {
        "generated_text": pyarrow.string(),
        "generated_token_ids": pyarrow.list_(pyarrow.int32()),
        "finish_reason": pyarrow.string(),
        "error": pyarrow.string(),
    }
)


def generate(
    dataset: Dataset,
    model: str = DEFAULT_MODEL,
    params: SamplingParams | None = None,
    *,
    num_replicas: int = 1,
    batch_size: int = 1024,
    **options: Any,
) -> Dataset:
    """Adds each row's reply to its `prompt` or `messages`. A row's `sampling_params` override `params`."""
    for name, value in (("num_replicas", num_replicas), ("batch_size", batch_size)):
        checked(name, value, Count)
    if params:
        _require_one_reply(params)
    config, resources = reserve(EngineConfig(model=model, **options), num_replicas)
    resources["num_cpus"] -= 1  # Ray waits for ever if none is left to read and write
    stage: dict[str, Any] = {
        "compute": ActorPoolStrategy(size=num_replicas),
        "batch_format": "pyarrow",
        **resources,
    }
    return dataset.map_batches(
        _Generate, fn_constructor_args=(config, params), batch_size=batch_size, **stage
    )


def _require_one_reply(params: SamplingParams) -> None:
    if params.n != 1 or params.logprobs is not None or params.prompt_logprobs is not None:
        raise InvalidInputError(
            "a row has room for one reply: n, logprobs and prompt_logprobs cannot be used"
        )


def _without_nulls(value: Any) -> Any:
    """Arrow gives each struct of a column every field that any of them has."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


class _Generate:
    def __init__(self, config: EngineConfig, params: SamplingParams | None) -> None:
        from ..engine.engine import Engine

        self._engine = Engine(**msgspec.structs.asdict(config))
        self._params = params or self._engine.default_params

    def __call__(self, batch: Any) -> Any:
        if taken := set(_RESULT.names) & set(batch.column_names):
            raise InvalidInputError(f"the dataset already has a column {min(taken)!r}")
        if not {"prompt", "messages"} & set(batch.column_names):
            raise InvalidInputError("the dataset has neither a 'prompt' nor a 'messages' column")
        inputs = batch.select(
            [
                name
                for name in ("prompt", "messages", "sampling_params")
                if name in batch.column_names
            ]
        )
        jobs = [self._job(_without_nulls(row)) for row in inputs.to_pylist()]
        replies = iter(
            self._engine._run([job for job in jobs if not isinstance(job, str)], progress=False)
        )
        results: list[tuple[Any, ...]] = []
        for job in jobs:
            if isinstance(job, str):
                results.append((None, None, "error", job))
            else:
                reply = next(replies).outputs[0]
                results.append((reply.text, reply.token_ids, reply.finish_reason, reply.error))
        for index, field in enumerate(_RESULT):
            batch = batch.append_column(
                field, pyarrow.array([result[index] for result in results], field.type)
            )
        return batch

    def _job(self, row: dict[str, Any]) -> "Job | str":
        """Or why the row is refused."""
        inputs = self._engine._core.inputs
        try:
            if ("prompt" in row) == ("messages" in row):
                raise InvalidInputError("a row needs a prompt or messages, and not both")
            params = self._params.replace(
                **checked("sampling_params", row.get("sampling_params", {}), dict)
            )
            _require_one_reply(params)
            ids = (
                inputs.encode(row["prompt"])
                if "prompt" in row
                else inputs.encode_chat(row["messages"])
            )
            return self._engine._jobs([(None, ids)], params)[0]
        except InvalidInputError as error:
            return str(error)
