//! Calls to the Hub that wait as long as it asks, and outlast a short outage.

use std::{fmt, io, time::Duration};

use anyhow::{Context, Result};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

use crate::data::{
    Credentials,
    web::{asked_pause, endpoint, passing},
};

pub const TRIES: u32 = 6;
/// The Hub counts requests in windows of five minutes.
const LONGEST_PAUSE: u64 = 330;
pub const PATIENCE: Duration = Duration::from_secs(300);

pub struct Api {
    /// It sends no token.
    pub http: Client,
    pub credentials: Credentials,
    pub token: String,
}

#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    message: String,
}

impl Refusal {
    pub fn is(error: &anyhow::Error, statuses: &[StatusCode]) -> bool {
        error.downcast_ref::<Self>().is_some_and(|refusal| statuses.contains(&refusal.status))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the Hub answered {}: {:.1000}", self.status, self.message)
    }
}

impl std::error::Error for Refusal {}

impl Api {
    pub fn new(credentials: Credentials) -> Result<Self> {
        let token = credentials
            .hub_token()
            .context("publishing needs a Hub token with write access: HF_TOKEN, or on the platform a secret")?;
        let http = Client::builder()
            .connect_timeout(Duration::from_secs(10))
            .user_agent(concat!("luthier/", env!("CARGO_PKG_VERSION")));
        Ok(Self { http: http.build()?, credentials, token })
    }

    pub fn url(&self, path: &[&str]) -> Result<Url> {
        endpoint("HF_ENDPOINT", "https://huggingface.co", path.iter().copied())
    }

    /// The token goes to the Hub alone.
    pub fn request(&self, method: Method, url: Url) -> Result<RequestBuilder> {
        let (is_hub, request) =
            (url.origin() == self.url(&[])?.origin(), self.http.request(method, url).timeout(PATIENCE));
        Ok(if is_hub { request.bearer_auth(&self.token) } else { request })
    }

    pub async fn call(&self, method: Method, path: &[&str], body: Option<&Value>) -> Result<Value> {
        let request =
            || Ok(body.into_iter().fold(self.request(method.clone(), self.url(path)?)?, RequestBuilder::json));
        json_of(self.send(request).await?).await
    }

    pub async fn send(&self, request: impl Fn() -> Result<RequestBuilder>) -> Result<Response> {
        let mut tries = 0;
        loop {
            if let Some(response) = self.try_once(request()?, &mut tries).await? {
                return Ok(response);
            }
        }
    }

    /// `None`, after a pause, where it is worth another try. The last such failure is an `io::Error`.
    pub async fn try_once(&self, request: RequestBuilder, tries: &mut u32) -> Result<Option<Response>> {
        let (error, asked) = match request.send().await {
            Ok(response) if response.status().is_success() => return Ok(Some(response)),
            Ok(response) => {
                let (status, asked) = (response.status(), asked_pause(&response));
                let refusal = Refusal {
                    status,
                    message: self.credentials.hide(anyhow::anyhow!(message_of(response).await)).to_string(),
                };
                let is_busy = refusal.message.contains("conflicting operation is in progress");
                let is_passing = is_busy || status.is_server_error() || [408, 429].contains(&status.as_u16());
                (if is_passing { io::Error::other(refusal.to_string()).into() } else { refusal.into() }, asked)
            }
            Err(error) => (passing(error), None),
        };
        *tries += 1;
        if *tries >= TRIES || !error.is::<io::Error>() {
            return Err(error);
        }
        tokio::time::sleep(
            asked.map_or(Duration::from_millis(125 << *tries), |seconds| {
                Duration::from_secs(seconds.min(LONGEST_PAUSE))
            }),
        )
        .await;
        Ok(None)
    }
}

pub async fn json_of(response: Response) -> Result<Value> {
    serde_json::from_slice(&response.bytes().await.map_err(passing)?)
        .context("the Hub's answer is not JSON; is HF_ENDPOINT right?")
}

async fn message_of(response: Response) -> String {
    let header =
        response.headers().get("x-error-message").map(|text| String::from_utf8_lossy(text.as_bytes()).into_owned());
    let body: Value = response.json().await.unwrap_or_default();
    let listed = body["errors"].as_array().into_iter().flatten().filter_map(|error| error["message"].as_str());
    let parts: Vec<_> =
        listed.chain(body["error"].as_str().or(header.as_deref()).or(body["message"].as_str())).collect();
    parts.join("; ")
}
