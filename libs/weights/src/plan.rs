//! Which of a model's weights a recipe trains, and at what rates.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use luthier_arch::{DropoutRates, Layout, ModelConfig, TensorLayout, Workload};
use luthier_recipe::{Lora, NoneWord, OrNone, Quantization, Recipe};

use crate::{AdapterConfig, LoraLayer, adapter::Extras, quantise};

pub struct Plan {
    /// Absent where there is none, or where a starting adapter is merged into the weights.
    pub adapter: Option<AdapterConfig>,
    pub layers: Vec<LoraLayer>,
    /// The model's own tensors that are trained.
    pub trained: Vec<TensorLayout>,
    pub quantization: Option<Quantization>,
    pub dropout: DropoutRates,
}

impl Plan {
    /// `start` is the adapter that the run begins from, and `replaced` are tensors that the base model's folder lacks.
    /// Fills in the recipe's `lora` and `quantization`.
    pub fn new(
        recipe: &mut Recipe,
        config: &ModelConfig,
        start: Option<&AdapterConfig>,
        replaced: &HashSet<String>,
    ) -> Result<Self> {
        let (layout, inherited) = (Layout::of(config), start.and_then(|start| start.extras.quantization));
        let (adds_tokens, trains) = (!recipe.data.added_tokens.is_empty(), !recipe.only_evaluates());
        let rate = recipe.training.dropout.or(recipe.model.described().map(|model| model.dropout));
        let dropout = rate.map_or(config.dropout, |rate| DropoutRates::everywhere(config.family, rate));
        let OrNone::Some(lora) = &mut recipe.lora else {
            let frozen =
                named(&layout, &recipe.training.freeze, |tensor| tensor.name.clone()).context("training.freeze")?;
            ensure!(
                frozen.iter().all(|tensor| tensor.name != Layout::TASK_HEAD),
                "training.freeze: the head of `task: {}` starts at zero, and must be trained",
                recipe.task
            );
            let is_constant =
                |name: &str| name == Layout::LOGIT_BIAS || (!config.learns_biases && name.ends_with(".bias"));
            let trained: Vec<_> = layout
                .tensors()
                .into_iter()
                .filter(|tensor| !frozen.contains(tensor) && !is_constant(&tensor.name))
                .cloned()
                .collect();
            ensure!(!trained.is_empty(), "training.freeze leaves nothing to train");
            return Self { adapter: None, layers: Vec::new(), trained, quantization: inherited, dropout }
                .checked(recipe, &layout);
        };
        let mut adapter = shape(lora, &layout, start)?;
        let unfreeze = lora
            .unfreeze
            .get_or_insert_with(|| if adds_tokens { vec!["embed".into(), "head".into()] } else { Vec::new() });
        let mut trained =
            named(&layout, unfreeze, |tensor| format!("{}.weight", tensor.module())).context("lora.unfreeze")?;
        trained.retain(|tensor| tensor.name != Layout::LOGIT_BIAS);
        ensure!(
            config.encoder.is_none() || !trained.contains(&&layout.embedding),
            "lora.unfreeze: an adapter cannot hold the embedding that an encoder and a decoder share; set `lora: none`, with any training.freeze"
        );
        trained.extend(
            layout.head.iter().filter(|head| config.task_head.is_some() && !trained.contains(head)).collect::<Vec<_>>(),
        );
        let whole =
            layout.tensors().into_iter().filter(|tensor| trained.contains(tensor) || replaced.contains(&tensor.name));
        adapter.modules_to_save = whole.map(|tensor| tensor.module().to_owned()).collect();
        adapter.modules_to_save.dedup();

        let layers = adapter.layers(&layout).context("lora.targets")?;
        ensure!(!layers.is_empty(), "lora.unfreeze leaves no layer to adapt; to train them all, set `lora: none`");
        if let Some(start) = start
            .filter(|start| !start.target_modules.is_empty() && start.layers(&layout).is_ok_and(|own| own != layers))
        {
            bail!("lora.targets: the starting adapter has {}; {RESHAPE}", start.target_modules.join(", "));
        }
        let usual = inherited.map_or(OrNone::None(NoneWord::None), OrNone::Some);
        let quantization = recipe.quantization.get_or_insert(usual).get().copied();
        adapter.extras = Extras {
            base_hash: None,
            continues: start.is_some(),
            quantization,
            task_head: config.task_head.clone(),
            vocabulary: Some(config.vocabulary),
        };
        let is_used = trains || start.is_some();
        let trained = trained.into_iter().cloned().collect();
        Self { adapter: is_used.then_some(adapter), layers, trained, quantization, dropout }.checked(recipe, &layout)
    }

