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
    """Applies the compatibility fixes, and returns the module `paxml.main`."""
    try:
        compat.make_pax_importable()
        return importlib.import_module("paxml.main")
    except LOAD_ERRORS as error:
        cause = str(error).strip().partition("\n")[0]
        raise ImportError(
            f"Paxml does not load ({cause}). Run `praxis-cudnn-attn doctor` for the remedy."
        ) from error


def from_flags(flags: Sequence[str]) -> Any:
    """Returns the experiment that Paxml's flags name, as `paxml.main` would build it."""
    paxml_main = import_paxml()
    _parse_flags(flags)
    data_dir = paxml_main.FLAGS.tfds_data_dir
    if data_dir is not None:
        importlib.import_module("seqio").set_tfds_data_dir_override(data_dir)

    experiment = _build_experiment(paxml_main.FLAGS)
    check_overrides(experiment, paxml_main.FLAGS)
    experiment.validate()
    return experiment


def _parse_flags(flags: Sequence[str]) -> None:
    """Parses `flags` into absl's global `FLAGS`, where Paxml and Fiddle look for them."""
    from absl import flags as absl

    absl.FLAGS.unparse_flags()  # an earlier call's would linger
    try:
        argv = ["praxis-cudnn-attn", *_REWRITE_FLAGS.get()(flags)]
        unparsed = absl.FLAGS(argv)[1:]
    except absl.Error as error:
        raise ValueError(str(error)) from error
    if unparsed:
        raise ValueError(
            f"Unexpected argument {unparsed[0]!r}. Name the experiment with --exp=module.Class."
        )


def names_experiment(flags: Sequence[str]) -> bool:
    """Returns whether any flag can name an experiment: --exp, --flagfile, or one of Fiddle's."""
    names = [flag.lstrip("-") for flag in flags]
    return any(name == "exp" or name.startswith(("exp=", "fdl", "flagfile")) for name in names)


def _build_experiment(flags: Any) -> Any:
    """Builds the experiment from Paxml's parsed `FLAGS`."""
    from fiddle import absl_flags
    from praxis import pax_fiddle

    with _without_registration_notices():
        if flags.exp is not None:
            experiment_class = find(flags.exp)
            return experiment_class()
        try:
            if absl_flags.fdl_flags_supplied():
                config = absl_flags.create_buildable_from_flags(module=None, allow_imports=True)
            else:
                config = flags.fdl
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
    """Returns the experiment class of this name, and imports its module if necessary.

    If there is none, the error has one line, where Paxml's own would list every experiment.
    """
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
    experiment_class = experiment_registry.get(name)
    if experiment_class:
        return experiment_class

    full_names = {key.rpartition(".")[2]: key for key in experiment_registry.get_all()}
    close_matches = difflib.get_close_matches(class_name, full_names, n=1)
    if close_matches:
        hint = f"Did you mean {full_names[close_matches[0]]}?"
    else:
        hint = "Give module.Class, of a registered class."
    raise ValueError(f"No experiment {name!r}. {hint}")


def check_overrides(experiment: Any, flags: Any) -> None:
    """Raises an error for an override, such as --fdl.NUM_LAYERS=4, that would have no effect.

    Paxml ignores a misspelt one, since Fiddle sets any name. Beside --exp it ignores them all.

    Args:
      experiment: The experiment that was built from the flags.
      flags: Paxml's parsed `FLAGS`.
    """
    overrides = list(flags.fdl_set or ())
    if overrides and flags.exp is not None:
        raise ValueError(
            f"Paxml ignores --fdl.{overrides[0]} beside --exp. "
            f"Name the experiment with --fdl_config={flags.exp}."
        )
    # Fiddle's newer spelling is --fdl=set:NAME=VALUE.
    for command in jax.tree.leaves(flags["fdl"].all_arguments):
        if command.startswith("set:"):
            overrides.append(command.removeprefix("set:"))

    cls = type(experiment)
    for override in overrides:
        name = override.partition("=")[0]
        is_setting = hasattr(cls, name) or name in inspect.signature(cls).parameters
        if name.isidentifier() and not is_setting:
            close_matches = difflib.get_close_matches(name, dir(cls), n=1)
            hint = f" Did you mean {close_matches[0]}?" if close_matches else ""
            raise ValueError(f"--fdl.{name} names no setting of {cls.__name__}.{hint}")


@contextlib.contextmanager
def _without_registration_notices() -> Iterator[None]:
    """Drops the line that Paxml prints to standard error for each experiment that it registers."""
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
    """Returns a context that emulates this GPU on the CPU, or does nothing if `gpu` is None."""
    return testing.emulated_cudnn(gpu) if gpu else contextlib.nullcontext()
