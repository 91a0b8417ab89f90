"""The manual's pages, and the code in them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
_FILES = README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))
PAGES = {path: path.read_text(encoding="utf-8") for path in _FILES}

# The README's models have 2B parameters, and train for ever.
_SHRINK = """
def shrink(experiment, long_task):
    def task(self):
        config = long_task(self)
        config.train.set(num_train_steps=2, save_interval_steps=2)
        return config

    experiment.task = task
    experiment.NUM_LAYERS, experiment.MODEL_DIMS, experiment.HIDDEN_DIMS = 1, 128, 128
    experiment.VOCAB_SIZE, experiment.MAX_SEQ_LEN = 64, 320

shrink(Layer2B, Layer2B.task)
shrink(Fused2B, lm_cloud.LmCloudSpmd2B.task)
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
