"""Prints the state of this installation, and the remedy for each problem."""

import argparse
import dataclasses

from praxis_cudnn_attn.tools import logs
from praxis_cudnn_attn.tools.cli import display
from praxis_cudnn_attn.tools.doctor.checks import changes_to_other_code, examine


def run(options: argparse.Namespace) -> int:
    with display.progress() as say, logs.quiet():
        checks = examine(say)
        changes = changes_to_other_code()
    failed = [check.name for check in checks if check.status == "failed"]
    if options.json:
        found = list(map(dataclasses.asdict, checks))
        display.print_json({"passed": not failed, "checks": found, "changes": changes})
    else:
        print(f"FAIL: {', '.join(failed)}." if failed else "PASS: nothing is broken.")
        for check in checks:
            if check.remedy:
                verb = "mend" if check.status == "failed" else "use"
                print(f"To {verb} {check.name}: {check.remedy}")
        print()
        rows = ((check.name, check.status, check.detail) for check in checks)
        display.table("This installation", ("Check", "Result", "Found"), rows)
        display.table(
            "What this package changes in other code",
            ("Names", "When", "Why"),
            (("\n".join(one["names"]), one["when"], one["why"]) for one in changes),
        )
    return 1 if failed else 0
