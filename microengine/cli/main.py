"""The `microengine` command."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..bench.load import LoadOptions, load
from ..config import EngineConfig, Options, pick, reject_unknown
from ..errors import InvalidInputError
from ..sampling.params import SamplingParams
from ..server.options import ServeOptions
from .bench import BenchOptions, SamplerBenchOptions, sampler, throughput
from .chat import ChatCommandOptions, chat
from .doctor import DoctorOptions, doctor
from .flags import add_flags, read_config
from .generate import GenerateOptions, generate
from .serve import serve


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise InvalidInputError(f"{message} (see `{self.prog} --help`)")


def _add_command(
    commands: Any, name: str, run: Callable[[dict[str, Any]], int], **groups: type[Options]
) -> None:
    usage = "%(prog)s [MODEL] [options]" if "engine" in groups else "%(prog)s [options]"
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__, usage=usage)
    if "engine" in groups:
        parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="a TOML file of these options; flags override it",
    )
    for title, options in groups.items():
        add_flags(parser, f"{title} options", options)
    parser.set_defaults(run=run, structs=list(groups.values()))


def _parser() -> _Parser:
    parser = _Parser(prog="microengine", description="A small LLM inference engine.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_command(commands, "serve", serve, server=ServeOptions, engine=EngineConfig)
    _add_command(
        commands,
        "generate",
        generate,
        input=GenerateOptions,
        sampling=SamplingParams,
        engine=EngineConfig,
    )
    _add_command(
        commands,
        "chat",
        chat,
        chat=ChatCommandOptions,
        sampling=SamplingParams,
        engine=EngineConfig,
    )
    _add_command(commands, "doctor", doctor, doctor=DoctorOptions)
    bench = commands.add_parser("bench", help="Measure the engine's speed.")
    kinds = bench.add_subparsers(required=True, metavar="KIND")
    _add_command(kinds, "throughput", throughput, benchmark=BenchOptions, engine=EngineConfig)
    _add_command(kinds, "sampler", sampler, benchmark=SamplerBenchOptions)
    _add_command(kinds, "serve", load, load=LoadOptions)
    return parser


def _run(argv: Sequence[str] | None) -> int:
    arguments, extras = _parser().parse_known_args(argv)
    names = [name for struct in arguments.structs for name in struct.__struct_fields__]
    flags = ["--config", *("--" + name.replace("_", "-") for name in names)]
    reject_unknown((extra.partition("=")[0] for extra in extras if extra.startswith("-")), flags)
    if extras:
        raise InvalidInputError(f"unexpected argument {extras[0]!r}")
    values = read_config(arguments.config, arguments.structs) if arguments.config else {}
    if getattr(arguments, "named_model", None) is not None:
        if "model" in arguments:
            raise InvalidInputError("give the model once, as MODEL or as --model")
        arguments.model = arguments.named_model
    for struct in arguments.structs:
        values |= pick(vars(arguments), struct)
        struct(**pick(values, struct))  # refuses a bad value before the model is loaded
    if (
        values.get("tensor_parallel_size", 1) > 1
    ):  # before a second rank takes the port or the output file
        from ..distributed.roles import follow_under_torchrun

        follow_under_torchrun(EngineConfig(**pick(values, EngineConfig)))
    status: int = arguments.run(values)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    log = logging.getLogger("microengine")
    handler, level = logging.StreamHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return _run(argv)
    except InvalidInputError as error:
        print(f"microengine: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has gone; without this, the flush at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
