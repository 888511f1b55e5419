//! Lists recommendations with the largest saving first, and sums and prices the savings.

#[cfg(test)]
mod tests;

use std::collections::HashMap;

use prost::Message;
use shipshape_proto::{
    Timestamp,
    v1::{ListRecommendationsResponse, Recommendation, RecommendationTotals, Saving, SavingsGroup},
};

use super::{Page, Service, page::parse_group_by};
use crate::{
    db::{
        self,
        page::{GroupBy, Reach, Window},
        rank_indexes::RankIndex,
        recommendations::{Group, RankKey, RecommendationRow, Totals, Usage, Weights},
    },
    error::CallResult,
};

const GIBIBYTE: f64 = (1u64 << 30) as f64;
const MILLICORES_IN_A_CORE: f64 = 1000.0;
const HOURS_IN_A_MONTH: f64 = 730.0;
/// With no prices, a core ranks as this many GiB, which is about how the large clouds price them.
const GIBIBYTES_FOR_A_CORE: f64 = 7.5;
/// A rank is a whole number. Saving a core or a GiB, whichever costs more, is worth this many.
const RANK_RESOLUTION: f64 = 1e6;

const FILTERS: &[&str] = &["namespace", "name", "kind", "search", "label"];

/// What it costs to reserve CPU and memory.
#[derive(Clone, Debug)]
pub struct Prices {
    pub core_hour: f64,
    pub gibibyte_hour: f64,
    /// Of a volume.
    pub storage_gibibyte_hour: Option<f64>,
    pub currency: String,
}

/// What a core and a GiB are worth, relative to each other.
struct Worth {
    core: f64,
    gibibyte: f64,
}

impl Worth {
    fn of(prices: Option<&Prices>) -> Self {
        match prices {
            Some(prices) => Self { core: prices.core_hour, gibibyte: prices.gibibyte_hour },
            None => Self { core: GIBIBYTES_FOR_A_CORE, gibibyte: 1.0 },
        }
    }

    fn weights(&self) -> Weights {
        Weights { millicore: self.core / MILLICORES_IN_A_CORE, byte: self.gibibyte / GIBIBYTE }
    }

    fn scaled_for_ranks(&self) -> Self {
        // The floor keeps the scale finite if both prices are zero.
        let dearer = self.core.max(self.gibibyte).max(f64::MIN_POSITIVE.sqrt());
        let scale = RANK_RESOLUTION / dearer;
        Self { core: scale * self.core, gibibyte: scale * self.gibibyte }
    }
}

pub(super) fn rank_index(prices: Option<&Prices>) -> RankIndex {
    rank_weights(prices).rank_index()
}

fn rank_weights(prices: Option<&Prices>) -> Weights {
    Worth::of(prices).scaled_for_ranks().weights()
}

impl Service {
    /// Only the first page has totals.
    pub async fn recommendations(
        &self,
        page: &Page,
        prices: Option<&Prices>,
    ) -> CallResult<ListRecommendationsResponse> {
        page.only_by(FILTERS)?;
        let after = page.after()?.map(|(rank, series_id)| RankKey { rank, series_id });
        let rows = self.ranked_rows(page, rank_weights(prices), after);
        let (rows, totals) = tokio::try_join!(rows, self.recommendation_totals(page, prices))?;
        let (rows, next_page_token) = page.cut(rows, |row| (row.rank, row.id));
        let items = rows.into_iter().map(|row| recommendation_message(row, prices)).collect::<sqlx::Result<_>>()?;
        Ok(ListRecommendationsResponse { items, next_page_token, totals })
    }

    async fn recommendation_totals(
        &self,
        page: &Page,
        prices: Option<&Prices>,
    ) -> sqlx::Result<Option<RecommendationTotals>> {
        if !page.is_first() {
            return Ok(None);
        }
        let totals = db::recommendations::totals(&self.pool, page.filter()).await?;
        let usage = if page.skips_usage {
            Usage::default()
        } else {
            db::recommendations::usage(&self.pool, page.filter()).await?
        };
        Ok(Some(totals_message(&totals, usage, prices)))
    }

