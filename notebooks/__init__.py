"""One notebook for each study. They are installed as `medlib.notebooks`."""
