"""Corrupt input is either parsed or rejected with InputError, and raises no other exception."""

import functools

import numpy as np
import pytest
import yaml
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.config.test_mlagents_configs import CURRICULUM_YAML
from tests.corruption import corrupt_bytes
from tests.simulation.fakes import InProcessPlayer
from unity_ppo.config.loader import find_config, load_config, load_config_data
from unity_ppo.config.run import EngineSettings
from unity_ppo.config.yaml_reader import parse_yaml, read_yaml_file
from unity_ppo.envs.unity import demo_reader
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.envs.unity.session import PlayerSession, StepMessage, decode_steps
from unity_ppo.envs.unity.side_channels import SideChannels
from unity_ppo.errors import InputError
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES
from unity_ppo.storage.rollout_buffer import make_demo_rollout
from unity_ppo.unity_protocol import UnityMessage

many_examples = settings(max_examples=400)
FLAT_CONFIG = "default: {trainer: ppo, use_recurrent: true, self_play: {window: 2}}\nA: {beta: 1}\n"
REWARD_SIGNALS_CONFIG = """\
default_settings: &a {reward_signals: {gail: {demo_path: x, encoding_size: 3}}}
behaviors: {B: {<<: *a, network_settings: {memory: {}}, behavioral_cloning: {demo_path: y}}}
"""
CONFIGS = [
    find_config("walker.yaml").read_text(),
    CURRICULUM_YAML,
    FLAT_CONFIG,
    REWARD_SIGNALS_CONFIG,
]
YAML_TOKENS = [
    token.encode() for token in ["", *"\n\t -:[]{}&*!|>'\"%#,?~\0é", "<<: ", "!!set ", "1e999"]
]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Return a directory with one valid demonstration per scene, named after the scene."""
    directory = tmp_path_factory.mktemp("corrupt")
    for scene in ("mimic", "camera"):
        standalone.record_demo(SCENES[scene], directory / scene, 1)
    return directory


@functools.cache
def serialize_first_message(scene):
    """Return the bytes of the first step message of `scene`, with 2 agents and a statistic."""
    player = InProcessPlayer(scene, agent_count=2)
    player.state.side_channels.record_statistic("A statistic", 1)
    return player.codec.encode_step(player.academy.collect_infos()).SerializeToString()


@many_examples
@given(st.sampled_from(["identity", "masks", "camera", "buffer", "teams"]), st.data())
def test_corrupt_message_is_decoded_or_rejected(scene, data):
    try:
        output = UnityMessage.FromString(
            data.draw(corrupt_bytes(serialize_first_message(scene)))
        ).unity_output
    except DecodeError:
        return  # The gRPC server rejects messages that protobuf cannot parse.
    handshake = UnityMessage().unity_output.rl_initialization_output
    handshake.communication_version = "1.5.0"
    step, specs = StepMessage(None, PlayerSession(iter([0]), "", handshake), output), {}
    statistics = SideChannels(EngineSettings(), 1, ()).receive_messages(
        output.rl_output.side_channel
    )
    assert np.isfinite([statistic.value for statistic in statistics]).all()
    try:
        batches, _ = decode_steps([step], specs, PackageVersion("3.0.0"))
    except InputError:
        assert not specs
        return
    for name, batch in batches.items():
        shapes = [(len(batch.agents), *sensor.shape) for sensor in specs[name].sensors]
        assert [values.shape for values in batch.observations] == shapes


@many_examples
@given(st.sampled_from(["mimic", "camera"]), st.data())
def test_corrupt_demonstration_is_loaded_or_rejected(input_directory, scene, data):
    content = data.draw(corrupt_bytes((input_directory / scene).read_bytes()))
    (input_directory / "bad.demo").write_bytes(content)
    try:
        (demonstration,) = demo_reader.read_demos(
            input_directory / "bad.demo", PackageVersion(None)
        )
    except InputError as error:
        assert "bad.demo" in str(error)
    else:
        rollout = make_demo_rollout([demonstration], demonstration.spec, "B")
        assert np.abs(rollout.raw_continuous_actions).max(initial=0) <= 3
        assert (rollout.discrete_actions < demonstration.spec.branches).all()


def assert_config_round_trips(config):
    """Assert that saving `config` as YAML and loading it gives equal settings."""
    reloaded_config = load_config_data(parse_yaml(config.settings.to_yaml(), "saved"))
    assert reloaded_config.settings.model_dump() == config.settings.model_dump()


@many_examples
@given(st.sampled_from(CONFIGS), st.data())
def test_corrupt_yaml_is_loaded_or_rejected(input_directory, text, data):
    (input_directory / "bad.yaml").write_bytes(data.draw(corrupt_bytes(text.encode(), YAML_TOKENS)))
    try:
        config = load_config(str(input_directory / "bad.yaml"))
    except InputError as error:
        assert "bad.yaml" in str(error)
    else:
        assert_config_round_trips(config)


@many_examples
@given(
    st.sampled_from(CONFIGS),
    st.sampled_from([None, "x", -1, 1e30, [], [[1]], {}, {"a": {}}, True]),
    st.data(),
)
def test_config_value_of_another_type_is_loaded_or_rejected(input_directory, text, value, data):
    container = document = yaml.safe_load(text)
    while True:
        key = data.draw(
            st.sampled_from(
                list(container) if isinstance(container, dict) else range(len(container))
            )
        )
        if not (
            isinstance(container[key], dict | list)
            and container[key]
            and data.draw(st.integers(0, 3))
        ):
            break
        container = container[key]
    container[key] = value
    (input_directory / "bad.yaml").write_text(yaml.safe_dump(document))
    try:
        config = load_config_data(read_yaml_file(input_directory / "bad.yaml"))
    except InputError as error:
        assert "bad.yaml" in str(error)
    else:
        assert_config_round_trips(config)
