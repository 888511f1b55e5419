//! The usage series of containers: their checkpoints, their day blocks and their OOM kills. Times are Unix seconds.

use sqlx::PgExecutor;

use super::{columns::column, inventory::WorkloadKey};

/// The first key of the advisory lock that guards a cluster's series and advice. The second is the cluster's id.
const CLUSTER_LOCKS: i32 = 21_332;

/// One container of one workload, within a cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeriesKey {
    pub namespace: String,
    /// `Kind/name`.
    pub workload: String,
    pub container: String,
}

pub struct SeriesRow {
    pub id: i64,
    pub namespace: String,
    pub workload: String,
    pub container: String,
    pub last_sample: Option<i64>,
    pub last_kill: Option<i64>,
    /// The millicores that all its pods lately used together.
    pub last_cpu: Option<i64>,
    /// The same for bytes of memory.
    pub last_memory: Option<i64>,
    /// The recommender's checkpoint. A new series has none.
    pub state: Option<Vec<u8>>,
    /// What its starts needed, once one has been measured.
    pub startups: Option<Vec<u8>>,
    /// Each pod's share of the newest slots, which the blocks may lack.
    pub open_slots: Option<Vec<u8>>,
}

impl SeriesRow {
    pub fn key(&self) -> SeriesKey {
        SeriesKey {
            namespace: self.namespace.clone(),
            workload: self.workload.clone(),
            container: self.container.clone(),
        }
    }
}

/// What [`save`] writes to a series.
pub struct Checkpoint {
    pub series_id: i64,
    pub state: Vec<u8>,
    pub last_sample: Option<i64>,
    pub last_kill: Option<i64>,
    pub last_cpu: Option<i64>,
    pub last_memory: Option<i64>,
    pub startups: Option<Vec<u8>>,
    pub has_only_zero_cpu: bool,
    pub open_slots: Vec<u8>,
}

/// One day of one series.
pub struct BlockRow {
    pub series_id: i64,
    /// Counted from the Unix epoch.
    pub day: i64,
    pub body: Vec<u8>,
}

pub struct KillRow {
    pub at: i64,
    pub request_bytes: Option<i64>,
    pub limit_bytes: Option<i64>,
}

