"""Tests seed groups, their confidence bands and resume marks."""

import re
from contextlib import closing
from pathlib import Path

import pytest
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from tests.records import make_fake_run
from unity_ppo.runs.metrics import ELO, REWARD, STEPS_PER_SECOND, MetricSummary
from unity_ppo.runs.metrics_writer import MetricsWriter
from unity_ppo.runs.reader import RunData, read_history, read_resume_steps
from unity_ppo.tools.report import charts
from unity_ppo.tools.report.groups import group_runs

# The 0.975 quantiles of Student's t distribution, by degrees of freedom.
T_QUANTILES = {1: 12.706, 2: 4.303}


def make_seeded_run(name, seed, metrics=None, beta=0.01, behavior="Ball", origin=None):
    sampler = {"sampler_type": "uniform", "sampler_parameters": {"seed": seed}}
    settings = {
        "default_settings": {"hyperparameters": {"beta": beta}},
        "env_settings": {"seed": seed, "base_port": 5000 + len(name)},
        "checkpoint_settings": {"run_id": name, "initialize_from": origin},
        "environment_parameters": {"mass": sampler},
    }
    return make_fake_run(name, metrics or {REWARD: [1]}, behavior, settings)


def read_table_rows(page):
    table = page[page.index('class="behavior"') :].partition("</table>")[0]
    rows = [re.split("<t[dh]>", row)[1:] for row in table.split("<tr")[1:]]
    return [[re.sub("<.*?>", "", cell).strip() for cell in row] for row in rows]


@pytest.mark.usefixtures("cli")
def test_only_runs_that_differ_in_nothing_but_the_seed_are_grouped():
    directories = [
        *(make_seeded_run("a", 1), make_seeded_run("beta", 2, beta=0.5), make_seeded_run("bb", 2)),
        make_seeded_run("repeated", 1),
        make_seeded_run("renamed", 3, behavior="Cube"),
        make_seeded_run("initialized", 4, origin="a"),
        *(make_seeded_run(f"random{index}", -1, beta=0) for index in range(4)),
        *(make_fake_run(f"unknown{index}", {REWARD: [1]}) for index in range(2)),
    ]
    assert [group.name for group in group_runs(list(map(RunData.read, directories)))] == [
        *("a, bb (2 seeds)", "beta", "repeated", "renamed", "initialized"),
        *("random0, …, random3 (4 seeds)", "unknown0", "unknown1"),
    ]


def test_band_is_the_t_interval_wherever_two_runs_have_values():
    curves = [([0, 2, 4], [1, 5, 9]), ([0, 1, 2], [2, 4, 7]), ([0, 1], [3, 5])]
    series_list = [charts.Series("run", 0, *curve, group_name="group") for curve in curves]
    chart = charts.make_chart("", "", series_list)
    *run_lines, mean_line = chart.lines
    assert all(line.is_averaged for line in run_lines)
    # The samples are (1, 2, 3), (3, 4, 5) with the first one interpolated, and (5, 7).
    margins = [T_QUANTILES[2] / 3**0.5, T_QUANTILES[1]]
    assert [label for *_, label in mean_line.points] == [
        f"2 ± {margins[0]:.3g} at 0, 3 runs",
        f"4 ± {margins[0]:.3g} at 1, 3 runs",
        f"6 ± {margins[1]:.3g} at 2, 2 runs",
    ]
    assert (chart.y_ticks[0][1], chart.y_ticks[-1][1]) == ("0", "10")
    band_values = [
        10 * (charts.BOTTOM - y) / (charts.BOTTOM - charts.TOP) for _, y in mean_line.band
    ]
    expected_values = [2 + margins[0], 4 + margins[0], 10, 0, 4 - margins[0], 0]
    assert band_values == pytest.approx(expected_values, abs=0.01)
    assert len(charts.make_chart("", "", series_list, is_integer=True).lines) == 3


def test_page_has_group_means_elo_and_resumes_and_escapes_their_names(cli):
    for seed, name in enumerate(["a&b", "c'd"]):
        run = make_seeded_run(
            name, seed, {REWARD: [0, 4 + 2 * seed], ELO: [1300, 1250 + 20 * seed]}
        )
    for first_step in (0, 15_000):
        MetricsWriter(run.path / "Ball", first_step, "").close()
    cli("report", "results")
    page = Path("results/report.html").read_text(encoding="utf-8")
    assert [[row[0], *row[4:]] for row in read_table_rows(page)][1:] == [
        ["a&amp;b, c&#39;d (2 seeds)", "5 ± 12.7", "5 ± 12.7", "1260 ± 127", ""],
        ["a&amp;b", "4", "4", "1250", "-"],
        ["c&#39;d", "6", "6", "1270", "15,000"],
    ]
    assert "a&b" not in page and "c'd" not in page
    # The charts are the reward by step and by time, the ELO and the steps per second.
    assert page.count('class="band"') == page.count("resumed at step 15,000") == 4
    # The resume is at 3/4 of the x axis, and halfway between the rewards 0 and 6.
    x, y = charts.LEFT + 0.75 * (charts.RIGHT - charts.LEFT), (charts.TOP + charts.BOTTOM) / 2
    assert f'class="resume" d="M{x} {y}m' in page

    cli("report", "results", "--separate")
    page = Path("results/report.html").read_text(encoding="utf-8")
    assert len(read_table_rows(page)) == 3 and 'class="band"' not in page


def test_resume_from_an_earlier_checkpoint_discards_later_resumes(tmp_path):
    for index, (first_step, last_step) in enumerate([(0, 20), (15, 50), (45, 60), (35, 70)]):
        with closing(MetricsWriter(tmp_path, first_step, "")) as writer:
            writer.write(MetricSummary(last_step, {REWARD: 1}, {}, {}))
        (path,) = tmp_path.glob("events.out.tfevents.[1-9]*")
        path.rename(tmp_path / f"events.out.tfevents.0{index}")
    assert read_resume_steps(tmp_path, read_history(tmp_path)) == [15, 35]


def test_resume_of_mlagents_learn_is_at_the_preceding_summary(tmp_path):
    for index, steps in enumerate([(100, 200), (), (300, 400)]):
        with closing(EventsWriter(str(tmp_path / "events"), f".{index}")) as writer:
            for step in steps:
                summary = {"value": [{"tag": REWARD, "simple_value": 1}]}
                writer.write_event(Event(step=step, summary=summary))
    assert read_resume_steps(tmp_path, read_history(tmp_path)) == [200]


def test_training_time_of_a_fork_excludes_the_steps_of_its_source(cli):
    with closing(MetricsWriter(Path("results/fork/Ball"), 1_000_000, "")) as writer:
        writer.write(MetricSummary(1_001_000, {REWARD: 1, STEPS_PER_SECOND: 100}, {}, {}))
    cli("report", "fork")
    page = Path("results/fork/report.html").read_text(encoding="utf-8")
    assert read_table_rows(page)[1][:4] == ["fork", "1,001,000", "10.0 seconds", "100"]
