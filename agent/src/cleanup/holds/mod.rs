//! Holds, probations and approvals. They are kept in the agent's own namespace, and a policy's status only shows them.
//!
//! A policy that has too much due at once is held ([`review`]). A person is then shown a list of its due objects
//! ([`listings`]), and approves just those ([`approvals`]). Holds and approvals outlive the leader ([`store`]).
//! The decisions are those of [`shipshape_core::holds`].

mod approvals;
mod listings;
mod review;
mod store;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

pub use approvals::ApprovalError;
use jiff::Timestamp;
use listings::Listings;
use parking_lot::Mutex;
use serde::Deserialize;
pub use shipshape_core::holds::Wanted;
use shipshape_core::{
    cleanup::{Breadth, Guard, Outlook},
    holds::{Approval, HeldObjects, Revision, Shared},
    object::{ObjectKey, Resource},
};
use shipshape_crds::{
    gc::{GcSpec, GcStatus},
    status::{CommonStatus, Phase},
};
use tokio::sync::watch;

use super::hold::{Fingerprint, Hold, fingerprint};
use crate::{
    cluster::Api,
    policies::Policies,
    policy::{Policy, PolicyId},
};

/// Policies that come and go this close together share one look for those that have gone.
const SWEEP_EVERY: Duration = Duration::from_secs(1);

/// This goes by the name, since the UID of a dependent is not at hand.
pub fn name_of(kind: &Resource, key: &ObjectKey) -> Fingerprint {
    fingerprint(&format!("{} {key}", kind.qualified_plural()))
}

#[derive(Default)]
pub struct Holds {
    by_policy: Mutex<BTreeMap<PolicyId, Arc<Mutex<Hold>>>>,
    /// This is locked after a policy's hold, and before its index.
    shared: Mutex<Shared<PolicyId>>,
    listings: Mutex<Listings>,
    /// When this agent found no holds stored, as it does after an upgrade from a release that stored none.
    began_empty: Mutex<Option<Timestamp>>,
    /// How many changes there have been to the holds and the approvals.
    changes: watch::Sender<u64>,
    /// How many of those changes are stored. `None` until the Secret has been read.
    stored: watch::Sender<Option<u64>>,
}

impl Holds {
    fn note_change(&self) {
        self.changes.send_modify(|count| *count += 1);
    }

    /// The hold of a revision that is about to run, or to be paused.
    ///
    /// `predates_probation` is asked only of a hub's policy that has no hold yet: see [`first_guard`].
    pub fn begin(
        &self,
        policy: &Policy,
        spec: &GcSpec,
        now: Timestamp,
        predates_probation: impl FnOnce() -> bool,
    ) -> Arc<Mutex<Hold>> {
        let id = PolicyId::of(policy);
        let revision = Revision {
            policy: &id,
            is_local: policy.is_local(),
            lineage: &policy.lineage,
            version: &policy.version,
            number: policy.revision,
            keeps_holds: policy.keeps_holds,
            breadth: Breadth::of(&policy.key, spec, &policy.matching),
        };
        let upgraded = *self.began_empty.lock();
        let first_guard = |breadth| first_guard(policy, breadth, upgraded, predates_probation);
        let mut by_policy = self.by_policy.lock();
        let replaced = by_policy.remove(&id);
        let last = replaced.as_ref().map(|hold| hold.lock());
        let hold = Hold::begin(revision, last.as_deref(), &mut self.shared.lock().held_objects, now, first_guard);
        let hold = Arc::new(Mutex::new(hold));
        by_policy.insert(id, hold.clone());
        self.note_change();
        hold
    }

    /// The guard that a hub's policy would get if it were applied with this breadth.
    pub fn guard_of_draft(&self, id: &PolicyId, breadth: Breadth) -> Guard {
        match self.by_policy.lock().get(id) {
            Some(last) => last.lock().guard.revised(breadth),
            None => Guard::of_new_policy(breadth),
        }
    }

    /// A copy on which a plan can try its deletions.
    pub fn copy_held_objects(&self) -> HeldObjects<PolicyId> {
        self.shared.lock().held_objects.clone()
    }

    /// Forgets the policies that have gone. One that only fails to run for now keeps its hold.
    pub async fn sweep(&self, policies: &Policies, api: &Api) -> Infallible {
        let mut changes = policies.changes();
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            changes.mark_unchanged();
            let Some(existing) = policies.ids() else { continue };
            self.retain(|id| existing.contains(id), api.now());
            let _ = changes.changed().await;
        }
    }

    fn retain(&self, exists: impl Fn(&PolicyId) -> bool, now: Timestamp) {
        let forgotten = self.by_policy.lock().extract_if(.., |id, _| !exists(id)).count();
        let has_swept = self.shared.lock().held_objects.sweep(exists, now);
        if forgotten > 0 || has_swept {
            self.note_change();
        }
    }

    fn add_approval(&self, approval: Approval<PolicyId>, now: Timestamp) {
        self.shared.lock().approvals.add(approval, now);
        self.note_change();
    }
}

/// A policy with no stored guard is new, unless it was running when the agent was upgraded from a release that stored
/// none. That release kept a hold in the status alone. Here the status of a mirror can add a hold, and never lift one.
fn first_guard(
    policy: &Policy,
    breadth: Breadth,
    upgraded: Option<Timestamp>,
    predates_probation: impl FnOnce() -> bool,
) -> Guard {
    let status = policy.last_status.unpack();
    let common = CommonStatus::deserialize(&status).unwrap_or_default();
    let last_hold = GcStatus::deserialize(&status).unwrap_or_default().hold.unwrap_or_default();
    let was_running = if policy.is_local() {
        let running_phases = [Phase::Active, Phase::Held, Phase::Halted, Phase::Frozen].map(Phase::as_str);
        let is_of_this_spec = common.observed_generation == i64::from(policy.revision);
        let predates_upgrade = upgraded.is_some_and(|upgraded| policy.created <= upgraded);
        predates_upgrade && is_of_this_spec && running_phases.contains(&common.phase.as_str()) && !last_hold.probation
    } else {
        predates_probation()
    };
    if was_running {
        Guard::of_running_policy(breadth, last_hold.held && last_hold.revision == policy.revision)
    } else {
        Guard::of_new_policy(breadth)
    }
}

/// How many objects are due that nobody has approved.
fn unapproved(outlook: &Outlook) -> u64 {
    outlook.due - outlook.approved
}
