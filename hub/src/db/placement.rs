//! Which revision of each policy each cluster should have, and the generations that count changes to that.

use std::collections::BTreeMap;

use serde::Deserialize;
use shipshape_core::{
    placement::{Policy, Revision},
    rollout::Progress,
};
use shipshape_crds::{marks, selector::Labels, staging::Staging};
use sqlx::{PgExecutor, types::Json};
use uuid::Uuid;

use super::{PgConnection, selector, stored};

/// What a transaction changed, and so what has to be placed again.
#[derive(Clone, Copy)]
pub enum Changed<'a> {
    Policies(&'a [i32]),
    Cluster(i32),
}

impl<'a> Changed<'a> {
    pub fn policy_ids(self) -> Option<&'a [i32]> {
        match self {
            Self::Policies(ids) => Some(ids),
            Self::Cluster(_) => None,
        }
    }

    pub fn cluster_id(self) -> Option<i32> {
        match self {
            Self::Policies(_) => None,
            Self::Cluster(id) => Some(id),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AssignmentKey {
    pub cluster_id: i32,
    pub policy_id: i32,
}

/// What one cluster has of one policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub revision_id: Uuid,
    /// This is `None` if the revision has no overrides.
    pub variant_id: Option<Uuid>,
}

impl Assignment {
    /// The id by which the agent knows it.
    pub fn spec_id(self) -> Uuid {
        self.variant_id.unwrap_or(self.revision_id)
    }
}

pub type Assignments = BTreeMap<AssignmentKey, Assignment>;

/// Takes the next generation's number. This locks the fleet's one row, so generations become visible in order.
pub async fn next_generation(tx: &mut PgConnection) -> sqlx::Result<i64> {
    sqlx::query_scalar!("UPDATE fleet SET generation = generation + 1 RETURNING generation").fetch_one(tx).await
}

/// The assignments of the policies or the cluster that changed.
pub async fn assignments(executor: impl PgExecutor<'_>, changed: Changed<'_>) -> sqlx::Result<Assignments> {
    let rows = sqlx::query!(
        "SELECT cluster_id, policy_id, revision_id, variant_id FROM assignments
         WHERE policy_id = ANY($1) OR cluster_id = $2",
        changed.policy_ids(),
        changed.cluster_id(),
    )
    .fetch_all(executor)
    .await?;
    let assignments = rows.into_iter().map(|row| {
        let key = AssignmentKey { cluster_id: row.cluster_id, policy_id: row.policy_id };
        (key, Assignment { revision_id: row.revision_id, variant_id: row.variant_id })
    });
    Ok(assignments.collect())
}

pub async fn unassign(executor: impl PgExecutor<'_>, keys: &[AssignmentKey]) -> sqlx::Result<()> {
    let cluster_ids: Vec<i32> = keys.iter().map(|key| key.cluster_id).collect();
    let policy_ids: Vec<i32> = keys.iter().map(|key| key.policy_id).collect();
    sqlx::query!(
        "DELETE FROM assignments WHERE (cluster_id, policy_id) IN (SELECT * FROM unnest($1::integer[], $2::integer[]))",
        &cluster_ids,
        &policy_ids,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Stores assignments as of `generation`. What a budget sets aside for a cluster only rises here, because the agent may
/// go by the earlier offline rate until it accepts that generation.
pub async fn assign(
    executor: impl PgExecutor<'_>,
    assignments: &[(AssignmentKey, Assignment)],
    generation: i64,
) -> sqlx::Result<()> {
    let cluster_ids: Vec<i32> = assignments.iter().map(|(key, _)| key.cluster_id).collect();
    let policy_ids: Vec<i32> = assignments.iter().map(|(key, _)| key.policy_id).collect();
    let revision_ids: Vec<Uuid> = assignments.iter().map(|(_, assignment)| assignment.revision_id).collect();
    let variant_ids: Vec<Option<Uuid>> = assignments.iter().map(|(_, assignment)| assignment.variant_id).collect();
    sqlx::query!(
        "INSERT INTO assignments AS a (cluster_id, policy_id, revision_id, variant_id, generation, set_aside)
         SELECT new.*, $4::bigint, r.offline
         FROM unnest($1::integer[], $2::integer[], $3::uuid[], $5::uuid[]) AS new (cluster, policy, id, variant)
         JOIN revisions r USING (id)
         ON CONFLICT (cluster_id, policy_id) DO UPDATE
         SET revision_id = excluded.revision_id, variant_id = excluded.variant_id, generation = $4,
             set_aside = greatest(a.set_aside, excluded.set_aside)",
        &cluster_ids,
        &policy_ids,
        &revision_ids,
        generation,
        variant_ids as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Registers a cluster if it is new, and returns its id. The labels wait in `pending_labels` for [`store_labels`], so the
/// row of a known cluster is not locked. The transaction must hold the fleet's lock.
pub async fn stage_labels(tx: &mut PgConnection, name: &str, labels: &Labels) -> sqlx::Result<i32> {
    sqlx::query_scalar!(
        "WITH known AS (
             SELECT id FROM clusters WHERE name = $1
         ), added AS (
             INSERT INTO clusters (name, labels) SELECT $1, $2::jsonb WHERE NOT EXISTS (TABLE known) RETURNING id
         )
         INSERT INTO pending_labels SELECT id, $2, false FROM known UNION ALL SELECT id, $2, true FROM added
         ON CONFLICT (cluster_id) DO UPDATE SET labels = excluded.labels RETURNING cluster_id",
        name,
        Json(labels) as _,
    )
    .fetch_one(tx)
    .await
}

/// A cluster's labels at the start of a transaction, and at its end.
pub struct NewLabels {
    pub cluster_id: i32,
    pub name: String,
    /// This is `None` if the transaction registered the cluster.
    pub before: Option<Json<Labels>>,
    pub after: Json<Labels>,
}

/// Moves the pending labels to their clusters' rows, which must be locked already.
pub async fn store_labels(tx: &mut PgConnection) -> sqlx::Result<Vec<NewLabels>> {
    sqlx::query_as!(
        NewLabels,
        r#"WITH pending AS (DELETE FROM pending_labels RETURNING *)
           UPDATE clusters c SET labels = pending.labels FROM pending JOIN clusters earlier ON earlier.id = cluster_id
           WHERE c.id = cluster_id
           RETURNING c.id AS "cluster_id!", c.name AS "name!", c.labels AS "after!: Json<Labels>",
                     CASE WHEN NOT is_new_cluster THEN earlier.labels END AS "before?: Json<Labels>""#
    )
    .fetch_all(tx)
    .await
}

/// Deletes the bulk of what a cluster's removal would cascade to. That can take seconds, and once the cluster's own row is
/// locked, a halt would have to wait for it.
pub async fn delete_usage_of(tx: &mut PgConnection, cluster: &str) -> sqlx::Result<()> {
    sqlx::query!("DELETE FROM series WHERE cluster_id = (SELECT id FROM clusters WHERE name = $1)", cluster)
        .execute(tx)
        .await?;
    Ok(())
}

pub async fn lock_cluster(tx: &mut PgConnection, cluster_id: i32) -> sqlx::Result<()> {
    sqlx::query!("SELECT FROM clusters WHERE id = $1 FOR NO KEY UPDATE", cluster_id).execute(tx).await?;
    Ok(())
}

pub struct NewGeneration<'a> {
    pub number: i64,
    pub id: Uuid,
    pub traceparent: &'a str,
    /// The ids of the only policies whose assignments have changed, if they are few.
    pub changed_policies: Option<&'a [i32]>,
}

/// Moves these clusters to a new generation. Their rows are locked in order of id, as a halt locks them.
pub async fn advance_clusters(
    executor: impl PgExecutor<'_>,
    cluster_ids: &[i32],
    generation: NewGeneration<'_>,
) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH locked AS (
             SELECT id, generation FROM clusters WHERE id = ANY($1) ORDER BY id FOR NO KEY UPDATE
         ), moved AS (
             UPDATE clusters c SET generation = $2 FROM locked WHERE c.id = locked.id RETURNING locked.*
         ), made AS (
             INSERT INTO past_generations SELECT $4::uuid, $2 WHERE EXISTS (TABLE moved)
         )
         INSERT INTO generations (cluster_id, number, traceparent, id, follows, changed_policies)
         SELECT id, $2, $3::text, $4, generation, $5::integer[] FROM moved",
        cluster_ids,
        generation.number,
        generation.traceparent,
        generation.id,
        generation.changed_policies,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// The query gives each of these as a JSON array, so the order of the fields matters.
#[derive(Deserialize)]
struct EarlierRevision {
    id: Uuid,
    selector: String,
}

struct PolicyRow {
    id: i32,
    revision_id: Uuid,
    selector: String,
    /// A FleetPolicy is stored with no annotations, so the query makes them from its waves and its soak.
    annotations: Json<Labels>,
    progress: Json<Progress>,
    stable_id: Option<Uuid>,
    earlier: Json<Vec<EarlierRevision>>,
}

/// A policy, with what it takes to place it.
pub struct StoredPolicy {
    pub id: i32,
    pub policy: Policy<Uuid>,
}

impl PolicyRow {
    fn parse(self) -> sqlx::Result<StoredPolicy> {
        let current = Revision { id: self.revision_id, selector: selector(&self.selector)? };
        let staging = stored(Staging::read(&self.annotations))?;
        let mut earlier = vec![];
        for revision in self.earlier.0 {
            earlier.push(Revision { id: revision.id, selector: selector(&revision.selector)? });
        }
        let policy = Policy { current, staging, progress: self.progress.0, stable: self.stable_id, earlier };
        Ok(StoredPolicy { id: self.id, policy })
    }
}

/// Every policy that has not been deleted, or only those among `only_ids`.
pub async fn policies(executor: impl PgExecutor<'_>, only_ids: Option<&[i32]>) -> sqlx::Result<Vec<StoredPolicy>> {
    let rows = sqlx::query_as!(
        PolicyRow,
        r#"SELECT p.id AS "id!", r.id AS "revision_id!", r.selector AS "selector!",
                  coalesce(r.document #> '{metadata,annotations}', jsonb_strip_nulls(jsonb_build_object(
                      $2::text, r.document #> '{spec,waves}', $3::text, r.document #> '{spec,soak}'
                  ))) AS "annotations!: Json<Labels>",
                  r.progress AS "progress!: Json<Progress>", stable.id AS "stable_id?", (
                      SELECT coalesce(json_agg(json_build_array(id, selector)), '[]') FROM revisions earlier
                      WHERE r.progress ->> 'state' <> 'Complete' AND earlier.policy_id = p.id
                        AND (id = stable.id OR id IN (SELECT revision_id FROM assignments WHERE policy_id = p.id))
                  ) AS "earlier!: Json<Vec<EarlierRevision>>"
           FROM policies p JOIN revisions r ON r.id = p.revision_id LEFT JOIN LATERAL (
               SELECT id FROM revisions WHERE policy_id = p.id AND number >= p.first AND progress ->> 'state' = 'Complete'
               ORDER BY number DESC LIMIT 1
           ) stable ON true
           WHERE $1::integer[] IS NULL OR p.id = ANY($1)"#,
        only_ids,
        marks::WAVES,
        marks::SOAK,
    )
    .fetch_all(executor)
    .await?;
    rows.into_iter().map(PolicyRow::parse).collect()
}
