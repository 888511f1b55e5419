//! Stores the clusters' findings, and what their agents say of each survey.

pub mod listing;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shipshape_proto::{
    Timestamp,
    v1::{Amounts, OmittedCheck},
};
use sqlx::PgExecutor;

use super::columns::column;

/// Each field has the name of its column.
#[derive(Serialize)]
pub struct NewFinding {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    pub container: String,
    pub finding_type: &'static str,
    pub check_name: String,
    /// Of a finding about a container's size.
    pub series_id: Option<i64>,
    pub data_bytes: i64,
    pub storage_bytes: i64,
    pub is_load_balancer: bool,
    pub cpu_cores: f64,
    pub memory_gib: f64,
    pub labels: Option<Value>,
    pub details: Details,
}

/// The fields by which nothing is selected or summed. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    pub reason: String,
    pub created_at: Option<Timestamp>,
    pub current: Option<Amounts>,
    pub recommended: Option<Amounts>,
    pub replicas: u32,
}

#[derive(Default)]
pub struct NewSurvey {
    pub is_off: bool,
    /// Unix seconds.
    pub started_at: Option<i64>,
    pub findings_left_out: i32,
    pub omitted_checks: Vec<OmittedCheck>,
}

/// This locks the cluster's row, so that two reports are stored one after the other.
pub async fn set_survey(executor: impl PgExecutor<'_>, cluster_id: i32, survey: &NewSurvey) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO surveys (cluster_id, is_off, started_at, findings_left_out, omitted_checks) VALUES ($1, $2, $3, $4, $5)
         ON CONFLICT (cluster_id) DO UPDATE
         SET is_off = $2, started_at = $3, findings_left_out = $4, omitted_checks = $5, failure = NULL",
        cluster_id,
        survey.is_off,
        survey.started_at,
        survey.findings_left_out,
        json!(survey.omitted_checks),
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub async fn set_failure(executor: impl PgExecutor<'_>, cluster_id: i32, failure: &str) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO surveys (cluster_id, failure) VALUES ($1, $2)
         ON CONFLICT (cluster_id) DO UPDATE SET is_off = false, failure = $2",
        cluster_id,
        failure,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Removes what the cluster's surveys have found, apart from the last week's findings of `spared_checks`.
pub async fn clear_surveyed(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    spared_checks: &[String],
) -> sqlx::Result<()> {
    sqlx::query!(
        "DELETE FROM findings WHERE cluster_id = $1 AND series_id IS NULL
         AND NOT (check_name = ANY($2) AND stored_at > now() - interval '7 days')",
        cluster_id,
        spared_checks,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Removes the findings about these series' sizes, apart from those that `current` has.
pub async fn clear_sizes(
    executor: impl PgExecutor<'_>,
    series_ids: &[i64],
    current: &[NewFinding],
) -> sqlx::Result<()> {
    sqlx::query!(
        "DELETE FROM findings WHERE series_id = ANY($1)
         AND (series_id, finding_type) NOT IN (SELECT * FROM unnest($2::bigint[], $3::text[]))",
        series_ids,
        column(current, |finding| finding.series_id) as _,
        column(current, |finding| finding.finding_type) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// A finding that is stored already is written only if it has changed. Of two with one key, only one is stored.
pub async fn upsert(executor: impl PgExecutor<'_>, cluster_id: i32, findings: &[NewFinding]) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO findings AS f
         SELECT DISTINCT ON (namespace, kind, name, container, finding_type)
                $1::integer, namespace, kind, name, container, finding_type, check_name, series_id, data_bytes,
                storage_bytes, is_load_balancer, cpu_cores, memory_gib, labels, details
         FROM jsonb_populate_recordset(NULL::findings, $2)
         ON CONFLICT (cluster_id, namespace, kind, name, container, finding_type) DO UPDATE
         SET check_name = excluded.check_name, series_id = excluded.series_id, data_bytes = excluded.data_bytes,
             storage_bytes = excluded.storage_bytes, is_load_balancer = excluded.is_load_balancer,
             cpu_cores = excluded.cpu_cores, memory_gib = excluded.memory_gib, labels = excluded.labels,
             details = excluded.details, stored_at = excluded.stored_at
         WHERE (f.check_name, f.series_id, f.data_bytes, f.storage_bytes, f.is_load_balancer, f.cpu_cores, f.memory_gib,
                f.labels, f.details)
               IS DISTINCT FROM (excluded.check_name, excluded.series_id, excluded.data_bytes, excluded.storage_bytes,
                                 excluded.is_load_balancer, excluded.cpu_cores, excluded.memory_gib, excluded.labels,
                                 excluded.details)",
        cluster_id,
        json!(findings),
    )
    .execute(executor)
    .await?;
    Ok(())
}
