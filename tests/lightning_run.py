"""A Lightning run's folder, and the source of its model."""

import subprocess
import sys

SOURCE = {
    "lutes/__init__.py": "",
    "lutes/parts.py": """
from __future__ import annotations
import dataclasses, enum, torch
from helpers import double

class Wood(enum.Enum):
    maple = 2
    spruce = 3

@dataclasses.dataclass
class Tuning:
    offset: torch.Tensor
    strings: frozenset

class Body(torch.nn.Linear):
    def forward(self, x):
        return double(super().forward(x))
""",
    "lutes/model.py": """
import lightning, torch
from .parts import Wood

class Lute(lightning.LightningModule):
    def __init__(self, body, tuning, wood: Wood, gain=1.0, extra=None, most=0.0):
        super().__init__()
        self.save_hyperparameters(ignore="body")
        self.body, self.drop, self.head = body, torch.nn.Dropout(), torch.nn.Linear(3, 3)
        self.head.weight = body.weight

    def forward(self, x):
        own = self.hparams
        return self.head(self.drop(self.body(x))) * own.gain * own.wood.value + own.tuning.offset * own.extra.size

    def training_step(self, batch):
        return self(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
""",
    "helpers.py": "def double(x):\n    return 2 * x\n",
    "private.py": "KEY = 'never imported'\n",
    "train.py": """
import sys, lightning, torch
from lutes.model import Lute
from lutes.parts import Body, Tuning, Wood

class Extra:
    size = 1.5

if __name__ == "__main__":
    model = Lute(Body(3, 3), Tuning(torch.randn(6)[::2], frozenset("ad")), Wood.maple, extra=Extra())
    saver = lightning.pytorch.callbacks.ModelCheckpoint(f"{sys.argv[1]}/checkpoints", "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=2, logger=False, callbacks=saver, enable_progress_bar=False)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4))
    model.hparams.update(gain=0.5, wood=Wood.spruce)
    torch.save(model.eval()(torch.eye(3)).detach(), f"{sys.argv[1]}/expected.bin")
""",
}
CONFIG = """
model:
  class_path: lutes.model.Lute
  init_args:
    gain: 5e-1
    most: .inf
    wood: spruce
    body: {class_path: lutes.parts.Body, init_args: {in_features: 3, out_features: 3}}
"""
CHECK = """
import hashlib, json, sys, torch, zipfile
importer = torch.package.PackageImporter(sys.argv[1])
model = importer.load_pickle("model", "model.pkl")
assert torch.equal(model(torch.eye(3)), torch.load(sys.argv[2])) and model.head.weight is model.body.weight
assert model.hparams.tuning.strings == {"a", "d"} and model.hparams.most == torch.inf and "lutes" not in sys.modules
assert importer.load_pickle("model", "hyper_parameters.pkl")["hyper_parameters"]["gain"] == 1.0
assert "lutes.model" in importer.load_text("package_header", "config.yaml")
header, archive = json.loads(importer.load_text("package_header", "package_header.json")), zipfile.ZipFile(sys.argv[1])
assert header["format"] == 1 and len(header["sha256"]) == len(archive.namelist()) - 1
assert all(hashlib.sha256(archive.read(f"package/{name}")).hexdigest() == sum for name, sum in header["sha256"].items())
assert "private.py" not in header["sha256"]
"""


def make_run(folder):
    """Its source is in `code`."""
    for name, text in SOURCE.items():
        (folder / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "code" / name).write_text(text)
    subprocess.run([sys.executable, "-B", folder / "code/train.py", folder], cwd=folder, check=True)
    (folder / "config.yaml").write_text(CONFIG)
    (folder / "fit_config.yaml").write_text("default_root_dir: /runs/lutes-7/\n")
    return folder


def assert_gives_the_outputs(package, run):
    """In a process that knows nothing of the source."""
    done = subprocess.run([sys.executable, "-I", "-c", CHECK, package, run / "expected.bin"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
