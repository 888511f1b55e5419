//! A model of an agent's process, with a run for each policy.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
};

use jiff::Timestamp;

use super::{
    Flaw, POLICIES,
    objects::{Objects, Uid, Uids},
    specs::{Author, Revision},
};
use crate::{
    cleanup::Guard,
    holds::{self, DueCounts, Fingerprint, Hold, Review, RunningPolicy, Shared, Stored, Wanted},
};

pub fn timestamp(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// What a backup of the cluster holds.
#[derive(Clone, Default)]
pub struct Etcd {
    pub objects: Objects,
    pub accepted: [Option<Revision>; POLICIES],
    pub budget_max_due: Option<u32>,
    pub holds: Stored<usize>,
}

/// A run goes on for a moment after its revision has been replaced.
pub struct Run {
    pub revision: Revision,
    pub is_synced: bool,
    /// The objects that the run's index takes for approved.
    pub approved: Cell<Uids>,
}

/// A run, as it stands at the moment of one review.
pub struct View<'a> {
    run: &'a Run,
    etcd: &'a Etcd,
    due: Uids,
    flaw: Option<Flaw>,
}

impl RunningPolicy for View<'_> {
    type Id = usize;

    fn id(&self) -> usize {
        self.run.revision.policy
    }

    fn is_local(&self) -> bool {
        false
    }

    fn is_in_force(&self) -> bool {
        self.etcd.accepted[self.id()] == Some(self.run.revision)
    }

    fn is_synced(&self) -> bool {
        self.run.is_synced
    }

    fn budget_max_due(&self) -> Option<u32> {
        self.etcd.budget_max_due
    }

    fn due_counts(&self, _: Timestamp) -> DueCounts {
        let unapproved = self.due.without(self.run.approved.get()).count();
        DueCounts { approved: (self.due.count() - unapproved).into(), unapproved: unapproved.into() }
    }

    fn due_objects(&self, is_approved: bool, since: Timestamp, most: usize, _: Timestamp) -> Vec<Wanted> {
        let objects = &self.etcd.objects;
        let is_backlog = |uid| objects.deadline(uid, self.run.revision.spec) <= since.as_second();
        let chosen = self.due.iter().filter(|uid| self.run.approved.get().contains(*uid) == is_approved).take(most);
        chosen.map(|uid| Wanted { name: objects.get(uid).name, is_backlog: is_backlog(uid) }).collect()
    }

    fn mark_approved(&self, uids: &BTreeSet<Fingerprint>) {
        let listed = uids.iter().map(|uid| *uid as Uid);
        let approved = self.run.approved.get().iter().chain(listed).collect();
        self.run.approved.set(if self.flaw == Some(Flaw::ApprovesWhateverIsDue) { self.due } else { approved });
    }
}

pub struct Process {
    flaw: Option<Flaw>,
    holds: BTreeMap<usize, Hold>,
    pub shared: Shared<usize>,
    pub runs: [Option<Run>; POLICIES],
    pub has_unstored_change: bool,
}

impl Process {
    pub fn start(etcd: &Etcd, flaw: Option<Flaw>) -> Self {
        let (holds, shared) =
            if flaw == Some(Flaw::ForgetsHoldsAtRestart) { Default::default() } else { etcd.holds.restore() };
        Self { flaw, holds, shared, runs: Default::default(), has_unstored_change: false }
    }

    pub fn begin(&mut self, revision: Revision, now: i64) {
        let new = holds::Revision {
            policy: &revision.policy,
            is_local: false,
            lineage: "hub",
            version: &revision.version.to_string(),
            number: revision.number,
            keeps_holds: revision.author == Author::Deployer && self.flaw != Some(Flaw::TakesDeployersForOperators),
            breadth: revision.spec.breadth(),
        };
        let first_guard = |breadth| match self.flaw {
            Some(Flaw::StartsWithoutProbation) => Guard::of_running_policy(breadth, false),
            _ => Guard::of_new_policy(breadth),
        };
        let last = self.holds.get(&revision.policy);
        let hold = Hold::begin(new, last, &mut self.shared.held_objects, timestamp(now), first_guard);
        self.holds.insert(revision.policy, hold);
        self.runs[revision.policy] = Some(Run { revision, is_synced: false, approved: Cell::default() });
        self.has_unstored_change = true;
    }

    /// Ends the run of each policy that has gone, and forgets its hold.
    pub fn sweep(&mut self, etcd: &Etcd, now: i64) {
        let exists = |policy: &usize| etcd.accepted[*policy].is_some();
        for policy in (0..POLICIES).filter(|policy| !exists(policy)) {
            self.runs[policy] = None;
            self.has_unstored_change |= self.holds.remove(&policy).is_some();
        }
        self.has_unstored_change |= self.shared.held_objects.sweep(exists, timestamp(now));
    }

    /// The policy must have a run.
    pub fn review<T>(
        &mut self,
        policy: usize,
        etcd: &Etcd,
        now: i64,
        decide: impl FnOnce(&mut Review<View>) -> T,
    ) -> T {
        let run = self.runs[policy].as_ref().unwrap();
        let view = View { run, etcd, due: etcd.objects.due(run.revision.spec, now), flaw: self.flaw };
        let hold = self.holds.get_mut(&policy).unwrap();
        let mut review = Review::new(&view, hold, &mut self.shared, timestamp(now));
        let decision = decide(&mut review);
        self.has_unstored_change |= review.finish().must_store;
        decision
    }

    pub fn note_deletion(&mut self, policy: usize, now: i64) {
        self.has_unstored_change |= self.holds.get_mut(&policy).unwrap().guard.note_deletion(timestamp(now));
    }

    pub fn store(&mut self, etcd: &mut Etcd, now: i64) {
        if std::mem::take(&mut self.has_unstored_change) {
            etcd.holds.entries.clear();
            for (policy, hold) in &self.holds {
                etcd.holds.add_hold(policy, hold);
            }
            etcd.holds.add_shared(&self.shared, timestamp(now));
        }
    }
}
