//! What a policy may delete, by the manual's account of holds. This goes by what has happened, and not by what the
//! agent believes.

use super::{
    POLICIES,
    objects::{Uid, Uids},
    specs::{Author, Revision, Spec},
};
use crate::cleanup::DEFAULT_MAX_DUE;

pub const MINUTE: i64 = 60;
pub const DAY: i64 = 24 * 60 * MINUTE;
const WEEK: i64 = 7 * DAY;

/// A revision was seen to be held.
#[derive(Clone)]
struct SeenHold {
    revision: Revision,
    limit: u32,
    /// The objects that were due then, and that nobody has approved since.
    objects: Uids,
    /// How many of them have been deleted as part of a backlog.
    deleted_for_good: u32,
    /// When this process deleted each of the others.
    deleted_at: Vec<i64>,
    expires: Option<i64>,
    /// The revision has been running, and held, ever since.
    is_standing: bool,
    is_stored: bool,
}

/// A person has approved a list.
#[derive(Clone, Copy, Debug)]
pub struct Consent {
    pub policy: usize,
    pub spec: Spec,
    pub objects: Uids,
    pub is_immediate: bool,
}

/// A spec with no `maxDue` may be free of the default limit from some time on.
#[derive(Clone)]
struct Proof {
    policy: usize,
    spec: Spec,
    from: i64,
}

/// What a run's index has at one moment.
#[derive(Clone, Copy)]
pub struct Sight {
    pub revision: Revision,
    pub approved: Uids,
    /// The due objects that are not approved.
    pub unapproved: Uids,
    pub now: i64,
}

#[derive(Clone, Default)]
pub struct Promises {
    holds: Vec<SeenHold>,
    consents: Vec<Consent>,
    proofs: Vec<Proof>,
}

impl Promises {
    fn holds_of(&mut self, policy: usize) -> impl Iterator<Item = &mut SeenHold> {
        self.holds.iter_mut().filter(move |hold| hold.revision.policy == policy)
    }

    fn consents_to(&self, revision: Revision) -> impl Iterator<Item = &Consent> {
        self.consents.iter().filter(move |consent| consent.policy == revision.policy && consent.spec == revision.spec)
    }

    pub fn note_consent(&mut self, consent: Consent, now: i64) {
        self.consents.push(consent);
        self.note_proof(consent.policy, consent.spec, now);
    }

    fn note_proof(&mut self, policy: usize, spec: Spec, from: i64) {
        let is_known =
            self.proofs.iter().any(|proof| proof.policy == policy && proof.spec == spec && proof.from <= from);
        if spec.max_due.is_none() && !is_known {
            self.proofs.push(Proof { policy, spec, from });
        }
    }

    /// Only an operator's later revision releases a hold's objects.
    pub fn note_begin(&mut self, new: Revision) {
        let is_released = |held: Revision| held.policy == new.policy && held.number < new.number;
        self.holds.retain(|hold| new.author == Author::Deployer || !is_released(hold.revision));
        for hold in self.holds_of(new.policy) {
            hold.is_standing &= hold.revision == new;
        }
    }

    pub fn note_sweep(&mut self, accepted: &[Option<Revision>; POLICIES], now: i64) {
        for hold in self.holds.iter_mut().filter(|hold| accepted[hold.revision.policy].is_none()) {
            hold.is_standing = false;
            hold.expires.get_or_insert(now + WEEK);
        }
    }

    pub fn note_stored(&mut self) {
        for hold in &mut self.holds {
            hold.is_stored = true;
        }
    }

    pub fn note_exit(&mut self) {
        self.holds.retain(|hold| hold.is_stored);
        for hold in &mut self.holds {
            hold.deleted_at.clear();
        }
    }

