//! Lists findings and their groups, in the order and at the prices of `shipshape scan`.

use shipshape_core::waste::{CHECKS, Check, FindingType};
use shipshape_crds::selector::ClusterSelector;
use shipshape_proto::v1::{
    Finding, FindingGroup, FindingTotals, ListFindingGroupsRequest, ListFindingGroupsResponse, ListFindingsRequest,
    ListFindingsResponse, Query,
};
use shipshape_render::findings::{Prices as PriceList, Rank, Totals as Amounts};

use crate::{
    access::Caller,
    db::{
        self,
        findings::{
            Details,
            listing::{self, FindingKey, FindingRow, Grouping, Ranking, Selection, Totals},
        },
        page::{GroupBy, Reach, Window},
        rank_indexes::RankIndex,
    },
    error::CallResult,
    refusal::Refusal,
    service::{Page, Prices, Service, page::parse_group_by},
};

const FILTERS: &[&str] = &["namespace", "name", "kind", "search", "label"];
/// A rank is a whole number. One of the dearest thing is worth this many.
const RANK_RESOLUTION: f64 = 1e9;

impl Service {
    /// Only the first page has totals.
    pub async fn findings(
        &self,
        request: ListFindingsRequest,
        caller: &Caller,
        prices: Option<&Prices>,
    ) -> CallResult<ListFindingsResponse> {
        let page = self.page_in_clusters(request.query, &request.clusters, caller).await?;
        let selection = selection(&page, &request.r#type, &request.check)?;
        let prices = price_list(prices);
        let ranking = ranking(&prices);
        let rows = self.ranked_findings(&page, selection, &ranking, page.after()?);
        let (rows, totals) = tokio::try_join!(rows, self.totals_on_first_page(&page, selection, &prices))?;
        let (rows, next_page_token) = page.cut(rows, |row| row.key.clone());
        let items = rows.into_iter().map(|row| finding_message(row, &prices)).collect();
        Ok(ListFindingsResponse { items, next_page_token, totals })
    }

    async fn ranked_findings(
        &self,
        page: &Page,
        selection: Selection<'_>,
        ranking: &Ranking,
        after: Option<FindingKey>,
    ) -> sqlx::Result<Vec<FindingRow>> {
        let limit = page.fetch();
        let list =
            |reach| listing::findings(&self.pool, selection, ranking, reach, Window { after: after.clone(), limit });
        // One cluster's rows are quickly read, and are seldom among a large fleet's leaders.
        if selection.is_narrowed() && !page.names_a_cluster {
            let leaders = list(Reach::Leaders).await?;
            if leaders.len() as i64 == limit {
                return Ok(leaders);
            }
        }
        list(Reach::All).await
    }

    /// Only the first page has totals.
    pub async fn finding_groups(
        &self,
        request: ListFindingGroupsRequest,
        caller: &Caller,
        prices: Option<&Prices>,
    ) -> CallResult<ListFindingGroupsResponse> {
        let page = self.page_in_clusters(request.query, &request.clusters, caller).await?;
        let selection = selection(&page, &request.r#type, &request.check)?;
        let grouping = parse_grouping(&request.group_by)?;
        let prices = price_list(prices);
        let window = Window { after: page.after()?, limit: page.fetch() };
        let ranking = ranking(&prices);
        let rows = listing::groups(&self.pool, selection, &grouping, &ranking, window);
        let (rows, totals) = tokio::try_join!(rows, self.totals_on_first_page(&page, selection, &prices))?;
        let (rows, next_page_token) = page.cut(rows, |row| row.key.clone());
        let groups = rows
            .into_iter()
            .map(|row| FindingGroup { name: row.key.name, totals: Some(totals_message(&row.totals, &prices)) });
        let items = groups.collect();
        Ok(ListFindingGroupsResponse { items, next_page_token, totals })
    }

    /// The page for `query`, narrowed to the clusters that `selector` selects. An empty selector excludes none.
    pub(super) async fn page_in_clusters(
        &self,
        query: Option<Query>,
        selector: &str,
        caller: &Caller,
    ) -> CallResult<Page> {
        let mut page = self.page(query, caller).await?;
        if selector.is_empty() {
            return Ok(page);
        }
        let selector =
            selector.parse::<ClusterSelector>().map_err(|error| Refusal::invalid_argument(error.to_string()))?;
        let mut clusters = db::clusters::all(&self.pool).await?;
        clusters.retain(|cluster| page.clusters.as_ref().is_none_or(|names| names.contains(&cluster.name)));
        clusters.retain(|cluster| selector.selects(&cluster.name, &cluster.labels));
        page.clusters = Some(clusters.into_iter().map(|cluster| cluster.name).collect());
        Ok(page)
    }

    async fn totals_on_first_page(
        &self,
        page: &Page,
        selection: Selection<'_>,
        prices: &PriceList,
    ) -> sqlx::Result<Option<FindingTotals>> {
        if !page.is_first() {
            return Ok(None);
        }
        Ok(Some(totals_message(&listing::totals(&self.pool, selection).await?, prices)))
    }
}

/// Refuses an unknown type or check, so that a misspelt one does not pass for a fleet with no such waste.
fn selection<'a>(page: &'a Page, finding_type: &str, check: &str) -> Result<Selection<'a>, Refusal> {
    page.only_by(FILTERS)?;
    let finding_type = (!finding_type.is_empty()).then(|| parse_type(finding_type)).transpose()?;
    let check = (!check.is_empty()).then(|| parse_check(check)).transpose()?;
    Ok(Selection { filter: page.filter(), finding_type, check })
}

