//! A cluster's nodes with what their pods request, which says where a pod could go.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shipshape_crds::selector::Labels;

use super::{
    Load, Node, Occupancy, Pod,
    load::total,
    view::{ContainerSpec, PodSpec, ResourceGroup, Taint},
};

/// What an agent reports of a node. The hub stores this as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeFacts {
    pub allocatable: Load,
    pub requested: Load,
    /// The part of `requested` that a new node of the same kind would start with: DaemonSets' pods and static pods.
    pub resident: Load,
    pub labels: Labels,
    pub taints: Vec<Taint>,
}

/// A node, with the sum of its pods' requests.
#[derive(Debug)]
struct LoadedNode {
    node: Node,
    requested: Load,
    resident: Load,
}

impl LoadedNode {
    fn free(&self) -> Load {
        self.node.allocatable.less(self.requested)
    }

    fn facts(&self) -> NodeFacts {
        NodeFacts {
            allocatable: self.node.allocatable,
            requested: self.requested,
            resident: self.resident,
            labels: Labels::clone(&self.node.labels),
            taints: self.node.taints.to_vec(),
        }
    }
}

impl From<NodeFacts> for LoadedNode {
    fn from(facts: NodeFacts) -> Self {
        // The hub resizes nothing, so it is not told what the kubelet can do.
        let node = Node {
            allocatable: facts.allocatable,
            kubelet_minor: None,
            is_windows: false,
            labels: Arc::new(facts.labels),
            taints: facts.taints.into(),
        };
        Self { node, requested: facts.requested, resident: facts.resident }
    }
}

/// A pod for which the scheduler has found no node.
#[derive(Debug)]
struct UnschedulablePod {
    load: Load,
    /// Such as `0/2 nodes are available: 1 Insufficient cpu, 1 Too many pods.` The scheduler gives its reasons only as
    /// text.
    message: Box<str>,
}

impl UnschedulablePod {
    /// Something that this pod lacks, and that a pod with `spec` holds.
    fn lacks_what_is_held_by(&self, spec: PodSpec) -> Option<&str> {
        if let Some(resource) =
            self.insufficient_resources().find(|name| total(spec, ResourceGroup::Requests, name) > 0)
        {
            Some(resource)
        } else if self.message.contains("Too many pods") {
            Some("a pod's slot")
        } else if self.message.contains("free ports") && spec.containers().any(ContainerSpec::has_host_port) {
            Some("a host port")
        } else {
            None
        }
    }

    fn insufficient_resources(&self) -> impl Iterator<Item = &str> {
        let words = self.message.split("Insufficient ").skip(1).filter_map(|rest| rest.split([' ', ',']).next());
        words.map(|word| word.trim_end_matches('.'))
    }
}

#[derive(Debug, Default)]
pub struct Nodes {
    by_name: BTreeMap<String, LoadedNode>,
    unschedulable: Vec<UnschedulablePod>,
}

impl FromIterator<(String, NodeFacts)> for Nodes {
    fn from_iter<T: IntoIterator<Item = (String, NodeFacts)>>(nodes: T) -> Self {
        let by_name = nodes.into_iter().map(|(name, facts)| (name, facts.into())).collect();
        Self { by_name, unschedulable: vec![] }
    }
}

