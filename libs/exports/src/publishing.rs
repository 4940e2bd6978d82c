//! An export on its way to the Hub.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Result, ensure};
use luthier_api::{ArtifactKind, Published};
use luthier_fetch::publish::{Commit, Repository};
use luthier_protocol::{Meter, model_files::CARD};
use luthier_weights::AdapterConfig;

use crate::card::with_repository;

/// `folder` is a copy made for this, whose card comes to name the repository; or, as an `upload`, the user's own files.
pub async fn publish(
    repository: &Repository,
    folder: &Path,
    kind: ArtifactKind,
    meter: &Arc<Meter>,
) -> Result<Published> {
    let base = AdapterConfig::read(folder).ok().flatten().map(|adapter| adapter.base_model_name_or_path);
    ensure!(
        !base.is_some_and(|base| base.starts_with('/')),
        "the adapter's base model is a folder, which nobody else has; publish the format `merged`"
    );
    let card = fs::read_to_string(folder.join(CARD)).ok().filter(|_| kind != ArtifactKind::Upload);
    let (card, usage) = card.and_then(|card| with_repository(&card, &repository.id)).unzip();
    card.into_iter().try_for_each(|card| fs::write(folder.join(CARD), card))?;
    let Commit { url, id, private } =
        repository.publish(folder, matches!(kind, ArtifactKind::Merged | ArtifactKind::Adapter), meter).await?;
    Ok(Published {
        repository: repository.id.clone(),
        url,
        commit: id,
        private,
        kind,
        usage: usage.filter(|_| kind != ArtifactKind::Card),
    })
}
