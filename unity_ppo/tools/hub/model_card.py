"""Writes a repository's README.md, with the metadata by which the Hub lists ML-Agents models."""

from typing import Any

import yaml

from unity_ppo.config.yaml_reader import get_nested_value
from unity_ppo.runs.directory import escape_file_name

_CARD_TEMPLATE = """\
---
{metadata}---

# {title}

A reinforcement learning policy, trained with {trainer}. Each `.onnx` file is in the model format of
Unity ML-Agents.

| Behavior | Algorithm | Steps | Mean return in training | Model |
|---|---|---|---|---|
{rows}

`configuration.yaml` has the settings, and each behavior's directory has its checkpoint and
TensorBoard events. To download the run and describe a model:

```sh
unity-ppo pull {repo_id}
unity-ppo inspect "results/{repo_name}/{model_name}"
```
"""


def render_model_card(
    repo_id: str, behaviors: list[str], settings: dict[str, Any], status: dict[str, Any]
) -> str:
    """Return the card of a run, from its portable `settings` and its training `status`."""
    topics = ["deep-reinforcement-learning", "reinforcement-learning"]
    tags = [*behaviors, *topics, *(f"ML-Agents-{name}" for name in behaviors)]
    metadata = {"library_name": "ml-agents", "tags": tags}
    is_unity_ppo = get_nested_value(status, "metadata", "unity_ppo_version")
    return _CARD_TEMPLATE.format(
        metadata=yaml.safe_dump(metadata, allow_unicode=True),
        title=", ".join(behaviors),
        trainer="unity-ppo" if is_unity_ppo else "mlagents-learn",
        rows="\n".join(_format_row(name, settings, status) for name in behaviors),
        repo_id=repo_id,
        repo_name=repo_id.partition("/")[2],
        model_name=f"{escape_file_name(behaviors[0])}.onnx",
    )


def _format_row(behavior: str, settings: dict[str, Any], status: dict[str, Any]) -> str:
    section = get_nested_value(settings, "behaviors", behavior) or settings.get("default_settings")
    algorithm = get_nested_value(section, "algorithm") or get_nested_value(section, "trainer_type")
    if get_nested_value(status, "metadata", "source") == "demonstrations":
        algorithm = "behavioral cloning"
    step = get_nested_value(status, behavior, "final_checkpoint", "steps")
    reward = get_nested_value(status, behavior, "final_checkpoint", "reward")
    cells = [
        behavior,
        algorithm or "not recorded",
        f"{step:,}" if isinstance(step, int) else "not recorded",
        f"{reward:.2f}" if isinstance(reward, int | float) else "not recorded",
        f"`{escape_file_name(behavior)}.onnx`",
    ]
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"
