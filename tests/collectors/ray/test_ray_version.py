import importlib.metadata

import pytest

from unity_ppo.collectors.ray.cluster import prepare_ray_import
from unity_ppo.errors import InputError


@pytest.mark.parametrize("version", ["2.9.3", "2.60.1"])
def test_ray_without_default_authentication_is_rejected(monkeypatch, version):
    pytest.importorskip("ray")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    with pytest.raises(InputError, match=f"Ray {version} does not authenticate"):
        prepare_ray_import()
