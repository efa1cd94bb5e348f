"""Parses the command line, runs the command that it names, and sets the exit status."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

from msgspec import Meta

from ..bench.traffic import LoadOptions
from ..config import EngineConfig
from ..core.sampling.params import SamplingParams
from ..errors import InvalidInputError
from ..options import Options, pick, reject_unknown
from ..server.options import ServeOptions
from .bench import (
    SamplerBenchOptions,
    ThroughputOptions,
    bench_sampler,
    bench_serve,
    bench_throughput,
)
from .chat import ChatCommandOptions, chat
from .console import print_error
from .doctor import DoctorOptions, doctor
from .flags import add_flags, check_values, flag_of, option_names, read_config
from .generate import GenerateOptions, generate
from .serve import serve
from .spellings import respell
from .tune import TuneOptions, tune

# A command takes the options that were given, by name, and returns the exit status.
Command = Callable[[dict[str, Any]], int]

_EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130  # as a shell reports SIGINT
_EXIT_BROKEN_PIPE = 141  # as a shell reports SIGPIPE
_EXIT_TERMINATED = 143  # as a shell reports SIGTERM


class LogOptions(Options, frozen=True, kw_only=True):
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="the least that is logged")
    ] = "info"


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises its errors, so that they print like all other bad input."""

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise InvalidInputError(f"{message} (see `{self.prog} --help`)")


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of all commands. It sets `run` and `structs` for the one that is named."""
    parser = _Parser(prog="microengine", description="A small LLM inference engine.")
    version = f"microengine {metadata.version('microengine')}"
    parser.add_argument("--version", action="version", version=version)
    generation: dict[str, type[Options]] = {"sampling": SamplingParams, "engine": EngineConfig}

    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_command(commands, "serve", serve, server=ServeOptions, engine=EngineConfig)
    _add_command(commands, "generate", generate, input=GenerateOptions, **generation)
    _add_command(commands, "chat", chat, chat=ChatCommandOptions, **generation)
    _add_command(commands, "doctor", doctor, doctor=DoctorOptions)
    _add_command(commands, "tune", tune, tuning=TuneOptions, engine=EngineConfig)

    bench = commands.add_parser("bench", help="Measure the engine's speed.")
    kinds = bench.add_subparsers(required=True, metavar="KIND")
    _add_command(
        kinds, "throughput", bench_throughput, benchmark=ThroughputOptions, engine=EngineConfig
    )
    _add_command(kinds, "sampler", bench_sampler, benchmark=SamplerBenchOptions)
    _add_command(kinds, "serve", bench_serve, load=LoadOptions)
    return parser


def _add_command(
    commands: "argparse._SubParsersAction[_Parser]",
    name: str,
    run: Command,
    **groups: type[Options],
) -> None:
    """Adds a command, whose help is `run`'s docstring. Each keyword titles a group of flags."""
    parser = commands.add_parser(
        name, help=run.__doc__, description=run.__doc__, usage="%(prog)s [options]"
    )
    groups["log"] = LogOptions
    parser.set_defaults(run=run, structs=list(groups.values()), named_model=None)

    if "engine" in groups:
        parser.usage = "%(prog)s [MODEL] [options]"
        parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="a TOML file of these options; flags override it",
    )
    for title, options in groups.items():
        add_flags(parser, f"{title} options", options)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Unlike `parse_args`, it takes other engines' spellings, and suggests a flag for a slip."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0].startswith("-") and words[0] not in ("-h", "--help", "--version"):
        raise InvalidInputError(f"name a command first, as in: microengine serve {words[0]} ...")
    parser = build_parser()
    num_commands = 2 if words[:1] == ["bench"] else 1
    structs = parser.parse_args(words[:num_commands]).structs
    known_flags = ["--config", *map(flag_of, option_names(structs))]

    notes: list[str] = []
    words[num_commands:] = respell(words[num_commands:], known_flags, notes)
    arguments, extras = parser.parse_known_args(words)
    for note in notes:
        print(f"microengine: note: {note}", file=sys.stderr)

    extra_flags = [extra.partition("=")[0] for extra in extras if extra.startswith("-")]
    for flag in {*extra_flags} & {*map(flag_of, option_names([SamplingParams]))}:
        if arguments.run is serve:
            raise InvalidInputError(f"{flag} is no flag of the server: send it with each call")
    reject_unknown(extra_flags, known_flags)
    if extras:
        raise InvalidInputError(f"unexpected argument {extras[0]!r}")
    return arguments


def _given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the config file's options, overridden by the flags."""
    values: dict[str, Any] = {}
    if arguments.config:
        values = read_config(arguments.config, arguments.structs)
    for struct in arguments.structs:
        values |= pick(vars(arguments), struct)

    if arguments.named_model is not None:
        if "model" in arguments:
            raise InvalidInputError("give the model once, as MODEL or as --model")
        values["model"] = arguments.named_model
    return values


def _run(argv: Sequence[str] | None) -> int:
    arguments = _parse(argv)
    values = _given_options(arguments)
    check_values(values, arguments.structs)  # before the model is loaded
    logging.getLogger("microengine").setLevel(values.pop("log_level", "info").upper())
    if values.get("lora_modules") and arguments.run not in (serve, generate):
        message = "only serve and generate take --lora-modules: give the adapter as the model"
        raise InvalidInputError(message, "lora_modules")

    if values.get("tensor_parallel_size", 1) > 1:
        from ..distributed.launch import follow_under_torchrun

        # The other ranks stop here, before one of them takes the port or the output file.
        follow_under_torchrun(EngineConfig(**pick(values, EngineConfig)))

    if values.get("prefix_cache_dir"):  # so that the engine is closed, and finishes its writes
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(_EXIT_TERMINATED))

    command: Command = arguments.run
    return command(values)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `microengine` command, and returns its exit status."""
    log = logging.getLogger("microengine")
    previous_level = log.level
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)

    try:
        return _run(argv)
    except InvalidInputError as error:
        print_error(error)
        return _EXIT_BAD_INPUT
    except MemoryError:
        print_error(InvalidInputError("there is not enough memory for this model and input"))
        return _EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader has gone. Without this, the flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
