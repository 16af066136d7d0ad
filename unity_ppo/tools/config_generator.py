"""Generates a commented YAML file from the profiles of an environment's behaviors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from unity_ppo.config.network import MIN_IMAGE_SIZE
from unity_ppo.config.run import EnvSettings, RunSettings
from unity_ppo.config.schema import SCHEMA_COMMENT
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.processes import count_usable_cores
from unity_ppo.tools.env_probe import BehaviorProfile

# A task with a larger observation or action size gets a larger network and more steps.
_LARGE_OBSERVATION_SIZE, _LARGE_ACTION_SIZE = 128, 12
# An update needs about this many steps per agent for the lookahead of advantage estimation.
_STEPS_PER_AGENT = 32
_MAX_BUFFER_SIZE = 1 << 17
_SPARSE_REWARD_FRACTION = 0.001
_VISUAL_ENCODERS = ("simple", "match3", "fully_connected")
_MAX_PLAYER_COUNT, _GYM_ENV_COUNT = 8, 16
_COMMENT_COLUMN = 36
# Below this total rate, a learner on one core can take a SAC gradient step for every few steps.
_SLOW_STEPS_PER_SECOND = 2500


class ConfigEntry(NamedTuple):
    """A YAML key. A section's `value` is a list of entries. A disabled entry is commented out."""

    key: str
    value: Any
    comment: str = ""
    is_enabled: bool = True


class _AlgorithmChoice(NamedTuple):
    trainer_type: str
    is_slow: bool
    """Whether the environment leaves the learner idle."""
    reason: str
    is_off_policy: bool = False


def _choose_algorithm(
    profile: BehaviorProfile, env_count: int, has_opponents: bool
) -> _AlgorithmChoice:
    parallel_count = min(env_count, _count_env_cores())
    rate = profile.step_count * parallel_count / max(profile.env_seconds, 1e-9)
    is_slow, spec = 0 < rate < _SLOW_STEPS_PER_SECOND, profile.spec
    if profile.has_groups:
        return _AlgorithmChoice("poca", is_slow, "The agents are in cooperative groups.")
    if not is_slow:
        return _AlgorithmChoice("ppo", False, "The environment is fast, and PPO keeps up with it.")
    speed = f"The environment is slow, at about {rate:,.0f} steps/s"
    if spec.branches or has_opponents or not spec.has_only_vectors:
        return _AlgorithmChoice("ppo", True, f"{speed}, but `sac` is best for continuous control.")
    return _AlgorithmChoice("sac", True, f"{speed}, and SAC needs fewer steps than PPO.", True)


