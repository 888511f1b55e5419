//! What clusters should have, and what they have accepted. Most statements serve many sessions at once.

use shipshape_crds::{Kind, budget::BudgetSpec};
use sqlx::{PgExecutor, types::Json};
use uuid::Uuid;

use super::{columns::column, policies::StoredKey};

/// A cluster, and what its session has read of it before.
#[derive(Clone, Copy)]
pub struct Reader {
    pub cluster_id: i32,
    /// The number of the generation that the session read last.
    pub known_generation: Option<i64>,
}

/// A cluster's newest generation.
pub struct CurrentGeneration {
    /// The index of its reader.
    pub index: i64,
    pub number: i64,
    pub id: Uuid,
    pub traceparent: String,
    /// If this is given, `revision_ids` covers only these policies, and the others are as the reader knows them.
    pub changed_policies: Option<Vec<i32>>,
    pub revision_ids: Vec<Uuid>,
}

/// Leaves out a cluster that needs adoption. This is one statement, so a generation and its revisions come from one
/// snapshot.
pub async fn current_generations(
    executor: impl PgExecutor<'_>,
    readers: &[Reader],
) -> sqlx::Result<Vec<CurrentGeneration>> {
    sqlx::query_as!(
        CurrentGeneration,
        r#"SELECT position - 1 AS "index!", g.number AS "number!", g.id AS "id!", g.traceparent AS "traceparent!",
                  changed AS "changed_policies?",
                  CASE WHEN changed IS NULL THEN ARRAY(SELECT spec_id FROM assignments WHERE cluster_id = c.id)
                       ELSE ARRAY(SELECT spec_id FROM assignments WHERE cluster_id = c.id AND policy_id = ANY(changed))
                  END AS "revision_ids!"
           FROM unnest($1::integer[], $2::bigint[]) WITH ORDINALITY AS reader (id, known, position)
           JOIN clusters c ON c.id = reader.id JOIN generations g ON (g.cluster_id, g.number) = (c.id, c.generation),
           LATERAL (SELECT CASE WHEN follows = known THEN changed_policies END AS changed) step
           WHERE NOT c.needs_adoption"#,
        &column(readers, |reader| reader.cluster_id),
        column(readers, |reader| reader.known_generation) as _,
    )
    .fetch_all(executor)
    .await
}

pub struct Revision {
    pub policy_id: i32,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub id: Uuid,
    pub number: i32,
    pub author: String,
    /// The document as JSON text.
    pub document: String,
    pub traceparent: String,
    pub keeps_holds: bool,
    /// The spec, if the revision is a FleetBudget's.
    pub budget: Option<Json<BudgetSpec>>,
}

/// An id may also be that of a variant, which is then returned as if it were a revision.
pub async fn revisions(executor: impl PgExecutor<'_>, ids: &[Uuid]) -> sqlx::Result<Vec<Revision>> {
    sqlx::query_as!(
        Revision,
        r#"SELECT p.kind AS "kind!", p.namespace AS "namespace!", p.name AS "name!", s.id AS "id!", r.number AS "number!",
                  r.author AS "author!", s.document::text AS "document!", r.traceparent AS "traceparent!",
                  r.keeps_holds AS "keeps_holds!", p.id AS "policy_id!",
                  CASE WHEN p.kind = $2 THEN s.document -> 'spec' END AS "budget?: Json<BudgetSpec>"
           FROM specs s JOIN revisions r ON r.id = s.revision_id JOIN policies p ON p.id = r.policy_id
           WHERE s.id = ANY($1)"#,
        ids,
        Kind::FleetBudget.as_str(),
    )
    .fetch_all(executor)
    .await
}

/// The workloads that a cluster had when they were deleted with `--cascade`.
pub async fn cascades(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<Vec<StoredKey>> {
    sqlx::query_as!(
        StoredKey,
        "SELECT kind, namespace, name FROM cascades JOIN policies ON id = policy_id WHERE cluster_id = $1",
        cluster_id
    )
    .fetch_all(executor)
    .await
}

/// An agent's word that it has stored a generation.
pub struct Acceptance<'a> {
    pub cluster_id: i32,
    pub generation_id: &'a str,
}

pub struct AcceptedGeneration {
    pub cluster_id: i32,
    pub age_seconds: f64,
}

/// Marks the generations as accepted, and ignores any that the database does not know.
///
/// An agent never again names an older generation, so those are deleted, and the offline rates that were set aside for
/// them are released. A locked assignment is skipped: it is about to get a newer generation, and to wait for it would
/// deadlock.
pub async fn accept(
    executor: impl PgExecutor<'_>,
    acceptances: &[Acceptance<'_>],
) -> sqlx::Result<Vec<AcceptedGeneration>> {
    let cluster_ids: Vec<i32> = acceptances.iter().map(|acceptance| acceptance.cluster_id).collect();
    let generation_ids: Vec<String> =
        acceptances.iter().map(|acceptance| super::name(acceptance.generation_id)).collect();
    sqlx::query_as!(
        AcceptedGeneration,
        r#"WITH known AS (
               SELECT g.* FROM unnest($1::integer[], $2::text[]) AS said (cluster_id, id)
               JOIN generations g ON g.cluster_id = said.cluster_id AND g.id::text = said.id
               JOIN clusters c ON c.id = g.cluster_id ORDER BY c.id FOR NO KEY UPDATE OF c
           ), accepted AS (
               UPDATE clusters SET accepted_generation = number, foreign_generation = NULL, foreign_offline = 0, adopted = false
               FROM known WHERE clusters.id = cluster_id RETURNING cluster_id, number, created_at
           ), released AS (
               UPDATE assignments a SET set_aside = offline FROM (
                   SELECT cluster_id, a.policy_id, offline
                   FROM assignments a JOIN revisions r ON r.id = revision_id JOIN accepted USING (cluster_id)
                   WHERE a.generation <= accepted.number AND set_aside > 0 AND set_aside > offline FOR UPDATE OF a SKIP LOCKED
               ) lowered WHERE (a.cluster_id, a.policy_id) = (lowered.cluster_id, lowered.policy_id)
           ), forgotten AS (
               DELETE FROM generations g USING accepted WHERE g.cluster_id = accepted.cluster_id AND g.number < accepted.number
           )
           SELECT cluster_id AS "cluster_id!", extract(epoch FROM now() - created_at)::float8 AS "age_seconds!" FROM accepted"#,
        &cluster_ids,
        &generation_ids,
    )
    .fetch_all(executor)
    .await
}
