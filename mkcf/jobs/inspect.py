"""What an input, a store or a result holds."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from mkcf.io.dataset.loading import describe, group_sizes
from mkcf.io.store import store
from mkcf.io.store.archive import is_archive
from mkcf.io.store.checkpoints import unfinished_command
from mkcf.io.store.results import ResultFolder, is_result
from mkcf.io.store.store import Store
from mkcf.memory import Budget
from mkcf.options import ReadOptions


def inspect(paths: list[str], options: ReadOptions, budget: Budget) -> dict[str, Any]:
    """Several paths are the inputs of one build."""
    path = Path(paths[0])
    if len(paths) > 1:
        return {"kind": "input"} | describe(paths, options, budget)
    if is_archive(path, store.KIND) or (not path.exists() and unfinished_command(path)):
        return _describe_store(Store(path))
    if is_result(path):
        run = ResultFolder(path).run
        return {"kind": "result"} | {k: v for k, v in run.items() if k not in ("format", "kernels")}
    return {"kind": "input"} | describe(paths, options, budget)


def _describe_store(found: Store) -> dict[str, Any]:
    found.verify()
    provenance = found.provenance
    return {
        "kind": "store",
        "format_version": found.format_version,
        "samples": found.samples,
        "neighbors": found.neighbors,
        "preset": found.preset.name,
        "ids": found.ids(slice(0, 5)) if found.has_ids else None,
        "kernels": [
            {"name": k.recipe.name, "neighbors": k.recipe.width}
            | {"entries": k.entries, "isolated": k.isolated}
            for k in found.kernels
        ],
        "rankings": list(map(asdict, found.rankings)),
        "views": [
            {"name": view.name, "features": view.features, "sparse": view.sparse, "kept": view.kept}
            | {name: view.settings[name] for name in ("scale", "metric")}
            for view in found.views
        ],
        "coverage": found.coverage() or None,
        "stacked": group_sizes(found.origins()),
        "batches": group_sizes(found.batches()),
        **{name: provenance[name] for name in ("command", "created", "versions")},
    }
