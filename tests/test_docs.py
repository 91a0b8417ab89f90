"""The manual's examples run, its links lead somewhere, and its tables are current."""

import re
import subprocess
import sys

import pytest

import praxis_cudnn_attn
from praxis_cudnn_attn import testing
from scripts import api_page, tables
from tests.support.backends import needs_triton_on_b200
from tests.support.hardware import Record
from tests.support.manual import PAGES, ROOT, blocks

# Keras would give the same result if it ignored the replacement, or swallowed an error from it.
KERAS_CALLS_OURS = """
from praxis_cudnn_attn.attention import selection
with selection.recording() as choices:
    layer(x, x, use_causal_mask=True)
assert choices
"""


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(PAGES[page], "python")], ids=lambda page: page.name
)
def test_examples_run(page):
    examples = "\n".join(blocks(PAGES[page], "python"))
    if "keras" in examples:  # they choose Keras's backend and replace a function of JAX's
        subprocess.run([sys.executable, "-c", examples + KERAS_CALLS_OURS], cwd=ROOT, check=True)
    else:
        exec(examples, {"__name__": page.stem})


def test_links_lead_somewhere():
    """Those within the checkout, since no test uses the network."""
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", PAGES[target].lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w-]", "", title.replace(" ", "-")) for title in headings]
                assert anchor in anchors, (page, anchor)


def test_the_api_page_is_current_and_has_every_public_name():
    page = PAGES[ROOT / "docs/api.md"]
    assert page == api_page.text(), "Run `make tables`."
    listed = re.findall(r"^(?:### |- `)(\w+)`?$", page, re.MULTILINE)
    assert {*praxis_cudnn_attn.__all__, *testing.__all__} - set(listed) == {"testing"}


@needs_triton_on_b200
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
    assert "| the conformance suite | 1 failed, 2 passed |" in tables.hardware(tmp_path)
