//! The engine's events become an experiment's progress, metrics and live stream.

use luthier_api::{Level, Update};
use luthier_platform::{ApiResult, Sql};
use luthier_protocol::Event;
use serde_json::json;

use crate::metrics::{self, Points};

/// The weight of the newest step in the smoothed seconds a step.
const SMOOTHING: f64 = 0.05;

/// The row's lock, which this takes, makes numbers rise in the order of commits, so a reader misses none.
pub async fn append(sql: &impl Sql, experiment: i64, updates: &[Update]) -> ApiResult<()> {
    let data: Vec<_> = updates.iter().map(|update| json!(update)).collect();
    let kinds: Vec<_> = data.iter().map(|data| data["type"].as_str()).collect();
    let step = |update: &Update| match update {
        Update::Step { step, .. } | Update::Evaluated { step, .. } => Some(*step),
        _ => None,
    };
    let (steps, texts): (Vec<_>, Vec<_>) =
        (updates.iter().map(step).collect(), data.iter().map(ToString::to_string).collect());
    let insert = "WITH counted AS (
            UPDATE experiments SET last_update = last_update + $2 WHERE number = $1 RETURNING last_update - $2 AS before)
        INSERT INTO updates (experiment, number, kind, step, data) SELECT $1, before + place, kind, step, data
        FROM counted, unnest($3::text[], $4::bigint[], $5::text[]) WITH ORDINALITY AS new (kind, step, data, place)";
    sql.run(insert, &[&experiment, &(updates.len() as i64), &kinds, &steps, &texts]).await.map(drop)
}

/// The caller holds the experiment's lock.
pub async fn ingest(sql: &impl Sql, experiment: i64, events: &[Event]) -> ApiResult<()> {
    // Each start takes back what came after its checkpoint, so it must see all that came before.
    for run in events.chunk_by(|_, next| !matches!(next, Event::Started { .. })) {
        if let Event::Started { step, steps, .. } = run[0] {
            begin(sql, experiment, step as i64, steps as i64).await?;
        }
        record(sql, experiment, run).await?;
    }
    Ok(())
}

async fn begin(sql: &impl Sql, experiment: i64, step: i64, steps: i64) -> ApiResult<()> {
    if sql.row("SELECT FROM experiments WHERE number = $1 AND step > $2", &[&experiment, &step]).await?.is_some() {
        sql.run("DELETE FROM updates WHERE experiment = $1 AND step > $2", &[&experiment, &step]).await?;
        metrics::rewind(sql, experiment, step).await?;
        let latest = |name| {
            format!(
                "(SELECT points[count] FROM metrics WHERE experiment = $1 AND name = '{name}' ORDER BY block DESC LIMIT 1)"
            )
        };
        let restore = format!(
            "UPDATE experiments SET loss = {}, validation_loss = {} WHERE number = $1",
            latest("loss"),
            latest("validation_loss")
        );
        sql.run(&restore, &[&experiment]).await?;
        append(sql, experiment, &[Update::Rewind { step }]).await?;
    }
    let update = "UPDATE experiments SET step = $2, steps = $3, step_seconds = NULL WHERE number = $1";
    sql.run(update, &[&experiment, &step, &steps]).await.map(drop)
}

async fn record(sql: &impl Sql, experiment: i64, events: &[Event]) -> ApiResult<()> {
    let known = sql.rows("SELECT step_seconds FROM experiments WHERE number = $1", &[&experiment]).await?;
    let (mut step_seconds, mut updates, mut points) =
        (known[0].get::<_, Option<f64>>(0), Vec::new(), Points::default());
    let (mut latest, mut validation_loss, mut evaluated) = (None, None, Vec::new());
    let log = |level, message: &str| Update::Log { level, message: message.into() };
    for event in events {
        let (step, named) = event.points();
        named.iter().for_each(|(name, value)| points.add(name, step as i64, *value));
        match *event {
            Event::Note { ref message } => updates.push(log(Level::Info, message)),
            Event::Warning { ref message } => updates.push(log(Level::Warning, message)),
            Event::Started { step, steps, .. } => {
                updates.extend(event.describe_start().map(|line| log(Level::Info, &line)));
                updates.push(Update::Started { step: step as i64, steps: steps as i64 });
            }
            Event::Step { step, epoch, loss, learning_rate, gradient_norm, tokens, seconds, .. } => {
                let step = step as i64;
                step_seconds =
                    Some(step_seconds.map_or(seconds, |smoothed| smoothed + SMOOTHING * (seconds - smoothed)));
                latest = Some((step, loss));
                updates.push(Update::Step { step, epoch, loss, learning_rate, gradient_norm, tokens, seconds });
            }
            Event::Evaluated { step, ref scores, .. } => {
                validation_loss = scores.get("loss").copied();
                evaluated.push(step as i64);
                updates.push(Update::Evaluated { step: step as i64, scores: scores.clone() });
            }
            _ => {}
        }
        updates.extend(event.describe_glimpse().map(|line| log(Level::Info, &line)));
    }
    if !evaluated.is_empty() {
        // A run that resumes between a checkpoint and that step's next one evaluates the step again.
        sql.run(
            "DELETE FROM updates WHERE experiment = $1 AND kind = 'evaluated' AND step = ANY($2)",
            &[&experiment, &evaluated],
        )
        .await?;
    }
    append(sql, experiment, &updates).await?;
    points.store(sql, experiment).await?;
    let (step, loss) = latest.unzip();
    let update = "UPDATE experiments SET step = coalesce($2, step), loss = coalesce($3, loss),
        validation_loss = coalesce($4, validation_loss), step_seconds = $5 WHERE number = $1";
    sql.run(update, &[&experiment, &step, &loss, &validation_loss, &step_seconds]).await.map(drop)
}
