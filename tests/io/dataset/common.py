from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd

import mkcf
from mkcf.io.dataset.loading import open_dataset
from mkcf.io.sources.row_blocks import reading_memory, row_blocks
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from mkcf.result import dense


class Said(mkcf.Reporter):
    notes = warnings = ""

    def note(self, message):
        self.notes += message + "\n"

    def warn(self, message):
        self.warnings += message + "\n"


def table(path, ids, features):
    """Ids and features are letters. A value depends on its two letters alone."""
    Path(path).parent.mkdir(exist_ok=True)
    pd.DataFrame(values(ids, features), list(ids), list(features)).to_csv(path, index_label="id")
    return path


def values(ids, features):
    return np.add.outer([1000.0 * ord(name) for name in ids], [ord(name) / 2 for name in features])


def lines(path, *texts):
    Path(path).write_text("".join(f"{text}\n" for text in texts))
    return path


def assembled(*inputs, **options):
    """What the inputs hold once they are assembled, and what the user is told."""
    with open_dataset(inputs, ReadOptions(**options), Budget()) as dataset:
        dataset.report(said := Said())
        blocks = (row_blocks(one.source, reading_memory(one.source)) for one in dataset.inputs)
        return SimpleNamespace(
            dataset=dataset,
            ids=dataset.ids and list(dataset.ids),
            views=[np.vstack(list(map(dense, view))) for view in blocks],
            notes=said.notes,
            warnings=said.warnings,
        )
