//! Sums up the ledger over a period, and prices it.

use std::{collections::BTreeMap, ops::Range};

use shipshape_proto::{
    Timestamp,
    v1::{ListSavingsResponse, Saving, SavingsLine, SavingsRate, SavingsStep, SavingsTotals},
};

use crate::{
    db::{
        page::Filter,
        savings::{
            Line,
            sums::{self, Grouping, LineRow, StepRow, Sums},
        },
        sums::Tier,
    },
    error::CallResult,
    refusal::Refusal,
    service::{Page, Prices, Service, page::parse_group_by},
};

const GIBIBYTE: f64 = (1u64 << 30) as f64;
const MILLICORES_IN_A_CORE: f64 = 1000.0;
const SECONDS_IN_AN_HOUR: f64 = 3600.0;
const HOURS_IN_A_MONTH: f64 = 730.0;
const MOST_STEPS: u32 = 400;
/// A client works out a recent start by its own clock, which may be a little ahead.
const CLOCK_SKEW_SECONDS: f64 = 5.0;
/// No span reaches into this period, so a query for it reads only the present rates.
const NO_PERIOD: Range<f64> = 1e15..1e15;

const FILTERS: &[&str] = &["namespace", "name", "kind", "policy", "time", "search", "label"];

/// The fleet's savings, for metrics.
pub struct SavingsCensus {
    /// The present rate of each line.
    pub lines: Vec<SavingsLine>,
    pub rollbacks_last_day: i64,
    pub oom_kills_last_day: i64,
}

impl Service {
    /// Only the first page has totals and steps.
    pub async fn list_savings(
        &self,
        page: &Page,
        group_by: &str,
        steps: u32,
        prices: Option<&Prices>,
    ) -> CallResult<ListSavingsResponse> {
        page.only_by(FILTERS)?;
        let grouping = parse_grouping(group_by)?;
        let filter = page.filter();
        check_period(filter, steps)?;
        // A page token has the time of the first page, so that all pages cover one period and sort alike.
        let (now, offset): (f64, usize) = match page.after()? {
            Some(position) => position,
            None => (self.moment().await?.seconds, 0),
        };
        if filter.since.is_some_and(|since| since > now + CLOCK_SKEW_SECONDS) {
            return Err(Refusal::invalid_argument("since must not be in the future").into());
        }
        let end = filter.until.unwrap_or(now).min(now);
        let period = filter.since.unwrap_or(0.0).min(end)..end;

        let rows = sums::by_line(&self.pool, filter, &grouping, &period);
        let steps = self.saving_steps(filter, &period, if page.is_first() { steps } else { 0 }, prices);
        let (rows, steps) = tokio::try_join!(rows, steps)?;
        let rows = if matches!(grouping, Grouping::Whole) { every_line(&rows) } else { largest_group_first(rows) };
        let mut response = ListSavingsResponse { steps, ..ListSavingsResponse::default() };
        if page.is_first() {
            response.totals = Some(SavingsTotals {
                since: filter.since.map(|_| timestamp(period.start)),
                until: Some(timestamp(period.end)),
                ..totals_message(&rows, prices)
            });
        }
        let remaining = rows.into_iter().enumerate().skip(offset).collect();
        let (rows, next_page_token) = page.cut(remaining, |(index, _): &(usize, LineRow)| (now, index + 1));
        let items = rows.into_iter().map(|(_, row)| line_message(row, prices)).collect();
        Ok(ListSavingsResponse { items, next_page_token, ..response })
    }

    async fn saving_steps(
        &self,
        filter: Filter<'_>,
        period: &Range<f64>,
        steps: u32,
        prices: Option<&Prices>,
    ) -> sqlx::Result<Vec<SavingsStep>> {
        if steps == 0 || period.is_empty() {
            return Ok(vec![]);
        }
        let rows = sums::by_step(&self.pool, filter, period, steps).await?;
        Ok(step_messages(&rows, period, steps, prices))
    }

    /// What resizes and adopted advice save now, among the workloads that the page's filters select.
    pub async fn achieved(&self, page: &Page, prices: Option<&Prices>) -> CallResult<Saving> {
        let filter = page.filter();
        let mut rows = if Tier::of(filter, None) == Tier::Objects {
            sums::by_line(&self.pool, filter, &Grouping::Whole, &NO_PERIOD).await?
        } else {
            sums::present_by_line(&self.pool, Some(filter)).await?
        };
        rows.retain(|row| row.line != Line::FreedStorage);
        let SavingsRate { cpu_cores, memory_gib, money_per_month, .. } =
            totals_message(&rows, prices).now.unwrap_or_default();
        Ok(Saving { cpu_cores, memory_gib, money_per_month })
    }

    pub async fn savings_census(&self, prices: Option<&Prices>) -> sqlx::Result<SavingsCensus> {
        let rows = sums::present_by_line(&self.pool, None).await?;
        let harms = sums::harms_of_last_day(&self.pool).await?;
        Ok(SavingsCensus {
            lines: every_line(&rows).into_iter().map(|row| line_message(row, prices)).collect(),
            rollbacks_last_day: harms.rollbacks,
            oom_kills_last_day: harms.oom_kills,
        })
    }
}

fn parse_grouping(text: &str) -> Result<Grouping, Refusal> {
    match text {
        "" => Ok(Grouping::Whole),
        "policy" => Ok(Grouping::Policy),
        _ if matches!(text, "cluster" | "namespace") || text.starts_with("label:") => {
            parse_group_by(text).map(Grouping::By)
        }
        _ => Err(Refusal::invalid_argument("group_by must be cluster, namespace or policy, or label:KEY")),
    }
}

