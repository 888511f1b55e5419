//! Lets a pod be lowered only when it is its turn for a trial. Raises do not wait.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use compact_str::CompactString;
use shipshape_core::{
    object::ObjectKey,
    pods::{Blocker, Change, Lowered, Method, Plan, Pod, Purpose, Stage, Step, TrialWait, Wait, Wanted},
    trial::{self, Allowance, DisruptionBudget, Peers},
};

use super::{budget_kind, slots::OnTrial};
use crate::{
    cluster::{IndexedCache, NotReady, WatchFailed},
    pods::{
        Sizer,
        reach::{is_dry_run, reverts, trial_period},
        survey::Survey,
    },
    policy::Policy,
};

/// A pod that a policy may want to lower.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub policy: &'a Policy,
    pub key: &'a ObjectKey,
    pub pod: &'a Pod,
    /// A pod that is too large for every node serves nobody, and has no good size to go back to.
    is_at_risk: bool,
}

impl<'a> Candidate<'a> {
    pub fn new(policy: &'a Policy, key: &'a ObjectKey, pod: &'a Pod, survey: &Survey) -> Self {
        Self { policy, key, pod, is_at_risk: !survey.nodes.is_oversized(pod) }
    }

    fn needs_trial(&self) -> bool {
        self.is_at_risk && !trial_period(self.policy).is_zero()
    }
}

impl Sizer {
    pub(in crate::pods) fn budgets(&self) -> &IndexedCache<DisruptionBudget> {
        let term = |budget: &DisruptionBudget| CompactString::from(budget.required_value().unwrap_or_default());
        let watch =
            || IndexedCache::new(&self.watches, &budget_kind(), DisruptionBudget::of, term, self.changed.clone());
        self.trials.budgets.get_or_init(watch)
    }

    /// Shows `read` the budgets that cover the pod.
    fn with_budgets<T>(
        &self,
        Candidate { key, pod, .. }: Candidate,
        read: impl FnOnce(&[&DisruptionBudget]) -> T,
    ) -> T {
        let label_values = pod.labels.iter().map(|(_, value)| CompactString::from(value));
        self.budgets().search(&key.namespace, label_values, |mut budgets| {
            budgets.retain(|budget| budget.covers(&pod.labels));
            read(&budgets)
        })
    }

    /// The name of a budget that covers the pod and allows no disruption, so that none of its limits may fall.
    pub(in crate::pods) fn strict_budget(&self, candidate: Candidate) -> Option<String> {
        if !candidate.needs_trial() {
            return None;
        }
        self.with_budgets(candidate, |covering| {
            covering.iter().find(|budget| budget.allows_none()).map(|budget| budget.name().to_owned())
        })
    }

    /// Tells the webhooks, which have no watch of budgets, for each workload whether its limits must stay.
    pub(in crate::pods) fn note_strict_budgets(&self, by_workload: HashMap<ObjectKey, bool>) {
        let records = &self.trials.records;
        for (workload, is_strict) in by_workload {
            if records.is_loaded() && records.read(&workload, |record| record.keeps_limits != is_strict) {
                records.change(&workload, |record| record.keeps_limits = is_strict);
            }
        }
    }

    /// Returns `plan`, unless that would lower the pod out of turn. `plan_for` plans for a part of the size.
    pub(in crate::pods) fn in_turn(
        &self,
        candidate: Candidate,
        survey: &Survey,
        plan: Plan,
        plan_for: impl Fn(&Wanted) -> Plan,
    ) -> Plan {
        let Plan::Act(step) = &plan else { return plan };
        let is_only_shown = candidate.policy.is_draft() || is_dry_run(candidate.policy);
        if !step.lowers() || !candidate.is_at_risk || is_only_shown {
            return plan;
        }
        match self.obstacle_to_trial(candidate, step, survey) {
            Some(obstacle) => raises_or(obstacle, plan_for(&step.wanted.raising_only(candidate.pod))),
            None => plan,
        }
    }

    fn obstacle_to_trial(&self, candidate: Candidate, step: &Step, survey: &Survey) -> Option<Plan> {
        let waiting = |wait| Some(Plan::Waiting(Wait::Trial(wait)));
        let workload = self.context.workload_key(candidate.key, candidate.pod);
        let workload = match (self.check_trial_inputs(candidate), workload) {
            (Ok(()), Some(workload)) => workload,
            (Err(NotReady::Failed(cause)), _) => return Some(Plan::Blocked(Blocker::NoTrial(cause))),
            _ => return waiting(TrialWait::Starting),
        };
        if !candidate.needs_trial() {
            return None;
        }
        match self.allowance(candidate, &workload, step, survey) {
            Allowance::Any => None,
            Allowance::Wait(wait) => waiting(wait),
            Allowance::RequestsOnly(budget) => {
                let keeps_limits = step.changes.iter().all(|change| change.is_request() || change.raises());
                (!keeps_limits).then_some(Plan::Blocked(Blocker::StrictBudget(budget)))
            }
        }
    }

