//! LoRA files as kohya's scripts, diffusers, PEFT and LyCORIS write them.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use luthier_protocol::{BadInput, Meter};
use serde_json::{Map, Value};

use crate::{
    FloatType,
    convert::{Rewritten, rewrite},
    weight_file::{WeightFile, some_of},
};

/// diffusers' LoraConfig, as JSON.
const CONFIG_KEY: &str = "lora_adapter_metadata";
/// A scaled tensor's error may be this share of its size. Rounding to fp16 costs a fifth of it, above the subnormals.
const FINE_ERROR: f64 = 1e-3;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The change is proportional to it, and to no other such part of the same term.
    Linear,
    /// Its first dimension is the rank.
    Down,
    Other,
    /// It makes the change one that no factor scales.
    Nonlinear,
}

/// The words that name a module's parts, and the method that each belongs to.
const PARTS: [(&str, Role, &str); 9] = [
    ("lora_up lora_B up lora_embedding_B", Role::Linear, "LoRA"),
    ("lora_down lora_A down lora_embedding_A", Role::Down, "LoRA"),
    ("hada_w1_a", Role::Linear, "LoHa"),
    ("lokr_w1 lokr_w1_a", Role::Linear, "LoKr"),
    ("diff diff_b w_norm b_norm", Role::Linear, "full difference"),
    ("a2 b2", Role::Linear, "GLoRA"),
    ("dora_scale lora_magnitude_vector", Role::Nonlinear, "DoRA"),
    ("oft_blocks oft_diag oft_R boft_R boft_s rescale", Role::Nonlinear, "OFT"),
    (
        "alpha lora_mid base_layer a1 b1 bm hada_w1_b hada_w2_a hada_w2_b hada_t1 hada_t2 lokr_w1_b lokr_w2 lokr_w2_a lokr_w2_b lokr_t2",
        Role::Other,
        "",
    ),
];

struct Part<'a> {
    module: &'a str,
    role: Role,
    method: &'static str,
}

impl<'a> Part<'a> {
    /// After its word, a name may have an index or an adapter's name, and `weight` or `bias`.
    fn of(name: &'a str) -> Option<Self> {
        name.rmatch_indices('.').take(3).find_map(|(at, _)| {
            let (module, word) = (&name[..at], name[at + 1..].split('.').next()?);
            let &(_, role, method) = PARTS.iter().find(|(words, ..)| words.split(' ').any(|own| own == word))?;
            // Whole models have layers called `up` and `down` too.
            let is_lora = !["up", "down"].contains(&word)
                || module.trim_end_matches(|c: char| c.is_ascii_digit()).ends_with("lora")
                || module.ends_with("lora_linear_layer");
            is_lora.then_some(Self { module, role, method })
        })
    }
}

/// The methods and the ranks in a file of tensors with these names and shapes.
pub(crate) fn summarise<'a>(
    tensors: impl Iterator<Item = (&'a str, &'a [usize])>,
) -> Option<(usize, BTreeSet<&'static str>, BTreeSet<usize>)> {
    let (mut modules, mut methods, mut ranks) = (HashSet::new(), BTreeSet::new(), BTreeSet::new());
    for (name, part, shape) in tensors.filter_map(|(name, shape)| Some((name, Part::of(name)?, shape))) {
        if part.role == Role::Down || name.contains(".hada_w1_b") || name.contains(".lokr_w2_b") {
            ranks.extend(shape.first());
        }
        if part.role != Role::Other {
            modules.insert(part.module);
            methods.insert(part.method);
        }
    }
    (!modules.is_empty()).then_some((modules.len(), methods, ranks))
}

fn open(input: &Path) -> Result<WeightFile> {
    let file = WeightFile::open(input, None)?;
    let is_lora = summarise(file.tensors.iter().map(|(name, view)| (name.as_str(), &view.shape[..]))).is_some();
    ensure!(
        is_lora,
        "{} is not a LoRA: it has {}",
        input.display(),
        some_of(file.tensors.iter().take(3).map(|(name, _)| name))
    );
    Ok(file)
}

/// An `alpha` is never rounded, since that would change the strength.
fn in_precision(file: &mut WeightFile, float: Option<FloatType>) -> Vec<Rewritten> {
    let cast = |tensor: (String, _)| match tensor.0.ends_with(".alpha") {
        true => Rewritten::new(tensor, None),
        false => Rewritten::new(tensor, float),
    };
    file.tensors.drain(..).map(cast).collect()
}

/// Multiplies one factor of each module's change, which works with and without an `alpha`.
pub fn rescale(
    input: &Path,
    factor: f64,
    float: Option<FloatType>,
    output: &Path,
    meter: &Meter,
) -> Result<Vec<String>> {
    let mut file = open(input).bad_input()?;
    let mut tensors = in_precision(&mut file, float);
    let mut notes = scale(&mut tensors, factor, float).bad_input()?;
    notes.extend(rewrite(&tensors, file.metadata, output, meter)?);
    Ok(notes)
}

