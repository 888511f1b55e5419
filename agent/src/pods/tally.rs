//! What one pass has found of one policy's pods, and the phase and message that follow from it.

use std::collections::BTreeSet;

use shipshape_core::{object::ObjectKey, pods::Pod, trial::Harm};
use shipshape_crds::{Spec, rightsizing::Mode, status::Phase};

use super::{
    attempts::Delay,
    reach::{is_dry_run, reverts},
    rollbacks::OutstandingRollbacks,
    troubles::StarvedPod,
};
use crate::{
    executor::Absent,
    policy::{Policy, Report},
};

const MOST_LISTED_PODS: usize = 50;

#[derive(Default)]
pub struct PodTally {
    pub managed: u64,
    /// The first few managed pods, for the status.
    pub listed: Vec<String>,
    /// The containers that the spec has bounds for, and that no managed pod has had so far.
    unseen_containers: Vec<String>,
    /// How many managed pods do not have their size.
    pub pending: u64,
    /// How many of the pending pods wait only for their turn.
    pub due: u64,
    /// How many of the pending pods wait for a freeze to end.
    pub frozen: u64,
    /// How many pods wait for a trial that the revision did not start with. They do not count as pending.
    pub awaiting_trial: u64,
    /// What is worth knowing, though nothing is wrong.
    pub notes: BTreeSet<String>,
    pub waits: Messages,
    pub problems: Messages,
    /// The harm that holds some of the policy's workloads, the latest first.
    pub harms: Vec<Harm>,
    pub shortage: Shortage,
}

#[derive(Default)]
pub struct Shortage {
    /// The UIDs of the pods whose node has no room for a raise that they need.
    pub lacking_room: Vec<String>,
    pub starved: Vec<StarvedPod>,
}

/// A report shows one message and the number of the others, so only that one is kept.
#[derive(Default)]
pub struct Messages {
    first: Option<String>,
    count: usize,
}

impl Messages {
    pub fn push(&mut self, message: String) {
        self.first.get_or_insert(message);
        self.count += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    fn abridged(&self) -> Option<String> {
        abridge(self.first.as_ref(), self.count)
    }
}

/// The first of `count` messages, with the number of the others.
fn abridge(first: Option<&String>, count: usize) -> Option<String> {
    let first = first?;
    Some(if count == 1 { first.clone() } else { format!("{first} (and {} more)", count - 1) })
}

impl PodTally {
    pub fn expect_containers(&mut self, policy: &Policy) {
        if let Spec::Rightsizing(spec) = &policy.spec {
            self.unseen_containers = spec.containers.iter().map(|bounds| bounds.name.clone()).collect();
        }
    }

    pub fn add_managed(&mut self, key: &ObjectKey, pod: &Pod) {
        self.managed += 1;
        if self.listed.len() < MOST_LISTED_PODS {
            self.listed.push(key.to_string());
        }
        self.unseen_containers.retain(|name| pod.containers.iter().all(|container| container.name != *name));
    }

    /// Notes each container that the spec has bounds for and no managed pod has, since its name may be misspelt.
    pub fn note_unknown_containers(&mut self) {
        if self.managed > 0 {
            let names = self.unseen_containers.iter();
            self.notes.extend(names.map(|name| format!("no selected pod has a container {name}")));
        }
    }

    pub fn add_absences(&mut self, policy: &Policy, absent: &Absent) {
        for (key, absence) in absent.iter().filter(|(_, absence)| absence.policy == policy.key) {
            match &absence.trouble {
                Some(trouble) => self.problems.push(format!("{key} {trouble}")),
                None => self.waits.push(format!("{key} is being created again")),
            }
        }
    }

    pub fn add_rollbacks(
        &mut self,
        policy: &Policy,
        holds: impl Iterator<Item = Harm>,
        outstanding: &OutstandingRollbacks,
    ) {
        self.harms = holds.filter(|harm| harm.blame.policy == policy.key).collect();
        self.harms.sort_by_key(|harm| std::cmp::Reverse(harm.at));
        // A PodResourcePolicy's own record repeats that of the workload.
        self.harms.dedup_by(|a, b| a.pod == b.pod);
        for (key, rollback) in outstanding.iter().filter(|(_, rollback)| rollback.policy == policy.key) {
            match &rollback.delay {
                Delay::Waiting(cause) => {
                    self.waits.push(format!("{key} is not back at its last good size yet: {cause}"))
                }
                Delay::Failing(cause) => self.problems.push(format!("{key} cannot be put back: {cause}")),
            }
        }
    }

