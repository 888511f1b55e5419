//! The workloads and nodes that agents describe. Each description, called its facts, is JSON.

use sqlx::PgExecutor;

use super::columns::column;

/// A workload within a cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkloadKey {
    pub namespace: String,
    /// `Kind/name`.
    pub name: String,
}

pub struct WorkloadRow {
    pub namespace: String,
    pub name: String,
    pub facts: String,
    /// JSON.
    pub last_capacity: Option<String>,
    /// JSON.
    pub adoptions: Option<String>,
}

pub struct NodeRow {
    pub name: String,
    pub facts: String,
}

/// What an agent now says of one workload or node.
pub struct Update<Key> {
    pub key: Key,
    /// It is `None` if the object has gone.
    pub facts: Option<String>,
}

impl<Key> Update<Key> {
    /// The statements take empty facts to mean that the object has gone.
    fn facts_or_empty(&self) -> &str {
        self.facts.as_deref().unwrap_or_default()
    }
}

/// The cluster's workloads, without those that have gone.
pub async fn workload_keys(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<Vec<WorkloadKey>> {
    sqlx::query_as!(
        WorkloadKey,
        "SELECT namespace, name FROM workloads WHERE cluster_id = $1 AND gone_at IS NULL",
        cluster_id
    )
    .fetch_all(executor)
    .await
}

/// Returns the workloads that exist and have not gone. The offset keeps this a look-up of each key.
pub async fn find_workloads(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    keys: &[WorkloadKey],
) -> sqlx::Result<Vec<WorkloadRow>> {
    sqlx::query_as!(
        WorkloadRow,
        r#"SELECT w.namespace AS "namespace!", w.name AS "name!", facts AS "facts!", last_capacity, adoptions
           FROM unnest($2::text[], $3::text[]) AS t (namespace, name), LATERAL (
               SELECT * FROM workloads WHERE (cluster_id, namespace, name) = ($1, t.namespace, t.name) OFFSET 0
           ) w
           WHERE gone_at IS NULL"#,
        cluster_id,
        column(keys, |key| &key.namespace) as _,
        column(keys, |key| &key.name) as _,
    )
    .fetch_all(executor)
    .await
}

pub async fn node_names(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<Vec<String>> {
    sqlx::query_scalar!("SELECT name FROM nodes WHERE cluster_id = $1", cluster_id).fetch_all(executor).await
}

pub async fn nodes(executor: impl PgExecutor<'_>, cluster_id: i32) -> sqlx::Result<Vec<NodeRow>> {
    sqlx::query_as!(NodeRow, "SELECT name, facts FROM nodes WHERE cluster_id = $1", cluster_id)
        .fetch_all(executor)
        .await
}

/// Leaves out each update whose facts are stored already, if its workload's advice was made by `build`. An agent that
/// reconnects describes everything again, and nearly all of that is left out.
pub async fn without_repeats(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    updates: Vec<Update<WorkloadKey>>,
    build: i64,
) -> sqlx::Result<Vec<Update<WorkloadKey>>> {
    let are_repeats = sqlx::query_scalar!(
        r#"SELECT coalesce((
               SELECT (w.facts, advised_by) = (t.facts, $5) FROM workloads w
               WHERE (cluster_id, w.namespace, w.name) = ($1, t.namespace, t.name)
           ), false) AS "is_repeat!"
           FROM unnest($2::text[], $3::text[], $4::text[]) WITH ORDINALITY AS t (namespace, name, facts, position)
           ORDER BY position"#,
        cluster_id,
        column(&updates, |update| &update.key.namespace) as _,
        column(&updates, |update| &update.key.name) as _,
        column(&updates, Update::facts_or_empty) as _,
        build,
    )
    .fetch_all(executor)
    .await?;
    Ok(updates.into_iter().zip(are_repeats).filter(|(_, is_repeat)| !is_repeat).map(|(update, _)| update).collect())
}

pub async fn update_workloads(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    updates: &[Update<WorkloadKey>],
) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH news AS (
             SELECT * FROM unnest($2::text[], $3::text[], $4::text[]) AS t (namespace, name, facts)
         ), gone AS (
             UPDATE workloads w
             SET facts = '', advice = '', gone_at = now(), serial = nextval('advice_serials'),
                 depends_on_nodes = false, ages_at = NULL
             FROM news WHERE (cluster_id, w.namespace, w.name) = ($1, news.namespace, news.name) AND news.facts = ''
         )
         INSERT INTO workloads AS w (cluster_id, namespace, name, facts) SELECT $1, * FROM news WHERE facts <> ''
         ON CONFLICT (cluster_id, namespace, name) DO UPDATE SET facts = excluded.facts, gone_at = NULL
         WHERE w.facts <> excluded.facts",
        cluster_id,
        column(updates, |update| &update.key.namespace) as _,
        column(updates, |update| &update.key.name) as _,
        column(updates, Update::facts_or_empty) as _,
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Each update's key is a node's name. Returns the workloads whose advice depends on a node that has changed.
pub async fn update_nodes(
    executor: impl PgExecutor<'_>,
    cluster_id: i32,
    updates: &[Update<String>],
) -> sqlx::Result<Vec<WorkloadKey>> {
    sqlx::query_as!(
        WorkloadKey,
        "WITH news AS (
             SELECT * FROM unnest($2::text[], $3::text[]) AS t (name, facts)
             WHERE NOT EXISTS (SELECT FROM nodes n WHERE (cluster_id, n.name, n.facts) = ($1, t.name, t.facts))
         ), gone AS (
             DELETE FROM nodes WHERE cluster_id = $1 AND name IN (SELECT name FROM news WHERE facts = '')
         ), kept AS (
             INSERT INTO nodes SELECT $1, * FROM news WHERE facts <> ''
             ON CONFLICT (cluster_id, name) DO UPDATE SET facts = excluded.facts
         )
         SELECT namespace, name FROM workloads WHERE cluster_id = $1 AND depends_on_nodes AND EXISTS (TABLE news)
           AND (decisive_nodes IS NULL OR decisive_nodes ?| ARRAY(SELECT name FROM news))",
        cluster_id,
        column(updates, |update| &update.key) as _,
        column(updates, Update::facts_or_empty) as _,
    )
    .fetch_all(executor)
    .await
}
