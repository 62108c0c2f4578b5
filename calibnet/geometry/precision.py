"""Matrix products that keep float32 precision whatever the caller has configured.

TF32 and bfloat16 products round their operands to 11 and 8 bits, which moves a point at 50 m by
centimetres. Changing torch's global flags would affect other threads and miss the backward pass.
"""

from typing import Any

import torch
from torch import Tensor


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, computed in float64 if torch might round float32 operands."""
    if left.dtype == torch.float32 and _may_round_operands(left):
        return (left.double() @ right.double()).float()
    return left @ right


def _may_round_operands(operand: Tensor) -> bool:
    if not operand.is_cpu or torch.is_autocast_enabled("cpu"):
        return True
    cpu_backend: Any = torch.backends.mkldnn
    return cpu_backend.matmul.fp32_precision not in ("none", "ieee")
