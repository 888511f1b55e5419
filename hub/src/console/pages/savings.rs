//! What has really been saved, beside what advice would still save and the harm that was done.

use maud::{Markup, html};
use shipshape_proto::{Timestamp, v1::*};
use shipshape_render::savings::small_figure;
use tonic::Status;

use super::advice::with_autoscaler_change;
use crate::console::{
    chart::{self, DAY, LegendEntry, Plot, Point, Scale},
    controls::{Grouping, choice, field, filters, groupings, label_fields, pager},
    frame::{Area, PageResult},
    parts::{card_table, empty, heading, or_problem, tile},
    text::{amount, number, saving, several, words},
    visit::Visit,
};

const DEFAULT_PERIOD: i64 = 7 * DAY;
const PERIODS: [(&str, &str); 5] =
    [("1h", "1 hour"), ("24h", "24 hours"), ("", "7 days"), ("30d", "30 days"), ("365d", "1 year")];
const GROUPINGS: [(&str, &str); 4] =
    [("", "Total"), ("cluster", "By cluster"), ("namespace", "By namespace"), ("policy", "By policy")];
const STEPS: u32 = 60;

/// No part is live, because each refresh would sum up the whole period again.
pub async fn page(visit: Visit) -> PageResult {
    let subtitle =
        html! { "Measured against what the pods would have requested without Shipshape, and net of raises." };
    let fields = html! {
        (field(&visit, "Since", "since", "7d or 2026-03-01"))
        (field(&visit, "Until", "until", "now"))
        (field(&visit, "Cluster", "cluster", ""))
        (field(&visit, "Namespace", "namespace", ""))
        (field(&visit, "Policy", "policy", "namespace/name"))
        (label_fields(&visit))
    };
    let savings = or_problem(load(&visit).await);
    let content = html! {
        (heading("Savings", subtitle, choice(&visit, "Period", "since", &PERIODS)))
        section.card { (filters(&visit, "/savings", &["by"], fields)) }
        (savings)
    };
    visit.page(Area::Savings, "Savings", content)
}

async fn load(visit: &Visit) -> Result<Markup, Status> {
    let grouping = Grouping::of(visit);
    let mut query = visit.query()?;
    let ends_now = query.until.is_none();
    let end = query.until.unwrap_or_else(|| jiff::Timestamp::now().into());
    query.since = query.since.or(Some(Timestamp { seconds: end.seconds - DEFAULT_PERIOD, nanos: 0 }));
    // Only the first page has the totals and the steps.
    let first = list(visit, Query { page_token: String::new(), ..query.clone() }, STEPS);
    let (first, possible) = tokio::join!(first, possible(visit));
    let first = first?;
    let possible = possible?;
    let later = if query.page_token.is_empty() { None } else { Some(list(visit, query, 0).await?) };
    let totals = first.totals.clone().unwrap_or_default();
    Ok(html! {
        (tiles(visit, &possible, &totals))
        section.card { header { h2 { "Over time" } } (charts(&first.steps, &totals, ends_now)) }
        section.card {
            header { h2 { "In this period" } (groupings(visit, &GROUPINGS)) }
            (lines(visit, grouping, later.as_ref().unwrap_or(&first), &totals))
        }
    })
}

async fn list(visit: &Visit, query: Query, steps: u32) -> Result<ListSavingsResponse, Status> {
    let group_by = Grouping::of(visit).map(Grouping::group_by).unwrap_or_default();
    let response = visit.api().list_savings(ListSavingsRequest { query: Some(query), group_by, steps }).await?;
    Ok(response.into_inner())
}

/// Advice has no past, and is not filtered by policy.
async fn possible(visit: &Visit) -> Result<RecommendationTotals, Status> {
    let query = Some(Query { page_size: 1, since: None, until: None, policy: String::new(), ..visit.filters()? });
    let response = visit.api().list_recommendations(ListRecommendationsRequest { query, skip_usage: true }).await?;
    Ok(response.into_inner().totals.unwrap_or_default())
}

/// For the pages that show what advice would still save, which falls to zero as it is followed.
pub fn already_saved(totals: &RecommendationTotals) -> Markup {
    let achieved = totals.achieved.unwrap_or_default();
    html! {
        @if achieved.cpu_cores != 0.0 || achieved.memory_gib != 0.0 {
            p.notice.info #already-saved {
                "Resizes and adopted advice " a href="/console/savings" { "already save" } " " strong { (saving(achieved)) }
                @if let Some(money) = achieved.money_per_month { ", or " (amount(money)) " " (totals.currency) " a month" }
                "."
            }
        }
    }
}

