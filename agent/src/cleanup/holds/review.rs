//! Has a running policy's hold reviewed, and says in its status how that went.

use std::collections::BTreeSet;

use jiff::Timestamp;
use shipshape_core::{
    cleanup::{Candidate, MaxDue, Outlook},
    holds::{Admission, Claimed, DueCounts, Review, RunningPolicy},
};
use shipshape_crds::{PolicyKey, gc, status::HoldRemedy};

use super::{Holds, Wanted, name_of, unapproved};
use crate::{
    cleanup::{
        hold::{Fingerprint, fingerprint},
        run::Run,
    },
    executor::Cascade,
    policy::PolicyId,
};

impl RunningPolicy for Run {
    type Id = PolicyId;

    fn id(&self) -> PolicyId {
        PolicyId::of(self.policy())
    }

    fn is_local(&self) -> bool {
        self.policy().is_local()
    }

    fn is_in_force(&self) -> bool {
        self.policies().is_in_force(self.policy())
    }

    fn is_synced(&self) -> bool {
        self.registration.is_synced()
    }

    fn budget_max_due(&self) -> Option<u32> {
        self.permits().max_due()
    }

    fn due_counts(&self, now: Timestamp) -> DueCounts {
        let outlook = self.registration.with_index(|index, rule| index.outlook(rule, now));
        DueCounts { approved: outlook.approved, unapproved: unapproved(&outlook) }
    }

    fn due_objects(&self, is_approved: bool, since: Timestamp, most: usize, now: Timestamp) -> Vec<Wanted> {
        self.registration.with_index(|index, rule| {
            let due = index.upcoming(rule).take_while(|(at, _)| *at <= now);
            due.filter(|(_, key)| index.is_approved(rule, key) == is_approved)
                .take(most)
                .map(|(at, key)| Wanted { name: name_of(&self.rule().resource, key), is_backlog: at <= since })
                .collect()
        })
    }

    fn mark_approved(&self, uids: &BTreeSet<Fingerprint>) {
        self.registration.with_index(|index, rule| index.approve(rule, |uid| uids.contains(&fingerprint(uid))));
    }
}

impl Run {
    fn holds(&self) -> &Holds {
        &self.worker.cleanup.holds
    }

    /// Makes one decision on the policy's hold, and passes on what that has changed.
    fn review<T>(&self, decide: impl FnOnce(&mut Review<Self>) -> T) -> T {
        let mut hold = self.worker.hold.lock();
        let mut shared = self.holds().shared.lock();
        let mut review = Review::new(self, &mut hold, &mut shared, self.now());
        let decision = decide(&mut review);
        let effects = review.finish();
        if effects.must_store {
            self.holds().note_change();
        }
        if effects.must_wake {
            self.registration.changed.notify_one();
        }
        decision
    }

    fn review_object<T>(
        &self,
        object: &Candidate,
        is_approved: bool,
        decide: impl FnOnce(&mut Review<Self>, &Claimed) -> T,
    ) -> T {
        let name = || name_of(&self.rule().resource, &object.key);
        self.review(|review| decide(review, &Claimed { name: &name, due: object.due, is_approved }))
    }

    /// The limit by which the policy is held, going by what is due at this very moment.
    pub fn held_by(&self) -> Option<MaxDue> {
        self.review(|review| review.held_by())
    }

    /// A hold stops every object but those that someone has approved.
    pub fn may_delete(&self, object: &Candidate) -> bool {
        self.review_object(object, object.is_approved, |review, claimed| review.may_delete(claimed))
    }

    /// Whether the earlier holds have room for what would go with the object. If not, the policy is held.
    pub async fn may_delete_contents(&self, object: &Candidate, cascade: &Cascade) -> bool {
        let is_approved = self.registration.with_index(|index, rule| index.is_approved(rule, &object.key));
        let admission = self.review_object(object, is_approved, |review, claimed| {
            review.admit_contents(claimed, cascade.parts.iter().map(|part| name_of(&part.kind, &part.key)))
        });
        if admission == Admission::OnceStored {
            self.holds().await_stored().await;
        }
        admission != Admission::Refused
    }

    /// The first deletion starts the policy's day of probation.
    pub fn note_deletion(&self) {
        let is_first = self.worker.hold.lock().guard.note_deletion(self.now());
        if is_first {
            self.holds().note_change();
        }
    }

    /// The policy's `status.hold`. `None` if there is nothing to show.
    pub fn hold_status(&self, outlook: &Outlook) -> Option<gc::Hold> {
        let hold = self.worker.hold.lock();
        let status = gc::Hold {
            revision: self.policy().revision,
            held: hold.guard.held_by.is_some(),
            approved: outlook.approved,
            probation: hold.guard.is_on_probation(self.now()),
        };
        (status.held || status.approved > 0 || status.probation).then_some(status)
    }

    pub fn describe_hold(&self, limit: MaxDue, outlook: &Outlook) -> String {
        let PolicyKey { kind, namespace, name } = &self.policy().key;
        let remedy = match self.context().config.hub {
            Some(_) => HoldRemedy::Approve { kind: kind.as_str(), namespace, name, is_local: self.policy().is_local() },
            None => HoldRemedy::RaiseMaxDue,
        };
        format!("{}, and {} are due{remedy}", limit.cause(), unapproved(outlook))
    }
}