impl Nodes {
    pub fn new<'a>(nodes: impl Iterator<Item = (String, Node)>, pods: impl Iterator<Item = &'a Pod>) -> Self {
        let mut occupancy = Occupancy::default();
        for pod in pods {
            occupancy.add(pod);
        }
        Self::occupied(nodes, &occupancy)
    }

    pub fn occupied(nodes: impl Iterator<Item = (String, Node)>, occupancy: &Occupancy) -> Self {
        let loaded = nodes.map(|(name, node)| {
            let requested = occupancy.requested_on(&name);
            let resident = occupancy.resident_on(&name);
            (name, LoadedNode { node, requested, resident })
        });
        let unschedulable =
            occupancy.unschedulable().map(|(load, message)| UnschedulablePod { load, message: message.into() });
        Self { by_name: loaded.collect(), unschedulable: unschedulable.collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&Node> {
        self.by_name.get(name).map(|loaded| &loaded.node)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    pub fn facts(&self) -> impl Iterator<Item = (&str, NodeFacts)> {
        self.by_name.iter().map(|(name, loaded)| (name.as_str(), loaded.facts()))
    }

    pub fn free_on(&self, name: &str) -> Option<Load> {
        self.by_name.get(name).map(LoadedNode::free)
    }

    /// The most that one pod could request on a new node of this node's kind.
    pub fn capacity_of(&self, name: &str) -> Option<Load> {
        self.by_name.get(name).map(|loaded| loaded.node.allocatable.less(loaded.resident))
    }

    /// What the node would have free if `pod` were gone.
    pub fn room_on(&self, name: &str, pod: &Pod) -> Option<Load> {
        let loaded = self.by_name.get(name)?;
        let freed = if pod.node == name { pod.load } else { Load::default() };
        Some(loaded.node.allocatable.less(loaded.requested.less(freed)))
    }

    /// A node that is eligible and has room for `load`. It is the first by name, so that the answer seldom changes.
    pub fn that_would_take(&self, placement: &Value, load: Load) -> Option<&str> {
        let placement = PodSpec::new(placement);
        let mut with_room = self.by_name.iter().filter(|(_, loaded)| load.fits_in(loaded.free()));
        let (name, _) = with_room.find(|(name, loaded)| loaded.node.is_eligible(name, placement))?;
        Some(name)
    }

    /// A node other than the pod's own that is eligible and has room for `load`.
    pub fn another_that_would_take(&self, pod: &Pod, load: Load) -> Option<&str> {
        let placement: Value =
            pod.placement.as_deref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let placement = PodSpec::new(&placement);
        let others = self.by_name.iter().filter(|(name, _)| **name != pod.node);
        let mut with_room = others.filter(|(_, loaded)| load.fits_in(loaded.free()));
        let (name, _) = with_room.find(|(name, loaded)| loaded.node.is_eligible(name, placement))?;
        Some(name)
    }

    /// The names of the nodes on which a pod may run, whatever its size.
    pub fn eligible_for(&self, placement: &Value) -> Vec<&str> {
        self.eligible(PodSpec::new(placement)).collect()
    }

    pub(super) fn eligible(&self, placement: PodSpec) -> impl Iterator<Item = &str> {
        let eligible = self.by_name.iter().filter(move |(name, loaded)| loaded.node.is_eligible(name, placement));
        eligible.map(|(name, _)| name.as_str())
    }

    /// Whether some node is large enough for `load`. If no node is known, the answer is yes.
    pub(super) fn could_hold(&self, load: Load) -> bool {
        self.is_empty() || self.by_name.values().any(|loaded| load.fits_in(loaded.node.allocatable))
    }

    /// Whether some node would take a pod with `spec` once `old` has gone. If no node is known, the answer is yes.
    pub fn have_room(&self, spec: &Value, old: &Pod) -> bool {
        let spec = PodSpec::new(spec);
        let load = Load::requested_by(spec);
        let fits_on = |name| self.room_on(name, old).is_some_and(|room| load.fits_in(room));
        // Fargate makes a node to fit each new pod.
        self.is_empty()
            || old.is_on_fargate()
            || self.by_name.iter().any(|(name, loaded)| loaded.node.is_eligible(name, spec) && fits_on(name))
    }

    /// What `pod` holds, if an unschedulable pod lacks that and could take the place that `pod` would leave.
    pub fn is_contested(&self, spec: &Value, pod: &Pod) -> Option<String> {
        let room = self.room_on(&pod.node, pod)?;
        let mut rivals = self.unschedulable.iter().filter(|rival| rival.load.fits_in(room));
        rivals.find_map(|rival| rival.lacks_what_is_held_by(PodSpec::new(spec))).map(String::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{object::Object, yaml};

    #[test]
    fn a_place_is_contested_only_by_a_pod_that_lacks_what_it_holds_and_would_fit() {
        let spec = yaml::<Value>("{nodeName: a, containers: [{resources: {requests: {a.b/gpu: 1}}}]}");
        let own = Pod::of(&Object(serde_json::json!({"spec": spec})));
        let table = [
            (1, "1 Insufficient cpu, 1 Insufficient a.b/gpu. preemption", Some("a.b/gpu")),
            (1, "1 Too many pods.", Some("a pod's slot")),
            (5, "1 Too many pods.", None),
            (1, "1 Insufficient memory, 1 node(s) had no free ports.", None),
        ];
        for (cpu, cause, expected) in table {
            let rival = Pod::of(&yaml(&format!(
                "{{spec: {{containers: [{{resources: {{requests: {{cpu: {cpu}}}}}}}]}},
                  status: {{conditions: [{{status: 'False', reason: Unschedulable, message: '{cause}'}}]}}}}"
            )));
            let node = ("a".into(), Node::of(&yaml("status: {allocatable: {cpu: 4}}")));
            let nodes = Nodes::new([node].into_iter(), [&own, &rival].into_iter());
            assert_eq!(nodes.is_contested(&spec, &own).as_deref(), expected, "{cause}");
        }
    }

    #[test]
    fn a_pod_can_move_only_to_another_node_and_a_capacity_leaves_out_daemon_sets() {
        let node = |name: &str| (name.to_owned(), Node::of(&yaml("status: {allocatable: {cpu: 4}}")));
        let pod = |node: &str, kind: &str| {
            Pod::of(&yaml(&format!(
                "{{metadata: {{ownerReferences: [{{kind: {kind}, name: w, controller: true}}]}},
                  spec: {{nodeName: {node}, containers: [{{resources: {{requests: {{cpu: 1}}}}}}]}}}}"
            )))
        };
        let pods = [pod("a", "StatefulSet"), pod("b", "DaemonSet"), pod("b", "Job")];
        let nodes = Nodes::new([node("a"), node("b")].into_iter(), pods.iter());
        let millicores = |cpu| Load { cpu, memory: 0 };

        assert_eq!(nodes.another_that_would_take(&pods[0], millicores(2000)), Some("b"));
        assert_eq!(nodes.another_that_would_take(&pods[0], millicores(2001)), None);
        assert_eq!(nodes.capacity_of("b"), Some(millicores(3000)));
    }

    #[test]
    fn a_new_pod_on_fargate_needs_no_room_on_the_nodes_that_there_are() {
        let taint = "{key: eks.amazonaws.com/compute-type, value: fargate, effect: NoSchedule}";
        let node = Node::of(&yaml(&format!("{{spec: {{taints: [{taint}]}}, status: {{allocatable: {{cpu: 2}}}}}}")));
        let nodes = Nodes::new([("a".into(), node)].into_iter(), [].into_iter());
        let larger = yaml("containers: [{resources: {requests: {cpu: 4}}}]");
        for (labels, has_room) in [("{eks.amazonaws.com/fargate-profile: shop}", true), ("{}", false)] {
            let old = Pod::of(&yaml(&format!("{{metadata: {{labels: {labels}}}, spec: {{nodeName: a}}}}")));
            assert_eq!(nodes.have_room(&larger, &old), has_room, "{labels}");
        }
    }

    #[test]
    fn a_numeric_toleration_holds_for_the_taints_beyond_its_value() {
        let node = Node::of(&yaml("spec: {taints: [{key: sla, value: '950', effect: NoSchedule}]}"));
        let table = [("Gt", "900", true), ("Gt", "950", false), ("Lt", "1000", true), ("Lt", "high", false)];
        for (operator, value, expected) in table {
            let spec = yaml(&format!("tolerations: [{{key: sla, operator: {operator}, value: '{value}'}}]"));
            assert_eq!(node.could_run("a", &spec), expected, "{operator} {value}");
        }
    }

    #[test]
    fn a_node_must_be_eligible_and_have_room_net_of_the_old_pod() {
        let node = |name: &str, taints: &str| {
            let text = format!(
                "{{metadata: {{labels: {{size: '4', zone: {name}}}}}, spec: {{taints: [{taints}]}}, status: {{allocatable: {{cpu: 4}}}}}}"
            );
            (name.to_owned(), Node::of(&yaml(&text)))
        };
        let spec = |cpu: u32, more: &str| {
            yaml::<Value>(&format!("{{containers: [{{resources: {{requests: {{cpu: {cpu}}}}}}}], {more}}}"))
        };
        let pods = [1, 2].map(|cpu| Pod::of(&Object(serde_json::json!({"spec": spec(cpu, "nodeName: a")}))));
        let nodes =
            Nodes::new([node("a", ""), node("b", "{key: gpu, value: x, effect: NoSchedule}")].into_iter(), pods.iter());
        let affinity = |term| {
            format!(
                "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{term}]}}}}}}"
            )
        };
        let table = [
            (2, "", true),
            (3, "", false),
            (3, "tolerations: [{key: gpu, value: x}]", true),
            (3, "tolerations: [{key: gpu, value: y}]", false),
            (3, "tolerations: [{operator: Exists}], nodeSelector: {zone: a}", false),
            (3, "nodeName: b", true),
            (1, &affinity("{matchExpressions: [{key: size, operator: Gt, values: ['3']}]}"), true),
            (1, &affinity("{matchFields: [{key: metadata.name, operator: NotIn, values: [a]}]}"), false),
        ];
        for (cpu, more, fits) in table {
            assert_eq!(nodes.have_room(&spec(cpu, more), &pods[0]), fits, "{cpu} {more}");
        }
    }
}
