"""The lower bounds in pyproject.toml are the versions that `make test-lowest` tests."""

import importlib.metadata
import os
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.runs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def lower_bounds(without=()):
    """(package, its lower bound or None) for the dependencies, and those of the extras."""
    extras = [lines for extra, lines in PROJECT["optional-dependencies"].items() if extra not in without]
    requirements = [Requirement(line) for lines in (PROJECT["dependencies"], *extras) for line in lines]
    return [
        (needed.name, next((Version(s.version) for s in needed.specifier if s.operator == ">="), None))
        for needed in requirements
        if needed.name != PROJECT["name"]
    ]


def test_each_dependency_has_one_lower_bound():
    """With two bounds in two extras, only the higher would ever be installed and tested."""
    bounds = lower_bounds()
    assert [name for name, bound in bounds if bound is None or bound != dict(bounds)[name]] == []


@pytest.mark.skipif("PIPELINE_TEST_LOWEST" not in os.environ, reason="needs `make test-lowest`")
def test_the_installed_versions_are_the_lower_bounds():
    """A resolver passes silently over a bound that another package rules out."""
    bounds = dict(lower_bounds(without=["benchmarks"]))
    assert {name: Version(Version(importlib.metadata.version(name)).public) for name in bounds} == bounds
