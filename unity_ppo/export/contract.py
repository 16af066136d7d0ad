"""The tensor names, constants and operators that Unity's model loader supports.

The operators follow the source code of Barracuda 2.0.0 and 3.0.0, Sentis 2.1.0 and Inference
Engine 2.2.1.
"""

import re
from typing import Any

import numpy as np

from unity_ppo.envs.base import BehaviorSpec

OPSET = 9
IR_VERSION = 4
MODEL_VERSION = 3
# The second and third alternatives are input names of ML-Agents 1.x.
OBSERVATION_INPUT = re.compile(r"obs_\d+|vector_observation|visual_observation_\d+")
LEGACY_INPUTS = ("epsilon", "prev_action", "sequence_length", "batch_size")
LEGACY_OUTPUT = "action"
MASK_INPUT = "action_masks"
MEMORY_INPUT = "recurrent_in"
MEMORY_OUTPUT = "recurrent_out"
CONTINUOUS_OUTPUT = "continuous_actions"
DISCRETE_OUTPUT = "discrete_actions"
DETERMINISTIC_PREFIX = "deterministic_"
VERSION, MEMORY_SIZE = "version_number", "memory_size"
CONTINUOUS_SIZE, BRANCH_SIZES = "continuous_action_output_shape", "discrete_action_output_shape"
CONSTANTS = (VERSION, MEMORY_SIZE, CONTINUOUS_SIZE, BRANCH_SIZES)

# Each of these operators occurs in Unity's reference models.
REFERENCE_OPERATORS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Exp", "Log", "Sqrt", "Clip", "Less", "Cast", "Identity"}
    | {"Sigmoid", "Relu", "LeakyRelu", "Softmax", "Gemm", "MatMul", "Conv", "LSTM", "ArgMax"}
    | {"Concat", "Slice", "Reshape", "Transpose", "Squeeze", "ReduceSum", "ReduceMean"}
    | {"RandomNormalLike", "Multinomial"}
)
# Barracuda and Sentis both import the additional operators.
EXPORT_OPERATORS = REFERENCE_OPERATORS | {"Tanh", "Elu", "Softplus", "ReduceMax"}
EXPORT_OPERATORS |= {"MaxPool", "AveragePool"}
_COMMON_OPERATORS = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast
    Ceil Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh DepthToSpace Div Dropout
    Elu Equal Exp Expand Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool Greater Identity
    ImageScaler InstanceNormalization LRN LSTM LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max
    MaxPool Mean Min Mul Multinomial Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow
    RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round Selu Shape Sigmoid Sign Sin
    Sinh Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan Tanh Tile TopK
    Transpose Unsqueeze Upsample Where Xor
"""
ADDED_IN_BARRACUDA_3 = frozenset({"Erf", "HardSigmoid", "RoiAlign", "ScatterND"})
_ADDED_IN_SENTIS = """
    Bernoulli CastLike Celu Compress CumSum Einsum GatherElements GatherND Gelu GreaterOrEqual
    GridSample HardSwish Hardmax IsInf IsNaN LayerNormalization Mod ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceSumSquare Scatter ScatterElements Shrink Size Softsign ThresholdedRelu
    Trilu
"""
BARRACUDA_OPERATORS = ADDED_IN_BARRACUDA_3.union(_COMMON_OPERATORS.split(), ["MirrorPad"])
SENTIS_OPERATORS = ADDED_IN_BARRACUDA_3.union(_COMMON_OPERATORS.split(), _ADDED_IN_SENTIS.split())
INFERENCE_ENGINE_OPERATORS = SENTIS_OPERATORS | {"Mish"}

# The importer ignores these operator attributes and always uses these default values.
SENTIS_DEFAULTS: dict[str, dict[str, Any]] = {
    "AveragePool": {"ceil_mode": 0, "count_include_pad": 0},
    "MaxPool": {"ceil_mode": 0, "dilations": [1, 1], "storage_order": 0},
    "ConvTranspose": {"group": 1},
    "OneHot": {"axis": -1},
}
BARRACUDA_DEFAULTS: dict[str, dict[str, Any]] = SENTIS_DEFAULTS | {
    "ArgMax": {"select_last_index": 0},
    "Flatten": {"axis": 1},
    "Gemm": {"alpha": 1, "beta": 1},
    "LSTM": {"direction": b"forward", "input_forget": 0, "layout": 0, "clip": None},
}


def get_input_shapes(spec: BehaviorSpec, memory_size: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each model input by name, without the batch axis."""
    shapes = {f"obs_{index}": sensor.shape for index, sensor in enumerate(spec.sensors)}
    if spec.branches:
        shapes[MASK_INPUT] = (sum(spec.branches),)
    if memory_size:
        shapes[MEMORY_INPUT] = (1, memory_size)
    return shapes


def make_constants(spec: BehaviorSpec, memory_size: int) -> dict[str, np.ndarray]:
    """Return the float32 constant outputs that Unity reads when it loads a model."""
    values: dict[str, list] = {VERSION: [MODEL_VERSION], MEMORY_SIZE: [memory_size]}
    if spec.continuous:
        values[CONTINUOUS_SIZE] = [spec.continuous]
    if spec.branches:
        values[BRANCH_SIZES] = [spec.branches]
    return {name: np.array(value, np.float32) for name, value in values.items()}
