//! Who may come in, and how often.

use std::{
    collections::HashMap,
    net::IpAddr,
    num::NonZeroU32,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use actix_web::{HttpRequest, http::Method};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use luthier_api::{Role, worker};
use luthier_platform::{ApiError, ApiResult, Caller, Credential, Database, Sql};

use crate::keys::DEFAULT_PROJECT;

/// How long a key is believed without asking Postgres: the longest that another replica takes to see it revoked.
const TRUST: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(3600);
/// For each address, the keys a second that the gateway has not seen before.
const GUESSES: NonZeroU32 = NonZeroU32::new(100).expect("not zero");

pub struct Admission {
    worker: Credential,
    known: Mutex<HashMap<Credential, (Caller, Instant)>>,
    requests: DefaultKeyedRateLimiter<Credential>,
    guesses: DefaultKeyedRateLimiter<Option<IpAddr>>,
    rate: NonZeroU32,
}

impl Admission {
    pub fn new(worker: Credential, rate: NonZeroU32) -> Self {
        let (requests, guesses) =
            (RateLimiter::keyed(Quota::per_second(rate)), RateLimiter::keyed(Quota::per_second(GUESSES)));
        Self { worker, known: Mutex::default(), requests, guesses, rate }
    }

    pub async fn admit(&self, request: &HttpRequest, database: &Database) -> ApiResult<Option<Caller>> {
        // The path as the router sees it, with escapes undone.
        let (path, is_read) = (request.match_info().as_str(), request.method() == Method::GET);
        if is_read && (path == "/openapi.json" || path == "/docs" || path.starts_with("/docs/")) {
            return Ok(None);
        }
        let credential = Credential::of(request.headers());
        let credential =
            credential.ok_or_else(|| ApiError::new(401, "this needs an API key, as `Authorization: Bearer KEY`"))?;
        if path.starts_with(worker::PREFIX) {
            return if credential == self.worker {
                Ok(None)
            } else {
                Err(ApiError::new(401, "the worker token is wrong"))
            };
        }
        let is_new = !self.known().contains_key(&credential);
        if is_new && self.guesses.check_key(&request.peer_addr().map(|peer| peer.ip())).is_err() {
            return Err(ApiError::new(429, "too many unknown keys have come from this address"));
        }
        let caller = self.identify(credential, database).await?;
        if self.requests.check_key(&credential).is_err() {
            return Err(ApiError::new(429, format!("a key may make {} requests a second", self.rate)));
        }
        if path == "/metrics" && caller.project != DEFAULT_PROJECT {
            return Err(ApiError::new(403, "this needs a key of the default project"));
        }
        caller.ensure_role(if is_read { Role::Viewer } else { Role::Editor })?;
        Ok(Some(caller))
    }

    pub async fn identify(&self, credential: Credential, database: &Database) -> ApiResult<Caller> {
        if let Some((caller, _)) = self.known().get(&credential).filter(|(_, checked)| checked.elapsed() < TRUST) {
            return Ok(caller.clone());
        }
        let (asked, sql) = (Instant::now(), "SELECT project, role FROM keys WHERE hash = $1 AND revoked_at IS NULL");
        let Some(row) = database.client().await?.row(sql, &[&credential.0.as_slice()]).await? else {
            self.forget(credential);
            return Err(ApiError::new(401, "the API key is unknown or revoked"));
        };
        let caller = Caller { project: row.get(0), role: row.get::<_, &str>(1).parse()? };
        self.known().insert(credential, (caller.clone(), asked));
        Ok(caller)
    }

    pub fn forget(&self, credential: Credential) {
        self.known().remove(&credential);
    }

    pub fn forget_idle(&self) {
        self.known().retain(|_, (_, checked)| checked.elapsed() < IDLE);
        self.requests.retain_recent();
        self.guesses.retain_recent();
    }

    fn known(&self) -> MutexGuard<'_, HashMap<Credential, (Caller, Instant)>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
