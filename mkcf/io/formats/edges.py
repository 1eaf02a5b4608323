"""A list of edges, copied once into a scratch file. Memory grows only with the samples."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.errors import InputError
from mkcf.io.formats.contents import Contents, FoundMatrix, IdList
from mkcf.io.formats.table import Roles, Rows, Table, whole_number
from mkcf.io.ids import ABSENT, MATCHING_BYTES, Texts, as_written, locate, repeats
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.protocol import Triples
from mkcf.io.sources.sparse import Sparse
from mkcf.io.sources.tree import Names, as_text
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from mkcf.types import Indices, Positions

_EDGE = np.dtype([("ends", "i4", 2), ("value", "f8")])
_JUDGED_EDGES = 2**16
_FREE = -1  # Python gives no object this hash
_MIXER = 0x9E3779B97F4A7C15  # odd, and with no pattern in its bits
_SAMPLE_BYTES = MATCHING_BYTES + 24  # while the ids are matched; numbering them takes less


class EdgeList(Sparse):
    """Unlike a sparse matrix, it keeps its zeros, and each value of a pair that is repeated.

    `places` gives the sample for each number in the file.
    """

    def __init__(self, origin: str, file: ScratchFile, places: Positions, samples: int) -> None:
        super().__init__(origin, (samples, samples), _EDGE["value"], file.size // _EDGE.itemsize)
        self._file = file
        self._places = places.astype(np.int32)

    def triples(self, entries: int) -> Iterator[Triples]:
        for start in range(0, self.stored, entries):
            count = min(entries, self.stored - start)
            edges = self._file.read(start * _EDGE.itemsize, count, _EDGE)
            firsts, seconds = edges["ends"].T
            yield self._places[firsts], self._places[seconds], edges["value"]

    def pairs(self, entries: int) -> Iterator[Triples]:
        return self.triples(entries)

    def transposed(self) -> "EdgeList":
        return self

    def _tidied(self, block: csr_array) -> csr_array:
        return block


class Numbering:
    """Numbers names from 0 as they are met.

    It is a hash table with open addressing that takes a whole block of names at each step. It
    holds only their hashes, so long names take no more memory than short ones.
    """

    def __init__(self) -> None:
        self.names = Texts()
        self._keys = np.full(2**10, _FREE, np.int64)
        self._numbers = np.full(2**10, ABSENT, np.int32)

    def number(self, names: NDArray[Any]) -> Indices:
        """`names` holds str or bytes. A name that comes as both gets two numbers."""
        while len(self._keys) < 2 * (len(self.names) + len(names)):
            self._grow()
        slots = self._claim(_hashes(names))
        numbers = self._numbers[slots]
        new = np.flatnonzero(numbers == ABSENT)
        firsts = np.sort(new[np.unique(slots[new], return_index=True)[1]])
        self._numbers[slots[firsts]] = len(self.names) + np.arange(len(firsts))
        self.names.extend(as_text(name).strip() for name in names[firsts].tolist())
        numbers[new] = self._numbers[slots[new]]
        return numbers

    def _claim(self, keys: NDArray[np.int64]) -> Positions:
        """Each key's slot: the first that holds it or was free, in growing steps from its own."""
        mask = len(self._keys) - 1
        slots = keys & mask
        waiting = np.flatnonzero(self._keys[slots] != keys)
        step = 0
        while len(waiting):
            wanted = keys[waiting]
            tried = (slots[waiting] + step) & mask
            slots[waiting] = tried
            is_free = self._keys[tried] == _FREE
            self._keys[tried[is_free]] = wanted[is_free]
            waiting = waiting[self._keys[tried] != wanted]
            step += 1
        return slots

    def _grow(self) -> None:
        is_taken = self._keys != _FREE
        keys = self._keys[is_taken]
        numbers = self._numbers[is_taken]
        self._keys = np.full(2 * len(is_taken), _FREE, np.int64)
        self._numbers = np.full(2 * len(is_taken), ABSENT, np.int32)
        self._numbers[self._claim(keys)] = numbers


