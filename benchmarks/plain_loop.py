"""The baseline: the paper's recipe as one would write it, on stock timm and tensors in memory."""

import copy
import time

import numpy as np
import timm
import torch
from sklearn.metrics import balanced_accuracy_score
from torch.nn import functional

from medlib.spec import Examples, Job


def load(examples: Examples, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = np.load(examples.pixels, mmap_mode="r")[examples.positions]
    images = torch.tensor(pixels).permute(0, 3, 1, 2).float()
    images = images / images.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1)
    images = functional.interpolate(images, size, mode="bilinear")
    return images.expand(-1, 3, -1, -1).contiguous(), torch.tensor(examples.targets)


@torch.no_grad()
def predict(model: torch.nn.Module, images: torch.Tensor) -> np.ndarray:
    model.eval()
    return torch.cat([model(batch) for batch in images.split(128)]).argmax(dim=1).numpy()


def train(job: Job, threads: int) -> tuple[np.ndarray, float]:
    """Test predictions, and the seconds taken once the tensors and weights were in memory."""
    torch.set_num_threads(threads)
    recipe, size = job.recipe, job.recipe.preprocessing.input_size
    (images, targets), validation, test = (
        load(split, size) for split in (job.train, job.validation, job.test)
    )
    model = timm.create_model(f"local-dir:{job.model.backbones[0].folder}", pretrained=True)
    torch.manual_seed(job.seed)
    model.reset_classifier(len(job.classes))

    start = time.perf_counter()
    optimizer = torch.optim.AdamW(
        model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay
    )
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.1)
    generator = torch.Generator().manual_seed(job.seed)
    best_score, best_state = -1.0, {}
    for _ in range(recipe.epochs):
        model.train()
        for rows in torch.randperm(len(images), generator=generator).split(recipe.batch_size):
            if len(rows) > 1:
                optimizer.zero_grad()
                functional.cross_entropy(model(images[rows]), targets[rows]).backward()
                optimizer.step()
        schedule.step()
        score = balanced_accuracy_score(validation[1], predict(model, validation[0]))
        if score > best_score:
            best_score, best_state = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return predict(model, test[0]), time.perf_counter() - start
