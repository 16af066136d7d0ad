"""Trains both trainers with one YAML on the simulated 3DBall, to plot docs/learning_curve.svg."""

import subprocess
import sys
import tempfile
from pathlib import Path

import peers
import yaml

from unity_ppo.config.executables import SIMULATED_PLAYER, find_build
from unity_ppo.config.loader import find_config
from unity_ppo.runs.metrics import REWARD
from unity_ppo.runs.reader import read_history
from unity_ppo.tools.report.html import TEMPLATES, make_time_chart
from unity_ppo.tools.report.table import RunHistory

SEEDS = (100, 200, 300)
_SVG_TEMPLATE = """\
{% from "chart.svg" import get_color, render_chart %}
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 -24 {{ layout.WIDTH }} {{ layout.HEIGHT + 24 }}"
 width="{{ layout.WIDTH }}" font-family="sans-serif" font-size="13">
<text x="{{ layout.LEFT }}" y="-6" fill="#7a828c">{{ chart.title }}</text>
{% for name in names %}
<text x="{{ 340 + 95 * loop.index0 }}" y="-6" fill="{{ get_color(loop.index0) }}">{{ name }}</text>
{% endfor %}
{{ render_chart(chart) }}
</svg>
"""


def main() -> None:
    trainers = {
        "unity-ppo": [sys.executable, "-m", "unity_ppo", "train"],
        "mlagents-learn": peers.get_mlagents_command(),
    }
    behaviors = yaml.safe_load(find_config("3dball.yaml").read_bytes())["behaviors"]
    behaviors["3DBall"] |= {"max_steps": 144_000, "summary_freq": 12_000}
    runs = []
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "ball.yaml").write_text(yaml.safe_dump({"behaviors": behaviors}))
        for seed in SEEDS:
            for color_index, (name, command) in enumerate(trainers.items()):
                run_id, player = f"{name}-{seed}", find_build(SIMULATED_PLAYER)
                flags = [f"--env={player}", f"--seed={seed}", f"--run-id={run_id}"]
                arguments = [*command, "ball.yaml", *flags]
                subprocess.run(arguments, cwd=directory, check=True, stdout=subprocess.DEVNULL)
                history = read_history(Path(directory, "results", run_id, "3DBall"))
                runs.append(RunHistory(name, color_index, history))
                print(
                    run_id,
                    *(f"{point.value:.0f}@{point.seconds:.1f}s" for point in history[REWARD]),
                )
    chart = make_time_chart("Mean reward on the simulated 3DBall", REWARD, runs)
    svg = TEMPLATES.from_string(_SVG_TEMPLATE).render(chart=chart, names=trainers)
    (Path(__file__).parents[1] / "docs" / "learning_curve.svg").write_text(svg)


if __name__ == "__main__":
    main()
