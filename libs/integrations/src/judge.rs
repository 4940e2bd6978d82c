//! A judge at any endpoint that speaks OpenAI's chat completions.

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use luthier_fetch::{Network, data::Credentials};
use serde_json::json;

use crate::http::Endpoint;

const AT_A_TIME: usize = 8;
const KEY: &str = "OPENAI_API_KEY";

pub fn address(credentials: &Credentials) -> Option<&str> {
    let given = credentials.get("OPENAI_BASE_URL").or(credentials.get("OPENAI_API_BASE"));
    given.or(credentials.get(KEY).map(|_| "https://api.openai.com/v1"))
}

pub fn endpoint(credentials: &Credentials, network: &Network) -> Result<Endpoint> {
    let sign = |request, credentials: &Credentials| {
        credentials.get(KEY).into_iter().fold(request, reqwest::RequestBuilder::bearer_auth)
    };
    Endpoint::new(address(credentials).unwrap_or_default(), credentials, network, sign).context("OPENAI_BASE_URL")
}

pub async fn ask_all(endpoint: &Endpoint, model: &str, prompts: &[String]) -> Vec<Result<String, String>> {
    let replies = stream::iter(prompts)
        .map(async |prompt| ask(endpoint, model, prompt).await.map_err(|error| format!("{error:#}")));
    replies.buffered(AT_A_TIME).collect().await
}

async fn ask(endpoint: &Endpoint, model: &str, prompt: &str) -> Result<String> {
    let usual = json!({"model": model, "messages": [{"role": "user", "content": prompt}]});
    let mut exact = usual.clone();
    exact["temperature"] = 0.into();
    let reply = match endpoint.post("chat/completions", &exact).await {
        // Reasoning models take no temperature.
        Err(error) if error.to_string().contains("temperature") => endpoint.post("chat/completions", &usual).await,
        reply => reply,
    };
    Ok(reply?["choices"][0]["message"]["content"].as_str().context("the reply has no text")?.into())
}
