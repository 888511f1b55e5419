//! Reads the ledger: the sums over a period, by group or by step of time.

use std::ops::Range;

use sqlx::{PgExecutor, Postgres, QueryBuilder};

use super::Line;
use crate::db::{
    page::{Filter, GroupBy, push_any_of, push_equals},
    sums::Tier,
};

/// The `workload` column holds `Kind/name`.
const WORKLOAD_KIND: &str = "split_part(workload, '/', 1)";
const WORKLOAD_NAME: &str = "split_part(workload, '/', 2)";

pub enum Grouping {
    /// There is one group, which has no name.
    Whole,
    Policy,
    By(GroupBy),
}

#[derive(Clone, Copy, Default, sqlx::FromRow)]
pub struct Sums {
    pub cpu_seconds: f64,
    pub memory_seconds: f64,
    pub storage_seconds: f64,
    pub rollbacks: i64,
    pub oom_kills: i64,
    /// These three are the present rate, whatever the period.
    pub cpu: f64,
    pub memory: f64,
    pub storage: f64,
}

#[derive(sqlx::FromRow)]
pub struct LineRow {
    /// The group's name.
    pub name: String,
    pub line: Line,
    #[sqlx(flatten)]
    pub sums: Sums,
}

/// The mean rate during one step of a period.
#[derive(sqlx::FromRow)]
pub struct StepRow {
    /// It counts from 0.
    pub step: i64,
    pub cpu: f64,
    pub memory: f64,
    pub storage: f64,
}

pub struct HarmCounts {
    pub rollbacks: i64,
    pub oom_kills: i64,
}

/// Applies every filter but the time.
fn push_filter(query: &mut QueryBuilder<Postgres>, filter: Filter<'_>, tier: Tier) {
    push_any_of(query, "cluster", filter.clusters);
    filter.push_visible_objects(query);
    tier.push_label(query, filter);
    filter.push_policy(query);
    filter.push_kind(query, WORKLOAD_KIND);
    filter.push_lower_case_search(query, "workload", WORKLOAD_NAME);
    push_equals(query, "namespace", filter.namespace);
    push_equals(query, WORKLOAD_NAME, filter.name);
}

