//! The advice, the largest saving first: by container, or by cluster, namespace or label.

use maud::{Markup, html};
use shipshape_proto::v1::*;
use shipshape_render::text::printable;
use tonic::Status;

use super::advice::{confidence, request_change, with_autoscaler_change};
use crate::console::{
    controls::*,
    frame::{Area, PageResult},
    links::link_to_workload,
    parts::*,
    text::{amount, number, path, several},
    visit::Visit,
};

const MOST_GROUPS: usize = 1000;

/// The two parts of the page that are kept fresh.
struct Sections {
    totals: Markup,
    list: Markup,
}

pub async fn show(visit: Visit) -> PageResult {
    let sections = match load(&visit).await {
        Ok(sections) => sections,
        Err(status) => Sections { totals: html! {}, list: problem(&status) },
    };
    let subtitle = html! {
        "What advice would still save, the largest first. A negative saving means that more is needed. "
        a href="/console/savings" { "What has been saved" } " has its own page."
    };
    let fields = html! {
        (field(&visit, "Search", "search", "Workload or namespace"))
        (field(&visit, "Cluster", "cluster", ""))
        (field(&visit, "Namespace", "namespace", ""))
        (label_fields(&visit))
    };
    let content = html! {
        (heading("Recommendations", subtitle, grouping_choice(&visit, "Containers")))
        (live("totals", sections.totals))
        section.card { (filters(&visit, "/recommendations", &["by"], fields)) (live("advice", sections.list)) }
    };
    visit.page(Area::Recommendations, "Recommendations", content)
}

async fn load(visit: &Visit) -> Result<Sections, Status> {
    let grouping = Grouping::of(visit);
    // A grouped page needs only the totals, which come with any number of rows.
    let query = if grouping.is_some() { Query { page_size: 1, ..visit.filters()? } } else { visit.query()? };
    let request = ListRecommendationsRequest { query: Some(query), skip_usage: true };
    let page = visit.api().list_recommendations(request).await?.into_inner();
    if page.items.is_empty() {
        return Ok(Sections { totals: html! {}, list: no_advice(visit) });
    }
    let list = match grouping {
        Some(grouping) => groups(visit, grouping).await?,
        None => containers(visit, &page),
    };
    Ok(Sections { totals: page.totals.as_ref().map(tiles).unwrap_or_default(), list })
}

fn no_advice(visit: &Visit) -> Markup {
    if visit.is_filtered() {
        return empty("No workload matches", "Clear the filter to see them all.");
    }
    let advice = "It comes within minutes of a cluster joining, with no policy. \
                  If not, `shipshape doctor --cluster NAME` checks the usage source.";
    empty("No advice yet", advice)
}

fn tiles(totals: &RecommendationTotals) -> Markup {
    let saved = totals.saving.unwrap_or_default();
    let uncertain = totals.uncertain_saving.unwrap_or_default();
    let overall = match saved.money_per_month {
        Some(money) => tile(
            "To save a month",
            &format!("{} {}", amount(money), totals.currency),
            html! { "for " (several(totals.containers, "container")) },
        ),
        None => tile("Containers", &number(totals.containers), html! { "in " (several(totals.clusters, "cluster")) }),
    };
    let cpu = tile(
        "CPU to save",
        &format!("{} cores", amount(saved.cpu_cores)),
        html! { "of " (amount(totals.reserved_cpu_cores)) " cores reserved" },
    );
    let memory = tile(
        "Memory to save",
        &format!("{} GiB", amount(saved.memory_gib)),
        html! { "of " (amount(totals.reserved_memory_gib)) " GiB reserved" },
    );
    let low_confidence = tile(
        "Of that, with low confidence",
        &format!("{} cores", amount(uncertain.cpu_cores)),
        html! { "and " (amount(uncertain.memory_gib)) " GiB" },
    );
    html! {
        dl.tiles { (overall) (cpu) (memory) (low_confidence) }
        (super::savings::already_saved(totals))
        @if let Some(further) = with_autoscaler_change(totals.saving_with_autoscaler_change) {
            p.notice.info #autoscaler-saving {
                "With changes to autoscalers, a further " strong { (amount(further.cpu_cores)) " cores" } " would be saved"
                @if let Some(money) = further.money_per_month {
                    ", or " (amount(money)) " " (totals.currency) " a month"
                }
                ". The patch of each such workload has its autoscaler's change."
            }
        }
    }
}

