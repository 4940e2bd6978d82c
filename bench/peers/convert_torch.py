"""A checkpoint to fp16 safetensors. Mapping the file spares PyTorch a copy of it. Usage: IN OUT"""

import sys

import torch
from safetensors.torch import save_file

weights = torch.load(sys.argv[1], map_location="cpu", weights_only=True, mmap=True)["state_dict"]
save_file({name: t.half() if t.is_floating_point() else t for name, t in weights.items()}, sys.argv[2])
