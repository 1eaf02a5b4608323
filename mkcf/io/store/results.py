"""A result folder, as docs/formats.md specifies it."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io import specs
from mkcf.io.ids import escape
from mkcf.io.store import archive
from mkcf.io.store.archive import Archive, ArchiveWriter
from mkcf.io.store.atomic import OutputFolder, Unreplaced
from mkcf.io.store.store import Store
from mkcf.result import Result, dense, held_arrays
from mkcf.spans import spans

KIND = "mkcf result"
FACTORS_KIND = "mkcf factors"
FORMAT_VERSION = 1
TABLES = ("labels.tsv", "levels.tsv", "clusters.tsv", "trace.tsv")
ENTRIES = ("run.json", *TABLES, "factors.zarr")
FILES = rf"(?:labels|levels|clusters|trace)\.tsv|run\.json|factors\.zarr/{archive.FILES}"
WIDEST_DENSE = 2048  # A sparse factor with more columns is stored as the three arrays of CSR.
REMEDY = "Run mkcf cluster again."

LABELS_HEADER = "id\tcluster\tconfidence\n"
LINES_AT_ONCE = 256


class ResultFolder:
    """A result on disk. Nothing large is read until it is asked for."""

    def __init__(self, path: Path) -> None:
        self.path, self._unreplaced = path, Unreplaced(path / "run.json")
        with self._unreplaced:
            self.run = _run(path)
        if self.run.get("format") != KIND:
            cause = "has no run.json of mkcf's" if path.exists() else "does not exist"
            raise InputError(f"{path} {cause}. Give a folder that mkcf cluster wrote.")
        archive.require_version(path, self.run.get("format_version"), FORMAT_VERSION, REMEDY)

    def factors(self) -> Archive:
        with self._unreplaced:
            return Archive(self.path / "factors.zarr", FACTORS_KIND, FORMAT_VERSION, REMEDY)

    def trace(self) -> dict[str, list[float]]:
        with self._unreplaced:
            return {} if "threshold" in self.run else read_table(self.path / "trace.tsv")


def is_result(path: Path) -> bool:
    return _run(path).get("format") == KIND


def result_folder(path: Path) -> OutputFolder:
    def earlier(folder: Path) -> Sequence[str]:
        """Beside a result from before 0.3.0, a file with one of the newer names is the user's."""
        newer = () if "levels" in _run(folder) else ("levels.tsv", "clusters.tsv")
        return [name for name in ENTRIES if name not in newer] if is_result(folder) else ()

    return OutputFolder(path, KIND, ENTRIES, earlier, FILES)


def writing_memory(store: Store) -> int:
    """Peak bytes of writing a result, beyond the result itself."""
    return store.id_block_memory() + 4 * archive.CHUNK_BYTES


def write_result(path: Path, result: Result, store: Store) -> None:
    with result_folder(path).filling() as staged:
        fill_result_folder(staged, result, store)


def fill_result_folder(folder: Path, result: Result, store: Store) -> None:
    folder.mkdir(exist_ok=True)
    tables = {
        "labels.tsv": labels_table(result, store),
        "clusters.tsv": _clusters_table(result),
        "levels.tsv": _levels_table(result, store) if result.levels else None,
        "trace.tsv": [table(result.trace)] if result.trace else None,
    }
    for name, lines in tables.items():
        if lines:
            with (folder / name).open("w", encoding="utf-8") as file:
                file.writelines(lines)
    factors = ArchiveWriter(folder / "factors.zarr")
    for name, array in held_arrays(result).items():
        if array.dtype.kind not in "biuf":
            factors.put_texts(name, array)
        elif not isinstance(array, np.ndarray) and array.shape[1] > WIDEST_DENSE:
            for part in ("data", "indices", "indptr"):
                factors.put(f"{name}/{part}", getattr(array, part))
        else:
            height = max(1, archive.CHUNK_BYTES // (8 * math.prod(array.shape[1:])))
            for rows in spans(max(1, array.shape[0]), height):
                factors.append(name, dense(array[rows]), array.shape[0])
            factors.end(name)
    factors.seal({"format": FACTORS_KIND, "format_version": FORMAT_VERSION})
    run = {"format": KIND, "format_version": FORMAT_VERSION} | result.run
    (folder / "run.json").write_text(json.dumps(run, indent=2, allow_nan=False) + "\n", "utf-8")


def labels_table(result: Result, store: Store) -> Iterator[str]:
    """labels.tsv, a few lines at a time, since ids may be long."""
    yield LABELS_HEADER
    for rows, ids in store.id_blocks():
        labels, confidence = result.labels[rows], result.confidence[rows]
        for lines in spans(len(ids), LINES_AT_ONCE):
            yield label_lines(ids[lines], labels[lines], confidence[lines])
        del ids


def _levels_table(result: Result, store: Store) -> Iterator[str]:
    yield "\t".join(["id", *result.levels]) + "\n"
    line = "%s" + "\t%d" * len(result.levels) + "\n"
    for rows, ids in store.id_blocks():
        columns = (labels[rows].tolist() for labels in result.levels.values())
        yield from map(line.__mod__, zip(map(_cell, ids), *columns, strict=True))


def _clusters_table(result: Result) -> Iterator[str]:
    yield "\t".join(result.clusters) + "\n"
    for cluster, size, name, certainty in zip(*result.clusters.values(), strict=True):
        yield f"{cluster}\t{size}\t{_cell(name)}\t{certainty:.4f}\n"


def _cell(name: str) -> str:
    return name if name.isalnum() else escape(name)


def read_factor(factors: Archive, name: str, rows: slice, columns: int) -> NDArray[Any]:
    """Some rows of an array of factors.zarr, made dense if it is stored as CSR."""
    if name in factors:
        return factors.read(name, rows)
    first, last, _ = rows.indices(factors.array("labels").shape[0])
    indptr = factors.read(f"{name}/indptr", slice(first, last + 1))
    entries = slice(int(indptr[0]), int(indptr[-1]))
    block = np.zeros((last - first, columns), np.float32)
    own = np.repeat(np.arange(last - first), np.diff(indptr))
    block[own, factors.read(f"{name}/indices", entries)] = factors.read(f"{name}/data", entries)
    return block


def label_lines(ids: Iterable[str], labels: NDArray[Any], confidence: NDArray[Any]) -> str:
    rows = zip(ids, labels.tolist(), confidence.tolist(), strict=True)
    return "".join(f"{_cell(name)}\t{label}\t{certainty:.4f}\n" for name, label, certainty in rows)


def table(columns: Mapping[str, Sequence[Any]]) -> str:
    """Columns of numbers as TSV, at full precision."""
    rows = [columns.keys(), *zip(*columns.values(), strict=True)]
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def read_table(path: Path) -> dict[str, list[float]]:
    """The inverse of `table`."""
    try:
        header, *rows = (line.split("\t") for line in path.read_text("utf-8").splitlines())
        columns = zip(header, zip(*rows, strict=True), strict=True)
        return {name: list(map(float, cells)) for name, cells in columns}
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged. {REMEDY}") from error


def _run(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((path / "run.json").read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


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
    if real.name == "labels.tsv" and is_result(real.parent):
        raise InputError(f"{output} belongs to a result. Give -o another name.")


def starts_with(path: Path, text: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(text)) == text.encode()
