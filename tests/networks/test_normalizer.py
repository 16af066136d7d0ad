import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.command import SEED, in_process
from unity_ppo.networks.normalizer import ObservationNormalizer

ROW_COUNT = 2048
CUE_MODULE = """
import gymnasium, numpy as np

class Cue(gymnasium.Env):
    "Each action that matches its cue has reward 1. One cue has an offset, and one has outliers."
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.MultiDiscrete([2, 2])
    episode_count = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cues = self.np_random.integers(2, size=2)
        self.episode_count += 1
        offsets = [1e5, 1e7 if seed == 0 or self.episode_count == 500 else 0]
        return np.float32(2 * self.cues - 1 + offsets), {}

    def step(self, action):
        return np.zeros(2, "f"), float((action == self.cues).sum()), True, False, {}

gymnasium.register("Cue-v0", Cue)
"""


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def fit_normalizer(batches, normalizer=None):
    normalizer = normalizer or ObservationNormalizer(1)
    for batch in batches:
        normalizer.update(torch.tensor(batch, dtype=torch.float32)[:, None])
    return normalizer


def get_moments(normalizer):
    return normalizer.mean.item(), normalizer.std.item()


def normalize_values(normalizer, values):
    return normalizer([torch.tensor(values, dtype=torch.float32)[:, None]])[0][:, 0].numpy()


def assert_matches_data(normalizer, data, tolerance=1e-3):
    values = np.float32(data).astype(np.float64)
    expected_moments = pytest.approx(
        (values.mean(), values.std()), rel=0, abs=tolerance * values.std()
    )
    assert get_moments(normalizer) == expected_moments


def test_normalizer_only_clips_before_the_first_update():
    assert normalize_values(ObservationNormalizer(1), [-9, 2, 9]).tolist() == [-5, 2, 5]


def test_moments_have_no_prior_sample():
    normalizer = fit_normalizer([[2498, 2500, 2500], [2500, 2501, 2501, 2503, 2505]])
    assert (normalizer.count, *get_moments(normalizer)) == pytest.approx((8, 2501, 2), abs=1e-3)


@given(
    st.lists(st.lists(st.floats(-5, 5, width=32), min_size=1, max_size=40), min_size=1, max_size=6),
    st.sampled_from([0, -300, 2500]),
)
def test_moments_are_cumulative_for_any_partition(batches, offset):
    batches = [np.float32(batch) + np.float32(offset) for batch in batches]
    values = np.concatenate(batches).astype(np.float64)
    expected_moments = pytest.approx((values.mean(), values.std()), abs=1e-5 + 2e-6 * abs(offset))
    assert get_moments(fit_normalizer(batches)) == expected_moments


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-5), (0, 1e14), (2500, 1), (-1e5, 1)])
@pytest.mark.parametrize("distribution", ["normal", "exponential", "uniform"])
def test_moments_are_cumulative_at_any_scale(generator, distribution, offset, scale):
    batches = offset + scale * getattr(generator, distribution)(size=(20, ROW_COUNT))
    assert_matches_data(fit_normalizer(batches), batches, tolerance=0.015 if offset else 1e-4)


def test_mean_accumulates_increments_below_one_ulp():
    # Each batch moves the mean by 0.002 at most, and one ULP is 0.008.
    normalizer = fit_normalizer([[99_999, 100_001] * 500, *[[100_000, 100_002]] * 500])
    assert get_moments(normalizer) == pytest.approx((100_000.5, 1.25**0.5), rel=0, abs=0.01)


@pytest.mark.parametrize("batch_index", [0, 3])
@pytest.mark.parametrize("outliers", [[1e7], [-1e15, 1e3, 1e7], [1e7] * 40])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (2500, 1), (0, 1e-4)])
def test_outliers_are_excluded(generator, batch_index, outliers, offset, scale):
    inliers = generator.normal(offset, scale, (4, ROW_COUNT))
    batches = list(inliers)
    batches[batch_index] = np.append(inliers[batch_index], outliers)
    assert_matches_data(fit_normalizer(batches), inliers)


