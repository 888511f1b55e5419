//! The controller that gives pods their sizes, for PodResourcePolicy and RightsizingPolicy alike.
//!
//! Each pass of `reconcile` goes through these steps:
//!
//! 1. `survey` takes a snapshot of the pods and nodes, with the sums that `census` keeps.
//! 2. `trials` judges the pods that have been lowered, and `rollbacks` puts back those of a workload that was harmed.
//!    `give_back` does the same for pods whose size a HorizontalPodAutoscaler would misread.
//! 3. `claims` says what each policy wants of each pod, with the help of `reach`, `workloads` and `governed`.
//! 4. `attempts` decides which changes may start now, and `change` hands them to the executor.
//!    `autoscalers` does both for changes to HorizontalPodAutoscalers.
//! 5. `tally` and `status` make each policy's report, and `troubles` tells the hub what has gone wrong.
//!
//! `schedule` decides when the next pass begins. `preview` answers `plan` and `explain` from a survey and the claims.

mod attempts;
mod autoscalers;
mod census;
mod change;
mod claims;
mod error;
mod give_back;
mod governed;
mod preview;
mod reach;
mod reconcile;
mod rights;
mod rollbacks;
mod schedule;
mod starvation;
mod status;
mod survey;
mod tally;
#[cfg(test)]
mod tests;
mod trials;
mod troubles;
mod workloads;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use census::Census;
pub use error::{NotReady, SizingError};
use parking_lot::Mutex;
pub use reach::{AdvicePolicy, Context, FixedSizePolicy, advice_policies, trial_period};
use rights::Rights;
use shipshape_core::{
    object::{ObjectKey, Resource},
    pods::{Node, Nodes, Pod},
};
use shipshape_proto::v1::SizingTrouble;
use starvation::Starvation;
use survey::Survey;
use tokio::{sync::watch, time::Instant};
use trials::Trials;
pub use trials::{Shard, blame, policy_record_key};
pub use workloads::Workloads;

use crate::{
    cluster::{Cache, Contents, Watches, minor_version},
    executor::Executor,
    policies::Policies,
    policy::Policy,
};

pub type Pods = Arc<Cache<Pod>>;

pub struct Sizer {
    pub context: Context,
    pub pods: Pods,
    census: Arc<Census>,
    policies: Arc<Policies>,
    executor: Arc<Executor>,
    watches: Arc<Watches>,
    changed: watch::Sender<()>,
    /// Nodes are watched only while something needs them.
    nodes: Mutex<Weak<Cache<Node>>>,
    workloads: OnceLock<Workloads>,
    version: Mutex<Option<ServerVersion>>,
    /// What held each pod up in the last pass.
    delays: Mutex<HashMap<ObjectKey, String>>,
    rights: Rights,
    trials: Trials,
    starvation: Starvation,
    troubles: watch::Sender<Option<Vec<SizingTrouble>>>,
}

#[derive(Clone, Copy)]
struct ServerVersion {
    minor: u32,
    read_at: Instant,
}

impl Sizer {
    pub fn new(context: Context, watches: Arc<Watches>, policies: Arc<Policies>, executor: Arc<Executor>) -> Arc<Self> {
        let changed = watch::Sender::new(());
        let pods = Arc::new(Cache::new(&watches, &Resource::pods(), Pod::of, changed.clone()));
        let census = Arc::<Census>::default();
        pods.set_index(census.clone());
        Arc::new(Self {
            context,
            pods,
            census,
            policies,
            executor,
            watches,
            changed,
            nodes: Mutex::default(),
            workloads: OnceLock::new(),
            version: Mutex::default(),
            delays: Mutex::default(),
            rights: Rights::default(),
            trials: Trials::default(),
            starvation: Starvation::default(),
            troubles: watch::Sender::default(),
        })
    }

    /// The workloads are watched from the first call on.
    pub fn workloads(&self) -> &Workloads {
        self.workloads.get_or_init(|| Workloads::new(self.context.clone(), self.watches.clone(), self.changed.clone()))
    }

    /// The nodes are watched for as long as some caller keeps the result.
    pub fn watch_nodes(&self) -> Arc<Cache<Node>> {
        let mut shared = self.nodes.lock();
        if let Some(nodes) = shared.upgrade() {
            return nodes;
        }
        let nodes = Arc::new(Cache::new(&self.watches, &Resource::nodes(), Node::of, self.changed.clone()));
        *shared = Arc::downgrade(&nodes);
        nodes
    }

    /// The nodes, each with the load of its pods.
    pub fn occupied_nodes(&self, nodes: &Contents<Node>) -> Nodes {
        self.census.occupied_nodes(nodes)
    }

    /// Looks up the workloads of the pods whose owner references do not show them.
    pub async fn learn_owners(&self) {
        self.context.owners.learn_all(&self.context.api, &self.pods).await;
    }

    /// The workload to which a pod's usage belongs.
    pub async fn workload_of(&self, key: &ObjectKey) -> Option<String> {
        let pod = self.pods.read().objects.get(key).cloned()?;
        self.context.owners.learn(&self.context.api, &key.namespace, &pod).await
    }

    async fn learn_version(&self, if_older_than: Duration) {
        let is_stale = self.version.lock().is_none_or(|version| version.read_at.elapsed() > if_older_than);
        if is_stale && let Ok(minor) = minor_version(&self.context.api).await {
            *self.version.lock() = Some(ServerVersion { minor, read_at: Instant::now() });
        }
    }

    /// Returns whether one of the policies lacks the right to change its pods.
    async fn learn_rights(&self, policies: &[&Policy]) -> bool {
        let mut are_missing = false;
        for scope in policies.iter().filter_map(|policy| self.context.resizing_scope(policy)) {
            self.rights.learn(&self.context.api, &scope).await;
            are_missing |= self.rights.are_missing(&scope);
        }
        are_missing
    }

    fn survey(&self, nodes: &Cache<Node>) -> Result<Survey<'_>, NotReady> {
        let pods = self.pods.read();
        let nodes = nodes.read();
        pods.check_current::<SizingError>("pods")?;
        nodes.check_current::<SizingError>("nodes")?;
        let version = self.version.lock().ok_or(SizingError::UnknownVersion)?;
        let occupied = self.occupied_nodes(&nodes);
        Ok(Survey {
            now: self.context.api.now(),
            pods,
            nodes: occupied,
            minor_version: version.minor,
            has_webhook: self.context.config.webhook.is_some(),
            closure: self.policies.closure(),
            draft_advice: None,
            replicas: self.census.replicas(),
        })
    }
}
