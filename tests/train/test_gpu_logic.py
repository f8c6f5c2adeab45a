"""What a GPU relies on, checked on the CPU: taking turns, replayed steps and batches in pieces."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from medlib.spec import Augmentation, Correction
from medlib.train import graphs, loop
from medlib.train.learner import Learner
from medlib.train.turns import finish
from tests.helpers import CPU, ROOT, train

EVERY_OPTION = {
    "augmentation": Augmentation(),
    "shift_fraction": 0.1,
    "correction": Correction(1, 0.1, 0.1),
    "group_dro": 0.1,
}


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats the same kernels on the same memory, and no Python."""

    def __init__(self, work, device):
        super().__init__()
        self.kernels, self.replays = [], 0
        with self:
            work()

    def __torch_dispatch__(self, kernel, types, arguments=(), options=None):
        assert kernel is not torch.ops.aten._local_scalar_dense.default, "a graph cannot be read"
        result = kernel(*arguments, **options or {})
        views = kernel.is_view or torch.Tag.inplace_view in kernel.tags
        if kernel.namespace == "aten" and not views:
            self.kernels.append((partial(kernel, *arguments, **options or {}), result))
        return result

    @torch.no_grad()
    def __call__(self):
        # Unlike a real recording, this one ran, which was its first replay.
        self.replays += 1
        for kernel, recorded in self.kernels * (self.replays > 1):
            for old, new in zip(tree_leaves(recorded), tree_leaves(kernel()), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new.reshape_as(old))


@pytest.fixture
def replay_steps(monkeypatch):
    """Turns graphs on. Returns the list that will hold them."""

    def turn_on():
        made = []
        monkeypatch.setattr(graphs, "pay", lambda device, step_bytes: step_bytes > 0)
        monkeypatch.setattr(graphs, "record", lambda *a: made.append(Recording(*a)) or made[-1])
        return made

    return turn_on


def test_runs_advanced_together_give_the_logits_that_they_give_alone(make_task_job, make_grid_job):
    # Drop-path and dropout draw on torch's own generator, which the runs would otherwise share.
    jobs = [make_task_job(method, batch_size=8) for method in ("full", "mlp3", "gmoe")]
    jobs += [replace(jobs[0], seed=1), make_grid_job(EVERY_OPTION, batch_size=16)]
    together = finish([loop.train(job, CPU) for job in jobs], CPU)

    for job, (logits, record) in zip(jobs, together, strict=True):
        alone, own_record = train(job)
        np.testing.assert_array_equal(logits["test"], alone["test"])
        assert record.history == own_record.history


@pytest.mark.parametrize("method", ["stock", "linear", "vpt-deep", "gapt", "lspt", "gmoe", "lora"])
def test_replayed_steps_train_as_ordinary_ones(
    make_grid_job, make_task_job, replay_steps, tmp_path, method
):
    make = (
        partial(make_grid_job, EVERY_OPTION)
        if method == "stock"
        else partial(make_task_job, method)
    )
    job = replace(make(epochs=6, batch_size=16), store=tmp_path)
    expected, ordinary = train(job)
    made = replay_steps()
    logits, replayed = train(job)

    # An epoch has two batches of 14 and two of 13.
    assert [graph.replays for graph in made] == [2 * 6 - 1, 2 * 6 - 2]
    assert replayed.history == ordinary.history
    np.testing.assert_array_equal(logits["test"], expected["test"])


def test_a_step_that_draws_random_numbers_is_not_recorded(make_task_job, replay_steps):
    made = replay_steps()
    train(make_task_job("full", epochs=3))

    assert not made


def run_out_of_memory_above(images, monkeypatch):
    sizes, wrap = [], Learner._in_precision

    def limited(learner, part):
        def run(inputs):
            if torch.is_grad_enabled():
                sizes.append(len(inputs))
                if len(inputs) > images:
                    raise torch.OutOfMemoryError
            return wrap(learner, part)(inputs)

        return run

    monkeypatch.setattr(Learner, "_in_precision", limited)
    return sizes


def test_a_batch_that_does_not_fit_trains_the_same_in_pieces(make_task_job, monkeypatch):
    job = make_task_job("adapter", class_weights=True, batch_size=20)
    job = replace(job, train=job.train.take(np.argsort(job.train.targets)[10:]))
    expected, _ = train(job)
    sizes = run_out_of_memory_above(6, monkeypatch)

    np.testing.assert_allclose(train(job)[0]["test"], expected["test"], atol=1e-4)
    assert sizes[:6] == [15, 8, 4, 4, 4, 3]


def test_batch_normalisation_is_never_given_pieces(make_grid_job, monkeypatch):
    run_out_of_memory_above(6, monkeypatch)

    with pytest.raises(torch.OutOfMemoryError, match="Lower batch_size"):
        train(make_grid_job())


@pytest.mark.parametrize("method", ["gapt", "lora"])
@pytest.mark.slow
def test_blocks_compile_whole_and_train_the_same(make_task_job, monkeypatch, method):
    job = make_task_job(method, epochs=1, batch_size=54)
    expected, _ = train(job)
    traced = []
    backend = lambda graph, inputs: traced.append(graph) or graph  # noqa: E731
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr("medlib.train.learner.compile_pays", lambda *_: True)

    np.testing.assert_allclose(train(job)[0]["test"], expected["test"], atol=1e-5)
    assert traced


@pytest.mark.slow
def test_the_gpu_check_runs_in_miniature_on_what_a_bare_node_has(tmp_path):
    absent = "joblib psutil pydantic sklearn scipy skimage matplotlib platformdirs submitit peft"
    hide = f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu:0", "--miniature"]
    done = subprocess.run(
        command, cwd=ROOT, env={"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "images a second" in done.stdout