fn figure(value: f64) -> String {
    if value.abs() < 1.0 { small_figure(value).replace('-', "−") } else { amount(value) }
}

fn tiles(visit: &Visit, advised: &RecommendationTotals, totals: &SavingsTotals) -> Markup {
    let possible = advised.saving.unwrap_or_default();
    let now = totals.now.unwrap_or_default();
    let achieved =
        Saving { cpu_cores: now.cpu_cores, memory_gib: now.memory_gib, money_per_month: now.money_per_month };
    let monthly = |rate: Saving| {
        html! { @if let Some(money) = rate.money_per_month { (amount(money)) " " (totals.currency) " a month, " } }
    };
    let possible_note = html! {
        (monthly(possible)) "with " a href="/console/recommendations" { "today's advice" }
        @if visit.filled_in("policy").is_some() { ", under any policy" }
        @if let Some(further) = with_autoscaler_change(advised.saving_with_autoscaler_change) {
            ". Changes to autoscalers would save a further " (amount(further.cpu_cores)) " cores."
        }
    };
    let achieved_note = html! {
        (monthly(achieved)) "right now"
        @if now.storage_gib > 0.0 { ", with " (amount(now.storage_gib)) " GiB of storage" }
    };
    let core_hours = format!("{} core-hours", figure(totals.cpu_core_hours));
    let memory_hours = format!("{} GiB-hours", figure(totals.memory_gib_hours));
    let in_period = match totals.money {
        Some(money) => tile(
            "Saved in this period",
            &format!("{} {}", figure(money), totals.currency),
            html! { (core_hours) " and " (memory_hours) },
        ),
        None => tile("Saved in this period", &core_hours, html! { "and " (memory_hours) }),
    };
    let kills = html! { "and " (several(totals.oom_kills, "OOM kill")) " after a lowering" };
    html! {
        dl.tiles {
            div.card.tile #possible { dt { "Possible" } dd.value { (saving(possible)) } dd.quiet { (possible_note) } }
            div.card.tile #achieved { dt { "Achieved" } dd.value { (saving(achieved)) } dd.quiet { (achieved_note) } }
            (in_period)
            (tile("Harm in this period", &several(totals.rollbacks, "rollback"), kills))
        }
    }
}

fn charts(steps: &[SavingsStep], totals: &SavingsTotals, ends_now: bool) -> Markup {
    if steps.iter().all(|step| is_nothing(step.mean.unwrap_or_default())) {
        let advice = "A saving counts from when a RightsizingPolicy or a PodResourcePolicy resizes a pod, a patch from \
                      `shipshape get recommendations` is rolled out, or clean-up frees a volume.";
        return empty("Nothing was saved in this period", advice);
    }
    let end = totals.until.unwrap_or_default().seconds;
    let start = steps.first().and_then(|step| step.since).map_or(end, |since| since.seconds);
    let step_length = length((end - start) as f64 / steps.len() as f64);
    // A saving that has only just begun is a small part of the last step's mean.
    let present = ends_now.then_some(SavingsStep { since: totals.until, mean: totals.now });
    let steps = &[steps, present.as_slice()].concat();
    let money_unit = format!("{} a month", totals.currency);
    let legend =
        [LegendEntry { class: "advice", name: "Saved" }, LegendEntry { class: "request", name: "Reserved on top" }];
    html! {
        (chart::legend(&legend))
        (rate_chart("cores", steps, end, |rate| rate.cpu_cores))
        (rate_chart("GiB of memory", steps, end, |rate| rate.memory_gib))
        @if totals.storage_gib_hours > 0.0 { (rate_chart("GiB of storage", steps, end, |rate| rate.storage_gib)) }
        @if totals.money.is_some() { (rate_chart(&money_unit, steps, end, |rate| rate.money_per_month.unwrap_or(0.0))) }
        p.quiet.small {
            "Each point is the mean over " (step_length) "."
            @if ends_now { " The line ends at the present rate." }
        }
    }
}

fn length(seconds: f64) -> String {
    let units = [(86_400.0, "day"), (3600.0, "hour"), (60.0, "minute")];
    let (unit_seconds, unit) = units.into_iter().find(|(length, _)| seconds >= *length).unwrap_or((1.0, "second"));
    let count = (seconds / unit_seconds * 10.0).round() / 10.0;
    format!("{count} {unit}{}", if count == 1.0 { "" } else { "s" })
}

