"""Runs a job: checks that it may begin or go on, and then writes a line for each record."""

import asyncio
import contextlib
import itertools
import logging
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from ...api.serving import ServingEngine
from ...config import EngineConfig
from ...errors import InvalidInputError
from ...server.wire import Json
from .answers import Answerer
from .manifest import VERSION, Manifest, load_manifest, manifest_path, save_manifest
from .output import Output
from .prompt_template import PromptTemplate
from .record import Record
from .settings import describe_model, describe_options
from .source import InputFile

log = logging.getLogger(__name__)

_RECORDS_PER_SEQUENCE = 4  # how many records are in progress for each that the engine can run


class Job(NamedTuple):
    """What the command line asks for."""

    input: Path
    input_format: str
    config: EngineConfig
    sampling: Json  # the sampling options that were given
    chat: bool
    resume: bool
    prompt_template: str | None = None


def run_job(job: Job, output: Output) -> int:
    """Answers the job's records in `output`, and returns the exit status."""
    _refuse_to_overwrite(job, output)
    earlier = _earlier_manifest(output)
    with contextlib.closing(_open_source(job, output, earlier)) as source:
        failed = _answer_source(job, source, output, earlier)

    if failed:
        message = f"microengine: {failed} of the records in {output.path} hold an error"
        print(message, file=sys.stderr)
        return 1
    return 0


def _refuse_to_overwrite(job: Job, output: Output) -> None:
    is_the_input = job.input.exists() and output.path.samefile(job.input)
    if output.has_content and (not job.resume or is_the_input):
        message = f"{output.path} exists: give --resume to go on with it, or name a new file"
        raise InvalidInputError(message, "output")


def _earlier_manifest(output: Output) -> Manifest | None:
    """Returns None if there is nothing to go on with, whatever an older job has left behind."""
    path = manifest_path(output)
    if path is None or not output.has_answers():
        return None
    return load_manifest(path)


def _open_source(job: Job, output: Output, earlier: Manifest | None) -> InputFile:
    form = job.input_format
    if form == "auto" and earlier and earlier.input_format_was_guessed:
        form = earlier.input_format  # the file may have another name by now
    template = None if job.prompt_template is None else PromptTemplate(job.prompt_template)
    return InputFile(job.input, form, output.conventions().guess_form, template)


def _answer_source(job: Job, source: InputFile, output: Output, earlier: Manifest | None) -> int:
    """Returns how many of the output's lines hold an error. A refusal leaves the file as it was."""
    if earlier:
        earlier.check_input_format(source.form)
    source.scan()
    earlier_input = earlier.input if earlier else None
    records = source.records(earlier_input)
    progress = output.skip_answered(records)
    if earlier_input:
        source.check_starts_with(earlier_input)

    options = describe_options(job.config, job.sampling, job.chat)
    if earlier:
        earlier.check_options(options)
        earlier.check_model(describe_model(job.config))
    elif progress.answered:
        log.warning("%s has no manifest, so its model and options are not checked", output.path)

    with contextlib.closing(ServingEngine(job.config)) as engine:
        if path := manifest_path(output):
            # A new model is described only now, so that a refused one is never downloaded.
            manifest = Manifest(
                version=VERSION,
                model=earlier.model if earlier else describe_model(job.config),
                options=options,
                input_format=source.form,
                input_format_was_guessed=job.input_format == "auto",
                input=source.contents or earlier_input,
            )
            save_manifest(manifest, path)
        output.drop_torn_line(progress)

        answerer = Answerer(engine, job.sampling, output.conventions(), chat=job.chat)
        numbered = enumerate(records, start=progress.answered)
        window = _RECORDS_PER_SEQUENCE * engine.config.max_num_seqs
        total = source.contents.num_records if source.contents else None
        with tqdm(total=total, initial=progress.answered, unit="prompt", disable=None) as bar:
            failed = asyncio.run(_answer_all(answerer, numbered, window, output, bar))

    source.check_unchanged()
    _log_summary(answerer, progress.answered, progress.failed + failed)
    return progress.failed + failed


def _log_summary(answerer: Answerer, num_earlier: int, num_failed: int) -> None:
    summary = f"records: {num_earlier + answerer.num_records}"
    if num_earlier:
        summary += f" ({num_earlier} from earlier runs)"
    reasons = ", ".join(f"{name} {count}" for name, count in answerer.finish_reasons.most_common())
    log.info("%s; failed: %d; new replies by finish reason: %s", summary, num_failed, reasons or 0)
    if count := answerer.num_cut_structures:
        log.warning(
            "warning: %d structured replies were cut short, and so are not valid: raise max_tokens",
            count,
        )


async def _answer_all(
    answerer: Answerer,
    records: Iterator[tuple[int, Record]],
    window: int,
    output: Output,
    bar: "tqdm[Any]",
) -> int:
    """Writes the lines in order, with `window` records in progress. Returns how many failed."""
    pending: deque[asyncio.Task[Json]] = deque()
    failed = 0
    while True:
        for index, record in itertools.islice(records, window - len(pending)):
            pending.append(asyncio.create_task(answerer.answer(record, index)))
        if not pending:
            return failed

        result = await pending.popleft()
        output.write(result)
        if result["error"]:
            failed += 1
            bar.write(f"line {result['line']}: {result['error']['message']}", sys.stderr)
        bar.update()
