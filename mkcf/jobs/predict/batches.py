"""New samples are searched a batch at a time, so that their lists stay small."""

from collections.abc import Iterator
from typing import NamedTuple

from mkcf.core.neighbors.lists import Neighbors
from mkcf.io.sources.protocol import Source
from mkcf.io.sources.row_blocks import row_blocks
from mkcf.spans import spans
from mkcf.types import Block, Floats

BATCH_ROWS = 1024


class Batch(NamedTuple):
    lists: Neighbors
    unseen: Floats | float = 0.0  # squared distance from the neighbours that the scores leave out


def batches(source: Source, memory: int, height: int = BATCH_ROWS) -> Iterator[Block]:
    for block in row_blocks(source, memory):
        for span in spans(block.shape[0], height):
            yield block[span]
