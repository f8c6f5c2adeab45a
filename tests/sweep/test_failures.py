"""Devices that do not work, and errors in workers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from medlib.errors import InputError, RunError, notify_once
from medlib.sweep import devices
from medlib.sweep.local import run_missing
from medlib.workers import Worker
from tests.helpers import ROOT


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A machine with NVIDIA's tools, on which torch can use no card."""
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for cached in devices._faults, notify_once:
        cached.cache_clear()
    yield
    devices._faults.cache_clear()


def test_auto_says_why_it_uses_the_cpu_and_a_named_card_is_refused(driver, caplog):
    assert devices.worker_devices("auto", 1) == ["cpu"]
    [notice] = caplog.messages
    assert any(word in devices.why_no_gpu() for word in ("driver", "CUDA"))
    assert devices.why_no_gpu() in notice
    with pytest.raises(InputError, match=r"device: cuda:0 runs no kernel: .*(driver|CUDA)"):
        devices.worker_devices("cuda", 1)


def test_a_broken_card_leaves_the_others_in_use(caplog):
    faults = [("cuda:0", "too old"), ("cuda:1", "")]

    assert list(devices.usable_gpus("cuda", faults)) == ["cuda:1"]
    assert "too old" in caplog.text


def test_an_error_at_a_workers_start_is_reported_with_its_traceback():
    with Worker("nonsense") as worker, pytest.raises(RunError, match="status 1") as raised:
        worker.ask("train", None)

    assert "nonsense" in str(raised.value)
    assert "Traceback" in raised.value.trace


def test_a_jobs_error_fails_that_job_alone(make_grid_job):
    job = make_grid_job(epochs=10)
    with Worker("cpu:0") as worker, ThreadPoolExecutor(1) as thread:
        errors = []

        def fail_once(images):
            if not errors:
                broken = replace(job, classes=job.classes[:1])
                errors.append(thread.submit(worker.ask, "train", broken).exception())

        _, record = worker.ask("train", job, advance=fail_once)

    assert isinstance(errors[0], RunError)
    assert len(record.history) == 10


@pytest.mark.parametrize(("device", "tries"), [("cpu", 3), ("cuda:0", 6)])
def test_the_same_error_in_every_job_stops_the_sweep_with_its_cause(
    make_study, monkeypatch, device, tries
):
    study, asked = make_study(), []

    def fail(worker, task, job, advance):
        asked.append(job.plain)
        raise RunError("no kernel image")

    monkeypatch.setattr(Worker, "ask", fail)
    failures = run_missing(study.runs.values(), study.store, [device]).failures

    assert asked == ([False] * 3 + [True] * 3)[:tries]
    assert len(failures) == 15
    assert all("no kernel image" in str(error) for error in failures.values())


def test_a_model_that_always_fails_stops_no_other(make_study, miniature_task, monkeypatch):
    vit = {name: miniature_task[name] for name in ("backbone", "image_size")}
    study, ask = make_study(**vit, methods=["full", "linear"], workers=0), Worker.ask

    def fail_in_full(worker, task, job, advance):
        if job.model.method == "full":
            raise RunError("out of memory")
        return ask(worker, task, job, advance=advance)

    monkeypatch.setattr(Worker, "ask", fail_in_full)
    tally = run_missing(study.runs.values(), study.store, study.devices)

    assert tally.trained == {k for k, run in study.runs.items() if run.model.method == "linear"}


def test_large_runs_that_fail_alike_stop_no_smaller_one(make_study, monkeypatch):
    study, ask = make_study(workers=0, epochs=1), Worker.ask
    small = {key for key, run in study.runs.items() if len(run.selection.train) < 40}

    def fail_if_large(worker, task, job, advance):
        if job.key not in small:
            raise RunError("out of memory")
        return ask(worker, task, job, advance=advance)

    monkeypatch.setattr(Worker, "ask", fail_if_large)
    tally = run_missing(study.runs.values(), study.store, study.devices)

    assert tally.trained == small
    assert len(tally.failures) > 3


def test_code_in_a_worker_finds_its_standard_input_empty(make_study):
    def loss(logits, targets):
        assert sys.stdin.read() == ""
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none")

    study = make_study(loss=loss, models=["multi-domain"], ood_levels=[0], workers=1)

    assert study.train().failures.empty


def test_the_makefile_knows_where_windows_keeps_programs():
    command = ["make", "--dry-run", "quick", "OS=Windows_NT", "VENV=.venv"]

    assert ".venv/Scripts/python -m pytest" in subprocess.check_output(command, cwd=ROOT, text=True)


def test_papermill_reads_a_notebook_by_a_windows_path(tmp_path, monkeypatch):
    from papermill.iorw import load_notebook_node

    monkeypatch.chdir(tmp_path)
    (tmp_path / r"C:\x.py").write_text("# %%\nanswer = 42\n")

    assert load_notebook_node(r"C:\x.py").cells[0].source == "answer = 42"
