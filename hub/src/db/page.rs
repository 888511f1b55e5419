//! The filters that listings share, and the SQL conditions that they become.

use shipshape_crds::{
    names::kinds_called,
    selector::{Requirement, SetOperator},
};
use sqlx::{Encode, PgExecutor, Postgres, QueryBuilder, Type};
use uuid::Uuid;

/// A row is assumed to commit within this long of its `noted_at`.
const LONGEST_TRANSACTION_SECONDS: f64 = 60.0;

/// About how many rows [`Reach::Leaders`] reads.
pub(super) const LEADERS: i64 = 5000;

/// The state of the database at one time.
#[derive(Clone)]
pub struct Moment {
    /// A `pg_snapshot`, which says what transactions had committed.
    pub snapshot: String,
    /// Unix seconds.
    pub seconds: f64,
}

/// Selects the rows that were committed after `start` and by `end`.
#[derive(Clone)]
pub struct Between {
    pub start: Moment,
    pub end: Moment,
}

/// How a summary groups its rows.
pub enum GroupBy {
    Cluster,
    Namespace,
    Label { key: String },
}

/// The rows of a sorted listing that follow the sort key `after`, up to `limit`.
pub struct Window<Key> {
    /// It is `None` for the first page.
    pub after: Option<Key>,
    pub limit: i64,
}

/// Where a listing that is sorted by rank looks for the rows that pass its filter.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// Among the next [`LEADERS`] by rank, which an index gives. The result is whole only if it fills the window.
    Leaders,
    /// Everywhere.
    All,
}

/// The sort key of a table of history.
pub struct HistoryKey<Id> {
    /// Unix microseconds.
    pub micros: i64,
    pub id: Id,
}

/// The rows that a listing is to have. A field that is `None` excludes nothing.
///
/// Each `push_` method appends conditions to a query that already has a `WHERE`.
#[derive(Clone, Copy)]
pub struct Filter<'a> {
    pub clusters: Option<&'a [String]>,
    /// The namespaces to which the caller's token is confined.
    pub visible_namespaces: Option<&'a [String]>,
    pub namespace: Option<&'a str>,
    pub name: Option<&'a str>,
    /// A kind, its plural or its short name, in lower case.
    pub kind: Option<&'a str>,
    /// A policy's name, or its `namespace/name`.
    pub policy: Option<&'a str>,
    /// A part of `namespace/name`, in lower case.
    pub search: Option<&'a str>,
    /// The terms of a label selector, all of which must hold.
    pub label: Option<&'a [Requirement]>,
    pub id: Option<Uuid>,
    pub between: Option<&'a Between>,
    /// Unix seconds, inclusive.
    pub since: Option<f64>,
    /// Unix seconds, exclusive.
    pub until: Option<f64>,
}

pub async fn current_moment(executor: impl PgExecutor<'_>) -> sqlx::Result<Moment> {
    sqlx::query_as!(
        Moment,
        r#"SELECT pg_current_snapshot()::text AS "snapshot!", extract(epoch FROM now())::float8 AS "seconds!""#
    )
    .fetch_one(executor)
    .await
}

/// Whether a cluster is registered, or was removed and still has history.
pub async fn is_known_cluster(executor: impl PgExecutor<'_>, cluster: &str) -> sqlx::Result<bool> {
    sqlx::query_scalar!(
        r#"SELECT EXISTS (SELECT FROM clusters WHERE name = $1) OR EXISTS (SELECT FROM actions WHERE cluster = $1)
                  AS "is_known!""#,
        cluster
    )
    .fetch_one(executor)
    .await
}

/// Returns those of the filter's clusters that its label selector selects. Every cluster also has the label `name`.
pub async fn labelled_clusters(executor: impl PgExecutor<'_>, filter: Filter<'_>) -> sqlx::Result<Vec<String>> {
    let mut query = QueryBuilder::<Postgres>::new(
        "SELECT name FROM (SELECT name, labels || jsonb_build_object('name', name) AS labels FROM clusters) t WHERE true",
    );
    push_any_of(&mut query, "name", filter.clusters);
    filter.push_label(&mut query);
    query.build_query_scalar().fetch_all(executor).await
}

