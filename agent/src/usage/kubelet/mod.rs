//! Samples usage from each kubelet's /metrics/resource, or from the metrics API where a kubelet cannot be read.

mod access;
mod cfs;
mod check;
mod fallback;
mod lines;
mod starts;

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
};

use access::ScrapeError;
pub(super) use access::{Endpoint, Kubelets};
pub(super) use cfs::read_cfs;
pub(super) use check::check;
use fallback::Fallback;
use futures::{StreamExt, stream};
use lines::Line;
use shipshape_core::usage::{CpuCounter, CpuReading, PodId, PodSample, SLOT_SECONDS, Sample};
use shipshape_proto::v1::StartupNeed;
use starts::Starts;
use tokio::time::MissedTickBehavior;

use super::{
    ContainerKey, Context, KnownPods,
    hold::{Pace, raise_levels},
    metrics_api::MetricsError,
    series::{SeriesKey, SeriesSet},
};
use crate::{error::Error, link::Link};

const NODES_AT_ONCE: usize = 32;

#[derive(Debug, Default, PartialEq)]
struct Reading {
    cpu: Option<CpuReading>,
    memory: Option<f64>,
    started: f64,
}

/// What a kubelet has newly measured of one container.
struct Measurement {
    sample: Sample,
    cpu: Option<CpuReading>,
    /// The sample's CPU is the mean since this time, in Unix seconds.
    rate_since: i64,
}

impl Measurement {
    /// A sample with no CPU rate stands only for its own moment.
    fn of_pod(&self, name: &str) -> PodSample {
        let rate_seconds = self.sample.cpu_reading().map_or(1, |_| self.sample.at - self.rate_since);
        PodSample::live(PodId::of(name), rate_seconds.clamp(1, SLOT_SECONDS) as u32, self.sample)
    }
}

type Counters = HashMap<ContainerKey, CpuCounter>;

/// What one scrape of every node gives.
#[derive(Default)]
struct Round {
    /// What the next round's readings are compared with.
    counters: Counters,
    measurements: Vec<(ContainerKey, Measurement)>,
    errors: Vec<ScrapeError>,
}

/// Reads the nodes of the known pods.
pub(super) async fn collect(context: &Context, link: &Link, known_pods: &KnownPods<'_>) -> Result<Infallible, Error> {
    let kubelets = Kubelets::new(&context.config, &context.api, Endpoint::Resource).await?;
    tracing::info!("usage comes from kubelets, {}", kubelets.route());
    tokio::select! {
        never = context.unsent.upload(link) => Ok(never),
        never = keep_sampling(context, &kubelets, known_pods) => Ok(never),
    }
}

/// In each round a node has one source. If both fail, it has a gap.
async fn keep_sampling(context: &Context, kubelets: &Kubelets, known_pods: &KnownPods<'_>) -> Infallible {
    let mut counters = Counters::new();
    let mut starts = Starts::default();
    let mut fallback = Fallback::default();
    let mut last_trouble = None;
    let mut ticks = tokio::time::interval(context.config.usage_interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let now = context.api.now().as_second();
        let mut round = scrape_all(kubelets, known_pods.nodes(), &counters, now).await;
        let unread_pods = known_pods.on_nodes(&round.errors.iter().map(|error| error.node.clone()).collect());
        for (container, counter) in counters.iter().filter(|(container, _)| unread_pods.contains(&container.pod)) {
            fallback.resume_after(container, counter.at_millis);
        }
        counters = round.counters;
        let sampled = fallback.sample(context, &unread_pods, now).await;

        let trouble = describe_trouble(&round.errors, sampled.as_ref().err());
        if let Some(message) = &trouble
            && trouble != last_trouble
        {
            tracing::warn!(nodes = round.errors.len(), "{message}");
        }
        last_trouble = trouble;

        round.measurements.extend(sampled.unwrap_or_default());
        known_pods.refresh().await;
        let Filed { samples, needs } = file(round.measurements, known_pods, &mut starts);
        let levels_of = |series: &SeriesKey| raise_levels(&context.advice, series);
        if context.unsent.push(samples, now, Pace::of(&context.config), levels_of) {
            context.advice.expect_raise();
        }
        context.unsent.push_startups(needs);
        starts.forget_finished(now);
    }
}

/// Nodes answer in any order, so the least message stands for all.
fn describe_trouble(errors: &[ScrapeError], of_fallback: Option<&MetricsError>) -> Option<String> {
    let cause = errors.iter().map(ToString::to_string).min()?;
    Some(match of_fallback {
        Some(error) => format!("cannot collect usage: {cause}; and {error}"),
        None => format!("usage comes from the metrics API, which shows neither starts nor throttling, for {cause}"),
    })
}

#[derive(Default)]
struct Filed {
    samples: SeriesSet,
    needs: Vec<StartupNeed>,
}

/// Files each measurement under its workload. The CPU of a start also goes into its need.
fn file(measurements: Vec<(ContainerKey, Measurement)>, known_pods: &KnownPods<'_>, starts: &mut Starts) -> Filed {
    let by_key = known_pods.by_key();
    let mut filed = Filed::default();
    for (container, measurement) in measurements {
        let known = by_key.get(&container.pod).filter(|known| known.containers.contains(&container.name));
        let Some(known) = known else { continue };
        let series = SeriesKey::of(&container, &known.workload);
        let mut sample = measurement.of_pod(&container.pod.name);
        if let Some(run) = known.run_of(&container.name) {
            let warm_up = known_pods.warm_ups.of_run(&series, run);
            sample.is_starting = run.is_starting_between(measurement.rate_since, sample.at)
                || warm_up.is_some_and(|warm_up| warm_up.covers(&sample));
            let need = measurement.cpu.and_then(|reading| starts.note(&container, run, reading));
            filed.needs.extend(need.map(|need| run.report(series.clone(), need)));
        }
        filed.samples.add(series, vec![sample]);
    }
    filed
}

