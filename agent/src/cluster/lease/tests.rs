//! The election, against an API server that stores two Leases, under paused time.

use std::collections::HashMap;

use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::cluster::testing::{A_LONG_TIME, Call, ScriptedServer};

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/ours/leases/shipshape-agent";
const CLAIM: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-public/leases/shipshape-cluster";

/// The objects by path. Like an API server, it refuses a write that does not carry the current resourceVersion.
#[derive(Default)]
struct Store {
    objects: HashMap<String, Value>,
    last_version: u64,
    is_down: bool,
    /// Another writer stores this Lease between our next read and the write that follows it.
    racing_write: Option<Value>,
}

impl Store {
    fn put(&mut self, path: &str, mut object: Value) {
        self.last_version += 1;
        object["metadata"]["resourceVersion"] = json!(self.last_version.to_string());
        self.objects.insert(path.into(), object);
    }

    fn serve(&mut self, call: Call) {
        if self.is_down {
            return call.fail(503, "unavailable");
        }
        if call.method == Method::GET {
            return match self.objects.get(&call.path) {
                Some(object) => call.answer(object),
                None => call.fail(404, "not found"),
            };
        }
        if let Some(lease) = self.racing_write.take() {
            self.put(LEASE, lease);
        }
        let path = if call.method == Method::POST { LEASE.to_owned() } else { call.path.clone() };
        let stored = self.objects.get(&path).unwrap_or(&Value::Null);
        if stored["metadata"]["resourceVersion"] != call.body["metadata"]["resourceVersion"] {
            return call.fail(409, "the object has been modified");
        }
        self.put(&path, call.body.clone());
        call.answer(&self.objects[&path]);
    }
}

struct Cluster {
    api: Api,
    store: Arc<Mutex<Store>>,
    _server: AbortOnDropHandle<()>,
}

struct Replica {
    lease: Arc<Lease>,
    keeping: AbortOnDropHandle<Error>,
}

impl Replica {
    fn mark(&self) -> Option<String> {
        self.lease.unattended_mark().borrow().clone()
    }
}

impl Cluster {
    fn start() -> Self {
        let (mut server, api) = ScriptedServer::start();
        let store = Arc::<Mutex<Store>>::default();
        let served = store.clone();
        let serving = tokio::spawn(async move {
            loop {
                let call = server.next_call().await;
                served.lock().serve(call);
            }
        });
        Self { api, store, _server: AbortOnDropHandle::new(serving) }
    }

    fn start_replica(&self, journal_id: &str) -> Replica {
        let lease = Arc::new(Lease::for_journal(self.api.clone(), "ours", journal_id, Arc::new(AtomicU64::new(7))));
        let kept = lease.clone();
        let keeping = tokio::spawn(async move { kept.keep().await });
        Replica { lease, keeping: AbortOnDropHandle::new(keeping) }
    }

    async fn start_leader(&self, journal_id: &str) -> Replica {
        let replica = self.start_replica(journal_id);
        assert!(time_until(replica.lease.acquired()).await < RENEW_EVERY);
        replica
    }

    /// Leaves the Lease as last night's backup does.
    fn restore_lease(&self) {
        let mut lease = self.stored_lease();
        lease["spec"]["renewTime"] = json!((Timestamp::now() - SignedDuration::from_hours(9)).to_string());
        self.store.lock().put(LEASE, lease);
    }

    fn stored_lease(&self) -> Value {
        self.store.lock().objects[LEASE].clone()
    }
}

fn held_by(holder: &str) -> Value {
    json!({"metadata": {}, "spec": {"holderIdentity": holder, "renewTime": Timestamp::now().to_string()}})
}

async fn time_until<T>(event: impl Future<Output = T>) -> Duration {
    let started = Instant::now();
    timeout(A_LONG_TIME / 2, event).await.expect("it never happened");
    started.elapsed()
}

