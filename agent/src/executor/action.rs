//! What the executor asks of an action.

use std::time::Duration;

use shipshape_core::permits::Lane;
use shipshape_proto::v1::Intent;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::{
    Executor,
    not_done::{CallError, NotDone},
    records::IntentId,
};
use crate::{cluster::Inputs, policy::Policy};

/// One change to a user's object. [`Executor::execute`] takes every action through the same steps, and asks the action
/// only what differs between them.
pub trait Action: Sync {
    /// What [`Self::check`] finds.
    type Checked: Send + Sync;
    /// What a successful [`Self::call`] gives.
    type Output: Send;

    fn terms(&self) -> Terms<'_>;

    /// Whether the action is still called for, going by what the watches have delivered.
    fn is_wanted(&self) -> bool;

    /// Reads from the API server what the watches do not show. It may be slow, so it runs before a permit is taken.
    fn check(&self, executor: &Executor) -> impl Future<Output = Result<Self::Checked, NotDone>> + Send;

    /// Only one action at a time repeats a costly check while it waits for its permit, and only while one is likely.
    fn is_check_costly(&self) -> bool {
        false
    }

    /// Whether the action is still wanted in the very form that was checked.
    fn is_as_checked(&self, _checked: &Self::Checked) -> bool {
        self.is_wanted()
    }

    /// Returns if the action should stop waiting for its turn.
    fn obsolete(&self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// The trace of the journal's entry and the call.
    fn span(&self) -> Span {
        Span::none()
    }

    /// What to write in the journal before the call. An action that has no place in the fleet's history gives `None`.
    fn intent(&self, _id: &IntentId, _checked: &Self::Checked) -> Option<Intent> {
        None
    }

    fn call(
        &self,
        executor: &Executor,
        checked: &Self::Checked,
        attempt: &mut Attempt<'_>,
    ) -> impl Future<Output = Result<Self::Output, CallError>> + Send;

    /// Counts and logs a call that succeeded.
    fn report(&self, _executor: &Executor, _checked: &Self::Checked) {}
}

/// An action that its caller has judged in full. It rests on no watch, has nothing to check, and leaves no record.
pub trait DirectAction: Sync {
    /// What a successful [`Self::send`] gives.
    type Output: Send;

    fn terms(&self) -> Terms<'_>;

    fn send(&self, executor: &Executor) -> impl Future<Output = Result<Self::Output, CallError>> + Send;
}

impl<Direct: DirectAction> Action for Direct {
    type Checked = ();
    type Output = <Direct as DirectAction>::Output;

    fn terms(&self) -> Terms<'_> {
        DirectAction::terms(self)
    }

    fn is_wanted(&self) -> bool {
        true
    }

    async fn check(&self, _: &Executor) -> Result<(), NotDone> {
        Ok(())
    }

    async fn call(&self, executor: &Executor, (): &(), _: &mut Attempt<'_>) -> Result<Self::Output, CallError> {
        self.send(executor).await
    }
}

/// The conditions on which an action may go ahead. Every action also needs the Lease.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    /// The revision that must still be in force.
    pub policy: Option<&'a Policy>,
    /// The watches that must be current.
    pub inputs: &'a Inputs,
    pub stopped_by: StoppedBy,
    /// Whether it counts towards `--max-deletions-per-second`.
    pub is_capped: bool,
    /// An action with a budget waits for the end of whatever stops it. Any other is dropped.
    pub budget: Option<Budget>,
    /// While the action waits for a permit, its check is repeated after this pause. `None` if one check is enough.
    pub recheck_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoppedBy {
    Nothing,
    Halt,
    HaltOrFreeze,
}

/// The permit that an action spends.
#[derive(Clone, Copy)]
pub struct Budget {
    pub lane: Lane,
    /// An urgent action gets the lane's next permit, ahead of those that can wait.
    pub is_urgent: bool,
}

/// One try at an action, with one permit and one entry in the journal.
pub struct Attempt<'a> {
    pub intent_id: IntentId,
    pub cancel: &'a CancellationToken,
    /// The call sets this if it acted on a later version of the object than the one in the intent.
    pub newer_manifest: Option<String>,
}
