//! Stores each workload's advice: as JSON for its agent, and as one row for each container for the listing.

use serde_json::Value;
use sqlx::PgExecutor;

use super::{columns::column, inventory::WorkloadKey};

pub struct NewAdvice<'a> {
    pub workload: &'a WorkloadKey,
    pub json: String,
    pub depends_on_nodes: bool,
    /// If this is given, it is a list of the only nodes that the advice depends on.
    pub decisive_nodes: Option<Value>,
    /// The Unix second at which the advice changes, unless newer samples have come.
    pub ages_at: Option<i64>,
    /// The Unix second at which it changes even if they have.
    pub startup_falls_at: Option<i64>,
    /// JSON.
    pub last_capacity: Option<String>,
}

/// One container's row in the listing. CPU is in millicores, and memory is in bytes.
pub struct NewRecommendation {
    pub series_id: i64,
    pub workload: WorkloadKey,
    /// The amounts that are reserved and saved are totals over all replicas.
    pub cpu_reserved: f64,
    pub memory_reserved: f64,
    pub cpu_saved: f64,
    pub memory_saved: f64,
    /// What a change to the workload's HPAs would save on top.
    pub cpu_saved_with_autoscaler: f64,
    pub is_confident: bool,
    /// An encoded `shipshape.v1.Recommendation`.
    pub body: Vec<u8>,
    pub replicas: i32,
    /// The requests are those of one replica.
    pub cpu_request: i64,
    pub memory_request: i64,
    pub labels: Option<Value>,
}

pub struct AdviceRow {
    pub namespace: String,
    pub name: String,
    /// JSON. It is empty if the workload has gone.
    pub advice: String,
    pub serial: i64,
}

/// A workload whose `ages_at` had come.
pub struct DueWorkload {
    pub cluster_id: i32,
    pub namespace: String,
    pub name: String,
    /// Newer samples have come, so its advice still holds.
    pub is_postponed: bool,
}

