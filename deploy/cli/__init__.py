"""The commands, one a module, and what they share: how errors become messages and exit statuses."""

import dataclasses
import functools
import inspect
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from pscluster import __version__
from pscluster.common.errors import InputError, JobFailed
from pscluster.worker.tools.terminal import plain, set_up_output


def _print_version(asked: bool) -> None:
    if asked:
        print(f"pscluster {__version__}")
        raise typer.Exit


VERSION = typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")


def _only_version(version: Annotated[bool, VERSION] = False) -> None:
    pass


def _spread(command: Callable[..., None]) -> Callable[..., None]:
    """Returns the command as Typer must see it: with the fields of each dataclass parameter in its place."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(parameter.annotation).parameters
        for name, parameter in own.items()
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
    }

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        for name, fields in groups.items():
            given[name] = own[name].annotation(**{field: given.pop(field) for field in fields})
        command(**given)

    flat = [field for name in own for field in groups.get(name, {name: own[name]}).values()]
    gather.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    return gather


class WithScriptArguments(TyperCommand):
    """A command whose parameter `args` gets the words after the first `--`, and no others."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        try:
            rest = super().parse_args(ctx, args[:end])
        except Exception as error:
            if type(error).__name__ != "NoSuchOption":  # Its module differs among Typer's versions.
                raise
            unknown: Any = error
            option = next((word for word in args if word.startswith(unknown.option_name)), "")
            close = [name for name in unknown.possibilities or () if name[:3] == option[:3]]
            like = f" Did you mean {' or '.join(close)}?" if close else ""
            raise InputError(
                f"there is no option {option.partition('=')[0] or unknown.option_name}.{like} "
                f"A script's own arguments go last, after `--`, as in `train.py -- {option} ...`"
            ) from None
        if stray := ctx.params["args"]:
            raise InputError(
                f"{stray[0]!r} is one argument too many. A script's own arguments go last, after `--`, "
                f"as in `train.py -- {shlex.join(stray)}`"
            )
        words = args[end + 1 :]
        needs_job = ctx.params.get("role", "coordinator") == "coordinator" and not ctx.params["module"]
        if words and needs_job and ctx.params["job"] is None:
            ctx.params["job"], *words = words  # As usual, `--` lets a job's name begin with a hyphen.
        if words:  # Typer's versions differ in what stands for no words, so that is left as it is.
            ctx.params["args"] = tuple(words)
        return rest


def run(
    command: Callable[..., None] | Mapping[str, Callable[..., None]],
    summary: str = "",
    parser: type[TyperCommand] = TyperCommand,
) -> None:
    """Runs one command; or one of several subcommands, which `summary` describes together."""
    set_up_output()
    settings = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    if isinstance(command, Mapping):
        app.callback(help=summary, context_settings=settings, no_args_is_help=True)(_only_version)
        for name, subcommand in command.items():
            app.command(name, context_settings=settings)(_spread(subcommand))
    else:
        app.command(cls=parser, context_settings=settings)(_spread(command))
    try:
        app()
    except (InputError, JobFailed) as error:
        print(f"{Path(sys.argv[0]).stem}: {plain(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # A closed pipe must not change the exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
