//! Blobs by their hash. Datasets of one project share them, and one goes with the last dataset that uses it.

use std::time::Duration;

use luthier_platform::{
    ApiResult, Found, Sql,
    blobs::{self, Received},
    chores,
};

/// Held by every transaction that changes which contents a project has.
pub async fn lock(sql: &impl Sql, project: &str) -> ApiResult<()> {
    sql.run("SELECT pg_advisory_xact_lock(hashtext('contents ' || $1))", &[&project]).await.map(drop)
}

/// Claims those of `received` that are new. Dropping them afterwards removes only the others.
pub async fn add<'a>(
    sql: &impl Sql,
    project: &str,
    dataset: &str,
    received: &[Received],
    known: impl Iterator<Item = &'a String>,
) -> ApiResult<()> {
    let mut hashes: Vec<&str> = known.map(String::as_str).collect();
    for blob in received {
        if sql
            .run("INSERT INTO contents VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", &[&project, &blob.hash, &blob.key])
            .await?
            == 1
        {
            blobs::claim(sql, &blob.key).await?;
        }
        hashes.push(&blob.hash);
    }
    sql.run("INSERT INTO uses SELECT $1, $2, unnest($3::text[]) ON CONFLICT DO NOTHING", &[&dataset, &project, &hashes])
        .await
        .map(drop)
}

pub async fn release(sql: &impl Sql, project: &str, dataset: &str) -> ApiResult<()> {
    let used = sql.rows("DELETE FROM uses WHERE dataset = $1 RETURNING hash", &[&dataset]).await?;
    let unused = "DELETE FROM contents c WHERE project = $1 AND hash = ANY($2)
        AND NOT EXISTS (SELECT FROM uses u WHERE (u.project, u.hash) = (c.project, c.hash)) RETURNING blob";
    let gone = sql.rows(unused, &[&project, &used.iter().map(|row| row.get(0)).collect::<Vec<&str>>()]).await?;
    chores::schedule(sql, blobs::REMOVAL, &gone.iter().map(|row| row.get(0)).collect::<Vec<_>>(), Duration::ZERO).await
}

pub async fn key(sql: &impl Sql, project: &str, hash: &str) -> ApiResult<String> {
    let row = sql.row("SELECT blob FROM contents WHERE project = $1 AND hash = $2", &[&project, &hash]).await?;
    Ok(row.found("file", hash)?.get(0))
}
