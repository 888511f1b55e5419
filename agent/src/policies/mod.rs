//! The one policy set: the hub's accepted policies and the valid local ones. Mirrors and status are its outputs.

mod accepted;
mod events;
mod halt;
mod hub_view;
mod mirror;
mod parts;
mod resources;
mod select;
mod status;
mod store;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    sync::{Arc, Weak},
    time::Duration,
};

pub use accepted::Delivery;
use accepted::Rejection;
use events::EventQueue;
pub use hub_view::HubView;
use parking_lot::Mutex;
pub use parts::{Divisible, PartedSecret};
use resources::{CachedResource, Edits};
use shipshape_core::{
    calendar::Closure,
    object::{Object, ObjectKey},
    permits::Terms,
    sync::{Accepted, StopReasons},
};
use shipshape_crds::{Document, Kind, PolicyKey, Spec};
use shipshape_proto::v1;
use store::Store;
pub use store::forget_generation_if_empty;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    authors::Authors,
    cluster::{self, Api, Cache, Lease, Watches},
    config::Config,
    error::Error,
    metrics::Metrics,
    permits::Permits,
    policy::{Policy, PolicyId, PolicySet, Report},
};

pub const TURNED_OFF: &str = "the agent runs with --no-rabbitmq, as it does without the chart's rabbitmq.enabled";

/// How often a standby may read the store.
const RELOAD_PAUSE: Duration = Duration::from_millis(500);
const CHECK_CRDS_EVERY: Duration = Duration::from_secs(5);

/// One policy of the set, from the hub or local.
#[derive(Clone, Debug)]
struct Entry {
    key: PolicyKey,
    /// `None` for a local policy.
    revision_id: Option<String>,
    /// Whether the resource of this name is the policy's own, and so takes its status.
    owns_resource: bool,
    /// The generation of the resource that a local policy was read from.
    generation: Option<i64>,
    state: State,
}

/// The policy if it runs, and otherwise a report of why it does not.
type State = Result<Arc<Policy>, Report>;

impl Entry {
    fn is_local(&self) -> bool {
        self.revision_id.is_none()
    }

    fn id(&self) -> PolicyId {
        PolicyId { key: self.key.clone(), is_local: self.is_local() }
    }
}

/// An item of [`Policies::list`].
pub struct ListedPolicy {
    pub key: PolicyKey,
    /// `None` if the spec cannot be read.
    pub spec: Option<Spec>,
    /// The latest report. `None` until the controller of a running policy has given one.
    pub report: Option<Report>,
}

/// What the policy set needs of the agent.
pub struct Context {
    pub api: Api,
    pub authors: Arc<Authors>,
    pub config: Arc<Config>,
    pub lease: Arc<Lease>,
    pub metrics: Arc<Metrics>,
}

/// The set that this replica goes by at the moment. It is a leader's or a standby's, and there is none between the two.
#[derive(Default)]
pub struct CurrentPolicies(Mutex<Weak<Policies>>);

impl CurrentPolicies {
    pub fn set(&self, policies: &Arc<Policies>) {
        *self.0.lock() = Arc::downgrade(policies);
    }

    pub fn get(&self) -> Option<Arc<Policies>> {
        self.0.lock().upgrade()
    }
}

impl PolicySet for CurrentPolicies {
    fn is_in_force(&self, policy: &Policy) -> bool {
        self.get().is_some_and(|policies| policies.is_in_force(policy))
    }
}

