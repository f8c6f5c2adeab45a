"""The CUDA branches, on an emulation of a card."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks import invented
from benchmarks.gpu import Bench
from medlib.answers import best_device
from medlib.errors import InputError, notify_once
from medlib.models.methods import METHODS
from medlib.recipe import Augmentation, Correction, Recipe
from medlib.spec import ModelSpec, Run
from medlib.train import cards, checkpoint, graphs, loop, pace, turns
from medlib.train.learner import Learner
from medlib.train.objective import Objective
from medlib.train.processor import has_room
from medlib.train.turns import finish, isolated
from tests.helpers import train
from tests.train.emulation import CARD, emulated_card

EVERY_OPTION = {
    "augmentation": Augmentation(),
    "shift_fraction": 0.1,
    "correction": Correction(1, 0.1, 0.1),
    "group_dro": 0.1,
}


@pytest.fixture
def emulation():
    def forget():
        for cached in turns._idle_streams, cards.describe, notify_once:
            cached.cache_clear()

    forget()
    with pytest.MonkeyPatch.context() as patch:
        yield partial(emulated_card, patch)
    forget()


def on_card(*jobs):
    return finish([loop.train(job, CARD) for job in jobs], CARD)


@pytest.mark.parametrize("method", ["stock", *METHODS])
def test_every_method_trains_as_on_the_cpu(
    make_grid_job, make_task_job, emulation, tmp_path, method
):
    make = partial(make_task_job, method)
    make = partial(make_grid_job, EVERY_OPTION) if method == "stock" else make
    job = make(epochs=2, batch_size=16, learning_rates=[1e-4])
    job = replace(job, store=tmp_path) if job.recipe.cached_copies else job
    expected, _ = train(job)
    with emulation():
        [(logits, record)] = on_card(job)

    np.testing.assert_allclose(logits["test"], expected["test"], atol=2e-3)
    # Graphs side by side would share their random numbers, which these two draw.
    assert record.provenance["steps"] == ("plain" if method in ("full", "mlp3") else "replayed")


@pytest.mark.parametrize(("generation", "name"), [(9, "bfloat16"), (7, "float16"), (6, "float32")])
def test_runs_replayed_together_train_as_each_does_alone_and_plainly(
    make_grid_job, emulation, generation, name
):
    job = make_grid_job(EVERY_OPTION, epochs=3, batch_size=16, precision="mixed")
    jobs = [replace(job, seed=seed) for seed in (1, 2)]
    with emulation() as card:
        card.generation = generation
        together = on_card(*jobs)
        alone = [on_card(replace(job, plain=True))[0] for job in jobs]

    # An epoch has two batches of 14 and two of 13.
    assert sorted(graph.replays for graph in card.graphs) == [4, 4, 5, 5]
    assert len({graph.stream for graph in card.graphs}) == 2
    for (logits, record), (expected, own_record) in zip(together, alone, strict=True):
        np.testing.assert_array_equal(logits["test"], expected["test"])
        assert record.history == own_record.history
        assert record.provenance["precision"] == name


def test_no_two_runs_share_a_stream_however_many_there_are(emulation):
    in_use = []

    def work():
        in_use.append(stream := torch.cuda.current_stream(CARD))
        yield 0
        assert in_use.count(stream) == 1
        in_use.remove(stream)
        return stream

    with emulation():
        assert len(set(finish([work() for _ in range(50)], CARD))) == 32


def test_float16_skips_no_step_of_a_tiny_run(make_grid_job, emulation):
    job = make_grid_job(epochs=5, precision="mixed")
    job = replace(job, train=job.train.take(np.arange(8)), plain=True)
    with emulation() as card:
        card.generation = 7
        learner = Learner(job, CARD)
        images = learner.inputs(job.train)
        for epoch in range(5):
            finish([learner.train_epoch(images, epoch)], CARD)

        assert {state["step"].item() for state in learner.optimizer.state.values()} == {5}


def test_a_small_card_trains_the_same_in_pieces(make_task_job, emulation):
    job = make_task_job("adapter", batch_size=54)
    two = np.arange(2)
    job = replace(job, validation=job.validation.take(two), test=job.test.take(two))
    expected, whole = train(job)
    with emulation() as card:
        card.memory = 0.8 * whole.sizes["peak_bytes"]
        [(logits, record)] = on_card(job)

    np.testing.assert_allclose(logits["test"], expected["test"], atol=1e-4)
    assert record.sizes["peak_bytes"] < 0.7 * whole.sizes["peak_bytes"]


@pytest.mark.parametrize(("free_share", "is_emptied"), [(0.4, True), (0.6, False)])
def test_old_graphs_give_back_memory_when_another_process_fills_the_card(
    emulation, monkeypatch, free_share, is_emptied
):
    calls = []
    with emulation() as card, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (free_share * card.memory, card.memory))
        patch.setattr(torch.cuda, "empty_cache", lambda: calls.append("emptied"))
        with torch.cuda.stream(torch.cuda.Stream(CARD)):
            graphs.record(lambda: None, CARD)

    assert bool(calls) == is_emptied


def test_memory_that_torch_keeps_for_reuse_counts_as_free(emulation, monkeypatch):
    with emulation(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 1000))
        patch.setattr(torch.cuda, "memory_reserved", lambda _: 1000)

        assert [has_room(CARD, size) for size in (200, 300)] == [True, False]


@pytest.mark.parametrize("generation", [9, 7])
def test_an_interrupted_run_goes_on_as_it_would_have(
    make_grid_job, emulation, monkeypatch, tmp_path, generation
):
    monkeypatch.setattr(checkpoint, "LONG_RUN_SECONDS", 0)
    job = make_grid_job(EVERY_OPTION, epochs=3, batch_size=16, precision="mixed")
    with emulation() as card:
        card.generation = generation
        [(expected, _)] = on_card(job)
        job = replace(job, store=tmp_path)
        for _ in isolated(loop.train(job, CARD), CARD):
            if list(tmp_path.glob("checkpoints/*.safetensors")):
                break
        card.graphs.clear()
        [(logits, _)] = on_card(job)

    np.testing.assert_array_equal(logits["test"], expected["test"])
    assert sum(graph.replays for graph in card.graphs) == 2 * 4 - 2


def read_in_a_step(monkeypatch):
    monkeypatch.setattr(Objective, "observe", lambda self, rows, losses: losses.sum().item())


def upload_in_a_step(monkeypatch):
    monkeypatch.setattr(Objective, "observe", lambda self, rows, losses: losses.new_tensor([1]))


def replay_stale_inputs(monkeypatch):
    call = graphs.Replayer.call

    def stale(self, function, *inputs):
        _, slots = self.graphs.get(len(inputs[0]), (None, inputs))
        call(self, function, *slots[:2], inputs[2])

    monkeypatch.setattr(graphs.Replayer, "call", stale)


def replay_nothing(monkeypatch):
    monkeypatch.setattr(graphs, "record", lambda work, device: lambda: None)


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (read_in_a_step, "reading a value is not permitted"),
        (upload_in_a_step, "copying is not permitted"),
        (replay_stale_inputs, "are off by"),
        (replay_nothing, "are off by"),
    ],
)
def test_a_planted_fault_is_caught_on_first_use_and_the_run_trains_plainly(
    make_grid_job, emulation, monkeypatch, caplog, tmp_path, plant, words
):
    job = replace(make_grid_job(batch_size=16), store=tmp_path)
    with emulation():
        [(expected, _)] = on_card(replace(job, plain=True))
        plant(monkeypatch)
        [(logits, record), _] = on_card(job, replace(job, seed=1))

    np.testing.assert_array_equal(logits["test"], expected["test"])
    assert record.provenance["steps"] == "plain"
    [notice] = caplog.messages
    assert "an emulated card" in notice
    assert words in notice


def test_the_check_is_made_once_for_each_version(make_grid_job, emulation, monkeypatch, tmp_path):
    job = replace(make_grid_job(epochs=1), store=tmp_path)  # one step, so it records no graph
    with emulation() as card:
        on_card(job, replace(job, seed=1))
        assert len(card.graphs) == 1

        monkeypatch.setattr(torch, "__version__", "99")
        cards.describe.cache_clear()
        on_card(job)
        assert len(card.graphs) == 2


def test_a_card_that_runs_no_kernel_is_passed_over_with_the_reason(emulation, caplog):
    with emulation() as card:
        assert best_device() == CARD

        card.fault = "CUDA error: no kernel image is available\nFor debugging, consider"
        assert best_device().type == "cpu"
        with pytest.raises(InputError, match=r"no kernel image is available\. Use 'cpu'"):
            best_device("cuda")
    [notice] = caplog.messages
    assert notice.endswith("no kernel image is available.")


@pytest.mark.parametrize("plant", [lambda patch: None, replay_nothing])
@pytest.mark.slow
def test_the_gpu_benchmark_fails_unless_graphs_are_replayed_and_right(
    emulation, monkeypatch, tmp_path, plant
):
    bench = Bench(tmp_path, "cuda:0", miniature=True)
    rows = invented.bands(tmp_path, 28, (16, 4, 8))
    run = Run(rows, ModelSpec((bench.resnet,)), Recipe(learning_rate=1e-4, epochs=5), 0)
    plant(monkeypatch)
    with emulation():
        bench.check_learning("graphs", [run])
        bench.check_way("graphs", bench.ways, "replayed")
        bench.check_first_uses()
        report = bench.report()

    assert ("FAILED graphs: 0 of 1 runs replayed" in report) == (plant is replay_nothing)
    assert ("FAILED stock on first use" in report) == (plant is replay_nothing)
    assert all(bench.checks.values()) == (plant is not replay_nothing)


def test_a_cards_cold_call_is_never_its_pace(monkeypatch):
    clock = iter([0, 30, 30, 30.5])
    monkeypatch.setattr(pace.time, "perf_counter", lambda: next(clock))

    assert pace._seconds(lambda: None, CARD) == 0.5