async fn scrape_all(kubelets: &Kubelets, nodes: BTreeSet<String>, earlier: &Counters, now: i64) -> Round {
    kubelets.forget_all_but(&nodes);
    let mut scrapes = stream::iter(nodes).map(|node| kubelets.scrape(node)).buffer_unordered(NODES_AT_ONCE);
    let mut round = Round::default();
    while let Some(scrape) = scrapes.next().await {
        let metrics = match scrape {
            Ok(metrics) => metrics,
            Err(error) => {
                round.errors.push(error);
                continue;
            }
        };
        for (container, reading) in parse(&metrics) {
            if let Some(measurement) = reading.since(earlier.get(&container), now) {
                round.measurements.push((container.clone(), measurement));
            }
            if let Some(counter) = reading.counter() {
                round.counters.insert(container, counter);
            }
        }
    }
    round
}

impl Reading {
    /// A container that has ended, or has not been measured yet, shows a working set of zero.
    fn memory_bytes(&self) -> Option<u64> {
        self.memory.filter(|bytes| *bytes > 0.0).map(|bytes| bytes as u64)
    }

    /// The counter to compare the next reading with.
    fn counter(&self) -> Option<CpuCounter> {
        let CpuReading { seconds, at_millis } = self.cpu.filter(|_| self.memory_bytes().is_some())?;
        Some(CpuCounter { at_millis, seconds, started: self.started })
    }

    /// Returns `None` unless the kubelet has measured again. Memory counts even if there is no CPU rate.
    fn since(&self, earlier: Option<&CpuCounter>, now: i64) -> Option<Measurement> {
        let memory_bytes = self.memory_bytes()?;
        let counter = self.counter();
        let earlier = earlier.filter(|earlier| earlier.started == self.started);
        if earlier.is_some() && earlier == counter.as_ref() {
            return None;
        }
        let cores = counter.and_then(|counter| match earlier {
            Some(earlier) => counter.cores_since(earlier),
            None => counter.cores_since_start(),
        });
        let rate_since = earlier.map_or(self.started as i64, |earlier| earlier.at_millis / 1000);
        Some(Measurement { sample: Sample::measured(now, cores, memory_bytes), cpu: self.cpu, rate_since })
    }
}

fn parse(text: &str) -> HashMap<ContainerKey, Reading> {
    let mut readings = HashMap::<_, Reading>::new();
    for Line { metric, container, value, at_millis, .. } in text.lines().filter_map(Line::parse) {
        let reading = readings.entry(container).or_default();
        match metric {
            "container_cpu_usage_seconds_total" => {
                reading.cpu = at_millis.map(|at_millis| CpuReading { seconds: value, at_millis })
            }
            "container_memory_working_set_bytes" => reading.memory = Some(value),
            "container_start_time_seconds" => reading.started = value,
            _ => {}
        }
    }
    readings
}

#[cfg(test)]
mod tests {
    use shipshape_core::object::ObjectKey;

    use super::*;

    #[test]
    fn only_containers_are_read() {
        let readings = parse(
            r#"# TYPE container_cpu_usage_seconds_total counter
container_cpu_usage_seconds_total{container="c",namespace="n",pod="p"} 0.25 1798178752048
container_memory_working_set_bytes{container="c",namespace="n",pod="p"} 1.5e+06 1798178752048
container_start_time_seconds{container="c",namespace="n",pod="p"} 1.7e+09
node_cpu_usage_seconds_total 7.4 1798178743873
pod_cpu_usage_seconds_total{namespace="n",pod="p"} 0.3 1798178748077"#,
        );
        let key = ContainerKey { pod: ObjectKey { namespace: "n".into(), name: "p".into() }, name: "c".into() };
        let cpu = CpuReading { seconds: 0.25, at_millis: 1_798_178_752_048 };
        let expected = Reading { cpu: Some(cpu), memory: Some(1.5e6), started: 1.7e9 };
        assert_eq!(readings, [(key, expected)].into());
    }

    #[test]
    fn a_repeat_gives_no_sample_a_reset_gives_memory_alone_and_a_new_instance_counts_from_its_start() {
        let earlier = CpuCounter { at_millis: 1_000_000, seconds: 500.0, started: 1.0 };
        let cpu = |seconds, at_millis| Some(CpuReading { seconds, at_millis });
        let table = [
            (cpu(503.0, 1_030_000), 1.0, 9e8, Some(Some(100))),
            (cpu(500.0, 1_000_000), 1.0, 9e8, None),
            (cpu(400.0, 1_030_000), 1.0, 9e8, Some(None)),
            (cpu(2.0, 1_030_000), 1020.0, 9e8, Some(Some(200))),
            (cpu(2.0, 1_030_000), 1029.5, 9e8, Some(None)),
            (None, 1.0, 9e8, Some(None)),
            (cpu(503.0, 1_030_000), 1.0, 0.0, None),
        ];
        for (cpu, started, memory, expected) in table {
            let reading = Reading { cpu, memory: Some(memory), started };
            let sample = reading.since(Some(&earlier), 0).map(|measurement| measurement.sample);
            assert_eq!(sample.map(|sample| sample.cpu_reading()), expected, "{reading:?}");
            assert!(sample.is_none_or(|sample| sample.memory_bytes == 900_000_000));
        }
    }
}
