//! H2O LLM Studio's `checkpoint.pth`, which has the whole model: its backbone, maybe quantised, any adapter, and any head.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, bail, ensure};
use luthier_arch::{BLOCK, Layout, ModelConfig, TaskHead, TensorLayout, read_json};
use luthier_protocol::{Meter, RunFolder, atomic};
use luthier_recipe::{Quantization, Recipe};
use ndarray::{Array2, ArrayView2, linalg::general_mat_mul, s};
use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::Value;

use crate::{
    AdapterConfig, BaseModel, Blocks, FloatType, Origin,
    adapter::Extras,
    base_model::NEOX_HEAD,
    reader::Entry,
    view::View,
    weight_file::WeightFile,
    writer::{self, Described, Slot},
};

pub struct H2oCheckpoint {
    /// Under Transformers' names, with bitsandbytes' scales.
    backbone: BTreeMap<String, View>,
    /// Under the names of PEFT's files.
    adapter: BTreeMap<String, View>,
    /// `[outputs, vocabulary]`: it reads the logits.
    head: Option<View>,
    /// H2O adapts GPT-NeoX's last layer too, since its name lacks `head`. That change goes into the backbone.
    last_layer: Option<[View; 2]>,
}

impl H2oCheckpoint {
    pub fn open(path: &Path) -> Result<Self> {
        let mut checkpoint = Self { backbone: BTreeMap::new(), adapter: BTreeMap::new(), head: None, last_layer: None };
        for (name, view) in WeightFile::open(path, None)?.tensors {
            // What is left is a loss's constants, or the reference model of a preference run.
            match name.split_once('.').unwrap_or_default() {
                ("classification_head" | "regression_head", "weight") => checkpoint.head = Some(view),
                ("backbone", name) if name.contains(".lora_") => {
                    checkpoint.adapter.insert(name.replace(".default", "").replace("vector.weight", "vector"), view);
                }
                ("backbone", name) => {
                    checkpoint
                        .backbone
                        .insert(name.trim_start_matches("base_model.model.").replace(".base_layer", ""), view);
                }
                _ => {}
            }
        }
        ensure!(
            !checkpoint.backbone.is_empty(),
            "{} has no `backbone`, so H2O LLM Studio did not write it",
            path.display()
        );
        let [a, b] =
            ["A", "B"].map(|side| checkpoint.adapter.remove(&format!("base_model.model.embed_out.lora_{side}.weight")));
        checkpoint.last_layer = a.zip(b).map(Into::into);
        Ok(checkpoint)
    }

    pub fn outputs(&self) -> Option<usize> {
        self.head.as_ref()?.shape.first().copied()
    }

    /// Writes the backbone as it was trained on, with the `config.json` of the folder `published`.
    pub fn save_backbone(&self, published: &Path, recipe: &Recipe, folder: &Path, meter: &Meter) -> Result<BaseModel> {
        let mut json: Value = read_json(&published.join("config.json"))?;
        let embedding = self.backbone.get(&Layout::of(&ModelConfig::parse(&json)?).embedding.name);
        let embedding = embedding.context("its weights are not those of its llm_backbone")?;
        json["vocab_size"] = embedding.shape.first().copied().into();
        let layout = Layout::of(&ModelConfig::parse(&json)?);
        let is_scale = |name: &str| [".weight.", ".SCB", ".weight_format"].iter().any(|part| name.contains(part));
        let is_copy = |name: &str, view: &View| {
            name != layout.embedding.name
                && view.offset == embedding.offset
                && (json["tie_word_embeddings"] != false || name != Layout::HEAD)
        };
        let (mut described, mut views) = (Vec::new(), Vec::new());
        for (name, view) in self.backbone.iter().filter(|(name, view)| !is_scale(name) && !is_copy(name, view)) {
            let quantised = layout.linears().find(|linear| linear.weight.name == *name && !view.is_float());
            ensure!(
                quantised.is_none_or(|linear| !linear.transposed),
                "a quantised GPT-2 is not supported; use its adapter_model folder"
            );
            let (dtype, shape) =
                quantised.map_or((view.dtype, &view.shape), |linear| (Dtype::F16, &linear.weight.shape));
            let dtype = if name == NEOX_HEAD && self.last_layer.is_some() { Dtype::F32 } else { dtype };
            described.push(Described { name: name.clone(), dtype, shape: shape.clone() });
            views.push(view);
        }
        atomic::write_json(&folder.join("config.json"), &json)?;
        meter.begin("converting", described.iter().map(Described::bytes).sum());
        writer::write_in_parallel(
            &folder.join("model.safetensors"),
            &described,
            &writer::usual_metadata(),
            meter,
            |index, slot| {
                let (view, Described { name, dtype, shape }) = (views[index], &described[index]);
                match &self.last_layer {
                    Some(factors) if name == NEOX_HEAD => add_update(view, factors, shaped(recipe)?.scale(), slot),
                    _ if view.dtype == *dtype => {
                        view.pieces().into_par_iter().try_for_each(|piece| slot.copy(view, piece))
                    }
                    _ => self.dequantise(name, shape, slot).with_context(|| format!("the tensor `{name}`")),
                }
            },
        )?;
        BaseModel::open(folder)
    }

