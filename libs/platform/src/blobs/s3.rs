//! Blobs in an S3 bucket.

use std::{ops::Range, time::Duration};

use anyhow::{Context, Result};
use aws_config::{BehaviorVersion, meta::region::RegionProviderChain, timeout::TimeoutConfig};
use aws_sdk_s3::{
    Client,
    config::{Builder, RequestChecksumCalculation, ResponseChecksumValidation},
    types::{CompletedMultipartUpload, CompletedPart},
};
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use tokio_util::io::ReaderStream;

use super::Chunks;
use crate::ApiResult;

const FIRST_PART_BYTES: usize = 8 << 20;
/// Parts double in size after this many, so that S3's 10,000 hold about 500 GB.
const PARTS_OF_A_SIZE: usize = 2000;

#[derive(Clone)]
pub struct Bucket {
    client: Client,
    name: String,
    prefix: String,
}

impl Bucket {
    /// `place` is `BUCKET` or `BUCKET/PREFIX`.
    pub async fn open(place: &str) -> Self {
        let (name, prefix) = place.split_once('/').unwrap_or((place, ""));
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(Duration::from_secs(3))
            .operation_attempt_timeout(Duration::from_secs(300));
        let has_own_endpoint =
            ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"].iter().any(|name| std::env::var_os(name).is_some());
        // Away from AWS there is no instance to ask for a region, and any will do.
        let region = match has_own_endpoint {
            true => RegionProviderChain::first_try(aws_config::environment::EnvironmentVariableRegionProvider::new()),
            false => RegionProviderChain::default_provider(),
        };
        let shared = aws_config::defaults(BehaviorVersion::latest())
            .region(region.or_else("us-east-1"))
            .timeout_config(timeouts.build());
        // Several other servers refuse the SDK's checksums. Every blob has its own BLAKE3.
        let config = Builder::from(&shared.load().await)
            .force_path_style(has_own_endpoint)
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        Self { client: Client::from_conf(config.build()), name: name.into(), prefix: prefix.trim_matches('/').into() }
    }

    pub async fn is_present(&self) -> bool {
        let head = self.client.head_bucket().bucket(&self.name).send();
        matches!(tokio::time::timeout(Duration::from_millis(500), head).await, Ok(Ok(_)))
    }

    pub async fn write(&self, key: &str, mut next: impl AsyncFnMut() -> ApiResult<Option<Bytes>>) -> Result<()> {
        let (key, mut rest) = (self.full_key(key), Some(Bytes::new()));
        // Parts are of exactly their size, since some servers refuse uneven ones.
        let mut fill = async |number: usize| {
            let size = FIRST_PART_BYTES << (number / PARTS_OF_A_SIZE);
            let mut part = BytesMut::with_capacity(size);
            while let Some(chunk) = rest.as_mut().filter(|_| part.len() < size) {
                part.extend_from_slice(&chunk.split_to(chunk.len().min(size - part.len())));
                if chunk.is_empty() {
                    rest = next().await?;
                }
            }
            anyhow::Ok(part.freeze())
        };
        let mut part = fill(0).await?;
        if part.len() < FIRST_PART_BYTES {
            return Ok(self
                .client
                .put_object()
                .bucket(&self.name)
                .key(key)
                .body(part.into())
                .send()
                .await
                .map(drop)?);
        }

        let upload = self.client.create_multipart_upload().bucket(&self.name).key(&key).send().await?;
        let (upload, mut parts) = (upload.upload_id.context("S3 gave no upload id")?, Vec::new());
        while !part.is_empty() {
            let number = parts.len() as i32 + 1;
            let request = self.client.upload_part().bucket(&self.name).key(&key).upload_id(&upload).part_number(number);
            let send = async { anyhow::Ok(request.body(part.into()).send().await?) };
            let (sent, following) = tokio::try_join!(send, fill(number as usize))?;
            parts.push(CompletedPart::builder().part_number(number).set_e_tag(sent.e_tag).build());
            part = following;
        }
        let parts = CompletedMultipartUpload::builder().set_parts(Some(parts)).build();
        self.client
            .complete_multipart_upload()
            .bucket(&self.name)
            .key(key)
            .upload_id(upload)
            .multipart_upload(parts)
            .send()
            .await?;
        Ok(())
    }

    pub async fn read(&self, key: &str, range: Range<u64>) -> Result<Option<Chunks>> {
        let request = self.client.get_object().bucket(&self.name).key(self.full_key(key));
        match request.range(format!("bytes={}-{}", range.start, range.end - 1)).send().await {
            Err(error) if error.as_service_error().is_some_and(|error| error.is_no_such_key()) => Ok(None),
            Err(error) => Err(error.into()),
            Ok(object) if object.content_length.is_some_and(|length| length as u64 != range.end - range.start) => {
                Ok(None)
            }
            Ok(object) => Ok(Some(ReaderStream::with_capacity(object.body.into_async_read(), 1 << 18).boxed())),
        }
    }

    pub async fn remove(&self, key: &str) -> Result<()> {
        let key = self.full_key(key);
        self.client.delete_object().bucket(&self.name).key(&key).send().await?;
        // An unfinished upload never expires by itself.
        let unfinished = self.client.list_multipart_uploads().bucket(&self.name).prefix(&key).send().await?;
        for upload in unfinished.uploads().iter().filter(|upload| upload.key() == Some(&key)) {
            self.client
                .abort_multipart_upload()
                .bucket(&self.name)
                .key(&key)
                .set_upload_id(upload.upload_id.clone())
                .send()
                .await?;
        }
        Ok(())
    }

    fn full_key(&self, key: &str) -> String {
        if self.prefix.is_empty() { key.into() } else { format!("{}/{key}", self.prefix) }
    }
}
