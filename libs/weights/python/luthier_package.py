"""Builds the model of a package. It runs within torch.package, when `model.pkl` is loaded."""

import argparse
import enum
import functools
import inspect
import json
import pathlib
import sys
import typing
from collections.abc import Mapping
from typing import Any

import torch
import torch_package_importer as importer


class SharedModules(dict[str, Any]):
    """Dataclasses and type hints look a class's module up in `sys.modules`."""

    def __setitem__(self, name: str, module: Any) -> None:
        super().__setitem__(name, module)
        if getattr(module, "__name__", "").startswith("<torch_package"):
            sys.modules[module.__name__] = module


importer.modules = SharedModules(importer.modules)


def find(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importer.import_module(module), name)


def revive(value: Any, hint: Any = None) -> Any:
    """A setting as its parameter takes it: YAML has only names for objects, classes and enums."""
    if type(value) is dict and "class_path" in value:
        return create(find(value["class_path"]), {**value.get("init_args", {}), **value.get("dict_kwargs", {})})
    if type(value) is str and value in (".inf", "-.inf", ".nan"):
        return float(value.replace(".", ""))
    if type(value) in (list, tuple):
        return type(value)(revive(item) for item in value)
    kinds = [typing.get_origin(kind) or kind for kind in (hint, *typing.get_args(hint))]
    if type(value) is dict:
        records = [kind for kind in kinds if hasattr(kind, "__dataclass_fields__") and dict not in kinds]
        return create(records[0], value) if records else {key: revive(item) for key, item in value.items()}
    for kind in kinds if type(value) is str and str not in kinds else []:
        if isinstance(kind, enum.EnumMeta):
            return kind[value] if value in kind.__members__ else kind(value)
        if kind is pathlib.Path:
            return kind(value)
        if kind in (type, typing.get_origin(typing.Callable)):
            return find(value)
    return value


def create(cls: Any, arguments: Mapping[str, Any]) -> Any:
    try:
        hints = typing.get_type_hints(cls.__init__)
    except (NameError, TypeError):
        hints = {}
    arguments = {name: revive(value, hints.get(name)) for name, value in arguments.items()}
    # LightningCLI describes an optimiser or a schedule without what it will act on.
    is_open = cls.__module__.startswith("torch.optim") and not {"params", "optimizer"} & arguments.keys()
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
    model = create(cls, {**{name: saved[name] for name in saved.keys() - unused.keys()}, **json.loads(settings)})
    if unused:
        model.hyper_parameters = saved
        getattr(model, "hparams", {}).update(unused)

    types = {value.dtype for value in weights.values() if torch.is_tensor(value) and value.is_floating_point()}
    if len(types) == 1:
        model.to(*types)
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
