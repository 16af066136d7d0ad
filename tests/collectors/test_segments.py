import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.batches import SCALAR_SPEC
from unity_ppo.collectors.base import CollectorOutput
from unity_ppo.collectors.segments import merge_outputs
from unity_ppo.envs.base import CollectedBatch, EnvStatistic, PolicyOutput, make_default_batch
from unity_ppo.storage.rollout_buffer import RolloutBuffer

# The events of one agent in one exchange: a decision, an end, or both in either order.
AGENT_EVENTS = st.sampled_from([(False,), (False,), (True,), (True, False), (False, True)])
EXCHANGES = st.tuples(
    st.dictionaries(st.integers(0, 4), AGENT_EVENTS, min_size=1),
    st.sampled_from([None] * 6 + ["invalid", "abandoned", "unscored", "regrouped"]),
)


def make_output(events_by_agent, fault, rng):
    rows = [(agent, is_end) for agent, events in events_by_agent.items() for is_end in events]
    agents, ended = map(np.array, zip(*rows, strict=True))
    observations = rng.random((len(rows), 1), np.float32)
    batch = make_default_batch(SCALAR_SPEC, agents, [observations])._replace(
        reward=rng.integers(9, size=len(rows)).astype("f"),
        group_reward=rng.integers(2, size=len(rows)).astype("f"),
        terminated=ended,
        group=(agents + (fault == "regrouped")) // 2,
    )
    policy_output = PolicyOutput(observations, np.zeros((len(rows), 0), int), observations)
    steps = CollectedBatch(batch, policy_output, {rows[0][0]} if fault == "invalid" else set())
    return CollectorOutput(
        {"B": steps},
        abandoned_agents=[("B", rows[0][0])] * (fault == "abandoned"),
        statistics=[EnvStatistic("tag", rng.random(), "sum")],
        is_scored=fault != "unscored",
    )


def store_outputs(outputs):
    buffer, events = RolloutBuffer(SCALAR_SPEC, 8, cooperative=True), []
    for output in outputs:
        batch, policy_output, invalid_agents, _, exchange_indices = output.batches["B"]
        buffer.add_batch(batch, policy_output, invalid_agents, exchange_indices)
        events += [(event, output.is_scored) for event in buffer.latest_events]
        for _, agent in output.abandoned_agents:
            buffer.discard_episode(agent)
    statistics = [statistic for output in outputs for statistic in output.statistics]
    return buffer.step_count, events, statistics, buffer.pop_rollout()


@given(st.lists(EXCHANGES, min_size=1, max_size=25), st.sampled_from([1, 7, 512]))
def test_segments_are_stored_exactly_like_single_exchanges(exchanges, segment_size):
    rng = np.random.default_rng(0)
    outputs = [make_output(*exchange, rng) for exchange in exchanges]
    segments = merge_outputs(outputs, segment_size)
    np.testing.assert_equal(store_outputs(segments), store_outputs(outputs))


def test_segment_ends_at_its_size():
    rng = np.random.default_rng(0)
    outputs = [make_output({0: (False,), 1: (False,)}, None, rng) for _ in range(10)]
    assert [segment.row_count for segment in merge_outputs(outputs, 7)] == [8, 8, 4]


def test_uint8_and_float_images_are_not_concatenated():
    rng = np.random.default_rng(0)
    outputs = [make_output({0: (False,)}, None, rng) for _ in range(3)]
    outputs[2].batches["B"].batch.observations[0] = np.full((1, 1), 255, np.uint8)
    segments = merge_outputs(outputs, 512)
    dtypes = [segment.batches["B"].batch.observations[0].dtype for segment in segments]
    assert dtypes == [np.float32, np.uint8]
