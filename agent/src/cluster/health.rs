//! Whether each watch is known to be current, and how an action asks for proof of that.
//!
//! A watch can stay open and deliver nothing, so being open proves nothing. Proof costs requests, so a watch gives it
//! only while an action wants it. [`super::watch_stream`] says how.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use shipshape_core::object::Resource;
use tokio::{sync::watch, time::Instant};

/// A proof takes a second. The next request proves nothing if it meets a quiet kind's first event, and the one after
/// that is complete two seconds later. The rest is slack.
const SHORTEST_VALIDITY: Duration = Duration::from_millis(1000 + 2000 + 500);
/// Proofs from a slow server last longer in proportion, or they would never overlap. None lasts longer than this.
pub(super) const LONGEST_VALIDITY: Duration = Duration::from_secs(10);
/// A watch goes on giving proofs for this long after it was last asked.
const WANTED_FOR: Duration = Duration::from_secs(1);

#[derive(Clone)]
enum State {
    /// The first list is under way.
    Unproven,
    CurrentUntil(Instant),
    /// The agent lacks the right. The observers know that, and each decides whether it can do without the kind.
    Forbidden,
    Failed(String),
    /// Nothing looks at the kind any more.
    Stopped,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot watch {plural}: {cause}")]
pub struct WatchFailed {
    pub plural: String,
    pub cause: String,
}

impl WatchFailed {
    pub fn new(plural: impl ToString, cause: impl ToString) -> Self {
        Self { plural: plural.to_string(), cause: cause.to_string() }
    }
}

/// One watch's health.
pub(super) struct Health {
    resource: Resource,
    state: watch::Sender<State>,
    wanted_until: watch::Sender<Instant>,
}

/// When a proof of the state at `as_of` stops counting.
fn expiry(as_of: Instant) -> Instant {
    as_of + (as_of.elapsed() * 7 / 2).clamp(SHORTEST_VALIDITY, LONGEST_VALIDITY)
}

impl Health {
    pub fn new(resource: Resource) -> Self {
        Self { resource, state: watch::Sender::new(State::Unproven), wanted_until: watch::Sender::new(Instant::now()) }
    }

    fn set(&self, new: State) {
        self.state.send_modify(|state| {
            if !matches!(state, State::Stopped) {
                *state = new;
            }
        });
    }

    /// The observers have had a whole list, which was asked for at `as_of`.
    pub fn listed(&self, as_of: Instant) {
        self.set(State::CurrentUntil(expiry(as_of)));
    }

    /// The observers have had every change up to `as_of`. After a failure, only a list counts.
    pub fn proved(&self, as_of: Instant) {
        self.state.send_modify(|state| {
            if let State::CurrentUntil(until) = state {
                *until = expiry(as_of).max(*until);
            }
        });
    }

    pub fn failed(&self, cause: String) {
        self.set(State::Failed(cause));
    }

    pub fn forbidden(&self) {
        self.set(State::Forbidden);
    }

    pub fn stopped(&self) {
        self.set(State::Stopped);
    }

    pub fn is_wanted(&self) -> bool {
        *self.wanted_until.borrow() > Instant::now()
    }

    /// Returns when an action wants proof.
    pub async fn wanted(&self) {
        let _ = self.wanted_until.subscribe().wait_for(|until| *until > Instant::now()).await;
    }

    /// Asks for proofs for `span`. The watch is woken only if it was not giving them already.
    fn want(&self, now: Instant, span: Duration) {
        self.wanted_until.send_if_modified(|until| {
            let was_idle = *until <= now;
            *until = (now + span).max(*until);
            was_idle
        });
    }

    fn is_current(&self, now: Instant) -> Result<bool, WatchFailed> {
        match &*self.state.borrow() {
            State::Unproven => Ok(false),
            State::CurrentUntil(until) => Ok(*until > now),
            State::Forbidden | State::Stopped => Ok(true),
            State::Failed(cause) => Err(WatchFailed { plural: self.resource.plural.clone(), cause: cause.clone() }),
        }
    }
}

/// The watches that actions may rest on.
#[derive(Default)]
pub(super) struct Registry(Mutex<Vec<Weak<Health>>>);

impl Registry {
    pub fn add(&self, health: &Arc<Health>) {
        let mut watches = self.0.lock();
        watches.retain(|health| health.strong_count() > 0);
        watches.push(Arc::downgrade(health));
    }

