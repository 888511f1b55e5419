//! What a cluster's pods ask of its nodes. It follows each pod's changes, so that reading it takes no look at any pod.

use std::collections::{BTreeMap, HashMap};

use super::{Load, Pod};

#[derive(Debug, Default, PartialEq)]
pub struct Occupancy {
    by_node: HashMap<String, Occupants>,
    /// Each with the number of pods that are alike in this.
    unschedulable: BTreeMap<Unschedulable, usize>,
}

#[derive(Debug, Default, PartialEq)]
struct Occupants {
    pods: usize,
    requested: Sum,
    resident: Sum,
}

/// A sum of loads that cannot saturate, so that taking a load out again leaves the right sum.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Sum {
    cpu: i128,
    memory: i128,
}

impl Sum {
    fn add(&mut self, load: Load, times: i128) {
        self.cpu += times * i128::from(load.cpu);
        self.memory += times * i128::from(load.memory);
    }

    fn load(self) -> Load {
        Load { cpu: self.cpu.try_into().unwrap_or(u64::MAX), memory: self.memory.try_into().unwrap_or(u64::MAX) }
    }
}

impl Occupants {
    fn add(&mut self, pod: &Pod, times: i128) {
        self.requested.add(pod.load, times);
        if pod.is_static || pod.workload_kind() == "DaemonSet" {
            self.resident.add(pod.load, times);
        }
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Unschedulable {
    cpu: u64,
    memory: u64,
    message: Box<str>,
}

impl Unschedulable {
    fn of(pod: &Pod) -> Option<Self> {
        Some(Self { cpu: pod.load.cpu, memory: pod.load.memory, message: pod.unschedulable.clone()? })
    }
}

impl Occupancy {
    pub fn add(&mut self, pod: &Pod) {
        if pod.finished {
            return;
        }
        let occupants = self.by_node.entry(pod.node.clone()).or_default();
        occupants.pods += 1;
        occupants.add(pod, 1);
        if let Some(unschedulable) = Unschedulable::of(pod) {
            *self.unschedulable.entry(unschedulable).or_default() += 1;
        }
    }

    /// `pod` must be as it was when it was added.
    pub fn remove(&mut self, pod: &Pod) {
        let Some(occupants) = self.by_node.get_mut(&pod.node).filter(|_| !pod.finished) else { return };
        occupants.pods -= 1;
        occupants.add(pod, -1);
        if occupants.pods == 0 {
            self.by_node.remove(&pod.node);
        }
        if let Some(unschedulable) = Unschedulable::of(pod)
            && let Some(count) = self.unschedulable.remove(&unschedulable)
            && count > 1
        {
            self.unschedulable.insert(unschedulable, count - 1);
        }
    }

    pub(super) fn requested_on(&self, node: &str) -> Load {
        self.by_node.get(node).map(|occupants| occupants.requested.load()).unwrap_or_default()
    }

    /// What the node's static pods and the pods of DaemonSets request.
    pub(super) fn resident_on(&self, node: &str) -> Load {
        self.by_node.get(node).map(|occupants| occupants.resident.load()).unwrap_or_default()
    }

    /// The load of each pod that has found no node, with the scheduler's message. Pods that are alike come once.
    pub(super) fn unschedulable(&self) -> impl Iterator<Item = (Load, &str)> {
        self.unschedulable.keys().map(|pod| (Load { cpu: pod.cpu, memory: pod.memory }, &*pod.message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    fn pod(node: &str, cpu: u64) -> Pod {
        Pod { node: node.into(), load: Load { cpu, memory: 0 }, ..Pod::of(&yaml("{}")) }
    }

    #[test]
    fn a_pod_that_is_removed_leaves_no_trace_however_large_it_was() {
        let staying = pod("a", 100);
        let waiting = Pod { unschedulable: Some("1 Too many pods.".into()), ..pod("", 5) };
        let finished = Pod { finished: true, ..pod("a", 7) };
        let leaving = [pod("a", u64::MAX), Pod { is_static: true, ..pod("b", 1) }, waiting.clone(), finished];
        let mut expected = Occupancy::default();
        let mut occupancy = Occupancy::default();
        for pod in [&staying, &waiting] {
            expected.add(pod);
            occupancy.add(pod);
        }
        for pod in &leaving {
            occupancy.add(pod);
        }
        assert_eq!(occupancy.requested_on("a").cpu, u64::MAX);

        for pod in &leaving {
            occupancy.remove(pod);
        }
        assert_eq!(occupancy, expected);
        assert_eq!(occupancy.requested_on("a").cpu, 100);
    }
}
