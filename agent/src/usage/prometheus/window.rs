//! Reads one window of time, sets the pods' starts apart, and files each pod's samples under its workload.
//!
//! In the past, a container that ran throughout the window is read as the mean and the peak of each slot. One that
//! began or ended in it is read in steps of 30 s, which show when it did, and which of its samples are the start's.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;
use shipshape_core::{
    object::ObjectKey,
    usage::{PodSample, SLOT_SECONDS},
};

use super::{
    Client, Departed, Grid,
    queries::{self, LONG_RATE_SECONDS, Points, RATE_EVERY_SECONDS, RATE_SECONDS, Rates, Readings},
};
use crate::{
    cluster::Api,
    usage::{
        ContainerKey,
        known_pods::KnownPod,
        run::Run,
        series::{SeriesKey, SeriesSet},
        warm_up::WarmUps,
    },
};

/// At 25 bytes a point and three containers a pod, an answer has under 1 MiB. Reading it takes four times that.
const POINTS_IN_A_QUERY: usize = 12_500;
const PODS_IN_A_QUERY: usize = 500;
/// A pod that has a sample in the first slot of these has warmed up by the end of the second.
const LOOK_BACK_SECONDS: i64 = 2 * SLOT_SECONDS;

fn pods_in_a_query(grid: Grid) -> usize {
    (POINTS_IN_A_QUERY / grid.steps()).clamp(1, PODS_IN_A_QUERY)
}

fn pod_names(points: &Points) -> Vec<String> {
    let names: BTreeSet<&str> = points.keys().map(|container| container.pod.name.as_str()).collect();
    names.into_iter().map(String::from).collect()
}

/// Where a window's samples come from, and what is known of their pods.
#[derive(Clone, Copy)]
pub(super) struct Sources<'a> {
    pub client: &'a Client,
    pub api: &'a Api,
    pub by_key: &'a Mutex<HashMap<ObjectKey, KnownPod>>,
    pub warm_ups: &'a WarmUps,
}

pub(super) struct Window<'a> {
    sources: Sources<'a>,
    departed: &'a mut Departed,
    grid: Grid,
    series_set: SeriesSet,
}

impl<'a> Window<'a> {
    pub async fn read(sources: Sources<'a>, departed: &'a mut Departed, grid: Grid, pods: &[String]) -> SeriesSet {
        let mut window = Self { sources, departed, grid, series_set: SeriesSet::default() };
        for pods in pods.chunks(pods_in_a_query(grid)) {
            if window.is_past() {
                window.read_past(pods).await;
            } else {
                window.file(queries::usage(sources.client, pods, grid).await).await;
            }
        }
        window.series_set
    }

    fn is_past(&self) -> bool {
        self.grid.step == SLOT_SECONDS
    }

    async fn read_past(&mut self, pods: &[String]) {
        let sources = self.sources;
        let grid = self.grid;
        let around = Grid { start: grid.start - LOOK_BACK_SECONDS, end: grid.end + SLOT_SECONDS, ..grid };
        let working_sets = queries::working_sets(sources.client, pods, around).await;
        let (mut unbroken, broken): (Points, Points) = working_sets
            .into_iter()
            .partition(|(container, slots)| slots.len() == around.steps() && !self.starts_within(container, around));

        for slots in unbroken.values_mut() {
            slots.retain(|end, _| *end <= grid.end);
        }
        let rates = Rates::read(sources.client, &pod_names(&unbroken), grid).await;
        self.file(rates.join(unbroken)).await;

        let fine = Grid { start: around.start, end: grid.end, step: RATE_EVERY_SECONDS };
        for pods in pod_names(&broken).chunks(pods_in_a_query(fine)) {
            let mut readings = queries::usage(sources.client, pods, fine).await;
            readings.retain(|container, _| broken.contains_key(container));
            self.file(readings).await;
        }
    }

    /// A restart leaves no gap in a container's samples, so only the pod's status shows it.
    fn starts_within(&self, container: &ContainerKey, grid: Grid) -> bool {
        let by_key = self.sources.by_key.lock();
        let run = by_key.get(&container.pod).and_then(|known| known.run_of(&container.name));
        run.is_some_and(|run| {
            (grid.start..grid.end).contains(&run.began) || run.is_starting_between(grid.start, grid.end)
        })
    }

    async fn file(&mut self, readings: Readings) {
        let sources = self.sources;
        let of_departed = self.file_known_pods(readings);
        if of_departed.is_empty() {
            return;
        }
        let departed_pods: BTreeSet<_> = of_departed.keys().map(|container| container.pod.clone()).collect();
        let recorded = queries::workloads(sources.client, &departed_pods, self.grid).await;
        self.departed.update(sources.api, sources.by_key).await;
        let mut found = vec![];
        for (container, samples) in of_departed {
            if let Some(owner) = self.departed.owner(&container, recorded.get(&container.pod)) {
                found.push((SeriesKey::of(&container, owner.workload), owner.is_job, samples));
            }
        }
        // The oldest pod of a workload shows that the others joined it.
        found.sort_by_key(|(_, _, samples)| samples.first().map(|sample| sample.at));
        for (series, is_job, samples) in found {
            self.add(series, is_job, None, samples);
        }
    }

    /// Files the readings of the pods that the agent has seen, and returns the others.
    fn file_known_pods(&mut self, readings: Readings) -> Readings {
        let sources = self.sources;
        let by_key = sources.by_key.lock();
        let mut others = Readings::new();
        for (container, samples) in readings {
            match by_key.get(&container.pod) {
                Some(known) if known.containers.contains(&container.name) => {
                    let series = SeriesKey::of(&container, &known.workload);
                    self.add(series, known.is_job, known.run_of(&container.name), samples);
                }
                Some(_) => {}
                None => {
                    others.insert(container, samples);
                }
            }
        }
        others
    }

    /// Takes one container's samples in order of time. In the past, they go back to before the window.
    fn add(&mut self, series: SeriesKey, is_job: bool, run: Option<&Run>, mut samples: Vec<PodSample>) {
        let warm_ups = self.sources.warm_ups;
        let shows_beginning = self.is_past() && !is_job;
        let began = samples.first().map(|first| first.at + 1 - i64::from(first.seconds));
        let first_warm_up = began.filter(|_| shows_beginning).and_then(|began| warm_ups.of_pod(&series, began));
        let latest_warm_up = run.and_then(|run| warm_ups.of_run(&series, run));
        // The present cannot wait for the long rate, which is used only with one scrape a minute, to leave a start behind.
        let rate_seconds = if self.is_past() { LONG_RATE_SECONDS } else { RATE_SECONDS };

        samples.retain(|sample| sample.at >= self.grid.start);
        for sample in &mut samples {
            let end = sample.at + 1;
            let first_rate_at = end - (i64::from(sample.seconds) - RATE_EVERY_SECONDS).max(0);
            let is_unready = run.is_some_and(|run| run.is_starting_between(first_rate_at - rate_seconds, end));
            let is_warming_up = first_warm_up.iter().chain(&latest_warm_up).any(|warm_up| warm_up.covers(sample));
            sample.is_starting = is_unready || is_warming_up;
        }
        self.series_set.add(series, samples);
    }
}
