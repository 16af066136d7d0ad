import os
import shutil
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.records import make_fake_run
from unity_ppo.runs.metrics import ELO, LESSON_PREFIX, REWARD
from unity_ppo.tools.report import charts

HTML_INJECTION = "</script><img src=x onerror=\"document.title='run'\">"
OFFLINE_BROWSER_FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"),
]


@pytest.fixture
def browser():
    binary_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not (binary_path and (driver_path := shutil.which("chromedriver"))):
        pytest.skip("requires Chromium or Chrome, and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary_path
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in ["--headless", "--disable-gpu", "--window-size=1280,2400", *root_flags]:
        options.add_argument(flag)
    for flag in OFFLINE_BROWSER_FLAGS:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With a driver's path, Selenium neither downloads one nor reports usage.
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as browser:
        yield browser


def make_two_runs():
    def make_settings(learning_rate, label):
        behavior = {
            "hyperparameters": {"learning_rate": learning_rate, "beta": 0.005},
            "init_path": label,
        }
        return {"behaviors": {HTML_INJECTION: behavior}, "checkpoint_settings": {"run_id": label}}

    stage_seconds = {"game": 7, "transport": 1, "act": 1, "await_learner": 1, "start": 5}
    metrics = {
        REWARD: [0, 5, 10],
        ELO: [1200, 1210, 1250],
        LESSON_PREFIX + "wall": [0, 0, 1],
        HTML_INJECTION: [1] * 3,
    }
    make_fake_run(
        "fast", metrics, HTML_INJECTION, make_settings("1e-3", HTML_INJECTION), stage_seconds
    )
    make_fake_run("slow", {REWARD: [0, 0]}, HTML_INJECTION, make_settings(0.0003, None))


def test_report_renders_and_is_interactive_in_a_browser(cli, browser):
    make_two_runs()
    cli("report", "fast", "slow")
    page_path = shutil.move("results/report.html", "moved.html")
    browser.get(Path(page_path).resolve().as_uri())

    def get_visible_texts(selector):
        elements = browser.find_elements(By.CSS_SELECTOR, selector)
        return [element.text for element in elements if element.is_displayed()]

    assert get_visible_texts(".behavior h2") == [HTML_INJECTION]
    assert not browser.find_elements(By.TAG_NAME, "img")
    assert get_visible_texts("figcaption") == [
        "Reward",
        "Reward against time",
        "ELO",
        "Steps per second",
        "Lesson: wall",
    ]
    assert get_visible_texts(".behavior tr")[1] == "fast 30,000 15.0 seconds 2,000 10 10 1250"
    assert get_visible_texts("#settings tr")[1:] == [
        f"{HTML_INJECTION}.hyperparameters.learning_rate 0.001 0.0003",
        f"{HTML_INJECTION}.init_path {HTML_INJECTION} -",
    ]
    assert "The environment is the bottleneck" in get_visible_texts("#findings li")[0]
    bar = browser.find_element(By.CSS_SELECTOR, ".bar").rect
    env_segment = browser.find_element(By.CSS_SELECTOR, ".bar .game").rect
    assert env_segment["width"] / bar["width"] == pytest.approx(0.7, abs=0.01)

    time_chart = browser.find_elements(By.TAG_NAME, "figure")[1]
    fast_marker, slow_marker = time_chart.find_elements(By.CSS_SELECTOR, "[data-run] circle")
    assert (
        fast_marker.rect["x"] > slow_marker.rect["x"]
        and fast_marker.rect["y"] < slow_marker.rect["y"]
    )
    webdriver.ActionChains(browser, duration=0).move_to_element(fast_marker).perform()
    assert time_chart.find_element(By.TAG_NAME, "output").text == "fast: 10 at 15"

    browser.find_element(By.CSS_SELECTOR, "nav input").click()
    assert (fast_marker.is_displayed(), slow_marker.is_displayed()) == (False, True)
    assert len(get_visible_texts("#findings li")) == 1
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride",
        {"width": 400, "height": 800, "deviceScaleFactor": 1, "mobile": False},
    )
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 400
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_directory_argument_includes_all_its_runs(cli):
    make_two_runs()
    cli("report", "fast", "slow", "--output", "named.html")
    cli("report", "results")
    assert Path("results/report.html").read_bytes() == Path("named.html").read_bytes()
    assert str(Path("results/fast/report.html")) in cli("report", "fast")
    cli("report", "fats", expected_code=2)
    assert "Did you mean `fast`" in cli.stderr
    cli("report", "fast", "--output", "results/fast/configuration.yaml", expected_code=2)


def test_page_size_does_not_grow_with_run_length(cli):
    for name, summary_count in (("short", 400), ("long", 20_000)):
        make_fake_run(name, {REWARD: [index / summary_count for index in range(summary_count)]})
        cli("report", name)
    page_sizes = {
        path.parent.name: path.stat().st_size for path in Path("results").glob("*/report.html")
    }
    assert page_sizes["long"] < 1.2 * page_sizes["short"]


@given(st.lists(st.floats(-1e15, 1e15), min_size=1, max_size=5), st.booleans())
@example([2.2e-311], False)
def test_all_values_are_plotted_inside_the_plot_area(values, is_integer):
    chart = charts.make_chart(
        "", "", [charts.Series("", 0, range(len(values)), values)], is_integer
    )
    assert 2 <= len({position for position, _ in chart.y_ticks}) <= 8
    y_by_value = {
        value: y
        for value, (_, y, _) in zip(values, chart.lines[0].points[:: 1 + is_integer], strict=True)
    }
    y_coordinates = [y_by_value[value] for value in sorted(values)]
    assert y_coordinates == sorted(y_coordinates, reverse=True)
    assert charts.TOP <= min(y_coordinates) <= max(y_coordinates) <= charts.BOTTOM