    async fn ranked_rows(
        &self,
        page: &Page,
        weights: Weights,
        after: Option<RankKey>,
    ) -> sqlx::Result<Vec<RecommendationRow>> {
        let limit = page.fetch();
        let list =
            |reach| db::recommendations::list(&self.pool, page.filter(), weights, reach, Window { after, limit });
        // One cluster's rows are quickly read, and are seldom among a large fleet's leaders.
        if !page.names_a_cluster {
            let leaders = list(Reach::Leaders).await?;
            if leaders.len() as i64 == limit {
                return Ok(leaders);
            }
        }
        list(Reach::All).await
    }

    pub async fn savings(&self, page: &Page, group_by: &str, prices: Option<&Prices>) -> CallResult<Vec<SavingsGroup>> {
        page.only_by(FILTERS)?;
        let group_by = parse_group_by(group_by)?;
        let weights = Worth::of(prices).weights();
        let groups =
            db::recommendations::totals_by_group(&self.pool, page.filter(), &group_by, weights, page.size()).await?;
        let usages = self.usage_of_groups(page, &group_by, &groups).await?;
        let messages = groups.into_iter().map(|Group { name, totals }| {
            let usage = usages.get(&name).copied().unwrap_or_default();
            SavingsGroup { name, totals: Some(totals_message(&totals, usage, prices)) }
        });
        Ok(messages.collect())
    }

    /// By the group's name.
    async fn usage_of_groups(
        &self,
        page: &Page,
        group_by: &GroupBy,
        groups: &[Group],
    ) -> sqlx::Result<HashMap<String, Usage>> {
        if page.skips_usage {
            return Ok(HashMap::new());
        }
        let names: Vec<String> = groups.iter().map(|group| group.name.clone()).collect();
        let rows = db::recommendations::usage_by_group(&self.pool, page.filter(), group_by, &names).await?;
        Ok(rows.into_iter().map(|row| (row.name, row.usage)).collect())
    }
}

fn recommendation_message(row: RecommendationRow, prices: Option<&Prices>) -> sqlx::Result<Recommendation> {
    let stored = db::stored(Recommendation::decode(row.body.as_slice()))?;
    Ok(Recommendation {
        cluster: row.cluster,
        last_sample_at: row.last_sample.map(|seconds| Timestamp { seconds, nanos: 0 }),
        saving: Some(saving(row.cpu_saved, row.memory_saved, prices)),
        saving_with_autoscaler_change: Some(saving(row.cpu_saved_with_autoscaler, 0.0, prices)),
        oom_kills: row.kills as u32,
        labels: row.labels.unwrap_or_default().0,
        ..stored
    })
}

fn totals_message(totals: &Totals, usage: Usage, prices: Option<&Prices>) -> RecommendationTotals {
    RecommendationTotals {
        containers: totals.containers as u32,
        clusters: totals.clusters as u32,
        reserved_cpu_cores: rounded_cores(totals.cpu_reserved),
        reserved_memory_gib: rounded_gibibytes(totals.memory_reserved),
        used_cpu_cores: rounded_cores(usage.cpu_used),
        used_memory_gib: rounded_gibibytes(usage.memory_used),
        saving: Some(saving(totals.cpu_saved, totals.memory_saved, prices)),
        uncertain_saving: Some(saving(totals.uncertain_cpu_saved, totals.uncertain_memory_saved, prices)),
        saving_with_autoscaler_change: Some(saving(totals.cpu_saved_with_autoscaler, 0.0, prices)),
        achieved: None,
        currency: prices.map(|prices| prices.currency.clone()).unwrap_or_default(),
    }
}

fn saving(millicores: f64, bytes: f64, prices: Option<&Prices>) -> Saving {
    let money_per_month = prices.map(|prices| {
        let per_hour = millicores / MILLICORES_IN_A_CORE * prices.core_hour + bytes / GIBIBYTE * prices.gibibyte_hour;
        rounded(per_hour * HOURS_IN_A_MONTH, 1e2)
    });
    Saving { cpu_cores: rounded_cores(millicores), memory_gib: rounded_gibibytes(bytes), money_per_month }
}

fn rounded_cores(millicores: f64) -> f64 {
    rounded(millicores / MILLICORES_IN_A_CORE, 1e3)
}

fn rounded_gibibytes(bytes: f64) -> f64 {
    rounded(bytes / GIBIBYTE, 1e3)
}

/// Rounds to a multiple of `1 / parts`. Adding zero turns a negative zero into a plain one.
fn rounded(figure: f64, parts: f64) -> f64 {
    (figure * parts).round() / parts + 0.0
}
