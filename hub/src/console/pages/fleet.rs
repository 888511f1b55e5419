//! The whole fleet at a glance.

use std::collections::BTreeMap;

use maud::{Markup, html};
use shipshape_proto::v1::*;
use shipshape_render::text::printable;
use tonic::Status;

use super::{advice::with_autoscaler_change, concerns, policy::overrides::owner_note, waste, webhooks};
use crate::{
    console::{
        chart::{self, Bar, DAY, HOUR, Plot, Scale},
        controls::*,
        frame::{Area, PageResult},
        links::link,
        parts::*,
        text::{amount, number, saving, several, total},
        visit::Visit,
    },
    service::ClusterState,
};

const STATES: [&str; 7] = [
    ClusterState::Ready.as_str(),
    ClusterState::Syncing.as_str(),
    ClusterState::Disconnected.as_str(),
    ClusterState::NeedsUpgrade.as_str(),
    ClusterState::NeedsAdoption.as_str(),
    ClusterState::NotEnrolled.as_str(),
    "Halted",
];

/// How far back the page looks.
struct Period {
    days: u32,
    name: &'static str,
    /// How much time one bar of the chart of deletions covers.
    bar_seconds: i64,
    bar_unit: &'static str,
}

impl Period {
    fn of(visit: &Visit) -> Self {
        match visit.get("days") {
            "7" => Self { days: 7, name: "7 days", bar_seconds: 6 * HOUR, bar_unit: "objects in 6 hours" },
            "30" => Self { days: 30, name: "30 days", bar_seconds: DAY, bar_unit: "objects a day" },
            _ => Self { days: 1, name: "24 hours", bar_seconds: HOUR, bar_unit: "objects an hour" },
        }
    }
}

pub async fn show(visit: Visit) -> PageResult {
    let period = Period::of(&visit);
    let (overview, totals, waste, clusters) = tokio::join!(
        load_overview(&visit, &period),
        load_totals(&visit),
        waste::fleet_section(&visit),
        cluster_list(&visit)
    );
    let waste = waste.transpose().map(or_problem);
    let summary = summary(&visit, &overview?, &totals?, waste, &period);
    let webhooks = webhooks::section(&visit).await;

    let subtitle = html! { "Every cluster, and what Shipshape does for it." };
    let fields = html! {
        (field(&visit, "Search", "search", "Part of a name or label"))
        (field(&visit, "Label selector", "label", "env=prod,region!=eu"))
        (select(&visit, "State", "state", &STATES))
    };
    let content = html! {
        (heading("Fleet", subtitle, visit.button("Halt…", "/console/halt")))
        (live("summary", summary))
        section.card #clusters {
            header { h2 { "Clusters" } }
            (filters(&visit, "", &["days"], fields))
            (live("cluster-rows", or_problem(clusters)))
        }
        (live("webhooks", webhooks))
    };
    visit.page(Area::Fleet, "Fleet", content)
}

async fn load_overview(visit: &Visit, period: &Period) -> Result<GetOverviewResponse, Status> {
    let response = visit.api().get_overview(GetOverviewRequest { hours: 24 * period.days }).await?;
    Ok(response.into_inner())
}

async fn load_totals(visit: &Visit) -> Result<RecommendationTotals, Status> {
    let query = Some(Query { page_size: 1, ..Query::default() });
    let response = visit.api().list_recommendations(ListRecommendationsRequest { query, skip_usage: false }).await?;
    Ok(response.into_inner().totals.unwrap_or_default())
}

fn summary(
    visit: &Visit,
    overview: &GetOverviewResponse,
    totals: &RecommendationTotals,
    waste: Option<Markup>,
    period: &Period,
) -> Markup {
    let periods = choice(visit, "Period", "days", &[("", "24 hours"), ("7", "7 days"), ("30", "30 days")]);
    html! {
        (concerns::section(visit, overview, waste.is_some()))
        @if let Some(waste) = waste { (waste) }
        (tiles(overview, totals, period))
        (super::savings::already_saved(totals))
        div.pair {
            section.card {
                header { h2 { "Deletions" } (periods) }
                (deletions_chart(&overview.activity, period))
            }
            section.card {
                header { h2 { "Reserved, used and recommended" } }
                (resources_chart(totals))
            }
        }
    }
}

fn tiles(overview: &GetOverviewResponse, totals: &RecommendationTotals, period: &Period) -> Markup {
    let ready = number(overview.clusters.get(ClusterState::Ready.as_str()).copied().unwrap_or(0));
    let clusters = total(overview.clusters.values().copied());
    let deletions = total(overview.activity.iter().map(|hour| hour.deletions));
    let pod_changes = total(overview.activity.iter().map(|hour| hour.pod_changes));
    let since = format!("{}d", period.days);
    let records = |page: &str| html! { a href=(link(page, &[("since", &since)])) { "in the last " (period.name) } };
    html! {
        dl.tiles {
            (tile("Clusters ready", &ready, html! { a href="#clusters" { "of " (clusters) } }))
            (tile("Objects deleted", &deletions, records("/deletions")))
            (tile("Pod changes", &pod_changes, records("/changes")))
            (saving_tile(totals))
        }
    }
}

