"""Checkpoints and runs as torch.package archives."""

import contextlib
import os
import re
import shutil

import pytest
import torch
from torch.package import PackageImporter

import driver
import lightning_run
import reference

SEQUENCES = [list(range(3, 40))]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    return lightning_run.make_run(tmp_path_factory.mktemp("lightning"))


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_a_package_gives_the_original_s_outputs_with_its_source_gone(run):
    done = driver.run("package", "**/*.ckpt", "--code=code", cwd=run)
    assert done.stdout.split() == [f"checkpoints/lutes-7_epoch={epoch}.pt" for epoch in (0, 1)], done.stderr
    shutil.rmtree(run / "code")
    lightning_run.assert_gives_the_outputs(run / "checkpoints/lutes-7_epoch=1.pt", run)


def test_names_skipping_and_failures(run):
    def package(*options):
        done = driver.run("package", *options, "--code", run / "code", cwd=run / "checkpoints")
        return done.returncode, done.stdout.split(), done.stderr

    (run / "fit_config.yaml").write_text("name: my/exp\ndefault_root_dir: /runs/other")
    (run / "checkpoints/epoch=0.ckpt").rename(run / "checkpoints/best-my_exp.ckpt")
    (run / "checkpoints/a.ckpt").write_text("cut")
    before, names = sorted(os.listdir(run / "checkpoints")), ["best-my_exp.pt", "my_exp_epoch=1.pt"]
    assert package("[be]*.ckpt", "--dry-run")[:2] == (0, names)
    assert package("*.ckpt", "--strict")[:2] == (2, []) and sorted(os.listdir(run / "checkpoints")) == before
    status, listed, errors = package("*.ckpt", "absent.ckpt")
    assert (status, listed) == (2, names) and "a.ckpt" in errors and "absent.ckpt" in errors
    first = run / "checkpoints" / names[0]
    made = first.stat().st_ino
    assert package("best*")[:2] == (0, names[:1]) and first.stat().st_ino == made
    assert package("best*", "--force")[:2] == (0, names[:1]) and first.stat().st_ino != made

    # A checkpoint whose own name is its package's.
    original = shutil.copy(run / "checkpoints/best-my_exp.ckpt", first).read_bytes()
    assert "is no package" in package(first, "--force")[2] and first.read_bytes() == original


def test_what_cannot_be_carried_is_named(run):
    checkpoint = run / "checkpoints/epoch=1.ckpt"
    assert "`extra`: it holds a Extra" in driver.run("package", checkpoint).stderr
    (run / "config.yaml").unlink()
    assert "--class" in driver.run("package", checkpoint, "--code", run / "code").stderr
    (run / "code/own.py").write_text("class Net: ...")
    assert "called `Nett`" in driver.run("package", checkpoint, "--code", run / "code", "--class=own.Nett").stderr
    assert not list(run.rglob("*.pt"))


def test_a_plain_checkpoint_with_a_class_that_is_installed(tmp_path):
    model = torch.nn.Linear(2, 3).double()
    saved = {"state_dict": model.state_dict(), "hyper_parameters": {"in_features": 2, "out_features": 3, "own": {1}}}
    torch.save(saved, tmp_path / "a.ckpt", _use_new_zipfile_serialization=False)
    [result] = driver.results("package", tmp_path / "a.ckpt", "--class=torch.nn.Linear")
    loaded = PackageImporter(result["package"]).load_pickle("model", "model.pkl")
    assert torch.equal(loaded.weight, model.weight) and loaded.hyper_parameters["own"] == {1}


NET = """
import logging, typing, torch

class Net(torch.nn.Module):
    def __init__(self, shape: tuple[int, int], gains: dict[int, float], kind: torch.dtype,
                 make: typing.Callable[[], torch.nn.Module], pair):
        super().__init__()
        self.model, self.log = torch.nn.ModuleDict({"LayerNorm": make()}), logging.getLogger()
        self.found = shape, gains, kind, pair
"""
SETTINGS = """
model:
  shape: [1, 3]
  gains: {0: 5.0}
  kind: torch.float64
  make: {class_path: torch.nn.LayerNorm, init_args: {normalized_shape: 2}}
  pair: [1, 2]
"""


@pytest.mark.parametrize("files", [["model.py"], ["net.py", "__init__.py", "logging.py"]])
def test_settings_get_their_parameters_types_and_usual_names_do_not_clash(tmp_path, files):
    (tmp_path / "own").mkdir()
    for name, text in zip(files, [NET, "", "import logging"], strict=False):
        (tmp_path / "own" / name).write_text(text)
    (tmp_path / "config.yaml").write_text(SETTINGS)
    weights = {"model.LayerNorm.weight": torch.randn(2), "model.LayerNorm.bias": torch.randn(2)}
    torch.save({"state_dict": weights, "hyper_parameters": {"pair": (1, 2), "a": "model.A"}}, tmp_path / "a.ckpt")
    cls = "model.Net" if len(files) == 1 else "own.net.Net"
    driver.results("package", tmp_path / "a.ckpt", "--class", cls, "--code", tmp_path / "own")
    loaded = PackageImporter(tmp_path / "a.pt").load_pickle("model", "model.pkl")
    assert loaded.found == ((1, 3), {0: 5.0}, torch.float64, (1, 2))
    assert torch.equal(loaded.model.LayerNorm.bias, weights["model.LayerNorm.bias"])


@pytest.mark.parametrize("architecture", ["llama", "gpt_neox"])
def test_luthier_s_own_runs_and_checkpoints(project, tiny, architecture):
    run = project.train({"model": tiny(architecture), "training.checkpoint_every": 3, "training.keep_checkpoints": 2})
    results = driver.results("package", run, run / "checkpoints/step-000003")
    assert [result["package"] for result in results] == [f"{run}.pt", f"{run}/checkpoints/run_step-000003.pt"]
    for result, options in zip(results, [[], ["--step=3"]], strict=True):
        importer, merged = PackageImporter(result["package"]), project.export(run, "merged", *options)
        found = reference.logits(importer.load_pickle("model", "model.pkl"), SEQUENCES)
        reference.assert_close(found, reference.logits(reference.load(merged), SEQUENCES), 1e-5)
        assert importer.load_binary("transformers_files", "tokenizer.json") == (merged / "tokenizer.json").read_bytes()

    [code], names = re.findall(r"```python\n(.*?)```", importer.load_text("transformers_files", "README.md"), re.S), {}
    shutil.copy(result["package"], merged / "model.pt")
    with contextlib.chdir(merged):
        exec(code, names)
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]
