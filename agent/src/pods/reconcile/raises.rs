//! Starts raises without waiting for a pass, which takes seconds in the largest clusters.
//!
//! Only a resize in place that lowers nothing starts here. Any other step waits for a pass, which first reviews the trials.

use std::{collections::BTreeSet, sync::Arc};

use shipshape_core::{
    object::ObjectKey,
    pods::{Change, Method, Plan, Pod, Purpose, Step},
    reach::Scope,
};

use super::Reconciler;
use crate::{
    cluster::TimeSlice,
    pods::{
        attempts::DueStep,
        claims::Claim,
        reach::{changes_pods, resizes_by_advice},
        survey::Survey,
    },
    policy::Policy,
};

/// The pods that may need a raise.
#[derive(Default)]
pub struct Raises {
    /// Their workload's advice has changed. They go first.
    advised: BTreeSet<ObjectKey>,
    /// A pass has found their raise due while too many others were under way.
    crowded_out: BTreeSet<ObjectKey>,
}

impl Raises {
    fn is_empty(&self) -> bool {
        self.advised.is_empty() && self.crowded_out.is_empty()
    }

    fn pop(&mut self) -> Option<ObjectKey> {
        self.advised.pop_first().or_else(|| self.crowded_out.pop_first())
    }
}

fn is_plain_raise(step: &Step) -> bool {
    let is_in_place = step.method == Method::Resize && step.purpose == Purpose::Size;
    is_in_place && !step.lowers() && step.changes.iter().any(Change::raises)
}

impl Reconciler {
    /// Starts as many raises as there is room for.
    pub async fn start_raises(&mut self, policies: &[Arc<Policy>]) {
        self.queue_advised(policies).await;
        if self.raises.is_empty() {
            return;
        }
        self.attempts.note_ended();
        while self.may_start_raise() {
            if self.with_survey(|this, survey| this.start_some_raises(policies, survey)).is_err() {
                return;
            }
            tokio::task::yield_now().await;
        }
    }

    pub(super) fn queue_if_crowded_out(&mut self, key: &ObjectKey, step: &Step) {
        if is_plain_raise(step) && !self.attempts.has_room_for_raise() {
            self.raises.crowded_out.insert(key.clone());
        }
    }

    async fn queue_advised(&mut self, policies: &[Arc<Policy>]) {
        let sizer = self.sizer.clone();
        let changed = sizer.context.advice.take_changed();
        if changed.is_empty() || !policies.iter().any(|policy| resizes_by_advice(policy)) {
            return;
        }
        let namespaces: BTreeSet<String> = changed.iter().map(|workload| workload.namespace.to_string()).collect();
        let mut slice = TimeSlice::begin();
        for namespace in namespaces {
            let queue_if_advised = |key: &ObjectKey, pod: &Pod| {
                if sizer.context.workload_key(key, pod).is_some_and(|workload| changed.contains(&workload)) {
                    self.raises.advised.insert(key.clone());
                }
            };
            sizer.pods.visit_within(&Scope::Namespace(namespace), queue_if_advised).await;
            slice.yield_if_over().await;
        }
    }

    fn may_start_raise(&self) -> bool {
        !self.raises.is_empty() && self.attempts.has_room_for_raise() && !self.sizer.executor.permits().is_halted()
    }

    /// Works through the queue for one slice of time.
    fn start_some_raises(&mut self, policies: &[Arc<Policy>], survey: &Survey) {
        let acting = policies.iter().filter(|policy| changes_pods(policy));
        let scopes: Vec<_> = acting.filter_map(|policy| Some((policy, self.sizer.scope(policy).ok()?))).collect();
        let slice = TimeSlice::begin();
        while self.may_start_raise()
            && let Some(key) = &self.raises.pop()
        {
            let Some(pod) = survey.pods.objects.get(key).filter(|pod| !self.is_spoken_for(key, pod)) else { continue };
            for &(policy, _) in scopes.iter().filter(|(_, scope)| scope.contains(&key.namespace)) {
                if let Some(Claim::Own { plan: Plan::Act(step), .. }) =
                    self.sizer.claim(policy, policies, survey, key, pod)
                    && is_plain_raise(&step)
                {
                    self.try_step(DueStep { policy, key, pod, step: &step }, survey);
                }
            }
            if slice.is_over() {
                return;
            }
        }
    }

    /// Whether the pod is on its way back to an earlier size, or is being created again.
    fn is_spoken_for(&self, key: &ObjectKey, pod: &Pod) -> bool {
        self.sizer.shows_harm(pod)
            || self.rollbacks.is_busy_with(key, pod)
            || self.sizer.executor.absent_pods().borrow().contains_key(key)
    }
}
