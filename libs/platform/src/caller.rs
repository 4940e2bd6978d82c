//! On whose behalf a request is made.

use std::future::{Ready, ready};

use actix_web::{FromRequest, HttpMessage, HttpRequest, dev::Payload, http::header::HeaderMap};
use luthier_api::Role;

use crate::{ApiError, ApiResult};

#[derive(Clone)]
pub struct Caller {
    pub project: String,
    pub role: Role,
}

impl Caller {
    /// `ROLE PROJECT`. A service believes it only beside the service token.
    pub const HEADER: &str = "luthier-caller";

    pub fn header_value(&self) -> String {
        format!("{} {}", self.role, self.project)
    }

    pub(crate) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let (role, project) = headers.get(Self::HEADER)?.to_str().ok()?.split_once(' ')?;
        Some(Self { project: project.into(), role: role.parse().ok()? })
    }

    pub fn ensure_role(&self, least: Role) -> ApiResult<()> {
        let refusal = || ApiError::new(403, format!("this needs the {least} role, and the key's is {}", self.role));
        if self.role >= least { Ok(()) } else { Err(refusal()) }
    }
}

impl FromRequest for Caller {
    type Error = ApiError;
    type Future = Ready<ApiResult<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(request.extensions().get().cloned().ok_or_else(|| ApiError::new(401, "this needs an API key")))
    }
}
