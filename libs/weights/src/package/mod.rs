//! Models as `torch.package` archives, which hold weights, settings and source. Luthier writes one without running any of it.

mod archive;
mod context;
mod sources;

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, bail, ensure};
use luthier_protocol::{BadInput, Meter};
use safetensors::Dtype;
use serde_json::{Value, json};

use self::{archive::Contents, sources::Sources};
pub use self::{
    archive::is_package,
    context::{RunContext, expand},
};
use crate::{
    TensorFiles,
    torch::{
        Checkpoint,
        pickle::{Graph, Id, Node},
        storage_class,
    },
    view::View,
    weight_file::Container,
};

const LOADER: &str = "luthier_package";
/// Modules that are there wherever the model could be loaded.
const USUAL_MODULES: &str = "torch builtins __builtin__ collections copyreg copy_reg _codecs argparse pathlib functools \
    datetime enum types decimal fractions";

/// Each module that loading imports, and the name that brings it in.
type Modules = BTreeMap<String, String>;

#[derive(Clone, Copy, Default)]
pub struct PackageOptions<'a> {
    /// The folder of the model's source.
    pub code: Option<&'a Path>,
    /// As in `my_models.Net`.
    pub class: Option<&'a str>,
}

/// Gives notes on what loading the package will need.
pub fn package_checkpoint(
    context: &RunContext,
    options: PackageOptions,
    output: &Path,
    meter: &Meter,
) -> Result<Vec<String>> {
    let (contents, notes) = of_checkpoint(context, options).bad_input()?;
    contents.write(output, meter).map(|()| notes)
}

fn of_checkpoint(context: &RunContext, options: PackageOptions) -> Result<(Contents, Vec<String>)> {
    let (container, file) = Container::open(&context.checkpoint)?;
    let mut checkpoint = Checkpoint::read(container, file)?;
    checkpoint.weights(None)?;
    let (_, weights) = checkpoint.weights_entry(None)?;
    let Checkpoint { graph, root, storages, .. } = &mut checkpoint;
    ensure!(graph.entries(weights).next().is_some(), "it is a whole pickled module; save its `state_dict()` instead");

    let keys = ["hyper_parameters", "hparams_name", "datamodule_hyper_parameters"];
    let [saved, saved_as, of_data] = keys.map(|key| graph.get(*root, key).unwrap_or_else(|| graph.add(Node::None)));
    let (named, settings) = context.model()?;
    let remembered = ["_class_path", "class_path"].iter().find_map(|key| graph.text(graph.get(saved, key)?));
    let class = options.class.or(named.as_deref()).or(remembered);
    let class = class.context("its class is not known: config.yaml has no `model.class_path`; name it with --class")?;
    ensure!(class.contains('.'), "the class `{class}` needs its module, as in my_models.{class}");
    let sources = options.code.map(Sources::new).transpose()?;
    let class = match (class.strip_prefix("__main__."), &sources) {
        (Some(name), Some(sources)) => format!("{}.{name}", sources.script_with(name)?),
        (Some(name), None) => bail!("`{name}` was defined in the script that trained it; give its folder as --code"),
        (None, _) => class.into(),
    };

    let mut modules = BTreeMap::from([(class.rsplit_once('.').unwrap_or_default().0.to_owned(), class.clone())]);
    let mut names = BTreeMap::new();
    class_paths(&settings, &mut names);
    let both = graph.add_dict([(keys[0], saved), (keys[2], of_data)]);
    if let Err(error) = resolve_classes(graph, both, sources.as_ref(), (&mut modules, &mut names)) {
        let each: Vec<_> = [saved, of_data].into_iter().flat_map(|group| graph.entries(group).take(1000)).collect();
        let mut fails = |(name, value)| {
            Some(
                resolve_classes(graph, value, sources.as_ref(), (&mut modules, &mut names))
                    .err()?
                    .context(format!("the hyperparameter `{name}`")),
            )
        };
        return Err(each.into_iter().find_map(&mut fails).unwrap_or(error.context("its hyperparameters")));
    }
    resolve_classes(graph, weights, sources.as_ref(), (&mut modules, &mut BTreeMap::new())).context("its weights")?;
    let is_packed = |module: &str| sources.as_ref().is_some_and(|sources| sources.has(module));
    // The package's own folder has that name, so nothing outside can.
    let is_hidden = |module: &String| top(module) == "model" && !is_packed(module);
    ensure!(
        !modules.keys().any(is_hidden),
        "a module called `model` must be within the package; give its folder as --code"
    );
    modules.extend(names.into_iter().filter(|(module, _)| !is_hidden(module)));
    let mut contents =
        Contents::new(json!({"class": class, "checkpoint": context.file_name(), "experiment": context.experiment()?}));
    let (files, imported) =
        sources.as_ref().map(|sources| sources.gather(modules.keys())).transpose()?.unwrap_or_default();
    let needed = modules
        .iter()
        .filter(|(module, _)| !is_packed(module) && !USUAL_MODULES.split(' ').any(|usual| usual == top(module)));
    let notes = needed
        .map(|(module, name)| {
            format!("it lacks the source of {name}, so `{module}` must be installed where it is loaded")
        })
        .collect();
    if let Some(code) = options.code {
        ensure!(!files.is_empty(), "{} has no source for {class}", code.display());
        let (module, own) = class.rsplit_once('.').unwrap_or_default();
        let mention = regex::bytes::Regex::new(&format!(r"\b{}\b|import \*", regex::escape(own)))?;
        let is_known = !is_packed(module) || files.iter().any(|(_, text)| mention.is_match(text));
        ensure!(is_known, "the source of `{module}` has nothing called `{own}`");
    }
    contents.files.extend(
        files
            .into_iter()
            .map(|(path, text)| (if path == "model.py" { "model/__init__.py".into() } else { path }, text)),
    );
    contents
        .modules
        .extend(modules.keys().filter(|module| !is_packed(module)).map(|module| top(module).into()).chain(imported));
    for path in context.configs() {
        contents
            .files
            .push((format!("package_header/{}", path.file_name().unwrap_or_default().display()), fs::read(&path)?));
    }
    let arguments = vec![graph.add_text(&class), graph.add_text(&settings.to_string()), saved, saved_as, weights];
    let model = graph.add_call(LOADER, "build", arguments);
    contents.add_pickle("model/model.pkl", graph, model, storages)?;
    let both = graph.add_call(LOADER, "prepared", vec![both]);
    contents.add_pickle("model/hyper_parameters.pkl", graph, both, storages)?;
    Ok((contents, notes))
}

