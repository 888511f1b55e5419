//! The pods that the cluster has, or had lately, each with its workload and the containers that count.

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use shipshape_core::{
    object::ObjectKey,
    pods::{Pod, Role},
};
use tokio::time::Instant;

use super::{
    Context, own_node,
    prometheus::Witnesses,
    run::{Run, is_owned_by_job},
    warm_up::WarmUps,
};
use crate::cluster::Cache;

/// Prometheus is read a little late, and later still after an outage.
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);
/// A pod that lives for less is seldom scraped at all.
const REFRESH_EVERY: Duration = Duration::from_secs(10);

pub(super) struct KnownPods<'a> {
    context: &'a Context,
    pods: &'a Cache<Pod>,
    pub by_key: Mutex<HashMap<ObjectKey, KnownPod>>,
    pub warm_ups: WarmUps,
}

pub(super) struct KnownPod {
    /// `Kind/name`.
    pub workload: String,
    /// Native sidecars are among them. Other init containers end before the pod's work begins.
    pub containers: Vec<String>,
    pub runs: Vec<Run>,
    /// A Job owns the pod, which may have ended before the agent saw any run.
    pub is_job: bool,
    uid: String,
    seen: Instant,
}

impl KnownPod {
    pub fn new(pod: &Pod, workload: String, unix_seconds: i64) -> Self {
        let lasting = pod.containers.iter().filter(|container| container.role != Role::Init);
        let mut containers: Vec<String> = lasting.map(|container| container.name.clone()).collect();
        containers.shrink_to_fit();
        let mut runs = vec![];
        Run::follow(&mut runs, pod, unix_seconds);
        Self { workload, containers, runs, is_job: is_owned_by_job(pod), uid: pod.uid.clone(), seen: Instant::now() }
    }

    pub fn run_of(&self, container: &str) -> Option<&Run> {
        self.runs.iter().find(|run| run.container == container)
    }
}

impl<'a> KnownPods<'a> {
    /// Waits until the pods have been listed.
    pub async fn new(context: &'a Context, pods: &'a Cache<Pod>) -> Self {
        let mut changes = pods.changes();
        while !pods.read().current {
            let _ = changes.changed().await;
        }
        let warm_ups = WarmUps::new(own_node(&context.config).is_none());
        Self { context, pods, by_key: Mutex::default(), warm_ups }
    }

    pub fn by_key(&self) -> MutexGuard<'_, HashMap<ObjectKey, KnownPod>> {
        self.by_key.lock()
    }

    /// The nodes on which some pod may be running.
    pub fn nodes(&self) -> BTreeSet<String> {
        let pods = self.pods.read();
        let mut nodes = BTreeSet::new();
        for pod in pods.objects.values().filter(|pod| !pod.finished && !pod.node.is_empty()) {
            if !nodes.contains(&pod.node) {
                nodes.insert(pod.node.clone());
            }
        }
        nodes
    }

    /// The pods that may be running on these nodes.
    pub fn on_nodes(&self, nodes: &BTreeSet<String>) -> BTreeSet<ObjectKey> {
        if nodes.is_empty() {
            return BTreeSet::new();
        }
        let pods = self.pods.read();
        let on_nodes = pods.objects.iter().filter(|(_, pod)| !pod.finished && nodes.contains(&pod.node));
        on_nodes.map(|(key, _)| key.clone()).collect()
    }

    pub fn witnesses(&self) -> Witnesses {
        Witnesses::among(self.pods.read().objects.iter())
    }

    pub async fn refresh(&self) {
        self.context.owners.learn_all(&self.context.api, self.pods).await;
        let now = Instant::now();
        let unix_seconds = self.context.api.now().as_second();
        self.pods.visit(|key, pod| self.note(key, pod, unix_seconds)).await;
        let mut by_key = self.by_key();
        by_key.retain(|_, known| now - known.seen < REMEMBERED_FOR);
        for (key, known) in by_key.iter() {
            for run in known.runs.iter().filter(|run| !run.is_job) {
                self.warm_ups.note(&key.namespace, &known.workload, run.began);
            }
        }
        self.warm_ups.forget_gone_workloads();
    }

    fn note(&self, key: &ObjectKey, pod: &Pod, unix_seconds: i64) {
        let workload = self.context.owners.workload(&key.namespace, pod);
        let mut by_key = self.by_key();
        if let Some(known) = by_key.get_mut(key).filter(|known| known.uid == pod.uid) {
            known.seen = Instant::now();
            Run::follow(&mut known.runs, pod, unix_seconds);
            // An orphan may have been adopted.
            if let Some(workload) = workload.filter(|_| pod.has_controller) {
                known.workload = workload;
            }
        } else if let Some(workload) = workload {
            by_key.insert(key.clone(), KnownPod::new(pod, workload, unix_seconds));
        } else {
            by_key.remove(key);
        }
    }

    /// Takes note of pods even while nothing is being uploaded.
    pub async fn keep_fresh(&self) -> Infallible {
        loop {
            self.refresh().await;
            tokio::time::sleep(REFRESH_EVERY).await;
        }
    }
}
