//! Stores each workload's advice: as JSON for its agent, and as one row for each container for the listing.

use serde_json::Value;
use sqlx::PgExecutor;

use super::{columns::column, inventory::WorkloadKey};

pub struct NewAdvice<'a> {
    pub workload: &'a WorkloadKey,
    pub json: String,
    pub depends_on_nodes: bool,
    /// The Unix second at which the advice changes, unless newer samples have come.
    pub ages_at: Option<i64>,
    /// JSON.
    pub last_capacity: Option<String>,
}

/// One container's row in the listing. CPU is in millicores, and memory is in bytes.
pub struct NewRecommendation {
    pub series_id: i64,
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

/// A cluster's workloads whose advice has aged.
pub struct AgedWorkloads {
    pub cluster_id: i32,
    pub workloads: Vec<WorkloadKey>,
}

/// A workload gets a new serial, and is sent to its agent again, only if its JSON has changed.
pub async fn save(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    advice: &[NewAdvice<'_>],
    build: i64,
) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE workloads w SET advice = new.advice, depends_on_nodes = depends, ages_at = ages, advised_by = $7,
             last_capacity = capacity,
             serial = CASE WHEN w.advice = new.advice THEN serial ELSE nextval('advice_serials') END
         FROM unnest($2::text[], $3::text[], $4::text[], $5::boolean[], $6::bigint[], $8::text[])
              AS new (namespace, name, advice, depends, ages, capacity)
         WHERE (cluster_id, w.namespace, w.name) = ($1, new.namespace, new.name)
           AND (w.advice, depends_on_nodes, ages_at, advised_by, last_capacity)
               IS DISTINCT FROM (new.advice, depends, ages, $7::bigint, capacity)",
        cluster_id,
        column(advice, |row| &row.workload.namespace) as _,
        column(advice, |row| &row.workload.name) as _,
        column(advice, |row| &row.json) as _,
        &column(advice, |row| row.depends_on_nodes),
        column(advice, |row| row.ages_at) as _,
        build,
        column(advice, |row| row.last_capacity.as_deref()) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Makes `rows` the only recommendations of `workloads`. It also records each container's requests if they changed.
pub async fn replace_recommendations(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    workloads: &[WorkloadKey],
    rows: &[NewRecommendation],
) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH unlisted AS (
             DELETE FROM recommendations
             USING series JOIN unnest($2::text[], $3::text[]) AS t (namespace, workload) USING (namespace, workload)
             WHERE series_id = id AND cluster_id = $1 AND id NOT IN (SELECT unnest($4::bigint[]))
         ), resized AS (
             INSERT INTO past_requests SELECT id, micros(now()) / 1000000, cpu, memory
             FROM unnest($4, $12::bigint[], $13::bigint[]) AS new (id, cpu, memory)
             WHERE (cpu, memory) IS DISTINCT FROM (
                 SELECT (cpu, memory) FROM past_requests WHERE series_id = id ORDER BY at DESC LIMIT 1
             )
             ON CONFLICT (series_id, at) DO UPDATE SET cpu = excluded.cpu, memory = excluded.memory
         )
         INSERT INTO recommendations AS r
         SELECT * FROM unnest($4, $5::float8[], $6::float8[], $7::float8[], $8::float8[], $9::boolean[], $10::bytea[],
                              $11::integer[], $14::jsonb[], $15::float8[])
         ON CONFLICT (series_id) DO UPDATE
         SET cpu_reserved = excluded.cpu_reserved, memory_reserved = excluded.memory_reserved,
             cpu_saved = excluded.cpu_saved, memory_saved = excluded.memory_saved, is_confident = excluded.is_confident,
             body = excluded.body, replicas = excluded.replicas, labels = excluded.labels,
             cpu_saved_with_autoscaler = excluded.cpu_saved_with_autoscaler
         WHERE r <> excluded",
        cluster_id,
        column(workloads, |key| &key.namespace) as _,
        column(workloads, |key| &key.name) as _,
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

/// Returns at most `limit` workloads, which are those that aged first. `now` is in Unix seconds.
pub async fn aged(executor: impl PgExecutor<'_>, now: i64, limit: i64) -> sqlx::Result<Vec<AgedWorkloads>> {
    let rows = sqlx::query!(
        r#"SELECT cluster_id AS "cluster_id!", array_agg(namespace) AS "namespaces!", array_agg(name) AS "names!"
           FROM (SELECT cluster_id, namespace, name FROM workloads WHERE ages_at <= $1 ORDER BY ages_at LIMIT $2) aged
           GROUP BY 1"#,
        now,
        limit
    )
    .fetch_all(executor)
    .await?;
    let clusters = rows.into_iter().map(|row| {
        let keys = row.namespaces.into_iter().zip(row.names);
        let workloads = keys.map(|(namespace, name)| WorkloadKey { namespace, name }).collect();
        AgedWorkloads { cluster_id: row.cluster_id, workloads }
    });
    Ok(clusters.collect())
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
