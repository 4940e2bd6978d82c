//! The devices that workers announce, which runs each can take, and why a run is waiting.

use actix_web::{get, web::Json};
use luthier_api::{Device, Experiment, Page, Status, worker::Claim};
use luthier_platform::{ApiResult, Caller, Sql};
use luthier_recipe::Resources;

use crate::State;

/// Of a device `d`.
pub const IS_LIVE: &str = "d.seen > now() - interval '25 seconds'";
/// Whether the device `d` has what the experiment `e` asks for.
const FITS: &str = "(e.wants_device IN ('auto', d.name) OR (e.wants_device = 'cuda' AND d.name <> 'cpu'))
    AND e.wants_cores <= d.cores AND e.wants_memory <= d.memory_bytes
    AND (e.wants_worker IS NULL OR e.wants_worker = d.worker OR e.wants_worker = ANY(d.labels)
        OR (d.name <> 'cpu' AND strpos(lower(d.model), lower(e.wants_worker)) > 0))";
/// How far down the queue a run is told its exact place.
const COUNTED: i64 = 1000;

/// Whether `d` may take `e`. A run that could have a GPU waits for one, since a CPU would take far longer.
pub fn takes() -> String {
    format!(
        "{FITS} AND (d.name <> 'cpu' OR NOT EXISTS (SELECT FROM devices d WHERE d.name <> 'cpu' AND {IS_LIVE} AND {FITS}))"
    )
}

/// An experiment's `wants_` columns: the device, the worker, cores and bytes of memory.
pub fn wants(resources: &Resources) -> (String, Option<String>, i32, i64) {
    let bytes = resources.memory_gib.unwrap_or(0.0) * f64::from(1 << 30);
    (resources.device.into(), resources.worker.clone(), resources.threads.unwrap_or(1) as i32, bytes as i64)
}

pub async fn announce(sql: &impl Sql, claim: &Claim) -> ApiResult<()> {
    let Claim {
        identity,
        hardware,
        has_bf16,
        device: Device { worker, name, model, memory_bytes, cores, labels, busy },
        ..
    } = claim;
    let upsert = "INSERT INTO devices VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT (identity, name) DO UPDATE
        SET (hardware, worker, model, memory_bytes, cores, labels, has_bf16, locked, seen) = ($3, $4, $5, $6, $7, $8, $9, $10, now())";
    sql.run(upsert, &[identity, name, hardware, worker, model, memory_bytes, cores, labels, has_bf16, busy])
        .await
        .map(drop)
}

/// List workers' devices
///
/// Every project shares them.
#[utoipa::path(responses((status = 200, body = Page<Device>)))]
#[get("/api/v1/workers")]
pub async fn list_devices(state: State, _: Caller) -> ApiResult<Json<Page<Device>>> {
    let select = format!(
        "SELECT worker, name, model, memory_bytes, cores, labels,
            locked OR EXISTS (SELECT FROM experiments WHERE hardware = d.hardware AND status = 'running')
        FROM devices d WHERE {IS_LIVE} ORDER BY worker, name"
    );
    let device = |row: &tokio_postgres::Row| Device {
        worker: row.get(0),
        name: row.get(1),
        model: row.get(2),
        memory_bytes: row.get(3),
        cores: row.get(4),
        labels: row.get(5),
        busy: row.get(6),
    };
    Ok(Json(Page { items: state.client().await?.rows(&select, &[]).await?.iter().map(device).collect(), next: None }))
}

/// Gives each queued experiment its `reason`.
pub async fn explain_waits(sql: &impl Sql, experiments: &mut [Experiment]) -> ApiResult<()> {
    let queued: Vec<_> = experiments
        .iter()
        .filter(|experiment| experiment.status == Status::Queued)
        .map(|experiment| &experiment.id)
        .collect();
    if queued.is_empty() {
        return Ok(());
    }
    let select = format!(
        "SELECT id, error, not_before > now(), EXISTS (SELECT FROM devices d WHERE {IS_LIVE}),
            (SELECT bool_or(NOT locked AND NOT EXISTS (SELECT FROM experiments WHERE hardware = d.hardware AND status = 'running'))
                FROM devices d WHERE {IS_LIVE} AND {takes}),
            array_position(ARRAY(SELECT number FROM experiments WHERE status = 'queued' ORDER BY priority DESC, queued LIMIT {COUNTED}), number),
            status <> 'queued'
        FROM experiments e WHERE id = ANY($1)",
        takes = takes()
    );
    for row in sql.rows(&select, &[&queued]).await? {
        let place = row.get::<_, Option<i32>>(5).map_or(format!("past {COUNTED}"), |place| place.to_string());
        let reason = match (row.get(2), row.get(3), row.get(4)) {
            _ if row.get(6) => "it is leaving the queue".into(),
            (true, ..) => "it will be tried again shortly".into(),
            (_, false, _) => "no worker is connected".into(),
            (_, _, None) => "no connected worker has what its `resources` ask for".into(),
            (_, _, Some(false)) => format!("every device that suits it is busy; its place in the queue is {place}"),
            (_, _, Some(true)) => format!("a worker is about to take a run; its place in the queue is {place}"),
        };
        let after = row
            .get::<_, Option<&str>>(1)
            .map(|error| format!(" (the last attempt ended: {error})"))
            .unwrap_or_default();
        if let Some(experiment) = experiments.iter_mut().find(|experiment| experiment.id == row.get::<_, &str>(0)) {
            experiment.reason = Some(reason + &after);
        }
    }
    Ok(())
}
