"""Fit a classifier, keep its best epoch on validation, and predict the test rows."""

import platform
import time
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import timm
import torch

import medlib
from medlib import metrics
from medlib.files import sealing
from medlib.models.saved import write_tensors
from medlib.recipe import SelfTraining
from medlib.spec import NUMERICS_VERSION, Job
from medlib.store import Record, Store
from medlib.train import first_use
from medlib.train.checkpoint import Checkpoint
from medlib.train.filling import fill_cells
from medlib.train.learner import Learner
from medlib.train.turns import Work


def train(job: Job, device: torch.device) -> Work[tuple[dict[str, np.ndarray], Record]]:
    """Returns the validation and test logits, and the record.

    Where validation gives no score there is nothing to choose by, and the last epoch is kept.
    """
    job = first_use.checked(job, device) if device.type == "cuda" else job
    start, busy = time.perf_counter(), time.thread_time()
    if job.recipe.self_training:
        job = yield from _with_guessed_labels(job, job.recipe.self_training, device)
    with closing(Learner(job, device)) as learner:
        logits, record = yield from _fit(learner, start)
    # Unlike the clock, this leaves out waiting for a core. On a card, runs share their thread.
    if device.type == "cpu":
        record = replace(record, processor_seconds=time.thread_time() - busy)
    return logits, record


def _with_guessed_labels(job: Job, plan: SelfTraining, device: torch.device) -> Work[Job]:
    """The unlabelled images are among the training images' own pixels."""
    assert job.unlabelled is not None
    student = job
    for turn in range(plan.rounds):
        teacher = replace(student, key=f"{job.key}-{turn}", test=job.unlabelled, keep_weights=False)
        with closing(Learner(teacher, device)) as learner:
            logits, _ = yield from _fit(learner, time.perf_counter())
        chances = metrics.probabilities(logits["test"], multi_label=False)
        guessed = replace(job.unlabelled, targets=chances.argmax(axis=1))
        sure = np.flatnonzero(chances.max(axis=1) >= plan.confidence)
        student = replace(job, train=job.train.joined(guessed.take(sure)))
    return student


def _fit(learner: Learner, start: float) -> Work[tuple[dict[str, np.ndarray], Record]]:
    job = learner.job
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
    diagnostics = {}
    if job.recipe.filling:
        diagnostics = fill_cells(learner, job.recipe.filling, training, validation)
        so_far.kept_state, kept_logits = learned, None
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
        _provenance(learner),
        learner.model.diagnostics() | diagnostics,
    )


def _provenance(learner: Learner) -> dict[str, str]:
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    where = {"hardware": f"{name} CPU ({torch.backends.cpu.get_cpu_capability()})"}
    if learner.device.type == "cuda":
        where = {"hardware": torch.cuda.get_device_name(learner.device), "steps": learner.way}
    return where | {
        "precision": str(learner.product_type).removeprefix("torch."),
        "medlib": medlib.__version__,
        "numerics": str(NUMERICS_VERSION),
        "torch": str(torch.__version__),
        "timm": timm.__version__,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }
