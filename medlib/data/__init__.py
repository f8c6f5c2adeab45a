"""Datasets as manifests, and the selection of their rows."""
