"""The one training loop. It needs nothing that a bare GPU node lacks."""
