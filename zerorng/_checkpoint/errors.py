"""What a checkpoint call raises."""


class CheckpointError(RuntimeError, ValueError):
    """The error for a checkpoint that could not be saved or loaded. Every rank raises it, and training can go on."""


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """The error for a path that has no checkpoint."""
