"""Putting a result to use: its scores, markers and report, new samples, and exports."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from mkcf.api.keywords import Location, ReadKeywords, optional_path, read_options, refuse_pipe
from mkcf.errors import UsageError
from mkcf.options import KernelFormat, require_at_least, require_choice, require_confidence
from mkcf.progress import SILENT, Reporter
from mkcf.result import Prediction, Result

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from mkcf.io.specs import Spec


def evaluate(
    labels: Location | Result | Prediction | ArrayLike,
    truth: Location | ArrayLike,
    *,
    column: str | None = None,
    reporter: Reporter | None = None,
    **reading: Unpack[ReadKeywords],
) -> dict[str, Any]:
    """Score clusters against true labels, as `mkcf evaluate` does.

    Samples are matched by id where both sides have ids, and otherwise by row. An array, a list or
    a pandas Series has no ids. Samples without a true label are left out, with a warning.

    Args:
        labels: A result's folder or its labels.tsv, a sweep's folder, what `cluster` or `predict`
            returned, or one label for each sample.
        truth: A table, `FILE::path`, or one label for each sample.
        column: The column of `truth` that holds the labels, by name or by number from 1.
        reporter: Receives notes and warnings. By default nothing is said.
        **reading: How to read a table of true labels: `delimiter`, `header`, `id_column` and
            `encoding`.

    Returns:
        The scores `acc`, `nmi`, `nmi_max`, `ari` and `purity`, of which 1 is the best. For a sweep
        each is a list, and the list `clusters` says which result each entry belongs to.

    Raises:
        InputError: A file cannot be read, or the two sides' samples cannot be matched.
        UsageError: An option is wrong.

    Example:
        >>> mkcf.evaluate([0, 0, 1, 1], ["cat", "cat", "dog", "cat"])["acc"]
        0.75
    """
    read = read_options(reading)

    from mkcf.jobs import evaluate as job

    return job.evaluate(labels, truth, read, column, reporter or SILENT)


def markers(
    result: Location | Result,
    output: Location | None = None,
    *,
    top: int = 10,
    store: Location | None = None,
    max_memory: int | str | None = None,
    reporter: Reporter | None = None,
) -> dict[str, list[Any]]:
    """List the features that set each cluster apart from the rest, as `mkcf markers` does.

    Counts are normalised for depth first, to log(1 + counts per 10,000).

    Args:
        result: A result's folder, or what `cluster` returned.
        output: A file for the table. By default none is written.
        top: The most rows for each cluster and view.
        store: Where the result's store is, if it has moved.
        max_memory: A cap on the whole process's peak memory, in bytes or as in "256M".
        reporter: Receives notes, warnings and progress. By default nothing is said.

    Returns:
        The table's columns, which `pandas.DataFrame` accepts. `cluster`, `view` and `feature` name
        a marker. `score` is the difference between `mean_in` and `mean_out` in standard
        deviations, so it is negative where the cluster is lower. `share_in` and `share_out` are
        the shares of samples in which the feature is not zero. The best marker comes first.

    Raises:
        InputError: The store holds no features or cannot be found, or `output` is another file.
        BudgetError: `max_memory` is too small. The error names the least that will do.
        UsageError: An option is wrong.

    Example:
        >>> result = mkcf.cluster(mkcf.build_kernels("cells.h5ad"), 8)
        >>> pandas.DataFrame(mkcf.markers(result, top=5))
    """
    top = operator.index(top)
    require_at_least("--top", top, 1)

    from mkcf.jobs import markers as job
    from mkcf.jobs import runtime
    from mkcf.jobs.fitted import Fitted

    fitted = Fitted(result if isinstance(result, Result) else Path(result), optional_path(store))
    with runtime.start(max_memory, 1, reporter) as running:
        return job.markers(fitted, top, optional_path(output), running)


def report(
    result: Location,
    output: Location | None = None,
    *,
    truth: Location | None = None,
    column: str | None = None,
    captions: Location | None = None,
    store: Location | None = None,
    max_memory: int | str | None = None,
    reporter: Reporter | None = None,
    **reading: Unpack[ReadKeywords],
) -> Path:
    """Write one HTML page about a result, as `mkcf report` does. The page works offline.

    Args:
        result: A result's folder, or a sweep's, of which the best result is shown.
        output: The page's file. By default it is the result's name with .html, in the current
            folder. Only an earlier report is replaced.
        truth: True labels to compare the clusters with: a table, or `FILE::path`.
        column: The column of `truth` that holds the labels, by name or by number from 1.
        captions: A text for each sample, such as "docs.parquet::title", matched by id.
        store: Where the result's store is, if it has moved.
        max_memory: A cap on the whole process's peak memory, in bytes or as in "256M".
        reporter: Receives notes, warnings and progress. By default nothing is said.
        **reading: How to read a table of true labels or captions: `delimiter`, `header`,
            `id_column` and `encoding`.

    Returns:
        The path of the page.

    Raises:
        InputError: The result, its store or an input cannot be used, or `output` is another file.
        BudgetError: `max_memory` is too small. The error names the least that will do.
        MkcfError: The `report` extra is not installed, or the page cannot be written.
        UsageError: An option is wrong.

    Example:
        >>> mkcf.report("smkcf-k10", truth="cells.h5ad::obs/cell_type")
        PosixPath('smkcf-k10.html')
    """
    read = read_options(reading)
    page = Path(output or f"{Path(result).resolve().name}.html")
    refuse_pipe(output, "A report")

    from mkcf.jobs import runtime
    from mkcf.jobs.report import job

    specs = [None if spec is None else os.fspath(spec) for spec in (truth, captions)]
    request = job.Request(Path(result), optional_path(store), specs[0], column, specs[1], read)
    with runtime.start(max_memory, 1, reporter) as running:
        job.report(request, page, running)
    return page


def predict(
    result: Location | Result,
    inputs: Spec | Sequence[Spec],
    output: Location | None = None,
    *,
    min_confidence: float | None = None,
    store: Location | None = None,
    max_memory: int | str | None = None,
    threads: int | None = None,
    reporter: Reporter | None = None,
    **reading: Unpack[ReadKeywords],
) -> Prediction:
    """Label new samples by the votes of their nearest old ones, as `mkcf predict` does.

    Args:
        result: A result's folder, or what `cluster` returned.
        inputs: The new samples, in the form that the store was built from: the same views of
            features, or for each kernel a block of new samples x old samples. With
            `layout="edges"`, a block is a list of hits between new ids and old ones.
        output: A file for the table of labels. Without it, nothing is written.
        min_confidence: Samples with a lower confidence get the label -1.
        store: Where the result's store is, if it has moved.
        max_memory: The most that the whole process may take, in bytes or as text such as "512M".
        threads: How many to use. The default is one for each core.
        reporter: Receives notes, warnings and progress. By default nothing is said.
        **reading: How to read the inputs, as for `build_kernels`.

    Returns:
        Each new sample's cluster and confidence, and its id if the input has ids.

    Raises:
        InputError: The inputs cannot be read or do not match the store, or the store is missing.
        UsageError: An option is wrong.
        BudgetError: The work cannot fit in `max_memory`. The message says how much would do.

    Example:
        >>> mkcf.predict("smkcf-k10", "new.csv").labels[:3]
        array([2, 2, 9], dtype=int32)
    """
    read = read_options(reading)
    require_confidence(min_confidence)

    from mkcf.jobs import runtime
    from mkcf.jobs.fitted import Fitted
    from mkcf.jobs.predict import job

    specs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    fitted = Fitted(result if isinstance(result, Result) else Path(result), optional_path(store))
    with runtime.start(max_memory, threads, reporter) as running:
        return job.predict(fitted, specs, read, min_confidence or 0, optional_path(output), running)


def export(
    source: Location,
    output: Location,
    *,
    into: Location | None = None,
    key: str | None = None,
    format: KernelFormat | None = None,
    store: Location | None = None,
    max_memory: int | str | None = None,
    reporter: Reporter | None = None,
) -> Path:
    """Write a result as AnnData, or a store's kernels as sparse matrices, as `mkcf export` does.

    Args:
        source: A result's folder, or a store.
        output: An `.h5ad` file for a result, or a folder for a store. Only an earlier export is
            replaced.
        into: An `.h5ad` file, which is left as it is. The output is a copy of it with the result
            added. Samples are matched by id, and those that the result lacks get no label.
        key: The name of the clusters' column in `obs`, and the prefix of everything else that is
            added. The default is "mkcf". With different keys, one file holds several clusterings.
        format: For a store's kernels, "npz" (SciPy's, the default) or "mtx" (Matrix Market).
        store: Where the result's store is, if it has moved.
        max_memory: A limit for the whole process, in bytes or as a size such as "512M".
        reporter: Receives notes, warnings and progress. Without one, nothing is shown.

    Returns:
        The path of the output.

    Raises:
        UsageError: An option does not suit the source, or `key` cannot be a name in AnnData.
        InputError: A file is missing or damaged, the samples of `into` cannot be matched, or
            `output` exists and is not an earlier export.
        BudgetError: `max_memory` is too small. The error names the least that is enough.
        MkcfError: The output cannot be written.

    Example:
        >>> mkcf.export("smkcf-k10", "coarse.h5ad", into="cells.h5ad")
        >>> mkcf.export("smkcf-k40", "both.h5ad", into="coarse.h5ad", key="fine")
    """
    require_choice("--format", format, KernelFormat)
    refuse_pipe(output, "An export")
    if key is not None and (key in ("", ".", "neighbors") or "/" in key or not key.isprintable()):
        raise UsageError(f"--key {key!r} cannot be used in AnnData. Choose a name such as mkcf_20.")

    from mkcf.jobs import runtime
    from mkcf.jobs.export import job

    target, original = Path(output), optional_path(into)
    with runtime.start(max_memory, 1, reporter) as running:
        job.export(Path(source), target, original, key, format, optional_path(store), running)
    return target
