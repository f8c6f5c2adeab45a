import functools
import http.server
import shutil
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import settings

from benchmarks.invented import write_backbone
from medlib.data.pixels import PixelCache
from medlib.models.vit_files import find_vit
from medlib.recipe import Preprocessing
from medlib.store import Store
from medlib.studies import YourTask
from tests.helpers import ROOT, AnyGrid, write_table

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # as in a worker
SLOW = "book/test_notebooks", "book/test_site", "sweep/", "test_damage", "test_out", "test_predict"


def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames or item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def make_backbone(tmp_path_factory):
    """Random weights in timm's folder format, so that no test needs the network."""
    return lambda name, **arguments: write_backbone(
        tmp_path_factory.mktemp(name), name, **arguments
    )


@pytest.fixture(scope="session")
def tiny_resnet(make_backbone):
    # No narrower: oneDNN crashes on a strided 1x1 convolution of 8 channels-last maps.
    return make_backbone("resnet18", channels=(16, 16, 16, 16), layers=(1, 1, 1, 1))


@pytest.fixture(scope="session")
def vit_store(tmp_path_factory):
    """Converting a backbone starts a process, so the tests share their conversions."""
    return Store(tmp_path_factory.mktemp("vits"))


@pytest.fixture(scope="session")
def tiny_vits(make_backbone, vit_store):
    """Folders of three small ViTs. `general` and `medical` can be coupled."""
    small = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
    variants = {
        "general": {"init_values": 0.5},
        "medical": {"patch_size": 16, "qk_norm": True},
        "wide": {"embed_dim": 48, "global_pool": "avg", "reg_tokens": 2, "no_embed_class": True},
    }
    folders = {k: make_backbone("vit_tiny_patch16_224", **small | v) for k, v in variants.items()}
    for folder in folders.values():
        find_vit(str(folder), vit_store)
    return folders


@pytest.fixture
def miniature_task(miniature, tiny_vits, tiny_resnet, vit_store, tmp_path):
    """Like `miniature`, for the adaptation studies."""
    shutil.copytree(vit_store.root / "backbones", tmp_path / "store/backbones")
    return miniature | {
        "backbone": str(tiny_vits["general"]),
        "medical_backbone": str(tiny_vits["medical"]),
        "side_backbone": str(tiny_resnet),
        "image_size": 32,
    }


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "scans")


@pytest.fixture
def cache(tmp_path):
    return PixelCache(Store(tmp_path / "store"), Preprocessing())


@pytest.fixture
def miniature(tmp_path, tiny_resnet):
    """Parameters that make any study small and keep it inside `tmp_path`."""
    return {
        "backbone": str(tiny_resnet),
        "store": str(tmp_path / "store"),
        "out": str(tmp_path / "out"),
        "epochs": 2,
        "device": "cpu",
        "precision": "float32",
    }


@pytest.fixture
def make_study(miniature, table):
    small = {"data": table, "sampling_percents": [100], "ood_levels": [0, 100]}
    return lambda **changes: AnyGrid(**miniature | small | changes)


@pytest.fixture
def make_grid_job(make_study):
    """The pooled model's training at level 0, with `recipe` changed."""

    def make(recipe=None, **changes):
        [run] = make_study(models=["multi-domain"], ood_levels=[0], **changes).runs.values()
        return replace(run, recipe=replace(run.recipe, **recipe or {})).job()

    return make


@pytest.fixture
def make_task_job(miniature_task, table):
    def make(method, options=None, **changes):
        chosen = {"data": table, "methods": [method], "method_options": {method: options or {}}}
        [run] = YourTask(**miniature_task | chosen | changes).runs.values()
        return run.job()

    return make


@pytest.fixture(scope="session")
def shared():
    """Real public data, where a checkout has it beside it."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no real data in ../shared/data")
    return folder


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.folder` at `server.url` on loopback, and lists its `requests`."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            served.requests.append(self.path)

    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as served:
        served.folder, served.requests = folder, []
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()
