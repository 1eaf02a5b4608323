"""A result folder, as docs/formats.md specifies it."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from mkcf.errors import InputError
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
ENTRIES = ("run.json", "labels.tsv", "trace.tsv", "factors.zarr")
FILES = rf"labels\.tsv|trace\.tsv|run\.json|factors\.zarr/{archive.FILES}"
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
            return read_table(self.path / "trace.tsv")


def is_result(path: Path) -> bool:
    return _run(path).get("format") == KIND


def result_folder(path: Path) -> OutputFolder:
    return OutputFolder(path, KIND, ENTRIES, lambda at: ENTRIES if is_result(at) else (), FILES)


def writing_memory(store: Store) -> int:
    """Peak bytes of writing a result, beyond the result itself."""
    return store.id_block_memory() + 4 * archive.CHUNK_BYTES


def write_result(path: Path, result: Result, store: Store) -> None:
    with result_folder(path).filling() as staged:
        fill_result_folder(staged, result, store)


def fill_result_folder(folder: Path, result: Result, store: Store) -> None:
    folder.mkdir(exist_ok=True)
    with (folder / "labels.tsv").open("w", encoding="utf-8") as file:
        file.writelines(labels_table(result, store))
    (folder / "trace.tsv").write_text(table(result.trace), "utf-8")
    factors = ArchiveWriter(folder / "factors.zarr")
    for name, array in held_arrays(result).items():
        if array.dtype.kind in "biuf":
            stored = factors.create(name, array.shape, array.dtype)
            for rows in spans(array.shape[0], stored.chunks[0]):
                stored[rows] = dense(array[rows])
        else:
            factors.put_texts(name, array)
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


def label_lines(ids: Iterable[str], labels: NDArray[Any], confidence: NDArray[Any]) -> str:
    rows = zip(ids, labels.tolist(), confidence.tolist(), strict=True)
    return "".join(
        f"{name if name.isalnum() else escape(name)}\t{label}\t{certainty:.4f}\n"
        for name, label, certainty in rows
    )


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
