//! Rotary position frequencies, with the scalings that stretch a model's context.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};

use crate::{Family, Keys};

#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians a position, for each pair of channels that turns. Any others come last in a head.
    pub frequencies: Vec<f32>,
    /// Multiplies both cosine and sine.
    pub amplitude: f64,
    /// The positions that it serves.
    pub(crate) context: usize,
    /// What the frequencies were made from, for formats that make them again.
    pub theta: f64,
    pub scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    None,
    Linear(f64),
    /// With the usual values for its other settings.
    Yarn {
        factor: f64,
        trained_context: usize,
    },
    Other,
}

impl Rope {
    /// For all layers, and for those with a window where they differ. Reads `rope_parameters`, or the keys that
    /// Transformers 4 wrote.
    pub(crate) fn parse(
        family: Family,
        config: Keys,
        head_width: usize,
        context: usize,
    ) -> Result<(Self, Option<Self>)> {
        let section =
            Keys(&config.0[if config.0["rope_scaling"].is_object() { "rope_scaling" } else { "rope_parameters" }]);
        let is_by_layer = section.0.get("full_attention").is_some();
        ensure!(!is_by_layer || family == Family::Gemma3, "RoPE parameters for each layer type are not supported here");
        let (share, theta) = match family {
            Family::GptNeoX => (config.or("rotary_pct", 0.25)?, config.or("rotary_emb_base", 1e4)?),
            Family::Gemma3 => (1.0, config.or("rope_theta", 1e6)?),
            _ => (config.or("partial_rotary_factor", 1.0)?, config.or("rope_theta", 1e4)?),
        };
        let share: f64 = section.or("partial_rotary_factor", share)?;
        let (turned, may_be_partial) =
            ((head_width as f64 * share) as usize, matches!(family, Family::GptNeoX | Family::Phi3));
        ensure!(
            turned == head_width || (may_be_partial && turned.is_multiple_of(2) && (2..head_width).contains(&turned)),
            "`partial_rotary_factor: {share}` is not supported"
        );
        let trained_context =
            if family == Family::Phi3 { config.size("original_max_position_embeddings", 4096)? } else { context };
        let one = |keys, theta| Self::of(keys, theta, turned, [trained_context, context]);
        let windowed = || one(Keys(&section.0["sliding_attention"]), config.or("rope_local_base_freq", 1e4)?);
        let full = if is_by_layer { Keys(&section.0["full_attention"]) } else { section };
        Ok((one(full, theta)?, (family == Family::Gemma3).then(windowed).transpose()?))
    }

    fn of(keys: Keys, theta: f64, head_width: usize, [trained_context, mut context]: [usize; 2]) -> Result<Self> {
        let theta: f64 = keys.or("rope_theta", theta)?;
        let trained_context = keys.or("original_max_position_embeddings", trained_context as f64)?;
        let plain = (0..head_width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_width as f64));
        let (mut amplitude, mut divisors) = (1.0, vec![1.0; head_width / 2]);

        let kind = keys.or("rope_type", keys.or("type", "default".to_owned())?)?;
        // Each scaling slows a share of each frequency by `factor`.
        let (factor, slowed): (f64, Vec<f64>) = match kind.as_str() {
            "default" => (1.0, vec![0.0; head_width / 2]),
            "linear" => (keys.required("factor")?, vec![1.0; head_width / 2]),
            "llama3" => {
                let (low, high): (f64, f64) = (keys.required("low_freq_factor")?, keys.required("high_freq_factor")?);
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
                // Configs often leave this out of `max_position_embeddings`.
                context = context.max((trained_context * factor) as usize);
                (factor, (0..head_width / 2).map(|pair| ramp(pair as f64, low, high)).collect())
            }
            "longrope" | "su" => {
                let stretch: f64 = keys.or("factor", context as f64 / trained_context)?;
                amplitude = keys.or("attention_factor", (1.0 + stretch.max(1.0).ln() / trained_context.ln()).sqrt())?;
                divisors = keys.required("short_factor")?;
                ensure!(divisors.len() == head_width / 2, "`short_factor` needs {} numbers", head_width / 2);
                // A longer sequence would turn even its first tokens differently, which no cache can follow.
                context = context.min(trained_context as usize);
                (1.0, vec![0.0; head_width / 2])
            }
            other => bail!("the RoPE scaling `{other}` is not supported; linear, llama3, yarn and longrope are"),
        };
        let frequencies: Vec<_> = plain
            .zip(slowed)
            .zip(divisors)
            .map(|((plain, share), by)| (plain / by * (1.0 - share + share / factor)) as f32)
            .collect();
        ensure!(
            frequencies.iter().all(|frequency| frequency.is_finite()),
            "the RoPE parameters give no finite frequencies"
        );
        let has_usual_ramp =
            [keys.or("beta_fast", 32.0)?, keys.or("beta_slow", 1.0)?] == [32.0, 1.0] && keys.or("truncate", true)?;
        let scaling = match kind.as_str() {
            "default" => Scaling::None,
            "linear" => Scaling::Linear(factor),
            "yarn" if has_usual_ramp && (amplitude - 1.0 - 0.1 * factor.ln()).abs() < 1e-6 => {
                Scaling::Yarn { factor, trained_context: trained_context as usize }
            }
            _ => Scaling::Other,
        };
        Ok(Self { frequencies, amplitude, context, theta, scaling })
    }
}

/// 0 up to `low`, 1 from `high`, and a line between.
fn ramp(x: f64, low: f64, high: f64) -> f64 {
    ((x - low) / if high == low { 1e-3 } else { high - low }).clamp(0.0, 1.0)
}
