"""What a user can ask for. Light to import, so that `--help` stays quick."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["kernel", "distance", "features"]
Scale = Literal["none", "unit", "standard", "minmax", "tfidf", "counts"]
Metric = Literal["cosine", "euclidean"]
Preset = Literal["default", "paper"]
Search = Literal["exact", "approx"]
Method = Literal["smkcf", "asnmf-srp", "nmf", "rnmf", "gnmf"]


@dataclass(frozen=True)
class ReadOptions:
    """How to read inputs. None leaves the choice to the reader."""

    role: Role | None = None
    delimiter: str | None = None
    header: bool | None = None
    id_column: str | None = None
    drop_columns: tuple[str, ...] = ()
    encoding: str = "utf-8-sig"
