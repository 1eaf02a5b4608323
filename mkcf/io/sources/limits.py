"""What a file may claim about itself. Each limit is far above real use."""

from mkcf.errors import InputError
from mkcf.memory import MIB, format_size

AXIS = 2**31 - 1
VECTOR = 2**48
CHUNK_BYTES = 4096 * MIB
CHUNKS = 2**24
LAYERS = 1024
CELLS = 2**20
MEMBERS = 4096
DEPTH = 16
LINE = 4 * MIB
METADATA_BYTES = 4 * MIB
# Anything may unpack to FREE_BYTES; beyond that, to EXPANSION times what it stores.
FREE_BYTES = 256 * MIB
EXPANSION = 100_000
# A sparse matrix may have this many rows and columns, plus SPARSE_SPREAD for each stored entry.
SPARSE_SHAPE = (2**20, 2**25)
SPARSE_SPREAD = 16


def check(origin: str, what: str, claimed: int, limit: int) -> None:
    if not 0 <= claimed <= limit:
        raise InputError(
            f"{origin} claims {claimed:,} {what}; mkcf's limit is {limit:,}. "
            "If the file is not damaged, save the data again in a plainer form."
        )


def check_expansion(origin: str, stored: int, unpacked: int) -> None:
    if unpacked > max(FREE_BYTES, EXPANSION * stored):
        raise InputError(
            f"{origin} stores {format_size(stored)} but claims to hold {format_size(unpacked)}. "
            "It is damaged or mostly unwritten; if it is mostly zeros, save it as a sparse matrix."
        )
