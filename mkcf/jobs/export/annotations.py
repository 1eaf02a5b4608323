"""A result as AnnData, under the keys that scanpy expects."""

import json
from functools import partial
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
from scipy.sparse import csr_array

from mkcf.errors import UsageError
from mkcf.io.dataset.files import Watch
from mkcf.io.ids import Texts
from mkcf.io.scratch import ScratchFile, ScratchRows, scratch_folder
from mkcf.io.sources.sparse import row_cuts
from mkcf.io.store import atomic, h5ad
from mkcf.io.store.results import require_apart
from mkcf.jobs.export.graph import (
    BYTES_PER_ROW,
    Placement,
    fused_graph,
    graph_memory,
    ids_at_once,
    place_by_id,
)
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.runtime import Runtime
from mkcf.memory import release_freed_memory
from mkcf.progress import Reporter, abridged
from mkcf.result import dense
from mkcf.spans import among, length
from mkcf.types import Singles

GRAPHS = "connectivities", "distances"
WIDEST_DENSE = 256  # A factor with more columns is large, and with SMKCF nearly all zeros.
NO_LABEL = -1  # both the label of a sample in no cluster, and the code of a missing category


def export_result(
    fitted: Fitted, output: Path, into: Path | None, key: str, runtime: Runtime
) -> None:
    reporter = runtime.reporter
    watch = Watch(into)
    with atomic.writing(output), ScratchFile(scratch_folder(output)) as scratch:
        require_apart(output, [into])
        atomic.require_vacant(output, h5ad.is_exported, "AnnData file that mkcf exported")
        placement, same_features = _plan(fitted, into, scratch, runtime)
        _warn_of_replacements(fitted, output, into, key, reporter)
        release_freed_memory()
        graph = fused_graph(fitted, placement, scratch, reporter)
        release_freed_memory()
        with (
            reporter.stage(f"Writing {output}"),
            h5ad.new_file(output, into) as file,
            watch.unchanged(),
        ):
            if not into:
                _put_names(file, fitted)
            _put_clusters(file, key, fitted, placement)
            _put_memberships(file, key, fitted, placement, scratch)
            _put_basis(file, key, fitted, same_features)
            is_default = _put_graph(file, key, fitted, placement, graph)
    graph_key = "as scanpy's neighbors" if is_default else f"under neighbors_key={key!r}"
    reporter.note(f"Wrote {output}, with the clusters in obs[{key!r}] and the graph {graph_key}")


def _plan(
    fitted: Fitted, into: Path | None, scratch: ScratchFile, runtime: Runtime
) -> tuple[Placement, bool]:
    """Check the budget, place the samples, and say whether the file's features are the basis's."""
    store = fitted.store
    view = _basis_view(fitted)

    def require_memory(rows: int) -> None:
        names = store.id_block_memory() + (0 if view is None else store.names_memory(view))
        by_row = BYTES_PER_ROW * max(rows, store.samples)
        fusing = graph_memory(fitted, scratch) + 8 * rows  # beside the placement
        writing = by_row + names + h5ad.WRITING_MEMORY
        runtime.budget.grant("This export", max(fusing, writing))

    if not into:
        require_memory(store.samples)
        return Placement(store.samples), True
    with h5ad.read_names(into) as (samples, features):
        require_memory(samples.size)
        ids = Texts(h5ad.texts(samples, ids_at_once(store)))
        basis = _basis_names(fitted)
        same = bool(basis) and features is not None and Texts(h5ad.texts(features)) == basis
    if basis and not same:
        runtime.reporter.note(f"{into} has other features than the basis, which is left out")
    return place_by_id(fitted.name, store, into, ids, runtime.reporter), same


def _warn_of_replacements(
    fitted: Fitted, output: Path, into: Path | None, key: str, reporter: Reporter
) -> None:
    """Say what the output will lack of the file that it copies, and of the one that it replaces."""
    runs = {}
    if into:
        with h5ad.opened(into) as file:
            if key == h5ad.index_name(file["obs"]):
                raise UsageError(f"{into} keeps its ids in obs[{key!r}]. Choose another --key.")
            runs = _clusterings(file)
            taken = [path for path in _paths(key) if path in file]
        if taken:
            what = f"a clustering under the key {key!r}" if key in runs else abridged(taken)
            reporter.warn(
                f"{into} already has {what}, which {output} replaces. To keep both, choose another "
                "name with --key."
            )
    if output.is_file():
        runs[key] = json.dumps(fitted.run)
        with h5ad.opened(output) as file:
            lost = [name for name, run in _clusterings(file).items() if runs.get(name) != run]
        if lost:
            reporter.warn(
                f"{output} is replaced, and with it the clustering under {abridged(lost)}. To keep "
                "several in one file, give the earlier export to --into, with another --key."
            )


def _paths(key: str) -> list[str]:
    """Everything that an export under this key writes or removes."""
    graphs = [f"obsp/{key}_{name}" for name in GRAPHS]
    columns = f"obs/{key}", f"obs/{key}_confidence"
    factors = f"obsm/X_{key}", f"varm/{key}", f"varm/{key}_negative"
    return [*columns, *factors, *graphs, f"uns/{key}", f"uns/{key}_colors"]


def _clusterings(file: h5py.File) -> dict[str, str]:
    """The keys of earlier exports, each with its run.json."""
    keys = (key for key in file.get("uns", ()) if f"obs/{key}_confidence" in file)
    runs = {key: h5ad.text_at(file, f"uns/{key}/run") for key in keys}
    return {key: run for key, run in runs.items() if run}


def _basis_view(fitted: Fitted) -> int | None:
    """The view whose features are the rows of an NMF method's U, if it is one view alone."""
    factorized = list(fitted.run["options"].get("X", ()))
    views = enumerate(fitted.store.views)
    return next((n for n, view in views if view.kept and factorized == [view.name]), None)


