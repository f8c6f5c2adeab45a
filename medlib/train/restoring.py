"""Finished runs as a model, from their backbones and the weights that the store kept."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from medlib.examples import Examples
from medlib.handover import Handover
from medlib.models.classifier import Classifier
from medlib.models.familiar import FEWEST_IMAGES, describe, telling_layers, with_features
from medlib.models.heat import each_under_heat
from medlib.models.inputs import prediction_batch
from medlib.models.networks import build
from medlib.models.saved import SavedModel, blended, write_model
from medlib.spec import Blend, Job
from medlib.store import Store
from medlib.train.batches import Images
from medlib.train.learner import Learner

# Of each split, enough to tell what is familiar.
MOST_DESCRIBED_IMAGES = 500


def restore(device: torch.device, blend: Blend | None, *jobs: Job) -> SavedModel:
    members = [_restore(device, job) for job in jobs]
    return blended(members, blend) if blend else members[0]


def export(
    device: torch.device, folder: Path, handover: Handover, blend: Blend | None, *jobs: Job
) -> None:
    write_model(replace(restore(device, blend, *jobs), handover=handover), folder)


def explain(
    device: torch.device, squares: np.ndarray, ks: Sequence[int], blend: Blend | None, *jobs: Job
) -> np.ndarray:
    return each_under_heat(restore(device, blend, *jobs), squares, ks)


@torch.no_grad()
def familiar(device: torch.device, job: Job) -> dict[str, np.ndarray]:
    """Empty where there are too few images to say what is usual."""
    if min(len(job.train), len(job.validation)) < FEWEST_IMAGES:
        return {}
    learner = Learner(replace(job, plain=True), device)
    _load_learned(learner.model.eval(), job)

    size = prediction_batch(job.recipe.preprocessing, device)

    def forward(images: Images, rows: Tensor) -> Tensor:
        return learner.forward(images.batch(rows))

    def passes(examples: Examples) -> list[Callable[[], Tensor]]:
        # Rows are in the order of their digests, so the first are a fair sample.
        rows = torch.arange(min(len(examples), MOST_DESCRIBED_IMAGES), device=device)
        images = learner.inputs(examples)
        return [partial(forward, images, batch) for batch in rows.split(size)]

    splits = passes(job.train), passes(job.validation)
    if not len(layers := telling_layers(learner.model, splits[0][0])):
        return {}
    found = ([with_features(learner.model, layers, run)[1] for run in runs] for runs in splits)
    return describe(*map(np.concatenate, found)) | {"layers": layers}


def _restore(device: torch.device, job: Job) -> SavedModel:
    spec, preprocessing = job.model, job.recipe.preprocessing
    # A specialist is shown only the view that it knows.
    preprocessing = replace(preprocessing, views=job.train.views or preprocessing.views)
    with torch.random.fork_rng(devices=[]):
        model = build(spec, len(job.classes), preprocessing.input_size, job.seed, device)
    _load_learned(model, job)
    names = [backbone.name for backbone in spec.backbones]
    facts = list(job.classes), job.train.targets.ndim == 2, preprocessing
    return SavedModel(model.eval(), *facts, spec.method, dict(spec.options), names)


def _load_learned(model: Classifier, job: Job) -> None:
    assert job.store
    model.load_learned(load_file(Store(job.store).weights(job.key)))
