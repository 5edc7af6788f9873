"""The build hook that puts the CPU kernels' machine code into a wheel, or into an editable checkout."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, str(Path(self.root, "kernels")))
        self._scratch = tempfile.TemporaryDirectory()
        try:
            from maskdecode_kernels.build import binaries

            if version == "editable":
                binaries.build_in_place()
            else:
                binaries.build(Path(self._scratch.name), binaries.CPUS)
                build_data["force_include"][self._scratch.name] = "maskdecode_kernels/built"
        except Exception as error:  # the package works without them, so nothing here may stop an install
            self.app.display_warning(f"The kernels were not built, and will compile on first use: {error}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
