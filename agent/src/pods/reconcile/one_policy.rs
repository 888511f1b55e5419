//! One policy's part of a pass. It counts the policy's pods, and then advances those that do not have their size.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use jiff::SignedDuration;
use shipshape_core::{
    object::ObjectKey,
    pods::{Blocker, Change, Plan, Pod, Purpose, Wait},
    reach::Scope,
};
use shipshape_crds::Spec;

use super::{Admission, PassInputs, PassOutcome, Reconciler};
use crate::{
    pods::{
        attempts::{Delay, DueStep},
        autoscalers::edits_autoscalers,
        claims::Claim,
        error::NotReady,
        reach::{AdvicePolicy, changes_pods, follows_advice, is_dry_run},
        status::{HarmSearch, PolicyStatus},
        survey::Survey,
        tally::PodTally,
        trials::Candidate,
        troubles::StarvedPod,
    },
    policy::Policy,
};

/// A new leader records again what the webhook did within this time, in case the last leader had not.
const RECORD_ADMISSIONS_FOR: SignedDuration = SignedDuration::from_hours(24);
/// Each takes a write to the journal, during which no harm is looked for.
const MOST_ADMISSIONS_A_PASS: usize = 100;

struct PolicyPass<'a> {
    policy: &'a Arc<Policy>,
    mark: String,
    inputs: &'a PassInputs<'a>,
    outcome: &'a mut PassOutcome,
    tally: PodTally,
    harm: HarmSearch,
    pending: Vec<PendingPod>,
    /// For each workload, whether a budget that allows no disruption covers one of its pods.
    strict_budgets: HashMap<ObjectKey, bool>,
    /// The live pods of each workload that a HorizontalPodAutoscaler may scale.
    autoscaled: BTreeMap<ObjectKey, Vec<ObjectKey>>,
}

/// A pod that does not have its size. Its plan is made again when its turn comes, because a pod that came before it may
/// have taken the last place for a trial.
struct PendingPod {
    key: ObjectKey,
    is_raised: bool,
    is_ready: bool,
}

fn wants_disruption(plan: &Plan) -> bool {
    match plan {
        Plan::Act(step) => step.method.is_disruptive(),
        plan => matches!(plan, Plan::Blocked(Blocker::Guarded { .. })),
    }
}

impl Reconciler {
    pub(super) async fn reconcile(
        &mut self,
        policy: &Arc<Policy>,
        scope: &Scope,
        inputs: &PassInputs<'_>,
        outcome: &mut PassOutcome,
    ) -> Result<(), NotReady> {
        self.statuses.entry(policy.key.clone()).or_insert_with(|| PolicyStatus::resume(policy, &self.sizer.policies));
        let mut pass = PolicyPass {
            policy,
            mark: policy.mark(),
            inputs,
            outcome,
            tally: self.tally_rollbacks(policy, inputs),
            harm: HarmSearch::default(),
            pending: vec![],
            strict_budgets: HashMap::new(),
            autoscaled: BTreeMap::new(),
        };
        pass.tally.add_absences(policy, inputs.absent);
        pass.tally.expect_containers(policy);
        self.for_each_pod(inputs.policies, scope, |this, survey, key, pod| this.count(&mut pass, survey, key, pod))
            .await?;
        pass.tally.note_unknown_containers();
        self.adjust_autoscalers(&mut pass, scope).await?;

        // Raises go first. Then unready pods go before ready ones, because they are of no use as they are.
        let mut pending = std::mem::take(&mut pass.pending);
        pending.sort_by_key(|pending| (!pending.is_raised, pending.is_ready));
        self.for_each(inputs.policies, pending, |this, survey, pending| {
            this.take_turn(&mut pass, survey, &pending.key)
        })
        .await?;
        self.conclude(pass);
        Ok(())
    }

