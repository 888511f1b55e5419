//! Judges every lowered pod, and brings the records up to date. Neither the hub nor a halt has a say in this.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;
use shipshape_core::{
    object::ObjectKey,
    pods::{Lowered, Node, Pod, Sizes, Stage},
    trial::{DisruptionBudget, Finding, Harm, Symptom, Watch},
};
use shipshape_crds::{PolicyKey, Spec};

use super::{blame, policy_record_key, slots::OnTrial};
use crate::{
    pods::{
        Sizer,
        claims::Claim,
        give_back::sized_by,
        reach::{changes_pods, follows_advice, trial_period},
        survey::Survey,
    },
    policy::Policy,
};

/// What the latest review found.
#[derive(Default)]
pub struct Findings {
    /// By workload.
    pub on_trial: HashMap<ObjectKey, Vec<Arc<OnTrial>>>,
    /// The same pods, by their namespace and each value of their labels. The empty value has all of a namespace's.
    by_label_value: HashMap<ObjectKey, Vec<Arc<OnTrial>>>,
    /// The sizes at which each workload's pods have passed, each with the number of pods.
    pub passed: HashMap<ObjectKey, Vec<(Sizes, usize)>>,
    /// The UIDs of the pods that show harm.
    pub harmed: HashSet<String>,
    /// Some finding could change with time alone.
    is_provisional: bool,
    with_lower_cpu_limit: HashSet<ObjectKey>,
    /// The policies that have a pod to watch.
    guardians: HashSet<PolicyKey>,
    /// When each node that has a lowered pod was last seen to be down.
    nodes_last_down: HashMap<String, Timestamp>,
}

/// Harm that has just been put on record.
pub struct NewHarm {
    pub key: ObjectKey,
    pub uid: String,
    pub harm: Harm,
}

/// A review that is under way. The gate goes by the last one until this is finished.
pub struct Review<'a> {
    sizer: &'a Sizer,
    running: &'a [Arc<Policy>],
    findings: Findings,
    down_before: HashMap<String, Timestamp>,
    /// The reservations that the watch had shown before any pod was judged, so that the findings take their place.
    shown: Vec<String>,
    /// The deleted policies for which no pod has turned up yet that an HPA may misread, by their marks.
    unautoscaled: HashSet<String>,
}

impl<'a> Review<'a> {
    pub fn begin(sizer: &'a Sizer, running: &'a [Arc<Policy>], survey: &Survey) -> Self {
        let mut departed = sizer.trials.departed.policies();
        // While the autoscalers are not known, any of these policies may have such a pod.
        departed.retain(|policy| follows_advice(policy) && sizer.workloads().check().is_ok());
        Self {
            sizer,
            running,
            findings: Findings::default(),
            down_before: sizer.trials.findings.lock().nodes_last_down.clone(),
            shown: sizer.trials.slots.shown(&survey.pods),
            unautoscaled: departed.iter().map(|policy| policy.mark()).collect(),
        }
    }

    pub fn add(&mut self, survey: &Survey, key: &ObjectKey, pod: &Pod) -> Option<NewHarm> {
        if let Some(mark) = sized_by(pod)
            && self.unautoscaled.contains(mark)
            && self.sizer.may_be_misread(key, pod)
        {
            self.unautoscaled.remove(mark);
        }
        let lowered = pod.lowered.as_deref()?;
        let policy = &self.sizer.guardian(self.running, survey, key, pod)?;
        let workload = ObjectKey { namespace: key.namespace.clone(), name: lowered.workload.as_str().into() };
        let is_node_down = !pod.node.is_empty() && survey.nodes.get(&pod.node).is_none_or(Node::is_down);
        let last_down = if is_node_down { Some(survey.now) } else { self.down_before.get(&pod.node).copied() };
        self.findings.nodes_last_down.extend(last_down.map(|last_down| (pod.node.clone(), last_down)));
        self.findings.is_provisional |= is_node_down;
        self.sizer.review_pod(&LoweredPod { key, pod, lowered, workload, policy }, survey, &mut self.findings)
    }

    /// Returns false if some finding could change with time alone.
    pub fn finish(self) -> bool {
        let Self { sizer, mut findings, shown, unautoscaled, .. } = self;
        sizer.note_trials_under_way(&findings);
        sizer.forget_departed(std::mem::take(&mut findings.guardians), &unautoscaled);
        sizer.trials.slots.release(&shown);
        let watched = std::mem::take(&mut findings.with_lower_cpu_limit);
        sizer.context.throttling.closely_watched.send_if_modified(|current| {
            let is_changed = *current != watched;
            *current = watched;
            is_changed
        });
        let is_final = !findings.is_provisional;
        *sizer.trials.findings.lock() = findings;
        is_final
    }
}

/// A lowered pod, with the policy that answers for it.
struct LoweredPod<'a> {
    key: &'a ObjectKey,
    pod: &'a Pod,
    lowered: &'a Lowered,
    workload: ObjectKey,
    policy: &'a Policy,
}

