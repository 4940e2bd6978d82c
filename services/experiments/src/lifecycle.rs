//! An experiment's row, and every change of its status. Whoever changes one holds its row's lock.

use luthier_api::{Status, Update, worker::Ending};
use luthier_platform::{ApiResult, Caller, Found, Sql, blobs, outbox};
use luthier_protocol::Fault;
use serde_json::{Value, json};
use tokio_postgres::Row;

use crate::updates;

pub struct Run(pub Row);

impl Run {
    pub async fn find(sql: &impl Sql, caller: &Caller, id: &str) -> ApiResult<Self> {
        let find = "SELECT * FROM experiments WHERE id = $1 AND project = $2";
        sql.row(find, &[&id, &caller.project]).await?.map(Self).found("experiment", id)
    }

    pub async fn lock(sql: &impl Sql, caller: &Caller, id: &str) -> ApiResult<Self> {
        let lock = "SELECT * FROM experiments WHERE id = $1 AND project = $2 FOR NO KEY UPDATE";
        sql.row(lock, &[&id, &caller.project]).await?.map(Self).found("experiment", id)
    }

    pub fn number(&self) -> i64 {
        self.0.get("number")
    }

    pub fn id(&self) -> &str {
        self.0.get("id")
    }

    pub fn project(&self) -> &str {
        self.0.get("project")
    }

    pub fn status(&self) -> Status {
        self.0.get::<_, &str>("status").parse().expect("only statuses are stored there")
    }

    /// The status that it has been told to stop at.
    pub fn stop(&self) -> Option<Status> {
        self.0.get::<_, Option<&str>>("stop")?.parse().ok()
    }

    /// On whose behalf its datasets are read.
    pub fn owner(&self) -> Caller {
        Caller { project: self.project().into(), role: luthier_api::Role::Viewer }
    }

    /// Every blob that the current attempt uploads has a key that starts so.
    pub fn attempt_prefix(&self) -> Option<String> {
        Some(format!("runs/{}-{}-", self.id(), self.0.get::<_, Option<&str>>("token")?))
    }

    /// As it was submitted, and with its defaults filled in.
    pub async fn recipes(&self, sql: &impl Sql) -> ApiResult<[Value; 2]> {
        let row = sql.row("SELECT submitted, resolved FROM recipes WHERE experiment = $1", &[&self.number()]).await?;
        row.map(|row| [row.get(0), row.get(1)]).found("experiment", self.id())
    }

    /// To any status but `running`. It ends the attempt, if there is one.
    pub async fn move_to(&self, sql: &impl Sql, status: Status, message: Option<String>) -> ApiResult<()> {
        let update = "UPDATE experiments SET status = $2, token = NULL, stop = NULL,
            summary = CASE WHEN $2 <> 'queued' THEN summary END,
            finished_at = CASE WHEN $2 IN ('succeeded', 'failed', 'cancelled') THEN now() END WHERE number = $1";
        sql.run(update, &[&self.number(), &status.as_str()]).await?;
        if let Some(prefix) = self.attempt_prefix() {
            blobs::hasten(sql, &prefix).await?;
        }
        self.tell(sql, status, message).await
    }

    /// Records a new status in the live stream and the outbox.
    pub async fn tell(&self, sql: &impl Sql, status: Status, message: Option<String>) -> ApiResult<()> {
        updates::append(sql, self.number(), &[Update::Status { status, message }]).await?;
        let data = json!({"status": status, "step": self.0.get::<_, i64>("step")});
        outbox::record(sql, self.project(), &format!("experiment.{status}"), self.id(), data).await
    }

    /// A run that goes back to the queue keeps its place in it.
    pub async fn end_attempt(&self, sql: &impl Sql, ending: Ending, retry_limit: i32) -> ApiResult<()> {
        let (fruitless, stop) = (self.0.get::<_, i32>("fruitless"), self.stop());
        let (status, error, fruitless) = match ending {
            Ending::Succeeded => (Status::Succeeded, None, 0),
            Ending::Stopped => (stop.unwrap_or(Status::Queued), None, (fruitless - 1).max(0)),
            Ending::Failed(failure) => {
                let message = failure.message.replace('\0', "\u{fffd}");
                match (stop, failure.fault) {
                    (Some(status), _) => (status, None, fruitless),
                    (None, Fault::Input | Fault::Divergence) => (Status::Failed, Some(message), fruitless),
                    (None, Fault::Machine) if fruitless < retry_limit => (Status::Queued, Some(message), fruitless),
                    _ => {
                        (Status::Failed, Some(format!("{message} (attempts without progress: {fruitless})")), fruitless)
                    }
                }
            }
        };
        let pause_seconds = if error.is_some() { f64::from((fruitless - 1).clamp(0, 60) * 5) } else { 0.0 };
        let update = "UPDATE experiments SET error = $2, fruitless = $3, not_before = now() + make_interval(secs => $4) WHERE number = $1";
        sql.run(update, &[&self.number(), &error, &fruitless, &pause_seconds]).await?;
        let handed_back = (status == Status::Queued).then(|| "its worker handed it back".into());
        self.move_to(sql, status, error.or(handed_back)).await
    }
}
