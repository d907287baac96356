"""Finding, downloading and reading checkpoints. Nothing here unpickles a file or runs a checkpoint's code."""

from foredraft.checkpoint.config import Config
from foredraft.checkpoint.dtypes import DType, to_float32
from foredraft.checkpoint.opening import open_checkpoint
from foredraft.checkpoint.protocols import Checkpoint, Weights

__all__ = ["Checkpoint", "Config", "DType", "Weights", "open_checkpoint", "to_float32"]
