//! Errors as callers see them. An internal cause is logged, and never sent.

use std::fmt;

use actix_web::{
    HttpResponse, ResponseError,
    http::{StatusCode, header},
};
use luthier_api::{Client, FieldError, Problem};
use tokio_postgres::error::SqlState;

pub type ApiResult<T> = Result<T, ApiError>;

#[derive(Debug)]
pub struct ApiError {
    pub problem: Box<Problem>,
    pub(crate) cause: Option<String>,
}

impl ApiError {
    pub fn new(status: u16, detail: impl Into<String>) -> Self {
        let title =
            StatusCode::from_u16(status).ok().and_then(|code| code.canonical_reason()).unwrap_or_default().into();
        Problem { status, title, detail: detail.into(), errors: Vec::new() }.into()
    }

    pub fn invalid(field: &str, message: impl fmt::Display) -> Self {
        Self::fields(vec![FieldError { field: field.into(), message: format!("{message:#}") }])
    }

    /// From a recipe's check, which gives a line for each problem, starting with its key where it has one.
    pub fn of_keys(error: anyhow::Error) -> Self {
        let problem = |line: &str| {
            let (field, message) =
                line.trim().split_once(": ").filter(|(field, _)| !field.contains(' ')).unwrap_or(("", line.trim()));
            FieldError { field: field.into(), message: message.into() }
        };
        Self::fields(format!("{error:#}").split("\n  ").take(50).map(problem).collect())
    }

    pub fn fields(errors: Vec<FieldError>) -> Self {
        let mut error = Self::new(422, errors.iter().map(FieldError::to_string).collect::<Vec<_>>().join("\n"));
        error.problem.errors = errors;
        error
    }

    pub fn conflict(detail: impl Into<String>) -> Self {
        Self::new(409, detail)
    }

    pub fn unavailable(what: &str, cause: impl Into<anyhow::Error>) -> Self {
        Self {
            cause: Some(format!("{:#}", cause.into())),
            ..Self::new(503, format!("{what} is unavailable; try again shortly"))
        }
    }

    /// For a resource that `field` of the request names.
    pub fn blaming(self, field: &str) -> Self {
        if [404, 409].contains(&self.status()) { Self::invalid(field, self) } else { self }
    }

    /// From a call through [`crate::Peer::client`].
    pub fn of_call(field: &str, error: anyhow::Error) -> Self {
        if Client::is_outage(&error) {
            Self::unavailable("another service", error)
        } else {
            Self::invalid(field, error)
        }
    }

    pub fn status(&self) -> u16 {
        self.problem.status
    }
}

impl From<Problem> for ApiError {
    fn from(problem: Problem) -> Self {
        Self { problem: problem.into(), cause: None }
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self {
            cause: Some(format!("{error:#}")),
            ..Self::new(500, "an internal error; the service's log has it under this reply's X-Request-Id")
        })
    }
}

impl From<tokio_postgres::Error> for ApiError {
    fn from(error: tokio_postgres::Error) -> Self {
        // Lost connections, conflicts between transactions, exhausted resources, shutdowns, and a standby that cannot write.
        let is_passing = |code: &SqlState| ["08", "40", "53", "57", "25"].contains(&&code.code()[..2]);
        match error.code() {
            Some(&SqlState::CHARACTER_NOT_IN_REPERTOIRE | &SqlState::UNTRANSLATABLE_CHARACTER) => {
                Self::invalid("", "text cannot hold a NUL character")
            }
            Some(code) if !is_passing(code) => anyhow::Error::from(error).into(),
            _ => Self::unavailable("the database", error),
        }
    }
}

impl From<deadpool_postgres::PoolError> for ApiError {
    fn from(error: deadpool_postgres::PoolError) -> Self {
        Self::unavailable("the database", error)
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.cause.as_ref().unwrap_or(&self.problem.detail))
    }
}

impl std::error::Error for ApiError {}

impl ResponseError for ApiError {
    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(StatusCode::from_u16(self.status()).unwrap_or(StatusCode::BAD_GATEWAY));
        match self.status() {
            401 => response.insert_header((header::WWW_AUTHENTICATE, "Bearer")),
            429 | 503 => response.insert_header((header::RETRY_AFTER, "1")),
            _ => &mut response,
        };
        response.content_type("application/problem+json").json(&self.problem)
    }
}

pub trait Found<T> {
    /// Another project's resource gets the same answer as one that does not exist.
    fn found(self, kind: &str, id: &str) -> ApiResult<T>;
}

impl<T> Found<T> for Option<T> {
    fn found(self, kind: &str, id: &str) -> ApiResult<T> {
        self.ok_or_else(|| ApiError::new(404, format!("there is no {kind} `{id}`")))
    }
}