def test_outliers_are_excluded_for_each_input_separately():
    normalizer = ObservationNormalizer(2)
    normalizer.update(torch.tensor([[1, 0], [3, 0], [1e7, 0], [1, 5], [3, 0]]))
    assert (normalizer.mean.tolist(), normalizer.std.tolist()) == ([2, 1], [1, 2])


@pytest.mark.parametrize(
    ("probability", "magnitude", "jitter"),
    [(1e-4, 1, 0), (5e-3, 1, 0), (5e-3, 1, 1e-4), (0.015, 500, 0)],
)
def test_sparse_inputs_keep_their_moments(generator, probability, magnitude, jitter):
    shape = 40, ROW_COUNT
    batches = magnitude * (generator.random(shape) < probability) + generator.normal(
        0, jitter, shape
    )
    assert_matches_data(fit_normalizer(batches), batches)


def test_sparse_large_values_are_not_normalized_to_zero():
    normalizer = fit_normalizer([[500] + [0] * ROW_COUNT] * 3)
    assert normalize_values(normalizer, [0, 500]).tolist() == [0, 5]


def test_sparse_input_keeps_its_moments_while_it_is_inactive():
    batches = np.zeros((30, ROW_COUNT))
    batches[0, :500] = 1000
    assert_matches_data(fit_normalizer(batches), batches)


@pytest.mark.parametrize("outlier", [7, 1e7])
def test_constant_input_can_vary_later(generator, outlier):
    inliers = np.vstack([np.full((3, ROW_COUNT), 7), generator.normal(7, 50, (2, ROW_COUNT))])
    batches = inliers.copy()
    batches[1, 0] = outlier
    assert_matches_data(fit_normalizer(batches), inliers)


@pytest.mark.parametrize("constant", [0, 0.1, 1, -2500, 1e7])
def test_rounding_noise_is_not_amplified(generator, constant):
    ulp = np.spacing(np.float32(max(1, abs(constant))))
    noisy_values = constant + ulp * generator.integers(-2, 3, ROW_COUNT)
    for batch in (np.full(ROW_COUNT, constant), noisy_values):
        assert np.abs(normalize_values(fit_normalizer([batch] * 3), noisy_values)).max() < 0.3


def test_statistics_track_an_increase_in_scale(generator):
    batches = generator.normal(size=(12, ROW_COUNT))
    batches[10:] *= 1e4
    assert_matches_data(fit_normalizer(batches), batches)


@pytest.mark.parametrize("anomaly", ["burst", "larger scale", "other offset"])
def test_stale_statistics_are_replaced(generator, anomaly):
    batches = generator.normal(size=(14, ROW_COUNT))
    if anomaly == "burst":
        batches[0, :300] = 1e12
    else:
        batches[0] += 1e4 * (batches[0] if anomaly == "larger scale" else 1)
    assert get_moments(fit_normalizer(batches)) == pytest.approx((0, 1), abs=0.1)


def test_statistics_are_kept_when_rollouts_differ_from_each_other(generator):
    batch_means = generator.normal(0, 1000, (8, 1)).repeat(5, axis=0)
    batches = batch_means + generator.normal(size=(40, ROW_COUNT))
    assert_matches_data(fit_normalizer(batches), batches)


def test_updates_resume_from_loaded_statistics():
    normalizer = ObservationNormalizer(1)
    saved_state = {"count": torch.tensor(2), "mean": torch.tensor([1.0]), "std": torch.ones(1)}
    normalizer.load_state_dict(saved_state)
    assert get_moments(fit_normalizer([[4, 6]], normalizer)) == pytest.approx((3, 5**0.5))


@in_process
def test_training_learns_cues_with_an_offset_and_with_outliers(project):
    (project.directory / "normalizer_cue.py").write_text(CUE_MODULE)
    project.run_training(
        "--gym=normalizer_cue:Cue-v0", "--num-envs=8", f"--seed={SEED}", "--max-steps=8000"
    )
    # A random policy has the return 1, and a policy that uses only one cue has 1.5.
    assert project.read_metric("Cue-v0", "Environment/Cumulative Reward")[-1] > 1.8
