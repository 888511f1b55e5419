//! Reads the listings of findings and of surveys, and the findings' sums.

use serde::{Deserialize, Serialize};
use shipshape_crds::selector::Labels;
use shipshape_proto::v1::OmittedCheck;
use sqlx::{PgExecutor, Postgres, QueryBuilder, types::Json};

use super::Details;
use crate::db::{
    page::{Filter, GroupBy, LEADERS, Reach, Window, push_any_of, push_equals},
    rank_indexes::{RankIndex, float_literal},
    sums::{Tier, sum_each},
};

/// The columns that the views of findings sum.
const AMOUNTS: &[&str] = &[
    "findings",
    "data_bytes",
    "storage_bytes",
    "load_balancers",
    "millicores",
    "memory_bytes",
    "lacking_millicores",
    "lacking_memory_bytes",
];

/// The columns of [`Totals`], from a row with the [`AMOUNTS`] of each cluster.
const TOTALS: &str = "
    coalesce(sum(findings), 0)::bigint AS findings, count(*) AS clusters,
    least(greatest(sum(data_bytes), 0), 9e18)::bigint AS data_bytes,
    least(greatest(sum(storage_bytes), 0), 9e18)::bigint AS storage_bytes,
    coalesce(sum(load_balancers), 0)::bigint AS load_balancers,
    coalesce(sum(millicores), 0) / 1000 AS cpu_cores, coalesce(sum(memory_bytes), 0) / 2 ^ 30 AS memory_gib,
    coalesce(sum(lacking_millicores), 0) / 1000 AS lacking_cpu_cores,
    coalesce(sum(lacking_memory_bytes), 0) / 2 ^ 30 AS lacking_memory_gib";

/// A survey may find a RoleBinding with capitals in its name. The findings about sizes are of workloads, which have none.
const LOWER_CASE_NAME: &str = "CASE WHEN series_id IS NULL THEN lower(t.name) ELSE t.name END";

/// The first fields of [`FindingKey`], which are all that the index has.
const RANKS: &str = "saving_rank, urgency, lack_rank, data_rank";
/// The fields of [`FindingKey`], in their order.
const FINDING_ORDER: &str = "saving_rank, urgency, lack_rank, data_rank, cluster, namespace, kind, name, container";

/// The findings that a listing is to have.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub filter: Filter<'a>,
    pub finding_type: Option<&'a str>,
    pub check: Option<&'a str>,
}

pub enum Grouping {
    By(GroupBy),
    Type,
    Check,
}

/// How findings are sorted. A rank is a whole number, so that it comes back from a page token exactly.
pub struct Ranking {
    /// These four are what one of each is worth.
    pub core: f64,
    pub memory_gib: f64,
    pub storage_gib: f64,
    pub load_balancer: f64,
    /// The order of the types among findings that are worth the same.
    pub types: Vec<&'static str>,
}

/// It names its finding, and so keeps its place when a new survey has replaced the rows.
#[derive(Clone, Serialize, Deserialize, sqlx::FromRow)]
pub struct FindingKey {
    saving_rank: i64,
    urgency: i32,
    lack_rank: i64,
    data_rank: i64,
    pub cluster: String,
    pub namespace: String,
    pub kind: String,
    pub name: String,
    pub container: String,
}

#[derive(sqlx::FromRow)]
pub struct FindingRow {
    #[sqlx(flatten)]
    pub key: FindingKey,
    pub finding_type: String,
    pub check_name: String,
    pub data_bytes: i64,
    pub storage_bytes: i64,
    pub is_load_balancer: bool,
    pub cpu_cores: f64,
    pub memory_gib: f64,
    pub labels: Option<Json<Labels>>,
    pub details: Json<Details>,
}

#[derive(sqlx::FromRow)]
pub struct Totals {
    pub findings: i64,
    pub clusters: i64,
    pub data_bytes: i64,
    pub storage_bytes: i64,
    pub load_balancers: i64,
    pub cpu_cores: f64,
    pub memory_gib: f64,
    pub lacking_cpu_cores: f64,
    pub lacking_memory_gib: f64,
}

#[derive(Clone, Serialize, Deserialize, sqlx::FromRow)]
pub struct GroupKey {
    saving_rank: i64,
    count_rank: i64,
    pub name: String,
}

#[derive(sqlx::FromRow)]
pub struct GroupRow {
    #[sqlx(flatten)]
    pub key: GroupKey,
    #[sqlx(flatten)]
    pub totals: Totals,
}

