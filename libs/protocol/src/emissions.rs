//! The energy that a run has used, and the carbon dioxide that stands for.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The world's average in grams a kilowatt-hour, as the International Energy Agency gave it for 2019.
pub const USUAL_GRID_INTENSITY: f64 = 475.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Emissions {
    pub kwh: f64,
    pub co2_grams: f64,
    /// Grams of carbon dioxide a kilowatt-hour, over the whole run.
    pub grid_intensity: f64,
    /// By `cpu`, `gpu` and `memory`.
    pub parts: BTreeMap<String, EnergyPart>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct EnergyPart {
    pub kwh: f64,
    pub method: EnergyMethod,
}

/// A part counts as measured only if all of it was.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EnergyMethod {
    Measured,
    Estimated,
}

impl Emissions {
    pub fn add(&mut self, part: &str, joules: f64, method: EnergyMethod, grid_intensity: f64) {
        let (kwh, known) = (joules / 3.6e6, self.parts.entry(part.into()).or_insert(EnergyPart { kwh: 0.0, method }));
        *known = EnergyPart {
            kwh: known.kwh + kwh,
            method: if known.method == method { method } else { EnergyMethod::Estimated },
        };
        self.kwh += kwh;
        self.co2_grams += kwh * grid_intensity;
        self.grid_intensity =
            if self.kwh > 0.0 { (self.co2_grams / self.kwh * 1e3).round() / 1e3 } else { grid_intensity };
    }
}

impl fmt::Display for Emissions {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let by = |(method, word): (EnergyMethod, &str)| {
            let names: Vec<_> =
                self.parts.iter().filter(|(_, part)| part.method == method).map(|(name, _)| name.as_str()).collect();
            (!names.is_empty()).then(|| format!("{word}: {}", names.join(", ")))
        };
        let methods: Vec<_> = [(EnergyMethod::Measured, "measured"), (EnergyMethod::Estimated, "estimated")]
            .into_iter()
            .filter_map(by)
            .collect();
        write!(
            formatter,
            "{:.3} Wh, {:.3} g CO2 at {:.0} g/kWh ({})",
            self.kwh * 1e3,
            self.co2_grams,
            self.grid_intensity,
            methods.join("; ")
        )
    }
}

/// For a command line.
pub fn parse_grid_intensity(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|grams| (0.0..=5000.0).contains(grams))
        .ok_or("expected grams of CO2 a kilowatt-hour, from 0 to 5000")
}
