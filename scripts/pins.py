"""Rewrites requirements/ from pyproject.toml, keeping each pin that still fits.

All extras are resolved together, and each file after `pax.txt` lists only what it adds. `docs.txt`
is complete in itself, since the site is built without importing the package.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path("requirements")
EXTRAS = ("pax", "cuda12", "tpu", "dev")
DOCS = "--group=docs"


def resolve(sources: list[str], preferred: set[str]) -> set[str]:
    with tempfile.NamedTemporaryFile("w+", suffix=".txt") as pins:
        pins.write("\n".join(preferred))
        pins.flush()
        command = [sys.executable, "-m", "uv", "pip", "compile", *sources, "--quiet"]
        command += ["--no-header", "--no-annotate", "--output-file", pins.name]
        subprocess.run(command, check=True)
        return set(Path(pins.name).read_text().split())


def package_with(*extras: str) -> list[str]:
    return ["pyproject.toml", *(f"--extra={extra}" for extra in extras)]


def write(name: str, pins: set[str]) -> None:
    (FOLDER / f"{name}.txt").write_text("".join(f"{pin}\n" for pin in sorted(pins)))


def main() -> None:
    files = (FOLDER / f"{name}.txt" for name in (*EXTRAS, "docs"))
    current = {pin for file in files for pin in file.read_text().split()}
    together = resolve([*package_with(*EXTRAS), DOCS], current)
    base = resolve(package_with("pax"), together)
    for extra in EXTRAS:
        pins = resolve(package_with("pax", extra), together)
        write(extra, base if extra == "pax" else pins - base)
    write("docs", resolve([DOCS], together))


if __name__ == "__main__":
    main()
