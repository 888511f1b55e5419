//! The queue of usage uploads, and the day blocks and hours of detail into which they are merged.

use sqlx::PgExecutor;

use super::{
    columns::column,
    series::{BlockRow, SeriesKey},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DetailsKey {
    pub series_id: i64,
    /// Counted from the Unix epoch.
    pub hour: i64,
}

/// Each pod's share of one hour of one series.
pub struct DetailsRow {
    pub series_id: i64,
    pub hour: i64,
    pub body: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockKey {
    pub series_id: i64,
    /// Counted from the Unix epoch.
    pub day: i64,
}

/// Which of a cluster's uploads a pass takes. It takes the oldest first, and at least one.
#[derive(Clone, Copy)]
pub struct Portion {
    pub most_batches: i64,
    /// No further upload is taken once there are this many series.
    pub enough_series: i64,
    /// It leaves the uploads that end slots, if their first slot is after this time.
    pub leaves_ended_after: i64,
}

pub struct TakenBatch {
    pub body: Vec<u8>,
    /// The portion had room for more uploads, but not for their series.
    pub has_more: bool,
}

/// The clusters that have at least `least` uploads waiting, apart from those that [`Portion::leaves_ended_after`] leaves.
/// The one that has waited longest is first.
pub async fn clusters_with_batches(
    executor: impl PgExecutor<'_>,
    least: i64,
    leaves_ended_after: i64,
) -> sqlx::Result<Vec<i32>> {
    sqlx::query_scalar!(
        "SELECT cluster_id FROM usage_batches WHERE NOT (ends_slots AND first_slot > $2)
         GROUP BY 1 HAVING count(*) >= $1 ORDER BY min(id)",
        least,
        leaves_ended_after
    )
    .fetch_all(executor)
    .await
}

/// The one that has waited longest is first.
pub async fn clusters_with_ended_slots(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<i32>> {
    sqlx::query_scalar!("SELECT cluster_id FROM usage_batches WHERE ends_slots GROUP BY 1 ORDER BY min(id)")
        .fetch_all(executor)
        .await
}

/// Whether one of the cluster's waiting uploads has a slot that begins before this time.
pub async fn has_batch_before(executor: impl PgExecutor<'_>, cluster_id: i32, time: i64) -> sqlx::Result<bool> {
    sqlx::query_scalar!(
        r#"SELECT EXISTS (SELECT FROM usage_batches WHERE cluster_id = $1 AND first_slot < $2) AS "exists!""#,
        cluster_id,
        time
    )
    .fetch_one(executor)
    .await
}

/// Removes some of a cluster's uploads from the queue, and returns them in order.
pub async fn take_batches(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    portion: Portion,
) -> sqlx::Result<Vec<TakenBatch>> {
    sqlx::query_as!(
        TakenBatch,
        r#"WITH waiting AS (
               SELECT id, sum(series_count) OVER (ORDER BY id) - series_count < $3::bigint AS fits FROM usage_batches
               WHERE cluster_id = $1 AND NOT (ends_slots AND first_slot > $4) ORDER BY id LIMIT $2
           ), taken AS (
               DELETE FROM usage_batches WHERE cluster_id = $1 AND id = ANY(ARRAY(SELECT id FROM waiting WHERE fits))
               RETURNING id, body
           )
           SELECT body AS "body!", EXISTS (SELECT FROM waiting WHERE NOT fits) AS "has_more!" FROM taken ORDER BY id"#,
        cluster_id,
        portion.most_batches,
        portion.enough_series,
        portion.leaves_ended_after,
    )
    .fetch_all(executor)
    .await
}

/// Returns the blocks that exist.
pub async fn find_blocks(executor: impl PgExecutor<'_>, keys: &[BlockKey]) -> sqlx::Result<Vec<BlockRow>> {
    sqlx::query_as!(
        BlockRow,
        r#"SELECT series_id AS "series_id!", day AS "day!", body
           FROM usage_blocks JOIN unnest($1::bigint[], $2::bigint[]) AS t (series_id, day) USING (series_id, day)"#,
        &column(keys, |key| key.series_id),
        &column(keys, |key| key.day),
    )
    .fetch_all(executor)
    .await
}

pub async fn save_blocks(executor: impl PgExecutor<'_>, blocks: &[BlockRow]) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO usage_blocks (series_id, day, body) SELECT * FROM unnest($1::bigint[], $2::bigint[], $3::bytea[])
         ON CONFLICT (series_id, day) DO UPDATE SET body = excluded.body",
        &column(blocks, |block| block.series_id),
        &column(blocks, |block| block.day),
        column(blocks, |block| block.body.as_slice()) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Returns the hours that have any detail.
pub async fn find_details(executor: impl PgExecutor<'_>, keys: &[DetailsKey]) -> sqlx::Result<Vec<DetailsRow>> {
    sqlx::query_as!(
        DetailsRow,
        r#"SELECT series_id AS "series_id!", hour AS "hour!", body
           FROM usage_details JOIN unnest($1::bigint[], $2::bigint[]) AS t (series_id, hour) USING (series_id, hour)"#,
        &column(keys, |key| key.series_id),
        &column(keys, |key| key.hour),
    )
    .fetch_all(executor)
    .await
}

pub async fn save_details(executor: impl PgExecutor<'_>, rows: &[DetailsRow]) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO usage_details (series_id, hour, body, written_at)
         SELECT *, date_trunc('hour', now(), 'UTC') FROM unnest($1::bigint[], $2::bigint[], $3::bytea[])
         ON CONFLICT (series_id, hour) DO UPDATE SET body = excluded.body, written_at = excluded.written_at",
        &column(rows, |row| row.series_id),
        &column(rows, |row| row.hour),
        column(rows, |row| row.body.as_slice()) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub async fn mark_for_refold(executor: impl PgExecutor<'_>, series_ids: &[i64]) -> sqlx::Result<()> {
    sqlx::query!("UPDATE series SET needs_refold = true WHERE id = ANY($1) AND NOT needs_refold", series_ids)
        .execute(executor)
        .await?;
    Ok(())
}

pub async fn clusters_with_refolds(executor: impl PgExecutor<'_>, limit: i64) -> sqlx::Result<Vec<i32>> {
    sqlx::query_scalar!("SELECT DISTINCT cluster_id FROM series WHERE needs_refold ORDER BY 1 LIMIT $1", limit)
        .fetch_all(executor)
        .await
}

/// Takes the mark off some of a cluster's series, and returns them. The caller must refold them before it commits.
pub async fn take_refolds(executor: impl PgExecutor<'_>, cluster_id: i32, limit: i64) -> sqlx::Result<Vec<SeriesKey>> {
    sqlx::query_as!(
        SeriesKey,
        "UPDATE series SET needs_refold = false
         WHERE id = ANY(ARRAY(SELECT id FROM series WHERE cluster_id = $1 AND needs_refold ORDER BY id LIMIT $2))
         RETURNING namespace, workload, container",
        cluster_id,
        limit
    )
    .fetch_all(executor)
    .await
}
