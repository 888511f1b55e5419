//! Reads cAdvisor's metrics from Prometheus in order of time, from where the hub has them up to the present.
//!
//! The past, an outage and the present are all read the same way. The present is held until its slot ends, and counts
//! as complete only then. Nothing else is buffered: while the hub is away, the samples wait in Prometheus.

mod answers;
mod cfs;
mod check;
mod client;
mod departed;
mod identity;
mod own_cluster;
mod past;
mod progress;
mod proxy;
mod queries;
mod starts;
#[cfg(test)]
mod testing;
mod window;
mod workloads;

use std::{
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use answers::Failure;
pub(super) use cfs::read_cfs;
pub(super) use check::check;
pub(super) use client::Client;
use departed::Departed;
pub(super) use own_cluster::Witnesses;
pub use past::{Past, Roster};
use progress::{DETAILED_SECONDS, Grid, Progress, READER_VERSION};
use reqwest::Url;
use shipshape_proto::{Timestamp, v1::UsageRequest};
use starts::Starts;
use tonic::Status;
use window::{Sources, Window};
pub use workloads::WorkloadKind;

use super::{
    Context, KnownPods,
    hold::{Hold, Outgoing, Pace, raise_levels},
    series::{SeriesKey, SeriesSet},
};
use crate::{
    error::Error,
    link::{Link, UsageStream},
};

/// Pods times steps. A window is held whole, so that the hub gets all of a workload's replicas together.
const POINTS_IN_A_WINDOW: usize = 120_000;
/// The index knows time only roughly, so a shorter window would name no fewer pods.
const FEWEST_STEPS: usize = 12;
/// This is less than the shortest interval at which samples are held, so that it delays no reading.
const LONGEST_STAGGER_MILLIS: u64 = 8000;

pub(super) async fn collect(
    context: &Context,
    link: &Link,
    known_pods: &KnownPods<'_>,
    url: &Url,
) -> Result<Infallible, Error> {
    let client = Client::new(url, &context.config.prometheus)?;
    let stagger = Duration::from_millis(RandomState::new().hash_one(()) % LONGEST_STAGGER_MILLIS);
    let reader = Reader { context, known_pods, client, stagger };
    tokio::select! {
        never = link.upload_usage(|stream| reader.feed(stream)) => Ok(never),
        never = known_pods.keep_fresh() => Ok(never),
    }
}

async fn send(request: UsageRequest, stream: &mut UsageStream) -> Result<(), Status> {
    stream.send(UsageRequest { reader_version: READER_VERSION, ..request }).await
}

/// Sends what is due. `complete` goes with the last batch.
async fn send_due(outgoing: &mut Outgoing, complete: Option<i64>, stream: &mut UsageStream) -> Result<(), Status> {
    while let Some(request) = outgoing.take_due() {
        let complete = complete.filter(|_| outgoing.due.is_empty());
        let complete_until = complete.map(|seconds| Timestamp { seconds, nanos: 0 });
        send(UsageRequest { complete_until, ..request }, stream).await?;
    }
    Ok(())
}

async fn send_samples(due: SeriesSet, complete: Option<i64>, stream: &mut UsageStream) -> Result<(), Status> {
    send_due(&mut Outgoing { due, ..Outgoing::default() }, complete, stream).await
}

/// As much of the grid's beginning as can be held, and the names of the pods that ran then.
async fn narrow<Listing>(mut grid: Grid, pods_in: impl Fn(Grid) -> Listing) -> (Grid, Vec<String>)
where
    Listing: Future<Output = Result<Vec<String>, Failure>>,
{
    let mut retry = client::retry();
    loop {
        match pods_in(grid).await {
            Ok(pods) if pods.len() * grid.steps() <= POINTS_IN_A_WINDOW || grid.steps() <= FEWEST_STEPS => {
                return (grid, pods);
            }
            Err(failure) if !failure.is_too_large || grid.steps() == 1 => retry.after(failure.message).await,
            _ => grid = grid.halves()[0],
        }
    }
}

struct Reader<'a> {
    context: &'a Context,
    known_pods: &'a KnownPods<'a>,
    client: Client,
    /// Every cluster's slot ends in the same second, so each reader waits for a time of its own before it sends one.
    stagger: Duration,
}

