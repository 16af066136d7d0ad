"""Lists the devices, precisions and thread counts with which a network can learn."""

import math
from dataclasses import dataclass, replace

import torch

from unity_ppo.algorithms.cuda_graph import GraphCaptureFunction, capture_cuda_graph
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.run import TorchSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.errors import InputError

# The thresholds count multiplications in one hidden layer for one minibatch of vectors. Below the
# first, oneDNN, bfloat16 and threads cost more than they save. Above the second, which is the
# default network's count, they are normally faster. From the third, the first two always are.
_MEDIUM_LAYER_THRESHOLD = 1 << 22
_LARGE_LAYER_THRESHOLD = 1 << 24
_HUGE_LAYER_THRESHOLD = 1 << 30
_MAX_DEFAULT_THREAD_COUNT = 8


@dataclass
class DeviceConfig:
    """The device, precision and PyTorch backend settings of a learner."""

    device: torch.device
    dtype: torch.dtype
    """The hidden layers' dtype, if a probe batch is accurate in it. Other layers use float32."""
    thread_count: int
    capture_graph: GraphCaptureFunction | None = None
    use_one_dnn: bool = False
    """Whether float32 matmuls use oneDNN, which is up to twice as fast as MKL on AMD CPUs."""

    def configure_torch(self) -> None:
        torch.set_num_threads(self.thread_count)
        torch.set_float32_matmul_precision("medium" if self.use_one_dnn else "highest")
        # By default, cuDNN rounds the float32 of convolutions and LSTMs to 10 bits.
        torch.backends.cudnn.allow_tf32 = False

    def __str__(self) -> str:
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}"


def select_device(name: str | None) -> torch.device:
    """Return the device `name` (default: CUDA if available). Raise InputError if it fails."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and not torch.cuda.is_available():
            cause = "detects no GPU" if torch.version.cuda else "was built without CUDA"
            raise RuntimeError(f"PyTorch {torch.__version__} {cause}")
        torch.zeros(1, device=device).item()
    # PyTorch reports a backend that was not compiled in with any of these exception types.
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        message = f"Cannot learn on the device `{name or 'cuda'}`: {reason}."
        raise InputError(f"{message} Use --torch-device cpu.") from None
    return device


def select_device_config(
    torch_settings: TorchSettings,
    settings: BehaviorSettings,
    spec: BehaviorSpec,
    core_count: int = 1,
) -> DeviceConfig:
    """Return the configuration that is normally the fastest, without a measurement."""
    device = select_device(torch_settings.device)
    return list_device_configs(device, torch_settings, settings, spec, core_count)[0]


def list_device_configs(
    device: torch.device,
    torch_settings: TorchSettings,
    settings: BehaviorSettings,
    spec: BehaviorSpec,
    core_count: int,
) -> list[DeviceConfig]:
    """Return the precisions and backends that can be the fastest on `device`, default first."""
    multiply_count = _count_multiplications(settings, spec)
    is_large, is_cpu = multiply_count > _LARGE_LAYER_THRESHOLD, device.type == "cpu"
    default_count = min(core_count, _MAX_DEFAULT_THREAD_COUNT) if is_large and is_cpu else 1
    capture_graph = capture_cuda_graph if device.type == "cuda" else None
    config = DeviceConfig(
        device, torch.float32, torch_settings.threads or default_count, capture_graph
    )
    # oneDNN compiles and caches kernels for each minibatch size, so sizes must not vary.
    has_varying_sizes = settings.is_single_step or (
        settings.network_settings.memory and settings.trainer_type not in ("ppo", "poca")
    )
    if multiply_count < _MEDIUM_LAYER_THRESHOLD or (
        is_cpu and has_varying_sizes and spec.has_only_vectors
    ):
        return [config]
    configs = [config]
    if is_cpu and _has_exact_one_dnn(device):
        configs.insert(0, replace(config, use_one_dnn=True))
    can_reduce = torch_settings.precision == "auto" and not settings.network_settings.encoder
    if can_reduce and _has_bfloat16(device):
        configs.insert(0 if is_large else len(configs), replace(configs[0], dtype=torch.bfloat16))
    return configs[:1] if _HUGE_LAYER_THRESHOLD <= multiply_count < math.inf else configs


def list_thread_counts(
    settings: BehaviorSettings, spec: BehaviorSpec, core_count: int
) -> list[int]:
    """Return the ascending thread counts up to `core_count` that can be the fastest on the CPU."""
    if _count_multiplications(settings, spec) < _MEDIUM_LAYER_THRESHOLD:
        return [1]
    return sorted({core_count, *(1 << power for power in range(core_count.bit_length()))})


def _count_multiplications(settings: BehaviorSettings, spec: BehaviorSpec) -> float:
    """Return the count for the largest hidden layer, or infinity with images or entities."""
    widths = settings.network_settings.layer_widths
    weight_count = max(max(widths) ** 2, spec.vector_size * widths[0])
    return settings.hyperparameters.batch_size * weight_count if spec.has_only_vectors else math.inf


def _has_exact_one_dnn(device: torch.device) -> bool:
    """Return whether "medium" matmul precision, which enables oneDNN, is exact on this CPU."""
    # With AMX, oneDNN rounds to bfloat16 at some sizes only, so one matmul cannot detect it.
    if not _has_bfloat16(device) or torch.cpu._is_amx_tile_supported():
        return False
    values = torch.linspace(1, 2, 128 * 128).reshape(128, 128)
    torch.set_float32_matmul_precision("medium")
    is_exact = (values @ torch.eye(128)).equal(values)
    torch.set_float32_matmul_precision("highest")
    return is_exact


def _has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not getattr(torch.cpu, "_is_avx512_bf16_supported", bool)():
        return False
    # This is false if the environment variable ONEDNN_MAX_CPU_ISA excludes AVX-512.
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()
