//! The loop: list the resources, wait until a commit has arrived whole, tell the hub, and write the statuses.

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    time::Duration,
};

use futures::{StreamExt, stream};
use shipshape_proto::v1::SyncOutcome;
use shipshape_transport::error_chain;
use tokio::time::{Instant, sleep, sleep_until};
use tonic::Status;

use crate::{
    exchange::{Exchange, HubClient, Interruption, Results},
    management::{ApiError, Management, Snapshot},
    probe::Pulse,
    resource::{Resource, ResourceKey, Wish},
    status::Report,
};

/// A GitOps tool applies a commit one resource at a time. The hub is told once nothing has changed for this long.
const QUIET: Duration = Duration::from_secs(1);
/// A renamed resource may be deleted before its successor is created, and the policy should pass from one to the other.
const QUIET_BEFORE_WITHDRAWAL: Duration = Duration::from_secs(3);
/// Resources that never stop changing are synced after this time all the same.
const LONGEST_WAIT_FOR_QUIET: Duration = Duration::from_secs(15);
const POLL_WHILE_RECONCILING: Duration = Duration::from_secs(1);
const POLL_WHILE_SETTLED: Duration = Duration::from_secs(5);
const LONGEST_POLL: Duration = Duration::from_secs(60);
/// In a large fleet, sync rests this many times as long as a list or a poll took.
const REST_FACTOR: u32 = 5;
const SHORTEST_RELIST: Duration = Duration::from_millis(200);
const RETRY_AFTER: Duration = Duration::from_secs(3);
/// A restart of the hub should not change the status of every resource.
const OUTAGE_SHOWS_AFTER: Duration = Duration::from_secs(30);
const WRITES_AT_ONCE: usize = 8;

/// What the hub is told of a resource.
#[derive(PartialEq)]
struct Content {
    wish: Wish,
    location: String,
}

impl Content {
    fn of(resource: &Resource) -> Self {
        Self { wish: resource.wish.clone(), location: resource.location.clone() }
    }
}

type Contents = HashMap<ResourceKey, Content>;

struct Outage {
    since: Instant,
    /// The first failure of its sort. Later ones may differ in details, which are not worth a write.
    status: Status,
}

/// A run of changes that the hub has not been told of.
struct Burst {
    began: Instant,
    last_change: Instant,
}

enum Next {
    Relist,
    PollAfter(Duration),
}

struct Controller<Hub> {
    management: Management,
    exchange: Exchange<Hub>,
    pulse: Pulse,
    contents: Contents,
    burst: Option<Burst>,
    outage: Option<Outage>,
}

