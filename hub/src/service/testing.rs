//! What the tests of the database tier share. `cargo xtask test` starts their PostgreSQL.

use serde_json::{Value, json};
use shipshape_crds::{
    Document, PolicyKey,
    selector::{ClusterSelector, Labels},
    status::Phase,
};
use shipshape_proto::v1::{self, Applied, Generation, Hello, PolicyStatus, Query, StatusReport};
use shipshape_transport::{PROTOCOL_VERSION, sha256};
use sqlx::{AssertSqlSafe, Connection, PgConnection, postgres::PgConnectOptions};
use uuid::Uuid;

use super::{ClusterOrders, NewToken, Page, Service};
use crate::{
    access::{Caller, Grant, Role},
    db,
    error::{CallError, CallResult},
    identity::SignOn,
    refusal::Refusal,
};

const SERVER_URL: &str = "SHIPSHAPE_TEST_DATABASE_URL";

/// The replica that has every session. Its clusters count as connected while a test holds `service.listen(REPLICA)`.
pub const REPLICA: i32 = 1;

/// A service on a new, migrated database that no other test uses.
pub async fn service() -> Service {
    service_with(SignOn::default()).await
}

pub async fn service_with(sign_on: SignOn) -> Service {
    let url = std::env::var(SERVER_URL).expect("this test needs PostgreSQL: run it with `cargo xtask test --fast`");
    let server: PgConnectOptions = url.parse().unwrap();
    let database = format!("test_{}", Uuid::new_v4().simple());
    let mut connection = PgConnection::connect_with(&server).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {database}"))).execute(&mut connection).await.unwrap();
    Service::open(server.database(&database), sign_on).await.unwrap()
}

/// A caller who may do everything, everywhere.
pub fn admin() -> Caller {
    let grant = Grant { role: Role::Admin, scope: selector("*"), clusters: None, namespaces: None };
    Caller::new("admin".into(), [0; 32], grant)
}

pub fn selector(text: &str) -> ClusterSelector {
    text.parse().unwrap()
}

/// Reads labels such as `env=prod,region=east`.
pub fn labels(text: &str) -> Labels {
    let pairs = text.split(',').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| (key.into(), value.into())).collect()
}

/// Panics unless the call was refused.
#[track_caller]
pub fn refusal<T>(result: CallResult<T>) -> Refusal {
    match result {
        Err(CallError::Refused(refusal)) => refusal,
        Err(CallError::Database(error)) => panic!("the database failed: {error}"),
        Ok(_) => panic!("the call was not refused"),
    }
}

/// Panics unless the call was refused with a message that contains `expected`.
#[track_caller]
pub fn assert_refused<T>(result: CallResult<T>, expected: &str) {
    let message = refusal(result).message;
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

/// Brings about what no call can, such as the passing of time.
pub async fn execute(service: &Service, sql: &'static str) {
    sqlx::query(sql).execute(&service.pool).await.unwrap();
}

/// The first page of a listing, with no filter.
pub async fn first_page(service: &Service, caller: &Caller) -> Page {
    service.page(None, caller).await.unwrap()
}

/// A page of a listing, as the admin sees it.
pub async fn page(service: &Service, query: Query) -> Page {
    service.page(Some(query), &admin()).await.unwrap()
}

/// The audit log as the admin sees it, the newest entry first.
pub async fn audit_log(service: &Service) -> Vec<v1::AuditEntry> {
    service.audit(&first_page(service, &admin()).await, &admin()).await.unwrap().items
}

/// An operator's token for the whole fleet. Its hash is that of its name.
pub fn new_token(name: &str) -> NewToken<'_> {
    let hash = sha256(name.as_bytes());
    NewToken { name, hash, role: Role::Operator, scope: selector("*"), namespaces: None, lifetime: None }
}

/// Stores a token, and returns it as a caller.
pub async fn caller_with(service: &Service, token: NewToken<'_>) -> Caller {
    let hash = token.hash;
    service.create_token(token, &admin()).await.unwrap();
    service.caller(&hash).await.unwrap()
}

/// A caller named `confined`, who is confined to the clusters that `scope` selects.
pub async fn confined(service: &Service, scope: &str) -> Caller {
    caller_with(service, NewToken { scope: selector(scope), ..new_token("confined") }).await
}

/// A caller named `team`, who is confined to one namespace.
pub async fn team(service: &Service, namespace: &str) -> Caller {
    caller_with(service, NewToken { namespaces: Some(vec![namespace.into()]), ..new_token("team") }).await
}

/// Adds a cluster, and returns its id. The hash of its join token is its name's bytes.
pub async fn add_cluster(service: &Service, name: &str, cluster_labels: &str) -> i32 {
    let request = v1::AddClusterRequest { name: name.into(), labels: labels(cluster_labels), ..Default::default() };
    service.add_cluster(&request, name.as_bytes(), &admin()).await.unwrap();
    let clusters = db::clusters::all(&service.pool).await.unwrap();
    clusters.iter().find(|cluster| cluster.name == name).unwrap().id
}

