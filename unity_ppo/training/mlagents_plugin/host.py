"""Patches the host, mlagents-learn, for unity-ppo's settings and images, and to avoid spinning."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attr
import cattr
from mlagents.trainers.ppo.optimizer_torch import PPOSettings
from mlagents.trainers.settings import NetworkSettings, TrainerSettings
from mlagents.trainers.subprocess_env_manager import SubprocessEnvManager

from unity_ppo.config.behavior import is_plugin_trainer
from unity_ppo.config.hyperparameters import Hyperparameters
from unity_ppo.config.sac import SAC_KEYS
from unity_ppo.envs.in_process.unity_environment import install_decoder

# The host passes the values of untyped attributes through, and `Hyperparameters` validates them.
_ADDED_HYPERPARAMETERS = {
    name: attr.ib(default=field.default)
    for name, field in Hyperparameters.model_fields.items()
    if name not in attr.fields_dict(PPOSettings) and name not in SAC_KEYS
}
# These default to learning_rate_schedule, a rule that the host applies only to its own trainers.
_SCHEDULES = {name: attr.ib(default=None) for name in ("beta_schedule", "epsilon_schedule")}
_ATTRIBUTES = _ADDED_HYPERPARAMETERS | _SCHEDULES
PluginSettings = attr.make_class("PluginSettings", _ATTRIBUTES, bases=(PPOSettings,))
_QUEUE_TIMEOUT_SECONDS = 0.05
_create_host_worker = SubprocessEnvManager.create_worker


class _IdleQueueReader:
    """A `get_nowait` that briefly blocks if `queue` was empty at the previous call.

    The host polls its step queue in a busy loop, which takes a core from the players. It drains the
    queue until it is empty, and calls again only if it requires another step.
    """

    def __init__(self, queue: Any) -> None:
        self._queue, self._was_empty = queue, False

    def __call__(self) -> Any:
        should_block, self._was_empty = self._was_empty, True
        item = self._queue.get(should_block, _QUEUE_TIMEOUT_SECONDS if should_block else None)
        self._was_empty = False
        return item


def patch_host() -> None:
    """Patch the host's settings parser and worker creation, for the plugin's behaviors only."""
    # These hooks preserve the `network_settings` keys that the host drops.
    cattr.register_structure_hook(NetworkSettings, _structure_network_settings)
    cattr.register_unstructure_hook(NetworkSettings, _unstructure_network_settings)
    cattr.register_structure_hook(TrainerSettings.DefaultTrainerDict, _structure_behaviors)
    # This installs unity-ppo's image decoder in the host's workers.
    SubprocessEnvManager.create_worker = staticmethod(_create_worker)


def _structure_network_settings(data: Mapping[str, Any], settings_class: type) -> Any:
    settings = cattr.structure_attrs_fromdict(data, settings_class)
    host_keys = attr.fields_dict(NetworkSettings)
    settings.added_settings = {key: value for key, value in data.items() if key not in host_keys}
    return settings


def _unstructure_network_settings(settings: Any) -> dict[str, Any]:
    host_settings = cattr.global_converter.unstructure_attrs_asdict(settings)
    return host_settings | getattr(settings, "added_settings", {})


def _structure_behaviors(data: Mapping[str, Any], behaviors_class: type) -> Any:
    behaviors = TrainerSettings.dict_to_trainerdict(data, behaviors_class)
    # The host's own trainers ignore the added keys, so configuration.yaml must not record them.
    for settings in behaviors.values():
        if not is_plugin_trainer(settings.trainer_type):
            for section in (settings, *settings.reward_signals.values()):
                section.network_settings.added_settings = {}
    return behaviors


def _create_worker(worker_id: int, step_queue: Any, env_factory: Any, run_options: Any) -> Any:
    behaviors = run_options.behaviors
    selection = {name: _has_plugin_trainer(settings) for name, settings in behaviors.items()}
    default = _has_plugin_trainer(run_options.default_settings)
    if default or any(selection.values()):
        env_factory = partial(_create_env, env_factory, lambda name: selection.get(name, default))
        step_queue.get_nowait = _IdleQueueReader(step_queue)
    return _create_host_worker(worker_id, step_queue, env_factory, run_options)


def _has_plugin_trainer(settings: Any) -> bool:
    return settings is not None and is_plugin_trainer(settings.trainer_type)


def _create_env(factory: Callable[..., Any], is_selected: Callable[[str], bool], *args: Any) -> Any:
    env = factory(*args)
    install_decoder(env, is_selected=is_selected)
    return env
