"""The settings of a run. Each field in `FLAG_SECTIONS` is also a flag."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, field_validator, model_validator

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.env_parameters import EnvParameter
from unity_ppo.config.fields import (
    Duration,
    Float32,
    Int32,
    IntOrUnlimited,
    NonEmptyString,
    PathString,
    PositiveFloat,
    PositiveInt,
    SettingsModel,
)
from unity_ppo.config.run_paths import split_resumed_run_path
from unity_ppo.config.serve import ServeSettings
from unity_ppo.config.sweep import SweepSettings
from unity_ppo.errors import InputError
from unity_ppo.text import format_suggestion

LOCAL_RAY_ADDRESS = "local"
"""The value of `ray` that starts a local cluster instead of connecting to an address."""
_AsciiName = Annotated[str, Field(pattern=r"^[ -~]+$")]


class EnvSettings(SettingsModel):
    """The environment, and how its processes are launched and monitored."""

    env_path: PathString | None = None
    """Path of a Unity build, extension optional. If omitted, wait for Play in the editor."""
    gym_id: NonEmptyString | None = None
    """A Gymnasium environment ID. `module:ID` imports the module first."""
    editor: bool = False
    """Wait for Play in the editor, even if the file sets `env_path`."""
    env_args: list[str] = Field(default=[])
    """Arguments for each player. As a flag, it consumes the rest of the command line."""
    num_envs: PositiveInt = Field(default=1, le=4096)
    """Number of players, or of instances of the Gymnasium environment."""
    collectors: PositiveInt | None = Field(default=None, le=4096)
    """Number of inference processes, where 1 is the main one. By default, set from idle cores."""
    num_areas: PositiveInt = Field(default=1, lt=2**31)
    """Number of training areas in each player."""
    base_port: PositiveInt = Field(default=5005, le=65535)
    """Players use the first free ports at or above this port."""
    editor_port: PositiveInt = Field(default=5004, le=65535)
    """The port in the editor's ML-Agents project settings."""
    image_order: Literal["auto", "channels_first", "channels_last"] = "auto"
    """Layout of uncompressed images. auto derives it from the player's package version."""
    seed: IntOrUnlimited = Field(default=-1, le=2**31 - 1)
    """Player i uses seed + i. -1 selects a random seed, which is saved with the run."""
    timeout_wait: PositiveFloat = 60
    """Response timeout of a launched player or a worker, in seconds. The editor has no timeout."""
    max_message_mib: PositiveInt = Field(default=512, lt=2048)
    """Maximum size of a message from a player, in MiB."""
    max_lifetime_restarts: IntOrUnlimited = 10
    """Maximum number of restarts of each player or worker. -1 is unlimited."""
    restarts_rate_limit_n: IntOrUnlimited = 1
    """Maximum number of restarts of each player per rate limit period. -1 is unlimited."""
    restarts_rate_limit_period_s: PositiveFloat = 60
    """Length of the restart rate limit period, in seconds."""

    @property
    def is_launchable(self) -> bool:
        return bool(self.env_path or self.gym_id)

    @model_validator(mode="after")
    def _check_env_selection(self) -> "EnvSettings":
        if sum(map(bool, (self.env_path, self.gym_id, self.editor))) > 1:
            raise ValueError("set only one of env_path (--env), gym_id (--gym) and editor")
        if self.num_envs > 1 and not self.is_launchable:
            raise ValueError(f"num_envs > 1 requires a build (--env) or --gym, got {self.num_envs}")
        if self.env_args and self.gym_id:
            raise ValueError("env_args applies only to Unity players, not to Gymnasium (gym_id)")
        return self


class EngineSettings(SettingsModel):
    """The Unity engine settings of each player."""

    width: Int32 = 84
    """Width of the player's window, in pixels."""
    height: Int32 = 84
    """Height of the player's window, in pixels."""
    quality_level: Int32 = 5
    """Unity's quality level."""
    time_scale: Float32 = 20
    """Unity's time scale."""
    target_frame_rate: Int32 = -1
    """Unity's target frame rate."""
    capture_frame_rate: Int32 = 60
    """Unity's capture frame rate."""
    no_graphics: bool = False
    """Start players without graphics."""
    no_graphics_monitor: bool = False
    """Start all players but the first without graphics."""


class CheckpointSettings(SettingsModel):
    """The run directory, and how a run is initialised or resumed."""

    run_id: NonEmptyString = "ppo"
    """Name of the run directory. With `resume`, it can also be the path of a run."""
    results_dir: PathString = "results"
    """The directory that contains the run directories."""
    resume: bool = False
    """Resume from the run's last checkpoint."""
    force: bool = False
    """Start a new run. An existing run with this `run_id` is moved to a backup directory."""
    initialize_from: NonEmptyString | None = None
    """Start at step 0 from the weights of the run with this ID or path."""
    fork_from: NonEmptyString | None = None
    """Continue the run with this ID or path as a new run, with its step, lessons and ELO."""
    fork_step: NonEmptyString | None = Field(default=None, coerce_numbers_to_str=True)
    """The checkpoint of `fork_from`: last (the default), best, or a checkpoint's step."""
    inference: bool = False
    """Run inference without training or saving, until interrupted."""
    load_model: bool = False
    """Ignored, as in mlagents-learn. Use --resume."""
    train_model: bool = False
    """Ignored, as in mlagents-learn. Training is the default."""

    @model_validator(mode="before")
    @classmethod
    def _split_run_path(cls, data: Any) -> Any:
        return split_resumed_run_path(data, cls.model_fields["results_dir"].default)

    @field_validator("run_id")
    @classmethod
    def _check_run_id(cls, run_id: str) -> str:
        # --force moves the run directory, so it must be strictly inside `results_dir`.
        path = Path(run_id)
        if path.anchor or ".." in path.parts or not path.parts:
            raise ValueError(
                f"{run_id!r} must name a directory inside results_dir, or a run to resume"
            )
        return run_id


