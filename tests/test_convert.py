"""Checkpoints that PyTorch and Lightning write, as safetensors."""

import argparse
import json
import os
import pickle
import random
import shutil
import zipfile

import lightning
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import driver
import reference

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
FORMS = {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}, "protocol 5": {"pickle_protocol": 5}}


@pytest.fixture
def convert(tmp_path):
    def convert(saved, *options, name="in.ckpt", **form):
        if saved is not None:
            torch.save(saved, tmp_path / name, **form)
        (tmp_path / "out.safetensors").unlink(missing_ok=True)
        [result] = driver.results("convert", tmp_path / name, tmp_path / "out.safetensors", *options)
        with safe_open(tmp_path / "out.safetensors", "pt") as file:
            return load_file(tmp_path / "out.safetensors"), file.metadata(), " ".join(result["notes"])

    return convert


def bits(tensor):
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy().tobytes()


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if bits(found[name]) != bits(expected[name].detach())] == []


def every_kind():
    torch.manual_seed(0)
    flat, wide = torch.randn(5000), torch.randn(700, 900)
    others = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.complex64]
    return {
        **{str(kind): (100 * flat[:7]).to(kind) for kind in [*DTYPES.values(), torch.float64, *others]},
        "tied.a": wide,
        "tied.b": wide,
        "transposed": wide.T,
        "slice": flat[100:160].view(3, 4, 5)[:, 1:3, ::2],
        "channels_last": torch.randn(4, 3, 5, 6).to(memory_format=torch.channels_last),
        "expanded": flat[:3].expand(4, 3),
        "parameter": torch.nn.Parameter(torch.randn(2, 2)),
        "scalar": torch.tensor(3.5),
        "empty": torch.zeros(0, 3),
        "ids": torch.tensor([2**40, -1]),
    }


@pytest.mark.parametrize("dtype", [None, *DTYPES])
@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_tensor_keeps_its_bits_or_gets_pytorch_s_cast(convert, form, dtype):
    tensors = every_kind()
    if form != "legacy":
        codes = torch.arange(127, dtype=torch.uint8)
        tensors |= {
            "e4m3": codes.clone().view(torch.float8_e4m3fn),
            "e5m2": (codes[:124] + 128).view(torch.float8_e5m2),
        }
        tensors["uint16"] = torch.tensor([1, 60000], dtype=torch.uint16)
    found, metadata, _ = convert(tensors, *[f"--dtype={dtype}"] * bool(dtype), **FORMS[form])
    assert_same(found, {k: t.to(DTYPES[dtype]) if dtype and t.is_floating_point() else t for k, t in tensors.items()})
    assert metadata == {"format": "pt"}


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_rounding_is_pytorch_s_for_any_bits(convert, tmp_path, dtype):
    words = torch.from_numpy(np.random.default_rng(0).integers(0, 2**32, 300_000, dtype=np.uint32).view(np.int32))
    # Also every value that lies halfway between two of the type's.
    values = torch.cat([words, words & ~0xFFFF | 0x8000, words & ~0x1FFF | 0x1000]).view(torch.float32)
    values = torch.cat([values[values.to(DTYPES[dtype]).isfinite()], torch.tensor([torch.inf, -torch.inf, 65519.9])])
    tensors = {"single": values, "double": values.double() * (1 + 2**-30)}
    found, _, notes = convert(tensors, f"--dtype={dtype}")
    assert_same(found, {name: tensor.to(DTYPES[dtype]) for name, tensor in tensors.items()})
    assert f"{sum(int(((t == 0) & (values != 0)).sum()) for t in found.values())} values were too small" in notes

    for unfit in [torch.tensor([1.0, {"fp16": -65520.0, "bf16": 3.4e38}[dtype]]), torch.tensor(1e300, dtype=float)]:
        torch.save({"fine": values, "large": unfit}, tmp_path / "large.pt")
        done = driver.run("convert", tmp_path / "large.pt", tmp_path / "no.safetensors", f"--dtype={dtype}")
        assert done.returncode == 2 and "`large`" in done.stderr and "cannot hold" in done.stderr
        assert not list(tmp_path.glob("*no.safetensors*"))


