//! The form in which the holds and the approvals outlive a leader.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Approval, Fingerprint, Hold, Shared, held_objects::HeldSet};
use crate::cleanup::{Breadth, Guard};

/// A longer list is stored as several entries, so that each fits in a Secret.
const OBJECTS_IN_AN_ENTRY: usize = 5000;
/// A fingerprint takes up to twenty digits and a comma.
const BYTES_FOR_AN_OBJECT: usize = 21;
/// This allows for the policy's key, the ids and the field names.
const BYTES_FOR_AN_ENTRY: usize = 768;

/// This is a stored format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Stored<Id> {
    pub entries: Vec<Entry<Id>>,
}

impl<Id> Default for Stored<Id> {
    fn default() -> Self {
        Self { entries: vec![] }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry<Id> {
    pub policy: Id,
    fact: Fact,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Fact {
    Guard {
        lineage: String,
        version: String,
        #[serde(default)]
        revision: u32,
        guard: Guard,
        #[serde(default)]
        shares_since: Option<Timestamp>,
    },
    /// The policy's holds remember objects, which the next two kinds of entry name.
    HeldSet {
        limit: u32,
        revision: u32,
        until: Option<Timestamp>,
    },
    Held {
        objects: Vec<Fingerprint>,
    },
    Spent {
        objects: Vec<Fingerprint>,
    },
    /// This entry comes after its policy's guard.
    Approved {
        objects: Vec<Fingerprint>,
    },
    Waiting {
        breadth: Breadth,
        objects: Vec<Fingerprint>,
        expires: Timestamp,
    },
}

impl<Id> Entry<Id> {
    /// Returns an upper bound for the entry's size as JSON.
    pub fn bytes(&self) -> usize {
        let fact_bytes = match &self.fact {
            Fact::Guard { guard, .. } => guard.breadth.bytes(),
            Fact::HeldSet { .. } => 0,
            Fact::Approved { objects } | Fact::Held { objects } | Fact::Spent { objects } => {
                objects.len() * BYTES_FOR_AN_OBJECT
            }
            Fact::Waiting { breadth, objects, .. } => breadth.bytes() + objects.len() * BYTES_FOR_AN_OBJECT,
        };
        fact_bytes + BYTES_FOR_AN_ENTRY
    }
}

impl<Id: Clone + Ord> Stored<Id> {
    pub fn add_hold(&mut self, policy: &Id, hold: &Hold) {
        let fact = Fact::Guard {
            lineage: hold.lineage.clone(),
            version: hold.version.clone(),
            revision: hold.revision,
            guard: hold.guard.clone(),
            shares_since: hold.shares_since,
        };
        self.add(policy, fact);
        self.add_objects(policy, &hold.approved, |objects| Fact::Approved { objects });
    }

    /// Leaves out whatever has expired.
    pub fn add_shared(&mut self, shared: &Shared<Id>, now: Timestamp) {
        for (policy, set) in shared.held_objects.by_policy.iter().filter(|(_, set)| set.is_live(now)) {
            self.add(policy, Fact::HeldSet { limit: set.limit, revision: set.revision, until: set.until });
            self.add_objects(policy, set.current.union(&set.earlier), |objects| Fact::Held { objects });
            self.add_objects(policy, &set.spent, |objects| Fact::Spent { objects });
        }
        let unexpired = shared.approvals.waiting.iter().filter(|approval| approval.expires > now);
        for Approval { policy, breadth, objects, expires, .. } in unexpired {
            let fact = |objects| Fact::Waiting { breadth: breadth.clone(), objects, expires: *expires };
            self.add_objects(policy, objects, fact);
        }
    }

    fn add(&mut self, policy: &Id, fact: Fact) {
        self.entries.push(Entry { policy: policy.clone(), fact });
    }

    fn add_objects<'a>(
        &mut self,
        policy: &Id,
        objects: impl IntoIterator<Item = &'a Fingerprint>,
        fact: impl Fn(Vec<Fingerprint>) -> Fact,
    ) {
        let mut objects = objects.into_iter().copied().peekable();
        while objects.peek().is_some() {
            self.add(policy, fact(objects.by_ref().take(OBJECTS_IN_AN_ENTRY).collect()));
        }
    }

    /// Returns each policy's hold, and what the policies share.
    pub fn restore(&self) -> (BTreeMap<Id, Hold>, Shared<Id>) {
        let mut holds = BTreeMap::new();
        let mut shared = Shared::default();
        for entry in &self.entries {
            entry.clone().restore(&mut holds, &mut shared);
        }
        (holds, shared)
    }
}

impl<Id: Ord> Entry<Id> {
    fn restore(self, holds: &mut BTreeMap<Id, Hold>, shared: &mut Shared<Id>) {
        let Self { policy, fact } = self;
        let held_sets = &mut shared.held_objects.by_policy;
        match fact {
            Fact::Guard { lineage, version, revision, guard, shares_since } => {
                let approved = BTreeSet::new();
                let hold = Hold {
                    lineage,
                    version,
                    revision,
                    guard,
                    shares_since,
                    approved,
                    is_indexed: false,
                    compared: None,
                };
                holds.insert(policy, hold);
            }
            Fact::HeldSet { limit, revision, until } => {
                held_sets.insert(policy, HeldSet { limit, revision, until, ..HeldSet::default() });
            }
            Fact::Held { objects } => {
                if let Some(set) = held_sets.get_mut(&policy) {
                    set.earlier.extend(objects);
                }
            }
            Fact::Spent { objects } => {
                if let Some(set) = held_sets.get_mut(&policy) {
                    set.spent.extend(objects);
                }
            }
            Fact::Approved { objects } => {
                if let Some(hold) = holds.get_mut(&policy) {
                    hold.approved.extend(objects);
                }
            }
            Fact::Waiting { breadth, objects, expires } => {
                shared.approvals.waiting.push(Approval { policy, breadth, objects, expires, is_immediate: false });
            }
        }
    }
}
