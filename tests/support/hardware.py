"""Leaves a record of a `--gpu` run, from which docs/hardware.md is written."""

import collections
import datetime
import json
import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "docs" / "hardware"


class Record:
    """A pytest plugin that counts the outcomes, and writes them to a JSON file in `folder`."""

    def __init__(self, folder=FOLDER):
        self.folder = folder
        self.failures = []
        self.outcomes, self.seconds = collections.Counter(), collections.Counter()

    def pytest_runtest_logreport(self, report):
        self.seconds[report.nodeid.partition("::")[0]] += report.duration
        if report.failed:
            self.failures.append(report.nodeid)
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1

    def pytest_sessionfinish(self):
        import jax

        from praxis_cudnn_attn.attention.checks import store
        from praxis_cudnn_attn.attention.target import current_target

        if not self.outcomes:
            return
        target = current_target()
        count = jax.local_device_count()
        record = {
            "card": target.name,
            "count": count,
            "date": datetime.date.today().isoformat(),
            "versions": store.versions(target),
            "what": "the conformance suite",
            "results": dict(self.outcomes),
            "failures": sorted(set(self.failures)),
            "seconds": {name: round(seconds, 1) for name, seconds in sorted(self.seconds.items())},
        }
        name = re.sub(r"\W+", "-", f"{target.name} x{count} jax {jax.__version__}").lower()
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