/// A cluster whose agent has reported nothing has the defaults.
#[derive(sqlx::FromRow)]
pub struct SurveyRow {
    pub cluster: String,
    pub is_off: bool,
    /// Unix seconds.
    pub started_at: Option<i64>,
    pub findings_left_out: i32,
    pub omitted_checks: Json<Vec<OmittedCheck>>,
    pub failure: Option<String>,
}

impl Grouping {
    fn group_by(&self) -> Option<&GroupBy> {
        match self {
            Self::By(group_by) => Some(group_by),
            Self::Type | Self::Check => None,
        }
    }

    fn push_name(&self, query: &mut QueryBuilder<Postgres>, tier: Tier) {
        match self {
            Self::By(group_by) => tier.push_group_name(query, group_by, "c.name"),
            Self::Type => {
                query.push("finding_type");
            }
            Self::Check => {
                query.push("check_name");
            }
        }
    }
}

impl Selection<'_> {
    /// Whether it goes by anything but the cluster.
    pub fn is_narrowed(&self) -> bool {
        let Filter { visible_namespaces, namespace, name, kind, search, label, .. } = self.filter;
        let texts = [namespace, name, kind, search, self.finding_type, self.check];
        texts.iter().any(Option::is_some) || visible_namespaces.is_some() || label.is_some()
    }

    /// Appends a `FROM` clause with a row for each cluster that has findings, in each group if there is a grouping.
    fn push_clusters(&self, query: &mut QueryBuilder<Postgres>, grouping: Option<&Grouping>) {
        let tier = Tier::of(self.filter, grouping.and_then(Grouping::group_by));
        query.push(" FROM (SELECT ");
        if let Some(grouping) = grouping {
            grouping.push_name(query, tier);
            query.push(" AS name, ");
        }
        query.push(format!("cluster_id, {} FROM {} t", sum_each(AMOUNTS), tier.view("finding")));
        self.push_filter(query, tier);
        query.push(if grouping.is_some() { " GROUP BY 1, 2" } else { " GROUP BY 1" });
        query.push(" HAVING sum(findings) > 0) AS clusters");
    }

    /// Appends the join with `clusters`, and the `WHERE` clause. The join is an outer one so that PostgreSQL can leave it out.
    fn push_filter(&self, query: &mut QueryBuilder<Postgres>, tier: Tier) {
        let Self { filter, finding_type, check } = *self;
        query.push(" LEFT JOIN clusters c ON c.id = cluster_id WHERE true");
        push_any_of(query, "c.name", filter.clusters);
        filter.push_visible_objects(query);
        filter.push_kind(query, "kind");
        tier.push_label(query, filter);
        filter.push_lower_case_search(query, LOWER_CASE_NAME, LOWER_CASE_NAME);
        push_equals(query, "namespace", filter.namespace);
        push_equals(query, "t.name", filter.name);
        push_equals(query, "finding_type", finding_type);
        push_equals(query, "check_name", check);
    }
}

impl Ranking {
    /// What a row is worth, given the expression for its number of load balancers.
    fn worth(&self, load_balancers: &str) -> String {
        let terms = [
            ("cpu_cores", self.core),
            ("memory_gib", self.memory_gib),
            ("storage_bytes / 2 ^ 30", self.storage_gib),
            (load_balancers, self.load_balancer),
        ];
        terms.map(|(amount, weight)| format!("{amount} * {}", float_literal(weight))).join(" + ")
    }

    /// The expressions for the first four fields of [`FindingKey`]. An undersized container's worth is negative.
    fn ranks(&self) -> [String; 4] {
        let worth = self.worth("is_load_balancer::integer");
        let types = self.types.join(",");
        [
            format!("(-least(greatest({worth}, 0), 9e18)::bigint)"),
            format!("(coalesce(array_position('{{{types}}}'::text[], finding_type), 0))"),
            format!("(-least(abs({worth}), 9e18)::bigint)"),
            "(-data_bytes)".into(),
        ]
    }

    pub fn index(&self) -> RankIndex {
        RankIndex { table: "findings", columns: self.ranks().join(", ") }
    }
}

