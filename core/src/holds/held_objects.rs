//! A hold of a hub's policy remembers its objects. The revisions whose authors may not approve share its limit: together
//! they may delete no more of those objects than that.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::Fingerprint;
use crate::cleanup::MaxDue;

/// For how long the objects are remembered once their policy runs again, or has been withdrawn.
const REMEMBERED_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);
/// For how long an object counts if it fell due after its revision arrived.
const COUNTS_FOR: SignedDuration = SignedDuration::from_mins(1);
/// A hold remembers at most this many objects more than its limit, the longest overdue first.
const MOST_OVER_LIMIT: usize = 20_000;

/// An object that a revision wants to delete.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub name: Fingerprint,
    /// It was already due when the revision arrived.
    pub is_backlog: bool,
}

/// What the holds of one policy have covered.
#[derive(Clone, Default)]
pub(super) struct HeldSet {
    pub limit: u32,
    /// The highest revision number that the policy has had here.
    pub revision: u32,
    /// This is `None` while the policy is held, is paused or is a dry run.
    pub until: Option<Timestamp>,
    /// What the running revision holds.
    pub current: BTreeSet<Fingerprint>,
    /// What was held by earlier revisions, or under an earlier leader.
    pub earlier: BTreeSet<Fingerprint>,
    /// The objects that count against the limit for good.
    pub spent: BTreeSet<Fingerprint>,
    /// Those that count until the given time.
    pub recent: BTreeMap<Fingerprint, Timestamp>,
}

impl HeldSet {
    pub fn is_live(&self, now: Timestamp) -> bool {
        self.until.is_none_or(|until| now < until)
    }

    fn covers(&self, name: Fingerprint) -> bool {
        self.current.contains(&name) || self.earlier.contains(&name)
    }

    fn has_room_for(&self, wanted: &[Wanted]) -> bool {
        let is_counted = |name| self.spent.contains(&name) || self.recent.contains_key(&name);
        let covered = || wanted.iter().filter(|object| self.covers(object.name));
        let more = covered().filter(|object| !is_counted(object.name)).count();
        // Even objects that are counted already may not fit, since a later hold can lower the limit.
        covered().next().is_none() || self.spent.len() + self.recent.len() + more <= self.limit as usize
    }

    /// Returns whether `spent` has grown.
    fn count(&mut self, wanted: &[Wanted], now: Timestamp) -> bool {
        let spent_before = self.spent.len();
        for &Wanted { name, is_backlog } in wanted {
            if !self.covers(name) || self.spent.contains(&name) {
                continue;
            }
            if is_backlog {
                self.recent.remove(&name);
                self.spent.insert(name);
            } else {
                self.recent.insert(name, now + COUNTS_FOR);
            }
        }
        self.spent.len() > spent_before
    }
}

/// Each method that returns a `bool` says whether there is a change to store.
#[derive(Clone)]
pub struct HeldObjects<Id> {
    pub(super) by_policy: BTreeMap<Id, HeldSet>,
}

impl<Id> Default for HeldObjects<Id> {
    fn default() -> Self {
        Self { by_policy: BTreeMap::new() }
    }
}

impl<Id: Clone + Ord> HeldObjects<Id> {
    pub fn is_empty(&self) -> bool {
        self.by_policy.is_empty()
    }

    /// The highest revision number that the policy has had here, if its holds remember objects.
    pub(super) fn revision_of(&self, id: &Id) -> Option<u32> {
        self.by_policy.get(id).map(|set| set.revision)
    }

    pub(super) fn forget_expired(&mut self, now: Timestamp) {
        self.by_policy.retain(|_, set| set.is_live(now));
    }

    /// Notes what a held policy now has due.
    pub fn remember(&mut self, id: Id, revision: u32, limit: MaxDue, due: &[Wanted]) -> bool {
        let limit = limit.objects();
        let set = self.by_policy.entry(id).or_insert_with(|| HeldSet { limit, revision, ..HeldSet::default() });
        let current = due.iter().take(Self::most_remembered(limit)).map(|object| object.name).collect();
        let has_changed = set.current != current || set.until.is_some() || limit < set.limit;
        set.limit = set.limit.min(limit);
        set.until = None;
        set.current = current;
        has_changed
    }

