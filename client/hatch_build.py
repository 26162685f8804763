"""Adds the `kvrelay` package and the licence to kvrelay-client's wheel and sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddSources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        project = Path(self.root)
        # An sdist holds the sources itself. In the repository they are one folder up.
        sources = project if (project / "PKG-INFO").exists() else project.parent
        build_data["force_include"][str(sources / "kvrelay")] = "kvrelay"
        licence_list = "extra_metadata" if self.target_name == "wheel" else "force_include"
        build_data[licence_list][str(sources / "LICENSE")] = "LICENSE"
