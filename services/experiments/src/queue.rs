//! Handing runs to workers, and taking them back from those that have gone silent.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use actix_web::{
    HttpResponse, delete, post,
    web::{Json, Path},
};
use luthier_api::{
    Status,
    worker::{Assignment, Claim, Ending},
};
use luthier_platform::{ApiResult, Body, Sql, ensure_word, server::register};
use luthier_protocol::{Failure, Fault};
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use tokio_postgres::types::ToSql;

use crate::{State, create, devices, files, lifecycle::Run, secrets};

/// The topic that is woken when a run may have become free to take.
pub const TOPIC: &str = "queue";
const LONG_POLL: Duration = Duration::from_secs(10);

static COUNTS: LazyLock<Family<[(&'static str, &'static str); 1], Gauge>> =
    LazyLock::new(|| register("experiments", "Experiments that are queued or running", Family::default()));

#[post("/worker/v1/claim")]
pub async fn claim_run(state: State, body: Body<Claim>) -> ApiResult<Json<Option<Assignment>>> {
    let (claim, start, mut watch) = (body.0, Instant::now(), state.backend.bus.watch(TOPIC));
    ensure_word("token", &claim.token)?;
    devices::announce(&state.client().await?, &claim).await?;
    // A device that asks for work has given up whatever it had.
    let abandoned = "identity = $1 AND device = $2 AND token <> $3";
    take_back(&state, "its worker was restarted", abandoned, &[&claim.identity, &claim.device.name, &claim.token])
        .await?;
    loop {
        if let Some(run) = take(&state, &claim).await? {
            match assign(&state, &run).await {
                Err(error) if error.status() < 500 => {
                    let failure = Failure { message: error.to_string(), fault: Fault::Input };
                    end_attempts(&state, Ending::Failed(failure), "token = $1", &[&claim.token]).await?;
                }
                assignment => return assignment.map(|assignment| Json(Some(assignment))),
            }
        }
        if claim.device.busy || start.elapsed() >= LONG_POLL || !watch.wait().await {
            return Ok(Json(None));
        }
    }
}

/// The run that this claim has, now or from an earlier try.
async fn take(state: &State, claim: &Claim) -> ApiResult<Option<Run>> {
    let (mut client, lease) = (state.client().await?, f64::from(state.settings.lease_seconds));
    let renew = "UPDATE experiments SET lease_until = now() + make_interval(secs => $2) WHERE token = $1 RETURNING *";
    if let Some(row) = client.row(renew, &[&claim.token, &lease]).await? {
        return Ok(Some(Run(row)));
    }
    let transaction = client.transaction().await?;
    // Workers that share a device take turns.
    transaction.run("SELECT pg_advisory_xact_lock(hashtext($1))", &[&claim.hardware]).await?;
    let take = format!(
        "UPDATE experiments SET status = 'running', token = $3, lease_until = now() + make_interval(secs => $4), identity = $1,
            device = $2, hardware = $5, worker = $6, reported = 0, attempts = attempts + 1, fruitless = fruitless + 1,
            started_at = coalesce(started_at, now())
        WHERE NOT EXISTS (SELECT FROM experiments WHERE hardware = $5 AND status = 'running') AND number = (
            SELECT number FROM experiments e WHERE status = 'queued' AND not_before <= now()
                AND EXISTS (SELECT FROM devices d WHERE (d.identity, d.name) = ($1, $2) AND NOT locked AND {takes})
                -- After two failures, the fault may be this worker's.
                AND NOT (fruitless > 1 AND identity = $1 AND EXISTS (SELECT FROM devices d WHERE d.identity <> $1 AND {live} AND {takes}))
            ORDER BY priority DESC, queued LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED)
        RETURNING *",
        takes = devices::takes(), live = devices::IS_LIVE
    );
    let Claim { identity, device, hardware, token, .. } = claim;
    let taken = transaction.row(&take, &[identity, &device.name, token, &lease, hardware, &device.worker]).await?;
    let Some(run) = taken.map(Run) else { return Ok(None) };
    run.tell(&transaction, Status::Running, Some(format!("on {} of {}", device.name, device.worker))).await?;
    transaction.commit().await?;
    state.announce(run.id());
    Ok(Some(run))
}

