import numpy as np

from unity_ppo.export.state_cache import RecurrentStateCache


def test_states_match_a_dictionary_for_random_episodes():
    cache, rng, stored_states = RecurrentStateCache(2), np.random.default_rng(0), {}
    for _ in range(300):
        agents = rng.integers(12, size=rng.integers(1, 20)).tolist()
        ended = rng.random(len(agents)) < 0.2
        next_states = rng.random((len(agents), 1, 2), np.float32)
        states = cache.get_states(agents, ended)
        cache.set_states(next_states)
        for agent, has_ended, state in zip(agents, ended, states, strict=True):
            get_state = stored_states.pop if has_ended else stored_states.get
            assert (state == get_state(agent, 0)).all()
        for agent, has_ended, state in zip(agents, ended, next_states, strict=True):
            stored_states[agent] = 0 if has_ended else state
        cache.delete_state(deleted_agent := int(rng.integers(12)))
        stored_states.pop(deleted_agent, None)
    assert len(cache._slots.states) <= 32
