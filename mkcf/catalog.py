"""What a store holds. Shared by the numerics and the files."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray

# similarity, distance: the values of a precomputed matrix
# sqeuclidean, dot: computed between rows of scaled features
Measure = Literal["similarity", "distance", "sqeuclidean", "dot"]


@dataclass(frozen=True)
class Ranking:
    """One ordering of every sample's neighbours."""

    source: str  # the array that it comes from: rbf, or KH.0 in a stack
    measure: Measure
    unit_rows: bool = False  # then the cosine of two samples is 1 - sqeuclidean / 2
    mean_sqeuclidean: float | None = None  # over all pairs of samples
    recall: float | None = None  # measured, where the search was approximate
    kernel_scale: str = "none"  # what was done to a precomputed kernel before it was ranked
    zero_is_unrelated: bool = True  # then only a positive similarity makes an edge
    unrelated: float | None = None  # a value that only says "unrelated", and is in no list

    @property
    def sign(self) -> int:
        """A value times this is a score: the higher, the nearer."""
        return 1 if self.measure in ("similarity", "dot") else -1


@dataclass(frozen=True)
class Recipe:
    """How one sparse kernel is made from the first `width` neighbours of a ranking."""

    name: str
    ranking: int
    width: int
    weighting: str
    parameters: tuple[float, ...] = ()
    keeps_ties: bool = False  # whether it also takes the neighbours that tie with the last of those


class Links(NamedTuple):
    """Pairs of samples, such as the edges of a spanning forest, and their values."""

    first: "NDArray[Any]"
    second: "NDArray[Any]"
    values: "NDArray[Any]"

    def take(self, chosen: Any) -> "Links":
        return Links(self.first[chosen], self.second[chosen], self.values[chosen])
