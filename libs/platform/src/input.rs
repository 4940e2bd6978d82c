//! Request bodies and queries, with errors that name the field.

use std::{
    fmt::Display,
    future::{Ready, ready},
};

use actix_multipart::{Field, Multipart};
use actix_web::{FromRequest, HttpMessage, HttpRequest, dev::Payload};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, future::LocalBoxFuture};
use serde::de::DeserializeOwned;

use crate::{ApiError, ApiResult};

pub const JSON_BYTES: usize = 1 << 20;

pub struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest for Body<T> {
    type Error = ApiError;
    type Future = LocalBoxFuture<'static, ApiResult<Self>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let (is_json, payload) = (request.content_type().eq_ignore_ascii_case("application/json"), payload.take());
        Box::pin(async move {
            let bytes = read_limited(payload, JSON_BYTES).await?;
            if !is_json {
                return Err(ApiError::new(415, "the body must be JSON, with Content-Type: application/json"));
            }
            let value: serde_json::Value = serde_json::from_slice(&bytes)
                .map_err(|error| ApiError::new(400, format!("the body is not JSON: {error}")))?;
            // serde would fill a struct from a list, by position.
            ensure_field(value.is_object(), "", "the body must be a JSON object")?;
            serde_path_to_error::deserialize(value).map(Self).map_err(misfit)
        })
    }
}

pub struct Query<T>(pub T);

/// For a route that takes no parameters, and must not ignore any.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoQuery {}

impl<T: DeserializeOwned> FromRequest for Query<T> {
    type Error = ApiError;
    type Future = Ready<ApiResult<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let pairs = serde_urlencoded::Deserializer::new(form_urlencoded::parse(request.query_string().as_bytes()));
        ready(serde_path_to_error::deserialize(pairs).map(Self).map_err(misfit))
    }
}

fn misfit<E: Display>(error: serde_path_to_error::Error<E>) -> ApiError {
    let (path, message) = (error.path().to_string(), error.inner().to_string());
    let missing = message.strip_prefix("missing field `").map(|rest| rest.trim_end_matches('`'));
    missing.map_or_else(
        || ApiError::invalid(path.trim_matches('.'), &message),
        |field| ApiError::invalid(field, "missing"),
    )
}

pub async fn read_limited<E: Display>(
    mut chunks: impl Stream<Item = Result<Bytes, E>> + Unpin,
    most: usize,
) -> ApiResult<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.next().await {
        bytes.extend_from_slice(&chunk.map_err(broken_body)?);
        if bytes.len() > most {
            return Err(ApiError::new(413, format!("the body may hold at most {most} bytes")));
        }
    }
    Ok(bytes)
}

pub(crate) fn broken_body(error: impl Display) -> ApiError {
    ApiError::new(400, format!("cannot read the body: {error}"))
}

/// The next part of a multipart body, with its field's name and its file name.
pub async fn next_part(parts: &mut Multipart) -> ApiResult<Option<(String, Option<String>, Field)>> {
    let Some(part) = parts.next().await.transpose().map_err(broken_body)? else { return Ok(None) };
    let file_name = part.content_disposition().and_then(|disposition| disposition.get_filename()).map(str::to_owned);
    Ok(Some((part.name().unwrap_or_default().into(), file_name, part)))
}

pub fn ensure_field(holds: bool, field: &str, message: impl Display) -> ApiResult<()> {
    if holds { Ok(()) } else { Err(ApiError::invalid(field, message)) }
}

/// Text that a person chose.
pub fn ensure_name(field: &str, name: &str) -> ApiResult<()> {
    let is_fit = (1..=200).contains(&name.chars().count()) && !name.contains(char::is_control);
    ensure_field(is_fit, field, "expected 1 to 200 characters on one line")
}

/// A name that is used in paths and subjects.
pub fn ensure_word(field: &str, word: &str) -> ApiResult<()> {
    let is_fit = (1..=64).contains(&word.len()) && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    ensure_field(is_fit, field, "expected 1 to 64 letters, digits, `-` and `_`")
}
