"""The built-in and custom observation encoders, which map all sensors to one feature vector."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from unity_ppo.config.network import MIN_IMAGE_SIZE, ImageEncoderName, NetworkSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.errors import InputError
from unity_ppo.networks.attention import ENTITY_WIDTH, EntityEncoder
from unity_ppo.networks.cpu_paths import apply_convolution, is_cpu_tensor
from unity_ppo.networks.layers import make_linear
from unity_ppo.user_modules import import_user_class

Span = tuple[int, int]
registered_encoders: dict[str, Callable[..., nn.Module]] = {}
# Each convolution is (filter count, kernel size, stride).
_CONVOLUTIONS: dict[str, list[tuple[int, int, int]]] = {
    "simple": [(16, 8, 4), (32, 4, 2)],
    "nature_cnn": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    "match3": [(35, 3, 1), (144, 3, 1)],
    "fully_connected": [],
}


class _ResidualBlock(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        convolutions = [nn.Conv2d(channel_count, channel_count, 3, padding=1) for _ in range(2)]
        self.layers = nn.Sequential(nn.SiLU(), convolutions[0], nn.SiLU(), convolutions[1])

    def forward(self, images: Tensor) -> Tensor:
        return images + self.layers(images)


class _ImageEncoder(nn.Sequential):
    """Runs its layers in order, on the CPU with folded strides and in-place activations."""

    def forward(self, values: Tensor) -> Tensor:
        if not is_cpu_tensor(values):
            return super().forward(values)
        layers = list(self)
        for layer, next_layer in itertools.zip_longest(layers, layers[1:]):
            if isinstance(next_layer, nn.Flatten):
                # An activation's backward pass is slow if its gradient has another memory format.
                values = values.contiguous()
            if isinstance(layer, nn.Conv2d):
                values = apply_convolution(layer, values)
            elif isinstance(layer, nn.LeakyReLU):
                values = nn.functional.leaky_relu_(values, layer.negative_slope)
            else:
                values = layer(values)
        return values


def make_image_encoder(
    sensor: ObservationSpec, encoder_type: ImageEncoderName, output_size: int
) -> nn.Sequential:
    """Return ML-Agents' `encoder_type` encoder from an image `sensor` to `output_size` units."""
    channel_count, *sizes = sensor.shape
    if min(sizes) < MIN_IMAGE_SIZE[encoder_type]:
        valid_types = [name for name, size in MIN_IMAGE_SIZE.items() if size <= min(sizes)]
        raise InputError(
            f"The sensor `{sensor.name}` is {sizes[0]} x {sizes[1]}, and `vis_encode_type: "
            f"{encoder_type}` requires a height and width of at least "
            f"{MIN_IMAGE_SIZE[encoder_type]}. Use {' or '.join(valid_types)}."
        )
    layers = _ImageEncoder()
    if encoder_type == "resnet":
        for filter_count in (16, 32, 32):
            layers.append(nn.Conv2d(channel_count, filter_count, 3, padding=1))
            layers.extend([nn.MaxPool2d(3, 2), *(_ResidualBlock(filter_count) for _ in range(2))])
            channel_count = filter_count
        layers.append(nn.SiLU())
    for filter_count, kernel_size, stride in _CONVOLUTIONS.get(encoder_type, []):
        layers.extend([nn.Conv2d(channel_count, filter_count, kernel_size, stride), nn.LeakyReLU()])
        channel_count = filter_count
    layers.append(nn.Flatten())
    flat_size = layers(torch.zeros(1, *sensor.shape)).shape[1]
    activation = nn.ReLU() if encoder_type == "resnet" else nn.LeakyReLU()
    return layers.extend([make_linear(flat_size, output_size, 1.41), activation])


def find_encoder(name: str) -> Callable[..., nn.Module]:
    """Return the encoder registered as `name`, or import `name`, which is `module:Class`."""
    if name in registered_encoders:
        return registered_encoders[name]
    encoder_class = import_user_class(name, "encoder")
    # Only nn.Module classes are accepted, so that a config file cannot call an arbitrary function.
    if not (encoder_class and issubclass(encoder_class, nn.Module)):
        module_name, _, attribute = name.partition(":")
        raise InputError(f"encoder: `{module_name}` has no torch.nn.Module class `{attribute}`.")
    return encoder_class


