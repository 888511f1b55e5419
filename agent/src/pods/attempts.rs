//! The pod changes that are under way, and the pauses between them.
//!
//! A workload suffers one disruption at a time, and a pod that will not converge is changed ever less often.

#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use compact_str::CompactString;
use futures::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use shipshape_core::{
    object::ObjectKey,
    pods::{Change, Manner, Method, Pod, Purpose, Step, Wanted},
};
use shipshape_crds::{PolicyKey, Spec};
use tokio::time::Instant;

use super::survey::Survey;
use crate::{
    executor::{Acted, NotDone},
    policy::Policy,
};

/// This many raises may be under way, and as many other changes, so that those cannot crowd a raise out.
const MOST_UNDER_WAY: usize = 16;
/// A pod that needs this many changes in a row is being changed back. Two are usual, since new limits go last.
const CHANGES_IN_A_FIGHT: u32 = 3;
/// The status of a PodDisruptionBudget takes a moment to follow a disruption.
const BUDGET_LAG: Duration = Duration::from_secs(2);
/// A workload that has not recovered by then may have been scaled down. An unready pod still holds the rest back.
const RECOVERS_WITHIN: Duration = Duration::from_secs(300);
const RECHECK_RECOVERY: Duration = Duration::from_secs(1);

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// Changes that succeed are spaced out too, in case something keeps undoing them.
const AFTER_SUCCESS: Backoff = Backoff { factor: 4.0, longest: Duration::from_secs(3600) };
const AFTER_HOLD: Backoff = Backoff { factor: 2.0, longest: Duration::from_secs(16) };
const AFTER_FAILURE: Backoff = Backoff { factor: 2.0, longest: Duration::from_secs(32) };
/// After the policy's `retrySeconds`, a change that keeps failing is tried only this often.
const AFTER_DEADLINE: Duration = Duration::from_secs(900);
/// An idle attempt is remembered for well over the longest pause.
const FORGET_AFTER: Duration = AFTER_SUCCESS.longest.saturating_mul(2);

pub type Action = BoxFuture<'static, Acted>;

/// Why a pod does not have its size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delay {
    Waiting(String),
    Failing(String),
}

/// The next step for one pod.
#[derive(Clone, Copy)]
pub struct DueStep<'a> {
    pub policy: &'a Arc<Policy>,
    pub key: &'a ObjectKey,
    pub pod: &'a Pod,
    pub step: &'a Step,
}

impl DueStep<'_> {
    fn is_disruptive(&self) -> bool {
        self.step.method.is_disruptive()
    }

    fn is_raise(&self) -> bool {
        self.step.changes.iter().any(Change::raises)
    }

    fn subject(&self) -> Subject {
        if self.is_disruptive() { Subject::workload(self.key, self.pod) } else { Subject::pod(self.key) }
    }

    /// A restart is not debited from a PodDisruptionBudget, which may cover other workloads too. So a restart must be
    /// the only disruption in its namespace.
    fn clashes_with(&self, other: &Disruption) -> bool {
        other.key.namespace == self.key.namespace
            && (self.step.method == Method::Restart || other.method == Method::Restart)
    }
}

/// What an attempt works on: the whole workload for a disruption, and otherwise one pod.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Subject {
    namespace: CompactString,
    /// Such as `Deployment/web` or `Pod/web-0`.
    name: String,
}

impl Subject {
    fn pod(key: &ObjectKey) -> Self {
        Self { namespace: key.namespace.clone(), name: format!("Pod/{}", key.name) }
    }

    fn workload(key: &ObjectKey, pod: &Pod) -> Self {
        Self { namespace: key.namespace.clone(), name: pod.workload.clone() }
    }
}

/// Pauses that grow from [`SHORTEST_PAUSE`].
struct Backoff {
    factor: f32,
    longest: Duration,
}

impl Backoff {
    /// The pause after `repeats` earlier ones. An attempt keeps only that count, which holds and failures share.
    fn pause(&self, repeats: u32) -> Duration {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(SHORTEST_PAUSE)
            .with_factor(self.factor)
            .with_max_delay(self.longest)
            .without_max_times();
        let mut growing = pauses.build().take_while(|pause| *pause < self.longest);
        growing.nth(repeats as usize).unwrap_or(self.longest)
    }
}

/// A pod as it was when it was disrupted.
struct Disruption {
    method: Method,
    key: ObjectKey,
    pod: Pod,
    /// How many pods its workload had.
    replicas: usize,
}

impl Disruption {
    fn is_over(&self, survey: &Survey) -> bool {
        let before = self.pod.vitals;
        match survey.pods.objects.get(&self.key).filter(|pod| pod.uid == self.pod.uid) {
            Some(pod) => {
                let has_restarted = self.method == Method::Restart && pod.vitals.restarts > before.restarts;
                has_restarted && (pod.vitals.ready || !before.ready)
            }
            None if self.method == Method::Evict => {
                let siblings = survey.replicas(&self.key.namespace, &self.pod);
                let is_replaced = siblings.ready + siblings.unready >= self.replicas;
                is_replaced && (siblings.unready == 0 || !before.ready)
            }
            None => true,
        }
    }
}

