//! What a recipe would do, found without running it. It reads the model's config and tokenizer, and the data's start.

use std::path::Path;

use actix_web::{
    post,
    web::{self, Json},
};
use anyhow::Context;
use luthier_api::{Dataset, LabelledRow, MemoryEstimate, RecipeCheck, RecipeDocument, Span, SubmitOptions};
use luthier_arch::{DecoderConfig, Footprint, Layout, Workload};
use luthier_fetch::Source;
use luthier_platform::{ApiError, ApiResult, Body, Caller, Query, Sql};
use luthier_recipe::{DeviceChoice, Precision, Recipe};
use luthier_tables::HEAD_BYTES;
use reqwest::Method;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::{
    State,
    create::{Draft, inherit_encoding, usable},
    devices, secrets,
};

const ROWS_SHOWN: usize = 5;
/// Each holds a tokenizer, and uses the cores.
static CHECKS: Semaphore = Semaphore::const_new(2);

/// Of the device that the run would get.
struct Hardware {
    on_gpu: bool,
    has_bf16: bool,
    memory_bytes: Option<i64>,
}

/// Check a recipe
///
/// Nothing is created. Whatever is wrong with the recipe is in `errors`. Of a large dataset, the first 4 MiB are read.
#[utoipa::path(params(SubmitOptions), request_body = RecipeDocument, responses((status = 200, body = RecipeCheck)))]
#[post("/api/v1/experiments/check")]
pub async fn check_recipe(
    state: State,
    caller: Caller,
    options: Query<SubmitOptions>,
    body: Body<Value>,
) -> ApiResult<Json<RecipeCheck>> {
    match check(state, caller, options.0, body.0).await {
        Err(error) if error.status() == 422 => {
            Ok(Json(RecipeCheck { errors: error.problem.errors, ..RecipeCheck::default() }))
        }
        checked => checked.map(Json),
    }
}

async fn check(state: State, caller: Caller, options: SubmitOptions, document: Value) -> ApiResult<RecipeCheck> {
    let Draft { mut recipe, options, .. } = Draft::runnable(&state, document, options)?;
    let token = secrets::reveal(&state, &caller.project, options.secret.as_deref()).await?;
    let permit = CHECKS.acquire().await.map_err(anyhow::Error::from)?;
    let (mut datasets, mut heads) = (Vec::new(), Vec::new());
    for (key, source) in recipe.data.sources() {
        let target = format!("/api/v1/datasets/{}", source.display());
        let found = state.datasets.call(Method::GET, &target, Some(&caller), |request| request).await;
        let dataset: Dataset =
            usable(key, found.and_then(|json| Ok(serde_json::from_slice(&json).map_err(anyhow::Error::from)?)))?;
        let start = |request: reqwest::RequestBuilder| request.header("range", format!("bytes=0-{}", HEAD_BYTES - 1));
        heads.push(state.datasets.call(Method::GET, &format!("{target}/content"), Some(&caller), start).await?);
        *source = dataset.name.clone().into();
        datasets.push(dataset);
    }
    inherit_encoding(&mut recipe, &datasets);
    let hardware = find_hardware(&state, &recipe).await?;

    let examine = move || {
        let (_permit, bad_model) = (permit, |error| ApiError::invalid("model", error));
        let source = Source::new(&recipe.model, &state.settings.allow_folder).map_err(bad_model)?;
        let (model, _held) = state.cache.model(&source, &caller.project, token.as_deref(), false).map_err(bad_model)?;
        state.cache.trim()?;
        let config = DecoderConfig::read(&model.folder).map_err(bad_model)?;
        let max_length =
            recipe.data.resolve_max_length(config.context).map_err(|error| ApiError::invalid("", error))?;
        let (mut check, mut longest) = (RecipeCheck::default(), max_length);
        if datasets.iter().any(|dataset| dataset.columns.is_empty()) {
            check.warnings.push("no whole row lies in the first 4 MiB of the data, so it was not checked".into());
        } else {
            let heads = datasets.iter().zip(heads.iter().map(|head| &head[..])).collect();
            longest = label(&recipe, &model.folder, heads, max_length, &mut check)
                .map_err(|error| ApiError::invalid("data", error))?;
        }
        let memory =
            estimate(&recipe, &config, &hardware, longest).map_err(|error| ApiError::invalid("lora.targets", error))?;
        match hardware.memory_bytes {
            None => {
                check.warnings.push("no connected worker has what `resources` ask for, so the run would wait".into())
            }
            Some(bytes) if memory.bytes > bytes as u64 => {
                check.warnings.push("it may need more memory than any connected worker has".into())
            }
            Some(_) => {}
        }
        Ok(RecipeCheck { memory: Some(memory), ..check })
    };
    web::block(examine).await.map_err(anyhow::Error::from)?
}

