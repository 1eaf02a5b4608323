"""Noticing that an output folder is replaced while it is read."""

from pathlib import Path

from mkcf.errors import InputError


class Unreplaced:
    """Watches a folder's marker file, which a replacement removes first and puts back last.

    While the marker stands, all that was read belongs to it. A `with` block checks that at its
    end, so that a replacement is also named as the cause of any error inside.
    """

    def __init__(self, marker: Path) -> None:
        self._marker = marker
        self._first_stamp = self._stamp()

    def require(self) -> None:
        if self._stamp() != self._first_stamp:
            raise InputError(
                f"{self._marker.parent} was replaced or removed while this command was reading "
                "it. Run the command again once nothing is writing there."
            )

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.require()

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = self._marker.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_ino, status.st_mtime_ns
