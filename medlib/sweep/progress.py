"""The sweep's progress bar."""

import contextlib
import sys
import threading
from collections.abc import Iterable

from tqdm import tqdm

from medlib.spec import Run


class Progress(contextlib.AbstractContextManager):
    """One plain-text bar for the whole sweep. It counts images, since runs differ in length."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self.left = {run.key: run.effort for run in runs}
        self.run_count = len(self.left)
        self.guard = threading.Lock()
        self.bar = tqdm(
            total=sum(self.left.values()),
            desc=self._description(),
            bar_format="{desc} {percentage:3.0f}%|{bar:20}| {elapsed} spent, {remaining} left",
            smoothing=0,
            miniters=0,
            # A notebook or a log keeps every update.
            mininterval=0.5 if sys.stderr.isatty() else 10,
        )

    def expect(self, runs: Iterable[Run]) -> None:
        """These are what is left, now that the plan has changed."""
        done = self.run_count - len(self.left)
        self.left = {run.key: run.effort for run in runs}
        self.run_count = done + len(self.left)
        self.bar.total = self.bar.n + sum(self.left.values())

    def advance(self, run: Run, images: int) -> None:
        with self.guard:
            effort = min(images * run.image_effort, self.left[run.key])
            self.left[run.key] -= effort
            self.bar.update(min(effort, self.bar.total - self.bar.n))

    def finish(self, run: Run) -> None:
        with self.guard:
            self.bar.total = max(self.bar.total - self.left.pop(run.key), self.bar.n)
            if not self.left:
                self.bar.total = self.bar.n
            self.bar.set_description_str(self._description(), refresh=False)

    def __exit__(self, *exception: object) -> None:
        self.bar.close()

    def _description(self) -> str:
        return f"{self.run_count - len(self.left):,}/{self.run_count:,} trainings"
