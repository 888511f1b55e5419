//! One workload: its history, its advice and the reasons, and the patch.

use std::ops::Range;

use maud::{Markup, html};
use shipshape_core::usage::SLOT_SECONDS;
use shipshape_proto::v1::*;
use shipshape_render::{advice as words, text::printable};
use tonic::Status;

use super::{
    advice::{confidence, request_change, with_autoscaler_change},
    patch,
};
use crate::console::{
    chart::{self, DAY, HOUR, LegendEntry, Plot, Point, Scale},
    controls::choice,
    frame::{Area, PageResult},
    parts::*,
    text::{amount, path, saving, several},
    visit::Visit,
};

const MEBIBYTE: f64 = 1_048_576.0;

#[derive(Clone, Copy, PartialEq)]
enum Resource {
    Cpu,
    Memory,
}

/// The unit of a chart's axis.
struct Unit {
    name: &'static str,
    /// In millicores or bytes.
    size: f64,
}

impl Resource {
    /// Returns the name that Kubernetes and the API use.
    fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::Cpu => "CPU",
            Self::Memory => "Memory",
        }
    }

    fn pick(self, millicores: u64, bytes: u64) -> f64 {
        match self {
            Self::Cpu => millicores as f64,
            Self::Memory => bytes as f64,
        }
    }

    /// Returns cores or GiB.
    fn saved(self, saving: Saving) -> f64 {
        match self {
            Self::Cpu => saving.cpu_cores,
            Self::Memory => saving.memory_gib,
        }
    }

    fn unit_for(self, highest: f64) -> Unit {
        match self {
            Self::Cpu if highest < 1000.0 => Unit { name: "millicores", size: 1.0 },
            Self::Cpu => Unit { name: "cores", size: 1000.0 },
            Self::Memory if highest < 2048.0 * MEBIBYTE => Unit { name: "MiB", size: MEBIBYTE },
            Self::Memory => Unit { name: "GiB", size: 1024.0 * MEBIBYTE },
        }
    }
}

/// What the hub knows about the workload's containers.
struct Loaded {
    usage: Vec<ContainerUsage>,
    advice: Vec<Recommendation>,
    workings: Vec<Workings>,
}

async fn load(visit: &Visit) -> Result<Loaded, Status> {
    let cluster = || visit.get("cluster").to_owned();
    let namespace = || visit.get("namespace").to_owned();
    let kind = || visit.get("kind").to_owned();
    let name = || visit.get("name").to_owned();
    let mut api = visit.api();

    let request = GetUsageRequest { cluster: cluster(), namespace: namespace(), kind: kind(), name: name() };
    let usage = api.get_usage(request).await?.into_inner().items;

    let query = Query { cluster: cluster(), namespace: namespace(), kind: kind(), name: name(), ..Query::default() };
    let request = ListRecommendationsRequest { query: Some(query), skip_usage: true };
    let advice = api.list_recommendations(request).await?.into_inner().items;

    let request =
        ExplainRequest { cluster: cluster(), namespace: namespace(), kind: kind(), name: name(), advice_only: true };
    let explanations = api.explain(request).await?.into_inner().items;
    let workings = explanations.into_iter().filter_map(|explanation| explanation.advice).collect();
    Ok(Loaded { usage, advice, workings })
}

pub async fn show(visit: Visit) -> PageResult {
    let loaded = load(&visit).await?;
    let time = period(&visit, &loaded.usage);
    let title = path(visit.get("namespace"), visit.get("name"));
    let subtitle = html! { (printable(visit.get("kind"))) " in " (visit.get("cluster")) };
    let periods = choice(&visit, "Period", "days", &[("", "All"), ("7", "7 days"), ("1", "24 hours")]);
    let content = html! {
        (heading(&title, subtitle, periods))
        @for usage in &loaded.usage { (container(&loaded, usage, &time)) }
        (patch::section(&loaded.advice))
    };
    visit.page(Area::Recommendations, &title, live("workload", content))
}

