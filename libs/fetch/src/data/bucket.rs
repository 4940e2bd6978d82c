//! S3 and Azure Blob Storage. Only the credentials that are given are used: never a machine's role.

use std::{io, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::TryStreamExt;
use luthier_tables::is_data;
use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::AmazonS3Builder,
    azure::{AzureConfigKey, MicrosoftAzureBuilder},
    client::{HttpClient, HttpConnector},
    path::Path,
};

use super::{Credentials, MOST_FILES, Origin, RemoteFile, web::RETRIES};
use crate::Network;

#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

/// `place` is `BUCKET/KEY`: one object, or a folder of them.
pub async fn list(scheme: &str, place: &str, credentials: &Credentials, network: &Network) -> Result<Vec<RemoteFile>> {
    let (bucket, key) = place.split_once('/').unwrap_or((place, ""));
    let is_name = bucket.starts_with(char::is_alphanumeric)
        && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    ensure!(is_name, "`{bucket:.100}` is not the name of a bucket or container");
    let store =
        if scheme == "s3" { s3(bucket, credentials, network).await? } else { azure(bucket, credentials, network)? };
    let path = Path::parse(key)?;
    let file = |name: String, object: object_store::ObjectMeta| RemoteFile {
        name,
        split: String::new(),
        bytes: Some(object.size),
        version: object.e_tag.clone(),
        origin: Origin::Bucket(store.clone(), object),
    };
    if let Some(name) = path.filename().filter(|_| !key.ends_with('/')) {
        match store.head(&path).await {
            // Some stores show a folder as an empty object.
            Ok(object) if object.size > 0 => return Ok(vec![file(name.into(), object)]),
            Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
            Err(error) => return Err(explain(error)),
        }
    }
    let (mut objects, mut files) = (store.list(Some(&path)), Vec::new());
    while let Some(object) = objects.try_next().await.map_err(explain)?.filter(|_| files.len() <= MOST_FILES) {
        let name =
            object.location.as_ref().get(path.as_ref().len()..).unwrap_or_default().trim_start_matches('/').to_owned();
        files.extend(is_data(&name).then(|| file(name, object)));
    }
    ensure!(!files.is_empty(), "there is no such file, and no data files are under that name");
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(files)
}

fn retries() -> RetryConfig {
    // The time counts from a download's start.
    RetryConfig {
        max_retries: RETRIES as usize,
        retry_timeout: Duration::from_secs(24 * 3600),
        ..RetryConfig::default()
    }
}

async fn s3(bucket: &str, credentials: &Credentials, network: &Network) -> Result<Arc<dyn ObjectStore>> {
    let mut builder = AmazonS3Builder::new().with_bucket_name(bucket).with_retry(retries()).with_allow_http(true);
    let mut region = credentials.get("AWS_REGION").or(credentials.get("AWS_DEFAULT_REGION")).map(str::to_owned);
    if let Some(endpoint) = credentials.get("AWS_ENDPOINT_URL_S3").or(credentials.get("AWS_ENDPOINT_URL")) {
        builder = builder.with_endpoint(network.check(endpoint)?.as_str().trim_end_matches('/'));
    } else if let Ok(answer) = network.direct().head(format!("https://s3.amazonaws.com/{bucket}")).send().await {
        // AWS names a bucket's region to anyone.
        region = answer
            .headers()
            .get("x-amz-bucket-region")
            .and_then(|region| region.to_str().ok())
            .map(Into::into)
            .or(region);
    }
    builder = match (credentials.get("AWS_ACCESS_KEY_ID"), credentials.get("AWS_SECRET_ACCESS_KEY")) {
        (Some(id), Some(key)) => builder.with_access_key_id(id).with_secret_access_key(key),
        (None, None) => builder.with_skip_signature(true),
        _ => anyhow::bail!("give both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
    };
    builder =
        credentials.get("AWS_SESSION_TOKEN").into_iter().fold(builder, |builder, token| builder.with_token(token));
    Ok(Arc::new(
        builder
            .with_region(region.unwrap_or("us-east-1".into()))
            .with_http_connector(Connector(network.direct()))
            .build()?,
    ))
}

fn azure(container: &str, credentials: &Credentials, network: &Network) -> Result<Arc<dyn ObjectStore>> {
    let parts = credentials
        .get("AZURE_STORAGE_CONNECTION_STRING")
        .unwrap_or_default()
        .split(';')
        .filter_map(|part| part.split_once('='));
    let setting = |part: &str, variable: &str| {
        parts
            .clone()
            .find(|(name, _)| name.trim().eq_ignore_ascii_case(part))
            .map(|(_, value)| value.trim())
            .or(credentials.get(variable))
    };
    let account = setting("AccountName", "AZURE_STORAGE_ACCOUNT");
    let usual =
        || Some(format!("https://{}.blob.{}", account?, setting("EndpointSuffix", "").unwrap_or("core.windows.net")));
    let endpoint = setting("BlobEndpoint", "AZURE_STORAGE_SERVICE_ENDPOINT").map(Into::into).or_else(usual);
    let endpoint =
        network.check(&endpoint.context("Azure needs AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT")?)?;
    let builder =
        MicrosoftAzureBuilder::new().with_account(account.unwrap_or("account")).with_container_name(container);
    let builder = builder
        .with_endpoint(endpoint.as_str().trim_end_matches('/').into())
        .with_retry(retries())
        .with_allow_http(true);
    let builder =
        match (setting("AccountKey", "AZURE_STORAGE_KEY"), setting("SharedAccessSignature", "AZURE_STORAGE_SAS_TOKEN"))
        {
            (Some(key), _) => builder.with_access_key(key),
            (_, Some(signature)) => builder.with_config(AzureConfigKey::SasKey, signature),
            _ => builder.with_skip_signature(true),
        };
    Ok(Arc::new(builder.with_http_connector(Connector(network.direct())).build()?))
}

/// The library's own message has the URL, which may hold a signature.
pub fn explain(error: object_store::Error) -> anyhow::Error {
    match error {
        object_store::Error::NotFound { .. } => anyhow!("there is no such bucket or file"),
        object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. } => {
            anyhow!("access is denied; check the credentials")
        }
        object_store::Error::Precondition { .. } => anyhow!("it changed while it was being downloaded"),
        other => io::Error::other(format!("{:.300}", anyhow::Error::from(other).root_cause().to_string())).into(),
    }
}
