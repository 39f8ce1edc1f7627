"""The ``packhorse`` command. A mistake is one line on standard error and a non-zero exit."""

import atexit
import gc
import importlib
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import packhorse
from packhorse.cli.output import print_problem

_COMMANDS = ("inspect", "audit", "report", "load", "prepare", "demo", "cache")
"""Each is the function, or the group, of that name in the module of that name."""


class _Commands(TyperGroup):
    """The group of all commands, which imports one and builds its options only if it is asked for."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        # A misspelled name is compared with all the others.
        for name in [cmd_name] if cmd_name in _COMMANDS else _COMMANDS:
            if name not in self.commands:
                self.add_command(_import_command(name), name)
        return self.commands.get(cmd_name)


def _import_command(name: str) -> Any:
    command = getattr(importlib.import_module(f"packhorse.cli.{name}"), name)
    if isinstance(command, typer.Typer):
        return typer.main.get_command(command)
    alone = typer.Typer(add_completion=False, rich_markup_mode=None)
    alone.command()(command)
    return typer.main.get_command(alone)


app = typer.Typer(
    cls=_Commands,
    help="Turn files into training batches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _version(given: bool) -> None:
    if given:
        print(f"packhorse {packhorse.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A terminal may lack the script of a file's name.
            stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: print_problem("warning", message)
    # Importing Numba and Arrow makes many objects and no garbage. Searching them for some, as they are
    # made and again at the exit, would be a quarter of a short command's time.
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        sys.exit(app(prog_name="packhorse", standalone_mode=False))
    except packhorse.PackhorseError as error:
        print_problem("error", error)
        sys.exit(1)
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        # Typer's usage errors have had different homes, and are known by what they offer.
        if not hasattr(error, "format_message"):
            raise
        if type(error).__name__ == "NoArgsIsHelpError":
            print(error.format_message())
        else:
            print_problem("error", error.format_message())
        sys.exit(2)
    finally:
        gc.set_threshold(*thresholds)
