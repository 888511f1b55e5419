//! A policy set on a scripted API server, under paused time. Reads are answered at once, and writes wait for the test.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use shipshape_core::{cleanup::Protections, object::Resource, permits::Terms, sync::Generation};
use shipshape_crds::{Document, Kind, PolicyKey, marks, status::Phase};
use shipshape_proto::v1::PolicyRevision;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    advice_cache::AdviceCache,
    authors::Authors,
    cluster::{
        Api, ApiError, Lease, Watches, path,
        testing::{A_LONG_TIME, Call, ScriptedServer},
    },
    config::Config,
    executor::{self, Executor},
    journal::Journal,
    metrics::Metrics,
    permits::Permits,
    pods,
    policies::{Context, CurrentPolicies, Delivery, Policies},
    policy::{Policy, Report},
};

const KIND: Kind = Kind::GarbageCollectionPolicy;

/// What the API server holds.
#[derive(Default)]
pub struct Objects {
    /// The Secret of the accepted store.
    pub store: Option<Value>,
    /// The GarbageCollectionPolicies. A policy set lists them when it is loaded.
    pub resources: Vec<Value>,
    /// Any other objects and lists, by their path.
    pub by_path: HashMap<String, Value>,
}

impl Objects {
    /// A watch sees these only if it starts later.
    pub fn set_list(&mut self, resource: &Resource, items: &[Value]) {
        self.by_path.insert(path(resource, "", ""), json!({"metadata": {"resourceVersion": "1"}, "items": items}));
    }
}

/// What a controller or a webhook needs to act for one of the hub's policies.
pub struct Running {
    pub policy: Arc<Policy>,
    pub policies: Arc<Policies>,
    pub current: Arc<CurrentPolicies>,
    pub executor: Arc<Executor>,
    pub sizing: pods::Context,
}

impl Running {
    pub fn last_report(&self) -> Option<Report> {
        self.policies.list().remove(0).report
    }
}

pub struct Scene {
    pub objects: Arc<Mutex<Objects>>,
    pub config: Config,
    pub api: Api,
    /// Nothing is written to it unless the test commits the write.
    pub journal: Arc<Journal>,
    pub lease: Arc<Lease>,
    writes: mpsc::UnboundedReceiver<Call>,
    _server: AbortOnDropHandle<()>,
    _state_dir: tempfile::TempDir,
}

impl Scene {
    /// The agent has a hub and the Lease, and has stored nothing.
    pub async fn new() -> Self {
        let state_dir = tempfile::tempdir().unwrap();
        let mut config = Config::new(state_dir.path().into());
        config.hub = Some("hub.invalid:443".into());
        let journal = Arc::new(Journal::open(state_dir.path(), 1 << 20).await.unwrap());
        let (server, api) = ScriptedServer::start();
        let lease = Arc::new(Lease::new(api.clone(), &config.namespace, &journal));
        lease.hold_for(Duration::from_hours(24));
        tokio::time::pause();

        let objects = Arc::<Mutex<Objects>>::default();
        let (write_sender, writes) = mpsc::unbounded_channel();
        let server = AbortOnDropHandle::new(tokio::spawn(answer_reads(server, objects.clone(), write_sender)));
        Self { objects, config, api, journal, lease, writes, _server: server, _state_dir: state_dir }
    }

    /// Loads the policy set, as an agent does after a restart.
    pub async fn load(&self) -> Arc<Policies> {
        let config = Arc::new(self.config.clone());
        let context = Context {
            api: self.api.clone(),
            authors: Arc::new(Authors::new(self.api.clone(), config.clone())),
            config,
            lease: self.lease.clone(),
            metrics: Arc::new(Metrics::new()),
        };
        let permits = Arc::new(Permits::new(self.api.clone()));
        Policies::load(context, &Watches::new(self.api.clone()), permits).await.unwrap()
    }