    fn checked(mut self, recipe: &Recipe, layout: &Layout) -> Result<Self> {
        for part in recipe.training.learning_rates.keys() {
            let mut all = self.trained.iter().chain(self.layers.iter().flat_map(LoraLayer::tensors));
            ensure!(
                all.any(|tensor| layout.is_named(&tensor.name, part)),
                "training.learning_rates: `{part}` names no weight that is trained; {NAMES}"
            );
        }
        if recipe.only_evaluates() {
            (self.trained, self.layers) = Default::default();
        }
        Ok(self)
    }

    pub fn workload(
        &self,
        recipe: &Recipe,
        config: &ModelConfig,
        value_bytes: u64,
        fused: bool,
        on_gpu: bool,
    ) -> Workload {
        let size = |tensor: &TensorLayout| tensor.elements() as u64;
        let layout = Layout::of(config);
        let frozen = layout.linears().map(|linear| &linear.weight).filter(|weight| !self.trained.contains(weight));
        Workload {
            value_bytes,
            trained: self.trained.iter().map(size).collect(),
            adapter_parameters: self.layers.iter().flat_map(LoraLayer::tensors).map(size).sum(),
            state_bytes: recipe.training.optimizer.state_bytes(),
            quantised: self.quantization.map_or((0, 0.0), |kind| (frozen.map(size).sum(), quantise::bits(kind))),
            dora: self.adapter.as_ref().is_some_and(|adapter| adapter.use_dora),
            adapter_dropout: self.adapter.as_ref().is_some_and(|adapter| adapter.dropout > 0.0),
            recompute: recipe.training.recompute || recipe.only_evaluates(),
            fused,
            scored_keys: match fused || (self.dropout.attention == 0.0 && !config.family.is_t5()) {
                true => 0,
                false => recipe.data.max_length.unwrap_or(config.context),
            },
            on_gpu,
        }
    }
}

const RESHAPE: &str =
    "leave the setting out, or start from `luthier export --format merged` to give a new adapter another shape";
const NAMES: &str = "give `embed`, `layer`, `head`, or part of a tensor's name, such as `mlp` or `layers.0.`";

/// The tensors whose `key` has one of `parts`.
fn named<'a>(
    layout: &'a Layout,
    parts: &[String],
    key: impl Fn(&TensorLayout) -> String,
) -> Result<Vec<&'a TensorLayout>> {
    let (tensors, has) = (layout.tensors(), |tensor: &TensorLayout, part: &String| layout.is_named(&key(tensor), part));
    match parts.iter().find(|part| !tensors.iter().any(|tensor| has(tensor, part))) {
        Some(part) => bail!("`{part}` names no layer; {NAMES}"),
        None => Ok(tensors.into_iter().filter(|tensor| parts.iter().any(|part| has(tensor, part))).collect()),
    }
}

/// A starting adapter goes on as it is.
fn shape(lora: &mut Lora, layout: &Layout, start: Option<&AdapterConfig>) -> Result<AdapterConfig> {
    fn settle<T: Copy + PartialEq + std::fmt::Display>(
        key: &str,
        slot: &mut Option<T>,
        start: Option<T>,
        usual: T,
    ) -> Result<T> {
        let value = *slot.get_or_insert(start.unwrap_or(usual));
        ensure!(
            start.is_none_or(|start| start == value),
            "lora.{key}: the starting adapter has {}; {RESHAPE}",
            start.unwrap_or(usual)
        );
        Ok(value)
    }
    let rank = settle("rank", &mut lora.rank, start.map(|start| start.rank), 16)?;
    let inherited = start.map(|start| start.target_modules.clone()).filter(|targets| !targets.is_empty());
    Ok(AdapterConfig {
        rank,
        alpha: settle("alpha", &mut lora.alpha, start.map(|start| start.alpha), 2.0 * rank as f64)?,
        use_rslora: settle("rslora", &mut lora.rslora, start.map(|start| start.use_rslora), false)?,
        use_dora: settle("dora", &mut lora.dora, start.map(|start| start.use_dora), false)?,
        dropout: lora.dropout,
        target_modules: lora.targets.get_or_insert_with(|| inherited.unwrap_or_else(|| layout.target_names())).clone(),
        ..AdapterConfig::default()
    })
}
