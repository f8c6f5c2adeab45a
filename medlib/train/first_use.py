"""Before a card trains a model the fast way, a few steps show that it agrees with the plain way."""

import json
from dataclasses import replace

import torch
from torch import Tensor

import medlib
from medlib.digests import digest_of, settings
from medlib.errors import first_line, notify_once
from medlib.files import keep_if_sound, sealing
from medlib.spec import Job
from medlib.store import Store
from medlib.train import cards
from medlib.train.batches import Images, draw
from medlib.train.learner import Learner
from medlib.train.processor import compile_pays, is_out_of_memory

# One measures the memory, one warms up, and the rest are replayed.
STEPS = 5
# Training magnifies rounding, so the weights hardly move.
RATE = 1e-7
# Of the size of what the steps did. Stale inputs, or a step that does nothing, are off by more.
TOLERANCE = 0.25


def checked(job: Job, card: torch.device) -> Job:
    """`job`, made plain if the fast way is wrong here."""
    if job.is_plain or not job.store:
        return job
    recipe, store, setting = job.recipe, Store(job.store), cards.describe(card)
    # All that decides which kernels a step runs, and whether it is small enough to replay.
    recipe = replace(recipe, learning_rate=0, epochs=0, epoch_images=None)
    kind = settings((job.model, recipe)), job.train.targets.ndim, compile_pays(job, card)
    key = digest_of(medlib.__version__, setting, kind)
    path = store.folder("checks") / f"{key}.json"
    with store.lock(key):
        if not keep_if_sound(path):
            if (fault := _fault(job, card)) is None:
                return job
            outcome = {"on": setting, "of": job.model.method, "fault": fault}
            with sealing(path) as partial:
                partial.write_text(json.dumps(outcome))
    if fault := json.loads(path.read_text())["fault"]:
        notify_once(
            f"On {setting}, {job.model.method} trains the plain way, which is slower: with CUDA "
            f"graphs or compiled blocks, {fault}."
        )
    return replace(job, plain=bool(fault))


def _fault(job: Job, card: torch.device) -> str | None:
    """Empty if the two ways agree. None where there is nothing to tell it by."""
    plain = Learner(replace(job, plain=True), card)
    images = plain.inputs(job.train, training=True)
    if not (images.resident or compile_pays(job, card)):
        return None
    expected = _effects(plain, images)
    try:
        found = _effects(Learner(job, card), images)
    except Exception as error:
        if is_out_of_memory(error):
            return None
        return f"a step fails ({first_line(error)})"
    for name, values in expected.items():
        off = ((found[name] - values).norm() / values.norm().clamp(min=1e-30)).item()
        if not off <= TOLERANCE and values.isfinite().all():
            return f"its {name} are off by {off:.0%}"
    return ""


def _effects(learner: Learner, images: Images) -> dict[str, Tensor]:
    """What a few steps on different batches do. The learner is of no use afterwards."""
    generator, card = torch.Generator().manual_seed(0), learner.device
    count, losses = len(next(learner.batches(0))[0]), []
    # A head or an adapter that starts at zero would hide the gradients of all that is below it.
    for weight in (weight.detach() for weight in learner.trainable if not weight.any()):
        weight.copy_(0.01 * torch.randn(weight.shape, generator=generator))
    before = torch.cat([weight.detach().flatten() for weight in learner.trainable])
    learner.model.train()
    for step in range(1, STEPS + 1):
        rows = torch.randint(len(images), (count,), generator=generator)
        batch = rows, draw(count, generator), torch.tensor(RATE * step)
        learner.step(images, *(part.to(card) for part in batch))
        losses.append(learner.loss_sum.clone())
    after = torch.cat([weight.detach().flatten() for weight in learner.trainable])
    moments = [state["exp_avg"].flatten() for state in learner.optimizer.state.values()]
    effects = {
        "losses": torch.stack(losses),
        "gradients": torch.cat(moments),
        "updates": after - before,
    }
    effects = {name: values.cpu() for name, values in effects.items()}
    learner.close()
    return effects
