//! How a cluster's policies get from the hub to its agent: what a session sends, and what the agent then holds.

mod stops;
mod writes;

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shipshape_crds::{PolicyKey, marks};
pub use stops::{Order, Prerequisite, Stop, StopReasons};
pub use writes::Writes;

use crate::{
    object::Object,
    packed::Packed,
    permits::Terms,
    placement::{Difference, difference},
};

/// One state of a cluster's policies. The random id tells a rebuilt database's generations from the original's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    pub number: u64,
    pub id: String,
}

/// The hub's side of one session.
pub struct Feed<Key> {
    /// The revision ids that the agent will hold once it has received everything that was sent. Sessions share them.
    held: Arc<BTreeMap<Key, String>>,
    sent: Option<Generation>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the database has gone back in time")]
pub struct Rewound;

impl<Key: Clone + Ord> Feed<Key> {
    /// `held` has the id of each revision that the agent says it has.
    pub fn new(held: BTreeMap<Key, String>) -> Self {
        Self { held: Arc::new(held), sent: None }
    }

    /// Returns the changes to send before the commit of `generation`, or `None` if that generation was already sent.
    ///
    /// A session's first commit is sent even with no changes, because it tells the agent that it is up to date.
    pub fn advance(
        &mut self,
        generation: &Generation,
        wanted: impl Into<Arc<BTreeMap<Key, String>>>,
    ) -> Result<Option<Difference<Key, String>>, Rewound> {
        match self.sent.replace(generation.clone()) {
            Some(sent) if sent == *generation => Ok(None),
            Some(sent) if sent.number >= generation.number => Err(Rewound),
            _ => {
                let wanted = wanted.into();
                let changes = difference(&self.held, &wanted);
                self.held = wanted;
                Ok(Some(changes))
            }
        }
    }
}

/// The most that the documents of one cluster's hub policies may add up to, as JSON.
pub const MOST_POLICY_BYTES: usize = 32 << 20;

/// Why the hub cannot vouch for what an agent holds. Such an agent changes nothing until its next commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Doubt {
    #[error("the hub did not give this cluster its policies, so nothing is changed until `shipshape cluster adopt`")]
    NeedsAdoption,
    #[error("the hub refuses this agent's identity, so nothing is changed until `shipshape cluster add --rejoin`")]
    Refused,
    #[error("the cluster has gone back to an earlier state, so nothing is changed until the hub has updated it")]
    Restored,
    #[error(
        "the cluster was removed from its hub while under a halt or a budget, so nothing is changed until the agent \
         runs without --hub or joins again"
    )]
    Removed,
    #[error("the cluster was without an agent and may have been restored, so nothing is changed until the hub answers")]
    Unattended,
    #[error("the hub has newer policies for this cluster, so nothing is changed until they have arrived")]
    Behind,
    #[error("the agent cannot store what the hub has sent, so nothing is changed until it can; its log has the cause")]
    Unstored,
}

/// What an agent last accepted from its hub. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Accepted {
    pub generation: Option<Generation>,
    pub terms: Terms,
    /// The id of the halt that the cluster is under.
    pub halt: Option<String>,
    #[serde(default)]
    pub doubt: Option<Doubt>,
    /// How often this has been stored. A count that has fallen shows that the cluster was restored from a backup.
    #[serde(default)]
    pub writes: u64,
    /// The mark on the Lease that this takes into account. Under any other mark, this may have come from a backup.
    #[serde(default)]
    pub unattended_until: Option<String>,
    /// These are sorted by key.
    pub policies: Vec<Held>,
}

/// The revision of one hub policy that an agent holds. This is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Held {
    pub key: PolicyKey,
    pub revision: u32,
    pub revision_id: String,
    pub author: String,
    pub document: Packed,
    pub traceparent: String,
    /// The UID identifies the mirror even after someone removes its label.
    pub mirror_uid: Option<String>,
    /// The hub has removed the policy. The entry stays until the mirror is gone, or the mirror would look like a
    /// local policy.
    pub withdrawn: bool,
    /// The workload of a withdrawn policy is to be deleted, and not left running.
    #[serde(default)]
    pub cascade: bool,
    /// When the policy's first mirror was created. If two policies select one pod, the older wins, and recreating a
    /// mirror must not change which is older.
    #[serde(default)]
    pub created: Option<Timestamp>,
    /// This is false for a revision that was stored by a release that had no probation.
    #[serde(default)]
    pub may_be_on_probation: bool,
    /// What has happened to a pod since this revision resized it.
    #[serde(default)]
    pub harm: Option<String>,
    /// The revision's author may not approve, so it releases no hold.
    #[serde(default)]
    pub keeps_holds: bool,
}

