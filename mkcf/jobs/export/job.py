"""The export of a result, or of a store's kernels as SciPy or Matrix Market files."""

import hashlib
import json
from pathlib import Path
from typing import Any

from scipy.sparse import csr_array, save_npz
from threadpoolctl import threadpool_limits

from mkcf.core.kernels import kernel_memory
from mkcf.errors import UsageError
from mkcf.io.ids import escape
from mkcf.io.store.archive import is_archive
from mkcf.io.store.atomic import OutputFolder
from mkcf.io.store.store import KIND as STORE_KIND
from mkcf.io.store.store import Store, StoredMatrices
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.runtime import Runtime
from mkcf.memory import MIB
from mkcf.progress import abridged

DEFAULT_KEY = "mkcf"
KIND = "mkcf export"
MANIFEST = "export.json"
# How many copies of a kernel each writer holds. Matrix Market's makes coordinates and a triangle.
COPIES = {"npz": 1, "mtx": 4}
BUFFERS = 32 * MIB


def export(
    source: Path,
    output: Path,
    into: Path | None,
    key: str | None,
    format: str | None,
    moved_store: Path | None,
    runtime: Runtime,
) -> None:
    """The writers of HDF5 and Matrix Market take memory, and so are imported only when needed."""
    if is_archive(source, STORE_KIND):
        if into or key or moved_store or output.suffix == ".h5ad":
            raise UsageError(
                f"{source} is a store, whose kernels go to a folder. For AnnData, --into, --key "
                "and --store, name a result of mkcf cluster."
            )
        _export_store(Store(source), output, format or "npz", runtime)
        return
    fitted = Fitted(source, moved_store)
    if format or output.suffix != ".h5ad":
        raise UsageError(
            f"{source} is a result, which is exported with -o NAME.h5ad. For kernels in a "
            "--format, name a store."
        )
    from mkcf.jobs.export.annotations import export_result

    export_result(fitted, output, into, key or DEFAULT_KEY, runtime)


def _export_store(store: Store, output: Path, format: str, runtime: Runtime) -> None:
    largest = kernel_memory(store.samples, max(kernel.entries for kernel in store.kernels))
    runtime.budget.grant(
        "This export", max(COPIES[format] * largest, store.id_block_memory()) + BUFFERS
    )
    kernels = StoredMatrices(store)
    files = {name: f"{name}.{format}" for name in kernels}
    ours = [*files.values(), "ids.txt", MANIFEST]
    with OutputFolder(output, KIND, ours, _exported_files).filling() as staged:
        with runtime.reporter.stage(f"Writing {output}", len(files)) as advance:
            for name, file in files.items():
                _write(staged / file, kernels[name])
                advance()
        with (staged / "ids.txt").open("w", encoding="utf-8") as lines:
            for _, ids in store.id_blocks():
                lines.writelines(f"{escape(name)}\n" for name in ids)
                del ids
        manifest: dict[str, Any] = {"format": KIND, "store_digest": store.digest, "files": ours}
        manifest["sha256"] = {file.name: _digest(file) for file in sorted(staged.iterdir())}
        (staged / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
    runtime.reporter.note(f"Wrote {output}: {abridged(ours)}")


def _write(path: Path, kernel: csr_array) -> None:
    with path.open("wb") as file:
        if path.suffix == ".npz":
            save_npz(file, kernel)
        else:
            from scipy.io import mmwrite

            with threadpool_limits(1):  # each thread would hold text of its own
                mmwrite(file, kernel, symmetry="symmetric")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _exported_files(folder: Path) -> list[str]:
    """Those of an earlier export, unless the user has changed them."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        files = manifest["files"] if manifest["format"] == KIND else []
        digests = manifest.get("sha256", {})
        found = (file for file in folder.iterdir() if file.name in files)
        return [f.name for f in found if f.name not in digests or digests[f.name] == _digest(f)]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return []
