//! What a recipe would do, found without running it. It reads the model's config and tokenizer, and the data's start.

use actix_web::{
    post,
    web::{self, Json},
};
use luthier_api::{LabelledRow, MemoryEstimate, Page, RecipeCheck, RecipeDocument, RowQuery, Span, SubmitOptions};
use luthier_arch::{Footprint, ModelConfig};
use luthier_fetch::Need;
use luthier_platform::{ApiError, ApiResult, Body, Caller, Query, Sql};
use luthier_prompts::{ChatFormat, Corpus, Example, FormatOptions, Labeller, Labelling, Targets, is_reasoned};
use luthier_protocol::{ModelFolders, RunFolder};
use luthier_recipe::{DeviceChoice, Place, Precision, Recipe, Task, Validation, resolve_max_length};
use luthier_tables::{Entry, Input, Record, Report, Sample, assemble, hold_out};
use luthier_weights::{AdapterConfig, Plan};
use reqwest::Method;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::{
    State,
    create::{Draft, dataset_files, usable},
    devices,
};

const HEAD_ROWS: usize = 1000;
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
/// Nothing is created. Whatever is wrong with the recipe is in `errors`. Of large datasets, the first 1,000 rows are read.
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
    let draft = Draft::runnable(&state, document, options)?;
    draft.credentials(&state, &caller).await?;
    let (mut models, inherited) =
        (state.models(&caller, draft.options.secret.as_deref())?, tempfile::tempdir().map_err(anyhow::Error::from)?);
    let Draft { mut recipe, inheritance, .. } = draft;
    if let Some(inheritance) = inheritance {
        inheritance.fetch_without_weights(&state, &caller, inherited.path()).await?;
    }
    let found = models
        .of_recipe(&recipe, &RunFolder::new(inherited.path()), Need::Config)
        .await
        .map_err(|error| ApiError::of_call("model", error))?;
    let (permit, mut heads) = (CHECKS.acquire().await.map_err(anyhow::Error::from)?, Vec::new());
    for (key, place) in recipe.data.places() {
        heads.push(head(&state, &caller, &recipe, key, &place, HEAD_ROWS / recipe.data.places().len()).await?);
    }
    let hardware = find_hardware(&state, &recipe).await?;

    let examine = move || {
        let (_held, bad_model) = ((permit, models), |error| ApiError::invalid("model", error));
        let mut model = found.map(|found| found.folders);
        if let Some(described) = recipe.model.described() {
            let mut corpus = Corpus::new(described);
            let texts =
                heads.iter().flat_map(|head| &head.records).flat_map(|record| &record.sample).flat_map(Sample::texts);
            texts.for_each(|(text, _)| corpus.push(&text));
            corpus.write_model(described, model.as_ref(), inherited.path()).map_err(bad_model)?;
            model = None;
        }
        let model = model.unwrap_or_else(|| inherited.path().to_owned().into());
        let (mut config, start) = AdapterConfig::model_config(&model).map_err(bad_model)?;
        resolve_max_length(&mut recipe.data.max_length.clone(), config.context)
            .map_err(|error| ApiError::invalid("", error))?;
        let mut check = RecipeCheck::default();
        let longest = label(&mut recipe, (&model, &mut config), heads, &mut check)
            .map_err(|error| ApiError::invalid("data", error))?;
        let plan = Plan::new(&mut recipe, &config, start.as_ref(), &Default::default()).map_err(ApiError::of_keys)?;
        let memory = estimate(&recipe, &config, &plan, &hardware, longest);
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

/// The first rows of one of the recipe's sources.
struct Head {
    input: Input,
    records: Vec<Record>,
    is_whole: bool,
    is_training: bool,
}

async fn head(
    state: &State,
    caller: &Caller,
    recipe: &Recipe,
    key: &str,
    place: &Place,
    most: usize,
) -> ApiResult<Head> {
    let (id, is_training) = (place.dataset_id().unwrap_or_default(), key == "data.train");
    let (_, split) =
        usable(key, place, state.datasets.json(Method::GET, &format!("/api/v1/datasets/{id}"), caller).await)?;
    let files = dataset_files(state, caller, id).await?.iter().map(|file| file.at(|_| Default::default())).collect();
    let input =
        Input::new(files, place, &recipe.data.reading, !is_training).map_err(|error| ApiError::invalid(key, error))?;
    let wanted = if is_training { recipe.data.limit } else { recipe.data.validation_limit }.unwrap_or(usize::MAX);
    let query = RowQuery { split: Some(split), limit: Some(wanted.min(most) as u32), ..RowQuery::default() };
    let rows = state
        .datasets
        .call(Method::GET, &format!("/api/v1/datasets/{id}/rows"), Some(caller), |request| request.query(&query))
        .await?;
    let Page { items: records, next } = serde_json::from_slice::<Page<Record>>(&rows).map_err(anyhow::Error::from)?;
    Ok(Head { input, is_whole: next.is_none() || records.len() == wanted, records, is_training })
}

/// Adds the first rows and the warnings to `check`, shapes `config` for the data, and gives the tokens of the longest row.
fn label(
    recipe: &mut Recipe,
    (model, config): (&ModelFolders, &mut ModelConfig),
    heads: Vec<Head>,
    check: &mut RecipeCheck,
) -> anyhow::Result<usize> {
    let thinking = heads.iter().filter(|head| head.is_training).flat_map(|head| &head.records).any(is_reasoned);
    let format = ChatFormat::read(model, &FormatOptions::of(recipe, &|| Ok(thinking), None))?;
    let (labelling, mut targets, mut longest, mut keys) =
        (Labelling::of(recipe, config, &format)?, Targets::default(), 0, Vec::new());
    let is_whole = heads.iter().all(|head| head.is_whole);
    for Head { input, records, is_whole, .. } in heads {
        let mut keep = |Example { line, sequences, keys: own, .. }| {
            keys.push(own);
            for sequence in sequences {
                longest = longest.max(sequence.ids.len());
                if check.rows.len() < ROWS_SHOWN {
                    let spans =
                        format.spans(&sequence)?.into_iter().map(|(text, learned)| Span { text, learned }).collect();
                    check.rows.push(LabelledRow { line, ids: sequence.ids, learned: sequence.learned, spans });
                }
            }
            Ok(())
        };
        let (mut labeller, mut report, count) =
            (Labeller::new(&format, &labelling, &mut keep), Report::default(), records.len());
        let rows = records.into_iter().map(|record| Ok(Entry::Row(record.row)));
        assemble(
            rows,
            &format.oriented(&input)?.files[0].reading,
            Some(recipe.task.into()),
            &mut report,
            &mut |record| labeller.push(record),
        )?;
        targets = targets.joined(recipe.task, &labeller.finish(&mut report)?)?;
        if !is_whole {
            report.forget_orphans();
            report.notes.push(format!("{}: only its first {count} rows were checked with the model", input.name()));
        }
        report.ensure_usable(&input.name())?;
        check.warnings.extend(report.warnings());
    }
    if let Some(Validation::Share(share)) = recipe.data.validation.get().filter(|_| is_whole) {
        hold_out(&keys, *share, recipe.training.seed, recipe.task == Task::Text)?;
    }
    (config.vocabulary, recipe.data.max_length) = (labelling.vocabulary, Some(labelling.max_length));
    config.task_head = match targets.head(recipe, config.task_head.as_ref()) {
        // The first rows of a sorted file may all have one label.
        Err(_) if !is_whole => Some(luthier_arch::TaskHead::unnamed(2)),
        head => head?,
    };
    Ok(if is_whole { longest } else { labelling.max_length } * recipe.task.sides())
}

fn estimate(
    recipe: &Recipe,
    config: &ModelConfig,
    plan: &Plan,
    hardware: &Hardware,
    longest_row: usize,
) -> MemoryEstimate {
    let (training, on_gpu) = (&recipe.training, hardware.on_gpu);
    let precision = training.precision.on(on_gpu && config.encoder.is_none(), hardware.has_bf16);
    let footprint = Footprint::of(
        config,
        &plan.workload(recipe, config, if precision == Precision::Fp32 { 4 } else { 2 }, !on_gpu, on_gpu),
    );
    let pass_tokens = footprint.pass_tokens(
        hardware.memory_bytes.map_or(u64::MAX, |bytes| bytes as u64),
        recipe.resources.threads.unwrap_or(1),
    );
    MemoryEstimate {
        parameters: footprint.parameters,
        trained_parameters: footprint.trained_parameters,
        device: if hardware.on_gpu { "cuda" } else { "cpu" }.into(),
        precision: precision.to_string(),
        bytes: footprint.peak_bytes(pass_tokens, training.pass_rows(), longest_row),
        checkpoint_bytes: footprint.checkpoint_bytes(),
    }
}