#[tokio::test(start_paused = true)]
async fn the_first_replica_creates_the_lease_and_the_claim() {
    let cluster = Cluster::start();
    let leader = cluster.start_leader("first").await;
    let stored = cluster.stored_lease();
    assert_eq!(stored["metadata"]["name"], "shipshape-agent");
    assert_eq!(stored["metadata"]["labels"][marks::STATE], "lease");
    assert_eq!(stored["metadata"]["annotations"][marks::JOURNAL], "first 7");
    assert_eq!(stored["spec"]["holderIdentity"], leader.lease.identity);
    assert_eq!(stored["spec"]["leaseTransitions"], 0);
    assert_eq!(stored["spec"]["leaseDurationSeconds"], 15);
    assert_eq!(cluster.store.lock().objects[CLAIM]["spec"]["holderIdentity"], "ours");
    assert!(leader.mark().is_some());
    assert_eq!(leader.lease.take_predecessor(), None);
}

#[tokio::test(start_paused = true)]
async fn a_renewal_keeps_the_fields_that_others_have_set() {
    let cluster = Cluster::start();
    let _leader = cluster.start_leader("first").await;
    let mut edited = cluster.stored_lease();
    edited["metadata"]["annotations"]["team"] = json!("platform");
    edited["metadata"]["finalizers"] = json!(["example.com/keep"]);
    edited["spec"]["preferredHolder"] = json!("someone");
    cluster.store.lock().put(LEASE, edited);
    let before = cluster.stored_lease();

    sleep(RENEW_EVERY * 2).await;
    let mut after = cluster.stored_lease();
    assert_ne!(after["metadata"]["resourceVersion"], before["metadata"]["resourceVersion"]);
    after["metadata"]["resourceVersion"] = before["metadata"]["resourceVersion"].clone();
    after["spec"]["renewTime"] = before["spec"]["renewTime"].clone();
    assert_eq!(after, before);
}

#[tokio::test(start_paused = true)]
async fn a_standby_follows_a_live_leader_and_never_takes_over() {
    let cluster = Cluster::start();
    let leader = cluster.start_leader("first").await;
    leader.lease.set_generation("g2");
    let standby = cluster.start_replica("second");
    assert!(timeout(TAKE_AFTER * 4, standby.lease.acquired()).await.is_err());
    assert!(leader.lease.is_held());
    assert_eq!(standby.lease.rival().await, leader.lease.identity);
    assert_eq!(*standby.lease.generations().borrow(), "g2");
}

#[tokio::test(start_paused = true)]
async fn a_standby_takes_over_from_a_crashed_leader_only_after_that_has_stopped_acting() {
    let cluster = Cluster::start();
    let leader = cluster.start_leader("first").await;
    leader.keeping.abort();
    let standby = cluster.start_replica("second");
    let waited = time_until(standby.lease.acquired()).await;
    assert!((TAKE_AFTER..=TAKE_AFTER + RENEW_EVERY).contains(&waited), "{waited:?}");
    assert!(!leader.lease.is_held());
    assert_eq!(standby.mark(), leader.mark());
    assert_eq!(cluster.stored_lease()["spec"]["leaseTransitions"], 1);

    let handover = standby.lease.take_predecessor().unwrap();
    assert_eq!(handover.journal_id, "first");
    assert_eq!(handover.sequence, 7);
    assert!(handover.crashed);
    assert_eq!(standby.lease.take_predecessor(), None);
}

#[tokio::test(start_paused = true)]
async fn the_sign_of_a_restore_outlasts_the_leader_that_renewed_the_lease() {
    let cluster = Cluster::start();
    let before_restore = cluster.start_leader("first").await.mark();
    cluster.restore_lease();
    let after_restore = cluster.start_leader("first").await.mark();
    assert_ne!(after_restore, before_restore);

    let successor = cluster.start_replica("second");
    time_until(successor.lease.acquired()).await;
    assert_eq!(successor.mark(), after_restore);
}

