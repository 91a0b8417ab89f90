"""A hook for MkDocs, which makes the README the site's first page."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

README = Path(__file__).resolve().parent.parent / "README.md"


def on_files(files: Any, config: Any) -> None:
    # On the site, the README lies beside the pages that it links to.
    text = README.read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=text))
