//! What an import found: statistics, rows, bad rows, and lengths in a model's tokens.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use actix_web::{
    get,
    web::{self, Json, Path},
};
use luthier_api::{Page, PageQuery, Role, RowQuery, TokenQuery};
use luthier_fetch::{Need, ServerModels};
use luthier_platform::{ApiError, ApiResult, Caller, Paging, Query, ensure_field, jobs::json_of};
use luthier_prompts::{ChatFormat, Measurer};
use luthier_tables::{BadRow, Insight, Record, TokenInsight};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::{
    State,
    catalogue::find,
    contents,
    pages::{self, Pages},
};

/// A page of rows ends early past either of these.
const SEARCH_TIME: Duration = Duration::from_secs(1);
const REPLY_BYTES: usize = 4 << 20;
const MEASURED_PAGES: usize = 16;
/// Each holds a tokenizer, and uses the cores.
static MEASUREMENTS: Semaphore = Semaphore::const_new(2);

async fn finding<T: DeserializeOwned>(state: &State, caller: &Caller, id: &str, column: &'static str) -> ApiResult<T> {
    let found = json_of(&find(&state.client().await?, caller, id, column).await?, column)?;
    found.ok_or_else(|| ApiError::conflict("the dataset is still being imported, or could not be read"))
}

/// The blob that holds a split's rows, and its pages.
async fn pages_of(
    state: &State,
    caller: &Caller,
    id: &str,
    split: Option<&str>,
) -> ApiResult<(String, Vec<Range<u64>>)> {
    let pages: Pages = finding(state, caller, id, "pages").await?;
    let ranges =
        pages.of(split).ok_or_else(|| ApiError::invalid("split", "the dataset has no rows in such a split"))?;
    Ok((contents::key(&state.client().await?, &caller.project, &pages.hash).await?, ranges))
}

/// Show a dataset's statistics
#[utoipa::path(responses((status = 200, body = Insight)))]
#[get("/api/v1/datasets/{id}/insight")]
pub async fn get_insight(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Insight>> {
    finding(&state, &caller, &id, "insight").await.map(Json)
}

/// List a dataset's bad rows
///
/// The first 10,000 of each split.
#[utoipa::path(params(PageQuery), responses((status = 200, body = Page<BadRow>)))]
#[get("/api/v1/datasets/{id}/bad-rows")]
pub async fn list_bad_rows(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: Query<PageQuery>,
) -> ApiResult<Json<Page<BadRow>>> {
    let (paging, all) =
        (Paging::<usize>::new(query.0)?, finding::<Vec<BadRow>>(&state, &caller, &id, "bad_rows").await?);
    let rows = all.into_iter().zip(1..).skip(paging.after.unwrap_or(0)).take(paging.wanted as usize).collect();
    paging.page(rows, |(_, number)| *number, |(row, _)| Ok(row.clone())).map(Json)
}

/// List a dataset's rows
///
/// Each as it was read, and as it is assembled. A page of long rows, or of a long search, may be short or empty and
/// still have a `next`.
#[utoipa::path(params(RowQuery), responses((status = 200, body = Page<Record>)))]
#[get("/api/v1/datasets/{id}/rows")]
pub async fn list_rows(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: Query<RowQuery>,
) -> ApiResult<Json<Page<Record>>> {
    let RowQuery { split, search, limit, cursor } = query.0;
    let (key, ranges) = pages_of(&state, &caller, &id, split.as_deref()).await?;
    let (paging, start) = (Paging::<(usize, usize)>::new(PageQuery { limit, cursor })?, Instant::now());
    let ((first_page, first_row), mut items, mut bytes) = (paging.after.unwrap_or_default(), Vec::new(), 0);
    for (page, range) in ranges.into_iter().enumerate().skip(first_page) {
        if page > first_page && start.elapsed() >= SEARCH_TIME {
            return Ok(Json(Page { items, next: Some(Paging::cursor(&(page, 0usize))) }));
        }
        let (packed, search) = (state.blobs.read_whole(&key, range).await?, search.as_deref().map(str::to_lowercase));
        let skipped = if page == first_page { first_row } else { 0 };
        let is_match =
            move |(_, record): &(usize, Record)| search.as_ref().is_none_or(|text| record.row.contains(text));
        let matches = move || {
            anyhow::Ok(
                pages::records(&packed)?.into_iter().enumerate().skip(skipped).filter(is_match).collect::<Vec<_>>(),
            )
        };
        for (row, record) in web::block(matches).await.map_err(anyhow::Error::from)?? {
            if items.len() + 1 == paging.wanted as usize || bytes >= REPLY_BYTES {
                return Ok(Json(Page { items, next: Some(Paging::cursor(&(page, row))) }));
            }
            bytes += record.bytes();
            items.push(record);
        }
    }
    Ok(Json(Page { items, next: None }))
}

/// Measure a dataset in a model's tokens
///
/// Of a split over about 8 MB, that much is measured, in even steps through it.
#[utoipa::path(params(TokenQuery), responses((status = 200, body = TokenInsight)))]
#[get("/api/v1/datasets/{id}/tokens")]
pub async fn measure_tokens(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: ApiResult<Query<TokenQuery>>,
) -> ApiResult<Json<TokenInsight>> {
    let insight: Insight = finding(&state, &caller, &id, "insight").await?;
    let TokenQuery { model, max_length, split, secret } = query?.0;
    ensure_field(max_length.is_none_or(|length| length >= 4), "max_length", "expected at least 4")?;
    ensure_field(insight.shape.is_some(), "", "the dataset's shape is not known; its notes say how to settle it")?;
    caller.ensure_role(if secret.is_some() { Role::Editor } else { Role::Viewer })?;
    let bad_model = |error| ApiError::invalid("model", error);
    let (key, ranges) = pages_of(&state, &caller, &id, split.as_deref()).await?;
    let mut models =
        ServerModels::new(&state.cache, &state.settings.allow_folder, state.hub.client(&caller)?, secret.as_deref());
    let model = models.find(&model, Need::Config).await.map_err(|error| ApiError::of_call("model", error))?;
    let (permit, count, mut packed) =
        (MEASUREMENTS.acquire().await.map_err(anyhow::Error::from)?, ranges.len().min(MEASURED_PAGES), Vec::new());
    for step in 0..count {
        packed.push(state.blobs.read_whole(&key, ranges[step * ranges.len() / count].clone()).await?);
    }
    let measure = move || {
        let _held = (permit, models);
        let format = ChatFormat::read(&model.folder.clone().into(), &Default::default()).map_err(bad_model)?;
        let mut measurer =
            Measurer::new(&format, &model.folder, max_length).map_err(|error| ApiError::invalid("", error))?;
        for page in packed {
            pages::records(&page)?.into_iter().for_each(|record| measurer.push(record));
        }
        Ok(Json(measurer.finish()))
    };
    web::block(measure).await.map_err(anyhow::Error::from)?
}