class Net(lightning.LightningModule):
    def __init__(self, width=3, options=None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(width, 2), torch.nn.BatchNorm1d(2), torch.nn.ReLU())
        self.register_buffer("passing", torch.ones(2), persistent=False)

    def training_step(self, batch):
        return self.layers(batch).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Touches:
    """Unpickling it would create a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w"), {"tensor": torch.ones(2)}


def test_a_lightning_checkpoint_gives_its_weights_and_runs_nothing(convert, tmp_path):
    model = Net(options=argparse.Namespace(array=np.ones(3), hook=Touches(tmp_path / "touched"), big=10**30))
    model.hparams.options.hook = None
    trainer = lightning.Trainer(max_steps=2, logger=False, default_root_dir=tmp_path, enable_progress_bar=False)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4))
    model.hparams.options.hook = Touches(tmp_path / "touched")
    trainer.save_checkpoint(tmp_path / "in.ckpt")
    (tmp_path / "touched").unlink(missing_ok=True)
    found, metadata, notes = convert(None)
    assert_same(found, model.state_dict())
    assert metadata["global_step"] == "2" and "optimizer_states" in notes and not (tmp_path / "touched").exists()


def test_other_layouts(convert, tmp_path):
    model, vectors = torch.nn.Sequential(*Net().layers), torch.randn(4, 768)
    model.register_buffer("passing", torch.ones(2), persistent=False)
    weights, moments = model.state_dict(), {"state": {0: {"exp_avg": torch.ones(2)}}}
    compiled = {f"_orig_mod.{name}": tensor for name, tensor in weights.items()}
    for saved in [
        {"model": compiled, "optimizer": moments, "model_args": {"n_layer": 2}, "best_val_loss": torch.tensor(1.0)},
        {"state_dict": weights, "callbacks": {Touches: Touches(tmp_path / "touched")}},
        {"model_state_dict": torch.nn.DataParallel(model).state_dict()},
        {**weights, "optimizer": moments, "hook": Touches(tmp_path / "touched")},
        model,
    ]:
        for form in FORMS.values():
            assert_same(convert(saved, name="in.PTH", **form)[0], weights)
    assert_same(convert({"state_dict": {"a": vectors}, "ema": weights}, "--key=ema")[0], weights)
    assert_same(convert({"g": {"a": vectors}, "d": [vectors]})[0], {"g.a": vectors, "d.0": vectors})
    nested = {"g": {"ema": weights}, "opt_g": moments | {"param_groups": []}}
    assert_same(convert(nested)[0], {f"g.ema.{name}": tensor for name, tensor in weights.items()})
    assert_same(convert(nested, "--key=g.ema")[0], weights)
    assert "no .gguf file" in driver.run("convert", tmp_path / "in.ckpt", tmp_path / "a.gguf").stderr

    for holder in ({"*": vectors}, torch.nn.ParameterDict({"*": vectors})):
        saved = {"string_to_token": {"*": torch.tensor(265)}, "string_to_param": holder, "name": "lute", "step": 500}
        found, metadata, _ = convert(saved)
        assert_same(found, {"emb_params": vectors})
        assert (metadata["name"], metadata["step"]) == ("lute", "500")
    assert_same(convert({"<lute>": vectors}, name="learned_embeds.bin")[0], {"<lute>": vectors})

    torch.save(weights, tmp_path / "plain.pt")
    with zipfile.ZipFile(tmp_path / "plain.pt") as plain, zipfile.ZipFile(tmp_path / "in.ckpt", "w") as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    assert_same(convert(None)[0], weights)
    save_file(dict(weights), tmp_path / "in.ckpt", {"own": "kept"})
    assert convert(None, "--dtype=bf16")[1] == {"own": "kept"}


def test_bad_files_get_a_clear_error_and_leave_nothing(tmp_path):
    def saved(value, **form):
        torch.save(value, tmp_path / "made", **form)
        return (tmp_path / "made").read_bytes()

    endless = {"a": torch.ones(1)}
    for _ in range(40):
        endless = {"a": endless, "b": endless}
    header = json.dumps({"a": {"dtype": "F32", "shape": [10**6, 10**6], "data_offsets": [0, 4 * 10**12]}}).encode()
    for content, message in [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (random.Random(0).randbytes(500), "neither"),
        (pickle.dumps({"a": 1}), "not one that `torch.save` wrote"),
        (saved(every_kind())[:-3000], "cut short"),
        (saved(every_kind(), **FORMS["legacy"])[:-3], "cut short"),
        (saved({"a": torch.ones(1).expand(10**6, 10**6)}), "far more than it holds"),
        (len(header).to_bytes(8, "little") + header, "its header describes"),
        (saved(endless), "far more entries"),
        (saved({"a": {"k" * 200_000: torch.ones(1)}}), "name is too long"),
        (saved({"a": torch.eye(3).to_sparse()}), "`a`: it is sparse"),
        (saved({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}), "would be called `a.b`"),
        (saved({"epoch": 3}), "no tensors"),
    ]:
        (tmp_path / "bad.ckpt").write_bytes(content)
        done = driver.run("convert", tmp_path / "bad.ckpt", tmp_path / "out.safetensors")
        assert done.returncode == 2 and message in done.stderr and "bad.ckpt" in done.stderr, done.stderr
        assert sorted(os.listdir(tmp_path)) == ["bad.ckpt", "made"]

    before = saved(every_kind())
    (tmp_path / "link").symlink_to(tmp_path / "made")
    for output in ("made", "link"):
        assert "already exists" in driver.run("convert", tmp_path / "made", tmp_path / output).stderr
    assert (tmp_path / "made").read_bytes() == before


def test_inspecting(tmp_path):
    torch.save({"state_dict": {"w": torch.ones(2, 3).half()}, "epoch": 4, "loops": {}}, tmp_path / "a.ckpt")
    [report] = driver.results("inspect", tmp_path / "a.ckpt")
    assert report["tensors"] == [{"name": "w", "dtype": "F16", "shape": [2, 3], "bytes": 12}]
    assert (report["metadata"]["epoch"], report["other_entries"], report["lora"]) == ("4", ["loops"], None)
    assert "with 6 values" in driver.run("inspect", tmp_path / "a.ckpt").stdout


def test_a_model_with_pickled_weights_trains_as_its_safetensors_do(project, tiny):
    folder = shutil.copytree(tiny("gpt2"), project.folder / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    weights = reference.load(tiny("gpt2")).state_dict()
    torch.save({k: t.T.contiguous().T if t.ndim == 2 else t for k, t in weights.items()}, folder / "pytorch_model.bin")
    runs = [project.train({"model": model}, f"{model.name}-run") for model in (folder, tiny("gpt2"))]
    assert reference.weight_bytes(runs[0]) == reference.weight_bytes(runs[1])
