import pytest

from unity_ppo.config.loader import load_config_data
from unity_ppo.config.yaml_reader import parse_yaml
from unity_ppo.errors import InputError


def load_settings(text):
    return load_config_data(parse_yaml(text, "c.yaml")).settings


def test_sac_has_the_defaults_of_mlagents_beside_ppo_defaults_and_round_trips():
    settings = load_settings("""
        default_settings: {hyperparameters: {learning_rate: 0.1}}
        behaviors: {A: {trainer_type: sac}, B: {}}
    """)
    assert settings.model_dump(exclude_none=True)["behaviors"]["A"]["hyperparameters"] == {
        **{"batch_size": 128, "buffer_size": 50_000, "buffer_init_steps": 0, "tau": 0.005},
        **{"steps_per_update": 1, "save_replay_buffer": False, "init_entcoef": 1, "n_step": 3},
        **{"learning_rate": 0.1, "learning_rate_schedule": "constant", "optimizer": "adam"},
    }
    assert settings.behaviors["B"].hyperparameters.batch_size == 1024
    assert load_settings(settings.to_yaml()).behaviors == settings.behaviors


@pytest.mark.parametrize(
    ("behavior", "expected_message"),
    [
        ("trainer_type: sac, hyperparameters: {beta: 1, lambd: 1}", "sac` has no beta, lambd"),
        ("hyperparameters: {tau: 0.1}", "ppo` has no tau"),
        (
            "trainer_type: sac, hyperparameters: {steps_per_update: fast}",
            "steps_per_update: .*auto",
        ),
        ("trainer_type: sac, hyperparameters: {steps_per_update: 0}", "steps_per_update: .*0.01"),
        ("trainer_type: sac, network_settings: {mixture_components: 2}", "must be 1"),
    ],
)
def test_invalid_settings_are_rejected(behavior, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_settings(f"behaviors: {{A: {{{behavior}}}}}")