    /// Has the hub send a policy whose name is `team/one`, and waits until it runs.
    pub async fn run_policy(&mut self, kind: Kind, spec: Value) -> Running {
        let metadata = json!({"namespace": "team", "name": "one"});
        let mut manifest = json!({"apiVersion": kind.api_version(), "kind": kind, "metadata": metadata, "spec": spec});
        let key = Document::parse(&manifest).unwrap().key;
        let revision =
            PolicyRevision { key: Some((&key).into()), document: manifest.to_string(), ..revision("one", 1) };
        manifest["metadata"] = mirror("one")["metadata"].take();
        self.objects.lock().by_path.insert(path(&kind.into(), "team", "one"), manifest.clone());
        self.objects.lock().set_list(&kind.into(), &[manifest]);

        let policies = self.load().await;
        self.store(commit(&policies, 1, upserts([revision]))).await;
        let policy = select(&policies).await.remove(0);
        let current = Arc::<CurrentPolicies>::default();
        current.set(&policies);
        let sizing = self.sizing_context();
        let executor = Executor::new(executor::Context {
            api: self.api.clone(),
            config: sizing.config.clone(),
            journal: self.journal.clone(),
            lease: self.lease.clone(),
            metrics: Arc::new(Metrics::new()),
            permits: policies.permits.clone(),
            policies: current.clone(),
            protections: sizing.protections.clone(),
        });
        Running { policy, policies, current, executor: Arc::new(executor), sizing }
    }

    fn sizing_context(&self) -> pods::Context {
        let protections = Protections {
            own_namespace: self.config.namespace.clone(),
            allow_system_namespaces: false,
            protected_namespaces: vec![],
            unarchived_kinds: vec![],
        };
        pods::Context {
            advice: Arc::new(AdviceCache::new(self.config.usage_interval)),
            api: self.api.clone(),
            config: Arc::new(self.config.clone()),
            metrics: Arc::new(Metrics::new()),
            owners: Arc::default(),
            protections: Arc::new(protections),
            throttling: Arc::default(),
        }
    }

    /// Runs `work` to its end, and hands each of its writes to `answer`.
    pub async fn answering<T>(&mut self, work: impl Future<Output = T>, mut answer: impl FnMut(Call)) -> T {
        let mut work = Box::pin(work);
        loop {
            tokio::select! {
                output = &mut work => return output,
                write = self.next_write() => answer(write),
            }
        }
    }

    /// Drives `change` until it writes the store, and returns that write unanswered.
    pub async fn await_write(&mut self, change: impl Future<Output = Result<(), ApiError>>) -> Call {
        let write = tokio::select! {
            write = self.writes.recv() => write.unwrap(),
            result = change => panic!("the change ended with no write: {result:?}"),
        };
        assert!(write.path.contains("/secrets"), "{}", write.path);
        write
    }

    /// The next write, for a change that another task drives.
    pub async fn next_write(&mut self) -> Call {
        tokio::time::timeout(A_LONG_TIME, self.writes.recv()).await.expect("no write came").unwrap()
    }

    pub fn has_write(&self) -> bool {
        !self.writes.is_empty()
    }

    pub fn complete(&self, write: Call) {
        let mut secret = write.body.clone();
        secret["metadata"]["resourceVersion"] = json!("1");
        write.answer(&secret);
        self.objects.lock().store = Some(secret);
    }

    /// Runs a change whose write succeeds.
    pub async fn store(&mut self, change: impl Future<Output = Result<(), ApiError>>) {
        let mut change = Box::pin(change);
        let write = self.await_write(&mut change).await;
        self.complete(write);
        change.await.unwrap();
    }

    /// Runs a change whose write fails.
    pub async fn fail_to_store(&mut self, change: impl Future<Output = Result<(), ApiError>>) {
        let mut change = Box::pin(change);
        self.await_write(&mut change).await.fail(500, "etcd is away");
        change.await.unwrap_err();
    }
}

async fn answer_reads(mut server: ScriptedServer, objects: Arc<Mutex<Objects>>, writes: mpsc::UnboundedSender<Call>) {
    let mut open_watches = vec![];
    loop {
        let call = server.next_call().await;
        let objects = objects.lock();
        if call.method != Method::GET {
            let _ = writes.send(call);
        } else if call.path.contains("watch=") {
            open_watches.push(call);
        } else if call.path.ends_with("/secrets/shipshape-policies") {
            match &objects.store {
                Some(secret) => call.answer(secret),
                None => call.fail(404, "not found"),
            }
        } else if let Some(found) = call.path.split('?').next().and_then(|path| objects.by_path.get(path)) {
            call.answer(found);
        } else if (call.path.contains("/namespaces/team/") || call.path.contains("/secrets/"))
            && !call.path.contains('?')
        {
            call.fail(404, "not found");
        } else {
            let has_items = call.path.contains(&format!("/{}?", KIND.plural()));
            let items = if has_items { &objects.resources[..] } else { &[] };
            call.answer(&json!({"metadata": {"resourceVersion": "1"}, "items": items}));
        }
    }
}

