"""The wire format, which depends on the Unity package version and the trainer's capabilities."""

import re
from dataclasses import dataclass
from typing import Any

CAPABILITIES = (
    "baseRLCapabilities",
    "concatenatedPngObservations",
    "compressedChannelMapping",
    "hybridActions",
    "trainingAnalytics",
    "variableLengthObservation",
    "multiAgentGroups",
)


@dataclass(frozen=True)
class WireFormat:
    """The Unity package version that the player emulates, and the trainer's capability names."""

    package_version: tuple[int, ...]
    capabilities: frozenset[str]

    @classmethod
    def from_version(cls, package_version: str, capabilities: Any = None) -> "WireFormat":
        """Return the format for a trainer's `capabilities` message. None enables all of them."""
        version = tuple(map(int, re.findall(r"\d+", package_version)[:3]))
        names = (name for name in CAPABILITIES if getattr(capabilities, name, True))
        return cls(version, frozenset(names))

    @property
    def is_legacy(self) -> bool:
        """Package 1.0.x has only the deprecated action fields, and no sensor metadata."""
        return self.package_version[:2] == (1, 0)

    @property
    def has_channels_first_shape(self) -> bool:
        return self.package_version >= (3,)

    @property
    def has_one_png_per_empty_frame(self) -> bool:
        """Before 4.1.0, an unfilled stack slot is one PNG, regardless of the channel count."""
        return self.package_version < (4, 1)

    @property
    def has_channels_first_floats(self) -> bool:
        """Packages 3.0.0 to 4.0.0 declare a channels-first shape but send channels-last floats."""
        return self.package_version > (4, 0, 0)