async fn find_hardware(state: &State, recipe: &Recipe) -> ApiResult<Hardware> {
    let select = format!(
        "SELECT d.name <> 'cpu', has_bf16, memory_bytes FROM devices d,
            (SELECT $1::text AS wants_device, $2::text AS wants_worker, $3::integer AS wants_cores, $4::bigint AS wants_memory) AS e
        WHERE {} AND {} ORDER BY memory_bytes DESC LIMIT 1",
        devices::IS_LIVE,
        devices::takes()
    );
    let (device, worker, cores, memory) = devices::wants(&recipe.resources);
    Ok(match state.client().await?.row(&select, &[&device, &worker, &cores, &memory]).await? {
        Some(row) => Hardware { on_gpu: row.get(0), has_bf16: row.get(1), memory_bytes: row.get(2) },
        None => Hardware {
            on_gpu: matches!(recipe.resources.device, DeviceChoice::Cuda(_)),
            has_bf16: true,
            memory_bytes: None,
        },
    })
}

/// Adds the first rows and the warnings to `check`, and gives the tokens of the longest row.
fn label(
    recipe: &Recipe,
    model: &Path,
    heads: Vec<(&Dataset, &[u8])>,
    max_length: usize,
    check: &mut RecipeCheck,
) -> anyhow::Result<usize> {
    // The training file is asked for first. The two may have one name.
    let mut heads = heads.into_iter();
    let read = |name: &Path, limit| {
        let (dataset, head) = heads.next().context("the recipe names another file")?;
        let is_whole = dataset.bytes as usize == head.len();
        check.warnings.extend((!is_whole).then(|| format!("{}: only its first 4 MiB were checked", dataset.name)));
        luthier_tables::read_head(name, head, is_whole, recipe.data.encoding.as_deref(), limit)
    };
    let luthier_prompts::Dataset { format, train, validation } =
        luthier_prompts::Dataset::read_with(recipe, model, None, read)?;
    let mut longest = 0;
    let report = train.label(&format, max_length, |example| {
        for sequence in example.labelled.sequences {
            longest = longest.max(sequence.ids.len());
            if check.rows.len() < ROWS_SHOWN {
                let spans =
                    format.spans(&sequence)?.into_iter().map(|(text, learned)| Span { text, learned }).collect();
                check.rows.push(LabelledRow {
                    line: example.conversation.line,
                    ids: sequence.ids,
                    learned: sequence.learned,
                    spans,
                });
            }
        }
        Ok(())
    })?;
    let validation = validation.map(|part| part.label(&format, max_length, |_| Ok(()))).transpose()?;
    check.warnings.extend([report].into_iter().chain(validation).flat_map(|report| report.0));
    Ok(longest)
}

fn estimate(
    recipe: &Recipe,
    config: &DecoderConfig,
    hardware: &Hardware,
    longest_row: usize,
) -> anyhow::Result<MemoryEstimate> {
    let (layout, lora, training) = (Layout::of(config), recipe.lora.get(), &recipe.training);
    let is_bf16 = training.precision == Precision::Bf16 || (training.precision == Precision::Auto && hardware.has_bf16);
    let adapter = lora
        .map(|lora| layout.lora_parameters(&lora.targets.clone().unwrap_or_else(|| layout.target_names()), lora.rank));
    let work = Workload {
        value_bytes: if is_bf16 { 2 } else { 4 },
        adapter_parameters: adapter.transpose()?,
        adapter_dropout: lora.is_some_and(|lora| lora.dropout > 0.0),
        recompute: training.recompute,
        fused: !hardware.on_gpu,
        on_gpu: hardware.on_gpu,
    };
    let footprint = Footprint::of(config, &work);
    let pass_tokens = footprint.pass_tokens(
        hardware.memory_bytes.map_or(u64::MAX, |bytes| bytes as u64),
        recipe.resources.threads.unwrap_or(1),
    );
    Ok(MemoryEstimate {
        parameters: footprint.parameters,
        trained_parameters: footprint.trained_parameters,
        device: if hardware.on_gpu { "cuda" } else { "cpu" }.into(),
        precision: if is_bf16 { Precision::Bf16 } else { Precision::Fp32 }.to_string(),
        bytes: footprint.peak_bytes(pass_tokens, training.pass_rows(), longest_row),
        checkpoint_bytes: footprint.checkpoint_bytes(),
    })
}
