"""How a model is trained: its images' preparation, the schedule, and changes to the loss."""

import math
from dataclasses import dataclass
from typing import Literal

from medlib.own_code import OwnCode

# Batch normalisation cannot train on one image.
SMALLEST_BATCH = 2
# How many fixed copies of each image a frozen prefix caches, if images are augmented.
CACHED_COPIES = 4


@dataclass(frozen=True)
class Preprocessing:
    """Images are made square at `image_size`, scaled to [0, 1] and enlarged to `input_size`."""

    image_size: int = 28
    fit: Literal["stretch", "crop", "pad"] = "stretch"
    scale_by_maximum: bool = True
    smallest_input: int = 32
    # For CT, a window's name. For volumes, the views and how many slices of each; None is axial, 8.
    window: str | None = None
    views: tuple[str, ...] | None = None
    slices: int | None = None

    @property
    def input_size(self) -> int:
        return max(self.image_size, self.smallest_input)


@dataclass(frozen=True)
class StepDecay:
    every_epochs: int = 5
    factor: float = 0.1

    def rate_factor(self, elapsed_epochs: float, epochs: int) -> float:
        return self.factor ** (elapsed_epochs // self.every_epochs)


@dataclass(frozen=True)
class Cosine:
    warm_up_fraction: float = 0.1

    def rate_factor(self, elapsed_epochs: float, epochs: int) -> float:
        done, warm_up = elapsed_epochs / epochs, self.warm_up_fraction
        if done < warm_up:
            return done / warm_up
        return (1 + math.cos(math.pi * (done - warm_up) / (1 - warm_up))) / 2


@dataclass(frozen=True)
class Augmentation:
    """The most that a training image is turned and zoomed, and whether it may be mirrored.

    With `quarter_turns` it may also lie on any of its four sides.
    """

    degrees: float = 10.0
    zoom: float = 0.1
    flip: bool = True
    quarter_turns: bool = False


@dataclass(frozen=True)
class Correction:
    """Adds `strength` × log p(label | domain) to the logits in training and validation only.

    The probabilities are counted on the training rows, and mixed with a share `smoothing` of even
    ones. This is Menon et al.'s logit adjustment, with one prior for each domain.

    It leaves the logit of a class that a domain lacks free to drift. `anchor` weighs a penalty on
    the logits' variance over classes, which holds it (Pezeshki et al.'s spectral decoupling).
    """

    strength: float
    smoothing: float
    anchor: float


@dataclass(frozen=True)
class Filling:
    """How a pooled head's empty class × domain cells are filled, and the guard on each step.

    The values were chosen on development splits of BRISC and HAM10000.
    """

    # Principal axes of the features, and how far their covariance is shrunk towards a sphere.
    axes: int = 192
    shrinkage: float = 0.1
    # A cell's predicted mean counts as this many of its images.
    prior_images: float = 10.0
    # How strongly the directions in which class and domain interact are discounted.
    discount: float = 10.0
    rounds: int = 10
    # A cluster is believed from so many patients, standard errors, and share that is unexplained.
    least_patients: int = 5
    least_evidence: float = 2.33
    least_purity: float = 0.5
    moved_offset: float = 1.0
    # The mean recall that each step may cost a domain's labelled classes, on validation.
    predicted_cost: float = 0.02
    moved_cost: float = 0.08


@dataclass(frozen=True)
class SelfTraining:
    """Each round trains afresh, with the unlabelled images of which the last was this sure."""

    confidence: float
    rounds: int


@dataclass(frozen=True)
class Recipe:
    """How to train. The defaults are the multi-domain paper's for MedMNIST (section 3.1.1)."""

    preprocessing: Preprocessing = Preprocessing()
    shift_fraction: float | None = None
    augmentation: Augmentation | None = None
    # A method with a frozen prefix sees each image in only this many copies, which it caches.
    cached_copies: int | None = None
    augment: OwnCode | None = None
    loss: OwnCode | None = None
    class_weights: bool = False
    correction: Correction | None = None
    # Draw each class by the root of its count, and learn logits that assume even classes.
    evened: bool = False
    # Draw from every class × domain cell equally often.
    balanced_cells: bool = False
    # The step size with which group DRO moves the loss towards the worst cells.
    group_dro: float | None = None
    filling: Filling | None = None
    self_training: SelfTraining | None = None
    # Subtract each domain's mean, over training and unlabelled images, from the cached features.
    centred: bool = False
    # An epoch draws this many images, where that is not each image once.
    epoch_images: int | None = None
    optimizer: Literal["adamw"] = "adamw"
    learning_rate: float = 1e-3
    # A new head learns at least this fast, however gently its backbone is tuned.
    head_rate: float | None = None
    weight_decay: float = 1e-3
    schedule: StepDecay | Cosine = StepDecay()
    batch_size: int = 128
    epochs: int = 25
    # Mixed precision multiplies in 16 bits where the hardware can. Weights stay float32.
    precision: str = "mixed"
    # The first epoch with the best value on the validation rows is kept.
    validation_metric: str = "balanced_accuracy"
    # Or else only the last epoch is scored, and kept.
    keeps_last: bool = False

    @property
    def reads_domains(self) -> bool:
        return bool(self.correction or self.balanced_cells or self.group_dro)

    @property
    def answers_by_domain(self) -> bool:
        return bool(self.filling or self.centred)

    def steps(self, images: int) -> int:
        """An epoch is cut into this many even batches. A short last one would cost points."""
        return max(1, min(math.ceil(images / self.batch_size), images // SMALLEST_BATCH))
