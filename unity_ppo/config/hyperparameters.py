"""The hyperparameters of all algorithms, with ML-Agents' names and defaults."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from unity_ppo.config.fields import (
    NUMBER_OR_AUTO,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SettingsModel,
    UnitInterval,
)

ScheduleName = Literal["linear", "constant"]
OptimizerName = Literal["adam", "adamax", "rmsprop", "soap"]
_StepRatio = Annotated[float, Field(ge=0.01)]
# These trainer types take one gradient step per update, on the entire buffer.
SINGLE_STEP_TRAINERS = ("a2c", "reinforce")
# A key that can be null, such as `max_grad_norm`, must not be listed: null selects the default, so
# the saved settings of a run could not override it.
_ALGORITHM_DEFAULTS: dict[str, dict[str, Any]] = {
    "a2c": {
        "buffer_size": 512,
        "learning_rate": 1e-3,
        "shared_critic": True,
        "optimizer": "rmsprop",
        "lambd": 1.0,
    },
    "sac": {"batch_size": 128, "buffer_size": 50_000, "learning_rate_schedule": "constant"},
    "reinforce": {"buffer_size": 1024, "learning_rate": 2e-3},
    "replay": {"batch_size": 256, "buffer_size": 2048, "learning_rate": 3e-3},
}
TRAINERS_WITH_DEFAULTS = tuple(_ALGORITHM_DEFAULTS)


class Hyperparameters(SettingsModel):
    """The hyperparameters of a behavior's updates. Some defaults depend on `trainer_type`."""

    batch_size: PositiveInt = 1024
    """Number of steps in a minibatch."""
    buffer_size: PositiveInt = 10240
    """Steps per update, or more with many agents. For `sac`, the replay buffer's capacity."""
    num_epoch: Annotated[PositiveInt | Literal["auto"], NUMBER_OR_AUTO] = 3
    """Passes over the buffer per update. For `ppo` and `poca`, `auto` adds passes in idle time."""
    learning_rate: NonNegativeFloat = 3e-4
    """The optimiser's initial learning rate."""
    critic_learning_rate: NonNegativeFloat | None = None
    """A separate learning rate for the critic. It follows `learning_rate_schedule`."""
    optimizer: OptimizerName = "adam"
    """The optimiser. The default for `a2c` is rmsprop."""
    beta: NonNegativeFloat = 5e-3
    """Weight of the entropy bonus."""
    epsilon: PositiveFloat = 0.2
    """Clip range of the probability ratio and of the value estimate."""
    lambd: UnitInterval = 0.95
    """GAE's lambda. The default for `a2c` is 1."""
    learning_rate_schedule: ScheduleName = "linear"
    """`linear` decays the learning rate to 1e-10 at `max_steps`."""
    beta_schedule: ScheduleName = "linear"
    """`linear` anneals `beta` to 1e-5. The default is `learning_rate_schedule`."""
    epsilon_schedule: ScheduleName = "linear"
    """`linear` anneals `epsilon` to 0.1. The default is `learning_rate_schedule`."""
    shared_critic: bool = False
    """Attach the value head to the actor's backbone. The default for `a2c` is true."""
    returns: Literal["bootstrapped", "monte_carlo"] = "bootstrapped"
    """The return estimator of `a2c`. `monte_carlo` requires complete episodes."""
    normalize_values: bool = True
    """Learn and clip values in units of the returns' standard deviation."""
    recompute_advantages: bool = True
    """Recompute values and advantages before each epoch."""
    max_grad_norm: PositiveFloat | None = None
    """The norm to which gradients are clipped."""
    steps_per_update: Annotated[_StepRatio | Literal["auto"], NUMBER_OR_AUTO] = 1.0
    """`sac`: steps per gradient step. `auto` takes as many as fit without delaying the players."""
    reward_signal_steps_per_update: _StepRatio | None = None
    """`sac`: steps per gradient step of the reward networks. The default is `steps_per_update`."""
    buffer_init_steps: NonNegativeInt = 0
    """`sac`: number of steps to collect before the first gradient step."""
    tau: float = Field(default=0.005, gt=0, le=1)
    """`sac`: the fraction by which the target critic approaches the critic in a gradient step."""
    init_entcoef: PositiveFloat = 1.0
    """`sac`: the initial weight of the entropy, which is then learned."""
    n_step: PositiveInt = Field(default=3, le=100)
    """`sac`: number of rewards in a critic's target. mlagents-learn always uses 1."""
    save_replay_buffer: bool = False
    """`sac`: save the replay buffer with each checkpoint, and load it on `--resume`."""

    @model_validator(mode="before")
    @classmethod
    def _inherit_learning_rate_schedule(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("learning_rate_schedule") == "constant":
            unset_keys = (key for key in ("beta_schedule", "epsilon_schedule") if not data.get(key))
            return data | dict.fromkeys(unset_keys, "constant")
        return data

    @model_validator(mode="after")
    def _check_batch_size(self) -> "Hyperparameters":
        if self.batch_size > self.buffer_size:
            error = f"batch_size ({self.batch_size}) exceeds buffer_size ({self.buffer_size})"
            raise ValueError(f"{error}. Decrease batch_size or increase buffer_size")
        return self


def apply_algorithm_defaults(trainer_type: str, section: dict[str, Any]) -> dict[str, Any]:
    """Return the `hyperparameters` mapping `section` with the defaults of `trainer_type`."""
    explicit_values = {key: value for key, value in section.items() if value is not None}
    values = _ALGORITHM_DEFAULTS[trainer_type] | explicit_values
    if trainer_type in SINGLE_STEP_TRAINERS:
        return values | {"batch_size": values["buffer_size"], "num_epoch": 1}
    if values.get("num_epoch") == "auto":
        raise ValueError(f"`num_epoch: auto` requires `ppo` or `poca`, not `{trainer_type}`")
    return values
