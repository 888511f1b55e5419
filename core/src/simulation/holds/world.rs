//! A model of one cluster, its agent, and the people who apply and approve its policies.

use fastrand::Rng;

use super::{
    Flaw, POLICIES,
    agent::{Etcd, Process, timestamp},
    objects::Uid,
    promises::{Consent, DAY, Deletion, MINUTE, Promises, Sight},
    specs::{Author, Revision, Spec},
};
use crate::{
    cleanup::MaxDue,
    holds::{Admission, Claimed, Fingerprint, Listing},
    simulation::{
        pick,
        seeds::{Tally, trace},
    },
};

/// Most steps are about one policy.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// The agent accepts what the hub has for the cluster.
    Deliver,
    /// The accepted revision starts to run, or else its run lists its objects, or else its hold is reviewed.
    Run,
    Delete,
    Store,
    Sweep,
    Apply(Author),
    Withdraw,
    /// A change of labels brings an earlier revision, or another variant of one.
    Relabel,
    EditBudget,
    Create,
    Wait,
    /// A person is shown the objects of a hold, or else approves those that they were shown.
    Approve,
    ApproveAtOnce,
    /// An operator confirms a plan, and so applies it.
    ConfirmPlan,
    Crash,
    BackUpCluster,
    RestoreCluster,
}

impl Step {
    pub const PROGRESS: [Self; 7] =
        [Self::Deliver, Self::Run, Self::Run, Self::Run, Self::Delete, Self::Delete, Self::Store];
    pub const DISTURBANCES: [Self; 18] = [
        Self::Apply(Author::Operator),
        Self::Apply(Author::Deployer),
        Self::Apply(Author::Deployer),
        Self::Apply(Author::Deployer),
        Self::Withdraw,
        Self::Sweep,
        Self::Relabel,
        Self::EditBudget,
        Self::Create,
        Self::Wait,
        Self::Wait,
        Self::Approve,
        Self::Approve,
        Self::ApproveAtOnce,
        Self::ConfirmPlan,
        Self::Crash,
        Self::BackUpCluster,
        Self::RestoreCluster,
    ];
}

/// What a person is looking at.
struct Shown {
    listing: Listing<usize>,
    consent: Consent,
}

#[derive(Default)]
struct Counts {
    holds: u64,
    shared_holds: u64,
    approved_deletions: u64,
    counted_deletions: u64,
    restores: u64,
}

pub struct World {
    pub random: Rng,
    flaw: Option<Flaw>,
    now: i64,
    /// Every revision and variant that the hub has. The place of each is its version.
    revisions: Vec<Revision>,
    assigned: [Option<Revision>; POLICIES],
    etcd: Etcd,
    promises: Promises,
    /// A restore brings back the objects together with what had been held and approved.
    backup: Option<(Etcd, Promises)>,
    process: Process,
    shown: [Option<Shown>; POLICIES],
    counts: Counts,
}

impl World {
    pub fn new(seed: u64, flaw: Option<Flaw>) -> Self {
        let etcd = Etcd::default();
        let mut world = Self {
            random: Rng::with_seed(seed),
            flaw,
            now: 0,
            revisions: vec![],
            assigned: Default::default(),
            process: Process::start(&etcd, flaw),
            etcd,
            promises: Promises::default(),
            backup: None,
            shown: Default::default(),
            counts: Counts::default(),
        };
        // Only the largest backlog is over the default limit.
        for _ in 0..pick(&mut world.random, &[6, 6, 10, 10, 10, 16, 16, 56]) {
            world.etcd.objects.create(&mut world.random, 0);
        }
        world.now = pick(&mut world.random, &[50, 200, DAY]);
        world.take(Step::Apply(Author::Operator), 0);
        world
    }