/// Returns the days that the address chooses. The default is all of the history, and at least an hour.
fn period(visit: &Visit, usage: &[ContainerUsage]) -> Range<i64> {
    let now = jiff::Timestamp::now().as_second();
    let start = match visit.get("days").parse::<u8>() {
        Ok(days) => now - i64::from(days.max(1)) * DAY,
        Err(_) => {
            let first_samples = usage.iter().filter_map(|container| container.unix_seconds.first().copied());
            first_samples.fold(now - HOUR, i64::min)
        }
    };
    start..now
}

fn container(loaded: &Loaded, usage: &ContainerUsage, time: &Range<i64>) -> Markup {
    let advice = loaded.advice.iter().find(|advice| advice.container == usage.container);
    let saved = advice.and_then(|advice| advice.saving).unwrap_or_default();
    let workings_of = |resource: Resource| {
        let mut workings = loaded.workings.iter();
        workings.find(|workings| workings.container == usage.container && workings.resource == resource.name())
    };
    html! {
        section.card.stack {
            header {
                h2 { "Container " (printable(&usage.container)) }
                @if let Some(advice) = advice { (advice_summary(advice)) }
            }
            @if let Some(advice) = advice {
                @if let Some(meaning) = words::standing(&advice.standing) {
                    p.standing { (badge(&advice.standing)) " " (meaning) }
                }
                @if !advice.notes.is_empty() {
                    div.notice.warn { @for note in &advice.notes { p { (prose(&as_sentence(note))) } } }
                }
            }
            div.pair {
                @for resource in [Resource::Cpu, Resource::Memory] {
                    @let workings = workings_of(resource);
                    div.stack {
                        h3 {
                            (resource.title())
                            @if let Some(workings) = workings {
                                @let Workings { current, recommended, .. } = workings;
                                " " span.change { (request_change(current, recommended, resource.saved(saved))) }
                            }
                        }
                        (plot(usage, resource, time))
                        @if let Some(workings) = workings { (explanation(workings)) }
                    }
                }
            }
        }
    }
}

/// A note starts in lower case, and often with a resource's name.
fn as_sentence(note: &str) -> String {
    let (start, rest) = note.split_at_checked(if note.starts_with("cpu") { 3 } else { 1 }).unwrap_or(("", note));
    format!("{}{rest}", start.to_uppercase())
}

fn advice_summary(advice: &Recommendation) -> Markup {
    html! {
        span.quiet {
            (several(advice.replicas, "pod")) " · would save " (saving(advice.saving.unwrap_or_default()))
            @if let Some(further) = with_autoscaler_change(advice.saving_with_autoscaler_change) {
                ", and " (amount(further.cpu_cores)) " cores more with a change to its autoscaler"
            }
            @if !advice.policy.is_empty() { " · " (advice.mode) " by " (printable(&advice.policy)) }
            " · confidence " (confidence(advice))
        }
    }
}

fn samples_within(usage: &ContainerUsage, resource: Resource, time: &Range<i64>) -> Vec<Point> {
    let mut points = vec![];
    for ((at, millicores), bytes) in usage.unix_seconds.iter().zip(&usage.cpu_millicores).zip(&usage.memory_bytes) {
        // A CPU of 0 means that there was no reading.
        let has_reading = resource == Resource::Memory || *millicores > 0;
        if has_reading && time.contains(at) {
            points.push(Point { at: *at, value: resource.pick((*millicores).into(), *bytes) });
        }
    }
    points
}

/// Returns the mean CPU of one pod. It is unknown for memory, and for history from an earlier release.
fn means_within(usage: &ContainerUsage, resource: Resource, time: &Range<i64>) -> Vec<Point> {
    if resource == Resource::Memory {
        return vec![];
    }
    let means = usage.unix_seconds.iter().zip(&usage.mean_cpu_millicores);
    let known = means.filter(|(at, millicores)| **millicores > 0 && time.contains(*at));
    known.map(|(at, millicores)| Point { at: *at, value: f64::from(*millicores) }).collect()
}

/// Returns the size that held at `start`, and every later one.
fn sizes_since(sizes: &[Size], resource: Resource, start: i64) -> Vec<Point> {
    let first = sizes.partition_point(|size| size.unix_seconds <= start).saturating_sub(1);
    let point =
        |size: &Size| Point { at: size.unix_seconds, value: resource.pick(size.cpu_millicores, size.memory_bytes) };
    sizes[first..].iter().map(point).collect()
}

