//! An approval covers only the objects of a list that a person was shown, under the revision that they were shown.

use jiff::{SignedDuration, Timestamp};

use super::Fingerprint;
use crate::cleanup::Breadth;

/// A plan's approval waits this long for its policy, whose wave may come days after the apply.
const AWAITS_POLICY: SignedDuration = SignedDuration::from_hours(7 * 24);

/// The due objects that a person has been shown, by their UIDs.
pub struct Listing<Id> {
    pub policy: Id,
    /// The version of the revision that was held. `None` for a plan, whose revision does not exist yet.
    pub version: Option<String>,
    pub breadth: Breadth,
    pub objects: Vec<Fingerprint>,
}

impl<Id> Listing<Id> {
    /// Returns `None` if the listing is of a hold, and the revision that was held is no longer the one that runs.
    pub fn approve(self, running_version: Option<&str>, is_immediate: bool, now: Timestamp) -> Option<Approval<Id>> {
        let Self { policy, version, breadth, objects } = self;
        let is_current = version.is_none() || version.as_deref() == running_version;
        is_current.then(|| Approval { policy, breadth, objects, expires: now + AWAITS_POLICY, is_immediate })
    }
}

/// An approval that its policy has yet to take up. After a plan, the policy may still be on its way.
pub struct Approval<Id> {
    pub policy: Id,
    /// The approval is only for a revision that deletes just what the person was shown.
    pub breadth: Breadth,
    pub objects: Vec<Fingerprint>,
    pub expires: Timestamp,
    /// As in [`crate::cleanup::Coverage`].
    pub is_immediate: bool,
}

pub struct Approvals<Id> {
    pub(super) waiting: Vec<Approval<Id>>,
}

impl<Id> Default for Approvals<Id> {
    fn default() -> Self {
        Self { waiting: vec![] }
    }
}

impl<Id: PartialEq> Approvals<Id> {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Keeps an approval until its policy takes it up. It takes the place of one for a plan that was never applied.
    pub fn add(&mut self, approval: Approval<Id>, now: Timestamp) {
        self.waiting.retain(|older| older.expires > now && older.policy != approval.policy);
        self.waiting.push(approval);
    }

    /// Takes the approvals that are meant for a revision with this breadth.
    pub fn take(&mut self, policy: &Id, breadth: &Breadth, now: Timestamp) -> Vec<Approval<Id>> {
        let is_meant = |approval: &mut Approval<Id>| {
            approval.policy == *policy && approval.breadth == *breadth && approval.expires > now
        };
        self.waiting.extract_if(.., is_meant).collect()
    }
}