async fn assign(state: &State, run: &Run) -> ApiResult<Assignment> {
    let mut datasets = std::collections::BTreeMap::new();
    for id in run.0.get::<_, Vec<&str>>("datasets") {
        datasets.insert(id.into(), create::dataset_files(state, &run.owner(), id).await?);
    }
    let secret = secrets::credentials(state, run.project(), run.0.get("secret")).await?;
    let client = state.client().await?;
    let ([_, recipe], files) = (run.recipes(&client).await?, files::of(&client, run).await?);
    let credentials = luthier_integrations::needed(&create::parse_recipe(&recipe)?, secret).0;
    Ok(Assignment { credentials, experiment: run.id().into(), project: run.project().into(), recipe, datasets, files })
}

/// Also hands back a run that the worker claimed as it was leaving.
#[delete("/worker/v1/workers/{identity}")]
pub async fn leave(state: State, identity: Path<String>) -> ApiResult<HttpResponse> {
    let forget = "DELETE FROM devices WHERE identity = $1 OR seen < now() - interval '1 day'";
    state.client().await?.run(forget, &[&*identity]).await?;
    end_attempts(&state, Ending::Stopped, "identity = $1", &[&*identity]).await?;
    Ok(HttpResponse::NoContent().finish())
}

/// The gateway calls this every second, so it arrives exactly when a worker's report could have. After any break in
/// it, every worker gets a whole lease in which to be heard.
#[post("/internal/pulse")]
pub async fn pulse(state: State) -> ApiResult<HttpResponse> {
    let beat = "INSERT INTO pulse DEFAULT VALUES ON CONFLICT (one) DO UPDATE SET latest = now(),
            steady_since = CASE WHEN pulse.latest < now() - make_interval(secs => $1) / 2 THEN now() ELSE pulse.steady_since END
        RETURNING steady_since < now() - make_interval(secs => $1),
            (SELECT count(*) FROM experiments WHERE status = 'queued'), (SELECT count(*) FROM experiments WHERE status = 'running')";
    let row = state.client().await?.rows(beat, &[&f64::from(state.settings.lease_seconds)]).await?.remove(0);
    COUNTS.get_or_create(&[("status", "queued")]).set(row.get(1));
    COUNTS.get_or_create(&[("status", "running")]).set(row.get(2));
    if row.get(0) {
        take_back(&state, "its worker stopped answering", "lease_until < now()", &[]).await?;
    }
    Ok(HttpResponse::NoContent().finish())
}

async fn take_back(state: &State, why: &str, condition: &str, values: &[&(dyn ToSql + Sync)]) -> ApiResult<()> {
    end_attempts(state, Ending::Failed(Failure { message: why.into(), fault: Fault::Machine }), condition, values).await
}

async fn end_attempts(state: &State, ending: Ending, condition: &str, values: &[&(dyn ToSql + Sync)]) -> ApiResult<()> {
    let mut client = state.client().await?;
    let transaction = client.transaction().await?;
    let select =
        format!("SELECT * FROM experiments WHERE status = 'running' AND {condition} FOR NO KEY UPDATE SKIP LOCKED");
    let runs: Vec<_> = transaction.rows(&select, values).await?.into_iter().map(Run).collect();
    for run in &runs {
        tracing::warn!(experiment = run.id(), ?ending, "an attempt was ended");
        run.end_attempt(&transaction, ending.clone(), state.settings.retry_limit).await?;
    }
    transaction.commit().await?;
    runs.iter().for_each(|run| state.announce(run.id()));
    Ok(())
}
