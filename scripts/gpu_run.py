"""All that a GPU is needed for, in under ten minutes: `python -m scripts.gpu_run [FOLDER]`.

Each step has a time limit and a log in the folder, and runs even if an earlier one failed.
"""

import subprocess
import sys
from pathlib import Path

_KERNELS = "kernel-*web-8k,kernel-causal-8k,kernel-*web-32k,kernel-float32-2k"
_PEERS = "stock,fused,triton,cudnn-packed,cudnn-causal,flex"


def steps(folder: Path) -> dict[str, tuple[int, list[str]]]:
    """Each step's limit in seconds, and its arguments to Python."""
    bench = ["-m", "praxis_cudnn_attn", "bench"]
    return {
        "tests": (150, ["-m", "pytest", "--gpu", "-q", "-n", "8", "-m", "not slow and not long"]),
        "kernels": (
            200,
            [*bench, f"--workloads={_KERNELS}", f"--peers={_PEERS}", f"--out={folder / 'kernels'}"],
        ),
        "steps": (
            130,
            [*bench, "--workloads=step-web-2k,step-web-8k", f"--out={folder / 'steps'}"],
        ),
        "tuning": (110, ["-m", "scripts.tune_triton", "--seconds=75"]),
    }


def main() -> int:
    folder = Path(sys.argv[1] if sys.argv[1:] else "runs/gpu")
    folder.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name, (limit, arguments) in steps(folder).items():
        log = folder / f"{name}.log"
        # `timeout` ends the step's own workers too.
        command = ["timeout", "--kill-after=2", str(limit), sys.executable, *arguments]
        with log.open("w") as output:
            status = subprocess.run(command, stdout=output, stderr=subprocess.STDOUT).returncode
        outcome = {0: "passed", 124: f"ran past {limit} s"}.get(status, "FAILED")
        print(f"== {name} {outcome}; all of its output is in {log}")
        print(*log.read_text(errors="replace").splitlines()[-30:], sep="\n", flush=True)
        failures += status != 0
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
