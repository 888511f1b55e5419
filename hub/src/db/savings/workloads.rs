//! What the ledger needs to know of a cluster's workloads: their facts, their patches, and the advice that they adopted.

use sqlx::PgExecutor;

use crate::db::{columns::column, inventory::WorkloadKey};

pub struct KnownWorkload {
    pub namespace: String,
    pub name: String,
    /// JSON. It is empty if the workload has gone.
    pub facts: String,
    /// JSON.
    pub adoptions: Option<String>,
}

pub async fn cluster_name(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<String> {
    sqlx::query_scalar!("SELECT name FROM clusters WHERE id = $1", cluster_id).fetch_one(executor).await
}

/// This includes the workloads that have lately gone. The offset keeps it a look-up of each key.
pub async fn find(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    keys: &[WorkloadKey],
) -> sqlx::Result<Vec<KnownWorkload>> {
    sqlx::query_as!(
        KnownWorkload,
        r#"SELECT w.namespace AS "namespace!", w.name AS "name!", facts AS "facts!", adoptions
           FROM unnest($2::text[], $3::text[]) AS t (namespace, name), LATERAL (
               SELECT * FROM workloads WHERE (cluster_id, namespace, name) = ($1, t.namespace, t.name) OFFSET 0
           ) w"#,
        cluster_id,
        column(keys, |key| &key.namespace) as _,
        column(keys, |key| &key.name) as _,
    )
    .fetch_all(executor)
    .await
}

/// An encoded `shipshape.v1.Recommendation` for each of the workload's containers that has one.
pub async fn recommendations(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    key: &WorkloadKey,
) -> sqlx::Result<Vec<Vec<u8>>> {
    sqlx::query_scalar!(
        r#"SELECT r.body AS "body!" FROM recommendations r JOIN series s ON s.id = r.series_id
           WHERE s.cluster_id = $1 AND s.namespace = $2 AND s.workload = $3"#,
        cluster_id,
        key.namespace,
        key.name,
    )
    .fetch_all(executor)
    .await
}

pub async fn set_adoptions(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    key: &WorkloadKey,
    json: &str,
) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE workloads SET adoptions = $4 WHERE cluster_id = $1 AND namespace = $2 AND name = $3",
        cluster_id,
        key.namespace,
        key.name,
        json,
    )
    .execute(executor)
    .await?;
    Ok(())
}
