//! Creating an experiment. Its datasets are pinned first, and let go again unless it comes to exist.

use std::time::Duration;

use actix_web::{HttpResponse, post};
use deadpool_postgres::Transaction;
use luthier_api::{
    Dataset, DatasetFile, DatasetStatus, Experiment, Page, RecipeDocument, Status, SubmitOptions, new_id,
};
use luthier_fetch::Source;
use luthier_platform::{ApiError, ApiResult, Body, Caller, Idempotency, Query, Sql, chores, ensure_field, ensure_name};
use luthier_recipe::{Place, Recipe};
use luthier_tables::Input;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{State, browse, devices, files, inherit::Inheritance, lifecycle::Run, secrets};

/// The kind of chore that lets go of the datasets and models of the experiment that is its subject.
pub const RELEASE: &str = "release datasets";
const CREATION_TIME: Duration = Duration::from_secs(120);

/// What an experiment is made from.
pub struct Draft {
    pub submitted: Value,
    pub recipe: Recipe,
    pub options: SubmitOptions,
    pub parent: Option<String>,
    pub inheritance: Option<Inheritance>,
}

pub fn parse_recipe(document: &Value) -> ApiResult<Recipe> {
    luthier_recipe::from_value(document.clone()).map_err(ApiError::of_keys)
}

impl Draft {
    /// Refuses a recipe that names anything that the server may not read.
    pub fn runnable(state: &State, submitted: Value, options: SubmitOptions) -> ApiResult<Self> {
        let recipe = parse_recipe(&submitted)?;
        recipe
            .model
            .reference()
            .map(|name| Source::new(name, &state.settings.allow_folder))
            .transpose()
            .map_err(|error| ApiError::invalid("model", error))?;
        for (key, place) in recipe.data.places() {
            let advice =
                "expected a dataset's id; upload or import the data first, or use `luthier submit`, which does";
            ensure_field(place.dataset_id().is_some(), key, advice)?;
        }
        let parent = recipe.earlier_experiment().map(str::to_owned);
        Ok(Self { submitted, recipe, options, inheritance: parent.clone().map(Inheritance::ResultOf), parent })
    }

    /// `fill` finishes the new row, which starts out queued, and announces its status. `request` tells one request
    /// from another under the same Idempotency-Key.
    pub async fn create(
        self,
        state: &State,
        caller: &Caller,
        request: (&Idempotency, Value),
        fill: impl AsyncFnOnce(&Transaction<'_>, &Run) -> ApiResult<()>,
    ) -> ApiResult<HttpResponse> {
        let id = Self::create_all(&[self], state, caller, request, None, async |sql, runs| fill(sql, &runs[0]).await)
            .await?;
        Ok(HttpResponse::Created().json(browse::show(&state.client().await?, caller, &id).await?))
    }

    /// Creates all or none. Gives `group`, or else the first one's id; or what an earlier try of the request gave.
    pub async fn create_all(
        drafts: &[Self],
        state: &State,
        caller: &Caller,
        (idempotency, request): (&Idempotency, Value),
        group: Option<&str>,
        fill: impl AsyncFnOnce(&Transaction<'_>, &[Run]) -> ApiResult<()>,
    ) -> ApiResult<String> {
        let ids: Vec<_> = drafts.iter().map(|_| new_id("exp")).collect();
        let result = group.unwrap_or(&ids[0]);
        chores::schedule(
            &state.client().await?,
            RELEASE,
            &ids.iter().map(String::as_str).collect::<Vec<_>>(),
            CREATION_TIME,
        )
        .await?;
        let created = async {
            let mut datasets = Vec::new();
            for (draft, id) in drafts.iter().zip(&ids) {
                draft.credentials(state, caller).await?;
                datasets.push(draft.pin_datasets(state, caller, id).await?);
            }
            let mut client = state.client().await?;
            let (transaction, mut runs) = (client.transaction().await?, Vec::new());
            if let Some(earlier) = idempotency.earlier(&transaction, &caller.project, &request, result).await? {
                return Ok(earlier);
            }
            for ((draft, id), datasets) in drafts.iter().zip(&ids).zip(&datasets) {
                if !chores::withdraw(&transaction, RELEASE, id).await? {
                    return Err(ApiError::new(503, "creating the experiment took too long; try again"));
                }
                runs.push(draft.insert(&transaction, caller, id, datasets).await?);
            }
            fill(&transaction, &runs).await?;
            transaction.commit().await?;
            ids.iter().for_each(|id| state.announce(id));
            Ok(result.to_owned())
        };
        let created = created.await;
        // After an outage the commit may have gone through unseen; the chore, if it is still there, knows better.
        if created.as_ref().map_or_else(|error| error.status() < 500, |id| id != result) {
            for id in &ids {
                let _ = release(state, id).await;
            }
        }
        created
    }

    /// Refuses a secret that is absent, or that lacks what the recipe's judge or tracker needs.
    pub async fn credentials(&self, state: &State, caller: &Caller) -> ApiResult<luthier_fetch::data::Credentials> {
        let credentials = secrets::credentials(state, &caller.project, self.options.secret.as_deref()).await?;
        luthier_integrations::check(&self.recipe, &credentials).map_err(|error| ApiError::invalid("secret", error))?;
        Ok(credentials)
    }

    async fn pin_datasets(&self, state: &State, caller: &Caller, holder: &str) -> ApiResult<Vec<Dataset>> {
        let mut datasets = Vec::new();
        for (key, place) in self.recipe.data.places() {
            if let Some(id) = place.dataset_id() {
                let pinned = state.datasets.json(Method::PUT, &format!("/internal/pins/{holder}/{id}"), caller).await;
                datasets.push(usable(key, &place, pinned)?.0);
            }
        }
        Ok(datasets)
    }

    async fn insert(&self, sql: &impl Sql, caller: &Caller, id: &str, datasets: &[Dataset]) -> ApiResult<Run> {
        let (Self { recipe, options, parent, .. }, project) = (self, &caller.project);
        let model = &recipe.model.to_string();
        let data = datasets.first().map(|dataset| format!(" on {}", dataset.name)).unwrap_or_default();
        let plain_name = format!("{}{data}", model.rsplit('/').next().unwrap_or(model)).chars().take(200).collect();
        let name = recipe.name.clone().unwrap_or(plain_name);
        let tags = options.tags.iter().flat_map(|tags| tags.split(',')).filter(|tag| !tag.trim().is_empty());
        let (tags, search) = labels(id, &name, model, tags)?;
        let (datasets, priority): (Vec<_>, _) =
            (datasets.iter().map(|dataset| &dataset.id).collect(), options.priority.unwrap_or(0));
        let (device, worker, cores, memory) = devices::wants(&recipe.resources);
        let insert =
            "INSERT INTO experiments (id, project, name, tags, model, search, datasets, secret, parent, priority,
                wants_device, wants_worker, wants_cores, wants_memory)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14) RETURNING *";
        let values: &[&(dyn tokio_postgres::types::ToSql + Sync)] = &[
            &id,
            project,
            &name,
            &tags,
            &model,
            &search,
            &datasets,
            &options.secret,
            parent,
            &priority,
            &device,
            &worker,
            &cores,
            &memory,
        ];
        let run = Run(sql.rows(insert, values).await?.remove(0));
        sql.run("INSERT INTO recipes VALUES ($1, $2, $3)", &[&run.number(), &self.submitted, &json!(recipe)]).await?;
        if let Some(inheritance) = &self.inheritance {
            files::share(sql, &run, &inheritance.files(sql, caller).await?).await?;
        }
        Ok(run)
    }
}

