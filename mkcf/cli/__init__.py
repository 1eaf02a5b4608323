"""The command line. A command imports its job only when it runs, so that --help is quick."""

import atexit
import gc
import signal
import sys
from typing import Annotated

import typer

from mkcf.cli import build_kernels, cluster, evaluate, export, inspect, predict, report
from mkcf.cli.console import say
from mkcf.errors import MkcfError, UsageError
from mkcf.memory import tune_allocator
from mkcf.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Add --debug to any command to see the traceback of an error.",
)
app.command()(build_kernels.build_kernels)
app.command()(cluster.cluster)
app.command()(evaluate.evaluate)
app.command()(inspect.inspect)
app.command()(predict.predict)
app.command()(report.report)
app.command()(export.export)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"mkcf {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Cluster data whose kernels do not fit in memory.

    \b
      mkcf build-kernels data.zarr
      mkcf cluster -k 10
    """


def main() -> None:
    tune_allocator()
    gc.set_threshold(30_000)  # the imports make many objects, and no garbage
    atexit.register(gc.freeze)  # nor need the exit look through them
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwind, as on Ctrl-C
    arguments = [word for word in sys.argv[1:] if word != "--debug"]
    try:
        app(arguments, prog_name="mkcf")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if "--debug" in sys.argv:
            raise
        unforeseen = f"{error!r}. Add --debug to see where this came from."
        say(f"Error: {error if isinstance(error, MkcfError) else unforeseen}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
