"""What a checkpoint call raises."""


class CheckpointError(RuntimeError, ValueError):
    """A checkpoint could not be saved or loaded. Every rank raises it, and training can go on."""


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the path."""
