"""Resolves a model's path in a Unity project, and reads the project's ML-Agents version."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from unity_ppo.errors import InputError


@dataclass(frozen=True)
class UnityProjectPath:
    """An export destination: a file or directory `path` in the Unity project at `project_root`."""

    path: Path
    project_root: Path

    @classmethod
    def from_path(cls, destination: str | Path) -> "UnityProjectPath":
        """Resolve `destination`: a project root, or a directory or file under its Assets."""
        path = Path(destination).expanduser().resolve()
        if (path / "Assets").is_dir() and (path / "ProjectSettings").is_dir():
            return cls(path / "Assets", path)
        assets = (parent for parent in (path, *path.parents) if parent.name.lower() == "assets")
        roots = [directory.parent for directory in assets if directory.is_dir()]
        # Assets directories can be nested, so a root with ProjectSettings takes precedence.
        if roots := [root for root in roots if (root / "ProjectSettings").is_dir()] or roots:
            return cls(path, roots[0])
        if (path / "Assets").is_dir():
            return cls(path / "Assets", path)
        raise InputError(f"--to {destination} is neither a Unity project nor under its Assets.")

    @property
    def package_version(self) -> str | None:
        """The manifest's ML-Agents version, or None if it is absent or a local or Git package."""
        manifest = self.project_root / "Packages" / "manifest.json"
        try:
            version = json.loads(manifest.read_bytes())["dependencies"]["com.unity.ml-agents"]
        except (FileNotFoundError, KeyError):
            return None
        except (ValueError, TypeError):
            raise InputError(f"{manifest} cannot be parsed. Pass --package-version.") from None
        return version if re.match(r"\d+\.\d", str(version)) else None

    def resolve_output_paths(self, names: list[str]) -> list[Path]:
        """Return the output path for each file name in `names`."""
        if (suffix := self.path.suffix.lower()) not in (".onnx", ".json"):
            return [self._find_existing_model(name) or self.path / name for name in names]
        if [Path(name).suffix for name in names] != [suffix]:
            raise InputError(f"--to {self.path} cannot store {', '.join(names)}. Pass a directory.")
        return [self.path]

    def _find_existing_model(self, name: str) -> Path | None:
        """Find the model to overwrite, because agents reference the GUID in its .meta file."""
        if (self.path / name).exists() or self.path != self.project_root / "Assets":
            return None
        # JSON files are excluded, because a match is more likely to be unrelated project data.
        paths = sorted(path for path in self.path.rglob("*.onnx") if path.name == name)
        if len(paths) > 1:
            raise InputError(f"The project has {' and '.join(map(str, paths))}. Pass one to --to.")
        return paths[0] if paths else None
