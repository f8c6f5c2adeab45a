"""The tables behind the book. They are installed as `medlib.recorded`."""