fn plot(usage: &ContainerUsage, resource: Resource, time: &Range<i64>) -> Markup {
    let mut used = samples_within(usage, resource, time);
    let mut means = means_within(usage, resource, time);
    let mut requested = sizes_since(&usage.requested, resource, time.start);
    let mut advised = sizes_since(&usage.advised, resource, time.start);
    let highest = chart::peak(used.iter().chain(&requested).chain(&advised));
    let unit = resource.unit_for(highest);
    for point in used.iter_mut().chain(&mut means).chain(&mut requested).chain(&mut advised) {
        point.value /= unit.size;
    }
    let kills: Vec<i64> = match resource {
        Resource::Cpu => vec![],
        Resource::Memory => {
            usage.oom_kills.iter().map(|kill| kill.unix_seconds).filter(|at| *at >= time.start).collect()
        }
    };
    // The hub cannot know what was requested before it first looked, so that part is drawn as an assumption.
    let first_seen_late = requested.first().filter(|first| first.at > time.start + SLOT_SECONDS);

    let plot = Plot { time: time.clone(), scale: Scale::new(1.03 * highest / unit.size, 0.1) };
    let content = html! {
        (plot.area("used", &used, SLOT_SECONDS))
        @if !means.is_empty() { (plot.area("mean", &means, SLOT_SECONDS)) }
        @if let Some(first) = first_seen_late {
            (plot.steps("assumed", &[Point { at: time.start, value: first.value }], first.at))
        }
        (plot.steps("request", &requested, time.end))
        (plot.steps("advice", &advised, time.end))
        @for at in &kills { (plot.mark("kill", *at, &chart::format_time(*at, "OOM kill on %b %-d at %H:%M UTC"))) }
    };
    let mut legend = vec![
        LegendEntry { class: "used", name: "Peak of the busiest pod" },
        LegendEntry { class: "advice", name: "Advice" },
        LegendEntry { class: "request", name: "Request" },
    ];
    if !means.is_empty() {
        legend.insert(1, LegendEntry { class: "mean", name: "Mean of all pods" });
    }
    if first_seen_late.is_some() {
        legend.push(LegendEntry { class: "assumed", name: "Request, as first seen" });
    }
    if !kills.is_empty() {
        legend.push(LegendEntry { class: "kill", name: "OOM kill" });
    }
    let summary = format!(
        "One pod's use, request and advice over time. The busiest pod peaked at {} {}.",
        amount(chart::peak(&used)),
        unit.name
    );
    html! { div { (plot.draw(unit.name, &summary, content)) (chart::legend(&legend)) } }
}

fn explanation(workings: &Workings) -> Markup {
    let now = jiff::Timestamp::now().as_second();
    html! {
        p {
            (prose(&words::derivation(workings)))
            @if let Some(review) = words::review(workings, now) { " " (review) }
        }
        @if let Some(controller) = words::controller(workings) { p.quiet.small { (controller) } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_with_no_cpu_reading_is_a_gap_in_the_cpu_chart_alone() {
        let usage = ContainerUsage {
            unix_seconds: vec![0, 300, 600],
            cpu_millicores: vec![5, 0, 7],
            memory_bytes: vec![1, 1, 1],
            ..ContainerUsage::default()
        };
        let times = |resource| -> Vec<i64> {
            samples_within(&usage, resource, &(0..900)).iter().map(|point| point.at).collect()
        };
        assert_eq!(times(Resource::Cpu), [0, 600]);
        assert_eq!(times(Resource::Memory), [0, 300, 600]);
    }

    #[test]
    fn the_mean_is_drawn_only_for_cpu_and_only_where_it_is_known() {
        let usage =
            ContainerUsage { unix_seconds: vec![0, 300], mean_cpu_millicores: vec![0, 4], ..ContainerUsage::default() };
        let means = means_within(&usage, Resource::Cpu, &(0..900));
        assert_eq!(means.iter().map(|point| point.at).collect::<Vec<_>>(), [300]);
        assert!(means_within(&usage, Resource::Memory, &(0..900)).is_empty());
    }
}