/// Checks a name and tags. Gives the tags without repeats, and the text that a search looks in.
pub fn labels<'a>(
    id: &str,
    name: &str,
    model: &str,
    tags: impl Iterator<Item = &'a str>,
) -> ApiResult<(Vec<&'a str>, String)> {
    ensure_name("name", name)?;
    let mut kept = Vec::new();
    for tag in tags.map(str::trim) {
        ensure_name("tags", tag)?;
        kept.extend((!kept.contains(&tag)).then_some(tag));
        ensure_field(kept.len() <= 50 && !tag.contains(','), "tags", "expected at most 50 tags, without commas")?;
    }
    let search = [&[id, name, model], &kept[..]].concat().join("\n").to_lowercase();
    Ok((kept, search))
}

/// A dataset, and the split of it that `place` stands for. Blames `key` for one that is missing or cannot be used.
pub fn usable(key: &str, place: &Place, found: ApiResult<Dataset>) -> ApiResult<(Dataset, String)> {
    let dataset = found.map_err(|error| if error.status() == 404 { ApiError::invalid(key, error) } else { error })?;
    ensure_field(dataset.error.is_none(), key, dataset.error.as_deref().unwrap_or_default())?;
    ensure_field(
        dataset.status == DatasetStatus::Ready,
        key,
        format!("{} is still being imported; wait until it is ready", dataset.id),
    )?;
    let split = Input::choose_split(dataset.splits.iter().map(|split| split.name.as_str()), place, key != "data.train");
    Ok((dataset, split.map_err(|error| ApiError::invalid(key, error))?))
}

pub async fn dataset_files(state: &State, caller: &Caller, id: &str) -> ApiResult<Vec<DatasetFile>> {
    Ok(state.datasets.json::<Page<_>>(Method::GET, &format!("/api/v1/datasets/{id}/files"), caller).await?.items)
}

pub async fn release(state: &State, holder: &str) -> ApiResult<()> {
    for service in [&state.datasets, &state.hub] {
        service.call(Method::DELETE, &format!("/internal/pins/{holder}"), None, |request| request).await?;
    }
    Ok(())
}

/// Create an experiment
///
/// The body is a recipe whose `data.train` is a dataset's id. The experiment joins the queue.
#[utoipa::path(params(SubmitOptions), request_body = RecipeDocument, responses((status = 201, body = Experiment)))]
#[post("/api/v1/experiments")]
pub async fn create_experiment(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    options: Query<SubmitOptions>,
    body: Body<Value>,
) -> ApiResult<HttpResponse> {
    let draft = Draft::runnable(&state, body.0.clone(), options.0)?;
    draft
        .create(&state, &caller, (&idempotency, body.0), async |sql, run| run.tell(sql, Status::Queued, None).await)
        .await
}
