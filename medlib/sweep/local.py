"""Hand the missing runs to workers, and store each result as it comes."""

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout

from medlib.errors import RunError
from medlib.spec import Run
from medlib.store import Store
from medlib.sweep.pool import Worker
from medlib.sweep.progress import Progress

CLAIM_WAIT_SECONDS = 0.02


@dataclass
class Outcome:
    """The keys that one call trained, and why each of its failed runs failed."""

    trained: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)


def run_missing(
    runs: Iterable[Run], store: Store, devices: list[str], keep_weights: bool = False
) -> Outcome:
    """Train each distinct run that is not stored. A failure does not stop the others."""
    return _Sweep(runs, store, keep_weights, needs_weights=False).run(devices)


def export_model(run: Run, store: Store, devices: list[str], folder: Path) -> None:
    """Save a run's model in `folder`. If the store did not keep its weights, train it again."""
    if failures := _Sweep([run], store, True, needs_weights=True).run(devices).failures:
        raise RunError(f"The model to save {failures[run.key]}")
    with Worker("cpu") as worker:
        worker.ask("export", run.job(store.root, model_folder=folder))


class _Sweep:
    def __init__(
        self, runs: Iterable[Run], store: Store, keep_weights: bool, needs_weights: bool
    ) -> None:
        self.store, self.keep_weights, self.needs_weights = store, keep_weights, needs_weights
        missing = [run for run in {run.key: run for run in runs}.values() if not self.is_done(run)]
        # Longest first, so that no core idles through one long run at the end.
        self.waiting = deque(sorted(missing, key=lambda run: -run.effort))
        self.outcome = Outcome()
        self.stopping = threading.Event()

    def is_done(self, run: Run) -> bool:
        if self.needs_weights and not self.store.weights(run.key).exists():
            return False
        return self.store.record(run.key) is not None

    def run(self, devices: list[str]) -> Outcome:
        if not self.waiting:
            return self.outcome
        workers = [Worker(device) for device in devices[: len(self.waiting)]]
        with Progress(self.waiting) as progress, ThreadPoolExecutor(len(workers)) as threads:
            try:
                for served in as_completed(
                    threads.submit(self.serve, w, progress) for w in workers
                ):
                    served.result()
            finally:
                self.stopping.set()
                for worker in workers:
                    worker.interrupt()
        return self.outcome

    def serve(self, worker: Worker, progress: Progress) -> None:
        with worker:
            while not self.stopping.is_set():
                try:
                    run = self.waiting.popleft()
                except IndexError:
                    return
                try:
                    with self.store.lock(run.key).acquire(timeout=CLAIM_WAIT_SECONDS):
                        if not self.is_done(run):
                            self.train(run, worker, progress)
                    progress.finish(run)
                except Timeout:
                    # Another process has it. Come back last, in case that process dies.
                    self.waiting.append(run)

    def train(self, run: Run, worker: Worker, progress: Progress) -> None:
        job = run.job(self.store.root, keep_weights=self.keep_weights)
        try:
            logits, record = worker.ask("train", job, lambda images: progress.advance(run, images))
        except RunError as error:
            self.outcome.failures[run.key] = str(error)
        else:
            self.store.save(run.key, logits, record)
            self.outcome.trained.add(run.key)
