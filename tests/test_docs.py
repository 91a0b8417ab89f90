"""The docs' examples run, their commands exist, and their links lead somewhere."""

import re
import shlex
import textwrap
from pathlib import Path

import pytest

import praxis_cudnn_attn
from praxis_cudnn_attn.tools.cli import arguments
from scripts import tables
from tests.support.backends import needs_mosaic
from tests.support.hardware import Record

ROOT = Path(__file__).parent.parent
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


def blocks(text, language):
    found = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    return [textwrap.dedent(block) for block in found]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(PAGES[page], "python")], ids=lambda page: page.name
)
def test_examples_run(page):
    exec("\n".join(blocks(PAGES[page], "python")), {"__name__": page.stem})


def test_commands_exist():
    text = "\n".join(PAGES.values())
    commands = re.findall(r"^praxis-cudnn-attn (.*)", "".join(blocks(text, "sh")), re.MULTILINE)
    parsed = {arguments.parse(shlex.split(line, comments=True)).command for line in commands}
    assert parsed == {"train", "install-pax", "explain", "verify", "tune", "doctor", "bench"}
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE)) == set(targets)


def test_links_lead_somewhere():
    """Those within the checkout, since no test uses the network."""
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", PAGES[target].lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings]


def test_every_public_name_is_in_the_reference():
    reference = PAGES[ROOT / "docs" / "reference.md"]
    assert [name for name in praxis_cudnn_attn.__all__ if f"`{name}" not in reference] == []


@needs_mosaic
def test_the_support_table_is_current():
    assert PAGES[ROOT / "docs" / "support.md"] == tables.support(), "Run `make tables`."


def test_the_table_of_real_hardware_follows_the_records(tmp_path):
    assert PAGES[ROOT / "docs" / "hardware.md"] == tables.hardware(), "Run `make tables`."
    assert "| none |" in tables.hardware(tmp_path)
    record = Record(tmp_path)
    for outcome in ("passed", "passed", "failed"):
        record.pytest_runtest_logreport(
            pytest.TestReport("a.py::test", ("a.py", 0, ""), {}, outcome, None, "call", duration=2)
        )
    record.pytest_sessionfinish()
    assert "| 1 failed, 2 passed | 6 |" in tables.hardware(tmp_path)
