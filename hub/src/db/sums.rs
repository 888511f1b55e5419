//! Keeps the sums of each namespace up to date. `migrations/0029_sums.sql` says how they stay exact meanwhile.

use sqlx::{AssertSqlSafe, PgExecutor, Postgres, QueryBuilder};

use super::page::{Filter, GroupBy, contains_pattern};

/// The key of the advisory lock that lets only one replica write sums at a time.
const SUMS_LOCK: i32 = 21_350;
/// The only label that the sums keep.
const SUMMED_LABEL: &str = "team";

/// What is summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, sqlx::Type)]
#[sqlx(type_name = "text")]
pub enum Topic {
    Advice,
    Findings,
    Savings,
}

impl Topic {
    fn table(self) -> &'static str {
        match self {
            Self::Advice => "advice_sums",
            Self::Findings => "finding_sums",
            Self::Savings => "saving_sums",
        }
    }

    /// The function that sums one namespace.
    fn function(self) -> &'static str {
        match self {
            Self::Advice => "sum_advice",
            Self::Findings => "sum_findings",
            Self::Savings => "sum_savings",
        }
    }
}

/// What there is to bring up to date.
pub struct Arrears {
    pub marked_topics: Vec<Topic>,
    pub has_expired_advice: bool,
    pub has_unmerged_counts: bool,
}

/// Whether the sums tell apart all that the filter and the grouping do.
pub fn can_answer(filter: Filter<'_>, group_by: Option<&GroupBy>) -> bool {
    let names_objects = [filter.name, filter.kind, filter.search, filter.policy].iter().any(Option::is_some);
    let selects_other_label = filter.label.unwrap_or_default().iter().any(|term| term.key != SUMMED_LABEL);
    let groups_by_other_label = matches!(group_by, Some(GroupBy::Label { key }) if key != SUMMED_LABEL);
    !(names_objects || selects_other_label || groups_by_other_label)
}

/// Leaves out the namespaces in which a search can find nothing. The sums of advice and of findings have names for that.
pub fn push_searched_namespaces(query: &mut QueryBuilder<Postgres>, filter: Filter<'_>, topic: Topic) {
    let Some(text) = filter.search else { return };
    // One cluster's rows are fewer than the fleet's sums.
    if matches!(filter.clusters, Some([_])) {
        return;
    }
    query.push(format!(" AND (cluster_id, namespace) IN (SELECT cluster_id, namespace FROM {}", topic.table()));
    query.push(" WHERE names LIKE ").push_bind(contains_pattern(text));
    query.push(" UNION SELECT * FROM stale_namespaces(").push_bind(topic).push("))");
}

pub async fn arrears(executor: impl PgExecutor<'_>) -> sqlx::Result<Arrears> {
    sqlx::query_as!(
        Arrears,
        r#"SELECT ARRAY(SELECT DISTINCT topic FROM stale_sums) AS "marked_topics!: Vec<Topic>",
                  coalesce((SELECT min(expires_at) FROM advice_sums) <= date_part('epoch', now())::bigint, false)
                      AS "has_expired_advice!",
                  EXISTS (SELECT FROM fleet_action_counts GROUP BY hour, lane HAVING count(*) > 1)
                      AS "has_unmerged_counts!""#
    )
    .fetch_one(executor)
    .await
}

/// Takes the lock until the transaction ends, and returns whether it was free. Every write below needs it.
pub async fn try_lock(executor: impl PgExecutor<'_>) -> sqlx::Result<bool> {
    sqlx::query_scalar!(r#"SELECT pg_try_advisory_xact_lock($1, 0) AS "is_locked!""#, SUMS_LOCK)
        .fetch_one(executor)
        .await
}

/// Marks the namespaces whose sums count a sample that has become too old.
pub async fn mark_expired_advice(executor: impl PgExecutor<'_>) -> sqlx::Result<()> {
    sqlx::query!(
        "INSERT INTO stale_sums SELECT 'Advice', cluster_id, namespace FROM advice_sums
         WHERE expires_at <= date_part('epoch', now())::bigint"
    )
    .execute(executor)
    .await?;
    Ok(())
}

/// Takes up to `limit` marks away, and sums their namespaces again. Returns how many marks it took.
///
/// It is one statement, so the new sums include every change whose mark it takes.
pub async fn renew(executor: impl PgExecutor<'_>, topic: Topic, limit: i64) -> sqlx::Result<i64> {
    let table = topic.table();
    let function = topic.function();
    let statement = format!(
        "WITH taken AS (
             DELETE FROM stale_sums WHERE ctid = ANY(ARRAY(
                 SELECT ctid FROM stale_sums WHERE topic = $1 ORDER BY cluster_id, namespace LIMIT $2
             )) RETURNING cluster_id, namespace
         ), stale AS (
             SELECT DISTINCT * FROM taken
         ), removed AS (
             DELETE FROM {table} s USING stale m WHERE (s.cluster_id, s.namespace) = (m.cluster_id, m.namespace)
         ), added AS (
             INSERT INTO {table} SELECT s.* FROM stale m, {function}(m.cluster_id, m.namespace) s
         )
         SELECT count(*) FROM taken"
    );
    // A plan that was made while the tables were small would read all of them for each namespace.
    sqlx::query_scalar(AssertSqlSafe(statement)).bind(topic).bind(limit).persistent(false).fetch_one(executor).await
}

/// Leaves one row for each hour and lane that has any actions.
pub async fn merge_action_counts(executor: impl PgExecutor<'_>) -> sqlx::Result<()> {
    sqlx::query!(
        "WITH taken AS (
             DELETE FROM fleet_action_counts
             WHERE hour = ANY(ARRAY(SELECT hour FROM fleet_action_counts GROUP BY hour, lane HAVING count(*) > 1))
             RETURNING *
         )
         INSERT INTO fleet_action_counts SELECT hour, lane, sum(count) FROM taken GROUP BY 1, 2 HAVING sum(count) <> 0"
    )
    .execute(executor)
    .await?;
    Ok(())
}
