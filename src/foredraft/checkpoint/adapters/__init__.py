"""LoRA adapters in the format that the peft library writes, merged into their base model as it is read."""

from foredraft.checkpoint.adapters.adapted import AdaptedCheckpoint
from foredraft.checkpoint.adapters.adapter import Adapter

__all__ = ["AdaptedCheckpoint", "Adapter"]