#[tokio::test(start_paused = true)]
async fn a_leader_marks_a_lease_that_goes_back_in_time_but_not_one_that_is_deleted() {
    let cluster = Cluster::start();
    let leader = cluster.start_leader("first").await;
    let stored_mark = || cluster.stored_lease()["metadata"]["annotations"][marks::UNATTENDED_UNTIL].take();
    let first_mark = stored_mark();
    cluster.store.lock().objects.remove(LEASE);
    sleep(RENEW_EVERY * 3 / 2).await;
    assert_eq!(stored_mark(), first_mark);

    cluster.restore_lease();
    sleep(RENEW_EVERY * 2).await;
    assert_ne!(stored_mark(), first_mark);
    assert_eq!(stored_mark(), json!(leader.mark()));
}

#[tokio::test(start_paused = true)]
async fn a_restarted_leader_resumes_at_once() {
    let cluster = Cluster::start();
    drop(cluster.start_leader("first").await);
    let restarted = cluster.start_leader("first").await;
    assert_eq!(restarted.lease.take_predecessor(), None);
    assert_eq!(cluster.stored_lease()["spec"]["leaseTransitions"], 0);
}

#[tokio::test(start_paused = true)]
async fn a_standby_waits_its_full_time_after_the_lease_is_deleted() {
    let cluster = Cluster::start();
    cluster.store.lock().put(LEASE, held_by("other"));
    let standby = cluster.start_replica("second");
    sleep(TAKE_AFTER / 2).await;
    cluster.store.lock().objects.remove(LEASE);
    assert!(time_until(standby.lease.acquired()).await >= TAKE_AFTER);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_loses_the_race_for_a_free_lease_stands_by() {
    let cluster = Cluster::start();
    cluster.store.lock().put(LEASE, held_by(""));
    cluster.store.lock().racing_write = Some(held_by("other"));
    let replica = cluster.start_replica("second");
    assert!(timeout(TAKE_AFTER, replica.lease.acquired()).await.is_err());
    assert_eq!(cluster.stored_lease()["spec"]["holderIdentity"], "other");
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_cannot_renew_stops_acting_in_time_and_resumes_later() {
    let cluster = Cluster::start();
    let leader = cluster.start_leader("first").await;
    cluster.store.lock().is_down = true;
    assert_eq!(time_until(leader.lease.lost()).await, ACT_FOR);
    cluster.store.lock().is_down = false;
    assert!(time_until(leader.lease.acquired()).await < TAKE_AFTER);
}

#[tokio::test(start_paused = true)]
async fn a_leader_steps_down_as_soon_as_it_sees_another_holder() {
    let cluster = Cluster::start();
    let leader = cluster.start_leader("first").await;
    cluster.store.lock().put(LEASE, held_by("other"));
    assert!(time_until(leader.lease.lost()).await <= RENEW_EVERY);
}

#[tokio::test(start_paused = true)]
async fn a_released_lease_is_taken_over_at_once() {
    let cluster = Cluster::start();
    let leader = cluster.start_leader("first").await;
    let standby = cluster.start_replica("second");
    sleep(RENEW_EVERY * 5 / 2).await;
    leader.keeping.abort();
    leader.lease.release().await;
    assert!(!leader.lease.is_held());
    assert_eq!(cluster.stored_lease()["spec"]["holderIdentity"], "");
    assert!(time_until(standby.lease.acquired()).await <= RENEW_EVERY);
    assert!(!standby.lease.take_predecessor().unwrap().crashed);
}

#[tokio::test(start_paused = true)]
async fn a_standby_that_stops_leaves_the_lease_alone() {
    let cluster = Cluster::start();
    cluster.store.lock().put(LEASE, held_by("other"));
    let before = cluster.stored_lease();
    cluster.start_replica("second").lease.release().await;
    assert_eq!(cluster.stored_lease(), before);
}

#[tokio::test(start_paused = true)]
async fn a_replica_never_leads_while_another_namespace_has_the_claim() {
    let cluster = Cluster::start();
    cluster.store.lock().put(CLAIM, held_by("theirs"));
    let replica = cluster.start_replica("first");
    let error = replica.keeping.await.unwrap();
    assert!(error.to_string().starts_with("the agent in namespace theirs runs this cluster"), "{error}");
    assert!(!replica.lease.is_held());
}
