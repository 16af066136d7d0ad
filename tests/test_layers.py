"""Architecture checks: import direction, `trainer_type` comparisons and CLI startup imports."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "unity_ppo"
# A layer may import only itself and earlier layers. Unlisted top-level modules precede all layers.
LAYERS = [
    *("simulation", "config", "envs", "adapters", "storage", "networks", "export", "runs"),
    *("algorithms", "collectors", "training", "tools", "api", "cli", "__main__", "__init__"),
]
LAYER_INDICES = {layer: index for index, layer in enumerate(LAYERS)}
MODULE_NAME_PATTERN = re.compile(r"unity_ppo\.(\w+)(?:[.:]|$)")
TRAINER_TYPE_LAYERS = {"config", "algorithms"}


def parse_package_modules():
    """Yield the path relative to the package, the layer and the syntax tree of each module."""
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        relative_path = path.relative_to(PACKAGE_DIRECTORY)
        layer = relative_path.parts[0].removesuffix(".py")
        yield relative_path.as_posix(), layer, ast.parse(path.read_bytes())


def list_module_names(node):
    """Return the names that `node` imports, or its value if it is a string literal."""
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases):
            return [f"{module}.{alias.name}" for alias in aliases]
        case ast.Constant(value=str(value)):
            return [value]
    return []


def find_upward_imports(tree, layer):
    """Yield the line number and the name of each module in `tree` from a layer above `layer`.

    A string literal that names a module counts as a dynamic import.
    """
    for node in ast.walk(tree):
        for name in list_module_names(node):
            match = MODULE_NAME_PATTERN.match(name)
            if match and LAYER_INDICES.get(match[1], -1) > LAYER_INDICES.get(layer, -1):
                yield node.lineno, name


def has_trainer_type(expression):
    """Return whether `expression` contains a variable, attribute or key named `trainer_type`."""
    return any(
        getattr(node, field, None) == "trainer_type"
        for node in ast.walk(expression)
        for field in ("id", "attr", "value")
    )


def find_trainer_type_comparisons(tree):
    """Yield each comparison and each `match` subject in `tree` that contains `trainer_type`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare) and has_trainer_type(node):
            yield node
        elif isinstance(node, ast.Match) and has_trainer_type(node.subject):
            yield node.subject


def test_every_subpackage_is_a_layer():
    subpackages = {path.parent.name for path in PACKAGE_DIRECTORY.glob("*/__init__.py")}
    assert subpackages == set(LAYERS[:-2]) - {"api"}


def test_no_module_imports_a_higher_layer():
    violations = [
        f"{path}:{line_number}: {name}"
        for path, layer, tree in parse_package_modules()
        for line_number, name in find_upward_imports(tree, layer)
    ]
    assert not violations, "\n".join(violations)


def test_only_config_and_algorithms_compare_trainer_type():
    violations = [
        f"{path}:{node.lineno}: {ast.unparse(node)}"
        for path, layer, tree in parse_package_modules()
        if layer not in TRAINER_TYPE_LAYERS
        for node in find_trainer_type_comparisons(tree)
    ]
    assert not violations, "\n".join(violations)


@pytest.mark.parametrize(
    ("source", "expected_count"),
    [
        ("import unity_ppo.training.runner", 1),
        ("from unity_ppo.training import runner", 1),
        ("from unity_ppo import api", 1),
        ("importlib.import_module('unity_ppo.training.runner')", 1),
        ("importlib.import_module(f'unity_ppo.cli.{command}')", 1),
        ("ENTRY_POINT = 'unity_ppo.api:train'", 1),
        ("importlib.import_module('unity_ppo.config.run')", 0),
        ("importlib.import_module('unity_ppo.envs.base')", 0),
        ("message = 'Call unity_ppo.api.train.'", 0),
    ],
)
def test_static_and_dynamic_upward_imports_are_detected(source, expected_count):
    assert len(list(find_upward_imports(ast.parse(source), "envs"))) == expected_count


@pytest.mark.parametrize(
    ("source", "expected_count"),
    [
        ("settings.trainer_type == 'ppo'", 1),
        ("trainer_type in ('ppo', 'poca')", 1),
        ("'ppo' != data.get('trainer_type')", 1),
        ("match data['trainer_type']:\n    case 'ppo': pass", 1),
        ("Checkpoint(trainer_type=settings.trainer_type)", 0),
    ],
)
def test_trainer_type_comparisons_are_detected(source, expected_count):
    assert len(list(find_trainer_type_comparisons(ast.parse(source)))) == expected_count


@pytest.mark.parametrize("arguments", [["--help"], ["check", "walker.yaml"]])
def test_help_and_check_do_not_import_large_dependencies(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "unity_ppo", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "pydantic" in modules
    assert not modules & {"torch", "numpy", "onnx", "onnxruntime", "grpc", "gymnasium", "scipy"}