fn saving_tile(totals: &RecommendationTotals) -> Markup {
    let saved = totals.saving.unwrap_or_default();
    let tile_of = |value: String, note: String| {
        tile("Advice would save", &value, html! { a href="/console/recommendations" { (note) } })
    };
    match saved.money_per_month {
        Some(money) => tile_of(format!("{} {}", amount(money), totals.currency), format!("a month: {}", saving(saved))),
        None => tile_of(format!("{} cores", amount(saved.cpu_cores)), format!("and {} GiB", amount(saved.memory_gib))),
    }
}

fn deletions_chart(activity: &[Activity], period: &Period) -> Markup {
    let Period { days, name, bar_seconds, bar_unit } = *period;
    let bar_start = |at: i64| at / bar_seconds * bar_seconds;
    let mut counts = BTreeMap::<i64, u64>::new();
    for hour in activity {
        if hour.deletions > 0 {
            let start = bar_start(hour.hour.unwrap_or_default().seconds);
            *counts.entry(start).or_default() += u64::from(hour.deletions);
        }
    }
    let Some(most) = counts.values().max() else {
        return empty(
            &format!("Nothing was deleted in the last {name}"),
            "Preview a clean-up policy under Policies, and then `shipshape apply` it.",
        );
    };
    let now = jiff::Timestamp::now().as_second();
    let start = bar_start(now - i64::from(days) * DAY + HOUR);
    let end = bar_start(now) + bar_seconds;
    let plot = Plot { time: start..end, scale: Scale::new(*most as f64, 1.0) };
    let bar = |at: i64, count: u64| {
        let title = format!("{} from {}", several(count, "object"), chart::format_time(at, "%b %-d %H:%M UTC"));
        plot.bar(at..at + bar_seconds, count as f64, &title)
    };
    let bars = html! { @for (at, count) in &counts { (bar(*at, *count)) } };
    plot.draw(bar_unit, &format!("Deletions in the last {name}: at most {most} {bar_unit}"), bars)
}

fn resources_chart(totals: &RecommendationTotals) -> Markup {
    if totals.containers == 0 {
        return empty(
            "No usage yet",
            "It comes within minutes of a cluster joining. If not, `shipshape doctor --cluster NAME` checks the source.",
        );
    }
    let saved = totals.saving.unwrap_or_default();
    html! {
        (resource_bars("CPU cores", totals.reserved_cpu_cores, totals.used_cpu_cores, saved.cpu_cores))
        (resource_bars("Memory, GiB", totals.reserved_memory_gib, totals.used_memory_gib, saved.memory_gib))
        p.quiet.small {
            "For " (several(totals.containers, "container")) " with advice. Used is the sum over all of their pods, "
            "by the newest samples of the last hour. Advice allows for peaks."
            @if let Some(further) = with_autoscaler_change(totals.saving_with_autoscaler_change) {
                " Changes to autoscalers would save a further " (amount(further.cpu_cores)) " cores."
            }
        }
    }
}

fn resource_bars(unit: &str, reserved: f64, used: f64, saved: f64) -> Markup {
    let bar = |class, name, value| Bar { class, name, value, text: amount(value) };
    let bars = [
        bar("request", "Reserved", reserved),
        bar("used", "Used", used),
        bar("advice", "Recommended", reserved - saved),
    ];
    chart::bars(unit, &bars)
}

async fn cluster_list(visit: &Visit) -> Result<Markup, Status> {
    let page = visit.api().list_clusters(ListClustersRequest { query: Some(visit.query()?) }).await?.into_inner();
    if page.items.is_empty() {
        return Ok(if visit.is_filtered() {
            empty("No cluster matches", "Clear the filter to see them all.")
        } else {
            empty("No clusters", "Run `shipshape cluster add NAME`, and then the command that it prints.")
        });
    }
    let headings = ["Cluster", "Health", "Labels", "Agent version", "Last contact", "See"];
    let rows = html! { @for cluster in &page.items { (cluster_row(cluster)) } };
    Ok(html! { (card_table("Clusters", &headings, rows)) (pager(visit, &page.next_page_token)) })
}

fn cluster_row(cluster: &Cluster) -> Markup {
    let filtered = |page| link(page, &[("cluster", &cluster.name)]);
    let sorted_labels = BTreeMap::from_iter(&cluster.labels);
    html! {
        tr {
            th scope="row" { (cluster.name) }
            td { div.badges {
                (badge(&cluster.state))
                @if cluster.halted { (badge("Halted")) }
                @if cluster.halted && !cluster.halt_confirmed { (badge("Unconfirmed")) }
                @if !cluster.gaps.is_empty() { a.badge.warn href=(filtered("/deletions")) { "Records missing" } }
            } }
            td {
                div.badges { @for (key, value) in sorted_labels { code { (key) "=" (value) } } }
                (owner_note(cluster.owner.as_ref()))
            }
            td data-label="Agent version" { (printable(&cluster.agent_version)) }
            td data-label="Last contact" { (relative(cluster.last_contact_at)) }
            td.links {
                a href=(filtered("/policies")) { "Policies" }
                a href=(filtered("/deletions")) { "Deletions" }
                a href=(filtered("/recommendations")) { "Advice" }
            }
        }
    }
}
