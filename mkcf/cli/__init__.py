"""The command line. A command imports its job only when it runs, so that --help is quick."""

import click

from mkcf.cli import commands
from mkcf.cli.process import run
from mkcf.version import __version__


class _InOrder(click.Group):
    """Lists the commands in the order of their use, and not by the alphabet."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrder,
    commands=commands.ALL,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Add --debug to any command to see the traceback of an error.",
)
@click.version_option(__version__, message="mkcf %(version)s")
def app() -> None:
    """Cluster data whose kernels do not fit in memory.

    \b
      mkcf build-kernels data.zarr
      mkcf cluster -k 10
    """


def main() -> None:
    run(app)
