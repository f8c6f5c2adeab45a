"""Pretrained backbones, and the classifiers built on them."""
