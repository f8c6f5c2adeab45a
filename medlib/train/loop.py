"""Fit a classifier, keep its best epoch on validation, and predict the test rows."""

import platform
import time
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import load_file

import medlib
from medlib import metrics
from medlib.files import sealing
from medlib.models.networks import build
from medlib.models.saved import SavedModel, blended, write_model, write_tensors
from medlib.spec import NUMERICS_VERSION, Blend, Job
from medlib.store import Record, Store
from medlib.train.checkpoint import Checkpoint
from medlib.train.learner import Learner
from medlib.train.turns import Work


def train(job: Job, device: torch.device) -> Work[tuple[dict[str, np.ndarray], Record]]:
    """Returns the validation and test logits, and the record.

    Where validation gives no score there is nothing to choose by, and the last epoch is kept.
    """
    start, learner = time.perf_counter(), Learner(job, device)
    try:
        return (yield from _fit(learner, start))
    finally:
        # Destroying a graph frees its stream's workspace, so do it before the stream is reused.
        learner.replayer.graphs.clear()


def _fit(learner: Learner, start: float) -> Work[tuple[dict[str, np.ndarray], Record]]:
    job, device = learner.job, learner.device
    store = Store(job.store) if job.store else None
    training, validation = learner.inputs(job.train, training=True), learner.inputs(job.validation)
    checkpoint = Checkpoint(store.checkpoint(job.key) if store else None, learner)
    so_far = checkpoint.resume()
    scored, offsets = job.validation.scored(), learner.objective.offsets_of(job.validation)
    learned, kept_logits = learner.model.learned_state(), None
    start -= so_far.seconds
    yield len(so_far.history) * (job.recipe.epoch_images or len(training))

    for epoch in range(len(so_far.history), job.recipe.epochs):
        loss = yield from learner.train_epoch(training, epoch)
        logits = score = None
        if not job.recipe.keeps_last or epoch + 1 == job.recipe.epochs:
            logits = yield from learner.predict(validation)
            answers = (logits + offsets)[scored], job.validation.targets[scored]
            score = metrics.score(job.recipe.validation_metric, *answers)
        earlier = (past["validation_score"] or 0 for past in so_far.history)
        if score is None or job.recipe.keeps_last or score > max(earlier, default=-1):
            so_far.kept_epoch, kept_logits = epoch + 1, logits
            so_far.kept_state = {name: value.clone() for name, value in learned.items()}
        so_far.history.append({"loss": loss, "validation_score": score})
        so_far.seconds = time.perf_counter() - start
        checkpoint.save_if_due(so_far)

    learner.model.load_learned(so_far.kept_state)
    if kept_logits is None:
        kept_logits = yield from learner.predict(validation)
    test_logits = yield from learner.predict(learner.inputs(job.test))
    if store and job.keep_weights:
        write_tensors(store.weights(job.key), so_far.kept_state, sealing)
    return {"validation": kept_logits, "test": test_logits}, Record(
        so_far.history,
        so_far.kept_epoch,
        time.perf_counter() - start,
        learner.model.sizes() | {"peak_bytes": learner.peak_bytes},
        _provenance(device, learner.product_type),
        learner.model.diagnostics(),
    )


def restore(device: torch.device, blend: Blend | None, *jobs: Job) -> SavedModel:
    """Finished runs as one model, from their backbones and the weights that the store kept."""
    members = [_restore(device, job) for job in jobs]
    return blended(members, blend) if blend else members[0]


def _restore(device: torch.device, job: Job) -> SavedModel:
    assert job.store
    spec, preprocessing = job.model, job.recipe.preprocessing
    # A specialist is shown only the view that it knows.
    preprocessing = replace(preprocessing, views=job.train.views or preprocessing.views)
    with torch.random.fork_rng(devices=[]):
        model = build(spec, len(job.classes), preprocessing.input_size, job.seed, device)
    model.load_learned(load_file(Store(job.store).weights(job.key)))
    names = [backbone.name for backbone in spec.backbones]
    facts = list(job.classes), job.train.targets.ndim == 2, preprocessing
    return SavedModel(model.eval(), *facts, spec.method, dict(spec.options), names)


def export(device: torch.device, folder: Path, blend: Blend | None, *jobs: Job) -> None:
    write_model(restore(device, blend, *jobs), folder)


def _provenance(device: torch.device, product_type: torch.dtype) -> dict[str, str]:
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    processor = f"{name} CPU ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "precision": str(product_type).removeprefix("torch."),
        "medlib": medlib.__version__,
        "numerics": str(NUMERICS_VERSION),
        "torch": str(torch.__version__),
        "timm": timm.__version__,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }
