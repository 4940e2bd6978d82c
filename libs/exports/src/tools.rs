//! The work on one weights file.

use std::path::Path;

use anyhow::{Result, bail};
use luthier_api::{ArtifactKind, ArtifactRequest};
use luthier_protocol::{BadInput, Meter};
use luthier_weights::{convert, inspect, lora};

use crate::float_of;

/// Writes the file `output`, and gives notes. The request has been checked.
pub fn apply_tool(request: &ArtifactRequest, input: &Path, output: &Path, meter: &Meter) -> Result<Vec<String>> {
    let float = float_of(request.dtype);
    match request.kind {
        ArtifactKind::Convert => convert(input, request.key.as_deref(), float, output, meter),
        ArtifactKind::RescaleLora => lora::rescale(input, request.factor.unwrap_or(1.0), float, output, meter),
        ArtifactKind::StripTextEncoders => {
            lora::strip_text_encoders(input, request.clip_only == Some(true), float, output, meter)
        }
        ArtifactKind::Inspect => {
            Ok(std::fs::write(output, serde_json::to_vec(&inspect(input).bad_input()?)?).map(|()| Vec::new())?)
        }
        kind => bail!("`{kind}` is not made from one weights file"),
    }
}
