//! Reads the history of deletions and pod changes.

use serde::{Deserialize, Serialize};
use shipshape_core::permits::Lane;
use shipshape_crds::selector::Labels;
use sqlx::{PgExecutor, Postgres, QueryBuilder, types::Json};
use uuid::Uuid;

use super::{
    page::{
        Filter, GroupBy, HistoryKey, Window, contains_pattern, finish_history, push_any_of, push_any_of_in_order,
        push_equals, searched_text,
    },
    sums::Tier,
};

const SECONDS_IN_A_DAY: f64 = 86_400.0;

/// An element of `actions.changes`. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ResourceChange {
    pub container: String,
    pub field: String,
    pub before: String,
    pub after: String,
}

/// An element of `actions.contents` and of `actions.first_contents`. This is a stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Content {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub archived: bool,
}

#[derive(sqlx::FromRow)]
pub struct ActionRow {
    pub id: Uuid,
    /// When the intent was journalled, in Unix microseconds.
    pub micros: i64,
    pub cluster: String,
    pub confirmed: bool,
    pub dry_run: bool,
    pub policy_kind: String,
    pub policy: String,
    pub policy_revision: i64,
    pub author: String,
    pub reason: String,
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub changes: Option<Json<Vec<ResourceChange>>>,
    pub way: String,
    pub workload: Option<String>,
    pub purpose: Option<String>,
    /// The deleted object's manifest is still stored.
    pub restorable: bool,
    pub trace_id: String,
    pub apply_trace_id: String,
    pub labels: Option<Json<Labels>>,
    pub content_count: Option<i64>,
    pub first_contents: Option<Json<Vec<Content>>>,
    /// Unix microseconds.
    pub restored_at: Option<i64>,
    pub restored_by: Option<String>,
    pub partly_restored: bool,
    pub unchecked_kinds: Option<i64>,
}

#[derive(sqlx::FromRow)]
pub struct DeletionCount {
    /// The group's name.
    pub name: String,
    pub deletions: i64,
    pub dry_runs: i64,
}

/// The records that a query is to read.
#[derive(Clone)]
pub struct Selection<'a> {
    pub lane: Lane,
    pub filter: Filter<'a>,
    /// Parts of the filter's search. If there are any, only they are looked up in the index. The result is the same.
    pub rare_parts: Option<Vec<String>>,
}

/// `actions.lane` holds the numbers of `shipshape.v1.Lane`.
fn lane_number(lane: Lane) -> i16 {
    match lane {
        Lane::Deletions => 1,
        Lane::PodChanges => 2,
    }
}

/// Appends the `FROM` and `WHERE` clauses.
///
/// An action with no outcome appears after two minutes, as unconfirmed. An unconfirmed deletion is left out if the same
/// object has a confirmed deletion, or a later unconfirmed one.
fn push_source(query: &mut QueryBuilder<Postgres>, selection: Selection<'_>) {
    let Selection { lane, mut filter, rare_parts } = selection;
    query.push(
        " FROM actions t
          WHERE (ended_at IS NOT NULL OR at < now() - interval '2 minutes')
            AND (confirmed OR lane <> 1 OR NOT EXISTS (
                SELECT FROM actions b WHERE (b.uid, b.cluster, b.lane) = (t.uid, t.cluster, t.lane) AND NOT b.dry_run
                AND (b.confirmed, b.id) > (t.confirmed, t.id)
            ))",
    );
    query.push(" AND lane = ").push_bind(lane_number(lane));
    push_any_of_in_order(query, "cluster", filter.clusters);
    filter.push_visible_objects(query);
    filter.push_label(query);
    if let Some(parts) = rare_parts
        && let Some(text) = filter.search.take()
    {
        let searched = searched_text("name");
        for part in parts {
            query.push(format!(" AND {searched} LIKE ")).push_bind(contains_pattern(&part));
        }
        // Unlike LIKE, this cannot use the index.
        query.push(format!(" AND strpos({searched}, ")).push_bind(text).push(") > 0");
    }
    filter.push_history(query);
}

