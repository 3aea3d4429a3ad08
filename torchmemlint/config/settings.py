"""What applies to one file once the command line is laid over its nearest configuration."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from torchmemlint.config.configuration import Configuration, ConfigurationFinder
from torchmemlint.config.requirements import DeclaredRequirement, TorchRequirements
from torchmemlint.config.selection import PathPatterns, Selection
from torchmemlint.model.options import Profile


class Overrides(NamedTuple):
    """The command line. None leaves a choice to the configuration."""

    config: str | None = None
    selection: Selection = Selection()
    torch_version: tuple[int, int] | None = None
    exclude: tuple[str, ...] = ()
    force_exclude: bool | None = None
    baseline: str | None = None
    jobs: int | None = None
    no_cache: bool | None = None
    cache_dir: str | None = None
    verbose: bool = False


class Settings:
    """Paths are absolute."""

    def __init__(self, overrides: Overrides) -> None:
        self.overrides = overrides
        self._finder = ConfigurationFinder(overrides.config)
        self._requirements = TorchRequirements()
        self._exclude = PathPatterns(os.getcwd(), overrides.exclude)

    def configuration(self, path: str) -> Configuration:
        return self._finder.for_folder(os.path.dirname(path))

    def for_run(self, paths: Sequence[str]) -> Configuration:
        """The source of choices that cannot differ by file: the table nearest to all the paths, else the one here."""
        try:
            nearest = self._finder.for_folder(os.path.commonpath(paths))
        except ValueError:
            nearest = Configuration()
        return nearest if nearest.file else self._finder.for_folder(os.getcwd())

    def profile(self, path: str) -> Profile:
        configuration = self.configuration(path)
        version = self.overrides.torch_version or configuration.torch_version
        requirements = () if version else self._requirements.for_folder(os.path.dirname(path))
        return Profile(version, tuple(declared.text for declared in requirements), configuration.frameworks)

    def old_torch_floor(self, path: str) -> DeclaredRequirement | None:
        """The requirement, such as `torch>=1.7`, that lets this file run on a torch before 2.0 without making it."""
        from torchmemlint.config.torch_versions import admitted_torch

        admitted = admitted_torch(self.profile(path))
        requirements = self._requirements.for_folder(os.path.dirname(path)) if admitted.is_old_floor else ()
        return next((declared for declared in requirements if declared.text == admitted.requirement), None)

    def enables(self, path: str, code: str) -> bool:
        configuration = self.configuration(path)
        return self.overrides.selection.enables(code, otherwise=configuration.selection.enables(code)) and all(
            ignored.enables(code) or not patterns.covers(path) for patterns, ignored in configuration.per_file_ignores
        )

    def excludes(self, path: str) -> bool:
        return self._exclude.matches(path) or self.configuration(path).exclude.matches(path)

    def forces_exclusion(self, path: str) -> bool:
        forced = self.overrides.force_exclude
        return self.configuration(path).force_exclude if forced is None else forced

    def baseline(self, path: str) -> str | None:
        return self.overrides.baseline or self.configuration(path).baseline