    /// Adds one pod of the policy's scope to the pass.
    fn count(&self, pass: &mut PolicyPass, survey: &Survey, key: &ObjectKey, pod: &Pod) {
        let PolicyPass { policy, inputs, .. } = *pass;
        let mut is_settled = false;
        match self.sizer.claim(policy, inputs.policies, survey, key, pod) {
            None => {}
            // RightsizingPolicies are meant to overlap: a broad one, and narrower ones that go further.
            Some(Claim::LeftTo(prior)) if follows_advice(policy) => {
                pass.tally.notes.insert(format!("some pods are left to {prior}"));
            }
            Some(Claim::LeftTo(prior)) => pass.tally.problems.push(format!("{key} is left to {prior}")),
            Some(Claim::Own { plan, notes, lacks_room }) => {
                self.count_managed(pass, survey, key, pod);
                pass.tally.notes.extend(notes);
                pass.tally.shortage.lacking_room.extend(lacks_room.then(|| pod.uid.clone()));
                if inputs.rollbacks.get(key).is_some_and(|rollback| rollback.is_changing) {
                    pass.tally.pending += 1;
                } else if plan == Plan::Settled {
                    is_settled = true;
                } else if !inputs.absent.contains_key(key) {
                    let is_raised = matches!(&plan, Plan::Act(step) if step.changes.iter().any(Change::raises));
                    pass.pending.push(PendingPod { key: key.clone(), is_raised, is_ready: pod.vitals.ready });
                }
            }
        }
        // This looks beyond the managed pods, because one that was killed may have finished and so not be selected.
        if pod.resized.as_ref().is_some_and(|resized| resized.policy == pass.mark) {
            self.statuses[&policy.key].look_for_harm(policy, key, pod, is_settled, &mut pass.harm);
        }
        if edits_autoscalers(policy)
            && pod.is_live()
            && self.sizer.workloads().has_autoscaler_in(&key.namespace)
            && let Some(workload) = self.sizer.context.workload_key(key, pod)
        {
            pass.autoscaled.entry(workload).or_default().push(key.clone());
        }
    }

    fn count_managed(&self, pass: &mut PolicyPass, survey: &Survey, key: &ObjectKey, pod: &Pod) {
        let policy = pass.policy;
        pass.tally.add_managed(key, pod);
        if self.sizer.is_starting_on_trial(policy, pod) {
            pass.tally.waits.push(format!("{key} has yet to become ready at its new size"));
        }
        if changes_pods(policy)
            && pod.has_controller
            && let Some(workload) = self.sizer.context.workload_key(key, pod)
        {
            let budget = self.sizer.strict_budget(Candidate::new(policy, key, pod, survey));
            *pass.strict_budgets.entry(workload).or_default() |= budget.is_some();
        }
        if !was_sized_at_admission(&pass.mark, pod, survey) {
            return;
        }
        let outcome = &mut *pass.outcome;
        if self.recorded_admissions.contains(&pod.uid) {
            outcome.recorded_admissions.insert(pod.uid.clone());
        } else if outcome.unrecorded_admissions.len() == MOST_ADMISSIONS_A_PASS {
            outcome.is_unsettled = true;
        } else {
            outcome.unrecorded_admissions.push(Admission {
                policy: policy.clone(),
                key: key.clone(),
                pod: pod.clone(),
            });
        }
    }

    async fn adjust_autoscalers(&mut self, pass: &mut PolicyPass<'_>, scope: &Scope) -> Result<(), NotReady> {
        let PolicyPass { policy, inputs, .. } = *pass;
        let Spec::Rightsizing(spec) = &policy.spec else { return Ok(()) };
        if !edits_autoscalers(policy) {
            return Ok(());
        }
        let mut autoscaled = std::mem::take(&mut pass.autoscaled);
        if spec.revert {
            for workload in self.sizer.workloads().with_template(scope) {
                autoscaled.entry(workload).or_default();
            }
        }
        let claimant = AdvicePolicy { policy, spec };
        let mut judged = vec![];
        self.for_each(inputs.policies, Vec::from_iter(autoscaled), |this, survey, (workload, pod_keys)| {
            let replicas = pod_keys.iter().filter_map(|key| survey.pods.objects.get_key_value(key));
            judged.extend(this.sizer.judge_autoscalers(claimant, inputs.policies, &workload, replicas));
        })
        .await?;
        self.with_survey(|this, survey| this.adjustments.reconcile(claimant, judged, survey, &mut pass.tally))
    }

    /// A pod that has changed or gone since it was counted stays pending until the next pass.
    fn take_turn(&mut self, pass: &mut PolicyPass, survey: &Survey, key: &ObjectKey) {
        let PolicyPass { policy, inputs, .. } = *pass;
        let pod = survey.pods.objects.get(key);
        let claim = pod.and_then(|pod| self.sizer.claim(policy, inputs.policies, survey, key, pod));
        let (Some(pod), Some(Claim::Own { plan, .. })) = (pod, claim) else {
            pass.tally.pending += 1;
            return;
        };
        if matches!(plan, Plan::Waiting(Wait::Trial(_))) && !self.statuses[&policy.key].is_in_first_wave(policy, pod) {
            pass.tally.awaiting_trial += 1;
        } else {
            self.advance(pass, survey, key, pod, plan);
        }
    }

