//! Queues uploads of usage, and finds a workload and its past requests. Times are Unix seconds.

use sqlx::PgExecutor;

pub struct FoundWorkload {
    pub cluster_id: i32,
    /// `Kind/name`.
    pub name: String,
}

/// A container's requests from `at` onwards.
pub struct PastRequests {
    pub at: i64,
    pub cpu_millicores: i64,
    pub memory_bytes: i64,
}

/// How far a cluster's Prometheus has been read, and by which version of the agent's reader.
#[derive(Clone, Copy)]
pub struct Progress {
    pub complete_until: i64,
    pub reader_version: i64,
}

pub struct NewBatch {
    /// An encoded `shipshape.v1.UsageRequest`.
    pub body: Vec<u8>,
    pub ends_slots: bool,
    /// The start of the slot of its oldest sample.
    pub first_slot: i64,
    pub series_count: i32,
}

/// Queues an upload for compaction. The cluster's progress never goes back, unless another version starts again.
pub async fn append_batch(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    batch: &NewBatch,
    progress: Option<Progress>,
) -> sqlx::Result<()> {
    let complete_until = progress.map(|progress| progress.complete_until);
    let reader_version = progress.map(|progress| progress.reader_version);
    sqlx::query!(
        "WITH batch AS (
             INSERT INTO usage_batches (cluster_id, body, ends_slots, first_slot, series_count) VALUES ($1, $2, $5, $6, $7)
         )
         INSERT INTO usage_progress (cluster_id, complete_until, reader_version)
         SELECT $1, $3::bigint, $4::bigint WHERE $3 IS NOT NULL ON CONFLICT (cluster_id)
         DO UPDATE SET complete_until = excluded.complete_until, reader_version = excluded.reader_version
         WHERE excluded.complete_until > usage_progress.complete_until
            OR excluded.reader_version <> usage_progress.reader_version",
        cluster_id,
        batch.body,
        complete_until,
        reader_version,
        batch.ends_slots,
        batch.first_slot,
        batch.series_count,
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub async fn progress(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<Option<Progress>> {
    sqlx::query_as!(
        Progress,
        "SELECT complete_until, reader_version FROM usage_progress WHERE cluster_id = $1",
        cluster_id
    )
    .fetch_optional(executor)
    .await
}

/// Finds a workload that has not gone, and whose kind in lower case is one of `kinds`.
pub async fn find_workload(
    executor: impl PgExecutor<'_>,
    cluster: &str,
    namespace: &str,
    kinds: &[String],
    name: &str,
) -> sqlx::Result<Option<FoundWorkload>> {
    sqlx::query_as!(
        FoundWorkload,
        "SELECT cluster_id, w.name FROM workloads w JOIN clusters c ON c.id = cluster_id
         WHERE (c.name, namespace, split_part(w.name, '/', 2)) = ($1, $2, $4) AND gone_at IS NULL
           AND lower(split_part(w.name, '/', 1)) = ANY($3)",
        cluster,
        namespace,
        kinds,
        name,
    )
    .fetch_optional(executor)
    .await
}

/// Each change of a container's requests, oldest first.
pub async fn past_requests(executor: impl PgExecutor<'_>, series_id: i64) -> sqlx::Result<Vec<PastRequests>> {
    sqlx::query_as!(
        PastRequests,
        "SELECT at, cpu AS cpu_millicores, memory AS memory_bytes FROM past_requests WHERE series_id = $1 ORDER BY at",
        series_id
    )
    .fetch_all(executor)
    .await
}
