"""One zip file that holds all that is known so far, whenever the run is killed."""

import contextlib
import json
import os
import zipfile
from pathlib import Path
from typing import Any

# A host may refuse to return a large file, and the cause of a failure is at the end of its log.
_LOG_BYTES = 100_000


class Archive:
    """A zip file of `results` as results.json, the printed lines, and each file under `scratch`."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path = path
        self.scratch = scratch
        self.results: dict[str, Any] = {}
        self._lines: list[str] = []

    def say(self, text: str) -> None:
        """Saves a line and then prints it, so that whatever has been printed is in the archive."""
        self._lines.append(text)
        self.save()
        print(text, flush=True)

    def save(self) -> None:
        """Writes the whole archive anew, and renames it into place."""
        partial = self.path.with_suffix(".partial")
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("results.json", json.dumps(self.results, indent=1) + "\n")
            archive.writestr("printed.txt", "\n".join(self._lines) + "\n")
            for file in filter(Path.is_file, sorted(self.scratch.rglob("*"))):
                with contextlib.suppress(FileNotFoundError):  # a worker has renamed it
                    archive.writestr(str(file.relative_to(self.scratch)), _content(file))
        os.replace(partial, self.path)


def _content(file: Path) -> bytes:
    """Reads a file, or only the end of it if it is a log."""
    with file.open("rb") as stream:
        if file.suffix == ".log":
            stream.seek(max(file.stat().st_size - _LOG_BYTES, 0))
        return stream.read()
