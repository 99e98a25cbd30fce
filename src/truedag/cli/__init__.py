"""The `truedag` command: a thin interface that computes only through `api`."""

import errno
import io
import os
import signal
import sys
import threading
from typing import Annotated, NoReturn

import typer

from truedag.cli import data, explore, models, studies
from truedag.cli.option_groups import expand_option_groups
from truedag.errors import TruedagError, escape_control_characters
from truedag.version import VERSION

_INTERRUPTED, _CLOSED_PIPE, _TERMINATED = 130, 141, 143  # as a shell reports these signals

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    studies.analyze,
    models.sample,
    models.draw,
    models.adjust,
    studies.sweep,
    studies.power,
    data.fit,
    data.test,
    data.calibrate,
    explore.explore,
    models.examples,
    models.convert,
    models.schema,
):
    app.command()(expand_option_groups(_command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"truedag {VERSION}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Simulate a causal model, and see which analysis recovers the true effect.

    Start with: truedag analyze collider

    Exit status: 0; 1 when --strict or --check finds a fault; 2 for bad input.
    """


def main(arguments: list[str] | None = None) -> None:
    """Run the command with `arguments`, by default those of the process, and exit."""
    if sys.stdout is None:  # closed by the caller: a write must fail, not vanish
        unwritable = io.FileIO(os.open(os.devnull, os.O_RDONLY), "w")
        sys.stdout = io.TextIOWrapper(unwritable, write_through=True)
    if threading.current_thread() is threading.main_thread():
        # An exception unwinds the stack, which removes temporary files.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        try:
            app(arguments, prog_name="truedag")
        finally:
            print(end="", flush=True)  # flush while an error can still be reported
    except TruedagError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("error: there is not enough memory. Lower n or --workers.", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        _exit_without_flushing(_CLOSED_PIPE)
    except OSError as error:  # such as a full disk behind standard output
        message = "standard output is closed" if error.errno == errno.EBADF else str(error)
        print(f"error: {escape_control_characters(message)}", file=sys.stderr)
        _exit_without_flushing(2)
    except (SystemExit, RuntimeError) as exception:
        # Ctrl-C inside a threading lock surfaces as a RuntimeError.
        # `os._exit`, because a normal exit would wait for the workers' batches.
        if exception.args == (_INTERRUPTED,) or isinstance(
            exception.__context__, KeyboardInterrupt
        ):
            os._exit(_INTERRUPTED)
        if (_TERMINATED,) in (exception.args, getattr(exception.__context__, "args", ())):
            os._exit(_TERMINATED)
        if isinstance(exception.__context__, BrokenPipeError):  # Typer and rich exit with 1
            _exit_without_flushing(_CLOSED_PIPE)
        raise


def _exit_without_flushing(status: int) -> NoReturn:
    """Exit with `status`. Python would otherwise retry the failed write, and print an error."""
    sys.stdout = io.StringIO()
    sys.exit(status)
