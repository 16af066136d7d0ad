"""The settings that map an initial checkpoint's sensors and actions to those of a changed scene."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, model_validator

from unity_ppo.config.fields import NonEmptyString, NonNegativeInt, SettingsModel


def parse_index_range(item: int | str) -> range:
    """Return the indices of `item`, which is an index or an inclusive range such as `4-7`."""
    if match := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", str(item)):
        first_index, last_index = int(match[1]), int(match[2] or match[1])
        if first_index <= last_index:
            return range(first_index, last_index + 1)
    raise ValueError(f"expected an index or an ascending range such as 4-7, got {item!r:.60}")


def _validate_index_list(items: list[int | str]) -> list[int | str]:
    for item in items:
        parse_index_range(item)
    return items


IndexList = Annotated[list[int | str], AfterValidator(_validate_index_list)]
_RayCount = Annotated[NonNegativeInt, Field(le=1000)]
_Degrees = Annotated[float, Field(ge=0, le=180)]


class IndexMapping(SettingsModel):
    """The changes to a sequence. Each list contains indices from 0, or ranges such as `4-7`."""

    inserted: IndexList | None = None
    """The current indices of all new elements, including appended ones."""
    removed: IndexList | None = None
    """The checkpoint's indices of the elements that no longer exist."""
    order: IndexList | None = None
    """The checkpoint's indices of the kept elements, in their current order. Default: ascending."""

    @property
    def has_indices(self) -> bool:
        return (self.inserted, self.removed, self.order) != (None, None, None)

    def count_added_indices(self) -> int:
        """Return the number of `inserted` indices minus the number of `removed` indices."""
        inserted_count, removed_count = (
            sum(len(parse_index_range(item)) for item in items or ())
            for items in (self.inserted, self.removed)
        )
        return inserted_count - removed_count


class RayMapping(SettingsModel):
    """The Inspector fields of a ray perception sensor. Each pair is [checkpoint, current]."""

    per_direction: tuple[_RayCount, _RayCount]
    """Rays Per Direction, as [checkpoint, current]."""
    max_degrees: tuple[_Degrees, _Degrees] = (70, 70)
    """Max Ray Degrees, as [checkpoint, current]."""
    alternating_order: tuple[bool, bool] = (True, True)
    """Alternating Ray Order, as [checkpoint, current]."""


class SensorMapping(IndexMapping):
    """The changes to one frame of a sensor: its values, entity features or image channels."""

    source: NonEmptyString | None = None
    """The sensor's name in the checkpoint, if it was renamed. An unnamed one is `obs_<index>`."""
    rays: RayMapping | None = None
    """Match rays by angle. With this, the indices refer to the sensor's Detectable Tags."""
    reinitialize: bool = False
    """Treat the sensor as new."""

    @model_validator(mode="after")
    def _check_reinitialize(self) -> "SensorMapping":
        if self.reinitialize and (self.source or self.rays or self.has_indices):
            raise ValueError("`reinitialize` cannot be combined with another key")
        return self


class TransferSettings(SettingsModel):
    """Resolves the scene changes that the shapes and the sensor names leave ambiguous."""

    sensors: dict[str, SensorMapping] = Field(default_factory=dict)
    """The changes by current sensor name, in which the size and stacking parts are optional."""
    continuous_actions: IndexMapping = IndexMapping()
    """The changes to the continuous actions."""
    branches: IndexMapping = IndexMapping()
    """The changes to the list of discrete branches."""
    choices: dict[NonNegativeInt, IndexMapping] = Field(default_factory=dict)
    """The changes to the choices of a branch, by the branch's current index."""