/// Has a row for each group and line that saves something now, or that saved or harmed in the period.
pub async fn by_line(
    executor: impl PgExecutor<'_>,
    filter: Filter<'_>,
    grouping: &Grouping,
    period: &Range<f64>,
) -> sqlx::Result<Vec<LineRow>> {
    let mut query = QueryBuilder::<Postgres>::new("SELECT ");
    match grouping {
        Grouping::Whole => {
            query.push("''::text");
        }
        Grouping::Policy => {
            query.push("policy");
        }
        Grouping::By(group_by) => group_by.push_name(&mut query, "cluster"),
    }
    query.push(
        " AS name, t.line, sum(cpu * seconds) AS cpu_seconds, sum(memory * seconds) AS memory_seconds,
          sum(storage * seconds) AS storage_seconds, sum(rollbacks) AS rollbacks, sum(oom_kills) AS oom_kills,
          coalesce(sum(cpu) FILTER (WHERE is_current), 0) AS cpu,
          coalesce(sum(memory) FILTER (WHERE is_current), 0) AS memory,
          coalesce(sum(storage) FILTER (WHERE is_current), 0) AS storage
          FROM (SELECT cluster, namespace, workload, line, policy, labels, cpu, memory, storage, is_current,
                       0 AS rollbacks, 0 AS oom_kills,",
    );
    query.push(" greatest(least(until, ").push_bind(period.end);
    query.push(") - greatest(since, ").push_bind(period.start).push("), 0) AS seconds");
    query.push(" FROM savings WHERE is_current OR (until > ").push_bind(period.start);
    query.push(" AND since < ").push_bind(period.end).push(")");
    query.push(
        " UNION ALL
          SELECT cluster, namespace, workload, line, policy, labels, 0::float8, 0::float8, 0::float8, false,
                 (kind = 'Rollback')::integer, (kind = 'OomKill')::integer, 0::float8 FROM saving_harms",
    );
    query.push(" WHERE at >= ").push_bind(period.start).push(" AND at < ").push_bind(period.end);
    query.push(") t WHERE line IS NOT NULL");
    push_filter(&mut query, filter, Tier::Objects);
    query.push(" GROUP BY 1, 2");
    // The best index depends on the period, so the statement is planned afresh each time.
    query.build_query_as().persistent(false).fetch_all(executor).await
}

/// The present rate of each line, from the sums. Their [`Tier`] must be one that can answer the filter.
pub async fn present_by_line(executor: impl PgExecutor<'_>, filter: Option<Filter<'_>>) -> sqlx::Result<Vec<LineRow>> {
    let tier = filter.map_or(Tier::Clusters, |filter| Tier::of(filter, None));
    let mut query = QueryBuilder::<Postgres>::new(format!(
        "SELECT ''::text AS name, line, sum(cpu) AS cpu, sum(memory) AS memory, sum(storage) AS storage,
                0::float8 AS cpu_seconds, 0::float8 AS memory_seconds, 0::float8 AS storage_seconds,
                0::bigint AS rollbacks, 0::bigint AS oom_kills
         FROM {} t JOIN (SELECT id, name AS cluster FROM saving_clusters WHERE is_current) c ON id = cluster_id
         WHERE true",
        tier.view("rate")
    ));
    if let Some(filter) = filter {
        push_filter(&mut query, filter, tier);
    }
    query.push(" GROUP BY line");
    query.build_query_as().persistent(false).fetch_all(executor).await
}

/// Cuts a period that is not empty into equal steps. A step in which nothing was saved may have no row.
pub async fn by_step(
    executor: impl PgExecutor<'_>,
    filter: Filter<'_>,
    period: &Range<f64>,
    steps: u32,
) -> sqlx::Result<Vec<StepRow>> {
    // `starts` and `ends` are counted in steps, with their fractions. The spans that start in one step and end in one
    // step are added up first, so that the work for each span does not grow with its length.
    let mut query = QueryBuilder::<Postgres>::new(
        "WITH bundles AS (
             SELECT floor(starts)::bigint AS first_step, floor(ends)::bigint AS last_step,
                    sum(cpu) AS cpu, sum(memory) AS memory, sum(storage) AS storage,
                    sum(cpu * lead) AS cpu_lead, sum(memory * lead) AS memory_lead, sum(storage * lead) AS storage_lead,
                    sum(cpu * tail) AS cpu_tail, sum(memory * tail) AS memory_tail, sum(storage * tail) AS storage_tail
             FROM (SELECT *, starts - floor(starts) AS lead, ends - floor(ends) AS tail FROM (
                 SELECT cpu, memory, storage, (greatest(since, opens) - opens) / width AS starts,
                        (least(until, closes) - opens) / width AS ends
                 FROM savings t, (SELECT ",
    );
    query.push_bind(period.start).push(" AS opens, ").push_bind(period.end).push(" AS closes, ");
    query.push_bind((period.end - period.start) / f64::from(steps)).push(" AS width) period");
    query.push(" WHERE until > opens AND since < closes AND until > since");
    push_filter(&mut query, filter, Tier::Objects);
    // A bundle counts in full before its last step, less its lead in the first, and with only its tail in the last.
    query.push(
        " OFFSET 0) reach) parts GROUP BY 1, 2
         )
         SELECT step, sum(cpu * is_full - cpu_lead * is_first + cpu_tail * is_last) AS cpu,
                sum(memory * is_full - memory_lead * is_first + memory_tail * is_last) AS memory,
                sum(storage * is_full - storage_lead * is_first + storage_tail * is_last) AS storage
         FROM bundles, generate_series(first_step, last_step) AS step, LATERAL (
             SELECT (step < last_step)::integer AS is_full, (step = first_step)::integer AS is_first,
                    (step = last_step)::integer AS is_last
         ) place GROUP BY 1",
    );
    query.build_query_as().persistent(false).fetch_all(executor).await
}

/// In the whole fleet.
pub async fn harms_of_last_day(executor: impl PgExecutor<'_>) -> sqlx::Result<HarmCounts> {
    sqlx::query_as!(
        HarmCounts,
        r#"SELECT count(*) FILTER (WHERE kind = 'Rollback') AS "rollbacks!",
                  count(*) FILTER (WHERE kind = 'OomKill') AS "oom_kills!"
           FROM saving_harms WHERE at > micros(now())::float8 / 1000000 - 86400"#
    )
    .fetch_one(executor)
    .await
}
