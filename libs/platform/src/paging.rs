//! Cursor pages. A cursor is the sort key of the last item, so a page costs the same however deep it lies.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use luthier_api::{Page, PageQuery};
use serde::{Serialize, de::DeserializeOwned};
use tokio_postgres::Row;

use crate::{ApiError, ApiResult, Database, Sql, ensure_field};

pub struct Paging<K> {
    /// The key that the page starts after.
    pub after: Option<K>,
    /// How many rows to ask for: one more than the page holds, which shows whether another follows.
    pub wanted: i64,
}

impl<K: Serialize + DeserializeOwned> Paging<K> {
    pub fn new(PageQuery { limit, cursor }: PageQuery) -> ApiResult<Self> {
        let limit = limit.unwrap_or(50);
        ensure_field((1..=1000).contains(&limit), "limit", "expected 1 to 1000")?;
        let decode = |cursor: String| {
            let key = BASE64_URL_SAFE_NO_PAD.decode(cursor).ok().and_then(|json| serde_json::from_slice(&json).ok());
            key.ok_or_else(|| ApiError::invalid("cursor", "this is not the `next` of a page of this list"))
        };
        Ok(Self { after: cursor.map(decode).transpose()?, wanted: i64::from(limit) + 1 })
    }

    pub fn cursor(key: &K) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(key).to_string())
    }

    pub fn page<R, T>(
        &self,
        mut rows: Vec<R>,
        key: impl Fn(&R) -> K,
        item: impl FnMut(&R) -> ApiResult<T>,
    ) -> ApiResult<Page<T>> {
        let has_more = rows.len() as i64 >= self.wanted;
        rows.truncate(self.wanted as usize - 1);
        let next = rows.last().filter(|_| has_more).map(|last| Self::cursor(&key(last)));
        Ok(Page { items: rows.iter().map(item).collect::<ApiResult<_>>()?, next })
    }
}

impl Paging<i64> {
    /// A page of the rows of `table` whose `column` has this value, by falling `number`.
    pub async fn newest<T>(
        query: PageQuery,
        database: &Database,
        table: &'static str,
        (column, value): (&'static str, &str),
        item: impl FnMut(&Row) -> ApiResult<T>,
    ) -> ApiResult<Page<T>> {
        let paging = Self::new(query)?;
        let sql = format!("SELECT * FROM {table} WHERE {column} = $1 AND number < $2 ORDER BY number DESC LIMIT $3");
        let rows =
            database.client().await?.rows(&sql, &[&value, &paging.after.unwrap_or(i64::MAX), &paging.wanted]).await?;
        paging.page(rows, |row| row.get("number"), item)
    }
}