/// The `LIKE` pattern for anything that contains `text`.
pub fn contains_pattern(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_");
    format!("%{escaped}%")
}

/// What a search looks at. Case is ignored, because a few kinds allow capitals in names. `actions` has an index on this
/// exact expression.
pub fn searched_text(name_column: &str) -> String {
    format!("lower((namespace || '/' || {name_column}) COLLATE \"C\")")
}

/// Requires `column` to equal `wanted`, if there is one.
pub fn push_equals(query: &mut QueryBuilder<Postgres>, column: &str, wanted: Option<&str>) {
    if let Some(wanted) = wanted {
        query.push(format!(" AND {column} = ")).push_bind(wanted);
    }
}

/// Requires `column` to be one of `wanted`, if there is a list.
pub fn push_any_of(query: &mut QueryBuilder<Postgres>, column: &str, wanted: Option<&[String]>) {
    if let Some(wanted) = wanted {
        query.push(format!(" AND {column} = ANY(")).push_bind(wanted).push(")");
    }
}

/// Like [`push_any_of`], but a list of one becomes `=`, with which PostgreSQL can read an index in order.
pub fn push_any_of_in_order(query: &mut QueryBuilder<Postgres>, column: &str, wanted: Option<&[String]>) {
    match wanted {
        Some([only]) => push_equals(query, column, Some(only)),
        _ => push_any_of(query, column, wanted),
    }
}

/// Ends a query on a table of history, which is listed newest first.
pub fn finish_history<Id>(query: &mut QueryBuilder<Postgres>, window: Window<HistoryKey<Id>>)
where
    Id: Type<Postgres> + for<'q> Encode<'q, Postgres>,
{
    if let Some(after) = window.after {
        query.push(" AND (at, id) < (timestamptz 'epoch' + interval '1 microsecond' * ").push_bind(after.micros);
        query.push(", ").push_bind(after.id).push(")");
    }
    query.push(" ORDER BY at DESC, id DESC LIMIT ").push_bind(window.limit);
}

/// An empty value also stands for a missing label, since a summary puts both in one group.
fn push_requirement(query: &mut QueryBuilder<Postgres>, Requirement { key, operator, values }: &Requirement) {
    match operator {
        SetOperator::In => {
            query.push("(false");
            for value in values {
                if value.is_empty() {
                    query.push(" OR coalesce(t.labels ->> ").push_bind(key).push(", '') = ''");
                } else {
                    // The index on labels serves only this operator.
                    query.push(" OR t.labels @> ").push_bind(serde_json::json!({key: value}));
                }
            }
            query.push(")");
        }
        SetOperator::NotIn => {
            query.push("coalesce(t.labels ->> ").push_bind(key).push(", '') <> ALL(").push_bind(values).push(")");
        }
        SetOperator::Exists => {
            query.push("t.labels ->> ").push_bind(key).push(" IS NOT NULL");
        }
        SetOperator::DoesNotExist => {
            query.push("t.labels ->> ").push_bind(key).push(" IS NULL");
        }
    }
}

impl GroupBy {
    /// Appends the expression that names a row's group. The table with the labels must be called `t`.
    pub fn push_name(&self, query: &mut QueryBuilder<Postgres>, cluster_column: &str) {
        match self {
            Self::Cluster => query.push(cluster_column),
            Self::Namespace => query.push("namespace"),
            Self::Label { key } => query.push("coalesce(t.labels ->> ").push_bind(key).push(", '')"),
        };
    }
}

