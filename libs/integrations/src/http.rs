//! JSON calls to one server.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use luthier_fetch::{Network, data::Credentials};
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use serde_json::Value;

const TRIES: u32 = 4;
const MOST_REPLY_BYTES: usize = 4 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub struct Endpoint {
    client: Client,
    base: Url,
    credentials: Credentials,
    sign: fn(RequestBuilder, &Credentials) -> RequestBuilder,
}

impl Endpoint {
    pub fn new(
        address: &str,
        credentials: &Credentials,
        network: &Network,
        sign: fn(RequestBuilder, &Credentials) -> RequestBuilder,
    ) -> Result<Self> {
        Ok(Self { client: network.patient(), base: network.check(address)?, credentials: credentials.clone(), sign })
    }

    /// Tries again after a failure that may pass. No error quotes a credential.
    pub async fn post(&self, path: &str, body: &Value) -> Result<Value> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{path}", self.base.path().trim_end_matches('/')));
        let mut tries = 0;
        loop {
            tries += 1;
            let mut wait = Some(Duration::from_millis(250 << tries));
            match (
                self.exchange((self.sign)(self.client.post(url.clone()).json(body), &self.credentials), &mut wait)
                    .await,
                wait,
            ) {
                (Err(_), Some(wait)) if tries < TRIES => tokio::time::sleep(wait.min(LONGEST_WAIT)).await,
                (outcome, _) => return outcome.map_err(|error| self.credentials.hide(error)),
            }
        }
    }

    /// Sets `wait` to what the server asks for, or to none if another try would fare no better.
    async fn exchange(&self, request: RequestBuilder, wait: &mut Option<Duration>) -> Result<Value> {
        let mut reply = request.timeout(Duration::from_secs(300)).send().await.map_err(reqwest::Error::without_url)?;
        let (status, mut body) = (reply.status(), Vec::new());
        let asked = reply.headers().get("retry-after").and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        while let Some(chunk) = reply.chunk().await.map_err(reqwest::Error::without_url)? {
            body.extend(chunk);
            ensure!(body.len() <= MOST_REPLY_BYTES, "the reply is longer than {MOST_REPLY_BYTES} bytes");
        }
        let may_pass =
            status.is_server_error() || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status);
        *wait = asked.map(Duration::from_secs).or(*wait).filter(|_| may_pass);
        if !status.is_success() {
            let said = self.credentials.hide(anyhow!("{}", String::from_utf8_lossy(&body))).to_string();
            return Err(anyhow!("the server answered {status}: {:.300}", said.trim()));
        }
        serde_json::from_slice(&body).context("the reply is not JSON")
    }
}
