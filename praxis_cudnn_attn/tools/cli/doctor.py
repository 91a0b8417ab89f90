"""The `doctor` command, which prints the state of this installation, with remedies."""

import argparse
import dataclasses

from praxis_cudnn_attn.tools import logs
from praxis_cudnn_attn.tools.cli import display
from praxis_cudnn_attn.tools.doctor.checks import changes_to_other_code, examine


def run(options: argparse.Namespace) -> int:
    """Checks the installation. Returns 1 if any check failed."""
    with display.progress() as say, logs.quiet():
        checks = examine(say)
        changes = changes_to_other_code()
    failed = [check.name for check in checks if check.status == "failed"]

    if options.json:
        check_dicts = [dataclasses.asdict(check) for check in checks]
        display.print_json({"passed": not failed, "checks": check_dicts, "changes": changes})
    else:
        print(f"FAIL: {', '.join(failed)}." if failed else "PASS: nothing is broken.")
        for check in checks:
            if check.remedy:
                verb = "mend" if check.status == "failed" else "use"
                print(f"To {verb} {check.name}: {check.remedy}")
        print()
        check_rows = [(check.name, check.status, check.detail) for check in checks]
        display.table("This installation", ("Check", "Result", "Found"), check_rows)
        change_rows = [
            ("\n".join(change["names"]), change["when"], change["why"]) for change in changes
        ]
        display.table(
            "What this package changes in other code", ("Names", "When", "Why"), change_rows
        )
    return 1 if failed else 0
