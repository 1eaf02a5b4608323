"""Whether a file that is in an output's way may be replaced."""

import os
from collections.abc import Iterable
from pathlib import Path

from mkcf.errors import InputError
from mkcf.io import results, specs


def require_apart(output: Path, inputs: Iterable[object]) -> None:
    """Refuse an output that is one of the inputs, or the labels of a result."""
    names = (os.fspath(one) for one in inputs if isinstance(one, str | os.PathLike))
    files = (specs.split(name)[0] for name in names if not specs.is_url(name))
    if output.exists() and any(Path(file).exists() and output.samefile(file) for file in files):
        raise InputError(f"{output} is an input, and mkcf never changes one. Give -o another name.")
    if (real := output.resolve()).name == "labels.tsv" and results.is_result(real.parent):
        raise InputError(f"{output} belongs to a result. Give -o another name.")


def starts_with(path: Path, text: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(text)) == text.encode()
