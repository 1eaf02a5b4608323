"""What MATLAB's two formats share: cell arrays and text."""

from collections.abc import Callable
from functools import partial

from mkcf.io.sources import limits
from mkcf.io.sources.tree import Array, Members, Node, Opaque, Strings, inside


class Variables(Members):
    is_matlab = True


def characters(codes: Array) -> Node:
    """A char matrix: one string for each row, padded with spaces."""
    if len(codes.shape) != 2:
        return Opaque(codes.origin, "text with more than two axes")
    rows, width = codes.shape
    limits.check(codes.origin, "characters in a string", width, limits.LINE)
    encoding = {1: "utf-8", 2: "utf-16-le", 4: "utf-32-le"}[codes.dtype.itemsize]

    def text(row: int) -> str:
        line = codes.read((slice(row, row + 1), slice(0, width)))
        decoded = line.astype(codes.dtype.newbyteorder("<")).tobytes().decode(encoding)
        return decoded.rstrip(" ") if rows > 1 else decoded

    return Strings(codes.origin, rows, text)


def cell_array(origin: str, count: int, cell: Callable[[int, str], Node]) -> Node:
    """A vector of text if the cells hold only text, and otherwise a group with members 0, 1, ..."""

    def text(number: int) -> str:
        content = cell(number, origin)
        return content.text(0) if isinstance(content, Strings) and content.size else ""

    # A cell array too long to be a group can only be text, so its first cells settle it.
    judged = (cell(i, origin) for i in range(count if count <= limits.LAYERS else 16))
    filled = (content for content in judged if not _is_empty(content))
    if isinstance(next(filled, None), Strings) and all(isinstance(c, Strings) for c in filled):
        return Strings(origin, count, text)
    if count > limits.LAYERS:
        return Opaque(origin, f"a cell array of more than {limits.LAYERS} cells")
    return Variables(
        origin, {str(i): partial(cell, i, inside(origin, str(i))) for i in range(count)}
    )


def _is_empty(content: Node) -> bool:
    if isinstance(content, Array):
        return not content.size
    return isinstance(content, Opaque) and content.kind == "empty"
