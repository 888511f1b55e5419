//! The status that each agent last reported for each policy.

use serde::{Deserialize, Serialize};
use shipshape_crds::Kind;
use sqlx::{PgExecutor, QueryBuilder, types::Json};

use super::{
    columns::column,
    page::{Filter, push_any_of, push_equals},
};

/// A policy as an agent or a client names it. Its kind is text, because this hub may not know that kind.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyName {
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

/// An element of `statuses.upcoming`: an object that is soon due. This is a stored format.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct UpcomingObject {
    pub object: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub due_at: Option<jiff::Timestamp>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct StatusKey {
    pub cluster_id: i32,
    /// The policy was made in the cluster, and not by the hub.
    pub local: bool,
    #[serde(flatten)]
    pub policy: PolicyName,
}

/// A batch of these is passed as one JSON array, so each field is named after its column.
#[derive(PartialEq, Serialize)]
pub struct StatusRow {
    #[serde(flatten)]
    pub key: StatusKey,
    pub revision_id: String,
    pub phase: String,
    pub message: String,
    pub matched: u32,
    pub pending: u32,
    pub due: u32,
    pub harm: String,
    pub upcoming: Vec<UpcomingObject>,
    #[serde(rename = "roams")]
    pub is_cross_namespace: bool,
    pub dry_run: bool,
}

#[derive(sqlx::FromRow)]
pub struct ChangedStatus {
    pub local: bool,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub cluster: String,
    pub phase: String,
    pub message: String,
    pub matched: i64,
    pub pending: i64,
    /// The number of the hub's revision, or 0 if the hub has no revision with this id.
    pub revision: i32,
    pub upcoming: Json<Vec<UpcomingObject>>,
    pub revision_id: String,
}

/// Notes that these clusters' statuses come from their present sessions. Rows are locked in order of id.
pub async fn mark_reported(executor: impl PgExecutor<'_>, cluster_ids: &[i32]) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE clusters SET has_reported = true
         WHERE id IN (SELECT id FROM clusters WHERE id = ANY($1) ORDER BY id FOR NO KEY UPDATE)",
        cluster_ids
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// All of these clusters' statuses.
pub async fn of_clusters(executor: impl PgExecutor<'_>, cluster_ids: &[i32]) -> sqlx::Result<Vec<StatusRow>> {
    let rows = sqlx::query!(
        r#"SELECT cluster_id, local, kind, namespace, name, revision_id, phase, message, matched, pending, due, harm,
                  nullif(upcoming, '[]') AS "upcoming?: Json<Vec<UpcomingObject>>", roams, dry_run
           FROM statuses WHERE cluster_id = ANY($1)"#,
        cluster_ids
    )
    .fetch_all(executor)
    .await?;
    let statuses = rows.into_iter().map(|row| {
        let policy = PolicyName { kind: row.kind, namespace: row.namespace, name: row.name };
        StatusRow {
            key: StatusKey { cluster_id: row.cluster_id, local: row.local, policy },
            revision_id: row.revision_id,
            phase: row.phase,
            message: row.message,
            matched: row.matched as u32,
            pending: row.pending as u32,
            due: row.due as u32,
            harm: row.harm,
            upcoming: row.upcoming.unwrap_or_default().0,
            is_cross_namespace: row.roams,
            dry_run: row.dry_run,
        }
    });
    Ok(statuses.collect())
}

pub async fn delete(executor: impl PgExecutor<'_>, keys: &[StatusKey]) -> sqlx::Result<()> {
    sqlx::query!(
        "DELETE FROM statuses WHERE (cluster_id, local, kind, namespace, name) IN (
             SELECT * FROM unnest($1::integer[], $2::boolean[], $3::text[], $4::text[], $5::text[])
         )",
        &column(keys, |key| key.cluster_id),
        &column(keys, |key| key.local),
        column(keys, |key| &key.policy.kind) as _,
        column(keys, |key| &key.policy.namespace) as _,
        column(keys, |key| &key.policy.name) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// An unchanged status is not written, and one of a removed cluster is left out. Only a new revision, phase or message
/// moves `noted_at`, and so wakes a watch.
pub async fn upsert(executor: impl PgExecutor<'_>, statuses: &[StatusRow]) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO statuses AS s (cluster_id, local, kind, namespace, name,
                                    revision_id, phase, message, matched, pending, due, harm, upcoming, roams, dry_run)
         SELECT cluster_id, local, kind, namespace, name,
                revision_id, phase, message, matched, pending, due, harm, upcoming, roams, dry_run
         FROM jsonb_populate_recordset(NULL::statuses, $1) WHERE EXISTS (SELECT FROM clusters WHERE id = cluster_id)
         ON CONFLICT (cluster_id, local, kind, namespace, name) DO UPDATE
         SET roams = excluded.roams, dry_run = excluded.dry_run,
             phase_since = CASE WHEN s.phase = excluded.phase THEN s.phase_since ELSE now() END,
             (revision_id, phase, message, matched, pending, due, harm, upcoming, noted_at, noted_in) = (
                 SELECT excluded.revision_id, excluded.phase, excluded.message, excluded.matched, excluded.pending,
                        excluded.due, excluded.harm, excluded.upcoming,
                        CASE WHEN same THEN s.noted_at ELSE clock_timestamp() END,
                        CASE WHEN same THEN s.noted_in ELSE excluded.noted_in END
                 FROM (
                     SELECT (s.revision_id, s.phase, s.message)
                          = (excluded.revision_id, excluded.phase, excluded.message) AS same
                 ) compared
             )
         WHERE (s.revision_id, s.phase, s.message, s.matched, s.pending, s.due, s.harm, s.upcoming, s.roams, s.dry_run)
            <> (excluded.revision_id, excluded.phase, excluded.message, excluded.matched, excluded.pending, excluded.due,
                excluded.harm, excluded.upcoming, excluded.roams, excluded.dry_run)",
        Json(statuses) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// The statuses that changed between the filter's moments, in the order in which they did.
pub async fn changed(
    executor: impl PgExecutor<'_>,
    filter: Filter<'_>,
    kind: Option<Kind>,
) -> sqlx::Result<Vec<ChangedStatus>> {
    let mut query = QueryBuilder::new(
        "SELECT local, kind, namespace, s.name, c.name AS cluster, phase, message, matched, pending,
                coalesce(number, 0) AS revision, upcoming, revision_id
         FROM statuses s JOIN clusters c ON c.id = cluster_id
         LEFT JOIN (
             SELECT v.id::text AS revision_id, number FROM specs v JOIN revisions ON revisions.id = v.revision_id
         ) r USING (revision_id) WHERE true",
    );
    filter.push_between(&mut query);
    filter.push_search(&mut query, "s.name");
    filter.push_visible_policies(&mut query, "s.name");
    push_equals(&mut query, "kind", kind.map(Kind::as_str));
    push_equals(&mut query, "namespace", filter.namespace);
    push_equals(&mut query, "s.name", filter.name);
    push_any_of(&mut query, "c.name", filter.clusters);
    query.push(" ORDER BY noted_at");
    query.build_query_as().fetch_all(executor).await
}
