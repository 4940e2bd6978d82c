//! A blob as a download that can be resumed.

use actix_web::{
    HttpMessage, HttpRequest, HttpResponse,
    body::SizedStream,
    http::{
        StatusCode,
        header::{self, ContentDisposition, Range},
    },
};

use super::Blobs;
use crate::{ApiError, ApiResult};

impl Blobs {
    /// The file of `bytes` bytes that starts at `start` in a blob. Honours one `Range`, and `If-Range`.
    pub async fn reply(
        &self,
        request: &HttpRequest,
        (key, start): (&str, u64),
        name: &str,
        bytes: i64,
        hash: &str,
    ) -> ApiResult<HttpResponse> {
        let (length, tag, mut reply) = (bytes as u64, format!("\"{hash}\""), HttpResponse::Ok());
        let is_same = request.headers().get(header::IF_RANGE).is_none_or(|known| *known == tag);
        let range = match request.get_header() {
            Some(Range::Bytes(ranges)) if ranges.len() == 1 && is_same && length > 0 => {
                let outside = || ApiError::new(416, format!("the file has {length} bytes"));
                let (first, last) = ranges[0].to_satisfiable_range(length).ok_or_else(outside)?;
                reply
                    .status(StatusCode::PARTIAL_CONTENT)
                    .insert_header((header::CONTENT_RANGE, format!("bytes {first}-{last}/{length}")));
                first..last + 1
            }
            _ => 0..length,
        };
        reply
            .content_type("application/octet-stream")
            .insert_header(ContentDisposition::attachment(name.rsplit('/').next().unwrap_or(name)));
        reply.insert_header((header::ETAG, tag)).insert_header((header::ACCEPT_RANGES, "bytes"));
        Ok(reply.body(SizedStream::new(
            range.end - range.start,
            self.read(key, start + range.start..start + range.end).await?,
        )))
    }
}