/// Waits for the cluster's lock, which lasts until the transaction ends.
pub async fn lock_cluster(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<()> {
    sqlx::query!("SELECT pg_advisory_xact_lock($1, $2)", CLUSTER_LOCKS, cluster_id).execute(executor).await?;
    Ok(())
}

/// Takes the cluster's lock if it is free, and returns whether it was.
pub async fn try_lock_cluster(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<bool> {
    sqlx::query_scalar!(r#"SELECT pg_try_advisory_xact_lock($1, $2) AS "is_locked!""#, CLUSTER_LOCKS, cluster_id)
        .fetch_one(executor)
        .await
}

/// Like [`try_lock_cluster`], and lets the transaction idle for two minutes while the hub computes.
pub async fn try_lock_cluster_for_compaction(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<bool> {
    sqlx::query_scalar!(
        r#"SELECT pg_try_advisory_xact_lock($1, $2) AS "is_locked!"
           FROM set_config('idle_in_transaction_session_timeout', '2min', true)"#,
        CLUSTER_LOCKS,
        cluster_id
    )
    .fetch_one(executor)
    .await
}

/// Like [`try_lock_cluster_for_compaction`], and waits for the lock.
pub async fn lock_cluster_for_compaction(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<()> {
    sqlx::query!(
        "SELECT pg_advisory_xact_lock($1, $2) FROM set_config('idle_in_transaction_session_timeout', '2min', true)",
        CLUSTER_LOCKS,
        cluster_id
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Like [`lock_cluster`], but fails after two seconds.
pub async fn lock_cluster_soon(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<()> {
    sqlx::query!(
        "SELECT pg_advisory_xact_lock($1, $2) FROM set_config('lock_timeout', '2s', true)",
        CLUSTER_LOCKS,
        cluster_id
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// The offset keeps this a look-up of each key. As a join, it could read all of a large cluster's series.
pub async fn of_workloads(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    workloads: &[WorkloadKey],
) -> sqlx::Result<Vec<SeriesRow>> {
    sqlx::query_as!(
        SeriesRow,
        r#"SELECT id AS "id!", s.namespace AS "namespace!", s.workload AS "workload!", container AS "container!",
                  last_sample, last_kill, last_cpu, last_memory, state, startups, open_slots
           FROM unnest($2::text[], $3::text[]) AS t (namespace, workload), LATERAL (
               SELECT * FROM series WHERE (cluster_id, namespace, workload) = ($1, t.namespace, t.workload) OFFSET 0
           ) s"#,
        cluster_id,
        column(workloads, |key| &key.namespace) as _,
        column(workloads, |key| &key.name) as _,
    )
    .fetch_all(executor)
    .await
}

/// Returns the series that exist. The offset is as in [`of_workloads`].
pub async fn find(executor: impl PgExecutor<'_>, cluster_id: i32, keys: &[&SeriesKey]) -> sqlx::Result<Vec<SeriesRow>> {
    sqlx::query_as!(
        SeriesRow,
        r#"SELECT id AS "id!", s.namespace AS "namespace!", s.workload AS "workload!", s.container AS "container!",
                  last_sample, last_kill, last_cpu, last_memory, state, startups, open_slots
           FROM unnest($2::text[], $3::text[], $4::text[]) AS t (namespace, workload, container), LATERAL (
               SELECT * FROM series
               WHERE (cluster_id, namespace, workload, container) = ($1, t.namespace, t.workload, t.container) OFFSET 0
           ) s"#,
        cluster_id,
        column(keys, |key| &key.namespace) as _,
        column(keys, |key| &key.workload) as _,
        column(keys, |key| &key.container) as _,
    )
    .fetch_all(executor)
    .await
}

/// None of the series may exist yet.
pub async fn create(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    keys: &[&SeriesKey],
) -> sqlx::Result<Vec<SeriesRow>> {
    sqlx::query_as!(
        SeriesRow,
        "INSERT INTO series (cluster_id, namespace, workload, container)
         SELECT $1, * FROM unnest($2::text[], $3::text[], $4::text[])
         RETURNING id, namespace, workload, container, last_sample, last_kill, last_cpu, last_memory, state, startups,
                   open_slots",
        cluster_id,
        column(keys, |key| &key.namespace) as _,
        column(keys, |key| &key.workload) as _,
        column(keys, |key| &key.container) as _,
    )
    .fetch_all(executor)
    .await
}

pub async fn save(executor: impl PgExecutor<'_>, checkpoints: &[Checkpoint]) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE series SET state = new.state, last_sample = last, last_kill = kill, last_cpu = cpu, last_memory = memory,
                           startups = new.startups, has_only_zero_cpu = new.has_only_zero_cpu,
                           open_slots = new.open_slots
         FROM unnest($1::bigint[], $2::bytea[], $3::bigint[], $4::bigint[], $5::bigint[], $6::bigint[], $7::bytea[],
                     $8::boolean[], $9::bytea[])
              AS new (id, state, last, kill, cpu, memory, startups, has_only_zero_cpu, open_slots)
         WHERE series.id = new.id",
        &column(checkpoints, |checkpoint| checkpoint.series_id),
        column(checkpoints, |checkpoint| checkpoint.state.as_slice()) as _,
        column(checkpoints, |checkpoint| checkpoint.last_sample) as _,
        column(checkpoints, |checkpoint| checkpoint.last_kill) as _,
        column(checkpoints, |checkpoint| checkpoint.last_cpu) as _,
        column(checkpoints, |checkpoint| checkpoint.last_memory) as _,
        column(checkpoints, |checkpoint| checkpoint.startups.as_deref()) as _,
        &column(checkpoints, |checkpoint| checkpoint.has_only_zero_cpu),
        column(checkpoints, |checkpoint| checkpoint.open_slots.as_slice()) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// The series that were sampled in the last day, and whose recent samples have real memory and no CPU reading.
///
/// Workloads that have gone are left out. So are CronJobs, whose runs may each be too short for a rate.
pub async fn with_only_zero_cpu(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<Vec<SeriesKey>> {
    sqlx::query_as!(
        SeriesKey,
        r#"SELECT namespace AS "namespace!", workload AS "workload!", container AS "container!" FROM series s
           WHERE cluster_id = $1 AND has_only_zero_cpu AND workload NOT LIKE 'CronJob/%'
             AND last_sample > extract(epoch FROM now())::bigint - 86400
             AND NOT EXISTS (
                 SELECT FROM workloads w
                 WHERE (w.cluster_id, w.namespace, w.name) = (s.cluster_id, s.namespace, s.workload)
                   AND gone_at IS NOT NULL
             )
           ORDER BY 1, 2, 3"#,
        cluster_id
    )
    .fetch_all(executor)
    .await
}

/// A series' blocks, oldest first.
pub async fn blocks(executor: impl PgExecutor<'_>, series_id: i64) -> sqlx::Result<Vec<BlockRow>> {
    sqlx::query_as!(
        BlockRow,
        "SELECT series_id, day, body FROM usage_blocks WHERE series_id = $1 ORDER BY day",
        series_id
    )
    .fetch_all(executor)
    .await
}

pub async fn open_slots(executor: impl PgExecutor<'_>, series_id: i64) -> sqlx::Result<Option<Vec<u8>>> {
    let found = sqlx::query_scalar!("SELECT open_slots FROM series WHERE id = $1", series_id);
    Ok(found.fetch_optional(executor).await?.flatten())
}

/// A series' OOM kills, oldest first.
pub async fn kills(executor: impl PgExecutor<'_>, series_id: i64) -> sqlx::Result<Vec<KillRow>> {
    sqlx::query_as!(
        KillRow,
        "SELECT at, request_bytes, limit_bytes FROM oom_kills WHERE series_id = $1 ORDER BY at",
        series_id
    )
    .fetch_all(executor)
    .await
}

/// Returns whether the kill was new. One that is already stored is left as it is.
pub async fn add_kill(executor: impl PgExecutor<'_>, series_id: i64, id: &str, kill: &KillRow) -> sqlx::Result<bool> {
    let result = sqlx::query!(
        "INSERT INTO oom_kills VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
        series_id,
        id,
        kill.at,
        kill.request_bytes,
        kill.limit_bytes,
    )
    .execute(executor)
    .await?;
    Ok(result.rows_affected() > 0)
}
