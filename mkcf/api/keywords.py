"""The keywords that several functions take, and how they become options."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from mkcf import options
from mkcf.errors import UsageError
from mkcf.options import LISTS, ClusterOptions, NmfOptions, ReadOptions, parse_weights

Location: TypeAlias = str | os.PathLike[str]

DEFAULT_STORE = "kernels.zarr"


class ReadKeywords(TypedDict, total=False):
    """How to read inputs. `role` is `--as`; the others are named after their flags.

    Attributes:
        role: What square arrays hold, if not plain kernels.
        delimiter: What separates a table's fields: a character, "tab" or "space".
        header: Whether a table's first row holds names.
        id_column: The column of ids: its name, its number from 1, or "none". With
            `layout="edges"`, the two ends, as "A,B".
        drop_columns: The names or numbers of columns to leave out.
        encoding: A table's text encoding.
        layout: How a matrix of pairs is laid out, if it is not a full square.
        value_column: The column of an edge list that holds the values.
        ids: A file with one id a line.
        missing: "skip" takes NaN for no neighbour or, in features, for a value that was not
            measured. A row of NaN is an absent sample.
        transpose: Whether the samples are the columns of each table or plain array.
        stack: Whether the inputs hold different samples of the same features.
        join: Keep the samples that are in all views ("inner"), or in any ("outer").
        keep_samples: A file of ids, or a vector of booleans as `FILE::path`.
        keep_features: A file of names, or a vector of booleans as `FILE::path`.
        batch: A vector of labels, or "input" for the stacked files.
    """

    role: options.Role | None
    delimiter: str | None
    header: bool | None
    id_column: str | None
    drop_columns: Sequence[str]
    encoding: str
    layout: options.Layout | None
    value_column: str | None
    ids: Location | None
    missing: options.Missing | None
    transpose: bool
    stack: bool
    join: options.Join | None
    keep_samples: Location | None
    keep_features: Location | None
    batch: Location | None


class ClusterKeywords(TypedDict, total=False):
    """The options of `mkcf cluster`, named after their flags."""

    method: options.Method
    preset: options.PresetName | None
    neighbors: int | None
    kernels: Sequence[str]
    seed: int
    restarts: int | None
    max_iter: int | None
    tol: float | None
    alpha: float | None
    beta: float | None
    lambda_: float | None
    w1: float | None
    w2: float | None
    walk_length: int | None
    encoder: bool
    feature_norm: options.FeatureNorm | None
    min_size: int | None
    min_confidence: float | None
    weights: Mapping[str, float] | str | None


def optional_path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)


def refuse_pipe(output: Location | None, what: str) -> None:
    if output is not None and os.fspath(output) == "-":
        raise UsageError(f"{what} cannot go down a pipe. Give -o a path.")


def read_options(keywords: Mapping[str, Any]) -> ReadOptions:
    for name in ("ids", "keep_samples", "keep_features", "batch"):
        if not isinstance(keywords.get(name), str | os.PathLike | None):
            raise UsageError(f"{name} is the name of a file, or FILE::path. Save the values first.")
    return ReadOptions(**plain(**keywords))


def cluster_options(keywords: ClusterKeywords) -> ClusterOptions:
    given = plain(**keywords)
    terms = {
        field.name: given.pop(field.name) for field in fields(NmfOptions) if field.name in given
    }
    return ClusterOptions(**given, nmf=NmfOptions(**terms))


def plain(**keywords: Any) -> dict[str, Any]:
    """Each value in a form that JSON can hold, and lists of names as tuples."""
    for name, value in keywords.items():
        if name in LISTS:
            keywords[name] = (value,) if isinstance(value, str) else tuple(value)
        elif name == "weights":
            keywords[name] = parse_weights(value or {})
        elif isinstance(value, os.PathLike):
            keywords[name] = os.fspath(value)
        elif hasattr(value, "item"):
            keywords[name] = value.item()
    return keywords
