//! Reads the listing of recommendations, and its totals. CPU is in millicores, and memory is in bytes.

use shipshape_crds::selector::Labels;
use sqlx::{PgExecutor, Postgres, QueryBuilder, types::Json};

use super::{
    page::{Filter, GroupBy, LEADERS, Reach, Window, push_any_of, push_equals},
    rank_indexes::{RankIndex, float_literal},
    sums::{Tier, sum_each},
};

/// The `workload` column holds `Kind/name`.
const WORKLOAD_KIND: &str = "split_part(workload, '/', 1)";
const WORKLOAD_NAME: &str = "split_part(workload, '/', 2)";

/// The columns that the views of advice sum.
const AMOUNTS: &[&str] = &[
    "containers",
    "cpu_reserved",
    "memory_reserved",
    "cpu_saved",
    "memory_saved",
    "cpu_saved_with_autoscaler",
    "uncertain_cpu_saved",
    "uncertain_memory_saved",
];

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
    pub containers: f64,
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
}

/// What the containers that have a recommendation use, by their newest samples of the last hour.
#[derive(Clone, Copy, Default, sqlx::FromRow)]
pub struct Usage {
    pub cpu_used: f64,
    pub memory_used: f64,
}

#[derive(sqlx::FromRow)]
pub struct Group {
    pub name: String,
    #[sqlx(flatten)]
    pub totals: Totals,
}

#[derive(sqlx::FromRow)]
pub struct GroupUsage {
    pub name: String,
    #[sqlx(flatten)]
    pub usage: Usage,
}

/// Appends the join with `clusters`, and the `WHERE` clause. The join is an outer one so that PostgreSQL can leave it out.
fn push_filter(query: &mut QueryBuilder<Postgres>, filter: Filter<'_>, tier: Tier) {
    query.push(" LEFT JOIN clusters c ON c.id = cluster_id WHERE true");
    push_any_of(query, "c.name", filter.clusters);
    filter.push_kind(query, WORKLOAD_KIND);
    filter.push_visible_objects(query);
    tier.push_label(query, filter);
    filter.push_lower_case_search(query, "workload", WORKLOAD_NAME);
    push_equals(query, "namespace", filter.namespace);
    push_equals(query, WORKLOAD_NAME, filter.name);
}

/// Appends a `FROM` clause with a row for each cluster that has advice, in each group if there is a grouping.
fn push_clusters(query: &mut QueryBuilder<Postgres>, filter: Filter<'_>, group_by: Option<&GroupBy>) {
    let tier = Tier::of(filter, group_by);
    query.push(" FROM (SELECT ");
    if let Some(group_by) = group_by {
        tier.push_group_name(query, group_by, "c.name");
        query.push(" AS name, ");
    }
    query.push(format!("cluster_id, {} FROM {} t", sum_each(AMOUNTS), tier.view("advice")));
    push_filter(query, filter, tier);
    query.push(if group_by.is_some() { " GROUP BY 1, 2" } else { " GROUP BY 1" });
    query.push(" HAVING sum(containers) > 0) AS clusters");
}

/// Appends the columns of [`Usage`], and the `FROM` and `WHERE` clauses.
fn push_usage(query: &mut QueryBuilder<Postgres>, filter: Filter<'_>, tier: Tier) {
    query.push(sum_each(&["cpu_used", "memory_used"]));
    if tier == Tier::Objects {
        query.push(
            " FROM recommendations t JOIN (SELECT series_id, slot, cpu_used, memory_used FROM use_amounts) u USING (series_id)",
        );
    } else {
        query.push(format!(" FROM {} t", tier.view("use")));
    }
    push_filter(query, filter, tier);
    query.push(" AND slot > (SELECT micros(now() - interval '1 hour') / 300000000)");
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
        "SELECT id, (SELECT name FROM clusters WHERE id = cluster_id) AS cluster, rank, cpu_saved, memory_saved,
                cpu_saved_with_autoscaler, body, labels, (SELECT last_sample FROM series WHERE id = page.id),
                (SELECT count(*) FROM oom_kills WHERE series_id = page.id) AS kills
         FROM (SELECT * FROM (SELECT series_id AS id, rank
         FROM (SELECT *, {rank} AS rank FROM recommendations"
    ));
    if let Some(after) = window.after {
        query.push(format!(" WHERE ({rank}, series_id) > (")).push_bind(after.rank);
        query.push(", ").push_bind(after.series_id).push(")");
    }
    if reach == Reach::Leaders {
        query.push(format!(" ORDER BY rank, series_id LIMIT {LEADERS}"));
    }
    query.push(") t");
    push_filter(&mut query, filter, Tier::Objects);
    if reach == Reach::All {
        // This keeps the planner from going by rank, in which order all that pass the filter may come last.
        query.push(" OFFSET 0");
    }
    query.push(") AS ranked ORDER BY rank, id LIMIT ").push_bind(window.limit);
    query.push(") AS page JOIN recommendations ON series_id = page.id ORDER BY rank, id");
    // The best plan depends on the filter's values, so these statements are planned afresh each time.
    query.build_query_as().persistent(false).fetch_all(executor).await
}

pub async fn totals(executor: impl PgExecutor<'_>, filter: Filter<'_>) -> sqlx::Result<Totals> {
    let mut query = QueryBuilder::new(format!("SELECT count(*) AS clusters, {}", sum_each(AMOUNTS)));
    push_clusters(&mut query, filter, None);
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
    let mut query = QueryBuilder::new(format!("SELECT name, count(*) AS clusters, {}", sum_each(AMOUNTS)));
    push_clusters(&mut query, filter, Some(group_by));
    query.push(" GROUP BY 1 ORDER BY sum(cpu_saved + cpu_saved_with_autoscaler) * ").push_bind(weights.millicore);
    query.push(" + sum(memory_saved) * ").push_bind(weights.byte);
    query.push(" DESC, 1 LIMIT ").push_bind(limit);
    query.build_query_as().persistent(false).fetch_all(executor).await
}

pub async fn usage(executor: impl PgExecutor<'_>, filter: Filter<'_>) -> sqlx::Result<Usage> {
    let mut query = QueryBuilder::new("SELECT ");
    push_usage(&mut query, filter, Tier::of(filter, None));
    query.build_query_as().persistent(false).fetch_one(executor).await
}

/// Has a row for each of the named groups that uses something, and perhaps for some that use nothing.
pub async fn usage_by_group(
    executor: impl PgExecutor<'_>,
    filter: Filter<'_>,
    group_by: &GroupBy,
    names: &[String],
) -> sqlx::Result<Vec<GroupUsage>> {
    let tier = Tier::of(filter, Some(group_by));
    let mut query = QueryBuilder::new("SELECT * FROM (SELECT ");
    tier.push_group_name(&mut query, group_by, "c.name");
    query.push(" AS name, ");
    push_usage(&mut query, filter, tier);
    query.push(" GROUP BY 1) AS groups WHERE name = ANY(").push_bind(names).push(")");
    query.build_query_as().persistent(false).fetch_all(executor).await
}