fn check_period(filter: Filter<'_>, steps: u32) -> Result<(), Refusal> {
    if steps > MOST_STEPS {
        return Err(Refusal::invalid_argument(format!("a period can have up to {MOST_STEPS} steps")));
    }
    if steps > 0 && filter.since.is_none() {
        return Err(Refusal::invalid_argument("steps need a period with a start, so give since"));
    }
    Ok(())
}

/// With no groups, each line is listed even if it has saved nothing.
fn every_line(rows: &[LineRow]) -> Vec<LineRow> {
    let sums_of = |line| rows.iter().find(|row| row.line == line).map(|row| row.sums).unwrap_or_default();
    Line::ALL.map(|line| LineRow { name: String::new(), line, sums: sums_of(line) }).into()
}

/// Groups are ranked by their CPU, and the lines of each stay together.
fn largest_group_first(mut rows: Vec<LineRow>) -> Vec<LineRow> {
    let mut cpu_by_group = BTreeMap::<String, i64>::new();
    for row in &rows {
        let sum = cpu_by_group.entry(row.name.clone()).or_default();
        *sum = sum.saturating_add(row.sums.cpu_seconds as i64);
    }
    rows.sort_by_cached_key(|row| (std::cmp::Reverse(cpu_by_group[&row.name]), row.name.clone(), row.line));
    rows
}

/// Cores, GiB of memory and GiB of storage, or the same times a number of hours.
#[derive(Clone, Copy)]
struct Quantities {
    cores: f64,
    memory_gib: f64,
    storage_gib: f64,
}

impl Quantities {
    fn new(millicores: f64, memory_bytes: f64, storage_bytes: f64) -> Self {
        Self {
            cores: millicores / MILLICORES_IN_A_CORE,
            memory_gib: memory_bytes / GIBIBYTE,
            storage_gib: storage_bytes / GIBIBYTE,
        }
    }

    fn hours_of(sums: &Sums) -> Self {
        let hours = |seconds: f64| seconds / SECONDS_IN_AN_HOUR;
        Self::new(hours(sums.cpu_seconds), hours(sums.memory_seconds), hours(sums.storage_seconds))
    }

    fn cost(self, prices: &Prices) -> f64 {
        let of_storage = self.storage_gib * prices.storage_gibibyte_hour.unwrap_or(0.0);
        self.cores * prices.core_hour + self.memory_gib * prices.gibibyte_hour + of_storage
    }

    fn rate_message(self, prices: Option<&Prices>) -> SavingsRate {
        SavingsRate {
            cpu_cores: rounded(self.cores),
            memory_gib: rounded(self.memory_gib),
            storage_gib: rounded(self.storage_gib),
            money_per_month: prices.map(|prices| rounded(self.cost(prices) * HOURS_IN_A_MONTH)),
        }
    }
}

fn line_message(LineRow { name, line, sums }: LineRow, prices: Option<&Prices>) -> SavingsLine {
    let prices = prices.filter(|prices| line != Line::FreedStorage || prices.storage_gibibyte_hour.is_some());
    let SavingsTotals { cpu_core_hours, memory_gib_hours, storage_gib_hours, money, rollbacks, oom_kills, now, .. } =
        sums_message(&sums, prices);
    let line = line.as_str().into();
    SavingsLine { name, line, cpu_core_hours, memory_gib_hours, storage_gib_hours, money, rollbacks, oom_kills, now }
}

fn totals_message(rows: &[LineRow], prices: Option<&Prices>) -> SavingsTotals {
    let mut total = Sums::default();
    for LineRow { sums, .. } in rows {
        total.cpu_seconds += sums.cpu_seconds;
        total.memory_seconds += sums.memory_seconds;
        total.storage_seconds += sums.storage_seconds;
        total.rollbacks += sums.rollbacks;
        total.oom_kills += sums.oom_kills;
        total.cpu += sums.cpu;
        total.memory += sums.memory;
        total.storage += sums.storage;
    }
    sums_message(&total, prices)
}

fn sums_message(sums: &Sums, prices: Option<&Prices>) -> SavingsTotals {
    let hours = Quantities::hours_of(sums);
    SavingsTotals {
        cpu_core_hours: rounded(hours.cores),
        memory_gib_hours: rounded(hours.memory_gib),
        storage_gib_hours: rounded(hours.storage_gib),
        money: prices.map(|prices| rounded(hours.cost(prices))),
        rollbacks: sums.rollbacks as u32,
        oom_kills: sums.oom_kills as u32,
        now: Some(Quantities::new(sums.cpu, sums.memory, sums.storage).rate_message(prices)),
        currency: prices.map(|prices| prices.currency.clone()).unwrap_or_default(),
        since: None,
        until: None,
    }
}

fn step_messages(rows: &[StepRow], period: &Range<f64>, steps: u32, prices: Option<&Prices>) -> Vec<SavingsStep> {
    let width = (period.end - period.start) / f64::from(steps);
    let message = |step: u32| {
        let mean = match rows.iter().find(|row| row.step == i64::from(step)) {
            Some(row) => Quantities::new(row.cpu, row.memory, row.storage),
            None => Quantities::new(0.0, 0.0, 0.0),
        };
        let since = Some(timestamp(period.start + width * f64::from(step)));
        SavingsStep { since, mean: Some(mean.rate_message(prices)) }
    };
    (0..steps).map(message).collect()
}

fn timestamp(unix_seconds: f64) -> Timestamp {
    Timestamp::from_micros((unix_seconds * 1e6).round() as i64)
}

/// Drops the noise of sums, and keeps what a millicore saves in a second. Adding zero turns a negative zero into a
/// plain one.
fn rounded(figure: f64) -> f64 {
    (figure * 1e9).round() / 1e9 + 0.0
}
