"""A hook for MkDocs, which adds the README as the site's first page, and the changelog."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

CHECKOUT = Path(__file__).resolve().parent.parent
PAGES = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}


def on_files(files: Any, config: Any) -> None:
    """Adds `PAGES` to the site's files. MkDocs calls it by this name."""
    for source, page in PAGES.items():
        # On the site, these lie beside the pages that they link to.
        text = (CHECKOUT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
