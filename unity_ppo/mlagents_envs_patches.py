"""Patches `mlagents_envs` on import, without changing any result that it returns.

One patch makes its PNG reader compatible with Pillow 13.1. The other makes `UnityEnvironment` store
the package version from its handshake, which it otherwise discards before its constructor returns.
"""

import functools
import io
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from unity_ppo.legacy_protobuf import SchemaLoader, needs_schema_loader

_VERSION_ATTRIBUTE = "_unity_ppo_package_version"


def get_package_version(environment: Any) -> str | None:
    """Return the Unity package version, or None if `environment` predates importing `unity_ppo`."""
    return getattr(environment, _VERSION_ATTRIBUTE, None)


class _ConcatenatedPngStream(io.BytesIO):
    """Streams `data[offset:]`. Unlike `OffsetBytesIO`, it has the file API that Pillow needs."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    @property
    def offset(self) -> int:
        return self._offset

    @offset.setter
    def offset(self, value: int) -> None:
        self._offset = value
        super().__init__(self._data[value:])

    def original_tell(self) -> int:
        return self._offset + self.tell()


def _patch_png_stream(module: Any) -> None:
    module.OffsetBytesIO = _ConcatenatedPngStream


def _patch_handshake(module: Any) -> None:
    send_parameters = module.UnityEnvironment._send_academy_parameters

    @functools.wraps(send_parameters)
    def send_and_record_version(environment: Any, parameters: Any) -> Any:
        output = send_parameters(environment, parameters)
        setattr(environment, _VERSION_ATTRIBUTE, output.rl_initialization_output.package_version)
        return output

    module.UnityEnvironment._send_academy_parameters = send_and_record_version


_PATCHES: dict[str, Callable[[Any], None]] = {
    "mlagents_envs.rpc_utils": _patch_png_stream,
    "mlagents_envs.environment": _patch_handshake,
}


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _PATCHES[self.name](module)


class _PatchingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_patched = name in _PATCHES
        spec = PathFinder.find_spec(name, path) if is_patched or needs_schema_loader(name) else None
        if spec and spec.origin:
            spec.loader = (_PatchingLoader if is_patched else SchemaLoader)(name, spec.origin)
        return spec


def install_patches() -> None:
    """Register the patches and `SchemaLoader` without importing `mlagents_envs`, which is slow."""
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])
    sys.meta_path.insert(0, _PatchingFinder())
