"""Loads a Pax experiment from Paxml's own flags."""

import contextlib
import difflib
import importlib
import inspect
import io
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from praxis_cudnn_attn import compat, testing
from praxis_cudnn_attn.compat.private import LOAD_ERRORS, Private

# Fiddle's public parser exits on a bad flag.
_REWRITE_FLAGS = Private("fiddle._src.absl_flags.legacy_flags", "rewrite_fdl_args")


def import_paxml() -> Any:
    """`paxml.main`, with the fixes in place."""
    try:
        compat.make_pax_importable()
        return importlib.import_module("paxml.main")
    except LOAD_ERRORS as error:
        cause = str(error).strip().partition("\n")[0]
        raise ImportError(
            f"Paxml does not load ({cause}). Run `praxis-cudnn-attn doctor` for the remedy."
        ) from error


def from_flags(flags: Sequence[str]) -> Any:
    """The experiment that Paxml's flags name, as `paxml.main` would build it."""
    main = import_paxml()
    _parse(flags)
    if main.FLAGS.tfds_data_dir is not None:
        importlib.import_module("seqio").set_tfds_data_dir_override(main.FLAGS.tfds_data_dir)
    experiment = _load(main)
    check_overrides(experiment, main.FLAGS)
    experiment.validate()
    return experiment


def _parse(flags: Sequence[str]) -> None:
    from absl import flags as absl

    absl.FLAGS.unparse_flags()  # an earlier call's would linger
    try:
        extra = absl.FLAGS(["praxis-cudnn-attn", *_REWRITE_FLAGS.get()(flags)])[1:]
    except absl.Error as error:
        raise ValueError(str(error)) from error
    if extra:
        raise ValueError(
            f"Unexpected argument {extra[0]!r}. Name the experiment with --exp=module.Class."
        )


def names_experiment(flags: Sequence[str]) -> bool:
    return any(
        flag.lstrip("-").startswith(("exp=", "fdl", "flagfile")) or flag.lstrip("-") == "exp"
        for flag in flags
    )


def _load(main: Any) -> Any:
    from fiddle import absl_flags
    from praxis import pax_fiddle

    with _without_registration_notices():
        if main.FLAGS.exp is not None:
            return find(main.FLAGS.exp)()
        try:
            if absl_flags.fdl_flags_supplied():
                config = absl_flags.create_buildable_from_flags(module=None, allow_imports=True)
            else:
                config = main.FLAGS.fdl
        except (AttributeError, ImportError, SyntaxError, TypeError, ValueError) as error:
            raise ValueError(
                f"Could not build the experiment from the --fdl flags: {error}"
            ) from error
    if config is None:
        raise ValueError(
            "Name an experiment, with --exp=module.Class or --fdl_config=module.Class."
        )
    return pax_fiddle.build(config)


def find(name: str) -> Any:
    """The class of this name, or an error of one line where Paxml's would list every experiment."""
    from paxml import experiment_registry

    module_name, _, class_name = name.rpartition(".")
    if experiment_registry.get(name) is None and module_name:
        try:
            with _without_registration_notices():
                importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise ValueError(
                f"No experiment {name!r}: importing {module_name} failed ({error})."
            ) from error
    if found := experiment_registry.get(name):
        return found
    known = {key.rpartition(".")[2]: key for key in experiment_registry.get_all()}
    close = difflib.get_close_matches(class_name, known, n=1)
    hint = (
        f"Did you mean {known[close[0]]}?" if close else "Give module.Class, of a registered class."
    )
    raise ValueError(f"No experiment {name!r}. {hint}")


def check_overrides(experiment: Any, flags: Any) -> None:
    """Paxml ignores a misspelt override, since Fiddle sets any name, and any beside --exp."""
    overrides = [*(flags.fdl_set or ())]
    if overrides and flags.exp is not None:
        raise ValueError(
            f"Paxml ignores --fdl.{overrides[0]} beside --exp. "
            f"Name the experiment with --fdl_config={flags.exp}."
        )
    commands = jax.tree.leaves(flags["fdl"].all_arguments)  # Fiddle's newer spelling
    overrides += [one.removeprefix("set:") for one in commands if one.startswith("set:")]
    kind = type(experiment)
    for override in overrides:
        name = override.partition("=")[0]
        is_setting = hasattr(kind, name) or name in inspect.signature(kind).parameters
        if name.isidentifier() and not is_setting:
            close = difflib.get_close_matches(name, dir(kind), n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise ValueError(f"--fdl.{name} names no setting of {kind.__name__}.{hint}")


@contextlib.contextmanager
def _without_registration_notices() -> Iterator[None]:
    captured = io.StringIO()
    try:
        with contextlib.redirect_stderr(captured):
            yield
    finally:
        lines = captured.getvalue().splitlines(keepends=True)
        sys.stderr.writelines(
            line for line in lines if not line.startswith("Registered experiment")
        )


def emulating(gpu: str | None) -> contextlib.AbstractContextManager[None]:
    return testing.emulated_cudnn(gpu) if gpu else contextlib.nullcontext()
