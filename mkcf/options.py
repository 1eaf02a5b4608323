"""What a user can ask for. Light to import, so that `--help` stays quick."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

from mkcf.errors import UsageError

Role = Literal["kernel", "distance", "features"]
Scale = Literal["none", "unit", "standard", "minmax", "tfidf", "counts"]
Metric = Literal["cosine", "euclidean"]
Preset = Literal["default", "paper"]
Search = Literal["exact", "approx"]
Method = Literal["smkcf", "asnmf-srp", "nmf", "rnmf", "gnmf"]
FeatureNorm = Literal["l21", "frobenius"]


def require_choice(flag: str, value: str | None, choices: Any) -> None:
    if value is not None and value not in get_args(choices):
        raise UsageError(f"{flag} is one of {', '.join(get_args(choices))}, not {value!r}.")


def require_at_least(flag: str, value: float | None, least: float) -> None:
    if value is not None and not least <= value < math.inf:
        raise UsageError(f"{flag} must be {least} or more, not {value}.")


@dataclass(frozen=True)
class ReadOptions:
    """How to read inputs. None leaves the choice to the reader."""

    role: Role | None = None
    delimiter: str | None = None
    header: bool | None = None
    id_column: str | None = None
    drop_columns: tuple[str, ...] = ()
    encoding: str = "utf-8-sig"


@dataclass(frozen=True)
class BuildOptions:
    """What goes into a store. None leaves the choice to the preset."""

    preset: Preset = "default"
    neighbors: int | None = None
    scale: Scale | None = None
    metric: Metric | None = None
    search: Search = "exact"
    keep_features: bool = True

    def __post_init__(self) -> None:
        require_choice("--preset", self.preset, Preset)
        require_choice("--scale", self.scale, Scale)
        require_choice("--metric", self.metric, Metric)
        require_choice("--search", self.search, Search)
        require_at_least("--neighbors", self.neighbors, 1)


@dataclass(frozen=True)
class NmfOptions:
    """The terms of the NMF methods' objective. None leaves the choice to the preset."""

    alpha: float | None = None
    beta: float | None = None
    lambda_: float | None = None
    w1: float | None = None
    w2: float | None = None
    walk_length: int | None = None
    encoder: bool = True
    feature_norm: FeatureNorm | None = None

    def __post_init__(self) -> None:
        for flag in ("alpha", "beta", "lambda_", "w1", "w2"):
            require_at_least(f"--{flag.rstrip('_')}", getattr(self, flag), 0)
        require_at_least("--walk-length", self.walk_length, 1)
        require_choice("--feature-norm", self.feature_norm, FeatureNorm)

    def require_terms_of(self, method: Method) -> None:
        """Refuse an option for a term that the method lacks."""
        allowed = NmfOptions(alpha=self.alpha if method == "gnmf" else None)
        if method != "asnmf-srp" and self != allowed:
            name = next(name for name, value in vars(self).items() if value != vars(allowed)[name])
            flag = "no-encoder" if name == "encoder" else name.rstrip("_").replace("_", "-")
            raise UsageError(
                f"--{flag} sets a term that {method} does not have. "
                "Use --method asnmf-srp, or leave it out."
            )


@dataclass(frozen=True)
class ClusterOptions:
    """How to cluster a store. None leaves the choice to the preset, and the preset to the store."""

    method: Method = "smkcf"
    preset: Preset | None = None
    neighbors: int | None = None
    kernels: tuple[str, ...] = ()
    seed: int = 0
    restarts: int | None = None
    max_iter: int | None = None
    tol: float | None = None
    nmf: NmfOptions = NmfOptions()

    def __post_init__(self) -> None:
        require_choice("--method", self.method, Method)
        require_choice("--preset", self.preset, Preset)
        require_at_least("--neighbors", self.neighbors, 1)
        require_at_least("--seed", self.seed, 0)
        require_at_least("--restarts", self.restarts, 1)
        require_at_least("--max-iter", self.max_iter, 0)
        require_at_least("--tol", self.tol, 0)
        if self.method == "smkcf" and self.nmf != NmfOptions():
            raise UsageError(
                "--alpha, --beta, --lambda and their like belong to the NMF methods. "
                "Add --method asnmf-srp, or leave them out."
            )
