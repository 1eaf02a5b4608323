"""The flags that commands only pass on. Each table maps keywords of `mkcf.api` to their flags."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeAlias, get_args

import click

from mkcf import options
from mkcf.cli.console import Console

Body: TypeAlias = Callable[..., None]  # of a command


class Flag(NamedTuple):
    kind: Any  # a type, or a Literal of the choices
    help: str
    metavar: str | None = None
    default: Any = None
    spelling: str = ""  # where the flag is not named after its keyword
    envvar: str | None = None

    def option(self, keyword: str) -> click.Option:
        word = keyword.replace("_", "-")
        usual = f"--{word}/--no-{word}" if self.kind is bool else f"--{word}"
        choices = get_args(self.kind)
        return click.Option(
            [*(self.spelling or usual).split(), keyword],
            type=click.Choice(choices) if choices else self.kind,
            is_flag=self.kind is bool,
            default=self.default,
            show_default=self.default is not None,
            metavar=self.metavar,
            help=self.help,
            envvar=self.envvar,
            show_envvar=bool(self.envvar),
        )


def _switch(spelling: str, purpose: str) -> Flag:
    return Flag(bool, purpose, default=False, spelling=spelling)


def command(*tables: dict[str, Flag]) -> Callable[[Body], click.Command]:
    """Make a command with these flags. Its `**keywords` get their values, as the API takes them."""

    def decorate(function: Body) -> click.Command:
        @click.command()
        @wraps(function)
        def run(**given: Any) -> None:
            for name in given.keys() & options.LISTS:
                given[name] = given[name].split(",") if given[name] else ()
            if "quiet" in given:
                given["reporter"] = Console(given.pop("quiet"))
            function(**given)

        run.params += [flag.option(name) for table in tables for name, flag in table.items()]
        return run

    return decorate


BUILDING = {
    "neighbors": Flag(
        int, "How many to keep: 20; the paper's 10.", "N", spelling="--neighbors --top-k"
    ),
    "scale": Flag(options.Scale, "Default: chosen from the data."),
    "metric": Flag(options.Metric, "Default: chosen from the data."),
    "preset": Flag(options.PresetName, "paper: the kernels as published.", default="default"),
    "search": Flag(options.SearchMode, "auto: exact while that is quick.", default="auto"),
    "features": Flag(bool, "Keep a copy, for predict and the NMF methods.", default=True),
    "kernel_scale": Flag(options.KernelScale, "Kernels: rank by K, its cosine, or that centred."),
    "with_features": _switch(
        "--with-features", "Make kernels from features that come with kernels."
    ),
    "force": _switch("--force", "Rebuild an existing store."),
    "dry_run": _switch("--dry-run", "Only say what it would cost."),
    "part": Flag(str, "Do one of N shares. Run without it to merge them.", "I/N"),
    "scheduler": Flag(str, "Run on a Dask cluster; local starts one.", "ADDRESS"),
}
ROLE = {
    "role": Flag(options.Role, "What square arrays hold, if not plain kernels.", spelling="--as")
}
DATA = {
    "layout": Flag(options.Layout, "Pairs: how they are laid out, if not square."),
    "value_column": Flag(str, "Edges: the values' name, or number from 1.", "COLUMN"),
    "missing": Flag(options.Missing, "Take NaN for no neighbour, or for a value not measured."),
    "ids": Flag(str, "The samples' ids, one a line.", "FILE"),
    "transpose": _switch("--transpose", "The samples are the columns."),
    "stack": _switch("--stack", "The inputs hold different samples of the same features."),
    "join": Flag(options.Join, "Keep the samples in all views, or in any."),
    "keep_samples": Flag(str, "Only these: a list of ids, -, or a vector of booleans.", "SPEC"),
    "keep_features": Flag(str, "Only these: a list of names, -, or a vector of booleans.", "SPEC"),
    "batch": Flag(
        str, "Take out differences between batches: a vector of labels, or input.", "SPEC"
    ),
    "drop_columns": Flag(str, "Tables: names or numbers to leave out.", "COLUMN,..."),
}
TABLES = {
    "delimiter": Flag(str, "Tables: what separates fields; or tab, or space.", "CHAR"),
    "header": Flag(bool, "Tables: whether row 1 holds names."),
    "id_column": Flag(str, "Tables: the ids' name, number from 1, or none. Edges: A,B.", "COLUMN"),
    "encoding": Flag(str, "Tables: the text's encoding.", "NAME", "utf-8-sig"),
}
CONFIDENCE = {"min_confidence": Flag(float, "Samples under it get the label -1.", "P")}
CLUSTERING = {
    "method": Flag(options.Method, "The factorization.", default="smkcf"),
    "preset": Flag(options.PresetName, "Default: the store's."),
    "neighbors": Flag(int, "Use only the first N of the store's.", "N"),
    "kernels": Flag(str, "Use only these kernels or arrays.", "NAME,..."),
    "weights": Flag(str, "Weigh kernels or arrays by hand.", "NAME=W,..."),
    "min_size": Flag(int, "The smallest group that may be a cluster.", "N"),
    **CONFIDENCE,
    "seed": Flag(int, "Of the random numbers.", "N", 0),
    "restarts": Flag(int, "Judge the levels on N halvings; under --preset paper, N starts.", "N"),
    "max_iter": Flag(int, "Stop after N iterations.", "N"),
    "tol": Flag(float, "Stop at a smaller change.", "X"),
    "alpha": Flag(float, "NMF: the weight of the graph.", "X"),
    "beta": Flag(float, "NMF: the weight of UU' against the features' relationships.", "X"),
    "lambda_": Flag(float, "NMF: the weight of sparsity.", "X", spelling="--lambda"),
    "w1": Flag(float, "NMF: the weight of the first-order graph.", "X"),
    "w2": Flag(float, "NMF: the weight of the higher-order graph.", "X"),
    "walk_length": Flag(int, "NMF: steps in the higher-order graph.", "N"),
    "encoder": Flag(bool, "NMF: keep the encoder term.", default=True),
    "feature_norm": Flag(options.FeatureNorm, "NMF: of the feature term."),
}
COLUMN = {"column": Flag(str, "The column that holds the true labels.", "COLUMN")}
REPORTING = {
    "truth": Flag(str, "True labels: a table, or FILE::path.", "FILE"),
    **COLUMN,
    "captions": Flag(str, "A text for each sample, as docs.parquet::title.", "SPEC"),
}
MARKERS = {"top": Flag(int, "Rows for each cluster and view.", "N", 10)}
EXPORTING = {
    "into": Flag(str, "Add the result to a copy of this file, matching by id.", "IN.h5ad"),
    "key": Flag(str, "The result's name in AnnData. Default: mkcf.", "NAME"),
    "format": Flag(options.KernelFormat, "Of a store's kernels. Default: npz."),
}
STORE = {"store": Flag(str, "The result's store, if it has moved.", "STORE")}
MEMORY = {
    "max_memory": Flag(
        str,
        "Cap the whole process's peak memory, as in 256M or 2G. Default: 1G if that will do.",
        "SIZE",
        envvar="MKCF_MAX_MEMORY",
    )
}
THREADS = {"threads": Flag(int, "Default: all allowed cores.", "N", envvar="MKCF_THREADS")}
JSON = {"as_json": _switch("--json", "Print JSON.")}
QUIET = {"quiet": _switch("--quiet -q", "Print only warnings and errors.")}