def _hashes(names: NDArray[Any]) -> NDArray[np.int64]:
    """Bytes are mixed eight at a time, and their padding adds nothing."""
    if names.dtype == object:
        return np.fromiter(map(hash, names), np.int64, len(names))
    keys = np.zeros(len(names), np.uint64)
    for word in names.view(np.uint64).reshape(len(names), -1).T[::-1]:
        keys ^= word
        for _ in range(2):
            keys *= _MIXER
            keys ^= keys >> 32
    return keys.view(np.int64)


def read_edges(
    table: Table, options: ReadOptions, stated_ids: IdList | None, budget: Budget
) -> Contents:
    """The samples are `stated_ids`, or else those that the edges name."""
    origin = table.origin
    roles = Roles(table, options)
    ends, are_named = roles.ends()
    value = roles.edge_values(ends)
    if value is None and options.role == "distance":
        raise InputError(f"{origin} has no column of distances. Leave out --as distance.")
    if value is not None and options.role is None:
        raise InputError(
            f"{origin} has values in column {table.name(value)}. Say what they are: "
            "--as distance if small means near, or --as kernel if large does."
        )
    families = [] if stated_ids else roles.families(ends)
    file = ScratchFile()
    numbering = Numbering()
    numbers = [] if value is None else [value]
    for rows in table.blocks([*ends, *families], numbers, may_pack=not families):
        budget.grant(f"Reading {origin}", _SAMPLE_BYTES * len(numbering.names))
        file.append(_edges_of(table, rows, numbering, options.missing == "skip"))
    names = numbering.names
    del numbering
    if not names:
        raise InputError(f"{origin} has a header or comments (#), but no edges.")
    for name in (name for name in names if name.startswith("#") and table.layout()):
        raise InputError(
            f"{origin} has the id {name!r:.60}, but lines that start with # are comments. "
            "Take the # off the ids."
        )
    if stated_ids:
        ids, places = _among_stated(names, stated_ids, origin)
    else:
        ids, places = _in_own_order(_without_families(names) if families else names)
    edges = EdgeList(origin, file, places, len(ids))
    if not are_named:
        _require_varied_ends(edges, roles, ends)
    if not table.header and options.header is None:
        _doubt_first_row(table, edges, value is None)
    table.warnings += _doubt_role(edges, options)
    told = [
        f"{edges.stored:,} edges",
        *table.layout(),
        f"ids in columns {table.name(ends[0])} and {table.name(ends[1])}",
        "no values" if value is None else f"values in column {table.name(value)}",
    ]
    return Contents(
        [FoundMatrix("", edges, remark=", ".join(told), is_pairs=True, half="either")],
        Names(origin, ids),
        warnings=table.warnings,
        is_ordered=bool(stated_ids) or all(map(str.isdecimal, ids)),
    )


