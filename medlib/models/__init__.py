"""Pretrained backbones, and the classifiers built on them."""

import warnings

# huggingface_hub asks tqdm for a notebook widget. The plain bar that it gets instead will do.
warnings.filterwarnings("ignore", "IProgress not found")