/// A workload gets a new serial, and is sent to its agent again, only if its JSON has changed.
///
/// The cluster's id is repeated for each row. With a single id, the plan could read all of a large cluster's workloads.
pub async fn save(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    advice: &[NewAdvice<'_>],
    build: i64,
) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE workloads w SET advice = new.advice, depends_on_nodes = depends, ages_at = ages, advised_by = $7,
             last_capacity = capacity, decisive_nodes = nodes, startup_falls_at = falls,
             serial = CASE WHEN w.advice = new.advice THEN serial ELSE nextval('advice_serials') END
         FROM unnest($1::integer[], $2::text[], $3::text[], $4::text[], $5::boolean[], $6::bigint[], $8::text[],
                     $9::jsonb[], $10::bigint[])
              AS new (cluster_id, namespace, name, advice, depends, ages, capacity, nodes, falls)
         WHERE (w.cluster_id, w.namespace, w.name) = (new.cluster_id, new.namespace, new.name)
           AND (w.advice, depends_on_nodes, ages_at, advised_by, last_capacity, decisive_nodes, startup_falls_at)
               IS DISTINCT FROM (new.advice, depends, ages, $7::bigint, capacity, nodes, falls)",
        &column(advice, |_| cluster_id),
        column(advice, |row| &row.workload.namespace) as _,
        column(advice, |row| &row.workload.name) as _,
        column(advice, |row| &row.json) as _,
        &column(advice, |row| row.depends_on_nodes),
        column(advice, |row| row.ages_at) as _,
        build,
        column(advice, |row| row.last_capacity.as_deref()) as _,
        column(advice, |row| row.decisive_nodes.as_ref()) as _,
        column(advice, |row| row.startup_falls_at) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub async fn remove_recommendations(executor: impl PgExecutor<'_>, series_ids: &[i64]) -> sqlx::Result<()> {
    sqlx::query!("DELETE FROM recommendations WHERE series_id = ANY($1)", series_ids).execute(executor).await?;
    Ok(())
}

/// It also records each container's requests if they changed.
pub async fn save_recommendations(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    rows: &[NewRecommendation],
) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH resized AS (
             INSERT INTO past_requests SELECT id, micros(now()) / 1000000, cpu, memory
             FROM unnest($4::bigint[], $12::bigint[], $13::bigint[]) AS new (id, cpu, memory)
             WHERE (cpu, memory) IS DISTINCT FROM (
                 SELECT (cpu, memory) FROM past_requests WHERE series_id = id ORDER BY at DESC LIMIT 1
             )
             ON CONFLICT (series_id, at) DO UPDATE SET cpu = excluded.cpu, memory = excluded.memory
         )
         INSERT INTO recommendations AS r
         SELECT *, $1::integer
         FROM unnest($4, $5::float8[], $6::float8[], $7::float8[], $8::float8[], $9::boolean[], $10::bytea[],
                     $11::integer[], $14::jsonb[], $15::float8[], $2::text[], $3::text[])
         ON CONFLICT (series_id) DO UPDATE
         SET cpu_reserved = excluded.cpu_reserved, memory_reserved = excluded.memory_reserved,
             cpu_saved = excluded.cpu_saved, memory_saved = excluded.memory_saved, is_confident = excluded.is_confident,
             body = excluded.body, replicas = excluded.replicas, labels = excluded.labels,
             cpu_saved_with_autoscaler = excluded.cpu_saved_with_autoscaler
         WHERE r <> excluded",
        cluster_id,
        column(rows, |row| &row.workload.namespace) as _,
        column(rows, |row| &row.workload.name) as _,
        &column(rows, |row| row.series_id),
        &column(rows, |row| row.cpu_reserved),
        &column(rows, |row| row.memory_reserved),
        &column(rows, |row| row.cpu_saved),
        &column(rows, |row| row.memory_saved),
        &column(rows, |row| row.is_confident),
        column(rows, |row| row.body.as_slice()) as _,
        &column(rows, |row| row.replicas),
        &column(rows, |row| row.cpu_request),
        &column(rows, |row| row.memory_request),
        column(rows, |row| row.labels.as_ref()) as _,
        &column(rows, |row| row.cpu_saved_with_autoscaler),
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Returns at most `limit` workloads whose `ages_at` has come, and moves it on if their advice has not aged after all.
///
/// A sample's age changes at each of `ages_after`, which are in seconds. The advice took account of every change before its
/// `ages_at`. This skips the rows that are being written, and so needs no cluster's lock.
pub async fn postpone_ageing(
    executor: impl PgExecutor<'_>,
    now: i64,
    ages_after: &[i64],
    limit: i64,
) -> sqlx::Result<Vec<DueWorkload>> {
    sqlx::query_as!(
        DueWorkload,
        r#"WITH due AS (
               SELECT cluster_id, namespace, name, ages_at, startup_falls_at FROM workloads WHERE ages_at <= $1
               ORDER BY ages_at LIMIT $3 FOR NO KEY UPDATE SKIP LOCKED
           ), next AS MATERIALIZED (
               SELECT cluster_id, namespace, name, least(startup_falls_at, (
                   SELECT min(last_sample + age) FROM series s, unnest($2::bigint[]) AS age
                   WHERE (s.cluster_id, s.namespace, s.workload) = (due.cluster_id, due.namespace, due.name)
                     AND last_sample + age >= due.ages_at
               )) AS changes_at
               FROM due
           ), postponed AS (
               UPDATE workloads w SET ages_at = changes_at FROM next
               WHERE (w.cluster_id, w.namespace, w.name) = (next.cluster_id, next.namespace, next.name) AND changes_at > $1
           )
           SELECT cluster_id AS "cluster_id!", namespace AS "namespace!", name AS "name!",
                  coalesce(changes_at > $1, false) AS "is_postponed!"
           FROM next"#,
        now,
        ages_after,
        limit
    )
    .fetch_all(executor)
    .await
}

/// The advice that has changed since `serial`, in the order in which it changed.
pub async fn changed_after(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    serial: i64,
    limit: i64,
) -> sqlx::Result<Vec<AdviceRow>> {
    sqlx::query_as!(
        AdviceRow,
        "SELECT namespace, name, advice, serial FROM workloads WHERE cluster_id = $1 AND serial > $2
         ORDER BY serial LIMIT $3",
        cluster_id,
        serial,
        limit
    )
    .fetch_all(executor)
    .await
}