/// `further` needs a change to an autoscaler, and is shown apart.
fn saving_cells(saving: Option<Saving>, further: Option<Saving>) -> Markup {
    let Saving { cpu_cores, memory_gib, money_per_month } = saving.unwrap_or_default();
    let further = with_autoscaler_change(further);
    let cell = |label: &str, value: f64, further: Option<f64>| {
        html! {
            td.number.saves[value > 0.0].needs[value < 0.0] data-label=(label) {
                (amount(value))
                @if let Some(further) = further { small { (amount(further)) " more with HPA change" } }
            }
        }
    };
    html! {
        (cell("Cores to save", cpu_cores, further.map(|further| further.cpu_cores)))
        (cell("GiB to save", memory_gib, None))
        @if let Some(money) = money_per_month {
            (cell("Money a month", money, further.and_then(|further| further.money_per_month)))
        }
    }
}

/// There is a column for money only if the hub has prices, which any row's saving shows.
fn saving_headings(saving: Option<Saving>) -> Vec<&'static str> {
    let mut headings = vec![">Cores to save", ">GiB to save"];
    if saving.is_some_and(|saving| saving.money_per_month.is_some()) {
        headings.push(">Money a month");
    }
    headings
}

fn containers(visit: &Visit, page: &ListRecommendationsResponse) -> Markup {
    let mut headings = vec!["Workload", "Cluster", ">Pods", "CPU request", "Memory request"];
    headings.extend(saving_headings(page.items[0].saving));
    headings.push("Confidence");
    let rows = html! { @for advice in &page.items { (container_row(advice)) } };
    html! { (card_table("Recommendations", &headings, rows)) (pager(visit, &page.next_page_token)) }
}

fn container_row(advice: &Recommendation) -> Markup {
    let (kind, name) = advice.workload.split_once('/').unwrap_or_default();
    let address = link_to_workload(&advice.cluster, &advice.namespace, &advice.workload);
    let current = advice.current.clone().unwrap_or_default();
    let recommended = advice.recommended.clone().unwrap_or_default();
    let saved = advice.saving.unwrap_or_default();
    html! {
        tr {
            th.name scope="row" {
                a href=(address) { (path(&advice.namespace, name)) }
                @if !advice.standing.is_empty() { " " (badge(&advice.standing)) }
                @if advice.oom_kills > 0 { " " span.badge.bad { (several(advice.oom_kills, "OOM kill")) } }
                small { (printable(kind)) " · " (printable(&advice.container)) }
            }
            td data-label="Cluster" { (advice.cluster) }
            td.number data-label="Pods" { (number(advice.replicas)) }
            td data-label="CPU request" { (request_change(&current.cpu, &recommended.cpu, saved.cpu_cores)) }
            td data-label="Memory request" { (request_change(&current.memory, &recommended.memory, saved.memory_gib)) }
            (saving_cells(advice.saving, advice.saving_with_autoscaler_change))
            td data-label="Confidence" { (confidence(advice)) }
        }
    }
}

async fn groups(visit: &Visit, grouping: Grouping<'_>) -> Result<Markup, Status> {
    let query = Some(Query { page_size: MOST_GROUPS as u32, ..visit.filters()? });
    let request = GetSavingsRequest { query, group_by: grouping.group_by(), skip_usage: true };
    let groups = visit.api().get_savings(request).await?.into_inner().items;
    let shown = paged(visit, &groups);
    let rows = html! {
        @for group in shown.items {
            @let totals = group.totals.clone().unwrap_or_default();
            tr {
                th.name scope="row" { (grouping.link(visit, &group.name)) }
                td.number data-label="Containers" { (number(totals.containers)) }
                td.number data-label="Cores reserved" { (amount(totals.reserved_cpu_cores)) }
                td.number data-label="GiB reserved" { (amount(totals.reserved_memory_gib)) }
                (saving_cells(totals.saving, totals.saving_with_autoscaler_change))
            }
        }
    };
    let group_heading = grouping.heading();
    let mut headings = vec![group_heading.as_str(), ">Containers", ">Cores reserved", ">GiB reserved"];
    headings.extend(saving_headings(groups.first().and_then(|group| group.totals.as_ref()?.saving)));
    Ok(html! {
        (card_table("Savings", &headings, rows))
        (shown.pager)
        @if groups.len() == MOST_GROUPS { p.quiet.small { "Only the 1,000 with the largest savings are listed." } }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_marked_with_its_standing_and_shows_the_autoscalers_saving_apart() {
        let cores = |cpu_cores| Some(Saving { cpu_cores, ..Saving::default() });
        let advice = Recommendation {
            standing: "RollingOut".into(),
            saving: cores(0.5),
            saving_with_autoscaler_change: cores(3.0),
            ..Recommendation::default()
        };
        let row = container_row(&advice).into_string();
        assert!(row.contains(">Rolling out</span>"), "{row}");
        assert!(row.contains("0.50<small>3.00 more with HPA change</small>"), "{row}");
    }
}
