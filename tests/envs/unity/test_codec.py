"""Compares the codec with the schema and decoder of mlagents-envs."""

import numpy as np
import pytest
from google.protobuf.internal.decoder import _DecodeVarint32
from hypothesis import given
from hypothesis import strategies as st
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.rpc_utils import behavior_spec_from_proto, steps_from_proto

from tests.fixtures import get_fixture_path
from unity_ppo.envs.base import Actions
from unity_ppo.envs.unity import codec, step_reply
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError
from unity_ppo.unity_protocol import UnityMessage


@pytest.fixture(autouse=True, scope="module")
def numpy_bool():
    """Define `np.bool`, which mlagents-envs 0.28 uses and NumPy 1.24 to 1.26 lack."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(np), "bool", vars(np).get("bool", bool))
        yield


def round_trip_infos(infos):
    message = UnityMessageProto()
    message.unity_output.rl_output.agentInfos["B"].value.extend(infos)
    parsed_message = UnityMessage.FromString(message.SerializeToString())
    return parsed_message.unity_output.rl_output.agentInfos["B"].value


def decode_infos(infos, continuous_size=1, branches=()):
    parameters = BrainParametersProto(
        action_spec={"num_continuous_actions": continuous_size, "discrete_branch_sizes": branches}
    )
    parsed_infos = round_trip_infos(infos)
    spec = codec.read_spec("B", parameters.action_spec, parsed_infos[0], PackageVersion(None))
    keys, teams = [info.id for info in parsed_infos], [0] * len(infos)
    return codec.decode_batch("B", spec, parsed_infos, keys, teams, PackageVersion(None))


def assert_matches_mlagents(parameters, infos):
    spec = behavior_spec_from_proto(parameters, infos[0])
    batch = decode_infos(
        infos, spec.action_spec.continuous_size, spec.action_spec.discrete_branches
    )
    decision_steps, terminal_steps = steps_from_proto(infos, spec)
    is_done = batch.terminated | batch.truncated
    for steps, rows in ((decision_steps, ~is_done), (terminal_steps, is_done)):
        np.testing.assert_array_equal(batch.agents[rows], steps.agent_id)
        np.testing.assert_array_equal(batch.reward[rows], steps.reward)
        np.testing.assert_array_equal(batch.group_reward[rows], steps.group_reward)
        np.testing.assert_array_equal(batch.group[rows] & 0xFFFFFFFF, steps.group_id)
        for actual_values, expected_values in zip(batch.observations, steps.obs, strict=True):
            np.testing.assert_array_equal(actual_values[rows], expected_values)
    np.testing.assert_array_equal(batch.truncated[is_done], terminal_steps.interrupted)
    assert not (batch.terminated & batch.truncated).any()
    if decision_steps.action_mask is not None:
        np.testing.assert_array_equal(
            batch.action_mask[~is_done] == 0, np.hstack(decision_steps.action_mask)
        )


def make_observation(values, **fields):
    return {"shape": [len(values)], "float_data": {"data": values}, **fields}


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=3).filter(sum),
    st.lists(st.integers(1, 4), max_size=3),
    st.data(),
)
def test_generated_messages_match_mlagents(sensor_sizes, branches, data):
    def make_list_strategy(length, element):
        return st.lists(element, min_size=length, max_size=length)

    floats = st.floats(-1e6, 1e6, width=32)
    infos_strategy = st.builds(
        AgentInfoProto,
        id=st.integers(-(2**31), 2**31 - 1),
        reward=floats,
        group_reward=floats,
        group_id=st.integers(0, 9),
        done=st.booleans(),
        max_step_reached=st.booleans(),
        action_mask=st.just([]) | make_list_strategy(sum(branches), st.booleans()),
        observations=st.tuples(
            *(make_list_strategy(size, floats).map(make_observation) for size in sensor_sizes)
        ),
    )
    action_spec = {
        "num_continuous_actions": 1,
        "num_discrete_actions": len(branches),
        "discrete_branch_sizes": branches,
    }
    infos = data.draw(st.lists(infos_strategy, min_size=1, max_size=5))
    assert_matches_mlagents(BrainParametersProto(action_spec=action_spec), infos)


@pytest.mark.parametrize(
    ("name", "record_count"),
    [("test", 2144), ("ExpertPyramid", 1751), ("ExpertHallway", 4395), ("ExpertFood", 4000)],
)
def test_recorded_demonstrations_match_mlagents(name, record_count):
    data = get_fixture_path(f"demos/{name}.demo").read_bytes()

    def read_message(message_class, offset):
        size, offset = _DecodeVarint32(data, offset)
        return message_class.FromString(data[offset : offset + size]), offset + size

    parameters, offset = read_message(BrainParametersProto, 33)
    infos = []
    for _ in range(read_message(DemonstrationMetaProto, 0)[0].number_steps):
        pair, offset = read_message(AgentInfoActionPairProto, offset)
        infos.append(pair.agent_info)
    assert len(infos) == record_count
    assert_matches_mlagents(parameters, infos)


@given(
    st.sampled_from([0, 1, 2, 31, 32, 39, 5000]),
    st.sampled_from([0, 1, 3, 130]),
    st.sampled_from([1, 127, 128, 16383, 16384, 99_999, -1]),
    st.sampled_from([b"", b"\x01", bytes(range(200))]),
)
def test_replies_parse_with_the_mlagents_schema(continuous_size, branch_count, extreme, messages):
    generator = np.random.default_rng(0)
    continuous = generator.normal(size=(continuous_size, 3)).astype(np.float32).T
    discrete = generator.choice([0, 1, extreme], (3, branch_count))
    records = step_reply.encode_actions(Actions(continuous, discrete))
    rows_by_name = {"B?team=0": [0, 2], "Bär?team=1": [1], "Ended": []}
    expected_reply = UnityMessageProto(header={"status": 200})
    expected_reply.unity_input.rl_input.side_channel = messages
    for name, rows in rows_by_name.items():
        action_list = expected_reply.unity_input.rl_input.agent_actions[name].value
        for row in rows:
            action_list.add(continuous_actions=continuous[row], discrete_actions=discrete[row])
    action_lists = [(name, records[rows]) for name, rows in rows_by_name.items()]
    reply = step_reply.encode_reply(action_lists, messages)
    assert UnityMessageProto.FromString(reply) == expected_reply


def test_empty_reply_has_rl_input():
    assert step_reply.encode_reply([], b"").hex(" ") == "0a 03 08 c8 01 1a 02 0a 00"


def test_mask_of_the_wrong_length_is_rejected():
    infos = [
        AgentInfoProto(id=size, action_mask=[True] * size, observations=[make_observation([0])])
        for size in (3, 0, 2, 4)
    ]
    with pytest.raises(InputError, match="agent 2 sent a mask of 2 actions"):
        decode_infos(infos, branches=[3])


def test_mismatched_sensor_sizes_are_rejected_even_if_the_total_matches():
    infos = [
        AgentInfoProto(id=size, observations=[make_observation([0] * size)]) for size in (2, 1, 3)
    ]
    with pytest.raises(InputError, match=r"agent 1 sent observations \[1\]"):
        decode_infos(infos)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([5, 2], "must be a vector"),
        ([1, 2, 3, 4], "must be"),
        ([9000, 9000, 3], "exceeds the limit"),
    ],
)
def test_unsupported_sensor_error_names_the_sensor(shape, message):
    with pytest.raises(InputError, match=f"`Eye`.*{message}"):
        decode_infos([AgentInfoProto(observations=[{"shape": shape, "name": "Eye"}])])
