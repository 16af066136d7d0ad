"""Properties that depend on the version of a player's ML-Agents package."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class PackageVersion:
    """An ML-Agents package version, or None if unknown, and the `image_order` override."""

    version: str | None
    image_order: str = "auto"

    @property
    def _version_tuple(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version or "")[:3]))

    @property
    def declares_channels_first(self) -> bool:
        return self._version_tuple >= (3,)

    @property
    def sends_channels_first(self) -> bool:
        """Packages 3.0.0 to 4.0.0 declare channels first but send floats with channels last."""
        if self.image_order != "auto":
            return self.image_order == "channels_first"
        return self._version_tuple > (4, 0, 0)

    @property
    def can_act_deterministically(self) -> bool:
        return not (0,) <= self._version_tuple < (2, 2)

    @property
    def uses_barracuda(self) -> bool:
        return (0,) <= self._version_tuple < (3,)