def _edges_of(table: Table, rows: Rows, numbering: Numbering, skips_missing: bool) -> NDArray[Any]:
    """`rows` has the two ends, perhaps their two families, and perhaps the values."""
    edges = np.empty(len(rows.places), _EDGE)
    edges["value"] = rows.numbers[:, 0] if rows.numbers.size else 1
    for at in np.flatnonzero(np.isnan(edges["value"]) & (not skips_missing)).tolist():
        raise InputError(
            f"{table.origin}: {table.place(rows.places[at])} has a missing value. "
            'Add --missing skip if it means "not a neighbour".'
        )
    ends = rows.texts[:2]
    is_packed = isinstance(ends[0], np.ndarray)
    names = np.stack(ends, axis=1) if is_packed else np.array(ends, object).T.copy()
    is_empty = names.view(np.uint8)[:, :: names.itemsize] == 0 if is_packed else names == ""
    for at in np.flatnonzero(is_empty).tolist():
        place = table.place(rows.places[at // 2])
        raise InputError(f"{table.origin}: {place} lacks an id. Mend or remove it.")
    for side, families in enumerate(rows.texts[2:]):
        pairs = zip(families, ends[side], strict=True)
        names[:, side] = [f"{family.strip() or 0}\t{own.strip()}" for family, own in pairs]
    edges["ends"] = numbering.number(names.ravel()).reshape(-1, 2)
    return edges


def _without_families(ids: Texts) -> Texts:
    """As in PLINK's id files: the individual ids or, if some repeat, FAMILY_INDIVIDUAL."""
    own = Texts(name.partition("\t")[2] for name in ids)
    return Texts(name.replace("\t", "_") for name in ids) if len(repeats(own)) else own


def _as_digits(names: Texts) -> Texts | None:
    """The names without their points and exponents, if all are whole numbers."""
    if None in map(whole_number, names):
        return None
    return Texts(name if name.isdecimal() else str(whole_number(name)) for name in names)


def _in_own_order(names: Texts) -> tuple[Texts, Positions]:
    """The distinct ids, and each name's place among them. Whole numbers are put in rising order."""
    ids = names = _as_digits(names) or names
    if all(name.isdecimal() and len(name) <= 18 for name in names):
        order = np.argsort(np.fromiter(map(int, names), np.int64, len(names)), kind="stable")
        ids = Texts(map(names.__getitem__, map(int, order)))
    is_first = np.ones(len(ids), bool)
    is_first[repeats(ids)] = False
    if is_first.all() and ids is names:
        return ids, np.arange(len(ids))
    ids = Texts(compress(ids, is_first))
    return ids, locate(names, ids)


def _among_stated(names: Texts, stated: IdList, origin: str) -> tuple[Texts, Positions]:
    """The stated ids, and each name's place among them. A header is in no edge."""
    ids = stated.texts
    if stated.may_have_header and locate(ids[:1], names)[0] == ABSENT:
        ids = stated.below_header()
    places = locate(as_written(names, ids), ids)
    if (places == ABSENT).any():
        places = locate(_as_digits(names) or names, _as_digits(ids) or ids)
    for at in np.flatnonzero(places == ABSENT)[:1].tolist():
        raise InputError(
            f"{origin} has an edge of {names[at]!r:.60}, which {stated.origin} does not list. "
            "Add it there or, to leave samples out, use --keep-samples."
        )
    return ids, places


def _require_varied_ends(edges: EdgeList, roles: Roles, ends: list[int]) -> None:
    """A column with one value throughout is no end, if the next column could be."""
    following = [column for column in roles.columns if column > ends[1]][:1]
    if edges.stored < 10 or not any(map(roles.could_be_ids, following)):
        return
    first_edge = next(edges.triples(1))
    for side, end in enumerate(ends):
        if all((some[side] == first_edge[side]).all() for some in edges.triples(_JUDGED_EDGES)):
            raise roles.no_end(end, "one value throughout")


def _doubt_first_row(table: Table, edges: EdgeList, has_no_values: bool) -> None:
    """Warn if it could be pandas' default names, or two words that no other edge has."""
    row = [cell for column in range(table.width) for cell in table.cells(column)[:1]]
    is_alone = False
    if has_no_values:
        ends = np.concatenate(next(edges.triples(1))[:2])
        is_alone = sum(np.isin(some[:2], ends).sum() for some in edges.triples(_JUDGED_EDGES)) == 2
    if is_alone or row == ["0", "1", "2"]:
        table.warn(
            f"its first row ({', '.join(row)[:80]}) is read as an edge. "
            "If it is a header, add --header; if not, --no-header."
        )


def _doubt_role(edges: EdgeList, options: ReadOptions) -> Iterator[str]:
    """A sample is nearest to itself, so its pair with itself shows which way the values run."""
    firsts, seconds, values = next(edges.triples(_JUDGED_EDGES))
    is_known = np.isfinite(values)
    own = values[is_known & (firsts == seconds)]
    others = values[is_known & (firsts != seconds)]
    if len(own) < 3 or not len(others):
        return
    below = np.mean(others < np.median(own))
    above = np.mean(others > np.median(own))
    if options.role == "kernel" and below < 0.05 and above > 0.5 and len(np.unique(others)) > 9:
        yield (
            f"{edges.origin} has its lowest values where a sample is paired with itself, as "
            "e-values and distances do. If small means near, use --as distance."
        )
    if options.role == "distance" and above < 0.05 and below > 0.5:
        yield (
            f"{edges.origin} has its highest values where a sample is paired with itself. "
            "If large means near, use --as kernel."
        )
