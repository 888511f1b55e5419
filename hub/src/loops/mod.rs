//! The work that no call asks for. Every replica runs all of it, and PostgreSQL's locks divide it among them.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    link::Sessions,
    metrics::Metrics,
    notices::{self, Notifier},
    service::{Backlog, Prices, Retention, Service},
};

const SECOND: Duration = Duration::from_secs(1);

/// An agent tries to reconnect at least every 8 s. Until twice that has passed, one that is away may be on its way.
const RECONNECTED_AFTER: Duration = Duration::from_secs(16);

/// Compaction rests for this many times as long as its last pass took.
const COMPACTION_REST_FACTOR: u32 = 2;
const LONGEST_COMPACTION_REST: Duration = Duration::from_secs(30);
const LOOK_FOR_BACKFILL_EVERY: Duration = Duration::from_millis(250);
/// A small cluster's pass is some twenty round trips and a commit, and so spends most of its time waiting.
const CLUSTERS_WITH_ENDED_SLOTS_AT_ONCE: usize = 4;

#[derive(Clone)]
pub struct Loops {
    pub service: Service,
    pub sessions: Arc<Sessions>,
    pub notifier: Notifier,
    pub metrics: Arc<Metrics>,
    pub retention: Retention,
    pub prices: Option<Prices>,
}

impl Loops {
    pub async fn run(&self) -> Infallible {
        let Self { service, notifier, .. } = self;
        let listening_since = Arc::new(Mutex::new(None::<Instant>));
        // A halt passes through the listener, and must not wait while another loop computes.
        let listener = AbortOnDropHandle::new(tokio::spawn(self.clone().keep_listening(listening_since.clone())));
        let is_settled = || listening_since.lock().is_some_and(|since| since.elapsed() > RECONNECTED_AFTER);
        tokio::select! {
            Err(failure) = listener => std::panic::resume_unwind(failure.into_panic()),
            never = every(SECOND / 2, "review rollouts", || self.review_rollouts(is_settled())) => never,
            never = every(2 * SECOND, "look for troubles", || notifier.look_for_troubles(is_settled())) => never,
            never = every(2 * SECOND, "gather digests", || notifier.gather_digests(is_settled())) => never,
            never = every(SECOND, "deliver notices", || notices::deliver(service)) => never,
            never = every(SECOND, "write to the database", || service.drop_read_only_connections()) => never,
            never = every(SECOND / 4, "compact usage", || self.compact_and_rest()) => never,
            never = every(SECOND / 2, "compact slots that have ended", || self.compact_ended_slots()) => never,
            never = every(10 * SECOND, "age advice", || service.age_advice()) => never,
            never = every(SECOND, "note rollbacks", || service.note_harms()) => never,
            never = every(SECOND, "renew outdated advice", || service.renew_outdated_advice()) => never,
            never = every(SECOND / 2, "write refusals and sign-ins to the audit", || service.write_audit()) => never,
            never = every(60 * SECOND, "note contact", || service.note_contact(self.sessions.replica)) => never,
            never = every(2 * SECOND, "renew sums", || service.renew_sums()) => never,
            never = every(600 * SECOND, "index listings", || service.index_listings(self.prices.as_ref())) => never,
            never = every(600 * SECOND, "expire history", || service.expire(self.retention)) => never,
        }
    }

    async fn keep_listening(self, listening_since: Arc<Mutex<Option<Instant>>>) -> Infallible {
        every(SECOND, "listen for changes", || self.listen(&listening_since)).await
    }

    /// Passes the database's changes on to the sessions, and ends them all if the listener is lost.
    async fn listen(&self, listening_since: &Mutex<Option<Instant>>) -> sqlx::Result<()> {
        let listener = self.service.start_listening(self.sessions.replica).await?;
        *listening_since.lock() = Some(Instant::now());
        let ended = self.sessions.follow_changes(&self.service, listener).await;
        *listening_since.lock() = None;
        self.sessions.end_all();
        // Whatever ended the listener has probably broken the other connections too.
        self.service.renew_connections();
        ended
    }

    /// One rollout's failure does not hold up the others. The first error is returned.
    async fn review_rollouts(&self, is_settled: bool) -> sqlx::Result<()> {
        let mut result = Ok(());
        for policy_id in self.service.open_rollouts().await? {
            let reviewed = self.service.review_rollout(policy_id, is_settled).await;
            result = result.and(reviewed);
        }
        result
    }

    /// A pass costs about the same for one sample of each container as for several. So it is followed by a rest in
    /// proportion, which is next to nothing in a small fleet, and which only a backfill interrupts.
    async fn compact_and_rest(&self) -> sqlx::Result<()> {
        let started = Instant::now();
        let mut result = self.compact(Backlog::Any, 1).await;
        let rest = (COMPACTION_REST_FACTOR * started.elapsed()).min(LONGEST_COMPACTION_REST);
        let rest_ends = Instant::now() + rest;
        while let Some(time_left) = rest_ends.checked_duration_since(Instant::now()) {
            let compacted = self.compact(Backlog::FullPass, 1).await;
            let made_progress = compacted.as_ref().is_ok_and(|samples| *samples > 0);
            if !made_progress {
                tokio::time::sleep(time_left.min(LOOK_FOR_BACKFILL_EVERY)).await;
            }
            result = result.and(compacted);
        }
        result.map(drop)
    }

    /// Nothing more will come for such slots, so a rest would save no work.
    async fn compact_ended_slots(&self) -> sqlx::Result<()> {
        self.compact(Backlog::EndedSlots, CLUSTERS_WITH_ENDED_SLOTS_AT_ONCE).await.map(drop)
    }

    /// One cluster's failure does not hold up the others. Returns how many samples there were, or the first error.
    async fn compact(&self, backlog: Backlog, clusters_at_once: usize) -> sqlx::Result<u64> {
        let mut total = 0;
        let mut first_error = None;
        let turn = |cluster_id: i32| {
            self.service.compact_backlog(cluster_id, backlog, Timestamp::now().as_second(), self.retention.usage)
        };
        let cluster_ids = self.service.clusters_with_waiting_usage(backlog).await?;
        let mut turns = stream::iter(cluster_ids).map(turn).buffer_unordered(clusters_at_once);
        while let Some(compacted) = turns.next().await {
            match compacted {
                Ok(samples) => {
                    self.metrics.compacted_samples.inc_by(samples);
                    total += samples;
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.map_or(Ok(total), Err)
    }
}

/// Runs `pass` for ever, with a pause after each. An error is logged unless it repeats the last one.
async fn every<Pass: Future<Output = sqlx::Result<()>>>(
    pause: Duration,
    job: &str,
    pass: impl Fn() -> Pass,
) -> Infallible {
    let mut last_error = None;
    loop {
        let error = pass().await.err().map(|error| error.to_string());
        if error != last_error
            && let Some(error) = &error
        {
            tracing::warn!(error, "cannot {job}; trying again");
        }
        last_error = error;
        tokio::time::sleep(pause).await;
    }
}
