"""The ``packhorse`` command. A mistake is one line on standard error and a non-zero exit."""

import sys
import warnings
from typing import Annotated

import typer

import packhorse
from packhorse.cli import audit, cache, data, demo, inspect, prepare, report
from packhorse.cli.output import complain

app = typer.Typer(
    help="Turn files into training batches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(inspect.inspect)
app.command()(audit.audit)
app.command()(report.report)
app.command()(data.load)
app.command()(prepare.prepare)
app.add_typer(cache.app, name="cache")
app.command()(demo.demo)


def _version(asked: bool) -> None:
    if asked:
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
    warnings.showwarning = lambda message, *_, **__: complain("warning", message)
    try:
        sys.exit(app(prog_name="packhorse", standalone_mode=False))
    except packhorse.PackhorseError as error:
        complain("error", error)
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
            complain("error", error.format_message())
        sys.exit(2)
