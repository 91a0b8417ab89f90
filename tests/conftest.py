"""Chooses where the tests run: on eight CPU devices, or with `--gpu` on the real kernels."""

import gc
import importlib.util
import os
from pathlib import Path

import pytest
from absl import flags

from tests.support.hardware import FOLDER, Record

QUICK_CPU_CODEGEN = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/conformance on the real kernels")
    parser.addoption("--record", type=Path, default=FOLDER, help="where --gpu leaves its record")


def pytest_configure(config):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if config.getoption("gpu"):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share one card
        # A kernel that is wrong should fail its tests, with their detail, and not be passed over.
        os.environ["PRAXIS_CUDNN_ATTN_SELF_CHECK"] = "0"
        import jax

        if jax.default_backend() != "gpu":
            raise pytest.UsageError(f"--gpu needs a GPU, and JAX found only {jax.devices()}.")
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(Record(config.getoption("record")))
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
        # Most of the time goes to compiling programs that run once. Child processes inherit these.
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        os.environ.setdefault("XLA_FLAGS", QUICK_CPU_CODEGEN)
        import jax

        jax.config.update("jax_num_cpu_devices", 8)

    from tests.support import shapes

    shapes.install()

    from praxis_cudnn_attn import compat

    compat.make_pax_importable()
    flags.FLAGS.mark_as_parsed()  # Paxml reads its flags


def pytest_ignore_collect(collection_path, config):
    """With `--gpu`, collects only the conformance tests, and on several GPUs those of meshes."""
    if not config.getoption("gpu") or not collection_path.name.startswith("test_"):
        return None
    import jax

    folders = {"conformance", "parallel"} if jax.local_device_count() > 1 else {"conformance"}
    return collection_path.parent.name not in folders


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`long(but=[…])` does not apply to the variants that have one of these names in their ids."""
    listed, matched = set(), set()
    for item in items:
        marker = item.get_closest_marker("long")
        names = marker.kwargs.get("but", ()) if marker else ()
        test = item.nodeid.partition("[")[0]
        in_this_id = {(test, name) for name in names if name in item.callspec.id}
        listed |= {(test, name) for name in names}
        matched |= in_this_id
        if in_this_id:
            item.own_markers.remove(marker)

    # Otherwise a renamed variant would leave `make test` in silence.
    has_every_variant = not config.getoption("gpu") and "[" not in " ".join(config.args)
    if has_every_variant and listed != matched:
        raise pytest.UsageError(f"`long(but=…)` names no variant in: {sorted(listed - matched)}")


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk all of TensorFlow's too.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def pytest_runtest_setup(item):
    if item.get_closest_marker("libtpu") and not importlib.util.find_spec("libtpu"):
        pytest.skip("libtpu is not installed: run `make test-tpu`")


def pytest_generate_tests(metafunc):
    from tests.support import backends

    if "backend" in metafunc.fixturenames:
        wanted = getattr(metafunc.function, "backends", None)
        chosen = backends.select(wanted, real=metafunc.config.getoption("gpu"))
        metafunc.parametrize("backend", chosen, ids=str, indirect=True)


@pytest.fixture
def backend(request):
    """Gives each `backends.Backend` that the test runs on, with its chip emulated if need be."""
    reason = request.param.skip_reason()
    if reason:
        pytest.skip(reason)
    with request.param.in_force():
        yield request.param


@pytest.fixture(autouse=True, scope="session")
def _compilation_cache(tmp_path_factory):
    """Gives each worker a compilation cache of its own.

    They cannot share one, since an emulated kernel exists only in the process that traced it.
    """
    import jax

    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Triton's programs can be shared, and must not fill the user's own cache.
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["TRITON_CACHE_DIR"] = str(shared / "triton")


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Frees each module's compiled programs, which would exhaust the process's memory mappings."""
    yield
    import jax

    jax.clear_caches()


@pytest.fixture
def fresh_traces():
    """Clears JAX's caches before and after a test that patches the package."""
    import jax

    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def log(caplog):
    """Gives a function that lists the package's log lines, with none counted as already said."""
    from praxis_cudnn_attn.attention.common.log import forget

    forget()
    caplog.set_level("INFO", "praxis_cudnn_attn")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "praxis_cudnn_attn"]
