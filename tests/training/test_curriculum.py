from types import SimpleNamespace

import pytest

from unity_ppo.config.env_parameters import EnvParameter
from unity_ppo.envs.base import EnvStatistic
from unity_ppo.storage.episode_sampler import SampledEpisode
from unity_ppo.storage.episode_tracker import EpisodeResult
from unity_ppo.training.curriculum import Curriculum


def make_two_lessons(**criteria):
    criteria = {"behavior": "B", "signal_smoothing": False} | criteria
    return EnvParameter(curriculum=[{"value": 1, "completion_criteria": criteria}, {"value": 2}])


def advance_after_episodes(curriculum, *rewards, progress=0, elo=None, stage=None):
    stage = curriculum.stage if stage is None else stage
    episodes = [
        SampledEpisode(EpisodeResult(reward, 1, -reward), stage, 0, 0) for reward in rewards
    ]
    curriculum.record_episodes("B", episodes)
    return curriculum.advance_lessons({"B": SimpleNamespace(progress=progress, elo=elo)})


def make_curriculum(**parameters):
    return Curriculum(parameters, seed=5, saved_state={})


def test_reward_is_the_mean_of_the_last_episodes_and_must_exceed_the_threshold():
    curriculum = make_curriculum(
        first=make_two_lessons(threshold=2, min_lesson_length=3, require_reset=True)
    )
    assert not advance_after_episodes(curriculum, 9, 9)
    assert not advance_after_episodes(curriculum, -30, 2, 2, 2)
    samplers, requires_reset = advance_after_episodes(curriculum, 2.1)
    assert (samplers["first"].model_dump(), requires_reset, curriculum.lesson_indices) == (
        2,
        True,
        {"first": 1},
    )
    assert not advance_after_episodes(curriculum, 9, 9, 9)


def test_episodes_from_an_earlier_lesson_do_not_complete_the_next():
    curriculum = make_curriculum(
        first=make_two_lessons(threshold=1), second=make_two_lessons(threshold=5)
    )
    assert advance_after_episodes(curriculum, 2).samplers.keys() == {"first"}
    assert not advance_after_episodes(curriculum, 9, 9, stage=0)
    assert advance_after_episodes(curriculum, 9, stage=1).samplers.keys() == {"second"}


def test_smoothing_starts_from_zero():
    curriculum = make_curriculum(first=make_two_lessons(threshold=0.95, signal_smoothing=True))
    # The smoothed means are 0.75, 0.9375 and 0.984.
    assert [bool(advance_after_episodes(curriculum, 1)) for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("measure", "threshold", "below_threshold", "above_threshold"),
    [
        ("progress", 0.5, {"progress": 0.5}, {"progress": 0.51}),
        ("Elo", 1300, {"elo": 1299}, {"elo": 1301}),
    ],
)
def test_progress_and_elo_also_require_min_lesson_length(
    measure, threshold, below_threshold, above_threshold
):
    curriculum = make_curriculum(
        first=make_two_lessons(measure=measure, threshold=threshold, min_lesson_length=2)
    )
    assert not advance_after_episodes(curriculum, 0, **above_threshold)
    assert not advance_after_episodes(curriculum, 0, **below_threshold)
    assert advance_after_episodes(curriculum, **above_threshold)


def test_group_reward_and_statistic_measures():
    curriculum = make_curriculum(
        group=make_two_lessons(measure="group_reward"),
        wins=make_two_lessons(measure="statistic", statistic="Wins"),
    )
    curriculum.record_statistics(
        [EnvStatistic("Other", 1, "average"), EnvStatistic("Wins", 0, "average")]
    )
    assert not advance_after_episodes(curriculum, 1)
    assert advance_after_episodes(curriculum, -1).samplers.keys() == {"group"}
    curriculum.record_statistics([EnvStatistic("Wins", 1, "average")])
    assert advance_after_episodes(curriculum).samplers.keys() == {"wins"}


def test_unreported_name_causes_one_warning(caplog):
    curriculum = make_curriculum(first=make_two_lessons(measure="statistic", statistic="Winz"))
    for _ in range(2):
        curriculum.record_statistics([EnvStatistic("Wins", 1, "average")])
        advance_after_episodes(curriculum, *[0] * 200)
    assert caplog.text.count("Did you mean `Wins`?") == 1


def test_seeds_increment_per_lesson_and_resume_clamps_the_lesson_index():
    unseeded_parameter = EnvParameter(sampler_type="gaussian")
    seeded_parameter = EnvParameter(sampler_type="uniform", sampler_parameters={"seed": 1})
    curriculum = Curriculum(
        {"first": make_two_lessons(), "seeded": seeded_parameter, "unseeded": unseeded_parameter},
        5,
        {"lessons": {"first": 9}},
    )
    samplers = curriculum.get_samplers().values()
    assert [sampler.sampler_parameters.seed for sampler in samplers] == [6, 1, 7]
