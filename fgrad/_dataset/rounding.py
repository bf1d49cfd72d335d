"""How far two runs of one loss may differ, if they run on other devices or under other settings."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def tolerance(tensors: list[Tensor], is_low_precision: bool) -> float:
    """Relative, for a loss of these parameters under the settings of this moment."""
    if is_low_precision:
        return 0.1
    if all(tensor.dtype.to_real() == torch.float64 for tensor in tensors):
        return 1e-6
    return 0.03 if any(map(_drops_digits, {tensor.device for tensor in tensors})) else 1e-3


def _drops_digits(device: torch.device) -> bool:
    """Whether kernels round float32 operands, as to TF32. It is tried, as each backend has switches."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
        return True  # cuDNN does by default, for shapes of its own choosing
    value = 1 + 2**-12
    x = torch.full((32, 32), value, dtype=torch.float32, device=device)
    eye = torch.eye(32, dtype=torch.float32, device=device)
    results = x @ eye, F.conv1d(x[None], eye[..., None])[0]
    return bool((torch.stack(results) != value).any())


def are_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Each value relative to itself and to their typical size, since one alone may be all rounding."""
    if first.shape != second.shape:
        return False
    typical = float(first.abs().nan_to_num(0, 0, 0).mean()) if first.numel() else 0.0
    return torch.allclose(second.to(first), first, tolerance, tolerance * typical, equal_nan=True)
