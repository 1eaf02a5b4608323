"""What a file offers as data, and the plain way to find it: every numeric matrix below a group."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from mkcf.errors import InputError
from mkcf.io.ids import Texts
from mkcf.io.sources import limits
from mkcf.io.sources.dense import Triangle
from mkcf.io.sources.protocol import Half
from mkcf.io.sources.sparse import Sparse, decode
from mkcf.io.sources.tree import Array, Group, Names, Node, Opaque, Transposed, first_few
from mkcf.options import Role
from mkcf.types import Positions

LABEL_NAME = re.compile(r"(?i)(.*[ _.])?(labels?|class|target|cluster|truth)|cell[ _.]?type")


@dataclass(frozen=True)
class FoundMatrix:
    name: str  # "" for a file's only array, which is named after the file
    node: Array | Sparse
    is_features: bool = False  # by its format's convention, even if it is square
    feature_names: Array | None = None
    remark: str = ""
    ids: Array | None = None  # of this matrix alone; they take the place of the file's
    columns: Positions | None = None  # the features that are data, if not all are
    # The rest is for a matrix of pairs in a file that shows its own layout.
    is_pairs: bool = False
    half: Half | None = None
    triangle: Triangle | None = None  # if the node is a vector that holds one
    role: Role | None = None  # where the format settles it

    def transposed(self, remark: str) -> "FoundMatrix":
        node = self.node.transposed() if isinstance(self.node, Sparse) else Transposed(self.node)
        return replace(self, node=node, remark=", ".join(filter(None, [self.remark, remark])))


@dataclass(frozen=True)
class Contents:
    matrices: list[FoundMatrix]
    ids: Array | None = None
    unused: list[str] = field(default_factory=list)
    convention: str = ""  # the format, if it settles which axis holds the samples
    warnings: list[str] = field(default_factory=list)
    has_id_file: bool = False  # whether the ids come from a file beside this one
    is_table: bool = False  # then the ids name its rows, even if the samples are its columns
    is_ordered: bool = True  # whether the samples have an order that the file's maker chose


class IdList(Names):
    """A file of ids. Only the number of samples can show that its first line is a header."""

    def __init__(self, origin: str, texts: Texts, may_have_header: bool = False) -> None:
        super().__init__(origin, texts)
        self.may_have_header = may_have_header

    def below_header(self) -> Texts:
        return Texts(itertools.islice(self.texts, 1, None))

    def for_samples(self, count: int) -> Texts | None:
        """None if it lists another number of ids."""
        if self.may_have_header and self.size == count + 1:
            return self.below_header()
        return self.texts if self.size == count else None


def walk(group: Group) -> Iterator[tuple[str, Node]]:
    """Every array and sparse matrix below a group, with its path."""
    seen = itertools.count(1)

    def below(parent: Group, steps: tuple[str, ...]) -> Iterator[tuple[str, Node]]:
        limits.check(group.origin, "or more nested groups", len(steps), limits.DEPTH)
        for name in parent.sorted_names():
            limits.check(group.origin, "or more members", next(seen), limits.MEMBERS)
            node = parent.get(name)
            if node is None:
                continue
            node = decode(node)
            if isinstance(node, Group):
                yield from below(node, (*steps, name))
            else:
                yield "/".join((*steps, name)), node

    return below(group, ())


def matrices_at(node: Node, name: str) -> tuple[list[FoundMatrix], list[str]]:
    """The matrix that a node is, or those that it holds, and the names of what else is there."""
    if isinstance(node, Sparse) or (isinstance(node, Array) and node.is_numeric):
        return [FoundMatrix(name, node)], []
    if not isinstance(node, Group):
        kind = "text" if isinstance(node, Array) and node.is_text else "not real numbers"
        raise InputError(f"{node.origin} holds values that are {kind}. Give a numeric matrix.")
    matrices = []
    unused = []
    prefix = f"{name}/" if name and node.is_matlab else ""
    for path, found in walk(node):
        is_numeric = isinstance(found, Sparse) or (isinstance(found, Array) and found.is_numeric)
        if is_numeric and isinstance(found, Array | Sparse) and not is_vector(found):
            matrices.append(FoundMatrix(prefix + path, found))
        elif isinstance(found, Opaque):
            unused.append(f"{path} ({found.kind})")
        elif isinstance(found, Array) and not found.is_vector:
            unused.append(f"{path} (not real numbers)")
        elif path != "ids" or is_numeric:
            unused.append(path)
    if not matrices:
        only = f", only {first_few(unused)}" if unused else ""
        raise InputError(
            f"{node.origin} holds no numeric matrix{only}. "
            "A vector is data only when picked with FILE::path."
        )
    return matrices, unused


def is_vector(node: Array | Sparse) -> bool:
    return sum(length > 1 for length in node.shape) <= 1 or 0 in node.shape
