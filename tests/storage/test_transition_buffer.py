import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batches import SCALAR_SPEC, add_rows, make_random_batch
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec, PolicyOutput
from unity_ppo.errors import InputError, WriteError
from unity_ppo.storage import transition_buffer
from unity_ppo.storage.memory_estimate import MemoryEstimator
from unity_ppo.storage.rollout_buffer import RolloutBuffer
from unity_ppo.storage.transition_buffer import TransitionBuffer
from unity_ppo.training.checkpoints.replay_file import ReplayBufferFile

EVENTS = st.sampled_from(["decide", "decide", "decide", "end", "limit"])
EXCHANGES = st.lists(
    st.tuples(st.dictionaries(st.integers(0, 4), EVENTS, min_size=1), st.booleans()), max_size=40
)


def store_rollout(buffer, rollouts):
    rollout = rollouts.pop_rollout()
    buffer.add_rollout(rollout, rollout.observations[0].reshape(len(rollout.reward), -1)[:, :1])


def list_windows(buffer, length):
    """Return the observations of every window, without padding."""
    quantiles = (np.arange(buffer.window_count) + 0.5) / max(1, buffer.window_count)
    windows = buffer.sample_windows(quantiles, length)
    observations = windows.rollout.observations[0].reshape(-1, length + 1)
    assert windows.initial_states[:, 0].tolist() == observations[:, 0].tolist()
    pairs = zip(observations.tolist(), windows.step_counts, strict=True)
    return sorted(tuple(values[: count + 1]) for values, count in pairs)


def add_counting_steps(buffer, rollouts, values):
    for value in values:
        add_rows(rollouts, (0, value, 0, "decide"))
    store_rollout(buffer, rollouts)


@given(EXCHANGES, st.integers(1, 60), st.integers(1, 3))
def test_windows_follow_one_episode_across_rollouts_and_overwrites(exchanges, capacity, alignment):
    buffer, rollouts = TransitionBuffer(capacity, alignment), RolloutBuffer(SCALAR_SPEC, 4)
    episodes, active_episodes, row_count, newest_id = [], {}, 0, 0
    for events, ends_rollout in [*exchanges, ({9: "decide"}, True)]:
        rows = []
        for agent, event in events.items():
            if event == "decide" and agent not in active_episodes:
                episodes.append(active_episodes.setdefault(agent, []))
            if agent in active_episodes:
                row_count += 1
                active_episodes[agent].append(row_count)
                rows.append((agent, row_count, 0, event))
                if event != "decide":
                    del active_episodes[agent]
        if rows:
            add_rows(rollouts, *rows)
        if ends_rollout and row_count > newest_id:
            first_new_id, newest_id = newest_id + 1, row_count
            store_rollout(buffer, rollouts)
    expected = {
        tuple(episode[start : start + 3])
        for episode in episodes
        for start in range(0, len(episode) - 1, alignment)
    }
    actual = list_windows(buffer, 2)
    if row_count <= capacity // 2:
        assert actual == sorted(expected) and len(buffer) == row_count
    # A window is shorter if its last row was overwritten, and stored again, before its successor.
    assert all(any(window == other[: len(window)] for other in expected) for window in actual)
    newest_steps = {window[:2] for window in expected if window[1] >= first_new_id}
    assert newest_steps <= {window[:2] for window in actual}


def test_images_are_bytes_until_a_sensor_has_other_values():
    spec = BehaviorSpec((ObservationSpec((1, 2, 2)),), continuous=1)
    buffer, rollouts = TransitionBuffer(8), RolloutBuffer(spec, 4)
    batch, zeros = make_random_batch(spec, 1, np.random.default_rng(0)), np.zeros((1, 1), "f")
    expected_results = {1: (np.uint8, [0, 255]), 0.123: (np.float32, [0, 1, 1, 0.123])}
    for value in (0, *expected_results):
        image = np.full((1, 1, 2, 2), value, "f")
        rollouts.add_batch(
            batch._replace(observations=[image]), PolicyOutput(zeros, zeros[:, :0], zeros)
        )
        if value:
            rollout = rollouts.pop_rollout()
            buffer.add_rollout(rollout, np.zeros((2, 0)))
            quantiles = np.arange(buffer.window_count) / buffer.window_count
            images = buffer.sample_windows(quantiles, 1).rollout.observations[1]
            assert images.dtype == expected_results[value][0]
            assert images[:, 0, 0, 0].tolist() == pytest.approx(expected_results[value][1])


