//! Gives pods their original requests back when an HPA would misread the ones that a policy gave them.
//!
//! Every second counts, since the HPA doubles the replicas meanwhile. So this needs neither advice nor a permit, and goes
//! on during a freeze, after an opt-out, and when the policy has been paused or deleted. Only a halt stops it.

use std::sync::Arc;

use shipshape_core::{
    object::ObjectKey,
    pods::{self, Node, Plan, Pod, Step},
};

use super::{
    Sizer,
    attempts::{Attempts, Delay, DueStep},
    change::PlannedChange,
    reach::follows_advice,
    rollbacks::Outstanding,
    survey::Survey,
    trials::blame,
};
use crate::{cluster::Cache, policy::Policy};

/// A pod's way back to a part of its original size.
pub struct GiveBack {
    /// The policy that answers for the pod.
    pub policy: Arc<Policy>,
    pub plan: Plan,
    /// How an HPA misreads the pod.
    reason: String,
}

/// The mark of the policy that last sized the pod. One that was only raised has no mark of a lowering.
pub(super) fn sized_by(pod: &Pod) -> Option<&str> {
    let of_resize = pod.resized.as_ref().map(|resized| resized.policy.as_str());
    of_resize.or(pod.lowered.as_ref().map(|lowered| lowered.policy.as_str()))
}

impl Sizer {
    /// `None` unless the pod must get a part of its size back.
    pub(super) fn plan_give_back(
        &self,
        running: &[Arc<Policy>],
        survey: &Survey,
        key: &ObjectKey,
        pod: &Pod,
    ) -> Option<GiveBack> {
        let workload = self.context.workload_key(key, pod).filter(|_| pod.is_live())?;
        let ruling = self.workloads().ruling(running, key, &workload.name, pod);
        // The pod's size is then someone else's affair.
        if ruling.has_fixed_size || ruling.has_active_vpa {
            return None;
        }
        let (mut wanted, reason) = ruling.autoscalers.give_back(pod)?;
        let guardian = self.guardian_by_mark(sized_by(pod), running, survey, key, pod);
        let policy = guardian.filter(|policy| follows_advice(policy))?;
        if let Some(harm) = self.trials.records.hold(&workload, &blame(&policy), survey.now) {
            wanted = wanted.at_least(&harm.floor_for(pod));
        }
        let manner = self.manner_of_going_back(&policy);
        let plan = match survey.around(key, |surroundings| pods::plan_give_back(&wanted, &manner, pod, surroundings)) {
            Plan::Act(step) => Plan::Act(Step { reason: reason.clone(), ..step }),
            plan => plan,
        };
        Some(GiveBack { policy, plan, reason })
    }

    /// Whether the pod has followed advice, and its namespace has an HPA.
    fn is_advised_near_autoscaler(&self, key: &ObjectKey, pod: &Pod) -> bool {
        pod.original.is_some() && self.workloads().has_autoscaler_in(&key.namespace)
    }

    /// Whether an HPA may yet misread a size that advice has given the pod.
    pub(super) fn may_be_misread(&self, key: &ObjectKey, pod: &Pod) -> bool {
        let is_scaled =
            |workload: ObjectKey| self.workloads().ruling(&[], key, &workload.name, pod).autoscalers.may_misread(pod);
        pod.is_live()
            && self.is_advised_near_autoscaler(key, pod)
            && self.context.workload_key(key, pod).is_none_or(is_scaled)
    }

    pub(super) fn may_have_to_give_back(&self, running: &[Arc<Policy>]) -> bool {
        let departed = self.trials.departed.policies();
        running.iter().chain(&departed).any(|policy| follows_advice(policy)) && self.workloads().check().is_ok()
    }

    /// Starts the change if the pod needs one and it can start. Returns `None` if the pod needs none.
    pub(super) fn give_back(
        self: &Arc<Self>,
        attempts: &mut Attempts,
        nodes: &Arc<Cache<Node>>,
        running: &[Arc<Policy>],
        survey: &Survey,
        key: &ObjectKey,
        pod: &Pod,
    ) -> Option<Outstanding> {
        if !self.is_advised_near_autoscaler(key, pod) {
            return None;
        }
        let GiveBack { policy, plan, reason } = &self.plan_give_back(running, survey, key, pod)?;
        let mut is_changing = false;
        let delay = match plan {
            Plan::Settled => return None,
            Plan::Waiting(wait) => Delay::Waiting(wait.to_string()),
            Plan::Blocked(blocker) => Delay::Failing(format!("{reason}, but {blocker}")),
            Plan::Act(_) if self.executor.permits().is_halted() => Delay::Waiting("the cluster is halted".into()),
            Plan::Act(step) => {
                let due = DueStep { policy, key, pod, step };
                let delay = attempts.try_now(due, survey, || PlannedChange::new(self, nodes, due, survey).start());
                is_changing = !matches!(delay, Some(Delay::Failing(_)));
                delay.unwrap_or_else(|| Delay::Waiting(step.reason.clone()))
            }
        };
        Some(Outstanding { policy: policy.key.clone(), is_changing, delay, starved: None })
    }
}
