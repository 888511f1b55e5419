//! Decides whether a running policy is held, and whether it may delete an object.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{Approval, Fingerprint, HeldObjects, Hold, Shared, Wanted};
use crate::cleanup::{Coverage, MaxDue};

/// What a review needs to know of a revision that runs, and of the index of its objects.
pub trait RunningPolicy {
    type Id: Clone + Ord;

    fn id(&self) -> Self::Id;

    fn is_local(&self) -> bool;

    /// False from the moment that the revision is replaced or deleted.
    fn is_in_force(&self) -> bool;

    /// Whether the index has a current view of the objects.
    fn is_synced(&self) -> bool;

    /// The lowest `maxDue` of the cluster's budgets.
    fn budget_max_due(&self) -> Option<u32>;

    fn due_counts(&self, now: Timestamp) -> DueCounts;

    /// The first due objects that are approved, or the first that are not. The backlog is what was due at `since`.
    fn due_objects(&self, is_approved: bool, since: Timestamp, most: usize, now: Timestamp) -> Vec<Wanted>;

    /// Tells the index that the objects with these UIDs are approved.
    fn mark_approved(&self, uids: &BTreeSet<Fingerprint>);
}

#[derive(Clone, Copy, Debug)]
pub struct DueCounts {
    pub approved: u64,
    pub unapproved: u64,
}

/// An object that a policy is about to delete. Its name is worked out only if some hold remembers objects.
pub struct Claimed<'a> {
    pub name: &'a dyn Fn() -> Fingerprint,
    pub due: Timestamp,
    pub is_approved: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Refused,
    Now,
    /// The deletion counts against a limit, and the next leader must know that.
    OnceStored,
}

/// What the caller must do after a review.
#[derive(Clone, Copy, Debug, Default)]
pub struct Effects {
    pub must_store: bool,
    /// The policy's run must look at its hold again.
    pub must_wake: bool,
}

pub struct Review<'a, Policy: RunningPolicy> {
    policy: &'a Policy,
    hold: &'a mut Hold,
    shared: &'a mut Shared<Policy::Id>,
    now: Timestamp,
    effects: Effects,
}

impl<'a, Policy: RunningPolicy> Review<'a, Policy> {
    pub fn new(policy: &'a Policy, hold: &'a mut Hold, shared: &'a mut Shared<Policy::Id>, now: Timestamp) -> Self {
        Self { policy, hold, shared, now, effects: Effects::default() }
    }

    pub fn finish(self) -> Effects {
        self.effects
    }

    /// The limit by which the policy is held, going by what is due at this very moment.
    pub fn held_by(&mut self) -> Option<MaxDue> {
        if self.policy.is_synced() {
            self.update();
        }
        self.hold.guard.held_by
    }

    /// A hold stops every object but those that someone has approved.
    pub fn may_delete(&mut self, object: &Claimed) -> bool {
        if !self.policy.is_in_force() {
            return false;
        }
        let is_held = self.held_by().is_some();
        let wanted = |since| vec![Wanted { name: (object.name)(), is_backlog: object.due <= since }];
        object.is_approved || (!is_held && self.admit(wanted))
    }

    /// Whether the earlier holds have room for what would go with the object. If not, the policy is held.
    pub fn admit_contents(&mut self, object: &Claimed, names: impl Iterator<Item = Fingerprint>) -> Admission {
        if object.is_approved || self.shared.held_objects.is_empty() {
            return Admission::Now;
        }
        let names: Vec<Fingerprint> = names.collect();
        let wanted = |since| names.iter().map(|&name| Wanted { name, is_backlog: object.due <= since }).collect();
        if !self.admit(wanted) {
            return Admission::Refused;
        }
        let is_counted = names.into_iter().chain([(object.name)()]).any(|name| self.shared.held_objects.is_spent(name));
        if is_counted { Admission::OnceStored } else { Admission::Now }
    }

