"""The export of a store or of a result, whichever is named."""

from pathlib import Path
from typing import NamedTuple

from mkcf.errors import UsageError
from mkcf.io.store import store
from mkcf.io.store.archive import is_archive
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.runtime import Runtime

DEFAULT_KEY = "mkcf"


class Request(NamedTuple):
    output: Path
    into: Path | None
    key: str | None
    format: str | None
    moved_store: Path | None


def export(source: Path, request: Request, runtime: Runtime) -> None:
    """Each writer is imported only when it is needed, since its libraries take memory."""
    output, into, key, format, moved_store = request
    if is_archive(source, store.KIND):
        if into or key or moved_store or output.suffix == ".h5ad":
            raise UsageError(
                f"{source} is a store, whose kernels go to a folder. For AnnData, --into, --key "
                "and --store, name a result of mkcf cluster."
            )
        from mkcf.jobs.export.matrices import export_store

        export_store(store.Store(source), output, format or "npz", runtime)
        return
    fitted = Fitted(source, moved_store)
    if format or output.suffix != ".h5ad":
        raise UsageError(
            f"{source} is a result, which is exported with -o NAME.h5ad. For kernels in a "
            "--format, name a store."
        )
    from mkcf.jobs.export.annotations import export_result

    export_result(fitted, output, into, key or DEFAULT_KEY, runtime)
