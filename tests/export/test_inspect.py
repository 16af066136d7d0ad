"""`unity-ppo inspect` reports a model's signature and its compatibility with each engine."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tests.fixtures import get_fixture_path
from tests.models import make_optimal_model, save_model
from unity_ppo.errors import InputError
from unity_ppo.export.inspection import describe_model, format_report
from unity_ppo.export.model_file import OnnxModel

BARRACUDA_ENGINES, SENTIS_ENGINES = {"barracuda"}, {"sentis", "inference-engine"}
ALL_ENGINES = BARRACUDA_ENGINES | SENTIS_ENGINES


def filter_engines(report, status):
    return {key for key, result in report["engines"].items() if result["verdict"] == status}


@pytest.mark.parametrize(
    ("name", "passing_engines", "failing_engines"),
    [
        *((name, SENTIS_ENGINES, set()) for name in ("3DBall", "Walker", "Basic", "Hallway")),
        ("Visual3DBall", SENTIS_ENGINES, set()),
        ("GridFoodCollector", SENTIS_ENGINES, set()),
        ("Sorter", SENTIS_ENGINES, BARRACUDA_ENGINES),
        ("discrete_rank2_vector_v2_0", BARRACUDA_ENGINES, SENTIS_ENGINES),
        ("hybrid0vis8vec_2c_2_3d_v2_0", BARRACUDA_ENGINES, set()),
    ],
)
def test_reference_models_pass_in_their_target_engine(cli, name, passing_engines, failing_engines):
    report = cli.run_json("inspect", get_fixture_path(f"models/{name}.onnx"))
    assert filter_engines(report, "passes") >= passing_engines
    assert filter_engines(report, "fails") == failing_engines


def test_report_contains_the_behavior_parameters(cli):
    report = cli.run_json("inspect", get_fixture_path("models/hybrid0vis8vec_2c_2_3d_v2_0.onnx"))
    assert report["behavior_parameters"] == {
        "sensors": [[8]],
        "continuous_actions": 2,
        "discrete_branches": [2, 3],
        "memory_size": 128,
        "deterministic_inference": False,
    }


def test_control_characters_in_metadata_are_sanitized(cli):
    path = save_model(make_optimal_model(3, run_id="first\x1b[2J", step="5"), Path("a.onnx"))
    lines = [" ".join(line.split()) for line in cli("inspect", path).splitlines()]
    assert {"run_id first?[2J", "step 5", "Branch 0 Size 3", "obs_0 float any x 3"} <= set(lines)
    assert filter_engines(cli.run_json("inspect", path), "passes") == ALL_ENGINES


def set_initializer(model, name, value, dtype=np.float32):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.array(value, dtype), name))


def get_output(model, name):
    return next(output for output in model.graph.output if output.name == name)


def rename_input(model, name):
    model.graph.input[0].name = model.graph.node[0].input[0] = name


def insert_node(model, operator, opset=9, **attributes):
    """Insert an `operator` node after the first node, and set the model's `opset`."""
    model.graph.node[0].output[0], model.opset_import[0].version = "product", opset
    model.graph.node.insert(1, helper.make_node(operator, ["product"], ["scores"], **attributes))


