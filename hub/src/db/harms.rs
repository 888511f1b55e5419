//! The rollbacks that bear on other clusters' advice, and the workloads whose advice has yet to take account of them.

use sqlx::PgExecutor;

use super::{columns::column, inventory::WorkloadKey};

/// The key of the advisory lock that lets only one replica change `harms` at a time.
const HARMS_LOCK: i32 = 21_335;

/// A rollback of a workload in another cluster.
pub struct HarmRow {
    pub namespace: String,
    pub workload: String,
    pub policy_kind: String,
    pub policy_namespace: String,
    pub policy_name: String,
    pub cluster: String,
}

/// Takes the lock of `harms` until the transaction ends. Returns false if another transaction has it.
pub async fn try_lock(executor: impl PgExecutor<'_>) -> sqlx::Result<bool> {
    sqlx::query_scalar!(r#"SELECT pg_try_advisory_xact_lock($1, 0) AS "is_locked!""#, HARMS_LOCK)
        .fetch_one(executor)
        .await
}

/// Brings `harms` up to the rollbacks that count now, and marks each workload that a difference concerns as outdated, in
/// every cluster. It only reads `workloads`, whose rows belong to their clusters' locks.
pub async fn catch_up(executor: impl PgExecutor<'_>) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH reported (namespace, workload, policy_kind, policy_namespace, policy_name, resources, rollout, clusters) AS (
             SELECT t.namespace, t.workload, t.policy_kind, t.policy_namespace, t.policy_name,
                    coalesce(tried.document -> 'spec' -> 'resources', 'null'::jsonb),
                    concat_ws(' ', newest.id, newest.progress ->> 'state', newest.progress ->> 'wave', (
                        -- Relabelling a cluster can give it another size within one revision.
                        SELECT max(generation) FROM assignments WHERE policy_id = p.id AND variant_id IS NOT NULL
                    )),
                    (array_agg(t.cluster ORDER BY t.since, t.cluster))[1:2]
             FROM sizing_troubles t
             LEFT JOIN policies p ON (p.kind, p.namespace, p.name) = (t.policy_kind, t.policy_namespace, t.policy_name)
             LEFT JOIN revisions newest ON newest.id = p.revision_id
             LEFT JOIN statuses s
                 ON (s.cluster_id, s.local, s.kind, s.namespace, s.name) = (t.cluster_id, false, p.kind, p.namespace, p.name)
             LEFT JOIN LATERAL (
                 SELECT v.document FROM revisions r JOIN specs v ON v.revision_id = r.id
                 WHERE r.policy_id = p.id AND v.id::text = s.revision_id
             ) tried ON true
             WHERE t.kind = 'Rollback' AND NOT t.is_local
             GROUP BY 1, 2, 3, 4, 5, 6, 7
         ), ended AS (
             DELETE FROM harms h WHERE NOT EXISTS (
                 SELECT FROM reported r
                 WHERE (r.namespace, r.workload, r.policy_kind, r.policy_namespace, r.policy_name)
                     = (h.namespace, h.workload, h.policy_kind, h.policy_namespace, h.policy_name)
                   AND (r.resources, r.rollout, r.clusters) = (h.resources, h.rollout, h.clusters)
             )
             RETURNING h.namespace, h.workload
         ), begun AS (
             INSERT INTO harms (namespace, workload, policy_kind, policy_namespace, policy_name, resources, rollout, clusters)
             SELECT * FROM reported
             EXCEPT
             SELECT namespace, workload, policy_kind, policy_namespace, policy_name, resources, rollout, clusters FROM harms
             RETURNING namespace, workload
         )
         INSERT INTO outdated_advice (cluster_id, namespace, name)
         SELECT present.id, changed.namespace, changed.workload
         FROM (SELECT * FROM ended UNION SELECT * FROM begun) changed
         -- The offsets keep this a look-up by primary key, and so a pass with no change reads no cluster or workload.
         CROSS JOIN LATERAL (
             SELECT c.id FROM clusters c WHERE EXISTS (
                 SELECT FROM workloads w
                 WHERE (w.cluster_id, w.namespace, w.name) = (c.id, changed.namespace, changed.workload)
                   AND w.gone_at IS NULL
                 OFFSET 0
             )
             OFFSET 0
         ) present"
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// The harm that these workloads have met in other clusters. Harm from an exact size does not count if this cluster's
/// variant of the policy names another size, or the revision that mends it could never pass its first wave.
pub async fn elsewhere(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    workloads: &[WorkloadKey],
) -> sqlx::Result<Vec<HarmRow>> {
    sqlx::query_as!(
        HarmRow,
        r#"SELECT h.namespace AS "namespace!", h.workload AS "workload!", h.policy_kind AS "policy_kind!",
                  h.policy_namespace AS "policy_namespace!", h.policy_name AS "policy_name!",
                  (array_remove(h.clusters, c.name))[1] AS "cluster!"
           FROM harms h JOIN unnest($2::text[], $3::text[]) AS t (namespace, workload)
               ON (h.namespace, h.workload) = (t.namespace, t.workload)
           JOIN clusters c ON c.id = $1
           WHERE h.clusters <> ARRAY[c.name] AND (h.resources = 'null'::jsonb OR NOT EXISTS (
               SELECT FROM policies p JOIN assignments a ON a.policy_id = p.id JOIN specs r ON r.id = a.spec_id
               WHERE (a.cluster_id, p.kind, p.namespace, p.name) = (c.id, h.policy_kind, h.policy_namespace, h.policy_name)
                 AND r.document -> 'spec' -> 'resources' <> h.resources
           ))
           ORDER BY 3, 4, 5, 6"#,
        cluster_id,
        column(workloads, |key| &key.namespace) as _,
        column(workloads, |key| &key.name) as _,
    )
    .fetch_all(executor)
    .await
}

/// The order is random, so that replicas share the work.
pub async fn clusters_with_outdated_advice(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<i32>> {
    sqlx::query_scalar!(r#"SELECT cluster_id AS "cluster_id!" FROM outdated_advice GROUP BY 1 ORDER BY random()"#)
        .fetch_all(executor)
        .await
}

/// Removes a cluster's marks, and returns their workloads. The caller must hold the cluster's lock.
pub async fn take_outdated(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<Vec<WorkloadKey>> {
    sqlx::query_as!(
        WorkloadKey,
        "DELETE FROM outdated_advice WHERE cluster_id = $1 RETURNING namespace, name",
        cluster_id
    )
    .fetch_all(executor)
    .await
}