    pub fn inputs(&self, is_input: impl Fn(&Resource) -> bool) -> Inputs {
        let watches = self.0.lock();
        let running = watches.iter().filter_map(Weak::upgrade);
        Inputs(running.filter(|health| is_input(&health.resource)).collect())
    }
}

/// The watches that one decision rests on.
pub struct Inputs(pub(super) Vec<Arc<Health>>);

impl Inputs {
    /// The inputs of a decision that rests on no watch.
    pub fn none() -> &'static Self {
        static NONE: Inputs = Inputs(Vec::new());
        &NONE
    }

    /// Whether each watch has delivered everything up to a few seconds ago. Call this before reading what they delivered.
    pub fn are_current(&self) -> bool {
        let now = Instant::now();
        self.0.iter().all(|health| health.is_current(now) == Ok(true))
    }

    /// Has the watches give proofs for that long.
    pub fn warm_for(&self, span: Duration) {
        let now = Instant::now();
        for health in &self.0 {
            health.want(now, span);
        }
    }

    /// Has the watches give proofs while `work` runs, whenever `is_worthwhile`.
    pub async fn warm_while<T>(&self, is_worthwhile: impl Fn() -> bool, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            if is_worthwhile() {
                self.warm_for(WANTED_FOR);
            }
            if let Ok(output) = tokio::time::timeout(WANTED_FOR / 2, &mut work).await {
                return output;
            }
        }
    }

    /// Has the watches give proofs while `work` runs.
    pub fn warm_during<T>(&self, work: impl Future<Output = T>) -> impl Future<Output = T> {
        self.warm_while(|| true, Box::pin(work))
    }

    /// Waits until all the watches are current. The error names a watch that has failed.
    pub async fn prove(&self) -> Result<(), WatchFailed> {
        // In a backlog, they nearly always are.
        if self.are_current() {
            self.warm_for(WANTED_FOR);
            return Ok(());
        }
        self.warm_during(async {
            while let Some(mut lagging) = self.find_lagging()? {
                let _ = lagging.changed().await;
            }
            Ok(())
        })
        .await
    }

    /// Subscribes to one of the watches that are not current. It looks at them all, so that no failure is missed.
    fn find_lagging(&self) -> Result<Option<watch::Receiver<State>>, WatchFailed> {
        let mut lagging = None;
        for health in &self.0 {
            let changes = health.state.subscribe();
            if !health.is_current(Instant::now())? {
                lagging = Some(changes);
            }
        }
        Ok(lagging)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn ago(seconds: u64) -> Instant {
        Instant::now() - Duration::from_secs(seconds)
    }

    #[test]
    fn a_proof_outlasts_the_next_two_requests_unless_that_would_be_too_stale() {
        for (took, lasts) in [(0, 3), (1, 3), (2, 7), (60, 10)] {
            let as_of = ago(took);
            assert_eq!((expiry(as_of) - as_of).as_secs(), lasts);
        }
    }

    #[tokio::test]
    async fn inputs_are_current_only_while_every_watch_is() {
        let pods = Arc::new(Health::new(Resource::pods()));
        let nodes = Arc::new(Health::new(Resource::nodes()));
        let inputs = Inputs(vec![pods.clone(), nodes.clone()]);
        nodes.listed(ago(0));
        pods.listed(ago(60));
        assert!(!pods.is_wanted());
        assert_eq!(inputs.prove().now_or_never(), None, "a slow list is stale by its end");
        assert!(pods.is_wanted());

        pods.proved(ago(1));
        assert_eq!(inputs.prove().await, Ok(()));

        pods.failed("no route".into());
        pods.proved(ago(0));
        assert_eq!(inputs.prove().await.unwrap_err().to_string(), "cannot watch pods: no route");
        pods.listed(ago(0));
        assert!(inputs.are_current());
    }
}
