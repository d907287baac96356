"""What both backends on PyTorch need to know about a GPU."""

from __future__ import annotations

import torch


def free_gpu_memory(device: torch.device) -> int:
    """In bytes, with what PyTorch has reserved and is not using."""
    try:
        free = torch.cuda.mem_get_info(device)[0]
    except RuntimeError:  # even asking takes memory, and another process may hold all of it, or the device itself
        return 0
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
