"""A sweep's folder: a table, and a result for each number of clusters."""

from collections.abc import Iterable
from pathlib import Path

from mkcf.io.store import results
from mkcf.io.store.atomic import OutputFolder, Unreplaced
from mkcf.io.store.results import starts_with

TABLE = "sweep.tsv"


class Sweep:
    """A folder of results for several numbers of clusters."""

    def __init__(self, path: Path) -> None:
        with Unreplaced(path / TABLE):
            self.path, self.table = path, results.read_table(path / TABLE)
            still_there = map(results.ResultFolder, members(path))
            self.results = {result.run["clusters"]: result for result in still_there}
        self.counts = [int(clusters) for clusters in self.table["clusters"]]

    def ranking(self) -> list[int]:
        """The numbers of clusters, best first. A sweep of mkcf 0.1.0 marks only its best few."""
        if "rank" in self.table:
            return [count for _, count in sorted(zip(self.table["rank"], self.counts, strict=True))]
        rows = zip(self.table["stability"], self.counts, self.table["suggested"], strict=True)
        return [count for _, count, suggested in sorted(rows, reverse=True) if suggested]


def is_sweep(path: Path) -> bool:
    return starts_with(path / TABLE, "clusters\tstability") and not results.is_result(path)


def member_name(method: str, clusters: int) -> str:
    return f"{method}-k{clusters}"


def members(path: Path) -> list[Path]:
    """The results that the sweep wrote, by rising number. Users may keep others beside them."""
    counts = [line.split("\t")[0] for line in (path / TABLE).read_text("utf-8").splitlines()[1:]]
    ending = f" --clusters {','.join(counts)}"
    found = []
    for count in counts:
        candidates = filter(results.is_result, path.glob(f"*-k{count}"))
        own = [c for c in candidates if results.ResultFolder(c).run["command"].endswith(ending)]
        found += own if len(own) == 1 else []
    return found


def sweep_folder(path: Path, method: str, counts: Iterable[int]) -> OutputFolder:
    names = [TABLE, *(member_name(method, clusters) for clusters in counts)]
    return OutputFolder(path, "mkcf sweep", names, _entries, rf"[^/]+/(?:{results.FILES})")


def _entries(path: Path) -> list[str]:
    return [TABLE, *(member.name for member in members(path))] if is_sweep(path) else []
