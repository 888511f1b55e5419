//! How far each revision's rollout has got, and what the clusters say of that revision.

use serde_json::Value;
use shipshape_core::rollout::Progress;
use shipshape_crds::selector::Labels;
use sqlx::{PgExecutor, types::Json};
use uuid::Uuid;

use super::{PgConnection, policies::StoredKey};

/// The first key of the advisory locks by which replicas divide the rollouts.
const ROLLOUT_LOCKS: i32 = 21_334;

/// The ids of the policies whose rollouts may still move on.
pub async fn open(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<i32>> {
    sqlx::query_scalar!(
        "SELECT p.id FROM policies p JOIN revisions r ON r.id = p.revision_id
         WHERE progress ->> 'state' IN ('Progressing', 'Stopped')"
    )
    .fetch_all(executor)
    .await
}

/// Takes a rollout's lock until the transaction ends. Returns false if another transaction has it.
pub async fn try_lock(tx: &mut PgConnection, policy_id: i32) -> sqlx::Result<bool> {
    sqlx::query_scalar!(r#"SELECT pg_try_advisory_xact_lock($1, $2) AS "is_locked!""#, ROLLOUT_LOCKS, policy_id)
        .fetch_one(tx)
        .await
}

/// A cluster, and what it last said of one revision.
pub struct ClusterReport {
    pub name: String,
    pub labels: Json<Labels>,
    /// Whether the cluster is connected, and needs neither adoption nor an upgrade.
    pub is_present: bool,
    pub is_unenrolled: bool,
    /// This is `None` if the cluster has said nothing of its variant of the revision.
    pub phase: Option<String>,
    pub message: String,
    pub harm: String,
    pub pending: i64,
    pub is_halted: bool,
    /// Whether the cluster has sent its statuses since its last session began.
    pub has_reported: bool,
}

/// Returns every cluster in order of name, whether or not the revision selects it.
pub async fn cluster_reports(
    executor: impl PgExecutor<'_>,
    policy_id: i32,
    revision_id: Uuid,
) -> sqlx::Result<Vec<ClusterReport>> {
    sqlx::query_as!(
        ClusterReport,
        r#"SELECT c.name AS "name!", labels AS "labels!: Json<Labels>",
                  NOT needs_adoption AND NOT needs_upgrade AND c.id IN (TABLE connected_clusters) AS "is_present!",
                  c.uid IS NULL AS "is_unenrolled!", phase AS "phase?", coalesce(message, '') AS "message!",
                  coalesce(harm, '') AS "harm!", coalesce(s.pending, 0) AS "pending!", c.halted AS "is_halted!",
                  has_reported AS "has_reported!"
           FROM policies p CROSS JOIN clusters c
           LEFT JOIN assignments a ON (a.cluster_id, a.policy_id, a.revision_id) = (c.id, p.id, $2)
           -- With a plain join, PostgreSQL may read the statuses of every policy.
           LEFT JOIN LATERAL (
               SELECT * FROM statuses s WHERE (s.cluster_id, s.local, s.kind, s.namespace, s.name)
                                            = (a.cluster_id, false, p.kind, p.namespace, p.name) LIMIT 1
           ) s ON s.revision_id = a.spec_id::text
           WHERE p.id = $1 ORDER BY c.name"#,
        policy_id,
        revision_id,
    )
    .fetch_all(executor)
    .await
}

/// The time by the database's clock, which all replicas share, in Unix microseconds.
pub async fn now_micros(executor: impl PgExecutor<'_>) -> sqlx::Result<i64> {
    sqlx::query_scalar!(r#"SELECT micros(clock_timestamp()) AS "now!""#).fetch_one(executor).await
}

/// Names a revision as people know it.
pub struct RevisionName {
    pub key: StoredKey,
    pub number: i32,
}

pub async fn save_progress(
    executor: impl PgExecutor<'_>,
    revision_id: Uuid,
    progress: &Progress,
) -> sqlx::Result<RevisionName> {
    let row = sqlx::query!(
        "UPDATE revisions SET progress = $2 FROM policies p WHERE revisions.id = $1 AND p.id = policy_id
         RETURNING kind, namespace, name, number",
        revision_id,
        Json(progress) as _,
    )
    .fetch_one(executor)
    .await?;
    let key = StoredKey { kind: row.kind, namespace: row.namespace, name: row.name };
    Ok(RevisionName { key, number: row.number })
}

pub struct PastRevision {
    pub number: i32,
    pub author: String,
    pub created_at_micros: i64,
    pub progress: Json<Progress>,
    pub selector: String,
    pub document: Value,
}

/// A policy's revisions, the newest first.
pub async fn history(
    executor: impl PgExecutor<'_>,
    policy_id: i32,
    before_number: Option<i32>,
    limit: i64,
) -> sqlx::Result<Vec<PastRevision>> {
    sqlx::query_as!(
        PastRevision,
        r#"SELECT number, author, micros(created_at) AS "created_at_micros!", progress AS "progress: Json<Progress>",
                  selector, document
           FROM revisions WHERE policy_id = $1 AND number < $2 ORDER BY number DESC LIMIT $3"#,
        policy_id,
        before_number.unwrap_or(i32::MAX),
        limit,
    )
    .fetch_all(executor)
    .await
}
