//! Counts each policy's clusters by what they last said, so that a large fleet's statuses stay in the database.

use shipshape_core::rollout::Progress;
use shipshape_crds::status::Phase;
use sqlx::{PgExecutor, types::Json};

use super::clusters::{ClusterState, query_with_cluster_state};

/// A policy at its current revision.
pub struct Head {
    pub id: i32,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub revision: i32,
    pub selector: String,
    pub progress: Json<Progress>,
    pub is_reverted: bool,
    pub override_selectors: Json<Vec<String>>,
}

/// Leaves out a policy that has been deleted.
pub async fn heads(executor: impl PgExecutor<'_>, policy_ids: &[i32]) -> sqlx::Result<Vec<Head>> {
    sqlx::query_as!(
        Head,
        r#"SELECT p.id, kind, namespace, name, number AS revision, selector, progress AS "progress: Json<Progress>",
                  reverts IS NOT NULL AS "is_reverted!",
                  jsonb_path_query_array(document, '$.spec.overrides[*].clusters')
                      AS "override_selectors!: Json<Vec<String>>"
           FROM policies p JOIN revisions r ON r.id = p.revision_id WHERE p.id = ANY($1)"#,
        policy_ids
    )
    .fetch_all(executor)
    .await
}

/// The clusters that are in one state, and say the same of one policy.
pub struct Group {
    pub policy_id: i32,
    pub state: ClusterState,
    /// Whether they should have the current revision. During a rollout, some keep an earlier one.
    pub is_current: bool,
    /// Whether they have stored the revision that they should have.
    pub is_delivered: bool,
    /// This is `None` until they have answered for that revision.
    pub phase: Option<String>,
    pub is_harmed: bool,
    pub clusters: i64,
    /// The first few of them, unless all is well there.
    pub names: Vec<String>,
    /// What each of `names` says.
    pub messages: Vec<String>,
}

pub async fn groups(executor: impl PgExecutor<'_>, policy_ids: &[i32], most_named: i32) -> sqlx::Result<Vec<Group>> {
    let healthy = [Phase::Active, Phase::Reconciled].map(Phase::as_str);
    query_with_cluster_state!(
        Group,
        r#"WITH c AS MATERIALIZED (SELECT id, name, accepted_generation, "#
            + STATE
            + r#" AS state FROM clusters LEFT JOIN connected_clusters live USING (id)),
           found AS (
               SELECT a.policy_id, state, a.revision_id = p.revision_id AS is_current,
                      accepted_generation >= a.generation AS is_delivered, phase, coalesce(harm <> '', false) AS is_harmed,
                      c.name, coalesce(message, '') AS message,
                      state NOT IN ('Ready', 'Syncing') OR coalesce(phase <> ALL($2), true) AS is_notable
               FROM policies p JOIN assignments a ON a.policy_id = p.id JOIN c ON c.id = a.cluster_id
               -- With a plain join, PostgreSQL may read all of a cluster's statuses for each of its policies.
               LEFT JOIN LATERAL (
                   SELECT * FROM statuses s WHERE (s.cluster_id, s.local, s.kind, s.namespace, s.name)
                                                = (a.cluster_id, false, p.kind, p.namespace, p.name) LIMIT 1
               ) s ON s.revision_id = a.spec_id::text
               WHERE p.id = ANY($1)
           ), counted AS (
               -- The clusters in which all is well become one row here, so that they are never sorted.
               SELECT policy_id, state, is_current, is_delivered, phase, is_harmed, is_notable,
                      CASE WHEN is_notable THEN name END AS name, CASE WHEN is_notable THEN message END AS message,
                      count(*) AS clusters
               FROM found GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9
           )
           SELECT policy_id AS "policy_id!", state AS "state!: ClusterState", is_current AS "is_current!",
                  is_delivered AS "is_delivered!", phase AS "phase?", is_harmed AS "is_harmed!",
                  sum(clusters)::bigint AS "clusters!",
                  coalesce((array_agg(name ORDER BY name) FILTER (WHERE is_notable))[1:$3], '{}') AS "names!",
                  coalesce((array_agg(message ORDER BY name) FILTER (WHERE is_notable))[1:$3], '{}') AS "messages!"
           FROM counted GROUP BY 1, 2, 3, 4, 5, 6"#,
        policy_ids,
        healthy as _,
        most_named,
    )
    .fetch_all(executor)
    .await
}

pub struct NamedState {
    pub name: String,
    pub state: ClusterState,
}

/// Leaves out a name that no cluster has.
pub async fn cluster_states(executor: impl PgExecutor<'_>, names: &[String]) -> sqlx::Result<Vec<NamedState>> {
    query_with_cluster_state!(
        NamedState,
        r#"SELECT name AS "name!", "#
            + STATE
            + r#" AS "state!: ClusterState"
           FROM clusters LEFT JOIN connected_clusters live USING (id) WHERE name = ANY($1)"#,
        names,
    )
    .fetch_all(executor)
    .await
}
