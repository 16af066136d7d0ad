"""Converts a run's settings to a file that mlagents-learn 1.1.0 accepts."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from unity_ppo.config.behavior import PLUGIN_NAME, BehaviorSettings
from unity_ppo.config.env_parameters import EnvParameter
from unity_ppo.config.network import NetworkSettings
from unity_ppo.config.run import RunSettings
from unity_ppo.errors import InputError

# Maps each exportable trainer type to the one that mlagents-learn continues with.
_TRAINER_TYPES = {"poca": "poca", "sac": "sac"} | dict.fromkeys(
    ("ppo", PLUGIN_NAME, "a2c", "reinforce", "replay"), "ppo"
)
_ON_POLICY_KEYS = """batch_size buffer_size learning_rate learning_rate_schedule num_epoch beta
    beta_schedule epsilon epsilon_schedule lambd"""
_HYPERPARAMETER_KEYS = {
    "ppo": f"{_ON_POLICY_KEYS} shared_critic",
    "poca": _ON_POLICY_KEYS,
    "sac": """batch_size buffer_size learning_rate learning_rate_schedule buffer_init_steps tau
        steps_per_update reward_signal_steps_per_update save_replay_buffer init_entcoef""",
}
_SIGNAL_KEYS = "gamma strength network_settings learning_rate demo_path use_actions use_vail"
# The keys that mlagents-learn has in each section. It rejects most other keys.
_SECTION_KEYS = {
    "behavior": """trainer_type hyperparameters network_settings reward_signals self_play
        behavioral_cloning max_steps time_horizon summary_freq checkpoint_interval keep_checkpoints
        even_checkpoints threaded""",
    "network_settings": """normalize hidden_units num_layers vis_encode_type memory
        goal_conditioning_type deterministic""",
    "memory": "sequence_length memory_size",
    "reward_signals": "extrinsic curiosity rnd gail",
    **dict.fromkeys(("extrinsic", "curiosity", "rnd", "gail"), _SIGNAL_KEYS),
    "self_play": """save_steps team_change swap_steps window play_against_latest_model_ratio
        initial_elo""",
    "behavioral_cloning": "demo_path strength steps samples_per_update num_epoch batch_size",
    "env_settings": """env_path env_args base_port num_envs num_areas timeout_wait seed
        max_lifetime_restarts restarts_rate_limit_n restarts_rate_limit_period_s""",
    "engine_settings": """width height quality_level time_scale target_frame_rate
        capture_frame_rate no_graphics no_graphics_monitor""",
}
# mlagents-learn would load `init_path` instead of the run's checkpoint, even with --resume.
_SILENTLY_OMITTED_KEYS = {"init_path", "hidden_layers", "log_deviation", "encoding_size", "editor"}


def require_exportable_trainer(behavior: str, trainer_type: object) -> None:
    """Raise InputError unless mlagents-learn can continue a policy of `trainer_type`."""
    if not _TRAINER_TYPES.get(str(trainer_type)):
        raise InputError(f"{behavior}: mlagents-learn has no `trainer_type: {trainer_type}`.")


def find_unsupported_settings(settings: BehaviorSettings, has_continuous: bool) -> Iterator[str]:
    """Yield each setting that makes the network differ from all those of ML-Agents."""
    network = settings.network_settings
    if network.encoder:
        yield f"`encoder: {network.encoder}`"
    if network.activation != "swish":
        yield f"`activation: {network.activation}`"
    if len(set(network.layer_widths)) > 1:
        yield f"`hidden_layers: {network.layer_widths}`, with unequal widths"
    if network.mixture_components > 1 and has_continuous:
        yield f"`mixture_components: {network.mixture_components}`"
    if settings.is_cooperative and network.hidden_units % 4:
        yield f"`poca` with `hidden_units: {network.hidden_units}`, which is no multiple of 4"


class MlAgentsConfigWriter:
    """Builds the YAML data, and collects a warning for each setting that it cannot express."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def convert_settings(self, settings: RunSettings, lessons: Mapping[str, int]) -> dict[str, Any]:
        """Return `settings` as YAML data. `lessons` has each parameter's current lesson index."""
        # `default_settings` is omitted, since mlagents-learn would merge it into these sections.
        behaviors = settings.behaviors.items()
        data = {"behaviors": {name: self._convert_behavior(item, name) for name, item in behaviors}}
        for key in ("env_settings", "engine_settings"):
            data[key] = self._convert_section(getattr(settings, key), _SECTION_KEYS[key], key)
        data["environment_parameters"] = {
            name: self._convert_parameter(parameter, name, lessons.get(name, 0))
            for name, parameter in settings.environment_parameters.items()
        }
        return data

    def _convert_behavior(self, settings: BehaviorSettings, name: str) -> dict[str, Any]:
        trainer_type = _TRAINER_TYPES[settings.trainer_type]
        if trainer_type != settings.trainer_type:
            message = f"mlagents-learn has no `{settings.trainer_type}`, so it continues with"
            self.warnings.append(f"{name}: {message} `{trainer_type}`. Check the hyperparameters.")
        if settings.is_off_policy:
            self.warnings.append(
                f"{name}: mlagents-learn has other SAC critics, which start untrained."
            )
        data = self._convert_section(settings, _SECTION_KEYS["behavior"], name)
        keys, path = _HYPERPARAMETER_KEYS[trainer_type], f"{name}.hyperparameters"
        hyperparameters = self._convert_section(settings.hyperparameters, keys, path)
        return data | {"trainer_type": trainer_type, "hyperparameters": hyperparameters}

    def _convert_section(self, section: BaseModel, keys: str, path: str) -> dict[str, Any]:
        """Return the non-null values of `keys`, which are separated by whitespace."""
        data: dict[str, Any] = {}
        for key, value in section:
            if key not in keys.split():
                default = type(section).model_fields[key].get_default(call_default_factory=True)
                if value != default and key not in _SILENTLY_OMITTED_KEYS:
                    self.warnings.append(
                        f"{path}.{key} is omitted: mlagents-learn has no such key."
                    )
            elif key in _SECTION_KEYS and value is not None:
                data[key] = self._convert_section(value, _SECTION_KEYS[key], f"{path}.{key}")
            elif value == "auto":
                self.warnings.append(f"{path}.{key} is omitted: mlagents-learn has no `auto`.")
            elif value is not None:
                data[key] = value
        if isinstance(section, NetworkSettings):
            data["num_layers"] = len(section.layer_widths)
        return data

    def _convert_parameter(self, parameter: EnvParameter, name: str, lesson_index: int) -> Any:
        data = parameter.model_dump(mode="json")
        if not parameter.curriculum:
            return data
        lessons = data["curriculum"]
        lessons[-1]["completion_criteria"] = None
        for index, lesson in enumerate(lessons[:-1]):
            criteria = lesson["completion_criteria"]
            del criteria["statistic"]
            if (measure := criteria["measure"]) in ("reward", "progress"):
                continue
            criteria |= {"measure": "progress", "threshold": 1.0}
            if index >= lesson_index:
                message = f"mlagents-learn has no `measure: {measure}`, so lesson {index} lasts"
                self.warnings.append(f"{name}: {message} until max_steps. Edit its criteria.")
        return {"curriculum": lessons}