    /// Takes a step if it is possible now.
    pub fn take(&mut self, step: Step, policy: usize) {
        trace(format_args!("{} s, policy {policy}: {step:?}", self.now));
        match step {
            Step::Deliver => self.etcd.accepted = self.assigned,
            Step::Run => self.run(policy),
            Step::Delete => {
                for _ in 0..self.random.u8(1..6) {
                    self.delete_next(policy);
                }
            }
            Step::Store => self.store(),
            Step::Sweep => {
                self.process.sweep(&self.etcd, self.now);
                self.promises.note_sweep(&self.etcd.accepted, self.now);
            }
            Step::Apply(author) => {
                let spec = Spec::random(&mut self.random);
                self.apply(policy, author, spec);
            }
            Step::Withdraw => self.assigned[policy] = None,
            Step::Relabel => self.relabel(),
            Step::EditBudget => self.etcd.budget_max_due = pick(&mut self.random, &[None, None, Some(3), Some(8)]),
            Step::Create => {
                for _ in 0..self.random.u8(1..6) {
                    self.etcd.objects.create(&mut self.random, self.now);
                }
            }
            Step::Wait => self.now += pick(&mut self.random, &[1, 30, 30, 70, 70, 60 * MINUTE, DAY, 4 * DAY]),
            Step::Approve => match self.shown[policy].take() {
                Some(shown) => self.approve(shown),
                None => {
                    let most = pick(&mut self.random, &[3, usize::MAX]);
                    self.shown[policy] = self.list_hold(policy, most, false);
                }
            },
            Step::ApproveAtOnce => {
                if let Some(shown) = self.list_hold(policy, usize::MAX, true) {
                    self.approve(shown);
                }
            }
            Step::ConfirmPlan => self.confirm_plan(policy),
            Step::Crash => self.restart(),
            Step::BackUpCluster => self.backup = Some((self.etcd.clone(), self.promises.clone())),
            Step::RestoreCluster => {
                if let Some(backup) = &self.backup {
                    (self.etcd, self.promises) = backup.clone();
                    self.counts.restores += 1;
                    self.restart();
                }
            }
        }
    }

    fn apply(&mut self, policy: usize, author: Author, spec: Spec) {
        let numbers =
            self.revisions.iter().filter(|revision| revision.policy == policy).map(|revision| revision.number);
        let number = numbers.max().unwrap_or(0) + 1;
        self.add_revision(Revision { policy, number, version: self.revisions.len(), author, spec, made: self.now });
    }

    fn add_revision(&mut self, revision: Revision) {
        trace(format_args!("  {revision:?}"));
        self.revisions.push(revision);
        self.assigned[revision.policy] = Some(revision);
    }

    fn relabel(&mut self) {
        let earlier = pick(&mut self.random, &self.revisions);
        if self.random.bool() {
            trace(format_args!("  {earlier:?}"));
            self.assigned[earlier.policy] = Some(earlier);
        } else {
            let spec = Spec::random(&mut self.random);
            self.add_revision(Revision { version: self.revisions.len(), spec, made: self.now, ..earlier });
        }
    }

    fn run(&mut self, policy: usize) {
        let running = self.process.runs[policy].as_ref().map(|run| run.revision);
        if let Some(accepted) = self.etcd.accepted[policy].filter(|accepted| Some(*accepted) != running) {
            trace(format_args!("  version {} begins", accepted.version));
            self.process.begin(accepted, self.now);
            self.promises.note_begin(accepted);
        } else if let Some(run) = &mut self.process.runs[policy] {
            run.is_synced = true;
            self.held_by(policy);
        }
    }

    /// Returns `None` unless the policy has a run that has listed its objects.
    fn sight(&self, policy: usize) -> Option<Sight> {
        let run = self.process.runs[policy].as_ref().filter(|run| run.is_synced)?;
        let approved = run.approved.get();
        let unapproved = self.etcd.objects.due(run.revision.spec, self.now).without(approved);
        Some(Sight { revision: run.revision, approved, unapproved, now: self.now })
    }

    fn held_by(&mut self, policy: usize) -> Option<MaxDue> {
        self.process.runs[policy].as_ref()?;
        let held_by = self.process.review(policy, &self.etcd, self.now, |review| review.held_by());
        trace(format_args!("  it is held by {held_by:?}"));
        let sight = self.sight(policy).filter(|sight| self.etcd.accepted[policy] == Some(sight.revision));
        if sight.is_some_and(|sight| self.promises.note_review(sight, held_by.map(MaxDue::objects))) {
            self.counts.holds += 1;
            self.counts.shared_holds += u64::from(matches!(held_by, Some(MaxDue::Shared(_))));
        }
        held_by
    }

    /// Tries one of the due objects, whether the policy is held or not, as a deletion does that was claimed earlier.
    fn delete_next(&mut self, policy: usize) {
        let Some(run) = self.process.runs[policy].as_ref().filter(|run| run.is_synced) else { return };
        let spec = run.revision.spec;
        let due = self.etcd.objects.due(spec, self.now);
        if !spec.deletes || due.count() == 0 {
            return;
        }
        let uid = due.iter().nth(self.random.usize(..due.count() as usize)).unwrap();
        self.try_to_delete(policy, uid);
    }

