//! What planning needs to know besides the pod and its size: the state of the cluster, and what the policy allows.

use std::time::Duration;

use jiff::Timestamp;
use shipshape_crds::{
    Share,
    pod_resources::{PodResourceSpec, UpdateMode},
};

use crate::{
    calendar::Closure,
    pods::{Nodes, Pod, view::PodSpec},
};

/// The other pods of a pod's workload, apart from those that have finished.
#[derive(Clone, Copy, Debug, Default)]
pub struct Siblings {
    pub ready: usize,
    pub unready: usize,
    pub terminating: usize,
}

#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub now: Timestamp,
    /// The API server's minor version, such as 34.
    pub minor_version: u32,
    pub has_webhook: bool,
    /// The freeze that is in force. While there is one, pods only grow.
    pub closure: Option<&'a Closure>,
    pub nodes: &'a Nodes,
    pub siblings: &'a dyn Fn(&Pod) -> Siblings,
}

impl Nodes {
    /// The minor version that decides how a pod can be resized: the API server's, or its kubelet's if that is older.
    pub fn minor_version_for(&self, pod: &Pod, api_server: u32) -> u32 {
        let kubelet = self.get(&pod.node).and_then(|node| node.kubelet_minor);
        kubelet.map_or(api_server, |kubelet| kubelet.min(api_server))
    }

    /// Whether the pod waits for a node because it is larger than each one on which it may run.
    pub fn is_oversized(&self, pod: &Pod) -> bool {
        if pod.unschedulable.is_none() {
            return false;
        }
        let placement = pod.placement.as_deref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let mut eligible = self.eligible(PodSpec::new(&placement)).peekable();
        let could_hold = |name: &str| self.capacity_of(name).is_some_and(|capacity| pod.load.fits_in(capacity));
        eligible.peek().is_some() && !eligible.any(could_hold)
    }

    /// Why the pod's node can resize no pod in place, if it cannot.
    pub fn why_no_resize(&self, pod: &Pod) -> Option<&'static str> {
        if pod.is_on_fargate() {
            return Some("Fargate fixes a pod's capacity when the pod is created");
        }
        let node = self.get(&pod.node)?;
        if node.is_windows {
            Some("a Windows node cannot resize a pod in place")
        } else if node.is_virtual() {
            Some("a virtual node cannot resize a pod in place")
        } else if node.kubelet_minor.is_some_and(|minor| minor < 33) {
            Some("resizing in place needs Kubernetes 1.33, and its node's kubelet is older")
        } else {
            None
        }
    }
}

/// How far a policy may go to give a pod its size.
#[derive(Clone, Copy, Debug)]
pub struct Manner {
    pub tolerance: Share,
    pub retry_for: Duration,
    pub update_mode: UpdateMode,
    pub allow_data_loss: bool,
    pub allow_last_replica: bool,
    /// Whatever the mode, the policy may remove a pod that keeps dying under a memory limit which cannot be raised in
    /// place.
    pub rescues: bool,
}

impl Manner {
    pub fn of(spec: &PodResourceSpec) -> Self {
        Self {
            tolerance: spec.tolerance.unwrap_or_default(),
            retry_for: spec.retry_for(),
            update_mode: spec.update_mode,
            allow_data_loss: spec.allow_data_loss,
            allow_last_replica: spec.allow_last_replica,
            rescues: false,
        }
    }

    pub fn in_place() -> Self {
        Self {
            tolerance: Share::default(),
            retry_for: PodResourceSpec::DEFAULT_RETRY,
            update_mode: UpdateMode::InPlaceOnly,
            allow_data_loss: false,
            allow_last_replica: false,
            rescues: false,
        }
    }
}