/// The text that a search looks at, from three of every ten thousand pages of the history.
pub async fn sample_names(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<String>> {
    sqlx::query_scalar!(
        r#"SELECT lower((namespace || '/' || name) COLLATE "C") AS "name!" FROM actions TABLESAMPLE SYSTEM (0.03)
           LIMIT 10000"#
    )
    .fetch_all(executor)
    .await
}

/// Lists the newest action first.
pub async fn list(
    executor: impl PgExecutor<'_>,
    selection: Selection<'_>,
    window: Window<HistoryKey<Uuid>>,
) -> sqlx::Result<Vec<ActionRow>> {
    let mut query = QueryBuilder::new(
        "SELECT id, cluster, confirmed, dry_run, policy_kind, policy, policy_revision, author, reason, api_version,
                kind, namespace, name, uid, changes, way, workload, purpose, manifest IS NOT NULL AS restorable,
                trace_id, apply_trace_id, labels, micros(at), content_count, first_contents,
                micros(restored_at) AS restored_at, restored_by, unchecked_kinds,
                (partly_restored IS TRUE AND restored_at IS NULL) AS partly_restored",
    );
    push_source(&mut query, selection);
    finish_history(&mut query, window);
    // The best index depends on the values, so the statement is planned afresh each time.
    query.build_query_as().persistent(false).fetch_all(executor).await
}

/// All that went with a deleted object.
pub async fn contents(executor: impl PgExecutor<'_>, id: Uuid) -> sqlx::Result<Vec<Content>> {
    let found = sqlx::query_scalar!(
        r#"SELECT contents AS "contents!: Json<Vec<Content>>" FROM actions WHERE id = $1 AND contents IS NOT NULL"#,
        id
    )
    .fetch_optional(executor)
    .await?;
    Ok(found.unwrap_or_default().0)
}

/// The view of daily counts that tells apart all that the filter and the grouping do, if there is one.
fn daily_counts(filter: Filter<'_>, group_by: &GroupBy) -> Option<&'static str> {
    if filter.id.is_some() || filter.between.is_some() {
        return None;
    }
    let needs_clusters = filter.clusters.is_some() || matches!(group_by, GroupBy::Cluster);
    match Tier::of(filter, Some(group_by)) {
        Tier::Clusters => Some("cluster_deletion_by_day"),
        Tier::Namespaces if !needs_clusters => Some("namespace_deletion_by_day"),
        Tier::Namespaces | Tier::Objects => None,
    }
}

/// Appends a `SELECT` with a row for each record, in the columns of the daily counts.
fn push_records(query: &mut QueryBuilder<Postgres>, selection: &Selection<'_>, group_by: &GroupBy) {
    query.push("SELECT ");
    group_by.push_name(query, "cluster");
    query.push(" AS name, 1::float8 AS records, dry_run::integer::float8 AS dry_runs");
    push_source(query, selection.clone());
}

/// Appends the counts of the period's whole days from `view`, and the records that those leave out.
fn push_days(query: &mut QueryBuilder<Postgres>, view: &str, selection: &Selection<'_>, group_by: &GroupBy) {
    let filter = selection.filter;
    let start = filter.since.map_or(f64::NEG_INFINITY, |since| (since / SECONDS_IN_A_DAY).ceil() * SECONDS_IN_A_DAY);
    let end = filter.until.map_or(f64::INFINITY, |until| (until / SECONDS_IN_A_DAY).floor() * SECONDS_IN_A_DAY);
    let end = end.max(start);
    let push_border = |query: &mut QueryBuilder<Postgres>, condition: &str, seconds: f64| {
        query.push(condition).push(" greatest(first_counted_day(), to_timestamp(").push_bind(seconds).push("))");
    };

    let tier = Tier::of(filter, Some(group_by));
    query.push("SELECT ");
    tier.push_group_name(query, group_by, "cluster");
    query.push(format!(" AS name, records, dry_runs FROM {view}"));
    push_border(query, " WHERE day >=", start);
    push_border(query, " AND day <", end);
    push_any_of(query, "cluster", filter.clusters);
    filter.push_visible_objects(query);
    push_equals(query, "namespace", filter.namespace);
    tier.push_label(query, filter);

    for (condition, seconds) in [(" AND confirmed AND at <", start), (" AND confirmed AND at >=", end)] {
        query.push(" UNION ALL ");
        push_records(query, selection, group_by);
        push_border(query, condition, seconds);
    }
    query.push(" UNION ALL ");
    push_records(query, selection, group_by);
    query.push(" AND NOT confirmed");
}

/// Lists the group with the most deletions first.
pub async fn count_deletions(
    executor: impl PgExecutor<'_>,
    selection: Selection<'_>,
    group_by: &GroupBy,
    limit: i64,
) -> sqlx::Result<Vec<DeletionCount>> {
    let mut query = QueryBuilder::new(
        "SELECT name, sum(records - dry_runs)::bigint AS deletions, sum(dry_runs)::bigint AS dry_runs FROM (",
    );
    match daily_counts(selection.filter, group_by) {
        Some(view) => push_days(&mut query, view, &selection, group_by),
        None => push_records(&mut query, &selection, group_by),
    }
    query.push(") AS counts GROUP BY 1 HAVING sum(records) > 0 ORDER BY 2 DESC, 3 DESC, 1 LIMIT ").push_bind(limit);
    query.build_query_as().persistent(false).fetch_all(executor).await
}
