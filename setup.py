"""Adds the start-up hook to the wheel. The metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK = Path("praxis_cudnn_attn/compat/start_up_hook.py")


class BuildWithTheHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes only the files that are written to the folder for installing.
        installing = self.get_finalized_command("install")
        folder = Path(installing.install_lib if self.editable_mode else self.build_lib)
        # Python runs a line of a `.pth` file only if it starts with `import`.
        source = f"{HOOK.read_text(encoding='utf-8')}\ninstall()\n"
        line = f"import sys; exec({source!a}, {{'__name__': 'praxis_cudnn_attn.pth'}})\n"
        (folder / "praxis_cudnn_attn.pth").write_text(line, encoding="ascii")


setup(cmdclass={"build_py": BuildWithTheHook})
