"""The store of sparse kernels, as docs/formats.md specifies it."""

import hashlib
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.catalog import Links, Ranking, Recipe
from mkcf.errors import InputError
from mkcf.io.dataset.views import Assembly
from mkcf.io.ids import Groups, Texts
from mkcf.io.scratch import ScratchRows
from mkcf.io.sources.dense import Dense
from mkcf.io.sources.protocol import Input, Source, SparseSource
from mkcf.io.sources.sparse import Compressed
from mkcf.io.store import archive
from mkcf.io.store.archive import Archive, ArchiveWriter, Manifest
from mkcf.io.store.atomic import OutputFolder
from mkcf.io.store.checkpoints import unfinished_command
from mkcf.presets import PRESETS
from mkcf.spans import spans, with_spans
from mkcf.types import Arrays, Block, Indices, Mask

KIND = "mkcf store"
FORMAT_VERSION = 3
ENTRIES = (
    "zarr.json",
    "ids",
    "members",
    "batches",
    "origins",
    "rankings",
    "patterns",
    "kernels",
    "views",
)

# Some rows of a kernel: an `indptr` that starts at 0, `indices`, `data` and `degree`.
KernelRows = TypeVar("KernelRows", bound=tuple[NDArray[Any], ...])


@dataclass(frozen=True)
class StoredKernel:
    recipe: Recipe
    pattern: int
    entries: int
    isolated: int  # samples that its array has, but that have no edge


@dataclass(frozen=True)
class View:
    """One array of features."""

    name: str
    features: int
    sparse: bool
    kept: bool  # whether the store holds a copy
    settings: Manifest  # how it is scaled and searched; its arrays are `Store.view_arrays`


