import functools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers.utils import logging

import driver
import reference
from fake_hub import Hub
from fake_judge import Judge
from random_models import conversations, make_model
from random_translators import TRANSLATORS, make_translator
from writable_hub import WritableHub

logging.disable_progress_bar()
# Tests run side by side, so each keeps to one thread unless it asks for more.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


class Project:
    """A recipe and its rows in a folder. Settings are dotted keys, as `--set` takes them."""

    def __init__(self, folder, model):
        self.folder = folder
        self.recipe = folder / "recipe.json"
        recipe = {
            "task": "chat",
            "model": str(model),
            "data": {"train": "rows.jsonl", "validation": "none"},
            "training": {"steps": 6, "batch_size": 4, "learning_rate": 3e-3, "precision": "fp32"},
            "evaluation": {"max_new_tokens": 8},
            "resources": {"device": "cpu"},
        }
        self.recipe.write_text(json.dumps(recipe))
        self.write_rows(conversations(18))

    def write_rows(self, rows, name="rows.jsonl"):
        return driver.write_lines(self.folder / name, rows)

    def arguments(self, settings=None, name="run"):
        return ["train", self.recipe, "--output", self.folder / name, *driver.assignments(settings or {})]

    def train(self, settings=None, name="run", **options):
        driver.results(*self.arguments(settings, name), **options)
        return self.folder / name

    def attempt(self, settings=None, name="run", **options):
        return driver.run(*self.arguments(settings, name), **options)

    def tokens(self, settings=None):
        return driver.results("data", "preview", self.recipe, *driver.assignments(settings or {}))

    def export(self, run, kind, *options):
        output = self.folder / f"{run.name}-{kind}{''.join(options)}"
        driver.results("export", run, "--format", kind, "--output", output, *options)
        return output


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["LUTHIER_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of an architecture's tiny model. Tests must not change it."""

    @functools.cache
    def make(name):
        return (make_translator if name in TRANSLATORS else make_model)(tmp_path_factory.mktemp(name), name)

    return make


@pytest.fixture
def project(tmp_path, tiny):
    return Project(tmp_path, tiny("llama"))


@pytest.fixture(scope="session")
def new_project(tmp_path_factory, tiny):
    return lambda: Project(tmp_path_factory.mktemp("project"), tiny("llama"))


@pytest.fixture(scope="session")
def pretrained():
    return lambda name: Path(
        snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    )


@pytest.fixture
def real_data():
    if "LUTHIER_TEST_DATA" not in os.environ:
        pytest.skip("scripts/test was given no data folder")
    return Path(os.environ["LUTHIER_TEST_DATA"])


@pytest.fixture
def hub(tmp_path, tiny):
    folder = shutil.copytree(tiny("llama"), tmp_path / "published", ignore=shutil.ignore_patterns("*.safetensors"))
    reference.load(tiny("llama")).save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    hub = Hub(folder, tmp_path / "home")
    yield hub
    hub.stop()


@pytest.fixture
def writable_hub(tmp_path):
    hub = WritableHub(tmp_path / "home")
    yield hub
    hub.stop()


@pytest.fixture
def judge():
    with Judge() as server:
        yield server
        server.shutdown()
