//! Long work, leased by one replica. If that one dies, another starts the job again; a job that has lost its lease
//! stops, and can write nothing. A job is a row with these columns: `id`, `number`, `project`, `status`, `error`,
//! `token`, `lease_until`, `attempts` and `progress`.

use std::{
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use actix_web::rt::spawn;
use deadpool_postgres::Transaction;
use luthier_api::{HUB_UNAVAILABLE, Role, new_token};
use luthier_protocol::Meter;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio_postgres::{Row, types};

use crate::{ApiError, ApiResult, Backend, Caller, Found, Sql, database::Values, outbox};

const LEASE_SECONDS: f64 = 10.0;
const MOST_ATTEMPTS: i32 = 4;
/// How long the reply to a new job waits for it, so that a small one needs no second request.
const WAIT: Duration = Duration::from_secs(3);

pub struct Queue {
    /// Also the topic to wake after adding a job.
    pub table: &'static str,
    /// What events and messages call a row.
    pub noun: &'static str,
    /// The status of a job that has not ended.
    pub working: &'static str,
    pub at_a_time: usize,
    /// Assignments, each after a comma, that hold however a job ends.
    pub at_end: &'static str,
}

pub struct Job {
    pub id: String,
    pub owner: Caller,
    /// As it was when the job began.
    pub row: Row,
    pub meter: Arc<Meter>,
    pub token: String,
    queue: &'static Queue,
    backend: Backend,
}

pub fn json_of<T: DeserializeOwned>(row: &Row, column: &str) -> ApiResult<Option<T>> {
    Ok(row.try_get::<_, Option<types::Json<T>>>(column).map_err(anyhow::Error::from)?.map(|json| json.0))
}

impl Queue {
    /// Until the service stops. `perform` calls [`Job::end`]; an error that is the input's fault ends the job too.
    pub async fn work(&'static self, backend: Backend, perform: impl AsyncFn(&Job) -> ApiResult<()> + 'static) {
        let (perform, mut watch) = (Rc::new(perform), backend.bus.watch(self.table));
        loop {
            while Rc::strong_count(&perform) <= self.at_a_time
                && let Ok(Some(row)) = self.take(&backend).await
            {
                let (owner, perform) = (Caller { project: row.get("project"), role: Role::Editor }, perform.clone());
                let (id, token, backend) = (row.get("id"), row.get("token"), backend.clone());
                let job = Job { id, owner, token, row, meter: Arc::default(), queue: self, backend };
                spawn(async move {
                    job.run(&*perform).await;
                    drop(perform);
                    job.backend.bus.wake(self.table);
                });
            }
            if !watch.wait().await {
                return;
            }
        }
    }

    async fn take(&self, backend: &Backend) -> ApiResult<Option<Row>> {
        let Self { table, working, .. } = self;
        let take = format!(
            "UPDATE {table} SET token = $1, lease_until = now() + make_interval(secs => $2), attempts = attempts + 1
            WHERE id = (SELECT id FROM {table} WHERE status = '{working}' AND lease_until < now() ORDER BY number LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED)
            RETURNING *"
        );
        backend.database.client().await?.row(&take, &[&new_token(), &LEASE_SECONDS]).await
    }

    pub async fn find(&self, sql: &impl Sql, caller: &Caller, id: &str) -> ApiResult<Row> {
        let find = format!("SELECT * FROM {} WHERE id = $1 AND project = $2", self.table);
        sql.row(&find, &[&id, &caller.project]).await?.found(self.noun, id)
    }

    /// Wakes the workers, and gives the row once `is_done`, or the job has ended, or a short while has passed.
    pub async fn begin(
        &self,
        backend: &Backend,
        caller: &Caller,
        id: &str,
        is_done: impl Fn(&Row) -> bool,
    ) -> ApiResult<Row> {
        let (start, mut watch) = (Instant::now(), backend.bus.watch(id));
        backend.bus.wake(self.table);
        loop {
            let row = self.find(&backend.database.client().await?, caller, id).await?;
            if is_done(&row)
                || row.get::<_, &str>("status") != self.working
                || start.elapsed() >= WAIT
                || !watch.wait().await
            {
                return Ok(row);
            }
        }
    }

    /// The job sees that its lease is gone, and stops. Gives the row as it then is.
    pub async fn cancel(&self, backend: &Backend, caller: &Caller, id: &str) -> ApiResult<Row> {
        let (Self { table, noun, working, at_end, .. }, mut client) = (self, backend.database.client().await?);
        let transaction = client.transaction().await?;
        let cancel = format!(
            "UPDATE {table} SET status = 'cancelled', token = NULL, progress = NULL{at_end} WHERE id = $1 AND project = $2 AND status = '{working}'"
        );
        if transaction.run(&cancel, &[&id, &caller.project]).await? == 1 {
            outbox::record(&transaction, &caller.project, &format!("{noun}.cancelled"), id, json!({})).await?;
        }
        let row = self.find(&transaction, caller, id).await?;
        transaction.commit().await?;
        [id, outbox::TOPIC].iter().for_each(|topic| backend.bus.wake(topic));
        match row.get("status") {
            "cancelled" => Ok(row),
            status => Err(ApiError::conflict(format!("the {noun} has ended already: it is {status}"))),
        }
    }
}

impl Job {
    async fn run(&self, perform: &impl AsyncFn(&Job) -> ApiResult<()>) {
        let attempts: i32 = self.row.get("attempts");
        let outcome = match attempts > MOST_ATTEMPTS {
            true => {
                Err(ApiError::invalid("", format!("it broke off {MOST_ATTEMPTS} times; the service's log says why")))
            }
            false => tokio::select! {
                outcome = perform(self) => outcome,
                () = self.keep_lease() => Ok(()),
            },
        };
        self.meter.is_stopped.store(true, Relaxed);
        let Err(error) = outcome else { return };
        tracing::warn!(job = self.id, cause = %error, "a job did not succeed");
        let settle = async {
            let mut client = self.backend.database.client().await?;
            match error.status() {
                // An outage is no fault of the job's.
                503 => self.set(&client, "attempts = attempts - 1", &[]).await,
                500.. => Ok(()),
                HUB_UNAVAILABLE if attempts < MOST_ATTEMPTS => Ok(()),
                _ => self.end(client.transaction().await?, Some(error.to_string())).await,
            }
        };
        // If this fails too, the lease runs out.
        let _ = settle.await;
    }

    /// Returns when the job is this replica's no more.
    async fn keep_lease(&self) {
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            let mut progress = json!(self.meter.read());
            progress["rows"] = self.meter.rows.load(Relaxed).into();
            let renewal = "lease_until = now() + make_interval(secs => $3), progress = $4";
            let renewed =
                async { self.set(&self.backend.database.client().await?, renewal, &[&LEASE_SECONDS, &progress]).await };
            if renewed.await.is_err_and(|error| error.status() == 409) {
                return;
            }
        }
    }

    /// Sets `columns`, whose values start at `$3`, unless the job has passed to another.
    pub async fn set(&self, sql: &impl Sql, columns: &str, values: Values<'_>) -> ApiResult<()> {
        let update = format!("UPDATE {} SET {columns} WHERE id = $1 AND token = $2", self.queue.table);
        match sql.run(&update, &[&[&self.id as _, &self.token as _], values].concat()).await? {
            0 => Err(ApiError::conflict(format!(
                "the {} was deleted or cancelled, or another replica has taken it",
                self.queue.noun
            ))),
            _ => Ok(()),
        }
    }

    /// Locks the row for the transaction, unless the job has passed to another.
    pub async fn hold(&self, sql: &impl Sql) -> ApiResult<()> {
        self.set(sql, "token = token", &[]).await
    }

    /// Commits the job as `ready`, or with an error as `failed`.
    pub async fn end(&self, transaction: Transaction<'_>, error: Option<String>) -> ApiResult<()> {
        // Postgres text holds no NUL, and the message may quote a file.
        let (status, error) =
            (if error.is_some() { "failed" } else { "ready" }, error.map(|error| error.replace('\0', "\u{fffd}")));
        let Queue { noun, at_end, .. } = self.queue;
        self.set(
            &transaction,
            &format!("status = $3, error = $4, token = NULL, progress = NULL{at_end}"),
            &[&status, &error],
        )
        .await?;
        outbox::record(&transaction, &self.owner.project, &format!("{noun}.{status}"), &self.id, json!({})).await?;
        transaction.commit().await?;
        [&self.id, outbox::TOPIC].iter().for_each(|topic| self.backend.bus.wake(topic));
        Ok(())
    }
}