    /// Notes how the review of a revision that is in force went. Returns whether it is newly held.
    pub fn note_review(&mut self, sight: Sight, limit: Option<u32>) -> bool {
        let Sight { revision, approved, unapproved, now } = sight;
        for hold in &mut self.holds {
            hold.objects = hold.objects.without(approved);
        }
        let was_held = self.holds_of(revision.policy).any(|hold| hold.is_standing);
        let Some(limit) = limit else {
            self.note_running(sight, was_held);
            return false;
        };
        if !was_held {
            self.holds.retain(|hold| hold.expires.is_none_or(|expires| now < expires));
            self.holds.push(SeenHold {
                revision,
                limit,
                objects: unapproved,
                deleted_for_good: 0,
                deleted_at: vec![],
                expires: None,
                is_standing: true,
                is_stored: false,
            });
        }
        !was_held
    }

    fn note_running(&mut self, sight: Sight, was_held: bool) {
        let is_released = |consent: &Consent| consent.is_immediate || sight.unapproved.count() == 0;
        assert!(!was_held || self.consents_to(sight.revision).any(is_released), "a hold has ended without an approval");
        for hold in self.holds_of(sight.revision.policy) {
            hold.is_standing = false;
            if sight.revision.spec.deletes {
                hold.expires.get_or_insert(sight.now + WEEK);
            }
        }
    }

    /// Checks the deletion of an object that was due at `deadline`. Returns whether it counted against a hold's limit.
    pub fn check_deletion(&mut self, sight: Sight, deletion: Deletion) -> bool {
        let Sight { revision, now, .. } = sight;
        self.note_proof(revision.policy, revision.spec, now + DAY);
        if sight.approved.contains(deletion.uid) {
            self.assert_shown(revision, deletion.uid);
            return false;
        }
        assert!(!self.holds_of(revision.policy).any(|hold| hold.is_standing), "a policy deletes during its hold");
        let limits = [revision.spec.max_due, deletion.budget_max_due, self.default_limit(revision, now)];
        let is_within_limits = limits.into_iter().flatten().all(|limit| sight.unapproved.count() <= limit);
        assert!(is_within_limits, "a policy deletes while too much is due");

        let is_approved_revision = self.consents_to(revision).next().is_some();
        let mut has_counted = false;
        for hold in self.holds.iter_mut().filter(|hold| hold.binds(revision, is_approved_revision, now)) {
            for uid in deletion.dependent.into_iter().chain([deletion.uid]) {
                has_counted |= hold.count(uid, deletion.deadline <= revision.made, now);
            }
        }
        has_counted
    }

    fn assert_shown(&self, revision: Revision, uid: Uid) {
        let covers = |consent: &Consent| {
            consent.policy == revision.policy && consent.objects.contains(uid) && revision.spec.is_within(consent.spec)
        };
        assert!(self.consents.iter().any(covers), "object {uid} passes for approved, though nobody was shown it");
    }

    fn default_limit(&self, revision: Revision, now: i64) -> Option<u32> {
        let frees =
            |proof: &Proof| proof.policy == revision.policy && revision.spec.is_within(proof.spec) && proof.from <= now;
        (revision.spec.max_due.is_none() && !self.proofs.iter().any(frees)).then_some(DEFAULT_MAX_DUE)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Deletion {
    pub uid: Uid,
    pub dependent: Option<Uid>,
    pub deadline: i64,
    pub budget_max_due: Option<u32>,
}

impl SeenHold {
    /// A hold binds every deployer's revision, and any revision of its own policy that a change of labels brings back.
    fn binds(&self, revision: Revision, is_approved_revision: bool, now: i64) -> bool {
        let is_old = revision.policy == self.revision.policy && revision.number <= self.revision.number;
        let is_released = revision == self.revision && is_approved_revision;
        let is_live = self.expires.is_none_or(|expires| now < expires);
        is_live && (revision.author == Author::Deployer || (is_old && !is_released))
    }

    /// Returns whether the object is one of the hold's.
    fn count(&mut self, uid: Uid, is_backlog: bool, now: i64) -> bool {
        if !self.objects.contains(uid) {
            return false;
        }
        if is_backlog {
            self.deleted_for_good += 1;
        } else {
            self.deleted_at.push(now);
        }
        self.deleted_at.retain(|deleted| now < deleted + MINUTE);
        let deleted = self.deleted_for_good + self.deleted_at.len() as u32;
        assert!(deleted <= self.limit, "policies have deleted more of a hold's objects than its limit");
        true
    }
}
