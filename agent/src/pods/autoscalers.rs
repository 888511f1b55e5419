//! Gives HorizontalPodAutoscalers `averageValue` targets under a policy with `adjustAutoscalers`, and puts them back.
//!
//! No pod waits for this module. A utilisation target holds its pods' CPU for as long as the watch shows it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;
use shipshape_core::{
    object::ObjectKey,
    pods::{Node, Pod},
    rightsizing::{Autoscaler, Edit, Hold, Verdict},
};
use shipshape_crds::Spec;
use tokio::time::Instant;

use super::{
    Sizer,
    attempts::Action,
    reach::{AdvicePolicy, advice_policies},
    survey::Survey,
    tally::PodTally,
};
use crate::{
    cluster::Cache,
    executor::{NotDone, Retarget},
    policy::Policy,
};

const MOST_UNDER_WAY: usize = 16;
const RETRY_AFTER: Duration = Duration::from_secs(15);

pub fn edits_autoscalers(policy: &Policy) -> bool {
    matches!(&policy.spec, Spec::Rightsizing(spec) if spec.revert || spec.adjusts_autoscalers())
}

/// What a policy makes of one HPA.
pub struct Judged {
    key: ObjectKey,
    /// The `Kind/name` of the workload that it scales.
    workload: String,
    autoscaler: Arc<Autoscaler>,
    verdict: Verdict,
}

/// The edits that are under way, or have failed. Dropping one calls it off.
pub struct Adjustments {
    sizer: Arc<Sizer>,
    nodes: Arc<Cache<Node>>,
    by_autoscaler: HashMap<ObjectKey, Attempt>,
}

struct Attempt {
    policy: Arc<Policy>,
    under_way: Option<Action>,
    not_before: Instant,
    failure: Option<String>,
}

impl Attempt {
    fn is_ready(&self) -> bool {
        self.under_way.is_none() && self.not_before <= Instant::now()
    }

    /// The reconciler makes a pass every few seconds and whenever an HPA changes, so nothing needs to wake it.
    fn note_end(&mut self) {
        let Some(acted) = self.under_way.as_mut().and_then(FutureExt::now_or_never) else { return };
        self.under_way = None;
        self.failure = acted.as_ref().err().and_then(NotDone::cause).map(String::from);
        if self.failure.is_some() {
            self.not_before = Instant::now() + RETRY_AFTER;
        }
    }
}

impl Adjustments {
    pub fn new(sizer: Arc<Sizer>, nodes: Arc<Cache<Node>>) -> Self {
        Self { sizer, nodes, by_autoscaler: HashMap::new() }
    }

    /// Calls off the edits of policies that have changed or gone, and notes those that have ended.
    pub fn review(&mut self, policies: &[Arc<Policy>]) {
        self.by_autoscaler.retain(|_, attempt| policies.iter().any(|policy| Arc::ptr_eq(policy, &attempt.policy)));
        self.by_autoscaler.values_mut().for_each(Attempt::note_end);
    }

    /// Starts the policy's edits that can start, and adds the state of its HPAs to the tally.
    pub fn reconcile(&mut self, claimant: AdvicePolicy, judged: Vec<Judged>, survey: &Survey, tally: &mut PodTally) {
        let AdvicePolicy { policy, spec } = claimant;
        let due: HashSet<&ObjectKey> =
            judged.iter().filter(|one| matches!(one.verdict, Verdict::Edit(_))).map(|one| &one.key).collect();
        self.by_autoscaler.retain(|key, attempt| !Arc::ptr_eq(&attempt.policy, policy) || due.contains(key));
        let mut under_way = self.by_autoscaler.values().filter(|attempt| attempt.under_way.is_some()).count();

        for Judged { key, workload, autoscaler, verdict } in judged {
            let name = format!("HorizontalPodAutoscaler {key}");
            match verdict {
                Verdict::Settled => {}
                Verdict::Leave(obstacle) => {
                    tally.notes.insert(format!("{name} is left as it is: {obstacle}"));
                }
                // Its author's right to patch HPAs is checked only if the field is set.
                _ if !spec.adjust_autoscalers => {
                    tally.notes.insert(format!("{name} gets its original target back only with adjustAutoscalers"));
                }
                Verdict::AwaitPods => tally.waits.push(format!("{name} waits for its pods to get their CPU back")),
                Verdict::Edit(edit) => {
                    if let Some(cause) = self.sizer.why_stopped(survey) {
                        self.by_autoscaler.remove(&key);
                        tally.waits.push(format!("{name} is not changed yet: {cause}"));
                        continue;
                    }
                    let attempt = self.by_autoscaler.get(&key);
                    match attempt.and_then(|attempt| attempt.failure.as_ref()) {
                        Some(cause) => tally.problems.push(format!("{name} cannot be changed: {cause}")),
                        None => tally.waits.push(format!("{name} is being changed")),
                    }
                    if under_way < MOST_UNDER_WAY && attempt.is_none_or(Attempt::is_ready) {
                        self.start(policy, key, workload, autoscaler, edit);
                        under_way += 1;
                    }
                }
            }
        }
    }