/// Lets paused time run until the condition holds.
pub async fn until(condition: impl Fn() -> bool) {
    let polling = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(A_LONG_TIME, polling).await.expect("the condition never held");
}

/// The pod `team/web`, whose one container requests this much CPU.
pub fn pod(cpu: &str) -> Value {
    json!({
        "metadata": {"namespace": "team", "name": "web", "uid": "uid-web", "resourceVersion": "1"},
        "spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": cpu}}}]},
    })
}

/// A node that has four cores.
pub fn node() -> Value {
    json!({"metadata": {"name": "worker"}, "status": {"allocatable": {"cpu": "4", "memory": "8Gi", "pods": "110"}}})
}

/// The spec of a PodResourcePolicy that gives [`pod`] this much CPU.
pub fn fixed_size(cpu: &str) -> Value {
    json!({"targetPods": {"names": ["web"]}, "resources": {"requests": {"cpu": cpu}}})
}

pub fn permits(policies: &Policies) -> &Permits {
    &policies.permits
}

pub fn key(name: &str) -> PolicyKey {
    PolicyKey { kind: KIND, namespace: "team".into(), name: name.into() }
}

fn manifest(name: &str) -> Value {
    json!({
        "apiVersion": KIND.api_version(),
        "kind": KIND,
        "metadata": {"namespace": "team", "name": name},
        "spec": {"targetResource": {"apiVersion": "v1", "kind": "Pod"}, "ttl": {"secondsAfterCreation": 60}},
    })
}

pub fn local_resource(name: &str) -> Value {
    let mut resource = manifest(name);
    resource["metadata"]["uid"] = json!(format!("uid-{name}"));
    resource["metadata"]["generation"] = json!(1);
    resource
}

pub fn mirror(name: &str) -> Value {
    let mut resource = local_resource(name);
    resource["metadata"]["labels"] = json!({marks::MIRROR: "true"});
    resource
}

/// Its id is `NAME-NUMBER`.
pub fn revision(name: &str, number: u32) -> PolicyRevision {
    PolicyRevision {
        key: Some((&key(name)).into()),
        revision: number,
        revision_id: format!("{name}-{number}"),
        document: manifest(name).to_string(),
        ..PolicyRevision::default()
    }
}

pub fn upserts(revisions: impl Into<Vec<PolicyRevision>>) -> Delivery {
    Delivery { upserts: revisions.into(), ..Delivery::default() }
}

pub fn removal(name: &str) -> Delivery {
    Delivery { removals: [(&key(name)).into()].into(), ..Delivery::default() }
}

pub async fn commit(policies: &Policies, number: u64, delivery: Delivery) -> Result<(), ApiError> {
    let generation = Generation { number, id: format!("generation-{number}") };
    policies.accept(delivery, generation, Terms::default()).await
}

/// Waits for a pass of the selection with every kind listed, and returns the policies that then run.
pub async fn select(policies: &Policies) -> Vec<Arc<Policy>> {
    policies.go_on_alone();
    let mut entries = policies.entries.subscribe();
    let pass = async {
        entries.changed().await.unwrap();
        entries.wait_for(Option::is_some).await.unwrap();
    };
    tokio::select! {
        never = policies.keep_selecting() => match never {},
        ended = tokio::time::timeout(A_LONG_TIME, pass) => ended.expect("no pass was made"),
    }
    policies.running().borrow().clone()
}

/// The phase of the hub's policy of this name, or else of the local one. `None` if it runs or has no entry.
pub fn stopped_phase(policies: &Policies, name: &str) -> Option<Phase> {
    let entries = policies.entries.borrow();
    let entry = entries.iter().flatten().find(|entry| entry.key == key(name))?;
    entry.state.as_ref().err().map(|report| report.phase)
}
