//! Chooses the sums that can answer a query, and merges changes into them. `migrations/0029_sums.sql` makes them, and says
//! how they stay exact.

use shipshape_crds::selector::{Requirement, SetOperator};
use sqlx::{PgExecutor, Postgres, QueryBuilder};

use super::page::{Filter, GroupBy};

/// The key of the advisory lock that lets only one replica merge changes at a time.
const MERGE_LOCK: i32 = 21_350;
/// The only label that the sums keep.
const SUMMED_LABEL: &str = "team";

/// How finely a view tells its rows apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Clusters,
    /// Each namespace of each cluster, split by the label `team`.
    Namespaces,
    /// Nothing is summed.
    Objects,
}

impl Tier {
    /// The coarsest tier that tells apart all that the filter and the grouping do.
    pub fn of(filter: Filter<'_>, group_by: Option<&GroupBy>) -> Self {
        let names_objects = [filter.name, filter.kind, filter.search, filter.policy].iter().any(Option::is_some);
        let selects_other_label = filter.label.unwrap_or_default().iter().any(|term| term.key != SUMMED_LABEL);
        let groups_by_other_label = matches!(group_by, Some(GroupBy::Label { key }) if key != SUMMED_LABEL);
        if names_objects || selects_other_label || groups_by_other_label {
            return Self::Objects;
        }
        let selects_within_clusters =
            filter.namespace.is_some() || filter.visible_namespaces.is_some() || filter.label.is_some();
        let groups_within_clusters = matches!(group_by, Some(GroupBy::Namespace | GroupBy::Label { .. }));
        if selects_within_clusters || groups_within_clusters { Self::Namespaces } else { Self::Clusters }
    }

    /// This tier's view of a topic, such as `advice`.
    pub fn view(self, topic: &str) -> String {
        match self {
            Self::Clusters => format!("{topic}_by_cluster"),
            Self::Namespaces => format!("{topic}_by_namespace"),
            Self::Objects => format!("{topic}_amounts"),
        }
    }

    /// Does for this tier's view what [`Filter::push_label`] does for a table.
    pub fn push_label(self, query: &mut QueryBuilder<Postgres>, filter: Filter<'_>) {
        if self == Self::Objects {
            return filter.push_label(query);
        }
        for Requirement { operator, values, .. } in filter.label.unwrap_or_default() {
            match operator {
                SetOperator::In => query.push(" AND coalesce(team, '') = ANY(").push_bind(values).push(")"),
                SetOperator::NotIn => query.push(" AND coalesce(team, '') <> ALL(").push_bind(values).push(")"),
                SetOperator::Exists => query.push(" AND team IS NOT NULL"),
                SetOperator::DoesNotExist => query.push(" AND team IS NULL"),
            };
        }
    }

    /// Does for this tier's view what [`GroupBy::push_name`] does for a table.
    pub fn push_group_name(self, query: &mut QueryBuilder<Postgres>, group_by: &GroupBy, cluster_column: &str) {
        if self == Self::Namespaces && matches!(group_by, GroupBy::Label { .. }) {
            query.push("coalesce(team, '')");
        } else {
            group_by.push_name(query, cluster_column);
        }
    }
}

/// The list of a `SELECT` that sums each of these columns under its own name. The sum of no rows is zero.
pub fn sum_each(columns: &[&str]) -> String {
    let sums = columns.iter().map(|column| format!("coalesce(sum({column}), 0) AS {column}"));
    Vec::from_iter(sums).join(", ")
}

pub async fn has_changes(executor: impl PgExecutor<'_>) -> sqlx::Result<bool> {
    sqlx::query_scalar!(r#"SELECT EXISTS (TABLE unmerged_changes) AS "has_changes!""#).fetch_one(executor).await
}

/// Takes the lock until the transaction ends, and returns whether it was free.
pub async fn try_lock(executor: impl PgExecutor<'_>) -> sqlx::Result<bool> {
    sqlx::query_scalar!(r#"SELECT pg_try_advisory_xact_lock($1, 0) AS "is_locked!""#, MERGE_LOCK)
        .fetch_one(executor)
        .await
}

/// The caller must hold the lock.
pub async fn merge_changes(executor: impl PgExecutor<'_>) -> sqlx::Result<()> {
    sqlx::query!(
        "SELECT merge_advice_changes(), merge_use_changes(), merge_finding_changes(), merge_rate_changes(),
                merge_action_changes(), merge_cluster_deletion_changes(), merge_namespace_deletion_changes()"
    )
    .execute(executor)
    .await?;
    Ok(())
}