impl Reader<'_> {
    /// Each stream starts from the hub's own account, so a hub that was restored gets again what it has lost.
    async fn feed(&self, mut stream: UsageStream) -> Result<Infallible, Status> {
        let config = &self.context.config;
        let interval = config.usage_interval.as_secs().max(1) as i64;
        let delay = config.prometheus.delay.as_secs() as i64;
        let mut progress = Progress::new(stream.complete_until, stream.reader_version);
        let mut ahead = Progress::ahead_of_rereading(stream.complete_until, stream.reader_version);
        let mut starts = Starts::default();
        let mut departed = Departed::default();
        let mut hold = Hold::default();
        let mut was_silent = false;
        loop {
            let horizon = self.context.api.now().as_second() - delay;
            // The two readings take turns until they meet. Only the one that is behind says what is complete.
            ahead = ahead.filter(|ahead| ahead.read > progress.read);
            if let Some(ahead) = &mut ahead
                && let Some(grid) = Grid::next(ahead.read, horizon, interval)
            {
                let (grid, pods) = narrow(grid, |grid| self.pods(grid)).await;
                let series_set = self.read(grid, &pods, &mut departed).await;
                if ahead.advance(grid, series_set.newest()).is_some() {
                    send_samples(series_set, None, &mut stream).await?;
                }
            }
            let Some(grid) = Grid::next(progress.read, horizon, interval) else {
                self.send_startups(&mut starts, progress.complete, &mut stream).await?;
                let is_silent = horizon - progress.complete > DETAILED_SECONDS;
                if is_silent && !was_silent {
                    tracing::warn!(
                        "Prometheus has no recent usage of this cluster's pods; check that it scrapes cAdvisor, and \
                         check --prometheus-selector and --prometheus-header"
                    );
                }
                was_silent = is_silent;
                let next_step = horizon + interval - horizon.rem_euclid(interval);
                let until_next_step = next_step + delay - self.context.api.now().as_second();
                tokio::time::sleep(Duration::from_secs(until_next_step.clamp(0, interval) as u64)).await;
                continue;
            };
            let (grid, pods) = narrow(grid, |grid| self.pods(grid)).await;
            let series_set = self.read(grid, &pods, &mut departed).await;
            let is_past = horizon - progress.read > DETAILED_SECONDS;
            let is_to_be_sent = progress.advance(grid, series_set.newest()).is_some();
            let samples = if is_to_be_sent { series_set } else { SeriesSet::default() };
            if is_past {
                // This window began with the slot that was being held.
                hold = Hold::default();
                send_samples(samples, Some(progress.complete), &mut stream).await?;
            } else {
                let mut outgoing = Outgoing::default();
                let levels_of = |series: &SeriesKey| raise_levels(&self.context.advice, series);
                hold.pass(samples, grid.end, Pace::of(config), levels_of, &mut outgoing);
                self.send_present(outgoing, progress.complete, &mut stream).await?;
            }
            // A reader that is behind never rests, and starts must not wait for that.
            if is_to_be_sent && grid.steps() > 1 {
                self.send_startups(&mut starts, progress.complete, &mut stream).await?;
            }
        }
    }

    async fn send_present(
        &self,
        mut outgoing: Outgoing,
        complete: i64,
        stream: &mut UsageStream,
    ) -> Result<(), Status> {
        while let Some(request) = outgoing.take_raises() {
            self.context.advice.expect_raise();
            send(request, stream).await?;
        }
        let complete = outgoing.held_from.map_or(complete, |held_from| held_from.min(complete));
        if outgoing.held_from.is_some() && !outgoing.due.is_empty() {
            tokio::time::sleep(self.stagger).await;
        }
        send_due(&mut outgoing, Some(complete), stream).await?;
        while let Some(request) = outgoing.take_early() {
            send(request, stream).await?;
        }
        Ok(())
    }

    async fn send_startups(&self, starts: &mut Starts, complete: i64, stream: &mut UsageStream) -> Result<(), Status> {
        let startups = starts.measure(&self.client, self.known_pods, complete).await;
        if startups.is_empty() {
            return Ok(());
        }
        stream.send(UsageRequest { startups, ..Default::default() }).await
    }

    async fn pods(&self, grid: Grid) -> Result<Vec<String>, Failure> {
        let present = self.context.api.now().as_second() - self.context.config.prometheus.delay.as_secs() as i64;
        self.client.find_own_cluster(|| self.known_pods.witnesses(), present, grid).await?;
        self.client.pods(queries::MEMORY, grid).await
    }

    async fn read(&self, grid: Grid, pods: &[String], departed: &mut Departed) -> SeriesSet {
        self.known_pods.refresh().await;
        let KnownPods { by_key, warm_ups, .. } = self.known_pods;
        let sources = Sources { client: &self.client, api: &self.context.api, by_key, warm_ups };
        Window::read(sources, departed, grid, pods).await
    }
}
