"""Installs the package as the README says, with no pins and outside the checkout, and trains.

Pax is frozen while its dependencies move, so this can fail with no change here. It needs the
network, and imports nothing but Python's own library.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent

# All that it changes in a stock model is the class of `tr_atten_tpl`.
EXPERIMENT = """
import jax
import jax.numpy as jnp
from paxml import experiment_registry
from praxis import pax_fiddle

from praxis_cudnn_attn import CudnnDotProductAttention, demo


@experiment_registry.register
class OnlyTheLayer(demo.HelpTextLm):
    NUM_LAYERS = 1
    MODEL_DIMS = HIDDEN_DIMS = 64
    FPROP_DTYPE = jnp.float32
    MAX_SEQ_LEN = 320
    PERCORE_BATCH_SIZE = 1
    ICI_MESH_SHAPE = [1, jax.device_count(), 1]
    STEPS_PER_RUN = CHECKPOINT_EVERY_N_STEPS = 10

    def task(self):
        task = super().task()
        block = task.model.lm_tpl.stacked_transformer_tpl.transformer_layer_params_tpl
        block.tr_atten_tpl = pax_fiddle.Config(CudnnDotProductAttention, atten_logit_cap=50.0)
        return task
"""


def run(command: str, programs: Path, folder: Path) -> str:
    """Runs a shell command with `programs` first on the path, and returns all that it printed."""
    print(f"$ {command}", flush=True)
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("PYTHONPATH", None)
    started = time.monotonic()
    done = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{done.stdout[-8000:]}\n`{command}` ended with status {done.returncode}.")
    print(f"  took {time.monotonic() - started:.0f} s", flush=True)
    return done.stdout


def expect(pattern: str, output: str) -> str:
    """Returns the only match of `pattern`, or of its group. Exits unless there is exactly one."""
    matches: list[str] = re.findall(pattern, output)
    if len(matches) != 1:
        sys.exit(f"{output[-8000:]}\nExpected one match of {pattern!r}, got {len(matches)}.")
    return matches[0]


def train_under_paxml_main(programs: Path, folder: Path) -> list[str]:
    """Trains `OnlyTheLayer`, and resumes it. Returns the kernel that each run's log names."""
    (folder / "only_the_layer.py").write_text(EXPERIMENT)
    command = "python -m paxml.main --exp=only_the_layer.OnlyTheLayer --job_log_dir=runs/layer"
    first = run(command, programs, folder)
    second = run(command, programs, folder)

    expect("Resuming from step 10", second)
    first_loss = float(expect(r"step +1  loss (\S+)", first))
    last_loss = float(expect(r"step +20  loss (\S+)", second))
    if not last_loss < 0.9 * first_loss:
        sys.exit(f"Expected the loss to fall in 20 steps, got {first_loss} and then {last_loss}.")
    kernels = []
    for log in (first, second):
        expect("Memory is not linear in length", log)  # since the model still builds its mask
        kernels.append(expect(r"Attention backend: (\w+)", log))
    return kernels


def train_on_cudnn(programs: Path, folder: Path) -> str:
    """Trains the demo, whose cap and packed rows need cuDNN's graph call. Returns the device."""
    command = "praxis-cudnn-attn train --fdl_config=praxis_cudnn_attn.demo.TinyLm"
    command += " --fdl.STEPS_PER_RUN=10"
    if has_gpu():  # on some, such as the A100, `auto` prefers Triton
        command += " --fdl.CUDNN_ATTENTION_BACKEND=\"'cudnn'\""
    else:
        command += " --emulate=h100"
    log = run(command, programs, folder)
    expect(r"step +10  loss \d\S+  attention: 100% on cudnn", log)
    return re.findall(r"Attention backend: cudnn on (.*?) \(causal packed", log)[0]


def has_gpu() -> bool:
    """Returns whether nvidia-smi finds a GPU."""
    return subprocess.run("nvidia-smi -L", shell=True, capture_output=True).returncode == 0


def install(folder: Path) -> Path:
    """Runs the README's first commands in a new environment, and returns its folder of programs."""
    # A build leaves files beside its source, and would pick up those of an earlier build.
    source = folder / "source"
    shutil.copytree(CHECKOUT / "praxis_cudnn_attn", source / "praxis_cudnn_attn")
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    programs = folder / "venv" / "bin"
    readme = (source / "README.md").read_text(encoding="utf-8")
    for command in re.findall(r"```sh\n(.*?)```", readme, re.DOTALL)[0].splitlines():
        run(command, programs, source)
    shutil.rmtree(source)
    return programs


def main() -> None:
    """Installs the package, trains two jobs, and checks that uninstalling leaves nothing behind."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        programs = install(folder)
        kernels = train_under_paxml_main(programs, folder)
        print(f"The lone layer trained on {kernels[0]}, and resumed on {kernels[1]}.")
        device = train_on_cudnn(programs, folder)
        print(f"The demo trained on cuDNN's graph call, on {device}.")

        run("pip uninstall --yes praxis-cudnn-attn", programs, folder)
        left = list(folder.glob("venv/lib/*/site-packages/praxis_cudnn_attn*"))
        if left:
            sys.exit(f"Expected the package to leave nothing behind, got {left[0]}.")


if __name__ == "__main__":
    main()
