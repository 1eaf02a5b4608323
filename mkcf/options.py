"""What a user can ask for. Light to import, so that `--help` stays quick."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass
from typing import Any, Literal, NamedTuple, get_args, get_origin

from mkcf.errors import UsageError

Role = Literal["kernel", "distance", "features"]
Layout = Literal["upper", "lower", "condensed", "edges"]
Missing = Literal["skip"]
Join = Literal["inner", "outer"]
KernelScale = Literal["none", "unit", "centered"]
Scale = Literal["none", "unit", "standard", "minmax", "tfidf", "counts", "sqrt"]
Metric = Literal["cosine", "euclidean"]
PresetName = Literal["default", "paper"]
SearchMode = Literal["auto", "exact", "approx"]
Method = Literal["smkcf", "asnmf-srp", "nmf", "rnmf", "gnmf"]
FeatureNorm = Literal["l21", "frobenius"]
KernelFormat = Literal["npz", "mtx"]

LISTS = ("kernels", "drop_columns")  # the options that take several names


def flag_of(name: str) -> str:
    """How the command line spells an option."""
    return "--as" if name == "role" else "--" + name.rstrip("_").replace("_", "-")


def require_choice(flag: str, value: str | None, choices: Any) -> None:
    if value is not None and value not in get_args(choices):
        raise UsageError(f"{flag} is one of {', '.join(get_args(choices))}, not {value!r}.")


def require_at_least(flag: str, value: float | None, least: float) -> None:
    if value is not None and not least <= value < math.inf:
        raise UsageError(f"{flag} must be {least} or more, not {value}.")


def _require_valid(options: Any, **least: int) -> None:
    """Each option must be one of the choices that its type lists, and reach its `least` value."""
    for field in fields(options):
        flag, value = flag_of(field.name), getattr(options, field.name)
        for kind in (field.type, *get_args(field.type)):
            if get_origin(kind) is Literal:
                require_choice(flag, value, kind)
        if field.name in least:
            require_at_least(flag, value, least[field.name])


@dataclass(frozen=True)
class Share:
    """One of `count` shares of a build, counted from 1."""

    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Share":
        match = re.fullmatch(r"(\d+)/(\d+)", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UsageError(f"--part {text} is not a share. Write I/N, with I from 1 to N.")
        return cls(int(match[1]), int(match[2]))


class Weight(NamedTuple):
    """The weight that a user gives to a kernel, or to all the kernels of an array."""

    name: str
    value: float

    def __str__(self) -> str:
        return f"{self.name}={self.value!r}"


def parse_weights(weights: str | Mapping[str, float]) -> tuple[Weight, ...]:
    try:
        words = weights.split(",") if isinstance(weights, str) else ()
        pairs = weights.items() if isinstance(weights, Mapping) else (w.split("=") for w in words)
        parsed = tuple(Weight(name.strip(), float(value)) for name, value in pairs)
    except ValueError:
        raise UsageError(f"--weights {weights} is not a list such as rna=2,protein=1.") from None
    for weight in parsed:
        require_at_least(f"The weight of {weight.name}", weight.value, 0)
    if len(dict(parsed)) < len(parsed):
        raise UsageError(f"--weights {weights} names something twice.")
    return parsed


def require_confidence(least: float | None) -> None:
    if least is not None and not 0 <= least <= 1:
        raise UsageError(f"--min-confidence must be from 0 to 1, not {least}.")


@dataclass(frozen=True)
class ReadOptions:
    """How to read inputs. None leaves the choice to the reader."""

    role: Role | None = None
    delimiter: str | None = None
    header: bool | None = None
    id_column: str | None = None
    drop_columns: tuple[str, ...] = ()
    encoding: str = "utf-8-sig"
    _: KW_ONLY
    layout: Layout | None = None
    value_column: str | None = None
    ids: str | None = None
    missing: Missing | None = None
    transpose: bool = False
    stack: bool = False
    join: Join | None = None
    keep_samples: str | None = None
    keep_features: str | None = None
    batch: str | None = None

    def __post_init__(self) -> None:
        _require_valid(self)


@dataclass(frozen=True)
class BuildOptions:
    """What goes into a store. None leaves the choice to the preset."""

    preset: PresetName = "default"
    neighbors: int | None = None
    scale: Scale | None = None
    metric: Metric | None = None
    search: SearchMode = "auto"
    features: bool = True  # whether to keep a copy of them
    _: KW_ONLY
    kernel_scale: KernelScale | None = None
    with_features: bool = False

    def __post_init__(self) -> None:
        _require_valid(self, neighbors=1)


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
        _require_valid(self, alpha=0, beta=0, lambda_=0, w1=0, w2=0, walk_length=1)

    def require_terms_of(self, method: Method) -> None:
        """Refuse an option for a term that the method lacks."""
        allowed = NmfOptions(alpha=self.alpha if method == "gnmf" else None)
        if method != "asnmf-srp" and self != allowed:
            name = next(name for name, value in vars(self).items() if value != vars(allowed)[name])
            flag = "--no-encoder" if name == "encoder" else flag_of(name)
            raise UsageError(
                f"{flag} sets a term that {method} does not have. "
                "Use --method asnmf-srp, or leave it out."
            )


@dataclass(frozen=True)
class ClusterOptions:
    """How to cluster a store. None leaves the choice to the preset, and the preset to the store."""

    method: Method = "smkcf"
    preset: PresetName | None = None
    neighbors: int | None = None
    kernels: tuple[str, ...] = ()
    seed: int = 0
    restarts: int | None = None
    max_iter: int | None = None
    tol: float | None = None
    nmf: NmfOptions = NmfOptions()
    min_size: int | None = None
    weights: tuple[Weight, ...] = ()
    min_confidence: float | None = None

    def __post_init__(self) -> None:
        _require_valid(self, neighbors=1, seed=0, restarts=1, max_iter=0, tol=0, min_size=1)
        require_confidence(self.min_confidence)
        self.nmf.require_terms_of(self.method)


def identity(options: ReadOptions | BuildOptions) -> dict[str, Any]:
    """The options as JSON, to tell whether a store is up to date.

    Keyword-only fields came after 0.1.0. They count only when set, so older stores keep their key.
    """
    values = ((field, getattr(options, field.name)) for field in fields(options))
    return {
        field.name: list(value) if isinstance(value, tuple) else value
        for field, value in values
        if not field.kw_only or value != field.default
    }


def command_line(command: str, arguments: Sequence[str], *options: Any, **more: Any) -> str:
    """The shell command that asks for these options. Defaults are left out."""
    words = ["mkcf", command]
    words += [f"./{word}" if word.startswith("-") and word != "-" else word for word in arguments]
    chosen = [item for group in options for item in _chosen(group)]
    for name, value in [*chosen, *more.items()]:
        if isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        elif value is not None:
            items = value if isinstance(value, tuple) else [value]
            words += [flag_of(name), ",".join(map(str, items))]
    return shlex.join(words)


def _chosen(options: Any) -> Iterator[tuple[str, Any]]:
    for field in fields(options):
        value = getattr(options, field.name)
        if is_dataclass(value):
            yield from _chosen(value)
        elif value != field.default:
            yield field.name, value
