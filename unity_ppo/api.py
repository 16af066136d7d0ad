"""The Python API for training, evaluating, exporting and loading models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unity_ppo.config.loader import find_config, load_config_data
from unity_ppo.config.overrides import Override
from unity_ppo.config.run import FLAG_SECTIONS
from unity_ppo.config.yaml_reader import convert_python_value, read_yaml_file
from unity_ppo.export.policy import Policy
from unity_ppo.runs.directory import RunDirectory, is_model_path
from unity_ppo.runs.models import find_model
from unity_ppo.runs.saved_settings import load_config_without_file
from unity_ppo.training import train as training
from unity_ppo.training.callbacks import Callbacks, EpisodeEnded, Summarized

Encoder = Callable[[list[tuple[int, ...]], int], Any]
_ModelNames = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Result:
    """The training result of one behavior."""

    model: Path
    step: int
    mean_reward: float | None
    """The mean individual plus group return of the last 100 or more episodes, by start order."""


def train(
    config: str | Path | Mapping[str, Any] | None = None,
    env: Any = None,
    *,
    encoder: Encoder | None = None,
    algorithm: type | str | None = None,
    side_channels: Sequence[Any] = (),
    on_episode: Callable[[EpisodeEnded], Any] | None = None,
    on_summary: Callable[[Summarized], Any] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Result]:
    """Train like `unity-ppo train`, and return each behavior's `Result`.

    `config` is a YAML file's path, or its parsed content. `env` is a build's path or an environment
    object. `settings` override `config` as flags do: `run_id="first"`, `max_steps=1e6`,
    `hyperparameters={"beta": 0}`. With `resume=True` and no `config`, they override the run's saved
    settings.
    """
    if isinstance(config, str | Path):
        data = read_yaml_file(find_config(str(config)))
    else:
        data = convert_python_value(config or {}, "config")
    if isinstance(env, str | Path):
        settings, env = settings | {"env_path": env}, None
    if env is not None:
        # An environment object overrides the environment that `config` would launch.
        data = {key: value for key, value in data.items() if key != "fallback"}
        settings = {"editor": False} | settings
    encoders = {_get_class_name(encoder): encoder} if encoder else {}
    algorithms = {_get_class_name(algorithm): algorithm} if isinstance(algorithm, type) else {}
    if algorithm:
        settings["algorithm"] = next(iter(algorithms), algorithm)
    overrides = [_make_override(key, value) for key, value in settings.items()]
    overrides += [Override("network_settings.encoder", name, "encoder") for name in encoders]

    loaded_config = (
        load_config_without_file(overrides) if config is None else load_config_data(data, overrides)
    )
    callbacks = Callbacks(on_episode, on_summary)
    api_options = training.ApiOptions(env, side_channels, encoders, callbacks, quiet, algorithms)
    trainers = training.train(loaded_config, api_options)
    run = RunDirectory.from_run_id(loaded_config.settings.checkpoint_settings)
    return {
        name: Result(find_model(run, name), trainer.step, trainer.mean_return)
        for name, trainer in trainers.items()
        if not trainer.is_frozen
    }


def evaluate(
    models: _ModelNames,
    env: Any = None,
    *,
    against: _ModelNames = (),
    episodes: int = 100,
    checkpoint: str | int | None = None,
    deterministic: bool = False,
    compare_time_scales: bool = False,
    separately: bool = False,
    round_robin: bool = False,
    levels: int | None = None,
    to: str | Path | None = None,
    results_dir: str | Path = "results",
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Evaluate like `unity-ppo eval`, and return the report that its `--json` prints.

    `models` and `against` are one or several runs or ONNX files. `env` is a build's path or an
    environment object, and defaults to the run's. `settings` override the run's as flags do:
    `seed=1`, `num_envs=4`, `environment_parameters={"size": 2}`.
    """
    from unity_ppo.tools.evaluation.evaluate import EvaluationOptions, run_evaluation

    if isinstance(env, str | Path):
        settings, env = settings | {"env_path": env}, None
    options = EvaluationOptions(
        models=_list_names(models),
        against=_list_names(against),
        results_dir=Path(results_dir),
        checkpoint=None if checkpoint is None else str(checkpoint),
        episodes=episodes,
        deterministic=deterministic,
        compare_time_scales=compare_time_scales,
        separately=separately,
        round_robin=round_robin,
        levels=levels,
        to=to,
        overrides=[_make_override(key, value) for key, value in settings.items()],
    )
    return run_evaluation(options, env, quiet)


def _list_names(models: _ModelNames) -> list[str]:
    return [str(models)] if isinstance(models, str | Path) else list(map(str, models))


def export_run(
    run: str | Path,
    *,
    results_dir: str | Path = "results",
    encoder: Encoder | None = None,
    package_version: str | None = None,
    format: str = "onnx",
    checkpoint: str | int | None = None,
    to: str | Path | None = None,
) -> dict[str, Path]:
    """Export `run` like `unity-ppo export`, and return each behavior's model path."""
    from unity_ppo.networks.encoders import registered_encoders
    from unity_ppo.training.checkpoints import export

    encoder_name = None
    if encoder:
        registered_encoders[encoder_name := _get_class_name(encoder)] = encoder
    checkpoint_name = None if checkpoint is None else str(checkpoint)
    options = export.ExportOptions(encoder_name, package_version, format, checkpoint_name, to)
    return export.export_run(RunDirectory.from_path_or_id(run, results_dir), options)


def _make_override(key: str, value: Any) -> Override:
    section_names = (name for name, section in FLAG_SECTIONS.items() if key in section.model_fields)
    path = ".".join([*section_names, key])
    return Override(path, convert_python_value(value, "keyword"), "keyword")


def _get_class_name(factory: Callable[..., Any]) -> str:
    """Return the `module:qualname` to save. If it is importable, it is also valid in YAML."""
    definition: Any = factory if hasattr(factory, "__qualname__") else type(factory)
    return f"{definition.__module__}:{definition.__qualname__}"


def load_policy(
    path: str | Path, behavior: str | None = None, *, results_dir: str | Path = "results"
) -> Policy:
    """Load an .onnx file, or a run by ID or path. `behavior` is required if it has several."""
    path = Path(path)
    if not is_model_path(path):
        run = RunDirectory.from_path_or_id(path, results_dir)
        path = find_model(run, behavior or run.get_only_behavior())
    return Policy.read(path)
