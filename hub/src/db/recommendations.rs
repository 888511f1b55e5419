//! Reads the listing of recommendations, and its totals. CPU is in millicores, and memory is in bytes.

use shipshape_crds::selector::Labels;
use sqlx::{PgExecutor, Postgres, QueryBuilder, types::Json};

use super::{
    page::{Filter, GroupBy, Window, push_any_of, push_equals},
    rank_indexes::{RankIndex, float_literal},
    sums::{self, Topic},
};

/// The `workload` column holds `Kind/name`.
const WORKLOAD_KIND: &str = "split_part(workload, '/', 1)";
const WORKLOAD_NAME: &str = "split_part(workload, '/', 2)";

/// How many recommendations [`Reach::Leaders`] reads.
const LEADERS: i64 = 5000;

/// The columns of [`Totals`], from `advice_totals` or `advice_amounts`.
const TOTALS: &str = "
    coalesce(sum(containers), 0) AS containers, count(DISTINCT cluster_id) AS clusters,
    coalesce(sum(cpu_reserved), 0) AS cpu_reserved, coalesce(sum(memory_reserved), 0) AS memory_reserved,
    coalesce(sum(cpu_saved), 0) AS cpu_saved, coalesce(sum(memory_saved), 0) AS memory_saved,
    coalesce(sum(cpu_saved_with_autoscaler), 0) AS cpu_saved_with_autoscaler,
    coalesce(sum(uncertain_cpu_saved), 0) AS uncertain_cpu_saved,
    coalesce(sum(uncertain_memory_saved), 0) AS uncertain_memory_saved,
    coalesce(sum(cpu_used), 0) AS cpu_used, coalesce(sum(memory_used), 0) AS memory_used";

/// What a saving is worth, for sorting.
#[derive(Clone, Copy)]
pub struct Weights {
    pub millicore: f64,
    pub byte: f64,
}

impl Weights {
    /// A rank is a whole number, so that it comes back from a page token exactly.
    fn rank(self) -> String {
        let cpu = format!("(cpu_saved + cpu_saved_with_autoscaler) * {}", float_literal(self.millicore));
        let memory = format!("memory_saved * {}", float_literal(self.byte));
        format!("(greatest(-9e18, least(9e18, -{cpu} - {memory}))::bigint)")
    }

    pub fn rank_index(self) -> RankIndex {
        RankIndex { table: "recommendations", columns: format!("{}, series_id", self.rank()) }
    }
}

/// Where a listing looks for the rows that pass its filter.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// Among the next few thousand by rank, which an index gives. The result is whole only if it fills the window.
    Leaders,
    /// Everywhere. It never goes by rank, since all that pass the filter may come last.
    All,
}

/// The listing's sort key.
#[derive(Clone, Copy)]
pub struct RankKey {
    pub rank: i64,
    pub series_id: i64,
}

#[derive(sqlx::FromRow)]
pub struct RecommendationRow {
    /// The series' id.
    pub id: i64,
    pub cluster: String,
    /// The weighted saving, negated so that the largest sorts first.
    pub rank: i64,
    pub cpu_saved: f64,
    pub memory_saved: f64,
    pub cpu_saved_with_autoscaler: f64,
    /// Unix seconds.
    pub last_sample: Option<i64>,
    pub kills: i64,
    /// An encoded `shipshape.v1.Recommendation`.
    pub body: Vec<u8>,
    pub labels: Option<Json<Labels>>,
}

#[derive(sqlx::FromRow)]
pub struct Totals {
    pub containers: i64,
    pub clusters: i64,
    pub cpu_reserved: f64,
    pub memory_reserved: f64,
    pub cpu_saved: f64,
    pub memory_saved: f64,
    /// What changes to HPAs would save on top.
    pub cpu_saved_with_autoscaler: f64,
    /// The part of the saving that comes from advice with low confidence.
    pub uncertain_cpu_saved: f64,
    pub uncertain_memory_saved: f64,
    pub cpu_used: f64,
    pub memory_used: f64,
}

#[derive(sqlx::FromRow)]
pub struct Group {
    pub name: String,
    #[sqlx(flatten)]
    pub totals: Totals,
}