class Store(Archive):
    def __init__(self, path: Path) -> None:
        if not path.exists():
            command = unfinished_command(path)
            if command:
                raise InputError(f"{path} is not finished. To finish it, run: {command}")
            raise InputError(
                f"{path} does not exist. Make it with: "
                f"mkcf build-kernels INPUT -o {shlex.quote(str(path))}"
            )
        remedy = "Build it again with mkcf build-kernels --force."
        if not archive.is_archive(path, KIND):
            remedy = "mkcf build-kernels makes a store from kernels or features."
        super().__init__(path, KIND, FORMAT_VERSION, remedy)
        manifest = self.manifest
        self.digest: str = manifest["digest"]
        self.samples: int = manifest["samples"]
        self.neighbors: int = manifest["neighbors"]
        self.key: str = manifest["key"]
        self.format_version: int = manifest["format_version"]
        self.provenance: Manifest = manifest["provenance"]
        self.command: str = self.provenance["command"]
        self.preset = PRESETS[self.provenance["options"]["preset"]]
        self.has_ids = "ids" in self
        self.rankings = tuple(Ranking(**ranking) for ranking in manifest["rankings"])
        self.views = tuple(View(**view) for view in manifest["views"])
        self.kernels = tuple(
            StoredKernel(**kernel | {"recipe": read_recipe(kernel["recipe"])})
            for kernel in manifest["kernels"]
        )

    def ids(self, rows: slice = slice(None)) -> list[str]:
        if self.has_ids:
            return list(self.read("ids", rows).tolist())
        return list(map(str, range(self.samples)[rows]))

    def id_blocks(self) -> Iterator[tuple[slice, list[str]]]:
        """The ids with their rows, a chunk at a time."""
        blocks = self.chunk_rows("ids") if self.has_ids else spans(self.samples, archive.TEXT_ROWS)
        return ((rows, self.ids(rows)) for rows in blocks)

    def ids_of(self, rows: Indices) -> list[str]:
        """The ids of scattered rows."""
        if not self.has_ids:
            return list(map(str, rows.tolist()))
        found = [""] * len(rows)
        for span, ids in self.id_blocks():
            for place in np.flatnonzero((rows >= span.start) & (rows < span.stop)).tolist():
                found[place] = ids[rows[place] - span.start]
        return found

    def all_ids(self) -> Texts:
        """The ids, in little memory however long they are."""
        return Texts(name for _, ids in self.id_blocks() for name in ids)

    def id_block_memory(self) -> int:
        """Peak bytes while one of `id_blocks` is read."""
        return archive.TEXT_COPIES * max(self.text_sizes("ids"), default=0)

    def ids_memory(self) -> int:
        """Bytes that all the ids take as a list."""
        return sum(self.text_sizes("ids"))

    def names_memory(self, view: int) -> int:
        """Peak bytes of `feature_names`."""
        return archive.TEXT_COPIES * sum(self.text_sizes(f"views/{view}/names"))

    def ranking_arrays(self, ranking: int, rows: slice = slice(None)) -> tuple[NDArray[Any], ...]:
        """Indices, values and the diagonal."""
        names = "indices", "values", "diagonal"
        return tuple(self.read(f"rankings/{ranking}/{name}", rows) for name in names)

    def list_width(self, ranking: int) -> int:
        """`neighbors`, or more where a sparse input has edges that tie with the last of those."""
        return int(self.manifest["arrays"][f"rankings/{ranking}/indices"]["shape"][1])

    def links(self, ranking: int, every_pair: bool = False) -> Links | None:
        """The best spanning forest of the related pairs, from its best edge to its worst.

        With `every_pair` it is that of all the pairs that have a value, which gives single linkage
        at any threshold. Stores before format 3 have none, nor have rankings by dot product.
        """
        prefix = f"rankings/{ranking}/links"
        if f"{prefix}/values" not in self:
            return None
        links = Links(*(self.read(f"{prefix}/{name}") for name in Links._fields))
        return links if every_pair else links.take(self.read(f"{prefix}/related"))

    def pattern_arrays(self, pattern: int) -> tuple[NDArray[Any], ...]:
        return tuple(self.read(f"patterns/{pattern}/{name}") for name in ("indptr", "indices"))

    def kernel_arrays(self, kernel: int) -> tuple[NDArray[Any], ...]:
        return tuple(self.read(f"kernels/{kernel}/{name}") for name in ("data", "degree"))

    def kernel_readers(self, kernel: int) -> list[Callable[[slice], NDArray[Any]]]:
        """For each of a kernel's pattern arrays and its own, a function that reads a part."""
        pattern, own = f"patterns/{self.kernels[kernel].pattern}", f"kernels/{kernel}"
        names = f"{pattern}/indptr", f"{pattern}/indices", f"{own}/data", f"{own}/degree"
        return [partial(self.read, name) for name in names]

    def view_arrays(self, view: int) -> Arrays:
        return self._arrays_below(f"views/{view}/fitted/")

    def ranking_fitted(self, ranking: int) -> Arrays:
        """What the ranking's search fitted, and `predict` needs."""
        return self._arrays_below(f"rankings/{ranking}/fitted/")

    def members(self, array: str) -> Indices | None:
        """The samples that an array (a view's name, or a ranking's source) has, if not all."""
        name = f"members/{array}"
        return self.read(name) if name in self else None

    def coverage(self) -> dict[str, int]:
        """How many samples each array has, for those that lack some."""
        layouts = self.manifest["arrays"].items()
        named = ((name.partition("/"), layout["shape"][0]) for name, layout in layouts)
        return {array: count for (group, _, array), count in named if group == "members"}

    def batches(self) -> Groups | None:
        """What `--batch` said of each sample."""
        return self._groups("batches")

    def origins(self) -> Groups | None:
        """Which of the stacked inputs each sample came from."""
        return self._groups("origins")

    def feature_names(self, view: int) -> list[str] | None:
        name = f"views/{view}/names"
        return self.read(name).tolist() if name in self else None

    def features(self, view: int) -> Source:
        """The unscaled rows of a view's members, for `row_blocks`."""
        name, about = f"views/{view}/X", self.views[view]
        if not about.sparse:
            return Dense(self.array(name))
        data, indices, indptr = (self.array(f"{name}/{p}") for p in ("data", "indices", "indptr"))
        shape = indptr.size - 1, about.features
        return Compressed(f"{self.path}::{name}", shape, data, indices, indptr, by_rows=True)

    def points(self, view: int) -> Source | None:
        """The members' principal components, if the view has any and the store keeps them."""
        name = f"views/{view}/points"
        return Dense(self.array(name)) if name in self else None

    def _arrays_below(self, prefix: str) -> Arrays:
        names = (name for name in self.manifest["arrays"] if name.startswith(prefix))
        return {name.removeprefix(prefix): self.read(name) for name in names}

    def _groups(self, name: str) -> Groups | None:
        if f"{name}/codes" not in self:
            return None
        return Groups(self.read(f"{name}/codes"), self.read(f"{name}/names").tolist())