class TorchSettings(SettingsModel):
    """The devices and the numeric precision of training and inference."""

    ignores_unknown_keys = True

    device: NonEmptyString | None = None
    """The training device, such as cpu or cuda:1. The default is the fastest in a measurement."""
    acting_device: Literal["cpu", "cuda"] = "cpu"
    """The rollout inference device. cuda runs the policy in PyTorch, which suits image encoders."""
    precision: Literal["auto", "float32"] = "auto"
    """auto runs the hidden layers in bfloat16, where that is faster and accurate."""
    threads: PositiveInt | None = Field(default=None, le=1024)
    """Number of CPU threads of each learner. The default is the fastest in a short measurement."""


FLAG_SECTIONS: dict[str, type[SettingsModel]] = {
    "env_settings": EnvSettings,
    "checkpoint_settings": CheckpointSettings,
    "engine_settings": EngineSettings,
    "torch_settings": TorchSettings,
}


class RunSettings(SettingsModel):
    """All settings of a run."""

    behaviors: dict[str, BehaviorSettings] = Field(default={})
    """The settings of each behavior, by its Behavior Name."""
    default_settings: BehaviorSettings | None = None
    """The defaults for each entry of `behaviors`, and the settings of unlisted behaviors."""
    env_settings: EnvSettings = EnvSettings()
    engine_settings: EngineSettings = EngineSettings()
    checkpoint_settings: CheckpointSettings = CheckpointSettings()
    torch_settings: TorchSettings = TorchSettings()
    environment_parameters: dict[_AsciiName, EnvParameter] = Field(default={})
    """The environment parameters by name. Each is a number, a sampler or a curriculum."""
    lockstep: bool = False
    """Alternate between rollout collection and updates, so that the seed determines the result."""
    max_time: Duration | None = None
    """Save and stop after this duration, in seconds or with a unit, such as 90m, 8h or 2d."""
    ray: NonEmptyString | None = None
    """Launch the players on this Ray cluster. `local`, or no address, starts a local cluster."""
    ray_workers: PositiveInt | None = Field(default=None, le=4096)
    """Number of Ray actors among which the players are divided. By default, set from the cores."""
    serve: ServeSettings | None = None
    """Train from episodes that clients post over HTTP."""
    sweep: SweepSettings = Field(default=SweepSettings(), exclude=True)
    """The hyperparameter search of `unity-ppo sweep`. Other commands ignore it."""
    wandb: NonEmptyString | None = None
    """Also log to this Weights & Biases project, as PROJECT or ENTITY/PROJECT."""
    debug: bool = False
    """Log debug messages, and show tracebacks."""
    fallback: dict[str, Any] | None = Field(default=None, exclude=True)
    """Settings that override the file if its build is missing. They must include a `gym_id`."""

    @model_validator(mode="after")
    def _check_serve_has_no_env(self) -> "RunSettings":
        env = self.env_settings
        if self.serve and (env.env_path or env.gym_id or env.editor):
            raise ValueError("`serve` conflicts with env_path (--env), gym_id (--gym) and editor")
        return self

    @property
    def all_behaviors(self) -> dict[str, BehaviorSettings]:
        """`behaviors`, plus the defaults, if any, under the key `default_settings`."""
        defaults = {"default_settings": self.default_settings} if self.default_settings else {}
        return self.behaviors | defaults

    @property
    def only_behavior_name(self) -> str | None:
        """The name of the only listed behavior, or None. Environments without names use it."""
        return next(iter(self.behaviors)) if len(self.behaviors) == 1 else None

    @property
    def custom_encoders(self) -> set[str]:
        """The `module:Class` names of the custom encoders of all networks."""
        behaviors = self.all_behaviors.values()
        sections = [behavior.network_settings for behavior in behaviors]
        for behavior in behaviors:
            signals = behavior.reward_signals.enabled_signals.values()
            sections += (signal.network_settings for signal in signals)
        return {section.encoder for section in sections if section.encoder}

    @property
    def custom_algorithms(self) -> set[str]:
        """The `module:Class` names of the custom algorithms of all behaviors."""
        return {section.algorithm for section in self.all_behaviors.values() if section.algorithm}

    def with_overrides(self, section: str, **values: Any) -> "RunSettings":
        """Return a copy in which `values` replace fields of `section`, without validation."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def to_yaml(self, ascii_only: bool = False) -> str:
        """Serialise the settings without the per-invocation flags, so the file is safe to reuse."""
        excluded_keys = {"checkpoint_settings": {"force", "resume", "inference"}}
        data = self.model_dump(mode="json", exclude=excluded_keys)
        return yaml.safe_dump(data, sort_keys=False, allow_unicode=not ascii_only)

    def get_behavior_settings(
        self, name: str, env_behaviors: Iterable[str] = ()
    ) -> BehaviorSettings:
        """Return the settings of behavior `name`. The error message lists `env_behaviors`."""
        settings = self.behaviors.get(name, self.default_settings)
        if settings is None:
            hint = format_suggestion(name, self.behaviors)
            reported_names = ", ".join(sorted({name, *env_behaviors}))
            raise InputError(
                f"The configuration has no behavior `{name}`.{hint} It lists "
                f"{', '.join(self.behaviors)}, and the environment has reported {reported_names}. "
                "Use the same Behavior Name in both, or add `default_settings`."
            )
        return settings
