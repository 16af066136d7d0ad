"""The network settings of a policy or a reward signal."""

from typing import Any, Literal

from pydantic import Field, model_validator

from unity_ppo.config.fields import ClassName, Integer, PositiveInt, SettingsModel

ImageEncoderName = Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"]
MIN_IMAGE_SIZE = {"simple": 20, "nature_cnn": 36, "resnet": 15, "match3": 5, "fully_connected": 1}
ActivationName = Literal["swish", "relu", "tanh", "elu"]


class MemorySettings(SettingsModel):
    """The settings of a network's LSTM."""

    ignores_unknown_keys = True

    sequence_length: PositiveInt = 64
    """Number of steps of truncated backpropagation through time."""
    memory_size: PositiveInt = Field(default=128, multiple_of=2)
    """Size of the recurrent state, which is twice the LSTM's hidden size."""


class NetworkSettings(SettingsModel):
    """The architecture of a network."""

    ignores_unknown_keys = True

    hidden_units: PositiveInt = 128
    """Width of each dense layer."""
    num_layers: Integer = Field(default=2, ge=0)
    """Number of dense layers. The network always has at least one."""
    hidden_layers: list[PositiveInt] | None = Field(default=None, min_length=1, max_length=64)
    """The width of each dense layer. It overrides `num_layers` and `hidden_units`."""
    activation: ActivationName = "swish"
    """The activation function of the dense layers."""
    dropout: float = Field(default=0, ge=0, lt=1)
    """The fraction of each dense layer's units that is dropped in a gradient step."""
    log_deviation: float | None = Field(default=None, ge=-10, le=5)
    """Initial log standard deviation, for actions from -1 to 1. The default is log(1/3)."""
    learn_deviation: bool = True
    """Whether the standard deviation of the continuous actions is learned."""
    mixture_components: PositiveInt = Field(default=1, le=256)
    """Number of Gaussians in the mixture from which continuous actions are sampled."""
    normalize: bool = False
    """Normalise vector observations by their running mean and standard deviation."""
    deterministic: bool = False
    """Select the mean or arg-max action instead of sampling, also during training."""
    vis_encode_type: ImageEncoderName = "simple"
    """The encoder of each camera and grid observation."""
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    """With `hyper`, goals generate the last dense layer's weights. With `none`, they are inputs."""
    memory: MemorySettings | None = None
    """Any mapping, even an empty one, adds an LSTM."""
    encoder: ClassName | None = None
    """A custom torch module that replaces the built-in encoders, as `module:Class`."""

    @model_validator(mode="before")
    @classmethod
    def _apply_hidden_layers(cls, data: Any) -> Any:
        layers = data.get("hidden_layers") if isinstance(data, dict) else None
        if not (layers and isinstance(layers, list)):
            return data
        return data | {"hidden_units": layers[0], "num_layers": len(layers)}

    @property
    def layer_widths(self) -> list[int]:
        return self.hidden_layers or [self.hidden_units] * max(1, self.num_layers)

    @property
    def memory_size(self) -> int:
        return self.memory.memory_size if self.memory else 0