    /// Counts objects against the limits that the revision shares, or holds the policy if they do not fit. `wanted` is
    /// given the time at which the revision arrived.
    fn admit(&mut self, wanted: impl FnOnce(Timestamp) -> Vec<Wanted>) -> bool {
        let Some(since) = self.hold.shares_since.filter(|_| self.hold.guard.breadth.deletes) else { return true };
        if self.shared.held_objects.is_empty() {
            return true;
        }
        let admitted = self.shared.held_objects.admit(&wanted(since), self.now);
        if let Err(limit) = admitted {
            self.hold.guard.held_by.get_or_insert(limit);
            self.hold.compared = None;
            self.effects.must_wake = true;
        }
        self.effects.must_store |= admitted != Ok(false);
        admitted.is_ok()
    }

    /// Takes up any new approvals, and holds the policy if too much is due that nobody has approved.
    fn update(&mut self) {
        let budget = self.policy.budget_max_due();
        let approvals = self.take_approvals();
        let newly_approved = self.index_approvals(&approvals);

        let DueCounts { approved, unapproved } = self.policy.due_counts(self.now);
        let mut has_changed = false;
        if !approvals.is_empty() {
            let is_immediate = approvals.iter().all(|approval| approval.is_immediate);
            self.hold.guard.approve(Coverage { approved: newly_approved, unapproved, is_immediate }, budget, self.now);
            let objects = self.policy.due_objects(true, self.now, usize::MAX, self.now);
            self.shared.held_objects.approve(objects.iter().map(|object| object.name));
            has_changed = true;
        }
        has_changed |= self.hold.guard.review(unapproved, budget, self.now);
        if has_changed {
            self.hold.compared = None;
        }
        self.compare_with_holds(unapproved);
        if approved == 0 && !self.hold.approved.is_empty() {
            self.hold.approved.clear();
            has_changed = true;
        }
        self.effects.must_store |= has_changed;
        self.effects.must_wake |= has_changed;
    }

    /// A revision that has been replaced leaves the approvals to its successor.
    fn take_approvals(&mut self) -> Vec<Approval<Policy::Id>> {
        if self.shared.approvals.is_empty() || !self.policy.is_in_force() {
            return vec![];
        }
        self.shared.approvals.take(&self.policy.id(), &self.hold.guard.breadth, self.now)
    }

    /// Adds the approvals' objects to the hold, and tells the index of any that it does not know. Returns how many
    /// objects the approvals name.
    fn index_approvals(&mut self, approvals: &[Approval<Policy::Id>]) -> u64 {
        let mut newly_approved = 0;
        for approval in approvals {
            newly_approved += approval.objects.len() as u64;
            self.hold.approved.extend(&approval.objects);
        }
        if !self.hold.approved.is_empty() && (!self.hold.is_indexed || newly_approved > 0) {
            self.policy.mark_approved(&self.hold.approved);
        }
        self.hold.is_indexed = true;
        newly_approved
    }

    /// Holds the policy if its due objects do not fit in the limits that it shares. If it is held, they are remembered.
    fn compare_with_holds(&mut self, due: u64) {
        let policy = self.policy;
        let now = self.now;
        // Going through a backlog takes a while, so that waits until its size has changed by a hundredth.
        let is_current = self.hold.compared.is_some_and(|compared| compared.abs_diff(due) <= compared / 100);
        if is_current || policy.is_local() || !self.hold.guard.breadth.deletes || !policy.is_in_force() {
            return;
        }
        if self.hold.guard.held_by.is_none() {
            self.admit(|since| policy.due_objects(false, since, usize::MAX, now));
        }
        self.hold.compared = Some(due);
        let held_objects = &mut self.shared.held_objects;
        self.effects.must_store |= match self.hold.guard.held_by {
            Some(limit) => {
                let most = HeldObjects::<Policy::Id>::most_remembered(limit.objects());
                let objects = policy.due_objects(false, now, most, now);
                held_objects.remember(policy.id(), self.hold.revision, limit, &objects)
            }
            None => !held_objects.is_empty() && held_objects.start_expiry(&policy.id(), now),
        };
    }
}