impl Held {
    /// Returns a revision that has just arrived from the hub, and has no mirror yet.
    pub fn new(key: PolicyKey, revision: u32, revision_id: String, document: Packed) -> Self {
        Self {
            key,
            revision,
            revision_id,
            author: String::new(),
            document,
            traceparent: String::new(),
            mirror_uid: None,
            withdrawn: false,
            cascade: false,
            created: None,
            may_be_on_probation: true,
            harm: None,
            keeps_holds: false,
        }
    }

    pub fn is_mirrored_by(&self, resource: &Object) -> bool {
        resource.label(marks::MIRROR).is_some() || self.has_mirror(resource.uid())
    }

    pub fn has_mirror(&self, uid: &str) -> bool {
        self.mirror_uid.as_deref() == Some(uid)
    }
}

impl Accepted {
    pub fn live(&self) -> impl Iterator<Item = &Held> {
        self.policies.iter().filter(|held| !held.withdrawn)
    }

    pub fn find(&self, key: &PolicyKey) -> Option<&Held> {
        let index = self.search(key).ok()?;
        Some(&self.policies[index])
    }

    /// Returns the index of the policy, or else the index at which it belongs.
    fn search(&self, key: &PolicyKey) -> Result<usize, usize> {
        self.policies.binary_search_by(|held| held.key.cmp(key))
    }

    /// Splits `upserts` into those that fit in `most_bytes` and those that do not. Those that add the least go first.
    pub fn fit(
        &self,
        mut upserts: Vec<Held>,
        is_removed: impl Fn(&PolicyKey) -> bool,
        most_bytes: usize,
    ) -> (Vec<Held>, Vec<Held>) {
        let staying = self.live().filter(|held| !is_removed(&held.key));
        let mut total: usize = staying.map(|held| held.document.bytes()).sum();
        let replaced_bytes = |new: &Held| self.find(&new.key).map_or(0, |old| old.document.bytes());
        upserts.sort_by_cached_key(|new| new.document.bytes() as i64 - replaced_bytes(new) as i64);

        let mut fitting = vec![];
        let mut too_large = vec![];
        for new in upserts {
            let total_after = total - replaced_bytes(&new) + new.document.bytes();
            // A store that is already over the limit still accepts a revision that does not make it larger.
            if total_after <= most_bytes.max(total) {
                total = total_after;
                fitting.push(new);
            } else {
                too_large.push(new);
            }
        }
        (fitting, too_large)
    }

    pub fn withdraw(&mut self, is_removed: impl Fn(&PolicyKey) -> bool) {
        for held in self.policies.iter_mut().filter(|held| is_removed(&held.key)) {
            held.withdrawn = true;
            held.document = Packed::default();
        }
    }

    /// Applies one whole delivery. A policy that is neither among `upserts` nor removed keeps the revision that it has.
    pub fn commit(
        &mut self,
        generation: Generation,
        terms: Terms,
        upserts: &[Held],
        is_removed: impl Fn(&PolicyKey) -> bool,
    ) {
        self.generation = Some(generation);
        self.terms = terms;
        self.doubt = None;
        self.withdraw(is_removed);
        for new in upserts {
            self.upsert(new.clone());
        }
    }

    /// A new revision of a policy inherits the mirror of the revision that it replaces.
    fn upsert(&mut self, mut new: Held) {
        match self.search(&new.key) {
            Ok(index) => {
                let old = &mut self.policies[index];
                new.mirror_uid = old.mirror_uid.take();
                new.created = old.created;
                *old = new;
            }
            Err(index) => self.policies.insert(index, new),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shipshape_crds::Kind;

    use super::*;

    fn held(name: &str, bytes: usize) -> Held {
        let key = PolicyKey { kind: Kind::GarbageCollectionPolicy, namespace: "a".into(), name: name.into() };
        Held::new(key, 1, name.into(), json!("x".repeat(bytes - 2)).into())
    }

    #[test]
    fn a_full_store_takes_what_shrinks_and_what_a_removal_makes_room_for() {
        let accepted = Accepted { policies: vec![held("a", 50), held("b", 30), held("c", 20)], ..Accepted::default() };
        let upserts = vec![held("huge", 60), held("new", 30), held("a", 40)];
        let (fitting, refused) = accepted.fit(upserts, |key| key.name == "c", 100);
        assert_eq!(fitting, [held("a", 40), held("new", 30)]);
        assert_eq!(refused, [held("huge", 60)]);
    }
}
