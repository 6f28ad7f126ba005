"""Puts the side panel into wheels and source archives, and never one that was built from other sources.

Run as a script, it brings node_modules and the built panel up to date, and fails where the hook would only warn.
"""

import hashlib
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUILT = "build/labextensions/gpumagic"
SOURCES = ("package.json", "package-lock.json", "tsconfig.json", "labextension/*/**/*")


def _digest(root: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(file for pattern in SOURCES for file in root.glob(pattern)):
        if file.is_file() and file.suffix != ".pyc":
            digest.update(file.relative_to(root).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()


def _npm(root: Path, *arguments: str) -> None:
    if not (npm := shutil.which("npm")):
        raise OSError("npm is not on the PATH")
    subprocess.run([npm, *arguments], cwd=root, check=True)


def _install_tools(root: Path) -> None:
    installed = root / "node_modules/.package-lock.json"
    if not installed.exists() or installed.stat().st_mtime < (root / "package-lock.json").stat().st_mtime:
        _npm(root, "ci", "--include=dev", "--ignore-scripts", "--no-audit")


def _build_if_stale(root: Path) -> None:
    # Each build empties this folder, so the stamp cannot outlive the build that it describes.
    stamp, digest = root / BUILT / "sources.sha256", _digest(root)
    if not stamp.exists() or stamp.read_text() != digest:
        _install_tools(root)
        _npm(root, "run", "build")
        stamp.write_text(digest)


class PanelHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            _build_if_stale(Path(self.root))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Leaving out the side panel, which needs Node.js 20.19+ or 22.12+: {error}")
            return
        if self.target_name == "sdist":
            build_data["force_include"][BUILT] = BUILT
        else:
            build_data["shared_data"][BUILT] = "share/jupyter/labextensions/gpumagic"


if __name__ == "__main__":
    _install_tools(checkout := Path(__file__).resolve().parent.parent)
    _build_if_stale(checkout)
