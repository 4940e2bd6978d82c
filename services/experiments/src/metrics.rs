//! Metrics, stored in blocks of steps and thinned for charts.

use std::collections::BTreeMap;

use actix_web::{
    get,
    web::{Json, Path},
};
use luthier_api::{MetricsQuery, Page, Series};
use luthier_platform::{ApiResult, Caller, Query, Sql, ensure_field};
use tokio_postgres::Row;

use crate::{State, lifecycle::Run};

const BLOCK_STEPS: i64 = 256;

/// A step and its value.
type Point = (i64, f64);

/// New points, by metric and block.
#[derive(Default)]
pub struct Points(BTreeMap<(String, i64), BTreeMap<i64, f64>>);

impl Points {
    pub fn add(&mut self, name: &str, step: i64, value: f64) {
        self.0.entry((name.into(), step / BLOCK_STEPS)).or_default().insert(step, value);
    }

    /// A step has one value: a new one replaces the stored.
    pub async fn store(self, sql: &impl Sql, experiment: i64) -> ApiResult<()> {
        for ((name, block), new) in self.0 {
            let find = "SELECT steps, points FROM metrics WHERE (experiment, name, block) = ($1, $2, $3)";
            let stored = sql.row(find, &[&experiment, &name, &block]).await?;
            let merged: BTreeMap<_, _> = stored.iter().flat_map(points_of).chain(new).collect();
            write_block(sql, experiment, &name, block, &Vec::from_iter(merged)).await?;
        }
        Ok(())
    }
}

/// Forgets every point after `step`.
pub async fn rewind(sql: &impl Sql, experiment: i64, step: i64) -> ApiResult<()> {
    let block = step / BLOCK_STEPS;
    let take = "WITH gone AS (DELETE FROM metrics WHERE experiment = $1 AND block >= $2 RETURNING *) SELECT * FROM gone WHERE block = $2";
    for row in sql.rows(take, &[&experiment, &block]).await? {
        let kept: Vec<_> = points_of(&row).filter(|point| point.0 <= step).collect();
        write_block(sql, experiment, row.get("name"), block, &kept).await?;
    }
    Ok(())
}

fn points_of(row: &Row) -> impl Iterator<Item = Point> + use<> {
    row.get::<_, Vec<i64>>("steps").into_iter().zip(row.get::<_, Vec<f64>>("points"))
}

async fn write_block(sql: &impl Sql, experiment: i64, name: &str, block: i64, points: &[Point]) -> ApiResult<()> {
    let Some([low, high]) = extremes(points) else { return Ok(()) };
    let (steps, values): (Vec<_>, Vec<_>) = points.iter().copied().unzip();
    let write =
        "INSERT INTO metrics VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT (experiment, name, block)
        DO UPDATE SET (count, low_step, low, high_step, high, steps, points) = ($4, $5, $6, $7, $8, $9, $10)";
    let count = points.len() as i64;
    sql.run(write, &[&experiment, &name, &block, &count, &low.0, &low.1, &high.0, &high.1, &steps, &values])
        .await
        .map(drop)
}

/// The lowest and the highest.
fn extremes(points: &[Point]) -> Option<[Point; 2]> {
    let by_value = |a: &&Point, b: &&Point| a.1.total_cmp(&b.1);
    Some([*points.iter().min_by(by_value)?, *points.iter().max_by(by_value)?])
}

/// At most `most` of `points`, which are in order: the first, the last, and the extremes of even stretches of steps.
fn thin(points: Vec<Point>, most: usize) -> Vec<Point> {
    let [first, ref middle @ .., last] = points[..] else { return points };
    if points.len() <= most {
        return points;
    }
    let stretch = |point: &Point| i128::from(point.0 - first.0) * (most as i128 / 2 - 1) / i128::from(last.0 - first.0);
    let kept = middle.chunk_by(|a, b| stretch(a) == stretch(b)).flat_map(extremes).flatten();
    Vec::from_iter(BTreeMap::from_iter(kept.chain([first, last])))
}

pub async fn read(sql: &impl Sql, experiment: i64, query: &MetricsQuery) -> ApiResult<Vec<Series>> {
    let most = i64::from(query.points.unwrap_or(1000));
    ensure_field((4..=10_000).contains(&most), "points", "expected 4 to 10000")?;
    let (from, to) = (query.from.unwrap_or(0), query.to.unwrap_or(i64::MAX));
    let names: Option<Vec<_>> = query.names.as_ref().map(|names| names.split(',').map(str::trim).collect());
    // A block is opened only at either end, or where the blocks' extremes would give too few points.
    let select = "SELECT name, count, low_step, low, high_step, high,
            CASE WHEN is_open THEN steps END AS steps, CASE WHEN is_open THEN points END AS points
        FROM (SELECT *, count(*) OVER metric * 4 < $5 OR sum(count) OVER metric <= $5
                OR block < min(block) OVER metric + 2 OR block > max(block) OVER metric - 2 AS is_open
            FROM metrics WHERE experiment = $1 AND ($2::text[] IS NULL OR name = ANY($2)) AND block BETWEEN $3 AND $4
            WINDOW metric AS (PARTITION BY name)) AS blocks
        ORDER BY name, block";
    let rows = sql.rows(select, &[&experiment, &names, &(from / BLOCK_STEPS), &(to / BLOCK_STEPS), &most]).await?;
    let series = |blocks: &[Row]| {
        let (mut points, mut count) = (Vec::new(), 0);
        for block in blocks {
            if block.get::<_, Option<Vec<i64>>>(6).is_some() {
                let before = points.len();
                points.extend(points_of(block).filter(|point| (from..=to).contains(&point.0)));
                count += (points.len() - before) as i64;
            } else {
                points.extend(BTreeMap::<i64, f64>::from([(block.get(2), block.get(3)), (block.get(4), block.get(5))]));
                count += block.get::<_, i64>(1);
            }
        }
        let (steps, values) = thin(points, most as usize).into_iter().unzip();
        Series { name: blocks[0].get(0), count, steps, values }
    };
    Ok(rows.chunk_by(|a, b| a.get::<_, &str>(0) == b.get::<_, &str>(0)).map(series).collect())
}

/// Get an experiment's metrics
#[utoipa::path(params(MetricsQuery), responses((status = 200, body = Page<Series>)))]
#[get("/api/v1/experiments/{id}/metrics")]
pub async fn get_metrics(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: Query<MetricsQuery>,
) -> ApiResult<Json<Page<Series>>> {
    let client = state.client().await?;
    let run = Run::find(&client, &caller, &id).await?;
    Ok(Json(Page { items: read(&client, run.number(), &query.0).await?, next: None }))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn thinning_keeps_the_ends_and_the_spikes(all in prop::collection::btree_map(0..5000i64, -9.0..9.0f64, 1..600), most in 4..200usize) {
            let points = Vec::from_iter(all);
            let kept = thin(points.clone(), most);
            prop_assert!(kept.len() <= most && kept.is_sorted_by(|a, b| a.0 < b.0));
            prop_assert!(kept.iter().all(|point| points.contains(point)));
            prop_assert_eq!((kept.first(), kept.last(), extremes(&kept)), (points.first(), points.last(), extremes(&points)));
            prop_assert!(points.len() > most || kept == points);
        }
    }
}
