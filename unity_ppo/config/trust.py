"""Prevents a run directory, which may be untrusted, from selecting the code that a command runs.

The programs, modules and services that a user specifies are recorded as permissions outside any
run directory. Settings that were read from a run may refer only to recorded permissions.
"""

import hashlib
import json
import logging
import os
import shlex
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from unity_ppo import atomic
from unity_ppo.config.executables import SIMULATED_PLAYER, find_build
from unity_ppo.config.overrides import Override
from unity_ppo.config.run import LOCAL_RAY_ADDRESS, EnvSettings, RunSettings
from unity_ppo.errors import InputError
from unity_ppo.user_modules import locate_user_module

logger = logging.getLogger(__name__)
STATE_DIRECTORY_VARIABLE = "UNITY_PPO_STATE_DIR"
_SIMULATED_GYM_MODULE = "unity_ppo.simulation.headless"
# Some of the simulated player's other flags write to a path.
_SAFE_SIMULATOR_FLAGS = {"--scene", "--behaviors", "--agents", "--package-version", "--tick-ms"}
# These keys occur once per network or behavior, so overriding one leaves the others as saved.
_CLASS_KEYS = ("encoder", "algorithm")


class Permission(NamedTuple):
    """A program, module or service that settings would launch, import or connect to."""

    key: str
    """The setting that requires the permission."""
    identity: tuple[str, ...]
    """The value and its resolved paths. The same name at another path is another permission."""
    description: str
    flags: str
    """The command-line flags that grant the permission."""


def list_permissions(settings: RunSettings) -> list[Permission]:
    """Return the permissions that `settings` requires."""
    env = settings.env_settings
    permissions = list(_list_program_permissions(env, is_remote=bool(settings.ray)))
    if env.gym_id and (module := env.gym_id.rpartition(":")[0]) not in ("", _SIMULATED_GYM_MODULE):
        permissions.append(_make_import_permission("gym_id", env.gym_id, module, "--gym "))
    for name in sorted(settings.custom_encoders):
        flag = "--set network_settings.encoder="
        permissions.append(_make_import_permission("encoder", name, name.partition(":")[0], flag))
    for name in sorted(settings.custom_algorithms):
        flag = "--set algorithm="
        permissions.append(_make_import_permission("algorithm", name, name.partition(":")[0], flag))
    # A Ray cluster sends pickles, and a project receives the metrics under the user's account.
    for key, value in {"ray": settings.ray, "wandb": settings.wandb}.items():
        if value and (key, value) != ("ray", LOCAL_RAY_ADDRESS):
            flags = shlex.join([f"--{key}", value])
            permissions.append(Permission(key, (value,), f"connect to {key} {value!r}", flags))
    return permissions


def list_saved_permissions(
    settings: RunSettings, overrides: Sequence[Override]
) -> list[Permission]:
    """Return the permissions that a run's saved settings require, excluding `overrides`."""
    leaves = (_flatten_value(item.path.rpartition(".")[2], item.value) for item in overrides)
    override_pairs = set(chain.from_iterable(leaves))
    overridden_keys = {key for key, _ in override_pairs}
    if "env_path" in overridden_keys and not settings.env_settings.env_args:
        overridden_keys.add("env_args")
    return [
        permission
        for permission in list_permissions(settings)
        if permission.key not in overridden_keys
        or (
            permission.key in _CLASS_KEYS
            and (permission.key, permission.identity[0]) not in override_pairs
        )
    ]


def require_permissions(permissions: Iterable[Permission], origin: Path) -> None:
    """Raise InputError, citing the file `origin`, unless the user granted all `permissions`."""
    missing_permissions = (item for item in permissions if not _get_record_path(item).exists())
    if descriptions := {item.flags: item.description for item in missing_permissions}:
        lines = (f"\n  {description}: {flags}" for flags, description in descriptions.items())
        raise InputError(
            f"{origin} requires permissions that you have not granted. Pass the flags below if you "
            f"trust it, or select an environment with --env, --gym or --editor.{''.join(lines)}"
        )


def grant_permissions(permissions: Iterable[Permission]) -> None:
    """Record each permission in a separate file, so that concurrent trainers need no lock."""
    try:
        for permission in permissions:
            if not (path := _get_record_path(permission)).exists():
                atomic.write_json(path, {permission.key: permission.identity})
    except OSError as error:
        message = "Cannot record permissions, so `eval` and --resume will require the flags again"
        hint = f"Set {STATE_DIRECTORY_VARIABLE} to a writable directory."
        logger.warning("%s: %s. %s", message, error, hint)


def _get_record_path(permission: Permission) -> Path:
    directory = os.environ.get(STATE_DIRECTORY_VARIABLE) or platformdirs.user_state_dir("unity-ppo")
    digest = hashlib.sha256(json.dumps([permission.key, permission.identity]).encode()).hexdigest()
    return Path(directory, "trusted", f"{digest[:32]}.json")


def _list_program_permissions(env: EnvSettings, is_remote: bool) -> Iterator[Permission]:
    if not env.env_path:
        return
    build = find_build(env.env_path)
    # A missing build is reported when it is launched, but a Ray worker may have it.
    if not (build or is_remote):
        return
    path = (build or Path(env.env_path)).absolute()
    program = (str(path), str(path.resolve()))
    arguments = ["--env-args", *env.env_args] if env.env_args else []
    description = f"launch {shlex.join([str(path), *env.env_args])!r}"
    flags = shlex.join(["--env", env.env_path, *arguments])
    is_simulator = path.with_suffix("") == Path(sysconfig.get_path("scripts"), SIMULATED_PLAYER)
    if not is_simulator:
        yield Permission("env_path", program, description, flags)
    used_flags = {arg.partition("=")[0] for arg in env.env_args if arg.startswith("-")}
    if not (is_simulator and used_flags <= _SAFE_SIMULATOR_FLAGS):
        # An argument can be a relative path, such as the script of an interpreter.
        context = (str(Path.cwd()), *env.env_args) if env.env_args else ()
        yield Permission("env_args", (*program, *context), description, flags)


def _make_import_permission(key: str, value: str, module: str, flag: str) -> Permission:
    paths = locate_user_module(module)
    description = f"import {module!r}" + "".join(f" from {path}" for path in paths[:1])
    return Permission(key, (value, *paths), description, flag + shlex.quote(value))


def _flatten_value(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield each leaf key with its value. Nulls inside a mapping override nothing."""
    if isinstance(value, dict):
        for inner_key, item in value.items():
            yield from _flatten_value(inner_key, item) if item is not None else ()
    else:
        yield key, str(value)
