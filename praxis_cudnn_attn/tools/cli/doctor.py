"""Prints the state of this installation, and the remedy for each problem."""

import argparse
import dataclasses

from praxis_cudnn_attn.tools.cli import display
from praxis_cudnn_attn.tools.preflight import doctor, logs


def run(options: argparse.Namespace) -> int:
    with display.progress() as say, logs.quiet():
        checks = doctor.examine(say)
    failed = [check.name for check in checks if check.status == "failed"]
    if options.json:
        display.print_json({"passed": not failed, "checks": list(map(dataclasses.asdict, checks))})
    else:
        rows = ((check.name, check.status, check.detail) for check in checks)
        display.table("This installation", ("Check", "Result", "Found"), rows)
        for check in checks:
            if check.remedy:
                print(f"To mend {check.name}: {check.remedy}")
        print(f"FAIL: {', '.join(failed)}." if failed else "PASS: nothing is broken.")
    return 1 if failed else 0