pub struct Policies {
    context: Context,
    permits: Arc<Permits>,
    resources: BTreeMap<Kind, Cache<CachedResource>>,
    /// The policies whose report or resource has changed since their status was last looked at.
    edits: Edits,
    store: tokio::sync::Mutex<Store>,
    accepted: Mutex<Arc<Accepted>>,
    stop_reasons: Mutex<StopReasons>,
    /// The revisions that this agent cannot accept. The hub sends them again in each session.
    rejected: Mutex<BTreeMap<v1::PolicyKey, Rejection>>,
    /// Why some mirrors cannot be made.
    unmirrored: Mutex<HashMap<PolicyKey, Report>>,
    /// Signals that one of the fields above has changed.
    inputs: watch::Sender<()>,
    /// Cancelled once the hub has sent a commit or cannot be reached. Until then, it may be about to halt the cluster
    /// or withdraw a policy.
    may_start: CancellationToken,
    /// `None` until every kind has been listed.
    entries: watch::Sender<Option<Vec<Entry>>>,
    running: watch::Sender<Vec<Arc<Policy>>>,
    /// The controllers' reports, by [`Policy::version`].
    reports: Mutex<HashMap<String, Report>>,
    hub_view: watch::Sender<Option<HubView>>,
    events: EventQueue,
}

impl Policies {
    pub async fn load(context: Context, watches: &Watches, permits: Arc<Permits>) -> Result<Arc<Self>, Error> {
        let mut store = Store::new(&context.api, &context.config);
        let mut accepted = store.read().await?;
        if context.config.hub.is_some() {
            accepted.check_lease_mark(context.lease.unattended_mark().borrow().as_deref());
        }
        // An agent that has a hub and has never heard from it may be under a budget, so it waits.
        if context.config.hub.is_none() {
            permits.set_terms(&Terms::default());
        } else if accepted.generation.is_some() {
            permits.set_terms(&accepted.terms);
        }
        let inputs = watch::Sender::new(());
        let cache = |kind: Kind| Cache::new(watches, &kind.into(), CachedResource::projection(kind), inputs.clone());
        let policies = Arc::new(Self {
            resources: context.config.kinds().map(|kind| (kind, cache(kind))).collect(),
            edits: Edits::new(watches, context.config.kinds()),
            context,
            permits,
            store: tokio::sync::Mutex::new(store),
            accepted: Mutex::new(Arc::new(accepted)),
            stop_reasons: Mutex::default(),
            rejected: Mutex::default(),
            unmirrored: Mutex::default(),
            inputs,
            may_start: CancellationToken::new(),
            entries: watch::Sender::default(),
            running: watch::Sender::default(),
            reports: Mutex::default(),
            hub_view: watch::Sender::default(),
            events: EventQueue::new(),
        });
        policies.enforce_halt();
        Ok(policies)
    }

    pub async fn run(&self) -> Infallible {
        tokio::select! {
            biased;
            never = self.keep_selecting() => never,
            never = self.keep_mirrors() => never,
            never = self.keep_statuses() => never,
            never = self.emit_events() => never,
            never = self.keep_installed() => never,
            never = self.keep_stored() => never,
            never = self.pass_closures_on() => never,
        }
    }

    /// For a standby: keeps the set current, and writes nothing. The leader changes a mirror, a status or the Lease after
    /// each change to the store, so the store needs no watch of its own.
    pub async fn follow(&self) -> Infallible {
        self.may_start.cancel();
        tokio::select! {
            never = self.keep_selecting() => never,
            never = self.keep_reloading() => never,
        }
    }

    async fn keep_reloading(&self) -> Infallible {
        let mut generations = self.context.lease.generations();
        loop {
            self.reload().await;
            tokio::time::sleep(RELOAD_PAUSE).await;
            tokio::select! {
                () = self.edits.noted() => self.edits.clear(),
                _ = generations.changed() => {}
            }
        }
    }

    /// Takes over what the leader has stored.
    async fn reload(&self) {
        let mut store = self.store.lock().await;
        let Ok(stored) = store.read().await else { return };
        if stored == **self.accepted.lock() {
            return;
        }
        if self.context.config.hub.is_some() && stored.generation.is_some() {
            self.permits.set_terms(&stored.terms);
        }
        *self.accepted.lock() = Arc::new(stored);
        self.inputs.send_replace(());
    }

    /// Why nothing may be deleted or shrunk now.
    pub fn closure(&self) -> Option<Closure> {
        self.permits.closure()
    }