def _suggest_settings(
    profile: BehaviorProfile, env_count: int, has_opponents: bool, algorithm: _AlgorithmChoice
) -> Iterator[ConfigEntry]:
    spec = profile.spec
    action_size = spec.continuous + len(spec.branches)
    is_large = spec.vector_size > _LARGE_OBSERVATION_SIZE or action_size > _LARGE_ACTION_SIZE
    is_simple = spec.has_only_vectors and not has_opponents
    max_steps = 10_000_000 if is_large or has_opponents else 500_000 if is_simple else 2_000_000
    if is_sac := algorithm.is_off_policy:
        max_steps = 3_000_000 if is_large else 300_000
    yield ConfigEntry("trainer_type", algorithm.trainer_type, algorithm.reason)
    yield ConfigEntry("max_steps", max_steps, "Total decisions, and the schedule length.")
    yield ConfigEntry("summary_freq", max_steps // 50, "Steps between metric summaries.")
    if is_sac:
        hyperparameters = _suggest_sac_hyperparameters()
    else:
        yield ConfigEntry("time_horizon", 256, "Maximum steps in an advantage estimate.")
        options = is_large, is_simple, algorithm.is_slow
        hyperparameters = _suggest_hyperparameters(profile, env_count, *options)
    yield ConfigEntry("hyperparameters", list(hyperparameters))
    yield ConfigEntry("network_settings", list(_suggest_network_settings(spec, is_large)))
    yield ConfigEntry("reward_signals", list(_suggest_reward_signals(profile)))
    if has_opponents:
        comment = "The scene has several Team Ids. Remove this section unless they compete."
        yield ConfigEntry("self_play", list(_suggest_self_play()), comment)


def _suggest_sac_hyperparameters() -> Iterator[ConfigEntry]:
    yield ConfigEntry("steps_per_update", "auto", "Learns during the time that the players take.")
    yield ConfigEntry("batch_size", 256, "Steps per minibatch.")
    yield ConfigEntry("buffer_size", 1_000_000, "Steps in the replay buffer.")
    yield ConfigEntry("buffer_init_steps", 2000, "Steps before the first update.")
    yield ConfigEntry("optimizer", "soap", "Learns more in each gradient step than adam.")
    yield ConfigEntry("learning_rate", 2e-3, "Decrease if training diverges.")
    yield ConfigEntry("learning_rate_schedule", "linear")
    yield ConfigEntry("tau", 0.1, "The speed of the target critic. Decrease if values diverge.")
    yield ConfigEntry("init_entcoef", 0.1, "Initial entropy weight, in units of the reward.")


def _suggest_hyperparameters(
    profile: BehaviorProfile, env_count: int, is_large: bool, is_simple: bool, is_slow: bool
) -> Iterator[ConfigEntry]:
    buffer_size = 16_384 if is_large else 2048
    required_steps = _STEPS_PER_AGENT * profile.max_active_agents * env_count
    while buffer_size < min(required_steps, _MAX_BUFFER_SIZE):
        buffer_size *= 2
    learning_rate = 1e-3 if is_simple and not is_large else 3e-4
    comment = f"Steps per update: at least {_STEPS_PER_AGENT} per agent."
    yield ConfigEntry("buffer_size", buffer_size, comment)
    yield ConfigEntry("batch_size", min(buffer_size // 8, 2048), "Steps per minibatch.")
    if is_slow:
        yield ConfigEntry("num_epoch", "auto", "Adds epochs during the time that the players take.")
    else:
        yield ConfigEntry("num_epoch", 3 if is_large else 4, "Epochs per update.")
    yield ConfigEntry("learning_rate", learning_rate, "Decrease if training diverges.")
    beta = 5e-3 if profile.spec.branches else 1e-3
    yield ConfigEntry("beta", beta, "Entropy coefficient. Increase for more exploration.")


def _suggest_network_settings(spec: BehaviorSpec, is_large: bool) -> Iterator[ConfigEntry]:
    yield ConfigEntry("hidden_units", 256 if is_large else 128)
    yield ConfigEntry("num_layers", 3 if is_large else 2)
    if spec.vector_size:
        yield ConfigEntry("normalize", True, "Normalises vector observations.")
    if sizes := [min(sensor.shape[1:]) for sensor in spec.sensors if sensor.is_image]:
        encoder = next(name for name in _VISUAL_ENCODERS if min(sizes) >= MIN_IMAGE_SIZE[name])
        yield ConfigEntry("vis_encode_type", encoder, f"The shortest image side is {min(sizes)}.")
    memory_settings = {"sequence_length": 32, "memory_size": 128}
    yield ConfigEntry("memory", memory_settings, "For partial observability.", is_enabled=False)


def _suggest_reward_signals(profile: BehaviorProfile) -> Iterator[ConfigEntry]:
    yield ConfigEntry("extrinsic", {"gamma": 0.99}, "The horizon is about 1 / (1 - gamma) steps.")
    if profile.rewarded_step_count <= _SPARSE_REWARD_FRACTION * profile.step_count:
        comment = "Rewards were sparse under a random policy. This signal rewards exploration."
        yield ConfigEntry("curiosity", {"strength": 0.02}, comment, is_enabled=False)


def _suggest_self_play() -> Iterator[ConfigEntry]:
    yield ConfigEntry("save_steps", 20_000, "Steps between opponent snapshots.")
    yield ConfigEntry("window", 10, "Number of snapshots in the opponent pool.")
    yield ConfigEntry("play_against_latest_model_ratio", 0.5)


def render_yaml(settings: RunSettings, profiles: Mapping[str, BehaviorProfile]) -> str:
    """Return YAML that keeps the values set by flags, and suggests `num_envs` if it is unset."""
    env, engine = settings.env_settings, settings.engine_settings
    has_env_count = "num_envs" in env.model_fields_set
    env_count = env.num_envs if has_env_count else _suggest_env_count(env)
    has_opponents = len({team for profile in profiles.values() for team in profile.teams}) > 1
    algorithms = {
        name: _choose_algorithm(profile, env_count, has_opponents)
        for name, profile in profiles.items()
    }
    if not has_env_count and any(choice.is_slow for choice in algorithms.values()):
        env_count = min(env_count, _count_env_cores())
    has_images = any(profile.spec.has_images for profile in profiles.values())

    env_values = env.model_dump(exclude_defaults=True, exclude={"seed", "num_envs", "editor"})
    parameters = settings.model_dump(mode="json")["environment_parameters"]
    env_entries, engine_entries, parameter_entries = (
        [ConfigEntry(key, value) for key, value in values.items()]
        for values in (env_values, engine.model_dump(exclude_defaults=True), parameters)
    )
    if env.is_launchable:
        env_entries.append(ConfigEntry("num_envs", env_count, "Number of parallel environments."))
    if env.env_path and not (has_images or engine.no_graphics):
        engine_entries.append(ConfigEntry("no_graphics", True, "No agent has a camera."))
    section_keys = ("env_settings", "engine_settings", "environment_parameters")
    sections = map(ConfigEntry, section_keys, (env_entries, engine_entries, parameter_entries))

    lines = [SCHEMA_COMMENT, "behaviors:"]
    for name, profile in profiles.items():
        lines += (f"  # {line}" for line in _describe_behavior(profile))
        entries = list(_suggest_settings(profile, env_count, has_opponents, algorithms[name]))
        lines += [*_format_entries([ConfigEntry(name, entries)], "  "), ""]
    lines += _format_entries([section for section in sections if section.value], "")
    return "\n".join(lines).rstrip() + "\n"


def _count_env_cores() -> int:
    """Return the number of cores that remain beside the learner's."""
    return max(1, count_usable_cores() - 1)


def _suggest_env_count(env: EnvSettings) -> int:
    if env.gym_id:
        return _GYM_ENV_COUNT
    return min(count_usable_cores(), _MAX_PLAYER_COUNT) if env.env_path else 1


def _describe_behavior(profile: BehaviorProfile) -> Iterator[str]:
    spec = profile.spec
    # `!a` escapes line breaks in a sensor name, which would otherwise end the YAML comment.
    yield from (f"Sensor {sensor.name!a}: {sensor.description}." for sensor in spec.sensors)
    yield f"Actions: {spec.continuous} continuous, and the branches {list(spec.branches)}."
    steps = f"{profile.step_count:,} steps ({profile.rewarded_step_count:,} with a nonzero reward)"
    episodes = f"{profile.episode_count:,} episodes"
    yield f"Random policy, {profile.max_active_agents} agents: {episodes} ended in {steps}."


def _format_entries(entries: Sequence[ConfigEntry], indent: str) -> Iterator[str]:
    for key, value, comment, is_enabled in entries:
        is_section = isinstance(value, list) and isinstance(value[0], ConfigEntry)
        line = f"{indent}{'' if is_enabled else '# '}{_format_value(key)}:"
        line += "" if is_section else f" {_format_value(value)}"
        yield f"{line:{_COMMENT_COLUMN}}  # {comment}" if comment else line
        if is_section:
            yield from _format_entries(value, indent + "  ")


def _format_value(value: Any) -> str:
    """Serialise `value` as single-line, flow-style YAML, quoted where necessary."""
    items = value if isinstance(value, list) else [value]
    style = None if all(str(item).isprintable() for item in items) else '"'
    options: dict[str, Any] = {"width": math.inf, "default_style": style, "sort_keys": False}
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, **options)
    return text.strip()[1:-1]
