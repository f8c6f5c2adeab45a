"""Check the GPU path against float32, and time it: `python -m benchmarks.gpu`.

It needs no network, no dataset, and no package but torch, torchvision, timm and what they install.
The weights are random and the images invented. It ends with a report to send with any issue, and
exits with 1 if a check fails.
"""

import argparse
import importlib.util
import json
import platform
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import medlib
from benchmarks import invented, plain_loop
from medlib.models.backbones import find_backbone
from medlib.models.methods import METHODS
from medlib.models.vit_files import find_vit
from medlib.recipe import Augmentation, Cosine, Preprocessing, Recipe
from medlib.spec import Job, ModelSpec, Run
from medlib.store import Store
from medlib.sweep.local import SMALL_RUNS_PER_GPU, run_missing
from medlib.train import cards, loop, processor
from medlib.train.turns import finish

# Of the logits' size. Training magnifies rounding, so the compared runs are short and slow.
FLOAT32_TOLERANCE, MIXED_TOLERANCE = 0.02, 0.05
LEARNING_TOLERANCE, ACCURACY_TOLERANCE = 0.1, 0.05
SLOW = 1e-5
TINY_RESNET = {"channels": (16, 16, 16, 16), "layers": (1, 1, 1, 1)}
TINY_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}


class Bench:
    def __init__(self, folder: Path, device: str, miniature: bool) -> None:
        self.folder, self.device, self.miniature = folder, device, miniature
        self.store = Store(folder / "store")
        self.checks: dict[str, bool] = {}
        self.timings: list[str] = []
        self.ways: list[str] = []
        resnet = invented.write_backbone(
            folder / "resnet", "resnet18", **TINY_RESNET if miniature else {}
        )
        vit = invented.write_backbone(
            folder / "vit", "vit_base_patch16_224", **TINY_VIT if miniature else {}
        )
        self.resnet, self.vit = find_backbone(str(resnet)), find_vit(str(vit), self.store)
        self.side = 32 if miniature else 224
        self.methods = [m for m in METHODS if m != "lora" or importlib.util.find_spec("peft")]

    def method_run(self, method: str, rows: object, seed: int = 0, **recipe: object) -> Run:
        facts = METHODS[method]
        backbones = (
            self.vit,
            *{"medical": [self.vit], "side": [self.resnet], None: []}[facts.second],
        )
        usual = Recipe(
            Preprocessing(self.side, "pad", False, 0),
            augmentation=Augmentation(),
            cached_copies=4 if facts.cached else None,
            schedule=Cosine(),
            batch_size=64,
        )
        model = ModelSpec(backbones, method, tuple(facts.defaults().items()))
        return Run(rows, model, replace(usual, **recipe), seed)

    def logits(
        self, runs: Sequence[Run], on: str = "", plain: bool = False, **recipe: object
    ) -> list:
        """Of the last epoch, since two epochs that tie could otherwise be chosen differently."""

        def job(run: Run) -> Job:
            made = replace(run, recipe=replace(run.recipe, **recipe)).job(
                self.store.root, plain=plain
            )
            return replace(
                made, validation=made.validation.take(np.arange(0)), key=str(time.time())
            )

        device = torch.device(on or self.device)
        outcomes = finish([loop.train(job(run), device) for run in runs], device)
        self.ways = [record.provenance.get("steps", "plain") for _, record in outcomes]
        return [made["test"] for made, _ in outcomes]

    def note(self, what: str, is_right: bool) -> None:
        self.checks[what] = is_right
        print(f"{'ok' if is_right else 'FAILED':7}{what}", flush=True)

    def check(self, name: str, found: list, expected: list, tolerance: float) -> None:
        error = np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)
        self.note(f"{name}: off by {error:.1e}", bool(error <= tolerance))

    def check_way(self, name: str, ways: list[str], way: str) -> None:
        """A run whose fast way is wrong trains plainly, and would pass every other check."""
        if self.device.startswith("cuda"):
            count = sum(way in taken for taken in ways)
            self.note(f"{name}: {count} of {len(ways)} runs {way}", 0 < count == len(ways))

    def check_learning(self, name: str, runs: list[Run]) -> list:
        """What training adds to the logits, together and replayed against alone and plainly.

        The logits themselves would hardly show a step that did nothing. Returns the plain ones.
        """
        exact = {"precision": "float32"}
        before, plain = (
            [self.logits([run], plain=True, **exact, **changes)[0] for run in runs]
            for changes in ({"learning_rate": 0.0}, {})
        )
        found = self.logits(runs, **exact)
        self.check(name, np.subtract(found, before), np.subtract(plain, before), LEARNING_TOLERANCE)
        return plain

    def check_resnet(self) -> None:
        rows = invented.bands(self.folder, 28, (300, 8, 256))
        recipe = Recipe(shift_fraction=0.1, learning_rate=SLOW, epochs=4, precision="float32")
        runs = [Run(rows, ModelSpec((self.resnet,)), recipe, seed) for seed in range(4)]
        exact = self.check_learning("four graphs at once", runs)
        self.check_way("float32", self.ways, "replayed")
        self.check(
            "float32 against the CPU", exact[:1], self.logits(runs[:1], "cpu"), FLOAT32_TOLERANCE
        )
        self.check("mixed precision", self.logits(runs, precision="mixed"), exact, MIXED_TOLERANCE)
        self.check_way("mixed precision", self.ways, "replayed")

    def check_precision(self, name: str, run: Run) -> None:
        """Without dropout, whose masks may depend on the type, and alone move logits by a tenth."""
        with mock.patch.object(torch.nn.Dropout, "forward", torch.nn.Identity.forward):
            mixed, exact = self.logits([run]), self.logits([run], plain=True, precision="float32")
        self.check(f"{name}, mixed precision", mixed, exact, MIXED_TOLERANCE)

    def check_methods(self) -> None:
        rows = invented.bands(self.folder, self.side, (16, 4, 16))
        for method in self.methods:
            run = self.method_run(method, rows, batch_size=8, epochs=2, learning_rate=SLOW)
            self.check_learning(method, [run])
            self.check_precision(method, run)
            if method == "adapter" and not self.miniature:
                usual, processor.COMPILED_FROM_PIXELS = processor.COMPILED_FROM_PIXELS, 0
                self.check_learning("adapter, compiled", [run])
                self.check_way("adapter", self.ways, "compiled")
                processor.COMPILED_FROM_PIXELS = usual

    def check_first_uses(self) -> None:
        """A model that fails this trains plainly, so it would agree with the plain way above."""
        for path in sorted(self.store.folder("checks").glob("*.json")):
            outcome = json.loads(path.read_text())
            self.note(
                f"{outcome['of']} on first use: {outcome['fault'] or 'agrees'}",
                not outcome["fault"],
            )

    def sweep_seconds(self, runs: list[Run], together: int) -> float:
        """As a study runs them, with the worker's start."""
        start = time.perf_counter()
        outcome = run_missing(runs, self.store, [self.device] * together)
        for problem in {*outcome.failures.values(), *outcome.first_failures}:
            self.note(f"a run failed: {problem}", False)
        return time.perf_counter() - start

    def time_sweep(self) -> None:
        # The MedMNIST study's average run.
        rows = invented.bands(
            self.folder, 28, (200, 40, 40) if self.miniature else (17000, 3200, 23000)
        )
        model, count = ModelSpec((self.resnet,)), 3 if self.miniature else 40
        recipe = Recipe(epochs=6, batch_size=16, learning_rate=0.01) if self.miniature else Recipe()
        runs = [Run(rows, model, recipe, seed) for seed in range(count)]
        rate = count * runs[0].image_passes / self.sweep_seconds(runs, SMALL_RUNS_PER_GPU)
        predicted, seconds, _ = plain_loop.train(runs[0].job(), self.device)
        plain = runs[0].image_passes / seconds
        self.timings.append(
            f"Sweep: {rate:,.0f} images a second, plain loop {plain:,.0f}, {rate / plain:.1f}x"
        )
        records = filter(None, (self.store.record(run.key) for run in runs))
        self.check_way("sweep", [one.provenance.get("steps", "") for one in records], "replayed")
        if self.store.record(runs[0].key):
            both = self.store.predicted(runs[0].key), predicted
            accuracies = ([np.mean(p == rows.test.examples().targets)] for p in both)
            self.check("accuracy against the plain loop", *accuracies, ACCURACY_TOLERANCE)

    def time_table(self) -> None:
        """The plain code trains one of each method's six runs, which are all equally long."""
        rows = invented.bands(
            self.folder, self.side, (8, 4, 4) if self.miniature else (512, 64, 128)
        )
        searches = [
            [
                self.method_run(method, rows, seed, epochs=3, learning_rate=rate)
                for seed in range(1 if self.miniature else 3)
                for rate in METHODS[method].rates
            ]
            for method in self.methods
        ]
        ours = self.sweep_seconds([run for search in searches for run in search], 1)
        is_16 = processor.product_type("mixed", torch.device(self.device)) == torch.bfloat16
        plain = sum(len(s) * plain_loop.train(s[0].job(), self.device, is_16)[1] for s in searches)
        self.timings.append(
            f"Table of methods: {ours:.0f} s, plain {'bfloat16' if is_16 else 'float32'} "
            f"{plain:.0f} s, {plain / ours:.2f}x"
        )

    def report(self) -> str:
        device = torch.device(self.device)
        where = cards.describe(device) if device.type == "cuda" else "a CPU"
        mixed = processor.product_type("mixed", device)
        failures = [f"FAILED {what}" for what, is_right in self.checks.items() if not is_right]
        lines = [
            f"medlib {medlib.__version__} on {where}",
            f"{platform.system()}, Python {platform.python_version()}, mixed precision in {mixed}",
            f"{len(self.checks) - len(failures)} of {len(self.checks)} checks passed",
        ]
        return "\n".join([*lines, *failures, *self.timings])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--miniature", action="store_true", help="tiny networks, to test this file")
    arguments = parser.parse_args()
    card = torch.device(arguments.device)
    if card.type == "cuda" and (fault := cards.fault(card)):
        sys.exit(f"{card} runs no kernel: {fault}.")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), arguments.device, arguments.miniature)
        with processor.at_full_speed(card):
            bench.check_resnet()
            bench.check_methods()
        torch.cuda.empty_cache()
        torch.backends.cudnn.allow_tf32 = True  # torch's default, for the plain loop
        bench.time_sweep()
        bench.time_table()
        bench.check_first_uses()
    print(f"\n--- Report ---\n{bench.report()}")
    sys.exit(not all(bench.checks.values()))
