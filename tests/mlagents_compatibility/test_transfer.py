"""Transfers a checkpoint of the real mlagents-learn to a changed scene and wider layers."""

import numpy as np
import pytest

from tests.mlagents_compatibility.test_mlagents_learn import make_ball_settings, run_mlagents_learn
from tests.training.transfer.helpers import load_target, make_spec
from unity_ppo.errors import InputError
from unity_ppo.export.exporter import export_model
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.export.policy import Policy


def test_mlagents_checkpoint_is_transferred(project):
    run_mlagents_learn(project, "3dball", "3DBall", make_ball_settings("ppo", 500))
    path = project.run_directory / "3DBall" / "checkpoint.pt"
    arguments = project.directory, make_spec(3, Camera=(1, 5, 5), VectorSensor_size10=10)
    target, _, warnings = load_target(*arguments, {"hidden_units": 80}, init_path=str(path))
    assert warnings == []

    rng = np.random.default_rng(0)
    images, vectors = rng.random((100, 1, 5, 5)), rng.normal(size=(100, 10))
    saved_policy = Policy.read(project.run_directory / "3DBall.onnx")
    policy = Policy(OnnxModel(export_model(target.actor, False, {}, False)))
    expected = saved_policy.act(vectors[:, :8], deterministic=True).continuous
    actual = policy.act([images, vectors], deterministic=True).continuous
    assert expected.std() > 0.01
    np.testing.assert_allclose(actual[:, :2], expected, rtol=0, atol=1e-6)

    for model_path in project.run_directory.rglob("*.onnx"):
        model_path.unlink()
    with pytest.raises(InputError, match=r"put one of that run's \.onnx models in"):
        load_target(*arguments, {"hidden_units": 80}, init_path=str(path))