impl Findings {
    /// The pods on trial that the budget may cover. One may come twice.
    pub fn on_trial_near(&self, namespace: &str, budget: &DisruptionBudget) -> &[Arc<OnTrial>] {
        let key = ObjectKey { namespace: namespace.into(), name: budget.required_value().unwrap_or_default().into() };
        self.by_label_value.get(&key).map_or(&[], Vec::as_slice)
    }

    fn add_on_trial(&mut self, pod: Arc<OnTrial>) {
        for value in pod.labels.iter().map(|(_, value)| value).chain([""]) {
            let key = ObjectKey { namespace: pod.key.namespace.clone(), name: value.into() };
            self.by_label_value.entry(key).or_default().push(pod.clone());
        }
        self.on_trial.entry(pod.workload.clone()).or_default().push(pod);
    }

    fn add_passed(&mut self, workload: &ObjectKey, size: Sizes) {
        let sizes = self.passed.entry(workload.clone()).or_default();
        match sizes.iter_mut().find(|(passed, _)| *passed == size) {
            Some((_, count)) => *count += 1,
            None => sizes.push((size, 1)),
        }
    }
}

impl Sizer {
    /// The policy that lowered the pod, whatever its mode is now. If that has been deleted, one that has taken the pod
    /// over comes first.
    pub(in crate::pods) fn guardian(
        &self,
        running: &[Arc<Policy>],
        survey: &Survey,
        key: &ObjectKey,
        pod: &Pod,
    ) -> Option<Arc<Policy>> {
        let lowered = pod.lowered.as_deref()?;
        self.guardian_by_mark(Some(lowered.policy.as_str()), running, survey, key, pod)
    }

    /// The same for a pod whose annotations say that the policy with this mark has sized it, if they name one.
    pub(in crate::pods) fn guardian_by_mark(
        &self,
        mark: Option<&str>,
        running: &[Arc<Policy>],
        survey: &Survey,
        key: &ObjectKey,
        pod: &Pod,
    ) -> Option<Arc<Policy>> {
        // Anyone who may edit a pod can write the annotation, so it gives no policy a pod that is out of its reach.
        let reaches = |policy: &Policy| self.context.reaches(policy, &key.namespace);
        let has_sized = |policy: &Policy| mark.is_some_and(|mark| policy.mark() == mark) && reaches(policy);
        let governs = |policy: &Arc<Policy>| {
            changes_pods(policy)
                && reaches(policy)
                && self.scope(policy).is_ok()
                && matches!(self.claim(policy, running, survey, key, pod), Some(Claim::Own { .. }))
        };
        let own = running.iter().find(|policy| has_sized(policy));
        let among_running = own.or_else(|| running.iter().find(|policy| governs(policy))).cloned();
        among_running.or_else(|| self.trials.departed.policies().into_iter().find(|policy| has_sized(policy)))
    }

    fn review_pod(&self, subject: &LoweredPod, survey: &Survey, findings: &mut Findings) -> Option<NewHarm> {
        let LoweredPod { key, pod, lowered, workload, policy } = subject;
        let trial_period = trial_period(policy);
        let watch = Watch {
            pod,
            lowered,
            throttling: &self.context.throttling.of(key),
            node_last_down: findings.nodes_last_down.get(&pod.node).copied(),
            trial_period,
            now: survey.now,
        };
        let finding = watch.finding();
        if finding != Finding::Nothing && !pod.finished && watch.has_lower_cpu_limit() {
            findings.with_lower_cpu_limit.insert((*key).clone());
        }
        if finding != Finding::Nothing && !findings.guardians.contains(&policy.key) {
            findings.guardians.insert(policy.key.clone());
        }
        let has_trial = lowered.stage == Stage::Trial && !trial_period.is_zero();
        match finding {
            Finding::Nothing => {}
            Finding::Unproven => {
                findings.is_provisional = true;
                if has_trial {
                    findings.add_on_trial(OnTrial::new(key, pod, workload));
                }
            }
            Finding::Passed => {
                findings.add_passed(workload, pod.sizes());
                let records = &self.trials.records;
                if has_trial && pod.has_controller && records.read(workload, |record| record.is_news(pod, lowered)) {
                    records.change(workload, |record| record.note_pass(pod, lowered));
                }
            }
            Finding::Harmed { symptom, last_good } => {
                findings.harmed.insert(pod.uid.clone());
                return self.note_harm(subject, symptom, &last_good, survey.now);
            }
        }
        None
    }

