//! The published model that a trained one descends from, and its licence.

use std::{fs, path::Path};

use anyhow::Result;
use luthier_arch::read_optional_json;
use luthier_protocol::{atomic, model_files::CARD};
use luthier_recipe::{parse_yaml, split_revision};
use serde::{Deserialize, Serialize};

const FILE: &str = "origin.json";

/// Under the names that a model card gives them.
#[derive(Default, Serialize, Deserialize)]
pub struct Origin {
    pub base_model: Option<String>,
    pub license: Option<String>,
    pub license_name: Option<String>,
    pub license_link: Option<String>,
}

impl Origin {
    /// For the model in `folder`, whose lasting name is a Hub id or a path. One that Luthier trained passes its own on.
    pub fn of(folder: &Path, name: &str) -> Self {
        if let Ok(Some(origin)) = read_optional_json(&folder.join(FILE)) {
            return origin;
        }
        let card = fs::read_to_string(folder.join(CARD)).unwrap_or_default();
        let front = card.trim_start_matches('\u{feff}').strip_prefix("---").and_then(|rest| rest.split_once("\n---"));
        let front = front.and_then(|(yaml, _)| parse_yaml(yaml.as_bytes()).ok()).unwrap_or_default();
        let text = |key: &str| front[key].as_str().or(front[key][0].as_str()).map(Into::into);
        let is_hub_id = !name.is_empty() && !name.starts_with(['/', '.']);
        Self {
            base_model: if is_hub_id { Some(split_revision(name).0.into()) } else { text("base_model") },
            license: text("license"),
            license_name: text("license_name"),
            license_link: text("license_link").filter(|link: &String| link.starts_with("https://")),
        }
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        atomic::write_json(&folder.join(FILE), self)
    }
}
