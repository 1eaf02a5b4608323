"""Finished work, opened again: a result with the store that it came from."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.store import sweeps
from mkcf.io.store.archive import Archive
from mkcf.io.store.results import ResultFolder, read_factor
from mkcf.io.store.store import Store, read_recipe
from mkcf.result import Result, dense, held_arrays
from mkcf.types import Indices, Labels


class Fitted:
    """A result, from a folder or from memory, and its store."""

    def __init__(self, result: Path | Result, store: Path | None) -> None:
        """`store` says where the store is now, if the result's own record may be out of date."""
        if isinstance(result, Result):
            self.name, self.run, folder = "The result", result.run, None
            self._arrays: dict[str, Any] | Archive = held_arrays(result)
            self._source: Result | ResultFolder = result
        elif sweeps.is_sweep(result):
            example = "".join(f", such as {member}" for member in sweeps.members(result)[:1])
            raise InputError(f"{result} is a sweep. Name one of the results in it{example}.")
        else:
            self._source = ResultFolder(result)
            self.name, self.run, folder = str(result), self._source.run, result
            self._arrays = self._source.factors()
        self.store = self._find_store(store, folder)
        self.samples: int = self.run["samples"]
        self.clusters: int = self.run["clusters"]
        self.recipes = tuple(map(read_recipe, self.run["kernels"]))
        self.weights = np.array([self.run["kernel_weights"][r.name] for r in self.recipes])

    def __contains__(self, name: str) -> bool:
        return name in self._arrays or f"{name}/data" in self._arrays

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        """The labels, the confidence or a factor."""
        if isinstance(self._arrays, dict):
            return dense(self._arrays[name][rows])
        return read_factor(self._arrays, name, rows, self.clusters)

    def trace(self) -> Mapping[str, Sequence[float]]:
        return self._source.trace if isinstance(self._source, Result) else self._source.trace()

    def levels(self) -> dict[str, Labels]:
        """From coarse to fine. Only the default SMKCF makes any."""
        return {name: self.read(f"levels/{name}") for name in self.run.get("levels", ())}

    def representatives(self) -> Indices | None:
        """The row of each cluster's most central member. Results before 0.3.0 have none."""
        return self.read("representatives") if "representatives" in self else None

    def _find_store(self, stated: Path | None, folder: Path | None) -> Store:
        record = self.run["store"]
        places = [Path(record["path"])]
        if folder and record["relative_path"]:
            places.insert(0, Path(os.path.normpath(folder.resolve() / record["relative_path"])))
        failure = None
        for place in [stated] if stated else filter(Path.exists, places):
            try:
                return self._own_store(place)
            except InputError as error:
                failure = failure or error
        raise failure or InputError(
            f"{self.name} needs its store, which is no longer at "
            f"{' or '.join(dict.fromkeys(map(str, places)))}. Say where it is with --store."
        )

    def _own_store(self, place: Path) -> Store:
        store = Store(place)
        if store.digest != self.run["store"]["digest"]:
            raise InputError(
                f"{self.name} was made from another store than the one now at {place}, which may "
                "have been rebuilt. Name the original with --store, or run mkcf cluster again."
            )
        return store
