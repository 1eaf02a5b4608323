"""The command line. A command imports its job only when it runs, so that --help is quick."""

from typing import Annotated

import typer

from mkcf.cli import commands
from mkcf.cli.process import run
from mkcf.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Add --debug to any command to see the traceback of an error.",
)
app.command()(commands.build_kernels)
app.command()(commands.cluster)
app.command()(commands.evaluate)
app.command()(commands.inspect)
app.command()(commands.predict)
app.command()(commands.markers)
app.command()(commands.report)
app.command()(commands.export)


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
    run(app)
