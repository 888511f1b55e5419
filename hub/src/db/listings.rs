//! Reads policies and budgets for their listings, with their status in each cluster.

use serde::Deserialize;
use shipshape_core::rollout::Progress;
use shipshape_crds::{Kind, budget::BudgetSpec};
use sqlx::{PgExecutor, types::Json};

use super::{
    columns::column,
    page::{Filter, Window},
    statuses::{PolicyName, UpcomingObject},
};

/// Policies and budgets share their tables, and are listed apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listing {
    Policies,
    Budgets,
}

/// The sort key of both listings. A hub policy comes before a local one of the same name.
#[derive(Default)]
pub struct ListingKey {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub is_local: bool,
}

/// A policy or a budget, at its current revision.
pub struct PolicyRow {
    /// A local policy has none. It has revision 0, and no selector, set or progress.
    pub id: Option<i32>,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub revision: i32,
    pub selector: String,
    pub set_name: String,
    pub progress: Option<Json<Progress>>,
    /// It is only read for [`Listing::Budgets`].
    pub budget: Option<Json<BudgetSpec>>,
    /// This is `None` unless it is synced from a management cluster.
    pub owner: Option<Json<ListedOwner>>,
}

#[derive(Deserialize)]
pub struct ListedOwner {
    pub kind: String,
    pub name: String,
    pub location: String,
}

impl PolicyRow {
    pub fn is_local(&self) -> bool {
        self.id.is_none()
    }
}

/// One policy in one cluster. The optional fields are the agent's status, and are `None` until it has reported one.
pub struct PlacementRow {
    /// The policy's index in the list that was asked about.
    pub policy_index: i64,
    pub cluster: String,
    pub connected: bool,
    pub needs_adoption: bool,
    /// The agent has accepted a generation that has this revision.
    pub delivered: bool,
    pub revision: i32,
    pub phase: Option<String>,
    pub message: Option<String>,
    pub matched: Option<i64>,
    pub pending: Option<i64>,
    pub spec_id: Option<String>,
    pub upcoming: Option<Json<Vec<UpcomingObject>>>,
}

/// The clusters in which one policy has one phase.
pub struct PhaseCountRow {
    /// The policy's index in the list that was asked about.
    pub policy_index: i64,
    pub phase: String,
    pub clusters: i64,
    pub matched: i64,
    pub pending: i64,
}

/// What one cluster has just done, and what is due there.
pub struct ActivityRow {
    pub cluster: String,
    pub deletions_last_minute: i64,
    pub deletions_waiting: i64,
    pub pod_changes_last_minute: i64,
    pub pod_changes_waiting: i64,
    pub is_halted: bool,
    /// Whether a policy there says that a freeze or a window stops it.
    pub is_frozen: bool,
}

/// Lists the hub's policies or budgets, and the local ones that agents have reported.
pub async fn list(
    executor: impl PgExecutor<'_>,
    listing: Listing,
    filter: Filter<'_>,
    kind: Option<Kind>,
    window: Window<ListingKey>,
) -> sqlx::Result<Vec<PolicyRow>> {
    let after = window.after.unwrap_or_default();
    sqlx::query_as!(
        PolicyRow,
        r#"WITH chosen AS (SELECT id FROM clusters WHERE $1::text[] IS NULL OR name = ANY($1))
           SELECT id AS "id?", kind AS "kind!", namespace AS "namespace!", name AS "name!", revision AS "revision!",
                  selector AS "selector!", set_name AS "set_name!", progress AS "progress?: Json<Progress>",
                  budget AS "budget?: Json<BudgetSpec>",
                  (SELECT to_jsonb(o) FROM owners o WHERE o.policy_id = heads.id) AS "owner?: Json<ListedOwner>"
           FROM (
               SELECT p.id, kind, namespace, name, r.number AS revision, r.selector, set_name, progress,
                      CASE WHEN $3 THEN r.document -> 'spec' END AS budget
               FROM policies p JOIN revisions r ON r.id = p.revision_id
               WHERE $1 IS NULL
                  OR EXISTS (SELECT FROM assignments WHERE policy_id = p.id AND cluster_id IN (TABLE chosen))
               UNION ALL
               SELECT DISTINCT NULL::integer, kind, namespace, name, 0, '', '', NULL::jsonb, NULL::jsonb
               FROM statuses WHERE local AND cluster_id IN (TABLE chosen)
           ) heads
           WHERE (kind = $2) = $3 AND (kind, namespace, name, id IS NULL) > ($4, $5, $6, $7)
             AND coalesce(namespace = $9, true) AND coalesce(name = $10, true) AND coalesce(kind = $11, true)
             AND coalesce(strpos(namespace || '/' || name, $12) > 0, true)
             AND ($13::text[] IS NULL OR is_shown($13, kind, namespace, name))
           ORDER BY kind, namespace, name, id IS NULL LIMIT $8"#,
        filter.clusters,
        Kind::FleetBudget.as_str(),
        listing == Listing::Budgets,
        after.kind,
        after.namespace,
        after.name,
        after.is_local,
        window.limit,
        filter.namespace,
        filter.name,
        kind.map(Kind::as_str),
        filter.search,
        filter.visible_namespaces,
    )
    .fetch_all(executor)
    .await
}

