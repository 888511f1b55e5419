//! The only code that changes a user's object.
//!
//! A controller hands over an [`Action`], and [`Executor::execute`] takes it through these steps:
//!
//! 1. The action's watches prove that they are current, and the action makes its slow checks.
//! 2. The action waits for the agent's own cap and for a permit. The checks come first, because a permit soon expires.
//! 3. The intent is written to the journal, so that no change goes unrecorded if the agent crashes. If the journal
//!    would not outlive the pod, an intent with an archive must also reach the hub.
//! 4. The gate looks once more at the Lease, the policy, the watches, the halt and the permit, since step 3 takes time.
//! 5. The call is made, with no wait after the gate.
//! 6. The outcome is written to the journal. If it is not known, the intent stays open for [`settle`].

mod action;
mod actions;
mod admission;
mod last_permits;
mod not_done;
mod pacer;
mod records;
mod replacements;
mod settle;
#[cfg(test)]
mod tests;
mod upload;

use std::{collections::HashSet, sync::Arc, time::Duration};

use action::{Action, Attempt, StoppedBy, Terms};
pub use actions::*;
use admission::{Admission, Admitted, Wait};
use futures::future::BoxFuture;
use last_permits::LastPermits;
use not_done::CallError;
pub use not_done::{Acted, NotDone};
pub use pacer::Pacer;
use parking_lot::Mutex;
use records::IntentId;
use replacements::Replacements;
pub use replacements::{Absence, Absent};
pub use settle::settle;
use shipshape_core::{cleanup::Protections, permits::Lane};
use shipshape_proto::v1::{self, Ending, Intent, Outcome};
use tokio::sync::{Notify, Semaphore, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

use crate::{
    cluster::{Api, ApiError, Denier, Lease},
    config::Config,
    journal::{Journal, JournalError},
    metrics::Metrics,
    permits::{Permit, Permits},
    policy::PolicySet,
};

/// How many deletions may be past the cap at once. This also bounds the burst after a wait for permits.
const MOST_IN_FLIGHT: f64 = 64.0;
/// The bounds of the pause that follows a 429, whatever the server has asked for.
const SHORTEST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(60);

/// What the executor needs of the agent.
pub struct Context {
    pub api: Api,
    pub config: Arc<Config>,
    pub journal: Arc<Journal>,
    pub lease: Arc<Lease>,
    pub metrics: Arc<Metrics>,
    pub permits: Arc<Permits>,
    pub policies: Arc<dyn PolicySet>,
    pub protections: Arc<Protections>,
}

/// There is one for each term as the leader.
pub struct Executor {
    context: Context,
    cap: Pacer,
    in_flight: Semaphore,
    last_permits: LastPermits,
    costly_checks: Semaphore,
    /// The UIDs being deleted, so that two policies do not both spend a permit on one object.
    deleting: Mutex<HashSet<Box<str>>>,
    replacements: Replacements,
    long_restores: LongRestores,
    volume_retained: Notify,
    tasks: TaskTracker,
    /// It is always false, and stands in for the hub's outages where deletions need not wait for the hub.
    no_outages: watch::Sender<bool>,
}

/// Why one attempt did not succeed.
enum AttemptError {
    /// The permit or the watches' proof ran out, or a halt came. The action may wait for another turn.
    MissedTurn,
    /// The hub is not there to store the archive. The action may take another turn when it is back.
    HubAway,
    NotDone(NotDone),
    /// The call may yet take effect.
    Unanswered(ApiError),
}

impl From<NotDone> for AttemptError {
    fn from(not_done: NotDone) -> Self {
        Self::NotDone(not_done)
    }
}

impl Executor {
    pub fn new(context: Context) -> Self {
        let per_second = context.config.max_deletions_per_second;
        let most_in_flight = per_second.ceil().clamp(1.0, MOST_IN_FLIGHT) as usize;
        Self {
            context,
            cap: Pacer::new(per_second),
            in_flight: Semaphore::new(most_in_flight),
            last_permits: LastPermits::new(),
            costly_checks: Semaphore::new(1),
            deleting: Mutex::default(),
            replacements: Replacements::new(),
            long_restores: LongRestores::default(),
            volume_retained: Notify::new(),
            tasks: TaskTracker::new(),
            no_outages: watch::Sender::new(false),
        }
    }

    pub fn permits(&self) -> &Permits {
        &self.context.permits
    }

    /// Runs an action in a task of its own. Dropping the future calls it off, but never between call and outcome.
    pub fn spawn<Acting>(&self, act: impl FnOnce(CancellationToken) -> Acting) -> BoxFuture<'static, Acted>
    where
        Acting: Future<Output = Acted> + Send + 'static,
    {
        let cancel = CancellationToken::new();
        let guard = cancel.clone().drop_guard();
        // An action's future is large, and each wrapper on the way to its task would copy it.
        let task = self.tasks.spawn(Box::pin(act(cancel)).in_current_span());
        Box::pin(async move {
            let _guard = guard;
            task.await.unwrap_or_else(|error| Err(NotDone::Failed(error.to_string())))
        })
    }

    /// Waits for the actions that are past calling off.
    pub async fn stop(&self, within: Duration) {
        self.tasks.close();
        let _ = tokio::time::timeout(within, self.tasks.wait()).await;
    }

    /// Takes an action through the steps in this module's description, again whenever it misses its turn.
    pub async fn execute<A: Action>(&self, action: &A, cancel: &CancellationToken) -> Result<A::Output, NotDone> {
        let mut wait = Wait::First;
        while !cancel.is_cancelled() && action.is_wanted() {
            let admission = tokio::select! {
                biased;
                () = cancel.cancelled() => break,
                admission = Box::pin(self.admit(action, wait)) => admission?,
                () = action.obsolete() => break,
            };
            let mut admitted = match admission {
                Admission::Admitted(admitted) => admitted,
                Admission::Missed { waited } => {
                    wait = Wait::AfterMiss(waited);
                    continue;
                }
            };
            wait = Wait::First;
            if !action.is_as_checked(&admitted.checked) {
                if !action.is_wanted() {
                    break;
                }
                admitted.checked = Box::pin(action.check(self)).await?;
            }
            let attempt = self.attempt(action, &mut admitted, cancel);
            let attempted = action.terms().inputs.warm_during(attempt).instrument(action.span()).await;
            match attempted {
                Ok(output) => {
                    action.report(self, &admitted.checked);
                    return Ok(output);
                }
                Err(AttemptError::MissedTurn) => {}
                Err(AttemptError::HubAway) => {
                    // Its place among the deletions in flight is free for those that archive nothing.
                    drop(admitted);
                    cancel.run_until_cancelled(self.outage_ended()).await;
                }
                Err(AttemptError::NotDone(not_done)) => return Err(not_done),
                Err(AttemptError::Unanswered(error)) => return Err(NotDone::Failed(error.message)),
            }
        }
        Err(NotDone::Dropped)
    }

    /// Steps 3 to 6.
    async fn attempt<'a, A: Action>(
        &'a self,
        action: &A,
        admitted: &mut Admitted<'a, A::Checked>,
        cancel: &CancellationToken,
    ) -> Result<A::Output, AttemptError> {
        if !self.may_act(action, &admitted.checked, cancel) {
            return Err(NotDone::Dropped.into());
        }
        let mut attempt = Attempt { intent_id: IntentId::new(self.context.api.now()), cancel, newer_manifest: None };
        let intent = action.intent(&attempt.intent_id, &admitted.checked);
        let journalled_lane = intent.as_ref().map(Intent::lane);
        let contents_to_upload =
            intent.as_ref().filter(|intent| self.must_upload(intent)).map(|intent| intent.contents.clone());
        if contents_to_upload.is_some() && *self.archive_outages().borrow() {
            return Err(AttemptError::HubAway);
        }
        if let Some(intent) = intent {
            self.context.journal.intend(intent, None).await.map_err(unrecorded)?;
        }
        let result: Result<A::Output, AttemptError> = async {
            let newer_archive = match &contents_to_upload {
                Some(contents) => Box::pin(self.upload(action, admitted, &attempt, contents)).await?,
                None => None,
            };
            let output = self.call(action, admitted, &mut attempt).await?;
            attempt.newer_manifest = attempt.newer_manifest.take().or(newer_archive);
            Ok(output)
        }
        .await;
        let ending = match &result {
            Ok(_) => Ending::Done,
            Err(AttemptError::MissedTurn | AttemptError::HubAway | AttemptError::NotDone(_)) => Ending::NotDone,
            Err(AttemptError::Unanswered(_)) => return result,
        };
        if let Some(lane) = journalled_lane {
            let outcome = attempt.intent_id.outcome(ending, self.context.api.now());
            self.conclude(lane, Outcome { manifest: attempt.newer_manifest.unwrap_or_default(), ..outcome }).await;
        }
        result
    }

    fn may_act<A: Action>(&self, action: &A, checked: &A::Checked, cancel: &CancellationToken) -> bool {
        self.context.lease.is_held() && !cancel.is_cancelled() && action.is_as_checked(checked)
    }

    /// Steps 4 and 5.
    async fn call<A: Action>(
        &self,
        action: &A,
        admitted: &mut Admitted<'_, A::Checked>,
        attempt: &mut Attempt<'_>,
    ) -> Result<A::Output, AttemptError> {
        let permit = admitted.permit.take();
        if let Some(permit) = &permit {
            self.permits().opened(permit).await;
        }
        self.pass_gate(action.terms(), permit, || self.may_act(action, &admitted.checked, attempt.cancel))?;
        action.call(self, &admitted.checked, attempt).await.map_err(|error| self.failed_call(error))
    }

    /// Step 4. Nothing here waits, so all of it holds at the moment of the call.
    fn pass_gate(&self, terms: Terms, permit: Option<Permit>, may_act: impl Fn() -> bool) -> Result<(), AttemptError> {
        // This is asked first, so that what `may_act` then sees is at least as new as the proof.
        let are_inputs_current = terms.inputs.are_current();
        let is_in_force = || terms.policy.is_none_or(|policy| self.context.policies.is_in_force(policy));
        if !may_act() || !is_in_force() {
            return Err(NotDone::Dropped.into());
        }
        if self.is_stopped(terms.stopped_by) {
            return Err(if permit.is_some() { AttemptError::MissedTurn } else { NotDone::Dropped.into() });
        }
        let has_turn = are_inputs_current && permit.is_none_or(|permit| self.permits().spend(permit));
        if has_turn { Ok(()) } else { Err(AttemptError::MissedTurn) }
    }

    fn is_stopped(&self, stopped_by: StoppedBy) -> bool {
        match stopped_by {
            StoppedBy::Nothing => false,
            StoppedBy::Halt => self.permits().is_halted(),
            StoppedBy::HaltOrFreeze => self.permits().is_stopped(Lane::Deletions),
        }
    }

    fn failed_call(&self, error: CallError) -> AttemptError {
        match error {
            CallError::NotDone(not_done) => not_done.into(),
            CallError::Api(error) if error.is_refusal() => self.refused(error).into(),
            CallError::Api(error) => AttemptError::Unanswered(error),
        }
    }

    /// How an action ends after a request has failed. A server that is overloaded gets a rest from all deletions.
    pub fn refused(&self, error: ApiError) -> NotDone {
        if error.is_too_many_requests() {
            self.cap.hold(error.retry_after.clamp(SHORTEST_REST, LONGEST_REST));
        }
        if error.is_denied_by(Denier::Rbac) { NotDone::Blocked(error.message) } else { NotDone::Failed(error.message) }
    }

    /// Step 6.
    async fn conclude(&self, lane: v1::Lane, outcome: Outcome) {
        let journal = self.context.journal.clone();
        let concluding = self.tasks.spawn(async move { records::conclude(&journal, outcome).await }.in_current_span());
        // The next deletion need not wait for the disk as well, because its intent queues behind this outcome.
        if lane != v1::Lane::Deletions {
            let _ = concluding.await;
        }
    }

    /// Journals what needs no call: a dry run, or something that has already happened.
    async fn note_done(&self, intent: Intent) -> Result<(), JournalError> {
        let done = IntentId::of(&intent).outcome(Ending::Done, self.context.api.now());
        self.context.journal.intend(intent, Some(done)).await
    }
}

fn unrecorded(error: JournalError) -> NotDone {
    match error {
        JournalError::TooLarge => NotDone::Failed(error.to_string()),
        JournalError::Full | JournalError::FullOfArchives | JournalError::Unwritable(_) => {
            NotDone::Blocked(error.to_string())
        }
    }
}
