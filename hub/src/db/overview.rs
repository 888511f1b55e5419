//! The counts and the troubles that the overview shows.

use std::time::Duration;

use shipshape_core::rollout::Progress;
use sqlx::{PgExecutor, types::Json};

use super::{
    clusters::{ClusterState, query_with_cluster_state},
    policies::StoredKey,
};

/// The clusters and namespaces that a query covers. `None` means all of them.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub clusters: Option<&'a [String]>,
    pub namespaces: Option<&'a [String]>,
}

/// A cluster counts once under its state. A halted cluster counts again under one of the last two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, sqlx::Type)]
#[sqlx(type_name = "text")]
pub enum Condition {
    NotEnrolled,
    Disconnected,
    NeedsUpgrade,
    NeedsAdoption,
    Syncing,
    Ready,
    Halted,
    HaltUnconfirmed,
}

impl Condition {
    pub fn state(self) -> Option<ClusterState> {
        match self {
            Self::NotEnrolled => Some(ClusterState::NotEnrolled),
            Self::Disconnected => Some(ClusterState::Disconnected),
            Self::NeedsUpgrade => Some(ClusterState::NeedsUpgrade),
            Self::NeedsAdoption => Some(ClusterState::NeedsAdoption),
            Self::Syncing => Some(ClusterState::Syncing),
            Self::Ready => Some(ClusterState::Ready),
            Self::Halted | Self::HaltUnconfirmed => None,
        }
    }
}

pub struct ClusterCount {
    pub condition: Condition,
    pub clusters: i64,
    /// The first of those clusters by name.
    pub first_cluster: String,
}

pub async fn cluster_counts(executor: impl PgExecutor<'_>, scope: Scope<'_>) -> sqlx::Result<Vec<ClusterCount>> {
    query_with_cluster_state!(
        ClusterCount,
        r#"SELECT state AS "condition!: Condition", count(*) AS "clusters!", min(name) AS "first_cluster!"
           FROM clusters LEFT JOIN connected_clusters live USING (id), unnest(ARRAY["#
            + STATE
            + ",
               CASE WHEN NOT halted THEN NULL WHEN halt_confirmed = halt_serial THEN 'Halted' ELSE 'HaltUnconfirmed' END
           ]) AS state
           WHERE state IS NOT NULL AND ($1::text[] IS NULL OR name = ANY($1)) GROUP BY 1",
        scope.clusters,
    )
    .fetch_all(executor)
    .await
}

pub struct HourlyActivity {
    pub hour_micros: i64,
    pub deletions: i64,
    pub pod_changes: i64,
}

/// Counts the actions of each hour in the last `period`. The stored counts are for the fleet and for whole clusters, so a
/// scope with namespaces is counted from the actions themselves.
pub async fn activity(
    executor: impl PgExecutor<'_>,
    scope: Scope<'_>,
    period: Duration,
) -> sqlx::Result<Vec<HourlyActivity>> {
    sqlx::query_as!(
        HourlyActivity,
        r#"SELECT micros(hour) AS "hour_micros!", coalesce(sum(count) FILTER (WHERE lane = 1), 0)::bigint AS "deletions!",
                  coalesce(sum(count) FILTER (WHERE lane = 2), 0)::bigint AS "pod_changes!"
           FROM (
               SELECT hour, lane, count FROM action_by_hour WHERE $1::text[] IS NULL AND $3::text[] IS NULL
               UNION ALL SELECT hour, lane, count FROM action_counts
               WHERE $1 IS NOT NULL AND $3 IS NULL AND cluster = ANY($1)
               UNION ALL SELECT date_trunc('hour', at, 'UTC'), lane, 1 FROM actions
               WHERE $3 IS NOT NULL AND namespace = ANY($3) AND lane IN (1, 2) AND at > now() - $2::interval
                 AND confirmed AND NOT dry_run AND ($1 IS NULL OR cluster = ANY($1))
           ) counts WHERE hour > now() - $2 GROUP BY hour HAVING sum(count) > 0 ORDER BY hour"#,
        scope.clusters,
        period as _,
        scope.namespaces,
    )
    .fetch_all(executor)
    .await
}

/// The phases in which a policy needs a person.
#[derive(Clone, Copy, Debug, PartialEq, Eq, sqlx::Type)]
#[sqlx(type_name = "text")]
pub enum FailingPhase {
    Error,
    Rejected,
    Conflict,
    Held,
}

pub struct FailingPolicy {
    pub phase: FailingPhase,
    pub key: StoredKey,
    /// Whether the policy was made with kubectl.
    pub is_local: bool,
    /// How many clusters report this phase.
    pub clusters: i64,
    /// The first of those clusters by name.
    pub first_cluster: String,
    /// What that cluster says.
    pub message: String,
}

/// The policies that fail in the most clusters come first.
pub async fn failing_policies(
    executor: impl PgExecutor<'_>,
    scope: Scope<'_>,
    limit: i64,
) -> sqlx::Result<Vec<FailingPolicy>> {
    let rows = sqlx::query!(
        r#"SELECT phase AS "phase: FailingPhase", kind, namespace, s.name, local, count(*) AS "clusters!",
                  min(ARRAY[c.name, message]) AS "first!: [String; 2]"
           FROM statuses s JOIN clusters c ON c.id = cluster_id
           WHERE phase IN ('Error', 'Rejected', 'Conflict', 'Held') AND ($1::text[] IS NULL OR c.name = ANY($1))
             AND ($3::text[] IS NULL OR is_shown($3, kind, namespace, s.name))
           GROUP BY 1, 2, 3, 4, 5 ORDER BY 6 DESC, 2, 3, 4 LIMIT $2"#,
        scope.clusters,
        limit,
        scope.namespaces,
    )
    .fetch_all(executor)
    .await?;
    let policies = rows.into_iter().map(|row| {
        let key = StoredKey { kind: row.kind, namespace: row.namespace, name: row.name };
        let [first_cluster, message] = row.first;
        FailingPolicy { phase: row.phase, key, is_local: row.local, clusters: row.clusters, first_cluster, message }
    });
    Ok(policies.collect())
}

/// A rollout that has stopped or failed.
pub struct StuckRollout {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub progress: Json<Progress>,
    pub selector: String,
}

pub async fn stuck_rollouts(
    executor: impl PgExecutor<'_>,
    scope: Scope<'_>,
    limit: i64,
) -> sqlx::Result<Vec<StuckRollout>> {
    sqlx::query_as!(
        StuckRollout,
        r#"SELECT kind, namespace, name, progress AS "progress: Json<Progress>", selector
           FROM policies p JOIN revisions r ON r.id = p.revision_id
           WHERE progress ->> 'state' IN ('Stopped', 'Failed') AND ($1::text[] IS NULL OR EXISTS (
               SELECT FROM assignments JOIN clusters c ON c.id = cluster_id WHERE policy_id = p.id AND c.name = ANY($1)
           )) AND ($3::text[] IS NULL OR is_shown($3, kind, namespace, name)) ORDER BY 1, 2, 3 LIMIT $2"#,
        scope.clusters,
        limit,
        scope.namespaces,
    )
    .fetch_all(executor)
    .await
}