/// Appends the join with `clusters`, and the `WHERE` clause. The join is an outer one so that PostgreSQL can leave it out.
fn push_filter(query: &mut QueryBuilder<Postgres>, filter: Filter<'_>) {
    query.push(" LEFT JOIN clusters c ON c.id = cluster_id WHERE true");
    push_any_of(query, "c.name", filter.clusters);
    filter.push_kind(query, WORKLOAD_KIND);
    filter.push_visible_objects(query);
    filter.push_label(query);
    filter.push_search(query, WORKLOAD_NAME);
    push_equals(query, "namespace", filter.namespace);
    push_equals(query, WORKLOAD_NAME, filter.name);
}

/// Appends the `FROM` and `WHERE` clauses for [`TOTALS`].
fn push_amounts(query: &mut QueryBuilder<Postgres>, filter: Filter<'_>, group_by: Option<&GroupBy>) {
    query.push(if sums::can_answer(filter, group_by) { " FROM advice_totals t" } else { " FROM advice_amounts t" });
    push_filter(query, filter);
    sums::push_searched_namespaces(query, filter, Topic::Advice);
}

/// Lists the largest saving first, counting what needs a change to an HPA.
pub async fn list(
    executor: impl PgExecutor<'_>,
    filter: Filter<'_>,
    weights: Weights,
    reach: Reach,
    window: Window<RankKey>,
) -> sqlx::Result<Vec<RecommendationRow>> {
    let rank = weights.rank();
    let mut query = QueryBuilder::new(format!(
        "SELECT *, (SELECT count(*) FROM oom_kills WHERE series_id = page.id) AS kills FROM (SELECT * FROM (
         SELECT series_id AS id, c.name AS cluster, cpu_saved, memory_saved, cpu_saved_with_autoscaler,
                last_sample, body, t.labels, rank
         FROM (SELECT *, {rank} AS rank FROM recommendations"
    ));
    if let Some(after) = window.after {
        query.push(format!(" WHERE ({rank}, series_id) > (")).push_bind(after.rank);
        query.push(", ").push_bind(after.series_id).push(")");
    }
    if reach == Reach::Leaders {
        query.push(format!(" ORDER BY rank, series_id LIMIT {LEADERS}"));
    }
    query.push(") t JOIN series s ON s.id = series_id");
    push_filter(&mut query, filter);
    if reach == Reach::All {
        sums::push_searched_namespaces(&mut query, filter, Topic::Advice);
        // This hides the order from the planner.
        query.push(" OFFSET 0");
    }
    query.push(") AS ranked ORDER BY rank, id LIMIT ").push_bind(window.limit);
    query.push(") AS page ORDER BY rank, id");
    // The best plan depends on the filter's values, so these statements are planned afresh each time.
    query.build_query_as().persistent(false).fetch_all(executor).await
}

pub async fn totals(executor: impl PgExecutor<'_>, filter: Filter<'_>) -> sqlx::Result<Totals> {
    let mut query = QueryBuilder::new("SELECT ");
    query.push(TOTALS);
    push_amounts(&mut query, filter, None);
    query.build_query_as().persistent(false).fetch_one(executor).await
}

/// Lists the group with the largest saving first.
pub async fn totals_by_group(
    executor: impl PgExecutor<'_>,
    filter: Filter<'_>,
    group_by: &GroupBy,
    weights: Weights,
    limit: i64,
) -> sqlx::Result<Vec<Group>> {
    let mut query = QueryBuilder::new("SELECT ");
    group_by.push_name(&mut query, "c.name");
    query.push(" AS name, ").push(TOTALS);
    push_amounts(&mut query, filter, Some(group_by));
    query.push(" GROUP BY 1 ORDER BY sum(cpu_saved + cpu_saved_with_autoscaler) * ").push_bind(weights.millicore);
    query.push(" + sum(memory_saved) * ").push_bind(weights.byte);
    query.push(" DESC, 1 LIMIT ").push_bind(limit);
    query.build_query_as().persistent(false).fetch_all(executor).await
}