    async fn pass_closures_on(&self) -> Infallible {
        let mut closures = self.permits.closures();
        loop {
            let _ = closures.changed().await;
            self.inputs.send_replace(());
        }
    }

    /// Whether the set has been worked out once. Until then, `running` is empty whatever policies there are.
    pub fn is_loaded(&self) -> bool {
        self.entries.borrow().is_some()
    }

    /// Whether [`Self::list`] has every policy that there is.
    pub fn is_whole(&self) -> bool {
        self.is_loaded() && self.resources.values().all(|cache| cache.read().current)
    }

    /// Every policy that there is, whether it runs or not. `None` while that is not known.
    pub fn ids(&self) -> Option<HashSet<PolicyId>> {
        self.is_whole().then(|| self.entries.borrow().iter().flatten().map(Entry::id).collect())
    }

    /// The policies to run, the oldest first.
    pub fn running(&self) -> watch::Receiver<Vec<Arc<Policy>>> {
        self.running.subscribe()
    }

    /// Signals every change, including those that make no new [`Policy`], such as to a resource's annotations, to the halt or to a freeze.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.inputs.subscribe()
    }

    pub fn report(&self, policy: &Policy, report: Report) {
        let previous = self.reports.lock().insert(policy.version.clone(), report.clone());
        if previous != Some(report) {
            self.edits.note(policy.key.clone());
        }
    }

    pub fn hub_view(&self) -> watch::Receiver<Option<HubView>> {
        self.hub_view.subscribe()
    }

    /// Every policy, whether it runs or not.
    pub fn list(&self) -> Vec<ListedPolicy> {
        let describe = |Entry { key, state, .. }: Entry| match state {
            Ok(policy) => {
                let report = self.reports.lock().get(&policy.version).cloned();
                ListedPolicy { key, spec: Some(policy.spec.clone()), report }
            }
            Err(report) => {
                let document = self.resource(&key).and_then(|resource| Document::parse(&resource.0).ok());
                ListedPolicy { key, spec: document.map(|document| document.spec), report: Some(report) }
            }
        };
        let entries = self.entries.borrow().clone();
        entries.into_iter().flatten().map(describe).collect()
    }

    /// Installs the CRDs again when a watch fails, because that is what happens if one has been deleted.
    async fn keep_installed(&self) -> Infallible {
        loop {
            tokio::time::sleep(CHECK_CRDS_EVERY).await;
            if self.context.config.kinds().any(|kind| self.watch_error(kind).is_some()) {
                // If it fails, the policies of that kind already say why.
                let _ = cluster::install(&self.context.api, &self.context.config).await;
            }
        }
    }

    /// The resources of a kind, whether they run or not.
    pub fn existing(&self, kind: Kind) -> Vec<ObjectKey> {
        self.resources.get(&kind).map(|cache| cache.read().objects.keys().cloned().collect()).unwrap_or_default()
    }

    pub fn resource(&self, key: &PolicyKey) -> Option<Object> {
        self.with_resource(key, CachedResource::object)
    }

    fn with_resource<T>(&self, key: &PolicyKey, read: impl FnOnce(&CachedResource) -> T) -> Option<T> {
        let name = ObjectKey { namespace: key.namespace.as_str().into(), name: key.name.as_str().into() };
        self.resources.get(&key.kind)?.read().objects.get(&name).map(read)
    }

    /// Whether every kind has been listed, or has failed to be.
    fn have_watches_started(&self) -> bool {
        self.resources.values().map(Cache::read).all(|cache| cache.current || cache.error.is_some())
    }

    fn watch_error(&self, kind: Kind) -> Option<String> {
        self.resources.get(&kind).map_or(Some(TURNED_OFF.into()), |cache| cache.read().error.clone())
    }
}

fn resource_path(key: &PolicyKey) -> String {
    cluster::path(&key.kind.into(), &key.namespace, &key.name)
}