fn top(module: &str) -> &str {
    module.split('.').next().unwrap_or(module)
}

/// Settings name classes by `class_path`, and sometimes by a plain dotted name.
fn class_paths(settings: &Value, modules: &mut Modules) {
    match settings {
        Value::Array(items) => items.iter().for_each(|item| class_paths(item, modules)),
        Value::Object(keys) => keys.values().for_each(|value| class_paths(value, modules)),
        Value::String(name) => note_class(name, modules),
        _ => {}
    }
}

fn note_class(name: &str, modules: &mut Modules) {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_alphabetic() || c == '_')
            && word.chars().all(|c| c.is_alphanumeric() || c == '_')
    };
    let is_class = |(module, own): &(&str, &str)| own.starts_with(char::is_uppercase) || top(module) == "torch";
    if let Some((module, _)) = name.rsplit_once('.').filter(is_class).filter(|_| name.split('.').all(is_word)) {
        modules.entry(module.into()).or_insert(name.into());
    }
}

/// Notes the modules of the objects within `value`, and of the texts that may be classes' names. A class of the training script's gets that script's name.
fn resolve_classes(
    graph: &mut Graph,
    value: Id,
    sources: Option<&Sources>,
    (modules, names): (&mut Modules, &mut Modules),
) -> Result<()> {
    for id in graph.pickle(value)?.1 {
        match &mut graph.nodes[id] {
            Node::Global(global) => {
                let (module, name) = &mut **global;
                ensure!(
                    !name.contains(['.', '\n']),
                    "it holds a {module}.{name}, and a package cannot name a class within another"
                );
                if module == "__main__" {
                    let advice = || {
                        format!(
                            "it holds a {name}, which the training script defined; give that script's folder as --code"
                        )
                    };
                    *module = sources.with_context(advice)?.script_with(name)?;
                }
                modules.entry(module.clone()).or_insert(format!("{module}.{name}"));
            }
            Node::Text(name) if !name.starts_with("lightning.") => note_class(name, names),
            _ => {}
        }
    }
    Ok(())
}

/// Packages a Transformers folder, with its other files as resources.
pub fn package_model(folder: &Path, name: &str, output: &Path, meter: &Meter) -> Result<()> {
    let (mut graph, mut storages, mut weights) = (Graph::default(), std::collections::HashMap::new(), Vec::new());
    for (name, view) in TensorFiles::open_model(folder)?.views() {
        let key = storages.len().to_string();
        let mut count = |count: usize| graph.add(Node::Int(count as i64));
        let strides = (1..=view.shape.len()).map(|index| count(view.shape[index..].iter().product())).collect();
        let (shape, [offset, elements]) =
            (view.shape.iter().map(|&length| count(length)).collect(), [0, view.elements()].map(count));
        let [word, stored, device] = ["storage", &key, "cpu"].map(|text| graph.add_text(text));
        let class = graph.add_global("torch", storage_class(view.dtype));
        let [reference, shape, strides] =
            [vec![word, class, stored, device, elements], shape, strides].map(|items| graph.add(Node::Tuple(items)));
        let storage = graph.add(Node::Persistent(reference));
        weights.push((name, graph.add_call("torch._utils", "_rebuild_tensor", vec![storage, offset, shape, strides])));
        storages.insert(key, View { dtype: Dtype::U8, shape: vec![view.bytes() as usize], ..view });
    }
    let mut contents = Contents::new(json!({"experiment": name}));
    for file in fs::read_dir(folder)? {
        let (path, name) = file.map(|file| (file.path(), file.file_name().display().to_string()))?;
        if !name.contains(".safetensors") {
            contents.files.push((format!("transformers_files/{name}"), fs::read(path)?));
        }
    }
    let weights = graph.add_dict(weights);
    let model = graph.add_call(LOADER, "build_transformers", vec![weights]);
    contents.add_pickle("model/model.pkl", &mut graph, model, &storages)?;
    contents.write(output, meter)
}
