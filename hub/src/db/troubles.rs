//! Finds what is wrong in the fleet, and which clusters have deletions coming.

use serde::{Deserialize, Serialize};
use sqlx::{PgExecutor, types::Json};

use super::statuses::PolicyName;

/// The numbers are those in the query of [`ongoing`].
#[derive(Clone, Copy, sqlx::Type)]
#[repr(i32)]
pub enum TroubleKind {
    Hold = 0,
    StoppedRollout = 1,
    SilentCluster = 2,
}

pub struct TroubleRow {
    pub kind: TroubleKind,
    /// It stays the same while the trouble lasts, and differs if the trouble comes back.
    pub id: String,
    /// One cluster, or for a rollout every cluster that has the policy.
    pub clusters: Vec<String>,
    /// How long a cluster has been silent. It is 0 for the other kinds.
    pub seconds: i64,
    pub policy: Option<Json<PolicyName>>,
    pub message: String,
}

/// An element of `missing_pods.pods`: a pod that an agent could not put back. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MissingPod {
    pub namespace: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<PolicyName>,
    pub trouble: String,
}

pub struct MissingPodRow {
    pub cluster: String,
    pub pod: Json<MissingPod>,
}

/// Lists the holds, the stopped rollouts and the clusters that are out of contact.
pub async fn ongoing(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<TroubleRow>> {
    sqlx::query_as!(
        TroubleRow,
        r#"SELECT 0 AS "kind!: TroubleKind",
                  concat_ws(' ', c.name, kind, namespace, s.name, local, micros(phase_since)) AS "id!",
                  ARRAY[c.name] AS "clusters!",
                  0::bigint AS "seconds!",
                  jsonb_build_object('kind', kind, 'namespace', namespace, 'name', s.name)
                      AS "policy?: Json<PolicyName>",
                  message AS "message!"
           FROM statuses s JOIN clusters c ON c.id = cluster_id WHERE phase = 'Held'
           UNION ALL
           SELECT 1,
                  concat_ws(' ', r.id, progress ->> 'state'),
                  ARRAY(SELECT c.name FROM assignments JOIN clusters c ON c.id = cluster_id WHERE policy_id = p.id),
                  0,
                  jsonb_build_object('kind', kind, 'namespace', namespace, 'name', name),
                  format('revision %s has %s in wave %s: %s',
                         number, lower(progress ->> 'state'), progress ->> 'wave', progress ->> 'message')
           FROM policies p JOIN revisions r ON r.id = p.revision_id WHERE progress ->> 'state' IN ('Stopped', 'Failed')
           UNION ALL
           SELECT 2,
                  concat_ws(' ', name, micros(last_contact)),
                  ARRAY[name],
                  extract(epoch FROM now() - last_contact)::bigint,
                  NULL,
                  'the hub last heard from it at '
                      || to_char(last_contact AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS') || ' UTC'
           FROM clusters WHERE last_contact IS NOT NULL AND id NOT IN (TABLE connected_clusters)
           ORDER BY 1, 2"#
    )
    .fetch_all(executor)
    .await
}

pub async fn missing_pods(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<MissingPodRow>> {
    sqlx::query_as!(
        MissingPodRow,
        r#"SELECT name AS cluster, jsonb_array_elements(pods) AS "pod!: Json<MissingPod>"
           FROM missing_pods JOIN clusters ON id = cluster_id ORDER BY 1"#
    )
    .fetch_all(executor)
    .await
}

pub async fn set_missing_pods(executor: impl PgExecutor<'_>, cluster_id: i32, pods: &[MissingPod]) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO missing_pods VALUES ($1, $2) ON CONFLICT (cluster_id) DO UPDATE SET pods = $2",
        cluster_id,
        Json(pods) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub async fn clear_missing_pods(executor: impl PgExecutor<'_>, cluster_ids: &[i32]) -> sqlx::Result<()> {
    sqlx::query!("DELETE FROM missing_pods WHERE cluster_id = ANY($1)", cluster_ids).execute(executor).await?;
    Ok(())
}

/// The clusters that last reported something due within `seconds`, under a policy that is neither held nor a dry run.
pub async fn clusters_with_deadlines(executor: impl PgExecutor<'_>, seconds: i64) -> sqlx::Result<Vec<String>> {
    sqlx::query_scalar!(
        r#"SELECT name FROM clusters c WHERE EXISTS (
               SELECT FROM statuses WHERE cluster_id = c.id AND phase <> 'Held' AND NOT dry_run
               AND left(upcoming -> 0 ->> 'dueAt', 19) <= to_char(
                   now() AT TIME ZONE 'UTC' + $1::bigint * interval '1 second', 'YYYY-MM-DD"T"HH24:MI:SS'
               ) COLLATE "C"
           ) ORDER BY 1"#,
        seconds
    )
    .fetch_all(executor)
    .await
}
