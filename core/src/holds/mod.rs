//! The decisions on holds and approvals that go beyond one policy's [`Guard`].
//!
//! Each revision begins with a [`Hold`], and a [`Review`] says whether it is held and what it may delete. A person is
//! shown a [`Listing`], and approves just its objects. Whoever may not approve cannot get round a hold with other
//! policies, because of [`HeldObjects`]. All of this outlives a leader as [`Stored`].
//!
//! `Id` is whatever tells the caller's policies apart.

mod approvals;
mod held_objects;
mod review;
mod stored;

use std::collections::BTreeSet;

pub use approvals::{Approval, Approvals, Listing};
pub use held_objects::{HeldObjects, Wanted};
use jiff::Timestamp;
pub use review::{Admission, Claimed, DueCounts, Effects, Review, RunningPolicy};
pub use stored::{Entry, Stored};

use crate::cleanup::{Breadth, Guard};

/// A hash of an object's UID or name. An approval may name very many objects.
pub type Fingerprint = u64;

/// What all the policies of a cluster have in common.
pub struct Shared<Id> {
    pub held_objects: HeldObjects<Id>,
    pub approvals: Approvals<Id>,
}

impl<Id> Default for Shared<Id> {
    fn default() -> Self {
        Self { held_objects: HeldObjects::default(), approvals: Approvals::default() }
    }
}

/// A revision that is about to run, or to be paused.
pub struct Revision<'a, Id> {
    pub policy: &'a Id,
    pub is_local: bool,
    /// This is the same through all of a policy's revisions, and different for a new local policy of the same name.
    pub lineage: &'a str,
    /// This identifies the revision, or its variant.
    pub version: &'a str,
    pub number: u32,
    /// The author may not approve, so the revision releases no hold.
    pub keeps_holds: bool,
    pub breadth: Breadth,
}

/// The probation, the hold and the approved objects of one revision of a policy.
pub struct Hold {
    lineage: String,
    version: String,
    /// The highest revision number that the policy has had here.
    revision: u32,
    pub guard: Guard,
    /// When the revision arrived, if it releases no hold and so shares the limits of earlier ones.
    pub shares_since: Option<Timestamp>,
    /// These are forgotten once none of them is due.
    pub approved: BTreeSet<Fingerprint>,
    /// Whether the index of the policy's run knows of `approved`.
    is_indexed: bool,
    /// How many objects were due when they were last compared with those of the holds.
    compared: Option<u64>,
}

impl Hold {
    /// Returns the hold of a revision. `last` is the one that it replaces, and `first_guard` is asked if there is none.
    pub fn begin<Id: Clone + Ord>(
        new: Revision<Id>,
        last: Option<&Self>,
        held_objects: &mut HeldObjects<Id>,
        now: Timestamp,
        first_guard: impl FnOnce(Breadth) -> Guard,
    ) -> Self {
        let last = last.filter(|last| last.lineage == new.lineage);
        let same_revision = last.filter(|last| last.version == new.version);
        let no_wider = same_revision.or(last.filter(|last| new.breadth.is_within(&last.guard.breadth)));

        held_objects.forget_expired(now);
        let last_number = last.map(|last| last.revision).max(held_objects.revision_of(new.policy));
        let revision = last_number.map_or(new.number, |last| last.max(new.number));
        // A change of labels can bring another variant of a revision, or an earlier one. Neither is an operator's word.
        let is_old = !new.is_local && last_number.is_some_and(|last| new.number <= last);
        let shares_since = if let Some(same) = same_revision {
            same.shares_since
        } else if new.keeps_holds || is_old {
            held_objects.revise(new.policy, revision, new.breadth.deletes);
            Some(now)
        } else {
            held_objects.release(new.policy);
            None
        };

        let guard = match (same_revision, last) {
            (Some(same), _) => same.guard.clone(),
            (None, Some(last)) => last.guard.revised(new.breadth),
            (None, None) => first_guard(new.breadth),
        };
        Self {
            lineage: new.lineage.into(),
            version: new.version.into(),
            revision,
            guard,
            shares_since,
            approved: no_wider.map(|last| last.approved.clone()).unwrap_or_default(),
            is_indexed: false,
            compared: None,
        }
    }
}
