import numpy as np

from unity_ppo.collectors.teams import group_rows, merge_rows


def test_teams_with_one_policy_share_a_group_and_outputs_keep_the_row_order():
    teams = np.array([5, 0, 2, 0, 5, 2])
    groups = group_rows(teams, {0: "latest", 2: "snapshot", 5: "latest"}.get)
    assert {policy: rows.tolist() for policy, rows in groups.items()} == {
        "latest": [0, 1, 3, 4],
        "snapshot": [2, 5],
    }
    outputs = [(rows, teams[rows, None]) for rows in groups.values()]
    indices, merged_teams = merge_rows(list(groups.values()), outputs)
    assert indices.tolist() == list(range(6))
    assert merged_teams[:, 0].tolist() == teams.tolist()
