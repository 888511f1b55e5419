//! What the agents have found, the most valuable first: one by one, or by problem, cluster, namespace or label.

use axum::http::{HeaderValue, header};
use maud::{Markup, html};
use shipshape_core::waste::{CHECKS, Check, FindingType};
use shipshape_proto::v1::*;
use shipshape_render::{
    findings::{Category, Totals, money, subject},
    surveys::{freed, gaps},
    text::{printable, size},
};
use tonic::Status;

use super::surveys;
use crate::{
    console::{
        controls::*,
        frame::{Area, PageResult},
        links::{link, link_to_workload},
        parts::*,
        text::{amount, number, several},
        visit::Visit,
    },
    gateway::listings::{self, Format},
};

const BY_PROBLEM: &str = "check";
const GROUPINGS: [(&str, &str); 5] = [
    ("", "Findings"),
    (BY_PROBLEM, "By problem"),
    ("cluster", "By cluster"),
    ("namespace", "By namespace"),
    ("label:team", "By team"),
];
/// The types of finding that the hub makes from its advice. They have no check.
const SIZE_TYPES: [FindingType; 2] = [FindingType::Oversized, FindingType::Undersized];
const PROBLEMS_ON_FLEET_PAGE: u32 = 4;

/// The filter `problem`, as the API takes it. It names a check, or a type of finding.
#[derive(Default)]
struct Problem {
    finding_type: String,
    check: String,
}

impl Problem {
    fn of(visit: &Visit) -> Self {
        let name = visit.get("problem");
        match FindingType::named(name) {
            Some(_) => Self { finding_type: name.into(), ..Self::default() },
            None => Self { check: name.into(), ..Self::default() },
        }
    }
}