pub async fn findings(
    executor: impl PgExecutor<'_>,
    selection: Selection<'_>,
    ranking: &Ranking,
    reach: Reach,
    window: Window<FindingKey>,
) -> sqlx::Result<Vec<FindingRow>> {
    let [saving_rank, urgency, lack_rank, data_rank] = ranking.ranks();
    let mut query = QueryBuilder::new(format!(
        "SELECT * FROM (SELECT t.*, c.name AS cluster FROM (SELECT * FROM (
             SELECT *, {saving_rank} AS saving_rank, {urgency} AS urgency, {lack_rank} AS lack_rank, {data_rank} AS data_rank
             FROM findings
         ) AS ranked"
    ));
    if let Some(after) = &window.after {
        query.push(format!(" WHERE ({RANKS}) >= (")).push_bind(after.saving_rank).push(", ").push_bind(after.urgency);
        query.push(", ").push_bind(after.lack_rank).push(", ").push_bind(after.data_rank).push(")");
    }
    if reach == Reach::Leaders {
        query.push(format!(" ORDER BY {RANKS} FETCH FIRST {LEADERS} ROWS WITH TIES"));
    }
    query.push(") t");
    selection.push_filter(&mut query, Tier::Objects);
    if selection.is_narrowed() {
        // This keeps the planner from going by rank, in which order all that pass the filter may come last.
        query.push(" OFFSET 0");
    }
    query.push(") AS selected");
    if let Some(after) = window.after {
        query.push(format!(" WHERE ({FINDING_ORDER}) > ("));
        let mut values = query.separated(", ");
        values.push_bind(after.saving_rank).push_bind(after.urgency).push_bind(after.lack_rank);
        values.push_bind(after.data_rank).push_bind(after.cluster).push_bind(after.namespace);
        values.push_bind(after.kind).push_bind(after.name).push_bind(after.container);
        query.push(")");
    }
    query.push(format!(" ORDER BY {FINDING_ORDER} LIMIT ")).push_bind(window.limit);
    // The best plan depends on the filter's values, so these statements are planned afresh each time.
    query.build_query_as().persistent(false).fetch_all(executor).await
}

pub async fn totals(executor: impl PgExecutor<'_>, selection: Selection<'_>) -> sqlx::Result<Totals> {
    let mut query = QueryBuilder::new("SELECT ");
    query.push(TOTALS);
    selection.push_clusters(&mut query, None);
    query.build_query_as().persistent(false).fetch_one(executor).await
}

/// Lists the group that would free the most first, and then the one with the most findings.
pub async fn groups(
    executor: impl PgExecutor<'_>,
    selection: Selection<'_>,
    grouping: &Grouping,
    ranking: &Ranking,
    window: Window<GroupKey>,
) -> sqlx::Result<Vec<GroupRow>> {
    // The sums are exact, so a rank does not depend on the order of the rows.
    let worth = ranking.worth("load_balancers");
    let mut query = QueryBuilder::new(format!(
        "SELECT * FROM (SELECT *, -findings AS count_rank, -least({worth}, 9e18)::bigint AS saving_rank
         FROM (SELECT name, {TOTALS}"
    ));
    selection.push_clusters(&mut query, Some(grouping));
    query.push(" GROUP BY 1) AS groups) AS ranked");
    if let Some(after) = window.after {
        query.push(" WHERE (saving_rank, count_rank, name) > (").push_bind(after.saving_rank);
        query.push(", ").push_bind(after.count_rank).push(", ").push_bind(after.name).push(")");
    }
    query.push(" ORDER BY saving_rank, count_rank, name LIMIT ").push_bind(window.limit);
    query.build_query_as().persistent(false).fetch_all(executor).await
}

/// The window's key is a cluster's name.
pub async fn surveys(
    executor: impl PgExecutor<'_>,
    clusters: Option<&[String]>,
    window: Window<String>,
) -> sqlx::Result<Vec<SurveyRow>> {
    let mut query = QueryBuilder::<Postgres>::new(
        "SELECT c.name AS cluster, coalesce(s.is_off, false) AS is_off, s.started_at, s.failure,
                coalesce(s.findings_left_out, 0) AS findings_left_out, coalesce(s.omitted_checks, '[]') AS omitted_checks
         FROM clusters c LEFT JOIN surveys s ON s.cluster_id = c.id WHERE true",
    );
    push_any_of(&mut query, "c.name", clusters);
    if let Some(after) = window.after {
        query.push(" AND c.name > ").push_bind(after);
    }
    query.push(" ORDER BY c.name LIMIT ").push_bind(window.limit);
    query.build_query_as().fetch_all(executor).await
}
