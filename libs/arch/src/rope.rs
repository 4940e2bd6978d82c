//! Rotary position frequencies, with the scalings that stretch a model's context.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};

use crate::config::Keys;

#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians a position, for each pair of channels.
    pub frequencies: Vec<f32>,
    /// Multiplies both cosine and sine.
    pub amplitude: f64,
    /// The context that YaRN reaches, which configs often leave out of `max_position_embeddings`.
    pub(crate) stretched_context: usize,
}

impl Rope {
    /// Reads `rope_parameters`, or `rope_scaling` and `rope_theta` as Transformers 4 wrote them.
    pub(crate) fn parse(config: Keys, head_width: usize, context: usize) -> Result<Self> {
        let section = if config.0["rope_scaling"].is_object() { "rope_scaling" } else { "rope_parameters" };
        let keys = Keys(&config.0[section]);
        ensure!(keys.0.get("full_attention").is_none(), "`{section}` for each layer type is not supported");
        let rotated_share = keys.or("partial_rotary_factor", config.or("partial_rotary_factor", 1.0)?)?;
        ensure!(rotated_share == 1.0, "`partial_rotary_factor: {rotated_share}` is not supported");
        let theta: f64 = keys.or("rope_theta", config.or("rope_theta", 10000.0)?)?;
        let trained_context = keys.or("original_max_position_embeddings", context as f64)?;
        let plain = (0..head_width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_width as f64));
        let (mut amplitude, mut stretched_context) = (1.0, 0);

        // Each scaling slows a share of each frequency by `factor`.
        let (factor, slowed): (f64, Vec<f64>) =
            match keys.or("rope_type", keys.or("type", "default".to_owned())?)?.as_str() {
                "default" => (1.0, vec![0.0; head_width / 2]),
                "linear" => (keys.required("factor")?, vec![1.0; head_width / 2]),
                "llama3" => {
                    let (low, high): (f64, f64) =
                        (keys.required("low_freq_factor")?, keys.required("high_freq_factor")?);
                    let turns = plain.clone().map(|frequency| trained_context * frequency / TAU);
                    (keys.required("factor")?, turns.map(|turns| 1.0 - ramp(turns, low, high)).collect())
                }
                "yarn" => {
                    let factor = keys.or("factor", context as f64 / trained_context)?;
                    let pair_turning =
                        |turns: f64| head_width as f64 * (trained_context / (turns * TAU)).ln() / (2.0 * theta.ln());
                    let (mut low, mut high) =
                        (pair_turning(keys.or("beta_fast", 32.0)?), pair_turning(keys.or("beta_slow", 1.0)?));
                    if keys.or("truncate", true)? {
                        (low, high) = (low.floor(), high.ceil());
                    }
                    let (low, high) = (low.max(0.0), high.min(head_width as f64 - 1.0));
                    let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
                    let implied = match (keys.or("mscale", 0.0)?, keys.or("mscale_all_dim", 0.0)?) {
                        (0.0, _) | (_, 0.0) => gain(1.0),
                        (numerator, denominator) => gain(numerator) / gain(denominator),
                    };
                    amplitude = keys.or("attention_factor", implied)?;
                    stretched_context = (trained_context * factor) as usize;
                    (factor, (0..head_width / 2).map(|pair| ramp(pair as f64, low, high)).collect())
                }
                other => bail!("the RoPE scaling `{other}` is not supported; linear, llama3 and yarn are"),
            };
        let frequencies: Vec<_> =
            plain.zip(slowed).map(|(plain, share)| (plain * (1.0 - share + share / factor)) as f32).collect();
        ensure!(frequencies.iter().all(|frequency| frequency.is_finite()), "`{section}` gives no finite frequencies");
        Ok(Self { frequencies, amplitude, stretched_context })
    }
}

/// 0 up to `low`, 1 from `high`, and a line between.
fn ramp(x: f64, low: f64, high: f64) -> f64 {
    ((x - low) / if high == low { 1e-3 } else { high - low }).clamp(0.0, 1.0)
}