fn title_of(name: &str) -> String {
    Category { r#type: name.into(), check: name.into(), load_balancer: false }.title()
}

struct Sections {
    totals: FindingTotals,
    list: Markup,
}

/// No part is live, because the findings change only every few hours.
pub async fn show(visit: Visit) -> PageResult {
    let (sections, surveys) = tokio::join!(load(&visit), surveys::section(&visit));
    let Sections { totals, list } =
        sections.unwrap_or_else(|status| Sections { totals: FindingTotals::default(), list: problem(&status) });
    let subtitle = html! { "What nothing uses, and what has the wrong size. The most valuable comes first." };
    let buttons = html! {
        (groupings(&visit, &GROUPINGS))
        a.button href=(visit.link_to("/waste.csv", &[])) { "Export CSV" }
    };
    let names = CHECKS.iter().map(|check| check.name).chain(SIZE_TYPES.map(FindingType::as_str));
    let problems: Vec<_> = names.map(|name| (name, title_of(name))).collect();
    let fields = html! {
        (field(&visit, "Search", "search", "Part of a name"))
        (field(&visit, "Cluster", "cluster", ""))
        (field(&visit, "Namespace", "namespace", ""))
        (select_among(&visit, "Problem", "problem", &problems))
        (label_fields(&visit))
    };
    let content = html! {
        (heading("Waste", subtitle, buttons))
        @if totals.findings > 0 { (tiles(&totals)) }
        (surveys)
        section.card #findings { (filters(&visit, "/waste", &["by"], fields)) (list) }
    };
    visit.page(Area::Waste, "Waste", content)
}

/// Sends every finding that the filters match, as CSV.
pub async fn export(visit: Visit) -> PageResult {
    let Problem { finding_type, check } = Problem::of(&visit);
    let parameters = vec![("type".into(), finding_type), ("check".into(), check)];
    let query = visit.filters()?;
    let mut response =
        listings::respond_with(visit.api(), "findings".into(), query, parameters, usize::MAX, Format::Csv).await?;
    let attachment = HeaderValue::from_static("attachment; filename=findings.csv");
    response.headers_mut().insert(header::CONTENT_DISPOSITION, attachment);
    Ok(response)
}

async fn load_groups(
    visit: &Visit,
    query: Query,
    problem: Problem,
    group_by: String,
) -> Result<ListFindingGroupsResponse, Status> {
    let Problem { finding_type, check } = problem;
    let request =
        ListFindingGroupsRequest { query: Some(query), r#type: finding_type, check, group_by, clusters: String::new() };
    Ok(visit.api().list_finding_groups(request).await?.into_inner())
}

/// Only a first page comes with totals, and the visitor may be on a later one.
async fn or_load_totals(visit: &Visit, totals: Option<FindingTotals>) -> Result<FindingTotals, Status> {
    if let Some(totals) = totals {
        return Ok(totals);
    }
    let query = Query { page_size: 1, ..visit.filters()? };
    Ok(load_groups(visit, query, Problem::of(visit), BY_PROBLEM.into()).await?.totals.unwrap_or_default())
}

fn tiles(totals: &FindingTotals) -> Markup {
    let count = number(totals.findings);
    let clusters = several(totals.clusters, "cluster");
    let overall = match totals.money_per_month {
        Some(cost) => tile(
            "Wasted a month",
            &format!("{} {}", money(cost), totals.currency),
            html! { (several(totals.findings, "finding")) " in " (clusters) },
        ),
        None => tile("Findings", &count, html! { "in " (clusters) }),
    };
    let lacking =
        Totals { cpu_cores: totals.lacking_cpu_cores, memory_gib: totals.lacking_memory_gib, ..Totals::default() };
    let lacking = lacking.amounts().join(" and ");
    let requests_note = html! {
        "and " (amount(totals.memory_gib)) " GiB"
        @if !lacking.is_empty() { ". Other containers lack " (lacking) "." }
    };
    let data_note = html! { "and " (size(totals.data_bytes)) " in ConfigMaps and Secrets" };
    html! {
        dl.tiles {
            (overall)
            (tile("Requested and not needed", &format!("{} cores", amount(totals.cpu_cores)), requests_note))
            (tile("Unused storage", &size(totals.storage_bytes), data_note))
            (tile("Load balancers", &number(totals.load_balancers), html! { "that select nothing" }))
        }
    }
}

async fn load(visit: &Visit) -> Result<Sections, Status> {
    if let Some(grouping) = Grouping::of(visit) {
        let page = load_groups(visit, visit.query()?, Problem::of(visit), grouping.group_by()).await?;
        let list = if page.items.is_empty() { nothing_found(visit) } else { groups(visit, grouping, &page) };
        return Ok(Sections { totals: or_load_totals(visit, page.totals).await?, list });
    }
    let Problem { finding_type, check } = Problem::of(visit);
    let request =
        ListFindingsRequest { query: Some(visit.query()?), r#type: finding_type, check, clusters: String::new() };
    let page = visit.api().list_findings(request).await?.into_inner();
    let list = if page.items.is_empty() { nothing_found(visit) } else { finding_table(visit, &page) };
    Ok(Sections { totals: or_load_totals(visit, page.totals).await?, list })
}

fn finding_table(visit: &Visit, page: &ListFindingsResponse) -> Markup {
    let has_money = page.items.iter().any(|finding| finding.money_per_month.is_some());
    let mut headings = vec!["Object", "Problem", "Cluster", "Holds"];
    headings.extend(has_money.then_some(">Money a month"));
    headings.push("Next step");
    let rows = html! { @for finding in &page.items { (finding_row(finding, has_money)) } };
    html! { (card_table("Findings", &headings, rows)) (pager(visit, &page.next_page_token)) }
}

fn nothing_found(visit: &Visit) -> Markup {
    if visit.is_filtered() || visit.filled_in("problem").is_some() {
        return empty("No finding matches", "Clear the filter to see them all.");
    }
    empty("No waste has been found", "Agents survey every few hours. `shipshape scan` surveys a cluster at once.")
}

/// An undersized container costs more once it is mended, and so has a negative figure.
fn money_cell(cost: Option<f64>) -> Markup {
    match cost {
        Some(cost) => html! {
            td.number.saves[cost > 0.0].needs[cost < 0.0] data-label="Money a month" { (money(cost).replace('-', "−")) }
        },
        None => html! { td {} },
    }
}

fn finding_row(finding: &Finding, has_money: bool) -> Markup {
    html! {
        tr {
            th.name scope="row" { (printable(&subject(finding))) small { (printable(&finding.kind)) } }
            td.message { (printable(&Category::of(finding).title())) small { (prose(&finding.reason)) } }
            td data-label="Cluster" { (finding.cluster) }
            td data-label="Holds" { (Totals::of(finding).brief()) }
            @if has_money { (money_cell(finding.money_per_month)) }
            td { (next_step(finding)) }
        }
    }
}

fn next_step(finding: &Finding) -> Markup {
    let Finding { cluster, namespace, kind, name, .. } = finding;
    if SIZE_TYPES.iter().any(|size_type| size_type.as_str() == finding.r#type) {
        return html! { a href=(link_to_workload(cluster, namespace, &format!("{kind}/{name}"))) { "See the advice" } };
    }
    let Some(check) = Check::named(&finding.check) else { return html! {} };
    let address = link("/clean-up", &[("cluster", cluster), ("namespace", namespace), ("check", check.name)]);
    let text = if check.policy(None).is_some() { "Preview a policy" } else { "How to free it" };
    html! { a href=(address) aria-label={ (text) " for " (printable(&subject(finding))) } { (text) } }
}

/// The group with no check has the findings about sizes, which the recommendations list together.
fn problem_link(check: &str, address: &str) -> Markup {
    if check.is_empty() {
        return html! { a href="/console/recommendations" { "Containers that have the wrong size" } };
    }
    html! { a href=(address) { (printable(&title_of(check))) } }
}

fn groups(visit: &Visit, grouping: Grouping<'_>, page: &ListFindingGroupsResponse) -> Markup {
    let is_by_problem = matches!(grouping, Grouping::Field(BY_PROBLEM));
    let name_cell = |name: &str| {
        if is_by_problem {
            problem_link(name, &visit.link_with(&[("by", ""), ("problem", name)]))
        } else {
            grouping.link(visit, name)
        }
    };
    let heading = if is_by_problem { "Problem".into() } else { grouping.heading() };
    html! { (group_table(&heading, &page.items, name_cell)) (pager(visit, &page.next_page_token)) }
}

fn group_table(heading: &str, groups: &[FindingGroup], name_cell: impl Fn(&str) -> Markup) -> Markup {
    let has_money = groups.iter().flat_map(|group| &group.totals).any(|totals| totals.money_per_month.is_some());
    let mut headings = vec![heading, "Would free", ">Findings", ">Clusters"];
    headings.extend(has_money.then_some(">Money a month"));
    let rows = html! {
        @for group in groups {
            @let totals = group.totals.clone().unwrap_or_default();
            tr {
                th.name scope="row" { (name_cell(&group.name)) }
                td.message { (freed(&totals).amounts().join(", ")) }
                td.number data-label="Findings" { (number(totals.findings)) }
                td.number data-label="Clusters" { (number(totals.clusters)) }
                @if has_money { (money_cell(totals.money_per_month)) }
            }
        }
    };
    card_table("Waste by group", &headings, rows)
}

/// What the fleet's page says of waste. It is `None` only if every cluster has been searched in full, and has none.
pub async fn fleet_section(visit: &Visit) -> Result<Option<Markup>, Status> {
    let query = Query { page_size: PROBLEMS_ON_FLEET_PAGE, ..Query::default() };
    let page = load_groups(visit, query, Problem::default(), BY_PROBLEM.into()).await?;
    let totals = page.totals.unwrap_or_default();
    if totals.findings == 0 {
        let gaps = gaps(&surveys::load(visit, "").await?);
        let text = format!("No waste has been found so far. {}", gaps.join(" "));
        return Ok((!gaps.is_empty()).then(|| notice(Tone::Info, &text)));
    }
    let name_cell = |check: &str| problem_link(check, &link("/waste", &[("problem", check)]));
    Ok(Some(html! {
        section.card #waste {
            header {
                h2 {
                    "Waste: " (several(totals.findings, "finding")) " in " (several(totals.clusters, "cluster"))
                    @if let Some(cost) = totals.money_per_month { ", worth " (money(cost)) " " (totals.currency) " a month" }
                }
                a.button href="/console/waste" { "See all waste" }
            }
            (group_table("Most valuable", &page.items, name_cell))
        }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finding(finding_type: FindingType, check: &str) -> Finding {
        Finding {
            cluster: "east".into(),
            r#type: finding_type.as_str().into(),
            check: check.into(),
            kind: "Deployment".into(),
            namespace: "shop".into(),
            name: "<b>web".into(),
            reason: "<i>idle".into(),
            ..Finding::default()
        }
    }

    #[test]
    fn a_finding_leads_to_its_policy_or_its_advice_and_its_text_stays_text() {
        let table = [
            (FindingType::ScaledToZero, "deployments-at-zero", "/clean-up?cluster=east&amp;namespace=shop&amp;check="),
            (FindingType::ReleasedVolume, "retained-volumes", ">How to free it<"),
            (FindingType::Oversized, "", "/workload?cluster=east&amp;namespace=shop&amp;kind=Deployment"),
        ];
        for (finding_type, check, part) in table {
            let row = finding_row(&finding(finding_type, check), true).into_string();
            assert!(row.contains(part), "{row}");
            assert!(!row.contains("<b>") && !row.contains("<i>"), "{row}");
        }
    }
}