/// Adds a cluster, enrols it with the UID `uid-NAME`, and opens its session. Returns its id.
pub async fn join_cluster(service: &Service, name: &str, cluster_labels: &str) -> i32 {
    let cluster_id = add_cluster(service, name, cluster_labels).await;
    service.enrol(name.as_bytes(), &format!("uid-{name}"), &sha256(name.as_bytes())).await.unwrap();
    open_session(service, cluster_id, hello()).await;
    cluster_id
}

pub async fn open_session(service: &Service, cluster_id: i32, hello: Hello) -> ClusterOrders {
    service.open_session(cluster_id, Uuid::new_v4(), REPLICA, &hello).await.unwrap()
}

/// The hello of an agent of this version that holds nothing.
pub fn hello() -> Hello {
    Hello { protocol_version: PROTOCOL_VERSION, ..Hello::default() }
}

/// The hello of an agent that is too old to be served.
pub fn outdated_hello() -> Hello {
    Hello { protocol_version: 0, ..hello() }
}

/// The hello of an agent whose policies came from another database.
pub fn foreign_hello() -> Hello {
    Hello { accepted: Some(Generation { number: 7, id: Uuid::from_u128(7).to_string() }), ..hello() }
}

pub async fn newest_generation(service: &Service, cluster_id: i32) -> Generation {
    let desired = service.desired(&[cluster_id]).await.unwrap().remove(&cluster_id).unwrap();
    Generation { number: desired.generation.number, id: desired.generation.id }
}

/// Accepts a cluster's newest generation, as its agent would.
pub async fn accept(service: &Service, cluster_id: i32) {
    let generation = newest_generation(service, cluster_id).await;
    service.note_accepted(&[(cluster_id, generation)]).await.unwrap();
}

/// The revisions that a cluster should have.
pub async fn assigned(service: &Service, cluster_id: i32) -> Vec<v1::PolicyRevision> {
    let desired = service.desired(&[cluster_id]).await.unwrap().remove(&cluster_id).unwrap();
    let revisions = service.revisions(&desired.revisions).await.unwrap();
    revisions.into_iter().map(|(_, revision)| revision.message).collect()
}

/// The numbers of the revisions that a cluster should have.
pub async fn assigned_numbers(service: &Service, cluster_id: i32) -> Vec<u32> {
    assigned(service, cluster_id).await.iter().map(|revision| revision.revision).collect()
}

/// Reports, as the cluster's agent would, that each of its policies is in `phase`.
pub async fn report(service: &Service, cluster_id: i32, phase: Phase) {
    let statuses = assigned(service, cluster_id).await.into_iter().map(|revision| PolicyStatus {
        key: revision.key,
        revision_id: revision.revision_id,
        phase: phase.as_str().into(),
        message: "as reported".into(),
        ..PolicyStatus::default()
    });
    let report = StatusReport { reset: true, changed: statuses.collect(), ..StatusReport::default() };
    service.note_statuses(cluster_id, &report).await.unwrap();
}

/// A policy in the namespace `default` that deletes its ConfigMaps after `ttl_seconds`.
pub fn cleanup_policy(name: &str, ttl_seconds: u32) -> Value {
    json!({
        "apiVersion": "gc.kube-zen.io/v1alpha1",
        "kind": "GarbageCollectionPolicy",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {
            "targetResource": {"apiVersion": "v1", "kind": "ConfigMap"},
            "ttl": {"secondsAfterCreation": ttl_seconds},
        },
    })
}

/// A [`cleanup_policy`] that goes to the clusters labelled `ring=canary` first.
pub fn staged_policy(name: &str, ttl_seconds: u32) -> Value {
    let mut manifest = cleanup_policy(name, ttl_seconds);
    manifest["metadata"]["annotations"] = json!({"shipshape.dev/waves": "ring=canary"});
    manifest
}

pub fn budget(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "shipshape.dev/v1alpha1", "kind": "FleetBudget", "metadata": {"name": name}, "spec": spec})
}

pub fn key_of(manifest: &Value) -> PolicyKey {
    Document::parse(manifest).unwrap().key
}

/// Applies one document, in no set, to the clusters that `clusters` selects.
pub async fn apply_as(service: &Service, manifest: &Value, clusters: &str, caller: &Caller) -> CallResult<Applied> {
    let documents = [(Document::parse(manifest).unwrap(), selector(clusters))];
    Ok(service.apply(&documents, "", false, caller).await?.remove(0))
}

pub async fn apply(service: &Service, manifest: &Value, clusters: &str) -> Applied {
    apply_as(service, manifest, clusters, &admin()).await.unwrap()
}

/// Reviews each open rollout once.
pub async fn review_rollouts(service: &Service) {
    for policy_id in service.open_rollouts().await.unwrap() {
        service.review_rollout(policy_id, true).await.unwrap();
    }
}
