"""The manual's pages, and the code in them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
_FILES = README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))
PAGES = {path: path.read_text(encoding="utf-8") for path in _FILES}

# The README's model has 2B parameters, and trains for ever.
_SHRINK = """
Fused2B.NUM_LAYERS, Fused2B.MODEL_DIMS, Fused2B.HIDDEN_DIMS = 1, 128, 128
Fused2B.VOCAB_SIZE, Fused2B.MAX_SEQ_LEN = 64, 320
def task(self):
    config = lm_cloud.LmCloudSpmd2B.task(self)
    config.train.set(num_train_steps=2, save_interval_steps=2)
    return config
Fused2B.task = task
"""


def blocks(text, language):
    found = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def commands(text):
    """Each line of each shell block, without its comment."""
    return [line.partition(" #")[0].strip() for line in "".join(blocks(text, "sh")).splitlines()]


def write_the_readme_s_experiment(folder):
    """Made small, and under the file name that its first line gives."""
    (example,) = blocks(PAGES[README], "python")
    (folder / example.splitlines()[0].removeprefix("# ")).write_text(example + _SHRINK)