fn parse_type(text: &str) -> Result<&'static str, Refusal> {
    let names = FindingType::ALL.map(FindingType::as_str);
    let found = names.into_iter().find(|name| name.eq_ignore_ascii_case(text));
    found.ok_or_else(|| {
        Refusal::invalid_argument(format!("{text:?} is not a type of finding: use one of {}", names.join(", ")))
    })
}

fn parse_check(text: &str) -> Result<&'static str, Refusal> {
    Check::named(text).map(|check| check.name).ok_or_else(|| {
        let names: Vec<&str> = CHECKS.iter().map(|check| check.name).collect();
        Refusal::invalid_argument(format!("{text:?} is not a check: use one of {}", names.join(", ")))
    })
}

fn parse_grouping(text: &str) -> Result<Grouping, Refusal> {
    match text {
        "" | "cluster" => Ok(Grouping::By(GroupBy::Cluster)),
        "type" => Ok(Grouping::Type),
        "check" => Ok(Grouping::Check),
        _ if text == "namespace" || text.starts_with("label:") => parse_group_by(text).map(Grouping::By),
        _ => Err(Refusal::invalid_argument("group_by must be cluster, namespace, type or check, or label:KEY")),
    }
}

fn price_list(prices: Option<&Prices>) -> PriceList {
    let Some(prices) = prices else { return PriceList::default() };
    PriceList {
        core_hour: Some(prices.core_hour),
        gibibyte_hour: Some(prices.gibibyte_hour),
        storage_gibibyte_hour: prices.storage_gibibyte_hour,
        load_balancer_hour: None,
        currency: prices.currency.clone(),
    }
}

pub(in crate::service) fn rank_index(prices: Option<&Prices>) -> RankIndex {
    ranking(&price_list(prices)).index()
}

/// Takes from [`Rank`] what the database needs in order to sort as it does.
fn ranking(prices: &PriceList) -> Ranking {
    let nothing = Amounts::default();
    let units = [
        Amounts { cpu_cores: 1.0, ..nothing },
        Amounts { memory_gib: 1.0, ..nothing },
        Amounts { storage_bytes: 1 << 30, ..nothing },
        Amounts { load_balancers: 1, ..nothing },
    ];
    let worths = units.map(|unit| prices.worth(&unit));
    let dearest = worths.into_iter().fold(f64::MIN_POSITIVE, f64::max);
    let [core, memory_gib, storage_gib, load_balancer] =
        worths.map(|worth| (worth / dearest * RANK_RESOLUTION).round());
    let mut types = FindingType::ALL.map(FindingType::as_str).to_vec();
    types.sort_by_key(|name| Rank::of_group(name, &nothing, prices));
    Ranking { core, memory_gib, storage_gib, load_balancer, types }
}

fn finding_message(row: FindingRow, prices: &PriceList) -> Finding {
    let FindingKey { cluster, namespace, kind, name, container, .. } = row.key;
    let Details { reason, created_at, current, recommended, replicas } = row.details.0;
    let mut finding = Finding {
        cluster,
        r#type: row.finding_type,
        kind,
        namespace,
        name,
        reason,
        created_at,
        check: row.check_name,
        data_bytes: row.data_bytes as u64,
        storage_bytes: row.storage_bytes as u64,
        load_balancer: row.is_load_balancer,
        container,
        current,
        recommended,
        replicas,
        cpu_cores: row.cpu_cores,
        memory_gib: row.memory_gib,
        money_per_month: None,
        labels: row.labels.unwrap_or_default().0,
    };
    finding.money_per_month = prices.money_per_month(&Amounts::of(&finding)).map(rounded);
    finding
}

fn totals_message(totals: &Totals, prices: &PriceList) -> FindingTotals {
    let freed = Amounts {
        cpu_cores: totals.cpu_cores,
        memory_gib: totals.memory_gib,
        storage_bytes: totals.storage_bytes as u64,
        ..Amounts::default()
    };
    FindingTotals {
        findings: totals.findings as u32,
        clusters: totals.clusters as u32,
        data_bytes: totals.data_bytes as u64,
        storage_bytes: freed.storage_bytes,
        load_balancers: totals.load_balancers as u32,
        cpu_cores: rounded(totals.cpu_cores),
        memory_gib: rounded(totals.memory_gib),
        lacking_cpu_cores: rounded(totals.lacking_cpu_cores),
        lacking_memory_gib: rounded(totals.lacking_memory_gib),
        money_per_month: prices.money_per_month(&freed).map(rounded),
        currency: prices.currency.clone(),
    }
}

/// Drops the noise of sums. Adding zero turns a negative zero into a plain one.
fn rounded(figure: f64) -> f64 {
    (figure * 1e6).round() / 1e6 + 0.0
}