def _basis_names(fitted: Fitted) -> list[str]:
    store = fitted.store
    view = _basis_view(fitted)
    if view is None:
        return []
    return store.feature_names(view) or list(map(str, range(store.views[view].features)))


def _put_names(file: h5py.File, fitted: Fitted) -> None:
    store = fitted.store
    features = _basis_names(fitted)
    h5ad.put_frame(file, "obs", store.samples, store.id_blocks(), ids_at_once(store))
    h5ad.put_frame(file, "var", len(features), [(slice(0, len(features)), features)])


def _put_clusters(file: h5py.File, key: str, fitted: Fitted, placement: Placement) -> None:
    codes = placement.column(fitted.read("labels"), NO_LABEL)
    h5ad.put_column(file["obs"], key, codes, list(map(str, range(fitted.clusters))))
    confidence = placement.column(fitted.read("confidence"), np.nan)
    h5ad.put_column(file["obs"], f"{key}_confidence", confidence)
    h5ad.mapping(file, "uns").pop(f"{key}_colors", None)  # scanpy's, for an earlier export


def _put_memberships(
    file: h5py.File, key: str, fitted: Fitted, placement: Placement, scratch: ScratchFile
) -> None:
    """The samples' factor, if there is one, with zeros for a sample that the result lacks."""
    name = "V" if "V" in fitted else "U"
    obsm = h5ad.mapping(file, "obsm")
    if name not in fitted:
        obsm.pop(f"X_{key}", None)  # an earlier export's
        return
    factor = placement.reordered(_staged(fitted, name, scratch))
    width = factor.shape[1]

    def read(rows: slice) -> Singles:
        own = among(placement.labelled, rows)
        block = np.zeros((length(rows), width), np.float32)
        block[placement.labelled[own] - rows.start] = dense(factor[own])
        return block

    if factor.sparse:
        h5ad.put_sparse(obsm, f"X_{key}", factor, placement.labelled, placement.file_size)
    else:
        h5ad.put_rows(obsm, f"X_{key}", (placement.file_size, width), read)


def _staged(fitted: Fitted, name: str, scratch: ScratchFile) -> ScratchRows:
    """A factor in scratch space, as a sparse matrix if it is wide."""
    shape = fitted.samples, fitted.clusters
    if f"{name}/data" in fitted:  # The result keeps it as CSR too.
        indptr = fitted.read(f"{name}/indptr")
        staged = ScratchRows(scratch, shape, np.float32, int(indptr[-1]))
        for top, bottom in pairwise(row_cuts(indptr, h5ad.BLOCK_ENTRIES)):
            stored = slice(int(indptr[top]), int(indptr[bottom]))
            data, indices = (fitted.read(f"{name}/{part}", stored) for part in ("data", "indices"))
            starts = indptr[top : bottom + 1] - indptr[top]
            staged.append(csr_array((data, indices, starts), (bottom - top, shape[1])))
        return staged
    blocks = h5ad.blocks_of(shape)
    entries = None
    if fitted.clusters > WIDEST_DENSE:
        entries = sum(int(np.count_nonzero(fitted.read(name, rows))) for rows in blocks)
    staged = ScratchRows(scratch, shape, np.float32, entries)
    for rows in blocks:
        block = fitted.read(name, rows)
        staged.append(csr_array(block) if staged.sparse else block)
    return staged


def _put_basis(file: h5py.File, key: str, fitted: Fitted, same_features: bool) -> None:
    varm = h5ad.mapping(file, "varm")
    view = _basis_view(fitted)
    for factor, name in (("U", key), ("U_negative", f"{key}_negative")):
        varm.pop(name, None)
        if same_features and view is not None and factor in fitted:
            shape = fitted.store.views[view].features, fitted.clusters
            h5ad.put_rows(varm, name, shape, partial(fitted.read, factor))


def _put_graph(
    file: h5py.File, key: str, fitted: Fitted, placement: Placement, graph: ScratchRows
) -> bool:
    """Write the graph under the key. Returns whether it is also scanpy's default graph.

    It becomes that in place of the graph that it replaces, or if the file has none and it covers
    every sample.
    """
    obsp = h5ad.mapping(file, "obsp")
    uns = file["uns"]
    existing = [name for name in GRAPHS if name in obsp]
    if existing:
        is_default = all(obsp[name] == obsp.get(f"{key}_{name}") for name in existing)
    else:
        is_default = "neighbors" not in uns and len(placement.labelled) == placement.file_size
    rows, height = placement.labelled, placement.file_size
    h5ad.put_sparse(obsp, f"{key}_connectivities", graph, rows, height)
    h5ad.put_sparse(obsp, f"{key}_distances", graph, rows, height, _distances)
    width = max(recipe.width for recipe in fitted.recipes)
    params = {"n_neighbors": width, "method": "umap"}
    if f"X_{key}" in file["obsm"]:
        params["use_rep"] = f"X_{key}"
    keys = {f"{name}_key": f"{key}_{name}" for name in GRAPHS}
    h5ad.put(uns, key, keys | {"params": params, "run": json.dumps(fitted.run)})
    if is_default:
        for name in GRAPHS:
            obsp.pop(name, None)
            obsp[name] = obsp[f"{key}_{name}"]  # a hard link, which takes no space
        h5ad.put(uns, "neighbors", {f"{name}_key": name for name in GRAPHS} | {"params": params})
    return is_default


def _distances(weights: Singles) -> Singles:
    """Never zero, which scanpy would take for no edge."""
    return np.asarray(np.maximum(-np.log(weights), np.finfo(np.float32).eps))
