//! The facts of each workload, from which the hub makes its advice. The inventory and `plan` share them.

use std::{collections::BTreeMap, sync::Arc};

use shipshape_core::{
    object::ObjectKey,
    pods::{Load, Nodes, Pod, Throttling},
    reach::Scope,
    rightsizing::{Brief, Workload},
};

use crate::{
    cluster::Contents,
    pods::{AdvicePolicy, Sizer},
    policy::Policy,
};

#[derive(Clone, Copy)]
struct Replica<'a> {
    key: &'a ObjectKey,
    pod: &'a Pod,
}

/// The workloads within a scope, including those that have no pod.
#[derive(Default)]
pub struct Replicas {
    /// The keys of each workload's pods. The name in a workload's key is its `Kind/name`.
    pub by_workload: BTreeMap<ObjectKey, Vec<ObjectKey>>,
    /// Some pod is left out, because its workload has yet to be looked up.
    pub is_partial: bool,
}

impl Sizer {
    pub async fn group_by_workload(&self, scope: &Scope) -> Replicas {
        let mut replicas = Replicas::default();
        let add = |key: &ObjectKey, pod: &Pod| match self.context.workload_key(key, pod) {
            Some(workload) => replicas.by_workload.entry(workload).or_default().push(key.clone()),
            None => replicas.is_partial = true,
        };
        self.pods.visit_within(scope, add).await;
        for workload in self.workloads().with_template(scope) {
            replicas.by_workload.entry(workload).or_default();
        }
        replicas
    }

    /// Forgets the capacities that have been reported for nodes which have gone.
    pub fn forget_gone_nodes(&self, nodes: &Nodes) {
        self.workloads().capacities.lock().forget_gone(nodes);
    }

    /// Describes a workload by its newest live pod, or by its template if it has no pod. `None` if it has neither any more.
    ///
    /// The caller has the pod cache locked, so nothing that this reads may be locked by someone who waits for the pods.
    pub fn describe(
        &self,
        workload: &ObjectKey,
        pod_keys: &[ObjectKey],
        pods: &Contents<Pod>,
        nodes: &Nodes,
        running: &[Arc<Policy>],
    ) -> Option<Workload> {
        let describer = Describer { sizer: self, nodes, running };
        let replicas: Vec<_> =
            pod_keys.iter().filter_map(|key| Some(Replica { key, pod: pods.objects.get(key)? })).collect();
        if let Some(&model) = replicas.iter().max_by_key(|replica| (replica.pod.is_live(), replica.pod.created)) {
            return Some(describer.describe(workload, model, &replicas));
        }
        let template = self.workloads().template(workload)?;
        let nameless = ObjectKey { namespace: workload.namespace.clone(), name: "".into() };
        Some(describer.describe(workload, Replica { key: &nameless, pod: &template }, &[]))
    }
}

struct Describer<'a> {
    sizer: &'a Sizer,
    nodes: &'a Nodes,
    running: &'a [Arc<Policy>],
}

impl Describer<'_> {
    fn describe(&self, workload: &ObjectKey, model: Replica, replicas: &[Replica]) -> Workload {
        let workloads = self.sizer.workloads();
        let ruling = workloads.ruling(self.running, model.key, &workload.name, model.pod);
        let governing = ruling.governing.map(|AdvicePolicy { policy, spec }| {
            let brief = Brief::of(policy.key.path(), policy.version.clone(), spec);
            (brief, spec)
        });
        let pods: Vec<&Pod> = replicas.iter().map(|replica| replica.pod).collect();
        let mut facts = Workload::of(model.pod, &pods, governing, &ruling.holds, self.sizer.context.api.now());
        let spec = ruling.governing.map(|governing| governing.spec);
        facts.add_autoscalers(&ruling.autoscalers, model.pod, spec, &ruling.holds);
        let throttled = self.throttled_containers(replicas);
        let last_good = self.sizer.last_good(workload, model.pod).unwrap_or_default();
        for container in &mut facts.containers {
            container.is_injected = workloads.template_lacks(workload, &container.name);
            container.is_throttled = throttled.contains(&container.name);
            container.last_good = last_good.get(&container.name).cloned().unwrap_or_default();
        }
        facts.labels = workloads.labels(workload, model.pod);
        facts.created = workloads.created(workload).or_else(|| pods.iter().filter_map(|pod| pod.created).min());
        facts.limits = workloads.namespace_limits(&workload.namespace, model.pod);
        facts.scale = workloads.scale(workload);
        facts.reservations = workloads.reservations(workload, model.pod, &pods, &facts.limits);
        facts.node_capacity = largest(pods.iter().filter_map(|pod| self.capacity_of(&pod.node)));
        facts
    }

    fn capacity_of(&self, node: &str) -> Option<Load> {
        let exact = self.nodes.capacity_of(node)?;
        Some(self.sizer.workloads().capacities.lock().steadied(node, exact))
    }

    /// The names of the containers that are throttled at their author's limit in some pod.
    fn throttled_containers(&self, replicas: &[Replica]) -> Vec<String> {
        let mut names = vec![];
        for Replica { key, pod } in replicas.iter().filter(|replica| replica.pod.is_live()) {
            let measurements = self.sizer.context.throttling.of(key);
            let marked = measurements.into_iter().filter(Throttling::is_marked).map(|marked| marked.container);
            names.extend(marked.filter(|name| has_authors_cpu_limit(pod, name)));
        }
        names
    }
}

fn has_authors_cpu_limit(pod: &Pod, container: &str) -> bool {
    !pod.sizes().has_lower_cpu_limit(container, &pod.original_sizes())
}

/// This is one node's capacity, since the CPU of one and the memory of another would make a node that does not exist.
/// Memory decides, because a pod that lacks it is killed.
fn largest(capacities: impl Iterator<Item = Load>) -> Option<Load> {
    capacities.max_by_key(|capacity| (capacity.memory, capacity.cpu))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shipshape_core::object::Object;
    use shipshape_crds::marks;

    use super::*;

    #[test]
    fn a_limit_that_a_policy_has_lowered_is_not_the_authors() {
        let original = json!({"version": 1, "containers": {"app": {"limits": {"cpu": "500m"}}}});
        for (limit, is_authors) in [("100m", false), ("500m", true), ("1", true)] {
            let pod = Pod::of(&Object(json!({
                "metadata": {"annotations": {marks::ORIGINAL: original.to_string()}},
                "spec": {"containers": [{"name": "app", "resources": {"limits": {"cpu": limit}}}]},
            })));
            assert_eq!(has_authors_cpu_limit(&pod, "app"), is_authors, "{limit}");
        }
    }

    #[test]
    fn the_largest_capacity_is_that_of_one_node() {
        let roomy = Load { cpu: 2, memory: 16 };
        assert_eq!(largest([Load { cpu: 8, memory: 4 }, roomy].into_iter()), Some(roomy));
    }
}
