//! Credentials, under the names that each service's own tools give their variables.

use std::{collections::BTreeMap, env, fs, path::PathBuf};

use anyhow::anyhow;

const PREFIXES: [&str; 7] =
    ["MLFLOW_", "OPENAI_", "AWS_", "AZURE_STORAGE_", "KAGGLE_", "HF_TOKEN", "LUTHIER_DATA_URL_"];

#[derive(Clone, Default)]
pub struct Credentials(pub BTreeMap<String, String>);

impl Credentials {
    /// The user's own: from the environment, or where the Hub's and Kaggle's tools keep them.
    pub fn of_user() -> Self {
        let folder = |variable: &str, usual: &str| {
            env::var_os(variable).map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(usual)))
        };
        let files = [
            (folder("HF_HOME", ".cache/huggingface"), "token"),
            (folder("KAGGLE_CONFIG_DIR", ".kaggle"), "kaggle.json"),
        ];
        let stored = files.into_iter().filter_map(|(folder, name)| fs::read_to_string(folder?.join(name)).ok());
        let variables =
            env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let variables = variables.filter(|(name, _)| PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
        Self(stored.flat_map(|text| Self::parse(&text).0).chain(variables).collect())
    }

    /// A stored secret: `NAME=VALUE` lines, a JSON object of them, kaggle.json, an Azure connection string, or a token.
    pub fn parse(secret: &str) -> Self {
        let secret = secret.trim();
        let assignment = |line: &str| {
            let (name, value) = line.trim().trim_start_matches("export ").split_once('=')?;
            Some((name.trim().to_owned(), value.trim().trim_matches(['"', '\'']).to_owned()))
        };
        let pairs: BTreeMap<String, String> =
            serde_json::from_str(secret).unwrap_or_else(|_| secret.lines().filter_map(assignment).collect());
        let usual = |(name, value): (String, String)| match name.to_uppercase().as_str() {
            name @ ("USERNAME" | "KEY") => Some((format!("KAGGLE_{name}"), value)),
            name => PREFIXES.iter().any(|prefix| name.starts_with(prefix)).then(|| (name.into(), value)),
        };
        let named: BTreeMap<_, _> = pairs.into_iter().filter_map(usual).collect();
        let whole = match secret {
            _ if !named.is_empty() => return Self(named),
            _ if secret.contains("AccountName=") || secret.contains("BlobEndpoint=") => {
                "AZURE_STORAGE_CONNECTION_STRING"
            }
            _ if secret.starts_with("KGAT_") => "KAGGLE_API_TOKEN",
            _ if secret.starts_with("sk-") => "OPENAI_API_KEY",
            _ => "HF_TOKEN",
        };
        Self([(whole.into(), secret.into())].into())
    }

    pub fn of_secret(secret: Option<String>) -> Self {
        secret.map(|secret| Self::parse(&secret)).unwrap_or_default()
    }

    pub fn hub_token(&self) -> Option<String> {
        self.get("HF_TOKEN").map(Into::into)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// A server's answer may quote what it was sent.
    pub fn hide(&self, error: anyhow::Error) -> anyhow::Error {
        let secrets = self.0.iter().filter(|(name, _)| {
            ["KEY", "TOKEN", "PASSWORD", "STRING", "AUTHORIZATION"].iter().any(|word| name.contains(word))
        });
        let parts = secrets.flat_map(|(_, value)| value.split([';', '&', ' ', '='])).filter(|part| part.len() >= 8);
        let message = parts.fold(format!("{error:#}"), |message, part| message.replace(part, "[secret]"));
        if error.is::<std::io::Error>() { std::io::Error::other(message).into() } else { anyhow!(message) }
    }
}