def _compute_spans(widths: dict[int, int]) -> dict[int, Span]:
    ranges = itertools.pairwise(itertools.accumulate(widths.values(), initial=0))
    return dict(zip(widths, ranges, strict=True))


def _get_vector_widths(spec: BehaviorSpec) -> dict[int, int]:
    return {index: sensor.size for index, sensor in enumerate(spec.sensors) if sensor.is_vector}


class ObservationEncoder(nn.Module):
    """Concatenates the vectors, one embedding per image and one for all entities, in that order."""

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        super().__init__()
        self._has_vectors = spec.vector_size > 0
        self._non_vector_sensors = spec.partition_vectors(spec.sensors)[1]
        hidden_size, cnn_type = settings.hidden_units, settings.vis_encode_type
        images = {index: sensor for index, sensor in enumerate(spec.sensors) if sensor.is_image}
        encoders = [make_image_encoder(sensor, cnn_type, hidden_size) for sensor in images.values()]
        self.image_encoders = nn.ModuleList(encoders)
        self.spans = _compute_spans(_get_vector_widths(spec) | dict.fromkeys(images, hidden_size))
        """The range of output columns for each sensor index."""
        self.size = spec.vector_size + hidden_size * len(images)
        buffers = [sensor for sensor in spec.sensors if sensor.is_entities]
        self.entity_encoder = EntityEncoder(buffers, self.size) if buffers else None
        self.size += ENTITY_WIDTH if buffers else 0

    def forward(self, features: list[Tensor]) -> Tensor:
        if not self._non_vector_sensors:
            return features[0]
        non_vectors = list(zip(self._non_vector_sensors, features[1:], strict=True))
        images = [values for sensor, values in non_vectors if sensor.is_image]
        outputs = [features[0]] if self._has_vectors else []
        for encoder, image in zip(self.image_encoders, images, strict=True):
            outputs.append(encoder(image))
        if self.entity_encoder is not None:
            buffers = [values for sensor, values in non_vectors if sensor.is_entities]
            outputs.append(self.entity_encoder(buffers, torch.cat(outputs, 1) if outputs else None))
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


class CustomEncoder(nn.Module):
    """Calls a custom module with one tensor per sensor, and prepends vector goals to its output."""

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        super().__init__()
        factory, widths = find_encoder(str(settings.encoder)), _get_vector_widths(spec)
        self._sensors, self._vector_spans = spec.sensors, _compute_spans(widths)
        shapes = [sensor.shape for sensor in spec.sensors]
        try:
            self.module = factory(shapes, settings.hidden_units)
            row_count, self.size = self.module([torch.zeros(2, *shape) for shape in shapes]).shape
            if row_count != 2:
                raise ValueError(f"forward returned {row_count} rows for 2 agents")
        except Exception as error:  # A custom encoder can raise any exception.
            raise InputError(
                f"The encoder {settings.encoder} failed on the shapes {shapes}: {error!r}. "
                "It must accept (shapes, hidden_units), and its forward method must map a list of "
                "tensors to one tensor of shape (agents, features)."
            ) from None
        goal_widths = {index: widths[index] for index in widths if spec.sensors[index].is_goal}
        self.spans = _compute_spans(goal_widths)
        self.size += sum(goal_widths.values())

    def forward(self, features: list[Tensor]) -> Tensor:
        spans, non_vectors = self._vector_spans, iter(features[1:])
        sensor_inputs = [
            features[0][:, slice(*spans[index])] if sensor.is_vector else next(non_vectors)
            for index, sensor in enumerate(self._sensors)
        ]
        goals = [sensor_inputs[index] for index in self.spans]
        return torch.cat([*goals, self.module(sensor_inputs)], 1)


def make_encoder(
    spec: BehaviorSpec, settings: NetworkSettings
) -> ObservationEncoder | CustomEncoder:
    """Return the custom encoder if `settings.encoder` is set, and the built-in one otherwise."""
    return CustomEncoder(spec, settings) if settings.encoder else ObservationEncoder(spec, settings)