    fn note_harm(&self, subject: &LoweredPod, symptom: Symptom, last_good: &Sizes, now: Timestamp) -> Option<NewHarm> {
        let LoweredPod { key, pod, lowered, workload, policy } = subject;
        let records = &self.trials.records;
        let blame = blame(policy);
        if records.read(workload, |record| record.accounts_for(pod, lowered, &blame, now)) {
            return None;
        }
        let note_in = |record_key: &ObjectKey| {
            records.change(record_key, |record| {
                record.note_harm(key.to_string(), pod, symptom, last_good.clone(), blame.clone(), now);
            });
        };
        note_in(workload);
        if matches!(policy.spec, Spec::PodResources(_)) {
            note_in(&policy_record_key(&policy.key));
        }
        let harm = records.hold(workload, &blame, now)?;
        Some(NewHarm { key: (*key).clone(), uid: pod.uid.clone(), harm })
    }

    fn forget_departed(&self, mut needed: HashSet<PolicyKey>, unautoscaled: &HashSet<String>) {
        let now = self.context.api.now();
        let departed = &self.trials.departed;
        for (_, harm) in self.trials.records.holds(now) {
            if departed.since(&harm.blame.policy).is_some_and(|since| harm.at >= since) {
                needed.insert(harm.blame.policy);
            }
        }
        let mut autoscaled = departed.policies();
        autoscaled.retain(|policy| follows_advice(policy) && !unautoscaled.contains(&policy.mark()));
        departed.keep_only(&needed, &autoscaled.iter().map(|policy| policy.key.clone()).collect(), now);
    }

    /// Tells the webhooks which workloads have a pod on trial.
    fn note_trials_under_way(&self, findings: &Findings) {
        let records = &self.trials.records;
        let under_way: HashSet<&ObjectKey> = findings.on_trial.keys().collect();
        for workload in records.find(|workload, record| record.has_trial && !under_way.contains(workload)) {
            records.change(&workload, |record| record.has_trial = false);
        }
        for workload in under_way {
            if !records.read(workload, |record| record.has_trial) {
                records.change(workload, |record| record.has_trial = true);
            }
        }
    }

    /// Lifts the stop on each PodResourcePolicy that has gone, or that now names another size.
    pub(in crate::pods) fn lift_stops(&self, running: &[Arc<Policy>]) {
        let Some(existing) = self.policies.ids() else { return };
        let is_over = |harm: &Harm| match running.iter().find(|policy| policy.key == harm.blame.policy) {
            Some(policy) => !harm.binds(&blame(policy)),
            None => {
                let came_since = self.trials.departed.since(&harm.blame.policy).is_some_and(|since| harm.at >= since);
                !came_since && existing.iter().all(|id| id.key != harm.blame.policy)
            }
        };
        let records = &self.trials.records;
        let lifted =
            records.find(|_, record| record.harm.as_ref().is_some_and(|harm| harm.until.is_none() && is_over(harm)));
        for key in lifted {
            records.change(&key, |record| record.lift_hold(self.context.api.now()));
        }
    }

    pub(in crate::pods) async fn forget_old_records(&self) {
        let mut with_pods = HashSet::new();
        self.pods.visit(|key, pod| with_pods.extend(self.context.workload_key(key, pod))).await;
        let now = self.context.api.now();
        let records = &self.trials.records;
        for workload in records.find(|workload, record| !with_pods.contains(workload) && record.is_obsolete(now)) {
            records.remove(&workload);
        }
    }

    /// Whether the pod was created with an untried size, and has yet to become ready with it.
    pub(in crate::pods) fn is_starting_on_trial(&self, policy: &Policy, pod: &Pod) -> bool {
        let is_on_trial =
            pod.lowered.as_ref().is_some_and(|lowered| lowered.stage == Stage::Trial && lowered.is_from_creation());
        is_on_trial && pod.started && !pod.vitals.ready && !trial_period(policy).is_zero()
    }

    pub(in crate::pods) fn shows_harm(&self, pod: &Pod) -> bool {
        self.trials.findings.lock().harmed.contains(&pod.uid)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shipshape_core::object::Object;

    use super::*;

    #[test]
    fn a_budget_finds_each_pod_on_trial_that_it_covers_in_its_own_namespace() {
        let mut findings = Findings::default();
        for (namespace, app) in [("team", "web"), ("team", "db"), ("other", "web")] {
            let uid = format!("{namespace}/{app}");
            let pod = Object(json!({"metadata": {"namespace": namespace, "uid": uid, "labels": {"app": app}}}));
            findings.add_on_trial(OnTrial::new(&pod.key(), &Pod::of(&pod), &pod.key()));
        }
        let table = [
            (json!({"matchLabels": {"app": "web"}}), vec!["team/web"]),
            (json!({"matchExpressions": [{"key": "app", "operator": "Exists"}]}), vec!["team/web", "team/db"]),
            (json!({}), vec!["team/web", "team/db"]),
        ];
        for (selector, expected) in table {
            let budget = DisruptionBudget::of(&Object(json!({"spec": {"selector": selector}})));
            let found: Vec<&str> = findings.on_trial_near("team", &budget).iter().map(|pod| &*pod.uid).collect();
            assert_eq!(found, expected, "{selector}");
        }
    }
}
