"""Builds the model of a package. It runs within torch.package, when `model.pkl` is loaded."""

import argparse
import enum
import functools
import inspect
import json
import pathlib
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch_package_importer as importer


class SharedModules(dict[str, Any]):
    """Dataclasses and type hints look a class's module up in `sys.modules`."""

    def __setitem__(self, name: str, module: Any) -> None:
        super().__setitem__(name, module)
        if getattr(module, "__loader__", None) is importer:
            sys.modules[f"{module.__loader__.id()}.{name}"] = module


importer.modules = SharedModules(importer.modules)


def prepared(value: Any) -> Any:
    """A pickle that calls this imports this module before any of the model's."""
    return value


def find(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importer.import_module(module), name)


def as_written(value: Any) -> Any:
    """As LightningCLI would put it in a config."""
    if isinstance(value, Mapping):
        return {str(key): as_written(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_written(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, pathlib.PurePath | torch.dtype | torch.device):
        return str(value)
    return value if isinstance(value, str | int | float | None) else NotImplemented


def revive(value: Any, hint: Any = None) -> Any:
    """A setting as its parameter takes it: YAML has only lists, texts for keys, and names for objects."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    hints = {
        typing.get_origin(one) or one: typing.get_args(one) for one in (typing.get_args(hint) if is_union else [hint])
    }
    parts = [part for own in hints.values() for part in own]
    if type(value) is dict and "class_path" in value:
        arguments = {**value.get("init_args", {}), **value.get("dict_kwargs", {})}
        cls = find(value["class_path"])
        # A parameter that calls its value to get such an object is given the way to make one.
        made = [own[-1] for kind, own in hints.items() if kind is Callable and own and isinstance(own[-1], type)]
        is_open = cls.__module__.startswith("torch.optim") and not {"params", "optimizer"} & arguments.keys()
        return create(cls, arguments, is_open or any(issubclass(cls, kind) for kind in made))
    if type(value) is list:
        kind = tuple if tuple in hints and list not in hints else list
        return kind(revive(item, parts[0] if parts else None) for item in value)
    if type(value) is dict:
        if records := [kind for kind in hints if hasattr(kind, "__dataclass_fields__")]:
            return create(records[0], value)
        of_keys, of_items = parts if len(parts) == 2 else (None, None)
        return {revive(key, of_keys): revive(item, of_items) for key, item in value.items()}
    if type(value) is not str or str in hints:
        return value
    if value in (".inf", "-.inf", ".nan"):
        return float(value.replace(".", ""))
    for kind in hints:
        if isinstance(kind, enum.EnumMeta):
            return kind[value] if value in kind.__members__ else kind(value)
        if kind in (int, float, pathlib.Path, torch.device):
            return kind(value)
        if kind in (type, Callable, torch.dtype):
            return find(value)
    return value


def create(cls: Any, arguments: Mapping[str, Any], is_open: bool = False) -> Any:
    try:
        hints = typing.get_type_hints(cls.__init__)
    except (NameError, TypeError):
        hints = {}
    arguments = {name: revive(value, hints.get(name)) for name, value in arguments.items()}
    return functools.partial(cls, **arguments) if is_open else cls(**arguments)


def build(class_path: str, settings: str, saved: Any, saved_as: str, weights: Mapping[str, Any]) -> Any:
    """`settings` are config.yaml's, as JSON. `saved` are the checkpoint's, which one parameter may have held whole."""
    cls = find(class_path)
    parameters = inspect.signature(cls).parameters
    if saved_as in parameters and saved_as != "kwargs":
        saved = {saved_as: saved}
    saved = dict(vars(saved) if isinstance(saved, argparse.Namespace) else saved or {})
    if "class_path" in saved:
        saved = {**saved.get("init_args", {}), **saved.get("dict_kwargs", {})}
    saved = {name: value for name, value in saved.items() if name not in ("_class_path", "_instantiator")}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    unused = {name: value for name, value in saved.items() if name not in parameters and not takes_any}
    # The saved value has its own type, so it stays unless the config says something else.
    changed = {name: value for name, value in json.loads(settings).items() if as_written(saved.get(name, ...)) != value}
    model = create(cls, {**{name: saved[name] for name in saved.keys() - unused.keys()}, **changed})
    if unused:
        model.hyper_parameters = saved
        getattr(model, "hparams", {}).update(unused)

    floats = {value.dtype for value in weights.values() if torch.is_tensor(value) and value.is_floating_point()}
    if len(floats) == 1:
        model.to(*floats)
    own = {name.replace("_orig_mod.", ""): name for name in model.state_dict()}
    weights = {name.replace("_orig_mod.", ""): value for name, value in weights.items()}
    if all(name.startswith("module.") and name not in own for name in weights):
        weights = {name.removeprefix("module."): value for name, value in weights.items()}
    model.load_state_dict({own.get(name, name): value for name, value in weights.items()})
    return model.eval()


def build_transformers(weights: dict[str, Any]) -> Any:
    """Luthier's own models are Transformers' classes."""
    import transformers

    files = ["config.json", "generation_config.json"]
    settings, generation = (json.loads(importer.load_text("transformers_files", name)) for name in files)
    config = transformers.AutoConfig.for_model(**settings)
    cls = getattr(transformers, settings["architectures"][0])
    model = cls.from_pretrained(None, config=config, state_dict=weights, dtype=config.dtype)
    if model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    return model.eval()
