"""Fit a classifier, keep its best epoch on validation, and predict the test rows."""

import copy
import platform
import time
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np
import timm
import torch
from safetensors.torch import load_file

import medlib
from medlib import metrics
from medlib.models.saved import save_model, write_tensors
from medlib.spec import NUMERICS_VERSION, Job
from medlib.store import Record, Store
from medlib.train.checkpoint import Checkpoint
from medlib.train.learner import Learner
from medlib.train.processor import fast_products


@fast_products()
def train(
    job: Job, device: torch.device, advance: Callable[[int], None] = lambda images: None
) -> tuple[dict[str, np.ndarray], Record]:
    """Returns the validation and test logits, and the record. `advance` is told of each batch.

    Where validation gives no score there is nothing to choose by, and the last epoch is kept.
    """
    start = time.perf_counter()
    store = Store(job.store) if job.store else None
    learner = Learner(job, device)
    training, validation = learner.inputs(job.train, training=True), learner.inputs(job.validation)
    checkpoint = Checkpoint(store.checkpoint(job.key) if store else None, learner)
    progress = checkpoint.resume()
    scored = job.validation.scored()
    start -= progress.seconds
    advance(len(progress.history) * len(training))

    for epoch in range(len(progress.history), job.recipe.epochs):
        loss = learner.train_epoch(training, epoch, advance)
        logits = learner.predict(validation)[scored]
        score = metrics.score(job.recipe.validation_metric, logits, job.validation.targets[scored])
        earlier = (past["validation_score"] or 0 for past in progress.history)
        if score is None or score > max(earlier, default=-1):
            progress.kept_epoch = epoch + 1
            progress.kept_state = copy.deepcopy(learner.model.learned_state())
        progress.history.append({"loss": loss, "validation_score": score})
        progress.seconds = time.perf_counter() - start
        checkpoint.save_if_due(progress)

    learner.model.load_learned(progress.kept_state)
    predictions = {"validation": learner.predict(validation)}
    predictions["test"] = learner.predict(learner.inputs(job.test))
    if store and job.keep_weights:
        write_tensors(store.weights(job.key), progress.kept_state)
    return predictions, Record(
        progress.history,
        progress.kept_epoch,
        time.perf_counter() - start,
        learner.model.sizes() | {"peak_bytes": learner.peak_bytes},
        _provenance(device),
        learner.model.diagnostics(),
    )


def export(job: Job, device: torch.device) -> None:
    """Save a finished run's model, from its backbones and the weights that the store kept."""
    assert job.store and job.model_folder
    model = Learner(job, device).model
    model.load_learned(load_file(Store(job.store).weights(job.key)))
    save_model(model, job, job.model_folder)


def _provenance(device: torch.device) -> dict[str, str]:
    processor = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "medlib": medlib.__version__,
        "numerics": str(NUMERICS_VERSION),
        "torch": str(torch.__version__),
        "timm": timm.__version__,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }
