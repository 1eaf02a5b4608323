"""Whether a file that is in an output's way may be replaced."""

import os
from collections.abc import Iterable
from pathlib import Path

from mkcf.errors import InputError
from mkcf.io import specs
from mkcf.io.store import results


def require_apart(output: Path, inputs: Iterable[object]) -> None:
    """Refuse an output that is an input, lies inside one, or is the labels of a result."""
    names = (os.fspath(one) for one in inputs if isinstance(one, str | os.PathLike))
    files = (specs.split(name)[0] for name in names if not specs.is_url(name))
    real = output.resolve()
    taken = [place for place in (real, *real.parents) if place.exists()]
    for file in filter(Path.exists, map(Path, files)):
        if any(map(file.samefile, taken)):
            relation = "is" if real.exists() and file.samefile(real) else "lies inside"
            raise InputError(
                f"{output} {relation} an input, and mkcf never changes one. Give -o another name."
            )
    if real.name == "labels.tsv" and results.is_result(real.parent):
        raise InputError(f"{output} belongs to a result. Give -o another name.")


def starts_with(path: Path, text: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(text)) == text.encode()
