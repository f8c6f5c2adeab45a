"""Hand the missing runs to workers, and store each result as it comes."""

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

from filelock import Timeout

from medlib.errors import RunError
from medlib.models.backbones import CONFIG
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
    runs: Iterable[Run], store: Store, devices: list[str], keep_models: bool = False
) -> Outcome:
    """Train each distinct run that is not stored. A failure does not stop the others."""
    return _Sweep(runs, store, keep_models).run(devices)


class _Sweep:
    def __init__(self, runs: Iterable[Run], store: Store, keep_models: bool) -> None:
        self.store, self.keep_models = store, keep_models
        missing = [run for run in {run.key: run for run in runs}.values() if not self.is_done(run)]
        # Longest first, so that no core idles through one long run at the end.
        self.waiting = deque(sorted(missing, key=lambda run: -run.image_passes))
        self.outcome = Outcome()
        self.stopping = threading.Event()

    def is_done(self, run: Run) -> bool:
        if self.keep_models and not (self.store.model_folder(run.key) / CONFIG).exists():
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
        job = run.job(self.store.model_folder(run.key) if self.keep_models else None)
        try:
            logits, record = worker.ask("train", job, lambda images: progress.advance(run, images))
        except RunError as error:
            self.outcome.failures[run.key] = str(error)
        else:
            self.store.save(run.key, logits, record)
            self.outcome.trained.add(run.key)