/// Returns those of `names` that the hub has, and that a token confined to `visible_namespaces` may see.
pub async fn find(
    executor: impl PgExecutor<'_>,
    names: &[PolicyName],
    visible_namespaces: Option<&[String]>,
) -> sqlx::Result<Vec<PolicyRow>> {
    sqlx::query_as!(
        PolicyRow,
        r#"SELECT p.id AS "id?", kind, namespace, name, r.number AS revision, r.selector, set_name,
                  progress AS "progress?: Json<Progress>", NULL::jsonb AS "budget?: Json<BudgetSpec>",
                  (SELECT to_jsonb(o) FROM owners o WHERE o.policy_id = p.id) AS "owner?: Json<ListedOwner>"
           FROM policies p JOIN revisions r ON r.id = p.revision_id
           WHERE (kind, namespace, name) IN (SELECT * FROM unnest($1::text[], $2::text[], $3::text[]))
             AND ($4::text[] IS NULL OR is_shown($4, kind, namespace, name)) ORDER BY kind, namespace, name"#,
        column(names, |policy| &policy.kind) as _,
        column(names, |policy| &policy.namespace) as _,
        column(names, |policy| &policy.name) as _,
        visible_namespaces,
    )
    .fetch_all(executor)
    .await
}

/// Lists the clusters of each policy, by name. A hub policy's status counts only if it is about the revision that the
/// cluster should have.
pub async fn placements(
    executor: impl PgExecutor<'_>,
    policies: &[PolicyRow],
    clusters: Option<&[String]>,
) -> sqlx::Result<Vec<PlacementRow>> {
    sqlx::query_as!(
        PlacementRow,
        r#"WITH head AS (
               SELECT * FROM unnest($1::integer[], $2::text[], $3::text[], $4::text[])
               WITH ORDINALITY AS h (id, kind, namespace, name, position)
           ), found AS (
               SELECT position, a.cluster_id, a.generation, r.number AS revision, phase, message, matched, pending,
                      upcoming, s.revision_id AS spec_id
               FROM head h JOIN assignments a ON a.policy_id = h.id JOIN revisions r ON r.id = a.revision_id
               -- With a plain join, PostgreSQL may read all of a cluster's statuses for each policy.
               LEFT JOIN LATERAL (
                   SELECT * FROM statuses s WHERE (s.cluster_id, s.local, s.kind, s.namespace, s.name)
                                                = (a.cluster_id, false, h.kind, h.namespace, h.name) LIMIT 1
               ) s ON s.revision_id = a.spec_id::text
               UNION ALL
               SELECT position, cluster_id, 0, 0, phase, message, matched, pending, upcoming, revision_id
               FROM head JOIN statuses USING (kind, namespace, name) WHERE local AND id IS NULL
           )
           SELECT position - 1 AS "policy_index!", c.name AS "cluster!",
                  c.id IN (TABLE connected_clusters) AS "connected!", needs_adoption AS "needs_adoption!",
                  c.accepted_generation >= found.generation AS "delivered!", revision AS "revision!",
                  phase AS "phase?", message AS "message?", matched AS "matched?", pending AS "pending?",
                  spec_id AS "spec_id?", upcoming AS "upcoming?: Json<Vec<UpcomingObject>>"
           FROM found JOIN clusters c ON c.id = cluster_id
           WHERE $5::text[] IS NULL OR c.name = ANY($5) ORDER BY c.name"#,
        column(policies, |policy| policy.id) as _,
        column(policies, |policy| &policy.kind) as _,
        column(policies, |policy| &policy.namespace) as _,
        column(policies, |policy| &policy.name) as _,
        clusters,
    )
    .fetch_all(executor)
    .await
}