    fn try_to_delete(&mut self, policy: usize, uid: Uid) {
        self.held_by(policy);
        let sight = self.sight(policy).unwrap();
        let objects = &self.etcd.objects;
        let deletion = Deletion {
            uid,
            dependent: objects.dependent_of(uid),
            deadline: objects.deadline(uid, sight.revision.spec),
            budget_max_due: self.etcd.budget_max_due,
        };
        let name = || objects.get(uid).name;
        let claimed =
            Claimed { name: &name, due: timestamp(deletion.deadline), is_approved: sight.approved.contains(uid) };
        let contents = deletion.dependent.filter(|_| self.flaw != Some(Flaw::IgnoresDependents));
        let admission = self.process.review(policy, &self.etcd, self.now, |review| {
            if !review.may_delete(&claimed) {
                return Admission::Refused;
            }
            review.admit_contents(&claimed, contents.iter().map(|dependent| objects.get(*dependent).name))
        });
        let waits = self.process.has_unstored_change && self.flaw != Some(Flaw::DeletesBeforeTheCountIsStored);
        if admission == Admission::Refused || (admission == Admission::OnceStored && waits) {
            return;
        }

        trace(format_args!("  {deletion:?}"));
        self.counts.approved_deletions += u64::from(claimed.is_approved);
        self.counts.counted_deletions += u64::from(self.promises.check_deletion(sight, deletion));
        for uid in deletion.dependent.into_iter().chain([uid]) {
            self.etcd.objects.existing.remove(uid);
        }
        self.process.note_deletion(policy, self.now);
    }

    fn store(&mut self) {
        self.process.store(&mut self.etcd, self.now);
        self.promises.note_stored();
    }

    fn restart(&mut self) {
        self.process = Process::start(&self.etcd, self.flaw);
        self.promises.note_exit();
        self.shown = Default::default();
    }

    fn list_hold(&mut self, policy: usize, most: usize, is_immediate: bool) -> Option<Shown> {
        self.held_by(policy)?;
        let Sight { revision, unapproved, .. } = self.sight(policy)?;
        let objects = unapproved.iter().take(most).collect();
        let consent = Consent { policy, spec: revision.spec, objects, is_immediate };
        Some(Shown::new(consent, Some(revision.version)))
    }

    fn confirm_plan(&mut self, policy: usize) {
        let spec = Spec { deletes: true, ..Spec::random(&mut self.random) };
        let objects = self.etcd.objects.due(spec, self.now);
        if objects.count() > 0 {
            self.approve(Shown::new(Consent { policy, spec, objects, is_immediate: false }, None));
        }
        self.apply(policy, Author::Operator, spec);
    }

    fn approve(&mut self, Shown { listing, consent }: Shown) {
        let running = self.process.runs[consent.policy].as_ref().map(|run| run.revision.version.to_string());
        let now = timestamp(self.now);
        let Some(approval) = listing.approve(running.as_deref(), consent.is_immediate, now) else { return };
        trace(format_args!("  {consent:?}"));
        self.promises.note_consent(consent, self.now);
        self.process.shared.approvals.add(approval, now);
        self.process.has_unstored_change = true;
        self.held_by(consent.policy);
    }

    /// Lets every policy run with no fault, while an operator approves whatever is held.
    pub fn approve_everything(&mut self) {
        self.take(Step::Deliver, 0);
        self.take(Step::Sweep, 0);
        for policy in 0..POLICIES {
            self.take(Step::Run, policy);
            self.take(Step::Run, policy);
            let Some(revision) = self.assigned[policy].filter(|revision| revision.spec.deletes) else { continue };
            // An object can be held for its dependent, and it can wait for the store, before it goes.
            for uid in self.etcd.objects.due(revision.spec, self.now).iter().flat_map(|uid| [uid; 3]) {
                if self.etcd.objects.existing.contains(uid) {
                    self.take(Step::ApproveAtOnce, policy);
                    self.try_to_delete(policy, uid);
                    if self.etcd.objects.existing.contains(uid) {
                        self.store();
                    }
                }
            }
        }
    }

    pub fn assert_nothing_is_due(&self) {
        for revision in self.assigned.iter().flatten().filter(|revision| revision.spec.deletes) {
            let due = self.etcd.objects.due(revision.spec, self.now);
            assert_eq!(due.count(), 0, "policy {} has not gone on", revision.policy);
        }
    }

    pub fn add_to(&self, tally: &mut Tally) {
        tally.add("holds", self.counts.holds);
        tally.add("holds by an earlier hold's limit", self.counts.shared_holds);
        tally.add("approved deletions", self.counts.approved_deletions);
        tally.add("deletions within an earlier hold's limit", self.counts.counted_deletions);
        tally.add("restores of the cluster", self.counts.restores);
    }
}

impl Shown {
    fn new(consent: Consent, held_version: Option<usize>) -> Self {
        let listing = Listing {
            policy: consent.policy,
            version: held_version.map(|version| version.to_string()),
            breadth: consent.spec.breadth(),
            objects: consent.objects.iter().map(|uid| uid as Fingerprint).collect(),
        };
        Self { listing, consent }
    }
}
