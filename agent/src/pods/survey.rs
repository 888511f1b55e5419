//! A snapshot of the cluster, with all that the plan for a pod depends on.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::MutexGuard;
use shipshape_core::{
    calendar::Closure,
    object::ObjectKey,
    pods::{self, Manner, Nodes, Plan, Pod, Siblings, Surroundings, Wanted},
};

use super::census::{Replicas, counter_for, replicas_key};
use crate::{advice_cache::AdviceByWorkload, cluster::Contents};

/// A survey holds the lock of the pod cache, so the pods cannot change while it lives.
pub struct Survey<'a> {
    pub now: Timestamp,
    pub pods: MutexGuard<'a, Contents<Pod>>,
    pub nodes: Nodes,
    pub(super) minor_version: u32,
    pub(super) has_webhook: bool,
    pub(super) closure: Option<Closure>,
    /// The advice under a policy that is being planned, which then takes the place of the hub's own.
    pub(super) draft_advice: Option<Arc<AdviceByWorkload>>,
    pub(super) replicas: Arc<Replicas>,
}

impl Survey<'_> {
    pub fn with_draft_advice(self, advice: Arc<AdviceByWorkload>) -> Self {
        Self { draft_advice: Some(advice), ..self }
    }

    /// The pods of `pod`'s workload as they are now, with that one among them if it is still there.
    pub fn replicas(&self, namespace: &str, pod: &Pod) -> Siblings {
        self.replicas.get(&replicas_key(namespace, pod)).copied().unwrap_or_default()
    }

    /// How many pods `pod`'s workload has that are not terminating.
    pub fn live_replicas(&self, namespace: &str, pod: &Pod) -> usize {
        let siblings = self.replicas(namespace, pod);
        siblings.ready + siblings.unready
    }

    /// The other pods of the workload of a pod that has not finished.
    pub fn siblings(&self, namespace: &str, pod: &Pod) -> Siblings {
        let mut others = self.replicas(namespace, pod);
        let own = counter_for(&mut others, pod);
        *own = own.saturating_sub(1);
        others
    }

    pub fn plan(&self, wanted: &Wanted, manner: &Manner, key: &ObjectKey, pod: &Pod) -> Plan {
        self.around(key, |surroundings| pods::plan_towards(wanted, manner, pod, surroundings))
    }

    /// Calls `plan` with the surroundings of the pod that has this key.
    pub fn around(&self, key: &ObjectKey, plan: impl FnOnce(&Surroundings) -> Plan) -> Plan {
        plan(&Surroundings {
            now: self.now,
            minor_version: self.minor_version,
            has_webhook: self.has_webhook,
            closure: self.closure.as_ref(),
            nodes: &self.nodes,
            siblings: &|pod| self.siblings(&key.namespace, pod),
        })
    }
}
