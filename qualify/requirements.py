"""What ftkit requires, and what is installed."""

import importlib.metadata
import tomllib

from packaging.requirements import Requirement

from qualify import ROOT


def project_requirements(extra: str | None = None) -> list[Requirement]:
    """ftkit's dependencies in pyproject.toml, or those of one of its extras."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return list(map(Requirement, project["optional-dependencies"][extra] if extra else project["dependencies"]))


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_met(requirement: Requirement) -> bool:
    version = installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)