pub async fn count_phases(
    executor: impl PgExecutor<'_>,
    policies: &[PolicyRow],
    clusters: Option<&[String]>,
) -> sqlx::Result<Vec<PhaseCountRow>> {
    sqlx::query_as!(
        PhaseCountRow,
        r#"SELECT position - 1 AS "policy_index!", phase AS "phase!", count(*) AS "clusters!",
                  sum(matched)::bigint AS "matched!", sum(pending)::bigint AS "pending!"
           FROM unnest($1::text[], $2::text[], $3::text[], $4::boolean[])
                WITH ORDINALITY AS h (kind, namespace, name, is_local, position)
           JOIN statuses USING (kind, namespace, name)
           WHERE local = is_local
             AND ($5::text[] IS NULL OR cluster_id IN (SELECT id FROM clusters WHERE name = ANY($5)))
           GROUP BY 1, 2 ORDER BY 1, 2"#,
        column(policies, |policy| &policy.kind) as _,
        column(policies, |policy| &policy.namespace) as _,
        column(policies, |policy| &policy.name) as _,
        &column(policies, PolicyRow::is_local),
        clusters,
    )
    .fetch_all(executor)
    .await
}

/// Returns a row for every cluster. It counts only what a token confined to `visible_namespaces` may see.
/// A pod policy is Frozen only if the freeze holds up all of its pending pods, so those count as waiting.
pub async fn activity(
    executor: impl PgExecutor<'_>,
    visible_namespaces: Option<&[String]>,
) -> sqlx::Result<Vec<ActivityRow>> {
    let deleting_kinds = [Kind::GarbageCollectionPolicy, Kind::ClusterGarbageCollectionPolicy].map(Kind::as_str);
    sqlx::query_as!(
        ActivityRow,
        r#"SELECT name AS "cluster!",
                  coalesce(deleted, 0) AS "deletions_last_minute!", coalesce(deletions, 0)::bigint AS "deletions_waiting!",
                  coalesce(changed, 0) AS "pod_changes_last_minute!", coalesce(changes, 0)::bigint AS "pod_changes_waiting!",
                  halted AS "is_halted!", coalesce(is_frozen, false) AS "is_frozen!"
           FROM clusters c
           LEFT JOIN (
               SELECT cluster AS name, count(*) FILTER (WHERE lane = 1) AS deleted,
                      count(*) FILTER (WHERE lane = 2) AS changed
               FROM actions WHERE lane IN (1, 2) AND at > now() - interval '1 minute' AND NOT dry_run
                 AND ($2::text[] IS NULL OR namespace = ANY($2)) GROUP BY cluster
           ) done USING (name)
           LEFT JOIN (
               SELECT cluster_id AS id, sum(due) FILTER (WHERE kind = ANY($1)) AS deletions,
                      sum(CASE phase WHEN 'Frozen' THEN pending ELSE due END) FILTER (WHERE kind <> ALL($1)) AS changes,
                      bool_or(phase = 'Frozen') AS is_frozen
               FROM statuses s
               WHERE (due <> 0 OR phase = 'Frozen') AND ($2 IS NULL OR is_shown($2, kind, namespace, s.name)) GROUP BY 1
           ) waiting USING (id)"#,
        deleting_kinds as _,
        visible_namespaces,
    )
    .fetch_all(executor)
    .await
}
