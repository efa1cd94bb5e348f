"""The lower bounds in pyproject.toml allow no version that transformers would refuse."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from transformers.dependency_versions_table import deps


def test_transformers_accepts_the_oldest_versions_that_we_allow():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ours = project["dependencies"] + project["optional-dependencies"]["media"]
    theirs = {name.lower(): line for name, line in deps.items()}
    shared = [each for each in map(Requirement, ours) if each.name in theirs]
    assert "jinja2" in [each.name for each in shared]
    for requirement in shared:
        (oldest,) = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        assert oldest in Requirement(theirs[requirement.name]).specifier, requirement
