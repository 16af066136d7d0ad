"""Copies arrays to the learner's device without waiting for the kernels that are queued on it."""

import numpy as np
import torch
from torch import Tensor

# PyTorch never frees pinned memory. The driver stages a larger array in its own pinned buffers.
_MAX_PINNED_BYTES = 1 << 22


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` on `device`. float64 becomes float32, since MPS does not support it."""
    tensor = torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)
    if device.type == "cuda" and array.nbytes <= _MAX_PINNED_BYTES:
        tensor = tensor.pin_memory()
    # A non-blocking copy to MPS can read the array after it is freed.
    return tensor.to(device, non_blocking=device.type != "mps")


def upload_scalars(values: list[float], device: torch.device) -> Tensor:
    """Return `values` as a float32 vector on `device`."""
    return upload_array(np.array(values, np.float32), device)
