"""The errors that reach users. None is a TensorFlow error, so none makes a session roll back."""


class CheckpointError(Exception):
    """A checkpoint could not be saved, found or restored. The message gives cause and remedy."""


class WriterConflictError(CheckpointError):
    """Another job has taken over the `model_dir`, so this one must stop writing."""


class SettingError(CheckpointError, ValueError):
    """A setting or path that cannot work. Public as its two bases."""
