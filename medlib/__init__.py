"""Studies of medical image learning. Start at `medlib.studies`."""

__version__ = "0.3.0"
