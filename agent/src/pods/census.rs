//! The sums over all pods that the plan for one pod needs. They follow the watch, so a survey costs no look at any pod.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use shipshape_core::{
    object::ObjectKey,
    pods::{Node, Nodes, Occupancy, Pod, Siblings},
};

use crate::cluster::{Contents, Index};

/// The numbers of pods that have not finished. The name in each key is a [`Pod::workload`].
pub type Replicas = HashMap<ObjectKey, Siblings>;

#[derive(Default)]
pub struct Census {
    occupancy: Mutex<Occupancy>,
    /// No pod changes while a survey shares this, so it is never copied.
    replicas: Mutex<Arc<Replicas>>,
}

pub fn replicas_key(namespace: &str, pod: &Pod) -> ObjectKey {
    ObjectKey { namespace: namespace.into(), name: pod.workload.as_str().into() }
}

/// The counter that a pod in this state belongs to.
pub fn counter_for<'a>(siblings: &'a mut Siblings, pod: &Pod) -> &'a mut usize {
    if pod.terminating {
        &mut siblings.terminating
    } else if pod.vitals.ready {
        &mut siblings.ready
    } else {
        &mut siblings.unready
    }
}

impl Census {
    /// The nodes, each with the load of its pods.
    pub fn occupied_nodes(&self, nodes: &Contents<Node>) -> Nodes {
        let by_name = nodes.objects.iter().map(|(key, node)| (key.name.to_string(), node.clone()));
        Nodes::occupied(by_name, &self.occupancy.lock())
    }

    pub fn replicas(&self) -> Arc<Replicas> {
        self.replicas.lock().clone()
    }
}

impl Index<Pod> for Census {
    fn add(&self, key: &ObjectKey, pod: &Pod) {
        self.occupancy.lock().add(pod);
        if !pod.finished {
            let mut replicas = self.replicas.lock();
            let siblings = Arc::make_mut(&mut replicas).entry(replicas_key(&key.namespace, pod)).or_default();
            *counter_for(siblings, pod) += 1;
        }
    }

    fn remove(&self, key: &ObjectKey, pod: &Pod) {
        self.occupancy.lock().remove(pod);
        let workload = replicas_key(&key.namespace, pod);
        let mut shared = self.replicas.lock();
        let replicas = Arc::make_mut(&mut shared);
        let Some(siblings) = replicas.get_mut(&workload).filter(|_| !pod.finished) else { return };
        *counter_for(siblings, pod) -= 1;
        if siblings.ready + siblings.unready + siblings.terminating == 0 {
            replicas.remove(&workload);
        }
    }
}

#[cfg(test)]
mod tests {
    use shipshape_core::object::Object;

    use super::*;
    use crate::policies::testing::pod;

    #[test]
    fn a_workload_counts_its_unfinished_pods_and_is_forgotten_with_the_last() {
        let object = Object(pod("1"));
        let key = object.key();
        let unready = Pod::of(&object);
        let terminating = Pod { terminating: true, ..unready.clone() };
        let finished = Pod { finished: true, ..unready.clone() };
        let census = Census::default();
        for pod in [&unready, &terminating, &finished] {
            census.add(&key, pod);
        }
        census.remove(&key, &finished);
        let siblings = census.replicas()[&replicas_key("team", &unready)];
        assert_eq!((siblings.ready, siblings.unready, siblings.terminating), (0, 1, 1));

        census.remove(&key, &unready);
        census.remove(&key, &terminating);
        assert!(census.replicas().is_empty());
    }
}