def set_static_batch_size(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


def cast_discrete_actions_to_float(model):
    model.graph.node[3].output[0] = "sampled"
    cast_node = helper.make_node("Cast", ["sampled"], ["discrete_actions"], to=TensorProto.FLOAT)
    model.graph.node.append(cast_node)
    get_output(model, "discrete_actions").type.tensor_type.elem_type = TensorProto.FLOAT


def cast_version_to_integer(model):
    set_initializer(model, "version_number", [3], np.int64)
    get_output(model, "version_number").type.tensor_type.elem_type = TensorProto.INT64


def remove_mask_input(model):
    model.graph.node[1].input[1] = "logit_scale"
    del model.graph.input[1]


def declare_two_branches(model):
    set_initializer(model, "discrete_action_output_shape", [[1, 2]])
    get_output(model, "discrete_action_output_shape").type.tensor_type.shape.dim[1].dim_value = 2


def use_scaled_gemm(model):
    model.opset_import[0].version = 11
    model.graph.node[0].CopyFrom(
        helper.make_node("Gemm", ["obs_0", "weights"], ["scores"], alpha=2.0)
    )


def externalize_weights(model):
    onnx.external_data_helper.convert_model_to_external_data(model, location="w", size_threshold=0)


@pytest.mark.parametrize(
    ("mutate_model", "failing_engines", "reason"),
    [
        (
            lambda model: set_initializer(model, "version_number", [4]),
            ALL_ENGINES,
            "must be 2 or 3",
        ),
        (
            lambda model: model.graph.output.remove(get_output(model, "memory_size")),
            ALL_ENGINES,
            "memory_size is missing",
        ),
        (
            lambda model: model.graph.output.remove(get_output(model, "discrete_actions")),
            ALL_ENGINES,
            "neither",
        ),
        (
            lambda model: set_initializer(model, "memory_size", [8]),
            ALL_ENGINES,
            "recurrent_out is missing",
        ),
        (
            lambda model: set_initializer(model, "weights", np.full((3, 3), np.nan)),
            ALL_ENGINES,
            "NaN",
        ),
        (
            lambda model: set_initializer(model, "weights", np.ones((2, 3))),
            ALL_ENGINES,
            "does not run",
        ),
        (
            lambda model: rename_input(model, "input"),
            ALL_ENGINES,
            "does not provide the input input",
        ),
        (lambda model: rename_input(model, "obs_1"), ALL_ENGINES, "requires the input obs_0"),
        (lambda model: insert_node(model, "Softsign"), BARRACUDA_ENGINES, "cannot import Softsign"),
        (
            lambda model: insert_node(model, "Mish", 18),
            {"barracuda", "sentis"},
            "cannot import Mish",
        ),
        (lambda model: insert_node(model, "ReduceMean"), BARRACUDA_ENGINES, "over the batch axis"),
        (set_static_batch_size, ALL_ENGINES, "dynamic batch axis"),
        (cast_discrete_actions_to_float, SENTIS_ENGINES, "must have an integer type"),
        (cast_version_to_integer, SENTIS_ENGINES, "must be float"),
        (remove_mask_input, ALL_ENGINES, "requires the input action_masks"),
        (declare_two_branches, ALL_ENGINES, "implies 2"),
        (use_scaled_gemm, BARRACUDA_ENGINES, "ignores Gemm's `alpha`"),
        (externalize_weights, BARRACUDA_ENGINES, "as one file"),
    ],
)
def test_incompatible_models_fail_with_the_reason(cli, mutate_model, failing_engines, reason):
    mutate_model(model := make_optimal_model(3))
    path = save_model(model, Path("incompatible.onnx"))
    report = cli.run_json("inspect", path, expected_code=int(failing_engines == ALL_ENGINES))
    assert filter_engines(report, "fails") == failing_engines
    assert reason in cli("inspect", path, "--engine", min(failing_engines), expected_code=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a model"),
        (b"behaviors:\n  Ball: {}\n", "not a model"),
        (make_optimal_model(3).SerializeToString()[:200], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_invalid_files_are_rejected(cli, content, message):
    Path("a.onnx").write_bytes(content)
    cli("inspect", "a.onnx", expected_code=2)
    assert message in cli.stderr


@given(
    mutations=st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=4)
)
def test_corrupt_file_is_described_or_rejected(tmp_path_factory, mutations):
    content = bytearray(make_optimal_model(3, step="5").SerializeToString())
    for relative_offset, value in mutations:
        content[int(relative_offset * len(content))] = value
    (path := tmp_path_factory.getbasetemp() / "corrupt.onnx").write_bytes(content)
    try:
        assert "Sentis" in format_report(describe_model(OnnxModel.read(path)))
    except InputError as error:
        assert "not a model" in str(error)
