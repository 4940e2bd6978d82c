//! `Idempotency-Key`: a create that is repeated within a day gives the resource that the first one made.

use std::future::{Ready, ready};

use actix_web::{FromRequest, HttpRequest, dev::Payload};
use luthier_api::{IDEMPOTENCY_KEY, new_token};
use serde::Serialize;

use crate::{ApiError, ApiResult, Sql};

pub struct Idempotency {
    key: Option<Vec<u8>>,
    target: String,
}

impl FromRequest for Idempotency {
    type Error = ApiError;
    type Future = Ready<ApiResult<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let key = request.headers().get(IDEMPOTENCY_KEY).filter(|key| !key.is_empty());
        ready(Ok(Self { key: key.map(|key| key.as_bytes().into()), target: request.uri().to_string() }))
    }
}

impl Idempotency {
    /// In the transaction that creates `id`: the id that an earlier request made, if there was one. It waits for such
    /// a request that is still under way.
    pub async fn earlier(
        &self,
        sql: &impl Sql,
        project: &str,
        body: &impl Serialize,
        id: &str,
    ) -> ApiResult<Option<String>> {
        let Some(key) = &self.key else { return Ok(None) };
        let key = blake3::hash(&[project.as_bytes(), b"/", key].concat());
        let request = blake3::hash(serde_json::json!([self.target, body]).to_string().as_bytes());
        let insert = "INSERT INTO idempotency (key, request, resource) VALUES ($1, $2, $3)
            ON CONFLICT (key) DO UPDATE SET key = excluded.key RETURNING request = $2, resource";
        let row = sql.rows(insert, &[&key.as_slice(), &request.as_slice(), &id]).await?.remove(0);
        if !row.get::<_, bool>(0) {
            return Err(ApiError::invalid("Idempotency-Key", "it was used for a different request"));
        }
        Ok(Some(row.get(1)).filter(|resource| resource != id))
    }

    /// The same for a repeated request, and stored nowhere.
    pub fn seed(&self) -> Vec<u8> {
        self.key.clone().unwrap_or_else(|| new_token().into_bytes())
    }
}
