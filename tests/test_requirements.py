"""The bounds in pyproject.toml, and the pins that users can take as constraints."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from praxis_cudnn_attn.tools.doctor import checks
from scripts import pins
from tests.support.manual import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PAX = [Requirement(line) for line in PROJECT["optional-dependencies"]["pax"]]


def has_an_upper_bound(requirement):
    return any(clause.operator in ("<", "<=", "==") for clause in requirement.specifier)


def test_only_those_who_take_the_pax_extra_are_held_back():
    assert [requirement.name for requirement in PAX if not has_an_upper_bound(requirement)] == []
    assert not any(has_an_upper_bound(Requirement(line)) for line in PROJECT["dependencies"])


def test_the_bounds_admit_the_tested_versions():
    tested = checks.tested_versions()
    assert [
        bound for bound in PAX if tested[canonicalize_name(bound.name)] not in bound.specifier
    ] == []


def test_the_constraints_are_the_pins_that_the_tests_run_on():
    assert checks.CONSTRAINTS.read_text() == pins.constraints(), "Run `make pins`."