    /// Starts the pod's next step if it can start, and otherwise notes what holds the pod up.
    fn advance(&mut self, pass: &mut PolicyPass, survey: &Survey, key: &ObjectKey, pod: &Pod, plan: Plan) {
        let policy = pass.policy;
        let tally = &mut pass.tally;
        pass.outcome.wants_disruption |= wants_disruption(&plan);
        tally.pending += 1;
        if matches!(plan, Plan::Waiting(Wait::Frozen(_))) {
            tally.frozen += 1;
        }
        let is_starved = match &plan {
            Plan::Act(step) => step.purpose == Purpose::Move,
            plan => matches!(plan, Plan::Blocked(Blocker::Starved { .. })),
        };
        let has_step = matches!(plan, Plan::Act(_));
        let is_move = is_starved && has_step;
        let delay = match plan {
            Plan::Settled => return,
            Plan::Waiting(wait) => Delay::Waiting(wait.to_string()),
            // The report starts with the harm, and need not repeat it for each pod.
            Plan::Blocked(Blocker::Harmful(_)) if !tally.harms.is_empty() => return,
            Plan::Blocked(blocker) => Delay::Failing(blocker.to_string()),
            Plan::Act(step) if is_dry_run(policy) => Delay::Waiting(format!("{}: {step}", step.method.as_str())),
            Plan::Act(_) if self.sizer.executor.permits().is_halted() && is_move => {
                Delay::Waiting("the cluster is halted".into())
            }
            Plan::Act(_) if self.sizer.executor.permits().is_halted() => return,
            Plan::Act(step) => {
                self.queue_if_crowded_out(key, &step);
                let Some(delay) = self.try_step(DueStep { policy, key, pod, step: &step }, survey) else {
                    tally.due += 1;
                    return;
                };
                delay
            }
        };
        let delay = match delay {
            Delay::Waiting(cause) | Delay::Failing(cause) if is_move => {
                Delay::Failing(format!("it is starved, and cannot be moved now: {cause}"))
            }
            delay => delay,
        };
        if is_starved && let Delay::Failing(cause) = &delay {
            tally.shortage.starved.extend(self.starved_pod(policy, key, pod, cause));
        }
        let (messages, cause) = match delay {
            Delay::Waiting(cause) => (&mut tally.waits, cause),
            Delay::Failing(cause) => (&mut tally.problems, cause),
        };
        messages.push(format!("{key}: {cause}"));
        // Any other plan tells `explain` its own reason.
        if has_step && !is_dry_run(policy) {
            pass.outcome.delays.insert(key.clone(), cause);
        }
    }

    fn starved_pod(&self, policy: &Arc<Policy>, key: &ObjectKey, pod: &Pod, cause: &str) -> Option<StarvedPod> {
        Some(StarvedPod {
            policy: policy.clone(),
            workload: self.sizer.context.workload_key(key, pod)?,
            message: format!("pod {key}: {cause}"),
            since: self.sizer.starvation.since(pod)?,
        })
    }

    fn conclude(&mut self, PolicyPass { policy, outcome, mut tally, harm, strict_budgets, .. }: PolicyPass) {
        match self.attempts.recovering(&policy.key).min() {
            Some(workload) if tally.waits.is_empty() => tally.waits.push(format!("waiting for {workload}")),
            // A budget seems to allow no disruption while a pod that we removed is missing, so that time is left out.
            Some(_) => {}
            None => self.sizer.note_strict_budgets(strict_budgets),
        }
        self.shortages.insert(policy.key.clone(), std::mem::take(&mut tally.shortage));
        outcome.is_unsettled |= tally.pending > 0 || tally.awaiting_trial > 0;

        let now = self.sizer.context.api.now();
        let has_changed_pod = self.attempts.take_success(&policy.key);
        let Some(status) = self.statuses.get_mut(&policy.key) else { return };
        status.update_pods(&tally, has_changed_pod, now);
        status.update_harm(policy, &tally, harm, now);
        self.sizer.policies.report(policy, status.report(policy, &tally));
    }
}

fn was_sized_at_admission(policy_mark: &str, pod: &Pod, survey: &Survey) -> bool {
    let is_recent = pod.created.is_some_and(|created| survey.now.duration_since(created) < RECORD_ADMISSIONS_FOR);
    is_recent && pod.resized.as_deref().is_some_and(|mark| !mark.admitted.is_empty() && mark.policy == policy_mark)
}