fn is_nothing(rate: SavingsRate) -> bool {
    rate.cpu_cores == 0.0 && rate.memory_gib == 0.0 && rate.storage_gib == 0.0
}

/// An axis starts at zero, so a negative saving is drawn as a line of its own.
fn rate_chart(unit: &str, steps: &[SavingsStep], end: i64, value_of: fn(SavingsRate) -> f64) -> Markup {
    let points = |sign: f64| -> Vec<Point> {
        let point = |step: &SavingsStep| Point {
            at: step.since.unwrap_or_default().seconds,
            value: (sign * value_of(step.mean.unwrap_or_default())).max(0.0),
        };
        steps.iter().map(point).collect()
    };
    let saved = points(1.0);
    let added = points(-1.0);
    let most_saved = chart::peak(&saved);
    let most_added = chart::peak(&added);
    let start = saved.first().map_or(end, |point| point.at);
    let plot = Plot { time: start..end, scale: Scale::new(most_saved.max(most_added), 0.001) };
    let summary = format!("In {unit}, up to {} saved, and up to {} on top", figure(most_saved), figure(most_added));
    let content = html! {
        (plot.steps("advice", &saved, end))
        @if most_added > 0.0 { (plot.steps("request", &added, end)) }
    };
    plot.draw(unit, &summary, content)
}

fn lines(visit: &Visit, grouping: Option<Grouping>, listing: &ListSavingsResponse, totals: &SavingsTotals) -> Markup {
    if listing.items.is_empty() {
        return html! { p.quiet { "No group has saved anything." } };
    }
    let group_heading = grouping.map(|grouping| match grouping {
        Grouping::Field("policy") => "Policy".into(),
        other => other.heading(),
    });
    let money_heading = totals.money.map(|_| format!(">{}", totals.currency));
    let mut headings = Vec::from_iter(group_heading.as_deref());
    headings.extend(["Saved by", ">Core-hours", ">Memory GiB-hours", ">Storage GiB-hours"]);
    headings.extend(money_heading.as_deref());
    headings.extend([">Rollbacks", ">OOM kills"]);
    let cell = |label: &str, value: f64| {
        html! { td.number.saves[value > 0.0].needs[value < 0.0] data-label=(label) { (figure(value)) } }
    };
    let rows = html! {
        @for item in &listing.items {
            tr {
                @if let Some(grouping) = grouping { th.name scope="row" { (grouping.link(visit, &item.name)) } }
                th scope="row" { (words(&item.line)) }
                (cell("Core-hours", item.cpu_core_hours))
                (cell("Memory GiB-hours", item.memory_gib_hours))
                (cell("Storage GiB-hours", item.storage_gib_hours))
                @if let Some(money) = item.money {
                    (cell(&totals.currency, money))
                } @else if totals.money.is_some() {
                    td.number.quiet data-label=(totals.currency) { "no price" }
                }
                td.number data-label="Rollbacks" { (number(item.rollbacks)) }
                td.number data-label="OOM kills" { (number(item.oom_kills)) }
            }
        }
    };
    html! { (card_table("Savings", &headings, rows)) (pager(visit, &listing.next_page_token)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chart_says_how_long_its_steps_are_and_ends_at_the_present_rate() {
        let at = |seconds| Some(Timestamp { seconds, nanos: 0 });
        let rate = |cpu_cores| Some(SavingsRate { cpu_cores, ..SavingsRate::default() });
        let steps = [SavingsStep { since: at(0), mean: rate(0.05) }];
        let totals = SavingsTotals { until: at(10_080), now: rate(10.3), ..SavingsTotals::default() };
        let shown = charts(&steps, &totals, true).into_string();
        assert!(shown.contains("the mean over 2.8 hours") && shown.contains("up to 10.3 saved"), "{shown}");
        assert!(!charts(&steps, &totals, false).into_string().contains("up to 10.3 saved"));
    }

    #[test]
    fn a_step_in_which_more_was_reserved_is_drawn_on_its_own_line() {
        let step = |seconds, cpu_cores| SavingsStep {
            since: Some(Timestamp { seconds, nanos: 0 }),
            mean: Some(SavingsRate { cpu_cores, ..SavingsRate::default() }),
        };
        let chart = rate_chart("cores", &[step(0, 5.0), step(50, -1.0)], 100, |rate| rate.cpu_cores).into_string();
        assert!(chart.contains(r#"class="advice" d="M0.00 0.00H50.00V100.00H100.00""#), "{chart}");
        assert!(chart.contains(r#"class="request" d="M0.00 100.00H50.00V80.00H100.00""#), "{chart}");
    }
}