@pytest.mark.parametrize(("capacity", "first_value"), [(8, 5), (4, 9), (100, 5)])
def test_saved_buffer_loads_its_newest_rows_at_any_capacity(
    tmp_path, monkeypatch, capacity, first_value
):
    monkeypatch.setattr(transition_buffer, "_BLOCK_BYTES", 100)
    buffer, rollouts, path = TransitionBuffer(8), RolloutBuffer(SCALAR_SPEC, 4), tmp_path / "a.npz"
    for start in (1, 5, 9):
        add_counting_steps(buffer, rollouts, range(start, start + 4))
    file = ReplayBufferFile(path, buffer)
    file.submit_save()
    file.wait_for_saves()
    loaded_buffer = TransitionBuffer(capacity)
    assert ReplayBufferFile(path, loaded_buffer).load_rows(path) == []
    expected = [(value, value + 1) for value in range(first_value, 12)]
    assert list_windows(loaded_buffer, 1) == expected
    # The episode that was in progress does not continue into the resumed run.
    add_counting_steps(loaded_buffer, RolloutBuffer(SCALAR_SPEC, 4), [50, 51])
    assert list_windows(loaded_buffer, 3)[-2:] == [(11, 12), (50, 51)]


def test_save_has_the_rows_at_its_start_while_new_rows_overwrite_them(monkeypatch):
    monkeypatch.setattr(transition_buffer, "_BLOCK_BYTES", 1)
    buffer, rollouts = TransitionBuffer(8), RolloutBuffer(SCALAR_SPEC, 4)
    add_counting_steps(buffer, rollouts, range(8))
    blocks, copy = buffer.iter_blocks(), TransitionBuffer(8)
    copy.add_block(next(blocks))
    thread = threading.Thread(target=add_counting_steps, args=(buffer, rollouts, range(8, 12)))
    thread.start()
    thread.join(0.05)
    assert thread.is_alive()
    for _ in range(4):
        copy.add_block(next(blocks))
    thread.join()
    for block in blocks:
        copy.add_block(block)
    assert list_windows(copy, 1) == [(value, value + 1) for value in range(7)]


def test_unusable_file_warns_and_a_failed_save_keeps_the_previous_file(tmp_path, monkeypatch):
    buffer, path = TransitionBuffer(8), tmp_path / "a.npz"
    file = ReplayBufferFile(path, buffer)
    assert "is missing" in file.load_rows(path)[0]
    add_counting_steps(buffer, RolloutBuffer(SCALAR_SPEC, 4), range(8))
    file.submit_save()
    file.wait_for_saves()
    content = path.read_bytes()

    def fail_to_sync(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail_to_sync)
    with pytest.raises(WriteError, match="No space left"):
        file.submit_save()
        file.wait_for_saves()
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content

    flipped = bytearray(content)
    flipped[-150] ^= 1
    np.savez(tmp_path / "pickle.npz", np.array([print], object))
    for corrupt_content in (content[:-30], flipped, (tmp_path / "pickle.npz").read_bytes()):
        path.write_bytes(corrupt_content)
        buffer = TransitionBuffer(8)
        assert "is invalid" in ReplayBufferFile(path, buffer).load_rows(path)[0]
        assert len(buffer) == buffer.window_count == 0


def test_memory_estimate_rejects_a_replay_buffer_only_if_it_is_used():
    settings = BehaviorSettings(trainer_type="sac", hyperparameters={"buffer_size": 10**13})
    arguments = "B", SCALAR_SPEC, make_random_batch(SCALAR_SPEC, 1, np.random.default_rng(0))
    MemoryEstimator().add_behavior(*arguments, settings, is_trained=False)
    with pytest.raises(InputError, match="Lower buffer_size to"):
        MemoryEstimator().add_behavior(*arguments, settings)
