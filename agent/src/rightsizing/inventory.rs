//! Describes the cluster's workloads and nodes to the hub: all of them at first, and then what changes.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::Serialize;
use shipshape_core::{
    object::ObjectKey,
    pods::{Node, Nodes},
    reach::Scope,
    rightsizing::NamespaceLimits,
};
use shipshape_proto::v1::{AdviceRequest, OomKill, Roster};

use super::{
    kills::Kills,
    ledger::{Ledger, Updates, name_only},
    paced::Paced,
};
use crate::{
    cluster::{Cache, Contents, TimeSlice},
    pods::{NotReady, Sizer},
    policies::Policies,
};

/// Changes to pods that come this close together share one round of lookups.
const COALESCE: Duration = Duration::from_millis(200);
/// The pods' owners are looked up this often even if no pod changes. A lookup that failed is then tried again, and none
/// that is in use is forgotten.
const RELEARN_OWNERS: Duration = Duration::from_secs(30);

pub struct Inventory<'a> {
    sizer: &'a Sizer,
    policies: &'a Policies,
    nodes: Arc<Cache<Node>>,
    kills: Arc<Mutex<Kills>>,
}

/// What one stream has sent to the hub.
#[derive(Default)]
pub struct Reported {
    has_roster: bool,
    workloads: Ledger,
    nodes: Ledger,
    /// Each pod that comes or goes changes what a quota has left, and with it every description in the namespace.
    limits: Paced<NamespaceLimits>,
    /// The workloads that the round under way has yet to describe, each with the keys of its pods.
    undescribed: BTreeMap<ObjectKey, Vec<ObjectKey>>,
    /// The last request was full.
    pub has_more: bool,
}

/// Whether the first list of nodes has ended. Advice can do without nodes, so a failure counts too.
fn has_listed(nodes: &Contents<Node>) -> bool {
    nodes.current || nodes.error.is_some()
}

impl<'a> Inventory<'a> {
    pub fn new(sizer: &'a Sizer, policies: &'a Policies) -> Self {
        let kills = Arc::<Mutex<Kills>>::default();
        let tapped = kills.clone();
        sizer.pods.set_tap(move |key, earlier, pod| tapped.lock().note(key, earlier, pod));
        Self { sizer, policies, nodes: sizer.watch_nodes(), kills }
    }

    /// Finds the workload of each OOM kill. This goes on while the hub is away, since a killed pod's owner and node may
    /// soon be gone.
    pub async fn watch_kills(&self) -> Infallible {
        let context = &self.sizer.context;
        let mut changes = self.sizer.pods.changes();
        loop {
            let unknown_owners = self.kills.lock().unknown_owners(&context.owners);
            context.owners.look_up_all(&context.api, unknown_owners).await;
            self.attribute_kills();
            self.sizer.learn_owners().await;
            let _ = tokio::time::timeout(RELEARN_OWNERS, changes.changed()).await;
            tokio::time::sleep(COALESCE).await;
        }
    }

    fn attribute_kills(&self) {
        let nodes = self.nodes.read();
        if has_listed(&nodes) {
            self.kills.lock().attribute(&nodes.objects, &self.sizer.context.owners);
        }
    }

    /// Forgets the kills that the hub has stored.
    pub fn acknowledge(&self, kills: &[OomKill]) {
        self.kills.lock().acknowledge(kills);
    }

    /// Completes when there may be news.
    pub fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut objects = self.sizer.pods.changes();
        let mut policies = self.policies.running();
        async move {
            tokio::select! {
                _ = objects.changed() => {}
                _ = policies.changed() => {}
            }
        }
    }

    /// What the hub has yet to hear on a stream. If the future is dropped, `reported` must be too.
    pub async fn news(&self, reported: &mut Reported) -> AdviceRequest {
        reported.has_more = false;
        let descriptions = self.descriptions(reported).await.unwrap_or_default();
        self.attribute_kills();
        AdviceRequest { kills: self.kills.lock().unacknowledged(), ..descriptions }
    }

    /// Whether the first lists have ended. Half a picture would change the advice and then change it back.
    fn is_ready(&self) -> bool {
        // This comes first, because its first call starts the watches.
        let has_workloads = !matches!(self.sizer.workloads().check(), Err(NotReady::TooSoon));
        has_workloads && self.sizer.pods.read().current && has_listed(&self.nodes.read()) && self.policies.is_loaded()
    }

    /// Goes on with the round of descriptions that is under way, or begins the next.
    async fn descriptions(&self, reported: &mut Reported) -> Option<AdviceRequest> {
        if !self.is_ready() {
            return None;
        }
        let mut workloads = Updates::default();
        let is_resumed = !reported.undescribed.is_empty();
        if !is_resumed {
            let replicas = self.sizer.group_by_workload(&Scope::Everywhere).await;
            // The hub would take a workload that is missing from the roster for gone.
            if !reported.has_roster && replicas.is_partial {
                return None;
            }
            reported.undescribed = replicas.by_workload;
            reported.workloads.keep_only(reported.undescribed.keys(), &mut workloads);
            reported.limits.forget_old();
        }
        let occupied = self.sizer.occupied_nodes(&self.nodes.read());
        self.sizer.forget_gone_nodes(&occupied);
        let node_keys: Vec<_> = occupied.names().map(node_key).collect();
        let roster = (!std::mem::replace(&mut reported.has_roster, true)).then(|| Roster {
            workloads: reported.undescribed.keys().map(name_only).collect(),
            nodes: node_keys.iter().map(name_only).collect(),
        });

        self.describe_workloads(reported, &occupied, &mut workloads).await;
        let mut nodes = Updates::default();
        reported.nodes.keep_only(node_keys.iter(), &mut nodes);
        let mut slice = TimeSlice::begin();
        for (name, facts) in occupied.facts() {
            if !nodes.is_full() {
                reported.nodes.see(&node_key(name), json(&facts), &mut nodes);
                slice.yield_if_over().await;
            }
        }
        // A round that took several requests is followed by another, for what has changed meanwhile.
        reported.has_more = is_resumed || workloads.is_full() || nodes.is_full();
        Some(AdviceRequest { roster, workloads: workloads.list, nodes: nodes.list, ..AdviceRequest::default() })
    }

    async fn describe_workloads(&self, reported: &mut Reported, nodes: &Nodes, updates: &mut Updates) {
        let running = self.policies.running().borrow().clone();
        let mut slice = TimeSlice::begin();
        while !updates.is_full()
            && let Some((workload, pod_keys)) = reported.undescribed.pop_first()
        {
            let facts = self.sizer.describe(&workload, &pod_keys, &self.sizer.pods.read(), nodes, &running);
            if let Some(mut facts) = facts {
                facts.limits = reported.limits.pace(&workload, facts.limits);
                reported.workloads.see(&workload, json(&facts), updates);
            }
            slice.yield_if_over().await;
        }
    }
}

fn node_key(name: &str) -> ObjectKey {
    ObjectKey { namespace: "".into(), name: name.into() }
}

fn json(facts: &impl Serialize) -> String {
    serde_json::to_string(facts).expect("a description can always be written as JSON")
}