impl Filter<'_> {
    pub fn push_search(&self, query: &mut QueryBuilder<Postgres>, name_column: &str) {
        let Some(text) = self.search else { return };
        query.push(format!(" AND {} LIKE ", searched_text(name_column))).push_bind(contains_pattern(text));
    }

    /// Like [`Self::push_search`], for names that have no capitals. It is quicker, since it seldom has to build a text.
    ///
    /// The name is `name_expression`, which is a part of `column` or all of it.
    pub fn push_lower_case_search(&self, query: &mut QueryBuilder<Postgres>, column: &str, name_expression: &str) {
        let Some(text) = self.search.filter(|text| !text.contains('/')) else {
            return self.push_search(query, name_expression);
        };
        let pattern = contains_pattern(text);
        query.push(" AND (namespace LIKE ").push_bind(&pattern);
        query.push(format!(" OR {column} LIKE ")).push_bind(&pattern);
        if name_expression != column {
            query.push(format!(" AND {name_expression} LIKE ")).push_bind(&pattern);
        }
        query.push(")");
    }

    /// A row is new if the later snapshot shows it and the earlier does not, in whatever order transactions committed.
    /// The condition on time lets an index be used, and excludes another server's transactions after a restore.
    pub fn push_between(&self, query: &mut QueryBuilder<Postgres>) {
        let Some(Between { start, end }) = self.between else { return };
        let earliest = start.seconds - LONGEST_TRANSACTION_SECONDS;
        query.push(" AND noted_at > to_timestamp(").push_bind(earliest).push(")");
        query.push(" AND NOT pg_visible_in_snapshot(noted_in, ").push_bind(&start.snapshot).push("::pg_snapshot)");
        query.push(" AND pg_visible_in_snapshot(noted_in, ").push_bind(&end.snapshot).push("::pg_snapshot)");
    }

    /// For a table of objects: keeps those in the namespaces that the caller may see.
    pub fn push_visible_objects(&self, query: &mut QueryBuilder<Postgres>) {
        push_any_of_in_order(query, "namespace", self.visible_namespaces);
    }

    /// For a table that names policies: keeps those that the caller may see.
    pub fn push_visible_policies(&self, query: &mut QueryBuilder<Postgres>, name_column: &str) {
        if let Some(namespaces) = self.visible_namespaces {
            query.push(" AND is_shown(").push_bind(namespaces).push(format!(", kind, namespace, {name_column})"));
        }
    }

    /// The table with the labels must be called `t`.
    pub fn push_label(&self, query: &mut QueryBuilder<Postgres>) {
        for requirement in self.label.unwrap_or_default() {
            query.push(" AND ");
            push_requirement(query, requirement);
        }
    }

    pub fn push_kind(&self, query: &mut QueryBuilder<Postgres>, kind_column: &str) {
        if let Some(kind) = self.kind {
            query.push(format!(" AND lower({kind_column}) = ANY(")).push_bind(kinds_called(kind)).push(")");
        }
    }

    /// For a table of history: applies every filter but the clusters, the visible namespaces and the label.
    pub fn push_history(&self, query: &mut QueryBuilder<Postgres>) {
        self.push_search(query, "name");
        self.push_between(query);
        if let Some(id) = self.id {
            query.push(" AND id = ").push_bind(id);
        }
        self.push_kind(query, "kind");
        push_equals(query, "namespace", self.namespace);
        push_equals(query, "name", self.name);
        self.push_policy(query);
        if let Some(since) = self.since {
            query.push(" AND at >= to_timestamp(").push_bind(since).push(")");
        }
        if let Some(until) = self.until {
            query.push(" AND at < to_timestamp(").push_bind(until).push(")");
        }
    }

    /// `name` matches a policy in any namespace, `namespace/name` in one, and `/name` a cluster-scoped policy.
    pub fn push_policy(&self, query: &mut QueryBuilder<Postgres>) {
        let Some(policy) = self.policy else { return };
        if policy.contains('/') {
            push_equals(query, "policy", Some(policy.trim_start_matches('/')));
        }
        // Only the name has an index, so it is compared even if the whole path is.
        push_equals(query, "split_part(policy, '/', -1)", policy.rsplit('/').next());
    }
}
