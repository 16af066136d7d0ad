"""Selects the `Collector` that the settings name, and validates the settings before launch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from unity_ppo.collectors.base import Collector
from unity_ppo.collectors.local import LocalCollector
from unity_ppo.collectors.ray.cluster import connect_to_ray
from unity_ppo.collectors.remote.collector import RemoteCollector
from unity_ppo.collectors.remote.launcher import WorkerLauncher
from unity_ppo.collectors.remote.subprocess_launcher import SubprocessLauncher, select_worker_count
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.factory import select_env
from unity_ppo.errors import InputError


def select_collector(
    settings: RunSettings, env_object: Any, side_channels: Sequence[Any], stack: ExitStack
) -> Callable[[Path], Collector]:
    """Return a function that opens the collector with a log directory. `stack` owns Ray."""
    if settings.serve:
        from unity_ppo.collectors.http.collector import HttpCollector, validate_serve_settings

        if env_object is not None or side_channels:
            raise InputError("`serve` does not support an environment object or side channels.")
        validate_serve_settings(settings)
        return lambda _: HttpCollector(settings)
    launcher: WorkerLauncher
    if settings.ray:
        if env_object is not None or not settings.env_settings.is_launchable:
            raise InputError("Ray workers require a build (--env) or --gym.")
        stack.enter_context(connect_to_ray(settings.ray))
        from unity_ppo.collectors.ray.launcher import RayLauncher

        launcher = RayLauncher(settings)
    elif env_object is None and (count := _count_subprocesses(settings, bool(side_channels))):
        launcher = SubprocessLauncher(settings, count)
    else:
        open_env = select_env(settings, env_object, side_channels)
        return lambda log_directory: LocalCollector(open_env(log_directory), settings)
    return lambda log_directory: RemoteCollector(settings, launcher, log_directory, side_channels)


def _count_subprocesses(settings: RunSettings, has_side_channels: bool) -> int:
    """Return the number of subprocess collectors, or 0 to collect in the main process."""
    env = settings.env_settings
    # A lockstep result must not depend on the machine, and a channel's reply must not be delayed.
    is_local_default = settings.lockstep or has_side_channels
    if not env.is_launchable or env.collectors == 1 or (is_local_default and not env.collectors):
        return 0
    worker_count = select_worker_count(env)
    # Gymnasium environments run in subprocesses in any case, where acting saves an exchange.
    return worker_count if worker_count > 1 or env.gym_id else 0