    /// The harm that this very revision has done, which stops its rollout.
    pub fn harm_of_revision(&self, policy: &Policy) -> Option<String> {
        self.harms.iter().find(|harm| harm.blame.revision == policy.revision).map(Harm::cause)
    }

    /// A report with the phase, the message and the counts.
    pub fn report(&self, policy: &Policy) -> Report {
        let mut report = self.headline(policy);
        if report.phase != Phase::Error
            && self.harms.is_empty()
            && let Some(notes) = abridge(self.notes.first(), self.notes.len())
        {
            report.message = format!("{}; {notes}", report.message);
        }
        let counted = Report { matched: self.managed, pending: self.pending, due: self.due, ..report };
        self.over(policy, counted)
    }

    /// Puts the policy's rollbacks ahead of what the report says otherwise.
    pub fn over(&self, policy: &Policy, report: Report) -> Report {
        let harms: Vec<String> = self.harms.iter().map(Harm::to_string).collect();
        let other_problems = self.problems.abridged();
        let Some(harms) = abridge(harms.first(), harms.len()).filter(|_| !reverts(policy)) else {
            return match other_problems {
                Some(message) => Report { phase: Phase::Error, message, ..report },
                None => report,
            };
        };
        let is_error = other_problems.is_some() || matches!(policy.spec, Spec::PodResources(_));
        let message = match other_problems.or_else(|| self.waits.abridged()) {
            Some(more) => format!("{harms}; {more}"),
            None => harms,
        };
        let harm = self.harm_of_revision(policy).unwrap_or_default();
        Report { phase: if is_error { Phase::Error } else { Phase::RolledBack }, message, harm, ..report }
    }

    fn headline(&self, policy: &Policy) -> Report {
        if let Some(problems) = self.problems.abridged() {
            return Report::plain(Phase::Error, problems);
        }
        match &policy.spec {
            Spec::Rightsizing(spec) if !spec.resizes() => self.headline_without_resizes(spec.mode),
            _ if is_dry_run(policy) => {
                let message = format!("dry run: {} do not have their size", self.pending_share());
                Report::plain(Phase::Active, self.with_waits(message))
            }
            _ => self.headline_with_resizes(),
        }
    }

    fn headline_without_resizes(&self, mode: Mode) -> Report {
        let pods = self.pod_count();
        if mode == Mode::Recommend {
            Report::plain(Phase::Active, format!("advising on {pods}, and changing none"))
        } else if self.pending == 0 {
            Report::plain(Phase::Active, format!("sizing new pods; it selects {pods} now"))
        } else {
            Report::plain(Phase::Pending, self.waits.abridged().unwrap_or_default())
        }
    }

    fn headline_with_resizes(&self) -> Report {
        if self.pending > 0 && self.frozen == self.pending {
            Report::plain(Phase::Frozen, self.waits.abridged().unwrap_or_default())
        } else if self.pending > 0 {
            Report::plain(Phase::Pending, self.with_waits(format!("resizing {}", self.pending_share())))
        } else if let Some(waits) = self.waits.abridged() {
            Report::plain(Phase::Pending, waits)
        } else if self.awaiting_trial > 0 {
            let message = format!("following {}, with {} to be lowered in turn", self.pod_count(), self.awaiting_trial);
            Report::plain(Phase::Reconciled, message)
        } else if self.managed == 0 {
            Report::plain(Phase::Reconciled, "no pod is selected")
        } else {
            Report::plain(Phase::Reconciled, format!("Successfully reconciled {}", self.pod_count()))
        }
    }

    fn with_waits(&self, message: String) -> String {
        match self.waits.abridged() {
            Some(waits) => format!("{message}; {waits}"),
            None => message,
        }
    }

    fn pending_share(&self) -> String {
        format!("{} of {} pods", self.pending, self.managed)
    }

    fn pod_count(&self) -> String {
        match self.managed {
            1 => "1 pod".into(),
            count => format!("{count} pods"),
        }
    }
}
