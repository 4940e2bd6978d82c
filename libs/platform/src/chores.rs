//! Short jobs that must happen in the end, whatever crashes. One is scheduled in the transaction that makes it
//! necessary, leased by one replica, and tried until it succeeds. A chore must be safe to do twice.

use std::{rc::Rc, time::Duration};

use actix_web::rt::spawn;
use anyhow::Result;
use luthier_api::new_token;
use tokio::time::timeout;

use crate::{ApiResult, Backend, Sql};

/// The topic to wake after committing a chore.
pub const TOPIC: &str = "chores";
const LEASE: Duration = Duration::from_secs(30);
const AT_A_TIME: usize = 16;
const LONGEST_PAUSE_SECONDS: f64 = 3600.0;

pub struct Chore {
    pub kind: String,
    pub subject: String,
    /// From 1.
    pub attempt: i32,
}

/// Moves a chore that is already there.
pub async fn schedule(sql: &impl Sql, kind: &str, subjects: &[&str], delay: Duration) -> ApiResult<()> {
    let insert = "INSERT INTO chores (kind, subject, due)
        SELECT DISTINCT $1::text, unnest($2::text[]), now() + make_interval(secs => $3) ORDER BY 2
        ON CONFLICT (kind, subject) DO UPDATE SET due = excluded.due, token = NULL";
    sql.run(insert, &[&kind, &subjects, &delay.as_secs_f64()]).await.map(drop)
}

/// Calls a chore off. False if it has been begun or done.
pub async fn withdraw(sql: &impl Sql, kind: &str, subject: &str) -> ApiResult<bool> {
    Ok(sql.run("DELETE FROM chores WHERE kind = $1 AND subject = $2 AND attempts = 0", &[&kind, &subject]).await? == 1)
}

/// Does chores as they fall due, until the service stops.
pub async fn work(backend: Backend, perform: impl AsyncFn(&Chore) -> Result<()> + 'static) {
    let (shared, mut watch) = (Rc::new((backend.clone(), perform)), backend.bus.watch(TOPIC));
    loop {
        let (token, room) = (new_token(), AT_A_TIME + 1 - Rc::strong_count(&shared));
        let due = lease(&backend, &token, room).await.unwrap_or_default();
        let may_be_more = due.len() == room;
        for chore in due {
            let (shared, token) = (shared.clone(), token.clone());
            spawn(async move {
                let outcome = timeout(LEASE * 3 / 4, shared.1(&chore)).await.unwrap_or_else(|late| Err(late.into()));
                // If this fails, the lease runs out.
                let _ = settle(&shared.0, &chore, &token, outcome).await;
                if may_be_more {
                    shared.0.bus.wake(TOPIC);
                }
            });
        }
        if !watch.wait().await {
            return;
        }
    }
}

async fn lease(backend: &Backend, token: &str, most: usize) -> ApiResult<Vec<Chore>> {
    let sql = "WITH taken AS (SELECT kind, subject FROM chores WHERE due <= now() ORDER BY due LIMIT $3 FOR UPDATE SKIP LOCKED)
        UPDATE chores SET token = $1, attempts = attempts + 1, due = now() + make_interval(secs => $2)
        WHERE (kind, subject) IN (SELECT * FROM taken) RETURNING kind, subject, attempts";
    let rows = backend.database.client().await?.rows(sql, &[&token, &LEASE.as_secs_f64(), &(most as i64)]).await?;
    Ok(rows.iter().map(|row| Chore { kind: row.get(0), subject: row.get(1), attempt: row.get(2) }).collect())
}

async fn settle(backend: &Backend, chore: &Chore, token: &str, outcome: Result<()>) -> ApiResult<u64> {
    let (client, Chore { kind, subject, attempt }) = (backend.database.client().await?, chore);
    let Err(error) = outcome else {
        return client
            .run("DELETE FROM chores WHERE (kind, subject, token) = ($1, $2, $3)", &[kind, subject, &token])
            .await;
    };
    tracing::warn!(kind, attempt, cause = format!("{error:#}"), "a chore will be tried again");
    let sql = "UPDATE chores SET due = now() + make_interval(secs => $4) WHERE (kind, subject, token) = ($1, $2, $3)";
    client.run(sql, &[kind, subject, &token, &2f64.powi(attempt - 1).min(LONGEST_PAUSE_SECONDS)]).await
}
