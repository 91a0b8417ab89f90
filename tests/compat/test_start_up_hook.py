"""The hook that mends Praxis when it is first imported. Each case needs a new interpreter."""

import os
import subprocess
import sys

import pytest

# Whether the hook has called make_pax_importable(). Only that loads this package.
IS_MENDED = "print('praxis_cudnn_attn' in sys.modules)"


def printed(program, folder, **settings):
    """Runs a program in a new interpreter, and returns the words that it prints."""
    command = [sys.executable, "-c", f"import sys\n{program}"]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture
def stand_ins(tmp_path):
    """Makes a Praxis with this source, and a package that only counts the calls to mend it."""

    def make(praxis_source):
        sources = {
            "praxis/__init__.py": "",
            "praxis/py_utils.py": praxis_source,
            "praxis_cudnn_attn/__init__.py": "def make_pax_importable(): print('mending')",
        }
        for name, source in sources.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(source)
        return tmp_path

    return make


def test_it_imports_nothing_until_pax_is_imported(tmp_path):
    program = f"""
import importlib.util, json
assert importlib.util.find_spec("praxis").submodule_search_locations
{IS_MENDED}
print(any(name in sys.modules for name in ("jax", "numpy", "praxis")))
print(sum(type(finder).__name__ == "PaxFinder" for finder in sys.meta_path))
"""
    assert printed(program, tmp_path) == ["False", "False", "1"]


@pytest.mark.parametrize("package", ["praxis.py_utils", "paxml", "lingvo"])
def test_each_package_sets_it_off_once_and_keeps_no_trace(package, stand_ins):
    program = f"""
import {package}
print("imported")
import praxis, paxml, lingvo
loaders = [type(module.__loader__).__name__ for module in (praxis, paxml, lingvo)]
print(loaders.count("MendingLoader"))
"""
    folder = stand_ins("def old(tree): return jax.tree_map(abs, tree)")
    assert printed(program, folder) == ["mending", "imported", "0"]


def test_it_leaves_alone_a_praxis_that_needs_no_mending(stand_ins):
    folder = stand_ins("def new(tree): return jax.tree.map(abs, tree)")
    assert printed(f"import praxis.py_utils, paxml, lingvo\n{IS_MENDED}", folder) == ["False"]


def test_a_failure_to_mend_is_raised_by_every_import(stand_ins):
    folder = stand_ins("def old(tree): return jax.tree_map(abs, tree)")
    (folder / "praxis_cudnn_attn/__init__.py").write_text("raise OSError('damaged')")
    program = """
for attempt in range(2):
    try:
        import praxis
    except OSError as error:
        print(error)
"""
    assert printed(program, folder) == ["damaged", "damaged"]


def test_the_explicit_call_still_works_and_wraps_nothing_twice(tmp_path):
    program = """
import praxis_cudnn_attn
praxis_cudnn_attn.make_pax_importable()
from praxis.layers.injection import fp8_nvidia_gpu
print(type(fp8_nvidia_gpu.fp8_ops._ops).__name__)
"""
    assert printed(program, tmp_path) == ["module"]
