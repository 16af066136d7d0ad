"""Approximate observation and action shapes of Unity's example behaviors, for the simulator."""


def make_png_sensor(height: int, width: int, channels: int) -> dict:
    """Return the description of a PNG-compressed visual sensor."""
    return {"frame": [height, width, channels], "png": True}


WALL_JUMP = {"sensors": [[210], [210], [24]], "branches": [3, 3, 3, 2]}
FOOD_COLLECTOR = {"continuous": 3, "branches": [2]}
MATCH3 = {"sensors": [{"frame": [9, 8, 6]}, {"frame": [9, 8, 3]}], "branches": [127]}
SOCCER = {"sensors": [[264], [72]], "branches": [3, 3, 3], "group_size": 2}
SHAPES = {
    "3DBall": {"sensors": [[8]], "continuous": 2},
    "3DBallHard": {"sensors": [[27], [18]], "continuous": 2},
    "Visual3DBall": {"sensors": [make_png_sensor(84, 84, 3) | {"stacks": 4}], "continuous": 2},
    "Basic": {"sensors": [[20]], "branches": [3]},
    "Crawler": {"sensors": [[126], [32]], "continuous": 20},
    "Walker": {"sensors": [[243]], "continuous": 39},
    "Worm": {"sensors": [[64]], "continuous": 9},
    "GridFoodCollector": FOOD_COLLECTOR | {"sensors": [make_png_sensor(40, 40, 5)]},
    "VisualFoodCollector": FOOD_COLLECTOR | {"sensors": [make_png_sensor(84, 84, 3), [1]]},
    "GridWorld": {
        "sensors": [make_png_sensor(64, 84, 3), {"frame": [2], "goal": True}],
        "branches": [5],
    },
    "Hallway": {"sensors": [[105], [3]], "branches": [5]},
    "Match3SimpleHeuristic": MATCH3,
    "Match3SmartHeuristic": MATCH3,
    "PushBlock": {"sensors": [[105], [105]], "branches": [7]},
    "Pyramids": {"sensors": [[56], [56], [56], [4]], "branches": [5]},
    "Sorter": {"sensors": [[20, 23], [10], [8]], "branches": [3, 3, 3]},
    "BigWallJump": WALL_JUMP,
    "SmallWallJump": WALL_JUMP,
    "DungeonEscape": {"sensors": [[300], [1]], "branches": [7], "group_size": 3},
    "PushBlockCollab": {"sensors": [make_png_sensor(20, 20, 6)], "branches": [7], "group_size": 3},
    "SoccerTwos": SOCCER | {"teams": [0, 1]},
    "Striker": SOCCER | {"teams": [0]},
    "Goalie": SOCCER | {"sensors": [[738]], "teams": [1], "group_size": 1},
}
