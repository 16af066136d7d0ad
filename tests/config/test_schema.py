import json
import re
import runpy
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from tests.fixtures import get_fixture_path
from unity_ppo.config.schema import SCHEMA_FILE, generate_schema

ROOT = Path(__file__).parents[2]


class Yaml12Loader(yaml.SafeLoader):
    """Parses 5e6 as a number, as the YAML 1.2 parsers of text editors do."""


Yaml12Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[\d.]+e[-+]?\d+$"), list("0123456789")
)


def list_error_paths(text):
    errors = Draft202012Validator(generate_schema()).iter_errors(yaml.load(text, Yaml12Loader))
    return [error.json_path for error in errors]


def test_bundled_configs_and_shorthand_forms_match_the_schema():
    Draft202012Validator.check_schema(generate_schema())
    bundled_configs = [path.read_text() for path in ROOT.glob("trainer_configs/*.yaml")]
    shorthand_config = """
        max_time: 8h
        behaviors: {A: , B: {self_play: , reward_signals: {curiosity: }}}
        environment_parameters: {a: 1, b: {curriculum: [{value: 2}]}}
        sweep: {search: {time_horizon: [64, 128]}}
    """
    assert [list_error_paths(text) for text in (*bundled_configs, shorthand_config)] == [[]] * 12


def test_official_unity_configs_match_the_schema():
    directory = get_fixture_path("configs/official")
    paths = list(directory.glob("*/*.yaml"))
    assert len(paths) == 29
    assert {
        path.name: errors for path in paths if (errors := list_error_paths(path.read_text()))
    } == {}


@pytest.mark.parametrize(
    "behavior",
    ["{max_step: 1}", "{max_steps: 0}", "{tau: 0.1}", "{hyperparameters: {lambd: 2}}"],
)
def test_schema_rejects_invalid_settings(behavior):
    assert list_error_paths(f"behaviors: {{B: {behavior}}}")[0].startswith("$.behaviors.B")


def test_published_files_match_the_generated_schema():
    """If this test fails, run docs/generate.py."""
    render_reference = runpy.run_path(str(ROOT / "docs" / "generate.py"))["render_reference"]
    published_schema = json.loads((ROOT / "docs" / SCHEMA_FILE).read_bytes())
    page = (ROOT / "docs" / "settings.md").read_text("utf-8")
    assert render_reference(generate_schema()) == render_reference(published_schema) == page