/// A run of changes that were held or failed.
#[derive(Clone, Copy)]
struct Failures {
    since: Instant,
    /// How many have followed the first.
    repeats: u32,
}

/// The changes that one policy makes to one [`Subject`].
struct Attempt {
    policy: Arc<Policy>,
    under_way: Option<Action>,
    /// The disruption from which the workload has yet to recover.
    disruption: Option<Box<Disruption>>,
    /// When the next change may start. This is `None` once that time has come.
    not_before: Option<Instant>,
    last_ended: Instant,
    began: Timestamp,
    /// The UIDs of the pods that it has changed or tried to.
    visited: HashSet<String>,
    /// The size that the last change was to give.
    wanted: Option<Wanted>,
    /// A rollback is never given up.
    is_rollback: bool,
    /// How many changes have succeeded since the last sign of progress.
    successes: u32,
    failures: Option<Failures>,
    delay: Option<Delay>,
}

#[derive(Default)]
pub struct Attempts {
    by_subject: HashMap<Subject, Attempt>,
    /// The policies that have changed a pod since [`Self::take_success`].
    succeeded: HashSet<PolicyKey>,
    /// The subjects whose change is under way, each with whether that is a raise.
    under_way: HashMap<Subject, bool>,
}

impl Attempts {
    /// Calls off the changes of policies that have changed or gone, and ends the disruptions that are over.
    pub fn review(&mut self, policies: &[Arc<Policy>], survey: &Survey) {
        self.by_subject.retain(|_, attempt| {
            let is_in_force = policies.iter().any(|policy| Arc::ptr_eq(policy, &attempt.policy));
            let is_forgotten = attempt.is_idle() && attempt.last_ended.elapsed() >= FORGET_AFTER;
            is_in_force && !is_forgotten
        });
        self.under_way.retain(|subject, _| self.by_subject.contains_key(subject));
        for attempt in self.by_subject.values_mut() {
            attempt.end_disruption_if_over(survey);
        }
    }

    /// The workloads that have yet to recover from what this policy did.
    pub fn recovering(&self, policy: &PolicyKey) -> impl Iterator<Item = &str> {
        self.by_subject
            .iter()
            .filter(move |(_, attempt)| attempt.policy.key == *policy && attempt.disruption.is_some())
            .map(|(subject, _)| subject.name.as_str())
    }

    /// Starts the step unless it is too soon. Returns what is known to hold the pod up.
    pub fn try_now(&mut self, due: DueStep, survey: &Survey, start: impl FnOnce() -> Action) -> Option<Delay> {
        let subject = due.subject();
        // A new size is a new task. The last size's pause does not hold it up, and it does not pass for a fight.
        if !due.is_disruptive()
            && let Some(attempt) = self.by_subject.get_mut(&subject)
            && attempt.is_idle()
            && attempt.wanted.as_ref() != Some(&due.step.wanted)
        {
            *attempt = Attempt::new(due.policy, survey.now);
        }
        if self.may_start(&subject, due) {
            let attempt =
                self.by_subject.entry(subject.clone()).or_insert_with(|| Attempt::new(due.policy, survey.now));
            attempt.begin(due, survey, start());
            self.under_way.insert(subject.clone(), due.is_raise());
        }
        let attempt = self.by_subject.get(&subject)?;
        if attempt.successes >= CHANGES_IN_A_FIGHT {
            let culprit = due.pod.meddler.as_deref().unwrap_or("something else, such as another webhook,");
            return Some(Delay::Failing(format!("it does not converge: {culprit} keeps changing its resources")));
        }
        attempt.delay.clone()
    }

    fn may_start(&self, subject: &Subject, due: DueStep) -> bool {
        let mut disruptions = self.by_subject.values().filter_map(|attempt| attempt.disruption.as_deref());
        self.by_subject.get(subject).is_none_or(Attempt::is_ready)
            && self.has_room_for(due.is_raise())
            && !(due.is_disruptive() && disruptions.any(|other| due.clashes_with(other)))
    }

    /// Whether a change to the pod or to its workload is under way, or has only just ended.
    pub fn is_busy_with(&self, key: &ObjectKey, pod: &Pod) -> bool {
        let subjects = [Subject::pod(key), Subject::workload(key, pod)];
        subjects.iter().filter_map(|subject| self.by_subject.get(subject)).any(|attempt| !attempt.is_ready())
    }

    pub fn has_room_for_raise(&self) -> bool {
        self.has_room_for(true)
    }

    /// Frees the places of the changes that have ended, without waiting for any.
    pub fn note_ended(&mut self) {
        std::future::poll_fn(|context| self.poll_actions(context)).now_or_never();
    }

    fn has_room_for(&self, is_raise: bool) -> bool {
        self.under_way.values().filter(|other| **other == is_raise).count() < MOST_UNDER_WAY
    }

    /// Whether the policy has changed a pod since the last call.
    pub fn take_success(&mut self, policy: &PolicyKey) -> bool {
        self.succeeded.remove(policy)
    }

