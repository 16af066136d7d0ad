"""The settings of one behavior, with ML-Agents' names and defaults."""

from collections.abc import Callable
from typing import Any, Literal, get_args

from pydantic import (
    Field,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from unity_ppo.config import sac
from unity_ppo.config.fields import (
    ClassName,
    Duration,
    Integer,
    LinearSchedule,
    NonNegativeFloat,
    NonNegativeInt,
    PathString,
    PositiveInt,
    SettingsModel,
    UnitInterval,
)
from unity_ppo.config.hyperparameters import (
    SINGLE_STEP_TRAINERS,
    TRAINERS_WITH_DEFAULTS,
    Hyperparameters,
    apply_algorithm_defaults,
)
from unity_ppo.config.network import NetworkSettings
from unity_ppo.config.self_play import SelfPlaySettings
from unity_ppo.config.transfer import TransferSettings

TrainerType = Literal["ppo", "poca", "sac", "a2c", "reinforce", "replay"]
PLUGIN_NAME = "unity_ppo"


class EpsilonGreedySettings(LinearSchedule):
    """The probability of a random action in each discrete branch during training."""

    start: UnitInterval = 0.2
    """The probability at step 0."""
    end: UnitInterval = 0.01
    """The probability at and after step `steps`."""


class ReplaySettings(SettingsModel):
    """The settings of the prioritised replay buffer."""

    capacity: PositiveInt = Field(default=100_000, le=100_000_000)
    """Number of most recent steps that the buffer stores."""
    priority_exponent: UnitInterval = 0.6
    """Exponent that converts a step's loss to its sampling priority. 0 samples uniformly."""
    importance_exponent: UnitInterval = 1.0
    """Exponent of the importance sampling weights. 1 fully corrects for the priorities."""
    return_range: tuple[float, float] = (0, 3)
    """Returns are standardised over the replay buffer, then clipped to this range."""

    @model_validator(mode="after")
    def _check_return_range(self) -> "ReplaySettings":
        if self.return_range[0] >= self.return_range[1]:
            raise ValueError(f"return_range must satisfy low < high, got {list(self.return_range)}")
        return self


class RewardSignalSettings(SettingsModel):
    """The settings that all reward signals have."""

    gamma: UnitInterval = 0.99
    """Discount factor."""
    strength: float = 1.0
    """The factor by which the reward is multiplied."""
    network_settings: NetworkSettings = NetworkSettings()
    """The signal's network. `extrinsic` has none."""


class IntrinsicRewardSettings(RewardSignalSettings):
    """The settings of a reward signal that trains a network."""

    learning_rate: NonNegativeFloat = 3e-4
    """Constant learning rate of the signal's Adam optimiser."""
    encoding_size: PositiveInt | None = Field(default=None, exclude=True)
    """The value of `hidden_units` if `network_settings` is omitted."""

    @model_validator(mode="before")
    @classmethod
    def _apply_encoding_size(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("encoding_size"):
            section = data.get("network_settings") or {"hidden_units": data["encoding_size"]}
            return data | {"network_settings": section}
        return data


class RndSettings(IntrinsicRewardSettings):
    """The settings of random network distillation (RND)."""

    learning_rate: NonNegativeFloat = 1e-4
    """Constant learning rate of the signal's Adam optimiser."""


class GailSettings(IntrinsicRewardSettings):
    """The settings of generative adversarial imitation learning (GAIL)."""

    demo_path: PathString
    """A .demo file, or a directory of .demo files."""
    use_actions: bool = False
    """Add actions and done flags to the discriminator's inputs."""
    use_vail: bool = False
    """Add a variational bottleneck to the discriminator."""


class RewardSignals(SettingsModel):
    """A behavior's reward signals. Listing a signal enables it, even with an empty value."""

    extrinsic: RewardSignalSettings | None = None
    """The environment's reward. It is disabled if only other signals are listed."""
    curiosity: IntrinsicRewardSettings | None = None
    """An intrinsic reward for transitions with a high prediction error."""
    rnd: RndSettings | None = None
    """An intrinsic reward for novel observations."""
    gail: GailSettings | None = None
    """A reward for similarity to the demonstrations."""

    @model_validator(mode="wrap")
    @classmethod
    def _enable_listed_signals(cls, data: Any, validate: Any) -> Any:
        if isinstance(data, dict | None):
            signals = data or {"extrinsic": None}
            data = {name: {} if value is None else value for name, value in signals.items()}
        return validate(data)

    @model_serializer(mode="wrap")
    def _serialize_signals(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in serialize(self).items() if value is not None}

    @property
    def enabled_signals(self) -> dict[str, RewardSignalSettings]:
        return {name: signal for name, signal in self if signal}


class BehavioralCloningSettings(SettingsModel):
    """The settings of behavioral cloning."""

    ignores_unknown_keys = True

    demo_path: PathString
    """A .demo file, or a directory of .demo files."""
    strength: NonNegativeFloat = 1.0
    """The cloning learning rate, as a multiple of the policy's learning rate."""
    steps: NonNegativeInt = 0
    """Number of steps over which the cloning learning rate decays to 0. 0 keeps it constant."""
    samples_per_update: NonNegativeInt = 0
    """Maximum number of samples per epoch. 0 uses all samples."""
    num_epoch: NonNegativeInt | None = None
    """Number of epochs after each policy update. The default is 3."""
    batch_size: NonNegativeInt | None = None
    """Number of steps in a minibatch. The default is the policy's `batch_size`."""


def is_plugin_trainer(trainer_type: object) -> bool:
    """Return whether mlagents-learn runs unity-ppo's plugin for this `trainer_type`."""
    return trainer_type == PLUGIN_NAME


class BehaviorSettings(SettingsModel):
    """The training settings of one behavior."""

    trainer_type: TrainerType = "ppo"
    """The algorithm. `poca` is PPO with a centralised critic for each cooperative group."""
    max_steps: PositiveInt = 500_000
    """Number of decisions to train for, summed over agents and players."""
    time_horizon: PositiveInt = 64
    """Maximum number of an agent's consecutive steps in one advantage estimate."""
    summary_freq: PositiveInt = 50_000
    """Number of steps between summaries."""
    checkpoint_interval: PositiveInt = 500_000
    """Number of steps between checkpoints."""
    checkpoint_seconds: Duration = 300
    """Maximum time between checkpoints."""
    stop_at_reward: float | None = None
    """Stop once the mean return of 100 or more episodes of the last lesson reaches this value."""
    stop_on_plateau: PositiveInt | None = None
    """Stop after this many steps without a new best policy."""
    keep_checkpoints: Integer = 5
    """Number of most recent checkpoints to keep. 0 or less keeps all."""
    spaced_checkpoints: NonNegativeInt = 8
    """Number of older checkpoints to keep in addition, spaced over the whole run."""
    even_checkpoints: bool = False
    """Use `max_steps` / `keep_checkpoints` as the checkpoint interval."""
    init_path: PathString | None = None
    """A checkpoint to initialise from. A bare name is resolved in the `initialize_from` run."""
    transfer: TransferSettings | None = None
    """How the initial checkpoint's sensors and actions map to those of a changed scene."""
    threaded: bool = False
    """Ignored: updates run concurrently with rollout collection unless `--lockstep` is set."""
    hyperparameters: SerializeAsAny[Hyperparameters] = Hyperparameters()
    network_settings: NetworkSettings = NetworkSettings()
    reward_signals: RewardSignals = RewardSignals()
    self_play: SelfPlaySettings | None = None
    """Any mapping enables self-play: one team trains at a time, against policy snapshots."""
    behavioral_cloning: BehavioralCloningSettings | None = None
    """Imitate demonstrations after each update."""
    exploration: EpsilonGreedySettings | None = None
    """Any mapping enables epsilon-greedy exploration."""
    replay: ReplaySettings = ReplaySettings()
    """The replay buffer of `trainer_type: replay`."""
    algorithm: ClassName | None = None
    """A custom class that replaces the one of `trainer_type`, as `module:Class`."""
    algorithm_settings: dict[str, Any] = Field(default={})
    """The keyword arguments of the constructor of `algorithm`."""
    framework: Literal["pytorch", "tensorflow"] | None = Field(default=None, exclude=True)
    """Ignored. It is accepted because older ML-Agents files contain it."""

    @field_validator("trainer_type", mode="wrap")
    @classmethod
    def _validate_trainer_type(cls, name: Any, validate: Callable[[Any], Any]) -> Any:
        if isinstance(name, str) and ":" in name:
            raise ValueError(f"must be a built-in type. For a class, set `algorithm: {name}`")
        return validate("ppo" if name == PLUGIN_NAME else name)

    @model_validator(mode="before")
    @classmethod
    def _resolve_hyperparameters(cls, data: Any) -> Any:
        """Apply the hyperparameter defaults, or the hyperparameters class, of `trainer_type`."""
        if not isinstance(data, dict):
            return data
        trainer_type, section = data.get("trainer_type"), data.get("hyperparameters") or {}
        if isinstance(section, dict) and trainer_type in (
            None,
            PLUGIN_NAME,
            *get_args(TrainerType),
        ):
            sac.reject_unused_keys(trainer_type or "ppo", section)
        if trainer_type in TRAINERS_WITH_DEFAULTS and isinstance(section, dict):
            data = data | {"hyperparameters": apply_algorithm_defaults(trainer_type, section)}
        return data

    @model_validator(mode="after")
    def _check_compatibility(self) -> "BehaviorSettings":
        algorithm, batch_size = self.trainer_type, self.hyperparameters.batch_size
        memory = self.network_settings.memory
        if self.algorithm_settings and not self.algorithm:
            raise ValueError("algorithm_settings requires `algorithm: module:Class`")
        if self.network_settings.dropout and algorithm in ("ppo", "poca"):
            raise ValueError(f"dropout must be 0: it perturbs the ratio that `{algorithm}` clips")
        if self.hyperparameters.returns == "monte_carlo" and algorithm in ("ppo", "poca"):
            raise ValueError("`returns: monte_carlo` requires `a2c`. Set `lambd: 1` instead")
        if memory and algorithm == "replay":
            raise ValueError("`replay` samples single steps, so it does not support `memory`")
        if memory and (length := memory.sequence_length) > batch_size:
            error = f"memory.sequence_length ({length}) exceeds batch_size ({batch_size})"
            raise ValueError(f"{error}. Decrease sequence_length or increase batch_size")
        if algorithm == "poca" and self.hyperparameters.shared_critic:
            raise ValueError("`poca` has a separate critic, so shared_critic must be false")
        if self.is_off_policy:
            sac.check_network_settings(self.network_settings)
        return self

    @model_serializer(mode="wrap")
    def _omit_unused_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        data = serialize(self)
        if section := data.get("hyperparameters"):
            data["hyperparameters"] = sac.drop_unused_keys(self.trainer_type, section)
        return data

    @property
    def is_off_policy(self) -> bool:
        """Whether `buffer_size` is the capacity of SAC's replay buffer, not a rollout's size."""
        return self.trainer_type == "sac"

    @property
    def rollout_size(self) -> int:
        """The number of new steps that start an update."""
        if self.is_off_policy:
            return sac.compute_rollout_size(self.hyperparameters)
        return self.hyperparameters.buffer_size

    @property
    def sequence_length(self) -> int:
        """The length of a training sequence, which is 1 without `memory`."""
        memory = self.network_settings.memory
        return memory.sequence_length if memory else 1

    @property
    def is_frozen(self) -> bool:
        """Whether the behavior only runs its fixed opponents, and is never trained."""
        return bool(self.self_play and self.self_play.frozen)

    @property
    def is_cooperative(self) -> bool:
        """Whether a group's members share their rewards and a critic."""
        return self.trainer_type == "poca"

    @property
    def is_single_step(self) -> bool:
        """Whether an update takes one gradient step for each `buffer_size` steps."""
        return self.trainer_type in SINGLE_STEP_TRAINERS

    @property
    def has_replay_buffer(self) -> bool:
        return self.trainer_type == "replay"

    @property
    def has_critic(self) -> bool:
        return self.trainer_type not in ("reinforce", "replay")

    @property
    def has_monte_carlo_returns(self) -> bool:
        return not self.has_critic or self.hyperparameters.returns == "monte_carlo"

    @property
    def demo_paths(self) -> list[str]:
        sections = (self.reward_signals.gail, self.behavioral_cloning)
        return list(dict.fromkeys(section.demo_path for section in sections if section))

    @property
    def steps_between_checkpoints(self) -> int:
        if self.even_checkpoints and self.keep_checkpoints > 0:
            return max(1, self.max_steps // self.keep_checkpoints)
        return self.checkpoint_interval