    fn check_trial_inputs(&self, candidate: Candidate) -> Result<(), NotReady<String>> {
        self.trials.records.check()?;
        match self.budgets().read().check_current::<WatchFailed>("PodDisruptionBudgets") {
            _ if !candidate.needs_trial() => Ok(()),
            Ok(()) => Ok(()),
            Err(NotReady::TooSoon) => Err(NotReady::TooSoon),
            Err(NotReady::Failed(error)) => Err(error.to_string().into()),
        }
    }

    fn allowance(&self, candidate: Candidate, workload: &ObjectKey, step: &Step, survey: &Survey) -> Allowance {
        let Candidate { key, pod, .. } = candidate;
        let findings = self.trials.findings.lock();
        let shown = findings.on_trial.get(workload).map_or(&[][..], Vec::as_slice);
        // New limits come in a step of their own, which belongs to the same trial.
        if shown.iter().any(|other| other.uid == pod.uid) && !step.changes.iter().all(Change::adds_limit) {
            return Allowance::Wait(TrialWait::OwnTrial);
        }
        let reserved = self.trials.slots.in_namespace(&key.namespace);
        let count_others = |on_trial: &mut dyn Iterator<Item = &Arc<OnTrial>>| {
            let uids: HashSet<&str> = on_trial.map(|other| other.uid.as_str()).filter(|uid| *uid != pod.uid).collect();
            uids.len()
        };

        let wanted = step.wanted.applied_to(pod);
        let passed = findings.passed.get(workload).into_iter().flatten();
        let peers = Peers {
            siblings: survey.siblings(&key.namespace, pod),
            on_trial: count_others(&mut shown.iter().chain(&reserved).filter(|other| other.workload == *workload)),
            passed: passed.filter(|(size, _)| !wanted.is_below(size)).map(|(_, count)| count).sum(),
        };
        let on_trial_under = |budget: &DisruptionBudget| {
            let on_trial = findings.on_trial_near(&key.namespace, budget).iter().chain(&reserved);
            count_others(&mut on_trial.filter(|other| budget.covers(&other.labels)))
        };
        self.with_budgets(candidate, |covering| trial::allowance(pod.vitals.ready, peers, covering, on_trial_under))
    }

    /// The annotation that the pod must get before this step, if it needs one.
    pub(in crate::pods) fn mark_for(&self, candidate: Candidate, step: &Step, survey: &Survey) -> Option<Lowered> {
        let Candidate { policy, key, pod, .. } = candidate;
        let workload = self.context.workload_key(key, pod).map(|workload| workload.name.to_string());
        let earlier = pod.lowered.as_deref();
        let workload = workload.or(earlier.map(|earlier| earlier.workload.clone()))?;
        let mark = |stage| Lowered::new(pod, policy.mark(), workload, stage, survey.now);
        if step.purpose == Purpose::Rollback && step.method != Method::RollBack {
            let mut lowered = mark(Stage::RolledBack);
            lowered.last_good = lowered.original.clone();
            return Some(lowered);
        }
        if !step.lowers() || !candidate.is_at_risk || reverts(policy) {
            return None;
        }
        let mut lowered = mark(Stage::Trial);
        lowered.before = step.vitals_after(pod);
        for throttling in self.context.throttling.of(key) {
            lowered.throttled_percent.insert(throttling.container.clone(), throttling.percent());
        }
        let continues_trial = step.changes.iter().all(Change::adds_limit);
        if let Some(earlier) = earlier.filter(|earlier| continues_trial && earlier.stage == Stage::Trial) {
            lowered.last_good = lowered.last_good.at_least(&earlier.last_good);
        }
        Some(lowered)
    }
}

/// The raises go ahead if they can be made in place. No pod is removed for only a part of its size.
pub(in crate::pods) fn raises_or(obstacle: Plan, raises: Plan) -> Plan {
    match raises {
        Plan::Act(step) if !step.method.removes_pod() && !step.lowers() => Plan::Act(step),
        _ => obstacle,
    }
}