pub async fn run(management: Management, hub: impl HubClient, pulse: Pulse) -> Infallible {
    let exchange = Exchange::new(hub);
    let mut controller =
        Controller { management, exchange, pulse, contents: Contents::new(), burst: None, outage: None };
    let mut checked_crds = BTreeSet::new();
    loop {
        controller.pulse.beat();
        let began = Instant::now();
        match controller.management.snapshot(&mut checked_crds).await {
            Ok(snapshot) => {
                let next_list = began + (began.elapsed() * REST_FACTOR).clamp(SHORTEST_RELIST, LONGEST_POLL);
                controller.follow(snapshot, next_list).await;
            }
            Err(error) => {
                tracing::warn!(error = error_chain(&error), "the hub keeps what it has");
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

impl<Hub: HubClient> Controller<Hub> {
    /// Keeps the hub and the statuses in step with one snapshot, until that has expired and `next_list` has come.
    async fn follow(&mut self, snapshot: Snapshot, next_list: Instant) {
        let Snapshot { source, mut resources, mut expiry } = snapshot;
        self.note_changes(&resources);
        let was_settled = resources.iter().all(Resource::is_finalizer_settled);
        let failures = self.settle_finalizers(&mut resources).await;
        // More of a commit may have arrived during those writes.
        if !was_settled && failures.values().all(ApiError::is_outdated) && self.may_wait_longer() {
            return sleep_until(next_list).await;
        }
        let mut next_pass = self.quiet_at(&resources);
        loop {
            // An expiry comes before a pass that is not yet due, or half of a commit could be sent.
            if next_pass > Instant::now() {
                tokio::select! {
                    biased;
                    () = &mut expiry => return sleep_until(next_list).await,
                    () = sleep_until(next_pass) => {}
                }
            }
            self.pulse.beat();
            self.burst = None;
            match self.pass(&source, &mut resources, &failures).await {
                Next::Relist => return sleep(SHORTEST_RELIST).await,
                Next::PollAfter(pause) => next_pass = Instant::now() + pause,
            }
        }
    }

    fn note_changes(&mut self, resources: &[Resource]) {
        let contents: Contents = resources.iter().map(|resource| (resource.key(), Content::of(resource))).collect();
        if contents != self.contents {
            let now = Instant::now();
            self.burst.get_or_insert(Burst { began: now, last_change: now }).last_change = now;
            self.contents = contents;
            self.exchange.forget_refusals();
        }
    }

    fn may_wait_longer(&self) -> bool {
        self.burst.as_ref().is_some_and(|burst| burst.began.elapsed() < LONGEST_WAIT_FOR_QUIET)
    }

    fn quiet_at(&self, resources: &[Resource]) -> Instant {
        let Some(burst) = &self.burst else { return Instant::now() };
        let has_withdrawal = resources.iter().any(|resource| resource.wish == Wish::Withdraw);
        let quiet = if has_withdrawal { QUIET_BEFORE_WITHDRAWAL } else { QUIET };
        (burst.last_change + quiet).min(burst.began + LONGEST_WAIT_FOR_QUIET)
    }

    /// Gives new resources the finalizer, and lets those go whose CRD is being deleted, which needs no hub.
    async fn settle_finalizers(&self, resources: &mut [Resource]) -> HashMap<ResourceKey, ApiError> {
        let unsettled = resources.iter_mut().filter(|resource| !resource.is_finalizer_settled());
        let writes = unsettled.map(|resource| async move {
            let is_wanted = !resource.has_finalizer();
            let error = self.management.set_finalizer(resource, is_wanted).await.err()?;
            warn_unless_outdated(&error);
            Some((resource.key(), error))
        });
        stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).filter_map(std::future::ready).collect().await
    }

    async fn pass(
        &mut self,
        source: &str,
        resources: &mut [Resource],
        finalizer_failures: &HashMap<ResourceKey, ApiError>,
    ) -> Next {
        let began = Instant::now();
        let results = match self.exchange.run(source, resources).await {
            Ok(results) => {
                if self.outage.take().is_some() {
                    tracing::info!("the hub answers again");
                }
                results
            }
            Err(Interruption::Superseded) => return Next::Relist,
            Err(Interruption::Failed(status)) => {
                self.note_outage(status);
                Results::new()
            }
        };
        let rest = began.elapsed() * REST_FACTOR;

        let this = &*self;
        let results = &results;
        let writes = resources.iter_mut().map(|resource| async move {
            let key = resource.key();
            let result = results.get(&key);
            if result.is_some_and(|result| result.outcome() == SyncOutcome::Withdrawn) {
                tracing::info!(kind = resource.kind.as_str(), name = resource.name, "synced a deletion");
                return this.management.set_finalizer(resource, false).await;
            }
            let report = match (&resource.wish, finalizer_failures.get(&key), result) {
                (Wish::Disown, ..) => None,
                (Wish::Invalid(mistake), ..) => Some(Report::invalid(&mistake.message)),
                (_, Some(error), _) if error.is_outdated() => None,
                (_, Some(error), _) => Some(Report::unfinalized(error_chain(error))),
                (_, _, Some(result)) => Some(Report::of(resource.kind, result)),
                (_, _, None) => this.outage_report(resource),
            };
            let Some(report) = report else { return Ok(()) };
            let status = report.to_status(&resource.status, resource.generation, jiff::Timestamp::now());
            if status == resource.status {
                return Ok(());
            }
            tracing::debug!(kind = resource.kind.as_str(), name = resource.name, report.message, "new status");
            this.management.set_status(resource, status).await
        });
        let written: Vec<_> = stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).collect().await;
        for error in written.iter().filter_map(|written| written.as_ref().err()) {
            warn_unless_outdated(error);
        }

        let pause = match (&self.outage, resources.iter().any(crate::status::is_progressing)) {
            (Some(_), _) => return Next::PollAfter(RETRY_AFTER),
            (None, true) => POLL_WHILE_RECONCILING,
            (None, false) => POLL_WHILE_SETTLED,
        };
        Next::PollAfter(rest.clamp(pause, LONGEST_POLL))
    }

    fn note_outage(&mut self, status: Status) {
        if self.outage.as_ref().is_none_or(|outage| outage.status.code() != status.code()) {
            tracing::warn!(error = status.message(), "cannot sync with the hub");
            let since = self.outage.as_ref().map_or_else(Instant::now, |outage| outage.since);
            self.outage = Some(Outage { since, status });
        }
    }

    /// A resource that the hub has already answered for keeps its status through a short outage.
    fn outage_report(&self, resource: &Resource) -> Option<Report> {
        let outage = self.outage.as_ref()?;
        let is_answered = resource.status.observed_generation == resource.generation;
        let is_shown = !is_answered || outage.since.elapsed() > OUTAGE_SHOWS_AFTER;
        is_shown.then(|| Report::of_outage(&outage.status))
    }
}

/// A resource that has changed is listed again anyway.
fn warn_unless_outdated(error: &ApiError) {
    if !error.is_outdated() {
        tracing::warn!(error = error_chain(error), "a write to the management cluster failed");
    }
}
