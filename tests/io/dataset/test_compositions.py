"""Any composition of the options gives the store of the same data assembled with pandas."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import zarr
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

import mkcf
from mkcf.io.store.store import Store

WIDTHS = {"a": 7, "b": 5}  # the features of each view


@dataclass(frozen=True)
class Job:
    seed: int
    shape: str  # stack: files of one view; join: a file for each view; both: files of two views
    forms: tuple[str, ...]
    join: str
    nan_rows: bool
    keep_samples: str | None
    keep_features: str | None
    batch: str | None
    layout: str | None = None  # of kernels


jobs = st.builds(
    Job,
    st.integers(0, 99),
    st.sampled_from(["stack", "join", "both", "kernels"]),
    st.tuples(*[st.sampled_from(["tsv", "dense", "sparse", "zarr"])] * 2)
    | st.just(("turned", "turned")),
    st.sampled_from(["outer", "inner"]),
    st.booleans(),
    st.sampled_from([None, "names", "table"]),
    st.sampled_from([None, "names", "table"]),
    st.sampled_from([None, "table", "input"]),
    st.sampled_from([None, "upper", "lower"]),
)


def frame(rng, ids, view, nan_rows):
    """Small integers, so that many distances tie. The features are shuffled, and one is lost."""
    columns = [f"{view}{j}" for j in rng.permutation(WIDTHS[view])[1:]]
    values = rng.integers(4, size=(len(ids), len(columns))).astype(float)
    values[nan_rows & (rng.random(len(ids)) < 0.15)] = np.nan
    return pd.DataFrame(values, pd.Index(ids, name="id"), columns)


def kernel_of(features):
    kernel = features.fillna(0) @ features.fillna(0).T + 1
    present = features.notna().any(axis=1)
    return kernel.where(np.outer(present, present))


def save(table, path, form):
    if form in ("tsv", "turned"):
        (table.T if form == "turned" else table).to_csv(path, sep="\t", na_rep="NA")
        return path
    values = csr_array(table.to_numpy()) if form == "sparse" else table.to_numpy()
    data = anndata.AnnData(values, obs=table[[]], var=table.T[[]])
    data.write_zarr(path, chunks=(4, 3)) if form == "zarr" else data.write_h5ad(path)
    return path


def write_inputs(job, rng, folder):
    """The inputs, and for each stacked group of samples its table of each view."""
    ids = [[f"{group}{row}" for row in range(30)] for group in "pq"]
    if job.shape == "stack":
        groups = [[frame(rng, own, "a", job.nan_rows)] for own in ids]
    elif job.shape == "both":
        groups = [[frame(rng, own, view, job.nan_rows) for view in WIDTHS] for own in ids]
        for number, (a, b) in enumerate(groups):
            a, b = (table.set_axis(range(table.shape[1]), axis=1) for table in (a, b))
            groups[number] = [a.rename(columns=str), b.rename(columns=str)]
            np.savez(folder / f"{number}.npz", b=b, a=a, ids=ids[number])
        return [folder / "0.npz", folder / "1.npz"], groups
    else:
        everyone = ids[0] + ids[1]
        groups = [[frame(rng, rng.permutation(everyone)[:48], v, job.nan_rows) for v in WIDTHS]]
    if job.shape == "kernels":
        groups = [list(map(kernel_of, groups[0]))]
        for name, kernel in zip(WIDTHS, groups[0], strict=True):
            stored = {"upper": np.triu, "lower": np.tril, None: np.asarray}[job.layout](kernel)
            np.savez(folder / name, **{name: stored}, ids=list(kernel.index))
        return [folder / f"{name}.npz" for name in WIDTHS], groups
    tables = [table for group in groups for table in group]
    named = zip(tables, ("one", "two"), job.forms, strict=True)
    return [save(table, folder / name, form) for table, name, form in named], groups


def write_choice(kept, path, form, rng):
    kept = kept.iloc[rng.permutation(len(kept))]
    if form == "names":
        path.write_text("".join(f"{name}\n" for name in kept.index[kept]))
    else:
        kept.to_frame("keep").to_csv(path, index_label="id")
    return path


def check(job, build):
    """`build` takes the inputs, an output and the options, and returns the store."""
    rng, folder = np.random.default_rng(job.seed), Path(tempfile.mkdtemp(dir="."))
    inputs, groups = write_inputs(job, rng, folder)
    stacked, kernels = len(groups) > 1, job.shape == "kernels"
    views = [pd.concat(alike, join="inner") for alike in zip(*groups, strict=True)]
    everyone = pd.concat([view[[]] for view in views], axis=1, sort=False).index
    views = [view.dropna(how="all") for view in views]
    present = pd.concat([view[[]] for view in views], axis=1, join=job.join).index
    samples = everyone[everyone.isin(present)]
    options = {"stack": stacked, "join": job.join, "missing": "skip" if job.nan_rows else None}
    options["transpose"] = job.shape in ("stack", "join") and "turned" in job.forms
    options["layout"] = job.layout if kernels else None
    plain = {"role": "kernel" if kernels else "features", "missing": "skip"}
    if job.keep_samples:
        kept = pd.Series(rng.random(len(everyone)) < 0.8, everyone)
        options["keep_samples"] = write_choice(kept, folder / "rows", job.keep_samples, rng)
        samples = samples[kept[samples]]
    if job.keep_features and job.shape in ("stack", "join"):
        kept = pd.concat([pd.Series(np.arange(v.shape[1]) != 1, v.columns) for v in views])
        options["keep_features"] = write_choice(kept, folder / "columns", job.keep_features, rng)
        views = [view.loc[:, kept[view.columns]] for view in views]
    if job.batch:
        batches = pd.Series([name[0] for name in everyone], everyone)
        batches[::-1].to_frame("batch").to_csv(folder / "batches")
        options["batch"] = "input" if stacked and job.batch == "input" else folder / "batches"
        np.save(folder / "batches.npy", batches[samples].to_numpy(str))
        plain["batch"] = folder / "batches.npy"
    arrays = [view.reindex(samples, columns=samples if kernels else None) for view in views]
    arrays = [array.to_numpy() for array in arrays]
    if job.shape in ("stack", "join"):
        forms = [job.forms] if stacked else [[form] for form in job.forms]
        arrays = [csr_array(a) if "sparse" in f else a for a, f in zip(arrays, forms, strict=True)]
    expected = mkcf.build_kernels(arrays, folder / "plain", neighbors=5, **plain)
    found = build(inputs, folder / "found", neighbors=5, role=plain["role"], **options)
    assert Store(found).ids() == list(samples)
    first, second = (zarr.open_group(path, mode="r") for path in (found, expected))
    compared = ("rankings/", "kernels/", "patterns/", "batches/codes")
    names = [name for name in second.attrs["mkcf"]["arrays"] if name.startswith(compared)]
    assert len(names) >= 11
    for name in names:
        np.testing.assert_array_equal(first[name][:], second[name][:], err_msg=name)


@settings(max_examples=20)
@example(Job(0, "kernels", ("dense", "dense"), "outer", True, "names", None, None, "upper"))
@example(Job(1, "kernels", ("dense", "dense"), "inner", True, None, None, None, "lower"))
@example(Job(2, "kernels", ("dense", "dense"), "outer", True, "table", None, None))
@given(jobs)
def test_a_plain_build(job):
    check(job, mkcf.build_kernels)


@settings(max_examples=5)
@given(jobs)
def test_a_build_in_shares(job):
    def build(*arguments, **options):
        for part in ("2/2", "1/2"):
            mkcf.build_kernels(*arguments, part=part, **options)
        return mkcf.build_kernels(*arguments, **options)

    check(job, build)