    /// The failure of an earlier try stays on show until this one has ended.
    fn start(
        &mut self,
        policy: &Arc<Policy>,
        key: ObjectKey,
        workload: String,
        autoscaler: Arc<Autoscaler>,
        edit: Edit,
    ) {
        let failure = self.by_autoscaler.remove(&key).and_then(|earlier| earlier.failure);
        let planned = PlannedEdit {
            sizer: self.sizer.clone(),
            nodes: self.nodes.clone(),
            policy: policy.clone(),
            key: key.clone(),
            workload,
            autoscaler,
            edit,
        };
        let under_way = Some(planned.start());
        let attempt = Attempt { policy: policy.clone(), under_way, not_before: Instant::now(), failure };
        self.by_autoscaler.insert(key, attempt);
    }
}

/// An edit, with the means to judge it afresh while it waits for its turn.
struct PlannedEdit {
    sizer: Arc<Sizer>,
    nodes: Arc<Cache<Node>>,
    policy: Arc<Policy>,
    key: ObjectKey,
    workload: String,
    autoscaler: Arc<Autoscaler>,
    edit: Edit,
}

impl PlannedEdit {
    fn start(self) -> Action {
        let executor = self.sizer.executor.clone();
        executor.spawn(|cancel| async move {
            let retarget = Retarget {
                policy: &self.policy,
                key: &self.key,
                workload: &self.workload,
                autoscaler: &self.autoscaler,
                edit: &self.edit,
                inputs: &self.sizer.context.resize_inputs(&self.policy),
                is_due: &|| self.current().as_ref() == Some(&self.edit),
            };
            self.sizer.executor.execute(&retarget, &cancel).await
        })
    }

    /// The edit that the HPA needs, going by what the watches have delivered by now.
    fn current(&self) -> Option<Edit> {
        let Self { sizer, policy, key, .. } = self;
        let running = sizer.policies.running().borrow().clone();
        let claimant = advice_policies(&running).find(|candidate| Arc::ptr_eq(candidate.policy, policy))?;
        sizer.scope(policy).ok()?;
        let survey = sizer.survey(&self.nodes).ok()?;
        if sizer.why_stopped(&survey).is_some() {
            return None;
        }
        let workload = ObjectKey { namespace: key.namespace.clone(), name: self.workload.as_str().into() };
        let neighbours = survey.pods.in_namespace(&key.namespace);
        let replicas = neighbours.filter(|(_, pod)| sizer.context.owners.is_of(&key.namespace, pod, &self.workload));
        let judged = sizer.judge_autoscalers(claimant, &running, &workload, replicas);
        match judged.into_iter().find(|one| one.key == *key && one.autoscaler == self.autoscaler)?.verdict {
            Verdict::Edit(edit) => Some(edit),
            _ => None,
        }
    }
}

impl Sizer {
    fn why_stopped(&self, survey: &Survey) -> Option<String> {
        if self.executor.permits().is_halted() {
            return Some("the cluster is halted".into());
        }
        survey.closure.as_ref().map(ToString::to_string)
    }

    /// Judges the HPAs of a workload, if the policy governs it. A revert also reaches a workload that has no live pod.
    pub(super) fn judge_autoscalers<'a>(
        &self,
        claimant: AdvicePolicy,
        running: &[Arc<Policy>],
        workload: &ObjectKey,
        replicas: impl Iterator<Item = (&'a ObjectKey, &'a Pod)>,
    ) -> Vec<Judged> {
        let live: Vec<_> = replicas.filter(|(_, pod)| pod.is_live()).collect();
        if live.is_empty()
            && claimant.spec.revert
            && let Some(template) = self.workloads().template(workload)
        {
            let nameless = ObjectKey { namespace: workload.namespace.clone(), name: "".into() };
            return self.judge_workload(claimant, running, workload, &[(&nameless, &template)]);
        }
        self.judge_workload(claimant, running, workload, &live)
    }

    fn judge_workload(
        &self,
        AdvicePolicy { policy, spec }: AdvicePolicy,
        running: &[Arc<Policy>],
        workload: &ObjectKey,
        replicas: &[(&ObjectKey, &Pod)],
    ) -> Vec<Judged> {
        let Some(&(key, newest)) = replicas.iter().max_by_key(|(_, pod)| pod.created) else { return vec![] };
        let ruling = self.workloads().ruling(running, key, &workload.name, newest);
        let is_governed = ruling.governing.is_some_and(|governing| Arc::ptr_eq(governing.policy, policy));
        let is_left_alone = !spec.revert && !ruling.holds.iter().all(Hold::is_by_utilization);
        if !is_governed || is_left_alone {
            return vec![];
        }

        let advice = self.context.advice.fresh(&workload.namespace, &workload.name);
        let is_worthwhile = advice.is_some_and(|advice| {
            advice.is_worth_adjusting && advice.brief.as_ref().is_some_and(|brief| brief.version == policy.version)
        });
        let pods: Vec<&Pod> = replicas.iter().map(|(_, pod)| *pod).collect();
        let judge = |autoscaler: &Arc<Autoscaler>| Judged {
            key: ObjectKey { namespace: workload.namespace.clone(), name: autoscaler.name.as_str().into() },
            workload: workload.name.to_string(),
            autoscaler: autoscaler.clone(),
            verdict: if spec.revert { autoscaler.restore(&pods) } else { autoscaler.adjust(&pods, is_worthwhile) },
        };
        ruling.autoscalers.own().iter().map(judge).collect()
    }
}
