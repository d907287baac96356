"""The files that users bring and keep: records of prompts, and the journals that let a run resume."""
