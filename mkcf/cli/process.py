"""The process around a command: its streams, its signals, its errors and its exit code."""

import atexit
import gc
import os
import signal
import sys

import click

from mkcf.cli.console import say
from mkcf.errors import MkcfError, UsageError
from mkcf.memory import tune_allocator

_LIMITS = "A limit such as ulimit -v or -u may be too low: raise it, or use fewer --threads."


def run(app: click.Group) -> None:
    _reopen_closed_streams()
    tune_allocator()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its own threads would only spin.
    gc.set_threshold(30_000)  # the imports make many objects, and no garbage
    atexit.register(gc.freeze)  # nor need the exit look through them
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwind, as on Ctrl-C
    arguments = [word for word in sys.argv[1:] if word != "--debug"]
    try:
        # Click's own main function would take Ctrl-C for an ordinary failure.
        with app.make_context("mkcf", arguments) as context:
            app.invoke(context)
    except click.exceptions.Exit as stop:
        sys.exit(stop.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if "--debug" in sys.argv:
            raise
        say(f"Error: {_explain(error)}")
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _reopen_closed_streams() -> None:
    """Or the next file to be opened would take a closed stream's number, and receive its text.

    A closed stdout is reopened for reading only, so that data sent there is still an error.
    """
    for name, flags, mode in (
        ("stdin", os.O_RDONLY, "r"),
        ("stdout", os.O_RDONLY, "w"),
        ("stderr", os.O_WRONLY, "w"),
    ):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))


def _explain(error: Exception) -> str:
    cause: BaseException | None = error
    while cause:  # a reader may have taken the system's refusal for a fault of its file
        if isinstance(cause, RuntimeError) and "start new thread" in str(cause):
            return f"The system would not start a thread. {_LIMITS}"
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, MkcfError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"The system would not give more memory. Use a lower --max-memory. {_LIMITS}"
    if isinstance(error, ImportError | OSError) and "map segment" in str(error):
        return f"The system would not give the address space to load a library. {_LIMITS}"
    if isinstance(error, OSError):
        return f"{error.filename or 'The system says'}: {error.strerror or error}."
    return f"{error!r}. Add --debug to see where this came from."