    pub(super) fn most_remembered(limit: u32) -> usize {
        limit as usize + MOST_OVER_LIMIT
    }

    /// Counts the objects against every hold that covers them. If they do not all fit, none is counted.
    pub fn admit(&mut self, wanted: &[Wanted], now: Timestamp) -> Result<bool, MaxDue> {
        self.forget_expired(now);
        for set in self.by_policy.values_mut() {
            set.recent.retain(|_, until| now < *until);
            if !set.has_room_for(wanted) {
                return Err(MaxDue::Shared(set.limit));
            }
        }
        let mut has_changed = false;
        for set in self.by_policy.values_mut() {
            has_changed |= set.count(wanted, now);
        }
        Ok(has_changed)
    }

    pub fn is_spent(&self, name: Fingerprint) -> bool {
        self.by_policy.values().any(|set| set.spent.contains(&name))
    }

    /// No hold covers an object that someone has approved, under whichever policy.
    pub fn approve(&mut self, names: impl Iterator<Item = Fingerprint>) {
        for name in names {
            for set in self.by_policy.values_mut() {
                set.current.remove(&name);
                set.earlier.remove(&name);
            }
        }
        self.by_policy.retain(|_, set| !set.current.is_empty() || !set.earlier.is_empty());
    }

    /// An operator has applied a new revision of the policy.
    pub fn release(&mut self, id: &Id) {
        self.by_policy.remove(id);
    }

    /// The policy has a new revision that releases nothing. Time in which it does not delete proves nothing.
    pub(super) fn revise(&mut self, id: &Id, revision: u32, deletes: bool) {
        let Some(set) = self.by_policy.get_mut(id) else { return };
        let current = std::mem::take(&mut set.current);
        let earlier = std::mem::replace(&mut set.earlier, current);
        let room = Self::most_remembered(set.limit).saturating_sub(set.earlier.len());
        let only_earlier: Vec<Fingerprint> = earlier.difference(&set.earlier).copied().take(room).collect();
        set.earlier.extend(only_earlier);
        set.revision = revision;
        set.until = set.until.filter(|_| deletes);
    }

    /// Starts the week after which the policy's objects are forgotten, unless it has begun.
    pub fn start_expiry(&mut self, id: &Id, now: Timestamp) -> bool {
        let Some(set) = self.by_policy.get_mut(id).filter(|set| set.until.is_none()) else { return false };
        set.until = Some(now + REMEMBERED_FOR);
        true
    }

    /// Forgets what has expired, and starts the week of each policy that has been withdrawn.
    pub fn sweep(&mut self, exists: impl Fn(&Id) -> bool, now: Timestamp) -> bool {
        let count_before = self.by_policy.len();
        self.forget_expired(now);
        let mut has_changed = self.by_policy.len() < count_before;
        let withdrawn: Vec<Id> = self.by_policy.keys().filter(|id| !exists(id)).cloned().collect();
        for id in &withdrawn {
            has_changed |= self.start_expiry(id, now);
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn backlog(names: Range<u64>) -> Vec<Wanted> {
        names.map(|name| Wanted { name, is_backlog: true }).collect()
    }

    #[test]
    fn a_later_hold_with_a_lower_limit_binds_the_objects_that_were_counted_under_the_first() {
        let now = Timestamp::UNIX_EPOCH;
        let mut held_objects = HeldObjects::default();
        held_objects.remember("maps", 1, MaxDue::Policy(7), &backlog(0..10));
        assert_eq!(held_objects.admit(&backlog(0..6), now), Ok(true));

        held_objects.remember("maps", 3, MaxDue::Policy(4), &backlog(0..10));
        assert_eq!(held_objects.admit(&backlog(0..6), now), Err(MaxDue::Shared(4)));
        assert_eq!(held_objects.admit(&backlog(10..20), now), Ok(false));
    }
}
