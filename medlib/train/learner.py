"""A model with its optimiser, its loss and its sources of randomness."""

import math
import random
import sys
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from medlib import metrics
from medlib.errors import Diverged
from medlib.examples import Examples
from medlib.models.inputs import prediction_batch
from medlib.models.methods import BUILT
from medlib.models.methods.filled import Filled
from medlib.models.networks import build
from medlib.spec import PREDICTED_EFFORT, Job
from medlib.train import graphs
from medlib.train.batches import Images, draw
from medlib.train.features import Features
from medlib.train.objective import Objective
from medlib.train.processor import compile_pays, is_out_of_memory, product_type
from medlib.train.turns import Work, wait_for

DIVERGENCE = "diverged: {}. Try a lower learning rate."
# Cached features are small, so many more of them than of images can be predicted at once.
CACHED_PREDICTION_VALUES = 2**20
# In float16, small gradients would round to zero. A step whose gradients overflow is skipped, and
# torch's own first scale overflows for as many steps as a small run has.
FIRST_LOSS_SCALE = 2.0**11


class Learner:
    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.recipe, self.device = job, job.recipe, device
        side = self.recipe.preprocessing.input_size
        if job.has_own_code:
            random.seed(job.seed)
            np.random.seed(job.seed)
        self.model = build(job.model, len(job.classes), side, job.seed, device)
        self.product_type = product_type(self.recipe.precision, device)
        cached = self.recipe.cached_copies
        self.forward = self._in_precision(self.model.from_prefix if cached else self.model)
        self.is_compiled = compile_pays(job, device)
        if self.is_compiled:
            self.model.compile_blocks()
        self.trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self._groups(),
            weight_decay=self.recipe.weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )
        is_scaled = self.product_type == torch.float16
        self.scaler = torch.GradScaler(device.type, FIRST_LOSS_SCALE, enabled=is_scaled)
        self.objective = Objective(job).to(device)
        self.generator = torch.Generator().manual_seed(job.seed)
        self.loss_sum = torch.zeros((), device=device)
        self.piece_size, self.peak_bytes = sys.maxsize, 0
        self.replayer = graphs.Replayer(device)

    def inputs(self, examples: Examples, training: bool = False) -> Images:
        images = self._as_stored(examples, training)
        if self.recipe.centred and isinstance(images, Features):
            images.centres = self._domain_means
        return images

    @cached_property
    def _domain_means(self) -> Tensor:
        """(domains, width). A domain with no image to tell it by has the mean of all."""
        job = self.job
        known = job.train if job.unlabelled is None else job.train.joined(job.unlabelled)
        features = self._as_stored(known, False).whole()
        count = 1 + max(part.domains.max(initial=0) for part in (known, job.validation, job.test))
        members = (torch.tensor(known.domains == d, device=self.device) for d in range(count))
        return torch.stack([(features[m] if m.any() else features).mean(dim=0) for m in members])

    def _as_stored(self, examples: Examples, training: bool) -> Images:
        if not (copies := self.recipe.cached_copies):
            return Images(examples, self.recipe, self.device)
        prefix = self._in_precision(self.model.prefix)
        name = f"{BUILT[self.job.model.method].cached} in {self.product_type}"
        return Features(examples, self.job, prefix, name, copies if training else 1, self.device)

    def batches(self, epoch: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each step's rows, random draws and learning rate, all sent to the device at once."""
        recipe, rows = self.recipe, self.objective.draw_epoch(epoch, self.generator)
        augmented = recipe.augmentation or recipe.shift_fraction
        draws = draw(len(rows), self.generator if augmented else torch.Generator())
        steps = recipe.steps(len(rows))
        times = (epoch + (step + 0.5) / steps for step in range(steps))
        factors = [recipe.schedule.rate_factor(time, recipe.epochs) for time in times]
        return zip(
            rows.to(self.device).tensor_split(steps),
            draws.to(self.device).tensor_split(steps),
            recipe.learning_rate * torch.tensor(factors, device=self.device),
            strict=True,
        )

    def train_epoch(self, images: Images, epoch: int) -> Work[float]:
        """Returns the mean loss."""
        self.model.train()
        self.loss_sum.zero_()
        batches = list(self.batches(epoch))
        for rows, draws, rate in batches:
            self.step(images, rows, draws, rate)
            yield len(rows)
        yield from wait_for(self.device)
        if not math.isfinite(loss := self.loss_sum.item() / len(batches)):
            raise Diverged(DIVERGENCE.format(f"loss {loss} in epoch {epoch + 1}"))
        return loss

    def step(self, images: Images, rows: Tensor, draws: Tensor, rate: Tensor) -> None:
        if not self.job.is_plain and images.resident and graphs.pay(self.device, self.peak_bytes):
            self.replayer.call(lambda *batch: self._step(images, *batch), rows, draws, rate)
        else:
            self._step(images, rows, draws, rate)

    def predict(self, images: Images) -> Work[np.ndarray]:
        """Logits (images, classes). A slice gets its volume's."""
        if not len(images):
            return np.empty((0, len(self.job.classes)), np.float32)
        self.model.eval()
        size, outputs = prediction_batch(self.recipe.preprocessing, self.device), []
        if isinstance(images, Features) and images.held is not None:
            size = max(size, CACHED_PREDICTION_VALUES // images.held[0, 0].numel())
        for rows in torch.arange(len(images), device=self.device).split(size):
            with torch.no_grad():
                outputs.append(self._answers(images, rows))
            yield round(PREDICTED_EFFORT * len(rows))
        yield from wait_for(self.device)
        logits, volumes = torch.cat(outputs).cpu().numpy(), images.examples.volumes
        if not np.isfinite(logits).all():
            raise Diverged(DIVERGENCE.format("its outputs are not finite"))
        return logits if volumes is None else metrics.by_volume(logits, volumes)

    @property
    def way(self) -> str:
        """How its steps have been taken."""
        ways = {"compiled": self.is_compiled, "replayed": self.replayer.graphs}
        return " and ".join(name for name, is_so in ways.items() if is_so) or "plain"

    def close(self) -> None:
        """Destroying a graph frees its stream's workspace, so do it before the stream is reused."""
        self.replayer.graphs.clear()

    def _answers(self, images: Images, rows: Tensor) -> Tensor:
        if isinstance(self.model, Filled):
            return self.model.in_domains(images.batch(rows), images.domains[rows])
        return self.forward(images.batch(rows))

    def _groups(self) -> list[dict]:
        """The optimiser's. `speed` multiplies the learning rate."""
        recipe, undecayed = self.recipe, self.model.undecayed()
        speed = max(recipe.head_rate / recipe.learning_rate, 1) if recipe.head_rate else 1
        head = list(self.model.new_head().parameters()) if speed > 1 else []
        apart = {id(weight) for weight in undecayed + head}
        groups: list[dict] = [
            {"params": [weight for weight in self.trainable if id(weight) not in apart]},
            {"params": undecayed, "weight_decay": 0},
            {"params": head, "speed": speed},
        ]
        return [{"speed": 1} | group for group in groups if group["params"]]

    def _step(self, images: Images, rows: Tensor, draws: Tensor, rate: Tensor) -> None:
        """It reads nothing back from the device, so that it can be recorded as a CUDA graph."""
        shares = self.objective.shares(rows)
        while (losses := self._backpropagate(images, rows, draws, shares)) is None:
            self._halve_pieces(min(len(rows), self.piece_size))
        for group in self.optimizer.param_groups:
            group["lr"] = rate if group["speed"] == 1 else rate * group["speed"]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.objective.observe(rows, losses)
        self.loss_sum += losses @ shares

    def _backpropagate(
        self, images: Images, rows: Tensor, draws: Tensor, shares: Tensor
    ) -> Tensor | None:
        """Add up the batch's gradients a piece at a time. None if memory ran out."""
        self.optimizer.zero_grad()
        losses = []
        try:
            for at in range(0, len(rows), self.piece_size):
                piece = slice(at, at + self.piece_size)
                inputs = images.batch(rows[piece], draws[piece])
                logits = self.forward(inputs) if self.peak_bytes else self._forward_measured(inputs)
                losses.append(self.objective.losses(logits, rows[piece]))
                self.scaler.scale(losses[-1] @ shares[piece]).backward()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None
        return torch.cat(losses).detach()

    def _halve_pieces(self, too_many: int) -> None:
        # Batch normalisation would see the pieces, and the run would no longer be its recipe's.
        norms = nn.BatchNorm1d | nn.BatchNorm2d
        if too_many == 1 or any(isinstance(m, norms) for m in self.model.modules()):
            raise torch.OutOfMemoryError("Lower batch_size, image_size or workers.")
        self.piece_size = math.ceil(too_many / 2)
        torch.cuda.empty_cache()  # for the libraries that allocate outside it

    def _in_precision(self, part: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        mixed = self.product_type != torch.float32
        dtype, kind = self.product_type if mixed else None, self.device.type

        def run(inputs: Tensor) -> Tensor:
            with torch.autocast(kind, dtype, mixed, cache_enabled=False):
                return part(inputs).float()

        return run

    def _forward_measured(self, inputs: Tensor) -> Tensor:
        """Count the tensors alive at a step's peak: weights, activations, gradients and moments."""
        sizes: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            logits = self.forward(inputs)
        for weight in self.model.parameters():
            note(weight)
        self.peak_bytes = sum(sizes.values()) + 3 * sum(w.nbytes for w in self.trainable)
        return logits