    /// bitsandbytes computes with fp16 values.
    fn dequantise(&self, name: &str, shape: &[usize], slot: Slot) -> Result<()> {
        let (view, elements) = (&self.backbone[name], shape[0] * shape[1]);
        let scales = |name: String, count: usize| {
            let scales =
                self.backbone.get(&name).filter(|scales| scales.dtype == Dtype::F32 && scales.elements() == count);
            scales
                .context(
                    "it is quantised, and its scales were not saved; use the run's adapter_model folder as a model",
                )?
                .read_f32(0, count)
        };
        let values = match view.dtype {
            Dtype::U8
                if view.elements() == elements.div_ceil(2)
                    && !self.backbone.contains_key(&format!("{name}.quant_state.bitsandbytes__fp4")) =>
            {
                let (scales, mut values) =
                    (scales(format!("{name}.absmax"), elements.div_ceil(BLOCK))?, vec![0.0; elements]);
                Blocks { codes: view.read_as(0, view.elements())?, scales }.restore(&mut values, Quantization::Nf4);
                values
            }
            Dtype::I8 if view.shape == shape => {
                let (scales, codes) =
                    (scales(name.replace(".weight", ".SCB"), shape[0])?, view.read_as::<i8>(0, elements)?);
                codes
                    .chunks(shape[1])
                    .zip(scales)
                    .flat_map(|(row, scale)| row.iter().map(move |&code| f32::from(code) * scale / 127.0))
                    .collect()
            }
            _ => bail!("it is quantised in a way that is not supported"),
        };
        slot.put(0, &FloatType::Fp16.encode(&values).context("it has values that are not finite")?)
    }

    /// The head times the layer that gives the logits: one matrix that reads the hidden state, as Luthier's heads do.
    /// One output becomes two, the first zero, where `head` has two labels.
    pub fn fold_head(&self, base: &mut BaseModel, head: TaskHead) -> Result<Vec<f32>> {
        let (view, vocabulary, width) =
            (self.head.as_ref().context("it has no head")?, base.config.vocabulary, base.config.width);
        ensure!(
            base.config.logit_cap.is_none(),
            "its head reads capped logits, which no head on the hidden state equals"
        );
        let (outputs, labels) = (self.outputs().unwrap_or_default(), head.labels.len());
        ensure!(
            view.shape == [outputs, vocabulary] && (labels == outputs || (outputs, labels) == (1, 2)),
            "its head has shape {:?}, which does not fit its cfg.yaml",
            view.shape
        );
        let own = matrix(view)?.mapv(f64::from);
        let mut folded = Array2::zeros((labels, width));
        for run in base.tensors.get(base.layout.head.as_ref().unwrap_or(&base.layout.embedding))?.blocks() {
            let (start, values) = run?;
            let (first, rows) =
                (start / width, ArrayView2::from_shape((values.len() / width, width), &values)?.mapv(f64::from));
            general_mat_mul(
                1.0,
                &own.slice(s![.., first..first + rows.nrows()]),
                &rows,
                1.0,
                &mut folded.slice_mut(s![labels - outputs.., ..]),
            );
        }
        base.replace(Layout::TASK_HEAD, Entry::zeros(&[labels, width]));
        base.config.task_head = Some(head);
        base.reconcile()?;
        Ok(folded.iter().map(|&value| value as f32).collect())
    }