def store_folder(path: Path) -> OutputFolder:
    def earlier(folder: Path) -> tuple[str, ...]:
        return ENTRIES if archive.is_archive(folder, KIND) else ()

    return OutputFolder(path, KIND, ENTRIES, earlier, archive.FILES)


def read_recipe(fields: Manifest) -> Recipe:
    return replace(Recipe(**fields), parameters=tuple(fields["parameters"]))


class StoredMatrices(Mapping[str, csr_array]):
    """A store's kernels by name. Each is read when it is asked for."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._numbers = {kernel.recipe.name: r for r, kernel in enumerate(store.kernels)}

    def __getitem__(self, name: str) -> csr_array:
        store, number = self._store, self._numbers[name]
        indptr, indices = store.pattern_arrays(store.kernels[number].pattern)
        if len(indices) <= np.iinfo(np.int32).max:  # or SciPy would widen the indices
            indptr = indptr.astype(np.int32)
        data = store.read(f"kernels/{number}/data")
        matrix = csr_array((data, indices, indptr), (store.samples, store.samples))
        matrix.eliminate_zeros()
        return matrix

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)


class StoreWriter(ArchiveWriter):
    """Takes each ranking and its kernels, by blocks of rows."""

    def __init__(self, path: Path, assembly: Assembly) -> None:
        super().__init__(path)
        self.samples = assembly.samples
        self.sizes = {name: one.source.shape[-2] for one in assembly.inputs for name in one.names}
        self.rankings: list[Ranking] = []
        self.kernels: list[StoredKernel] = []
        self._views: list[View] = []
        self._digest = hashlib.sha256()
        if assembly.ids is not None:
            self.put_texts("ids", assembly.ids)
        for one in assembly.inputs:
            if one.members is not None:
                for name in one.names:
                    self.put(f"members/{name}", one.members)
        for name, groups in (("batches", assembly.batches), ("origins", assembly.origins)):
            if groups is not None:
                self.put(f"{name}/codes", groups.codes)
                self.put_texts(f"{name}/names", groups.names)

    def add_links(self, links: Links, related: Mask) -> None:
        """The spanning forest of the next ranking."""
        for name, array in (*links._asdict().items(), ("related", related)):
            self.put(f"rankings/{len(self.rankings)}/links/{name}", array)

    def add_ranking(
        self, ranking: Ranking, fitted: Arrays, blocks: Iterable[tuple[NDArray[Any], ...]]
    ) -> None:
        """Each block is the `indices`, `values` and `diagonal` of some rows."""
        prefix = f"rankings/{len(self.rankings)}"
        names = [f"{prefix}/{name}" for name in ("indices", "values", "diagonal")]
        digests = [hashlib.sha256() for _ in names]
        for block in blocks:
            for name, digest, array in zip(names, digests, block, strict=True):
                self.append(name, array, self.samples)
                digest.update(np.ascontiguousarray(array).data)
        self.end(*names)
        for digest in digests:
            self._digest.update(digest.digest())
        for name, array in fitted.items():
            self.put(f"{prefix}/fitted/{name}", array)
            self._digest.update(array.data)
        self.rankings.append(ranking)

    def copy_pattern(
        self, number: int, blocks: Iterable[KernelRows], most_entries: int
    ) -> Iterator[KernelRows]:
        """Pass on the blocks of a kernel, and keep where their entries are."""
        starts, columns = (f"patterns/{number}/{name}" for name in ("indptr", "indices"))
        self.append(starts, np.zeros(1, np.int64), self.samples + 1)
        entries = 0
        for block in blocks:
            indptr, indices = block[:2]
            self.append(starts, entries + indptr[1:], self.samples + 1)
            self.append(columns, indices.astype(np.int32, copy=False), most_entries)
            entries += len(indices)
            yield block
        self.end(starts, columns)

    def put_kernel(
        self, number: int, blocks: Iterable[KernelRows], most_entries: int
    ) -> tuple[int, int]:
        """Returns how many entries the kernel has, and how many samples have an edge."""
        values, degrees = (f"kernels/{number}/{name}" for name in ("data", "degree"))
        entries = linked = 0
        for _, _, data, degree in blocks:
            self.append(values, data.astype(np.float32, copy=False), most_entries)
            self.append(degrees, degree.astype(np.float32, copy=False), self.samples)
            entries += len(data)
            linked += int(np.count_nonzero(degree))
        self.end(values, degrees)
        return entries, linked

    def copy_features(self, source: Source, blocks: Iterable[Block]) -> Iterator[Block]:
        """Pass on the next view's blocks, and keep a copy of each."""
        name = f"views/{len(self._views)}/X"
        if source.is_sparse:
            yield from self._copy_sparse(name, source, blocks)
            return
        for block in blocks:
            self.append(name, block, source.shape[1], len(block))
            yield block
        self.end(name)

    def add_view(self, features: Input, settings: Manifest, fitted: Arrays) -> None:
        prefix = f"views/{len(self._views)}"
        for name, array in fitted.items():
            self.put(f"{prefix}/fitted/{name}", array)
        if features.feature_names is not None:
            self.put_texts(f"{prefix}/names", features.feature_names)
        source, kept = features.source, (self.path / prefix / "X").exists()
        sparse = source.is_sparse
        self._views.append(View(features.names[0], source.shape[-1], sparse, kept, settings))

    def add_points(self, points: ScratchRows) -> None:
        """The last view's rows, as they are searched."""
        name = f"views/{len(self._views) - 1}/points"
        for block in points.blocks(archive.CHUNK_BYTES // 4):
            self.append(name, np.asarray(block, np.float32), len(points))
        self.end(name)

    def finish(self, key: str, neighbors: int, provenance: Manifest) -> None:
        self._digest.update(key.encode())
        self.seal(
            {
                "format": KIND,
                "format_version": FORMAT_VERSION,
                "key": key,
                "digest": self._digest.hexdigest(),
                "samples": self.samples,
                "neighbors": neighbors,
                "rankings": list(map(asdict, self.rankings)),
                "kernels": list(map(asdict, self.kernels)),
                "views": list(map(asdict, self._views)),
                "provenance": provenance,
            }
        )

    def _copy_sparse(
        self, name: str, source: SparseSource, blocks: Iterable[csr_array]
    ) -> Iterator[csr_array]:
        values, columns = f"{name}/data", f"{name}/indices"
        indptr = np.zeros(source.shape[0] + 1, np.int64)
        for rows, block in with_spans(blocks):
            self.append(values, block.data.astype(source.dtype, copy=False), source.stored)
            self.append(columns, block.indices.astype(np.int32, copy=False), source.stored)
            indptr[rows.start : rows.stop + 1] = indptr[rows.start] + block.indptr.astype(np.int64)
            yield block
        self.end(values, columns)
        self.put(f"{name}/indptr", indptr)