fn scale(tensors: &mut [Rewritten], factor: f64, float: Option<FloatType>) -> Result<Vec<String>> {
    let (mut is_scaled, mut widened) = (BTreeMap::<String, bool>::new(), 0);
    // Embeddings that come with a LoRA are no part of its change.
    for tensor in tensors.iter_mut().filter(|tensor| !tensor.name.starts_with("bundle_emb.")) {
        let name = tensor.name.clone();
        let Some(Part { module, role, method }) = Part::of(&name).filter(|_| !name.ends_with("base_layer.bias")) else {
            bail!(
                "`{name}` is no part of a low-rank change: it replaces a weight, and only the base model could say by how much"
            );
        };
        ensure!(
            role != Role::Nonlinear,
            "`{name}` is {method}'s, whose change is not linear, so no rescaling is exact"
        );
        if role != Role::Other {
            *is_scaled.entry(module.into()).or_default() |= role == Role::Linear;
        }
        if role != Role::Linear {
            continue;
        }
        ensure!(tensor.view.is_float(), "`{name}` is {}, and not a float", tensor.view.dtype);
        (tensor.factor, tensor.float) = (factor, float.or(FloatType::of(tensor.view.dtype)).or(Some(FloatType::Fp32)));
        if tensor.float == Some(FloatType::Fp16) {
            match (float, error_in_fp16(tensor)?) {
                (_, error) if error <= FINE_ERROR => {}
                (None, _) => (tensor.float, widened) = (Some(FloatType::Fp32), widened + 1),
                (Some(_), error) => ensure!(
                    error <= 10.0 * FINE_ERROR,
                    "fp16 cannot hold `{name}` at this strength; choose bf16 or fp32"
                ),
            }
        }
    }
    let unscaled = is_scaled.iter().find(|(_, is_scaled)| !**is_scaled);
    unscaled.map_or(Ok(()), |(module, _)| Err(anyhow::anyhow!("`{module}` lacks the part that would be scaled")))?;
    let widened =
        (widened > 0).then(|| format!("{widened} tensors became fp32, since fp16 cannot hold them at this strength"));
    Ok([format!("scaled {} modules by {factor}", is_scaled.len())].into_iter().chain(widened).collect())
}

/// As a share of the tensor's size.
fn error_in_fp16(tensor: &Rewritten) -> Result<f64> {
    let (mut error, mut size) = (0.0, f64::MIN_POSITIVE);
    for piece in tensor.view.pieces() {
        for value in tensor.values(piece)?.into_iter().filter(|value| value.is_finite()) {
            error += f64::from(half::f16::from_f32(value).to_f32() - value).powi(2);
            size += f64::from(value).powi(2);
        }
    }
    Ok((error / size).sqrt())
}

/// The start of a name, where that is a text encoder's.
fn text_encoder(name: &str) -> Option<&str> {
    let after = |start: &str, ends: &[char]| {
        let rest = name.strip_prefix(start)?.trim_start_matches(|c: char| c.is_ascii_digit());
        rest.starts_with(ends).then(|| &name[..name.len() - rest.len()])
    };
    let named =
        name.strip_prefix("text_encoders.").and_then(|rest| Some(&name[.."text_encoders.".len() + rest.find('.')?]));
    let kohya = ["lora_te", "lora_prior_te", "lycoris_te"].iter().find_map(|start| after(start, &['_']));
    named.or(kohya).or(["text_encoder", "text_encoder_", "te"].iter().find_map(|start| after(start, &['.'])))
}

pub fn strip_text_encoders(
    input: &Path,
    clip_only: bool,
    float: Option<FloatType>,
    output: &Path,
    meter: &Meter,
) -> Result<Vec<String>> {
    let mut file = open(input).bad_input()?;
    let mut notes = strip(&mut file, clip_only).bad_input()?;
    notes.extend(rewrite(&in_precision(&mut file, float), file.metadata, output, meter)?);
    Ok(notes)
}

fn strip(WeightFile { tensors, metadata, .. }: &mut WeightFile, clip_only: bool) -> Result<Vec<String>> {
    // An encoder's number does not say what it is, but its layers' names do.
    let mut encoders = BTreeMap::<String, (usize, bool)>::new();
    for (name, encoder) in tensors.iter().filter_map(|(name, _)| Some((name, text_encoder(name)?))) {
        let (count, is_clip) = encoders.entry(encoder.into()).or_default();
        let has_clip_names = ["text_model", "text_projection", "clip_", "encoder.layers.", "encoder_layers_"]
            .iter()
            .any(|word| name.contains(word));
        (*count, *is_clip) = (*count + 1, *is_clip || has_clip_names);
    }
    let is_kept = |name: &str| {
        text_encoder(name)
            .is_none_or(|encoder| clip_only && !encoders.get(encoder).is_some_and(|(_, is_clip)| *is_clip))
    };
    tensors.retain(|(name, _)| is_kept(name));
    ensure!(
        tensors.iter().any(|(name, _)| Part::of(name).is_some()),
        "it adapts only text encoders, so nothing would remain"
    );
    if let Some(text) = metadata.get_mut(CONFIG_KEY) {
        let mut config: Map<String, Value> =
            serde_json::from_str(text).with_context(|| format!("its {CONFIG_KEY} is not JSON"))?;
        config.retain(|key, _| is_kept(key));
        *text = Value::Object(config).to_string();
    }
    let note = |(encoder, &(count, is_clip)): (&String, &(usize, bool))| match is_clip || !clip_only {
        true => format!("removed {count} tensors of {encoder}{}", if is_clip { " (CLIP)" } else { "" }),
        false => format!("kept {count} tensors of {encoder}, which is not CLIP"),
    };
    Ok(encoders
        .iter()
        .map(note)
        .chain(encoders.is_empty().then(|| "it adapts no text encoder, so nothing was removed".into()))
        .collect())
}