    /// Writes the run's `model/`, which has its tokenizer already. Without an adapter, that takes the place of `base/`.
    pub fn save_model(
        &self,
        base: &BaseModel,
        head: Option<&[f32]>,
        (recipe, origin): (&Recipe, Origin),
        run: &RunFolder,
    ) -> Result<()> {
        let float = base
            .tensors
            .views()
            .filter_map(|(_, view)| FloatType::of(view.dtype))
            .reduce(|a, b| if a == b { a } else { FloatType::Fp32 });
        let float = float.filter(|_| head.is_none() && self.adapter.is_empty()).unwrap_or(FloatType::Fp32);
        let write = |tensor: &TensorLayout, out: &mut dyn std::io::Write| {
            let values = match (self.adapter.get(&tensor.name), head) {
                (Some(view), _) if view.shape == tensor.shape => view.read_f32(0, view.elements())?,
                (_, Some(head)) if tensor.name == Layout::TASK_HEAD => head.into(),
                _ => return base.write_values(tensor, float, out),
            };
            Ok(out.write_all(bytemuck::cast_slice(&values))?)
        };
        if self.adapter.is_empty() {
            base.save_with(&run.model(), float, write)?;
            return origin.save(&run.model()).and_then(|()| Ok(fs::remove_dir_all(&base.folder)?));
        }
        let names = self.adapter.keys().filter_map(|name| name.strip_suffix(".lora_A.weight")?.rsplit('.').next());
        let config = AdapterConfig {
            base_model_name_or_path: RunFolder::BASE_FROM_MODEL.into(),
            target_modules: names.map(String::from).collect::<std::collections::BTreeSet<_>>().into_iter().collect(),
            modules_to_save: head.map(|_| "score".into()).into_iter().collect(),
            extras: Extras {
                base_hash: Some(base.hash()?),
                task_head: base.config.task_head.clone(),
                ..Extras::default()
            },
            ..shaped(recipe)?
        };
        let layers = config.layers(&base.layout)?;
        let expected: BTreeMap<_, _> =
            layers.iter().flat_map(|layer| layer.tensors()).map(|tensor| (&tensor.name, &tensor.shape)).collect();
        ensure!(
            self.adapter.iter().map(|(name, view)| (name, &view.shape)).eq(expected),
            "its adapter is not the one that its cfg.yaml describes"
        );
        origin.save(&base.folder).and_then(|()| config.save(&run.model(), base, write))
    }
}

fn shaped(recipe: &Recipe) -> Result<AdapterConfig> {
    let lora = recipe.lora.get().context("it has an adapter, but its cfg.yaml has `lora: false`")?;
    Ok(AdapterConfig {
        rank: lora.rank.unwrap_or_default(),
        alpha: lora.alpha.unwrap_or_default(),
        dropout: lora.dropout,
        use_rslora: lora.rslora == Some(true),
        use_dora: lora.dora == Some(true),
        ..AdapterConfig::default()
    })
}

fn matrix(view: &View) -> Result<Array2<f32>> {
    let [rows, columns] = view.shape[..] else { bail!("a tensor of shape {:?} should be a matrix", view.shape) };
    Ok(Array2::from_shape_vec((rows, columns), view.read_f32(0, view.elements())?)?)
}

fn add_update(weight: &View, [a, b]: &[View; 2], scale: f64, slot: Slot) -> Result<()> {
    let (mut sum, a, b) = (matrix(weight)?, matrix(a)?, matrix(b)?);
    ensure!(
        (b.nrows(), a.ncols()) == sum.dim() && a.nrows() == b.ncols(),
        "the adapter of its last layer does not fit it"
    );
    general_mat_mul(scale as f32, &b, &a, 1.0, &mut sum);
    slot.put(0, bytemuck::cast_slice(sum.as_slice().unwrap_or_default()))
}