    /// Returns when a change or a pause has ended, and each second while a workload recovers.
    pub async fn changed(&mut self) {
        let wake_at = self.next_wake();
        tokio::select! {
            () = std::future::poll_fn(|context| self.poll_actions(context)) => {}
            () = tokio::time::sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
        }
        for attempt in self.by_subject.values_mut() {
            attempt.not_before.take_if(|not_before| *not_before <= Instant::now());
        }
    }

    fn next_wake(&self) -> Option<Instant> {
        let pause_ends = self.by_subject.values().filter_map(|attempt| attempt.not_before);
        let is_recovering = self.by_subject.values().any(|attempt| attempt.is_idle() && attempt.disruption.is_some());
        let recheck = is_recovering.then(|| Instant::now() + RECHECK_RECOVERY);
        pause_ends.chain(recheck).min()
    }

    /// Polls every action, and is ready if any has ended.
    fn poll_actions(&mut self, context: &mut task::Context) -> Poll<()> {
        let mut progress = Poll::Pending;
        self.under_way.retain(|subject, _| {
            let Some(attempt) = self.by_subject.get_mut(subject) else { return false };
            let Some(under_way) = &mut attempt.under_way else { return false };
            let Poll::Ready(acted) = under_way.poll_unpin(context) else { return true };
            if acted.is_ok() {
                self.succeeded.insert(attempt.policy.key.clone());
            }
            attempt.end(acted);
            progress = Poll::Ready(());
            false
        });
        progress
    }
}

impl Attempt {
    fn new(policy: &Arc<Policy>, began: Timestamp) -> Self {
        Self {
            policy: policy.clone(),
            under_way: None,
            disruption: None,
            not_before: None,
            last_ended: Instant::now(),
            began,
            visited: HashSet::new(),
            wanted: None,
            is_rollback: false,
            successes: 0,
            failures: None,
            delay: None,
        }
    }

    fn is_idle(&self) -> bool {
        self.under_way.is_none()
    }

    fn is_ready(&self) -> bool {
        self.is_idle() && self.not_before.is_none() && self.disruption.is_none()
    }

    fn end_disruption_if_over(&mut self, survey: &Survey) {
        let elapsed = self.last_ended.elapsed();
        if self.is_idle() && elapsed > BUDGET_LAG {
            self.disruption.take_if(|disruption| elapsed > RECOVERS_WITHIN || disruption.is_over(survey));
        }
    }

    fn begin(&mut self, due: DueStep, survey: &Survey, action: Action) {
        let DueStep { key, pod, step, .. } = due;
        // It is no progress to come to a pod again, or to one that was created since the attempt began.
        let is_first_visit = self.visited.insert(pod.uid.clone());
        let predates_attempt = pod.created.is_some_and(|created| created.as_second() < self.began.as_second());
        if is_first_visit && predates_attempt {
            self.successes = 0;
        }
        self.disruption = due.is_disruptive().then(|| {
            let replicas = survey.live_replicas(&key.namespace, pod);
            Box::new(Disruption { method: step.method, key: key.clone(), pod: pod.clone(), replicas })
        });
        self.under_way = Some(action);
        self.wanted = Some(step.wanted.clone());
        self.is_rollback = matches!(step.purpose, Purpose::Rollback | Purpose::GiveBack);
    }

    fn end(&mut self, acted: Acted) {
        self.under_way = None;
        self.last_ended = Instant::now();
        let pause = match acted {
            Ok(()) => self.note_success(),
            Err(not_done) => self.note_not_done(not_done),
        };
        self.not_before = Some(self.last_ended + pause);
    }

    /// Returns the pause before the next change.
    fn note_success(&mut self) -> Duration {
        let pause = AFTER_SUCCESS.pause(self.successes);
        self.successes += 1;
        self.failures = None;
        self.delay = None;
        pause
    }

    /// Returns the pause before the next change.
    fn note_not_done(&mut self, not_done: NotDone) -> Duration {
        let failures = match self.failures {
            Some(earlier) => Failures { repeats: earlier.repeats + 1, ..earlier },
            None => Failures { since: self.last_ended, repeats: 0 },
        };
        let pause = match &not_done {
            NotDone::Gone | NotDone::Dropped => SHORTEST_PAUSE,
            NotDone::Held(_) => AFTER_HOLD.pause(failures.repeats),
            NotDone::Failed(_) if !self.is_rollback && failures.since.elapsed() >= self.retry_for() => AFTER_DEADLINE,
            NotDone::Failed(_) | NotDone::Blocked(_) => AFTER_FAILURE.pause(failures.repeats),
        };
        self.disruption = None;
        self.failures = not_done.cause().is_some().then_some(failures);
        self.delay = match not_done {
            NotDone::Gone | NotDone::Dropped => None,
            NotDone::Held(cause) => Some(Delay::Waiting(cause)),
            NotDone::Failed(cause) | NotDone::Blocked(cause) => Some(Delay::Failing(cause)),
        };
        pause
    }

    fn retry_for(&self) -> Duration {
        match &self.policy.spec {
            Spec::PodResources(spec) => Manner::of(spec).retry_for,
            _ => Manner::in_place().retry_for,
        }
    }
}
