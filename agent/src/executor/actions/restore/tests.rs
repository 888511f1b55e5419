//! Restores against a scripted API server: the order of the requests, and what a refusal leads to.

use http::Method;
use serde_json::{Value, json};
use shipshape_core::cleanup::archive;
use shipshape_proto::v1::{RestoreOptions, RestoredObject};

use super::entry::restore;
use crate::{
    cluster::{Api, testing::ScriptedServer},
    config::Config,
};

const CLAIM: &str = "/api/v1/namespaces/shop/persistentvolumeclaims/data";
const CLAIMS: &str = "/api/v1/namespaces/shop/persistentvolumeclaims";
const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
const VOLUME: &str = "/api/v1/persistentvolumes/disk";

fn archived(kind: &str, namespace: &str, name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"namespace": namespace, "name": name, "uid": "old"}})
}

fn claim(annotations: Value) -> Value {
    let mut claim = archived("PersistentVolumeClaim", "shop", "data");
    claim["metadata"]["annotations"] = annotations;
    claim["spec"] = json!({"volumeName": "disk"});
    claim
}

/// A retained volume whose deadline has passed.
fn volume(resource_version: &str, claim_uid: &str, phase: &str) -> Value {
    let policy = json!({"kind": "GarbageCollectionPolicy", "namespace": "shop", "name": "tidy"});
    let retention = json!({
        "version": 1, "reclaimPolicy": "Delete", "since": "2020-01-01T00:00:00Z", "until": "2020-01-08T00:00:00Z",
        "claimUid": "old", "deletedBy": {"policy": policy, "revision": 1, "author": "ann"},
    });
    let claim_ref = json!({"namespace": "shop", "name": "data", "uid": claim_uid});
    json!({
        "metadata": {
            "name": "disk",
            "resourceVersion": resource_version,
            "labels": {"shipshape.dev/retained": "true"},
            "annotations": {"shipshape.dev/retention": retention.to_string()},
        },
        "spec": {"persistentVolumeReclaimPolicy": "Retain", "claimRef": claim_ref},
        "status": {"phase": phase},
    })
}

async fn restored(api: &Api, manifests: &[Value]) -> Vec<RestoredObject> {
    let texts: Vec<_> = manifests.iter().map(Value::to_string).collect();
    let archive = archive::join(&texts[0], &texts[1..]);
    let protections = Config::new("unused".into()).protections();
    restore(api, api, &protections, &archive, RestoreOptions::default()).await.unwrap().objects
}

fn as_agent(path: &str) -> String {
    format!("{path}?fieldManager=shipshape")
}

async fn expect_discovery(server: &mut ScriptedServer, kind: &str, plural: &str) {
    let resource = json!({"name": plural, "kind": kind, "namespaced": kind != "Namespace"});
    server.expect(Method::GET, "/api/v1").await.answer(&json!({"resources": [resource]}));
}

async fn expect_allowed(server: &mut ScriptedServer, kind: &str, plural: &str) {
    expect_discovery(server, kind, plural).await;
    server.expect(Method::POST, REVIEWS).await.answer(&json!({"status": {"allowed": true}}));
}

/// Answers with what was sent, under a new UID. Returns what was sent.
async fn expect_creation(server: &mut ScriptedServer, collection: &str) -> Value {
    let call = server.expect(Method::POST, &as_agent(collection)).await;
    let sent = call.body.clone();
    let mut created = sent.clone();
    created["metadata"]["uid"] = json!("new");
    call.answer(&created);
    sent
}

async fn expect_patch(server: &mut ScriptedServer, path: &str, answer: &Value) -> Value {
    let call = server.expect(Method::PATCH, &as_agent(path)).await;
    let sent = call.body.clone();
    call.answer(answer);
    sent
}

#[tokio::test(start_paused = true)]
async fn a_volume_is_never_free_to_take_and_gets_its_policy_back_only_once_it_is_bound() {
    let (mut server, api) = ScriptedServer::start();
    let script = async {
        expect_discovery(&mut server, "PersistentVolumeClaim", "persistentvolumeclaims").await;
        server.expect(Method::GET, CLAIM).await.fail(404, "not found");
        server.expect(Method::GET, VOLUME).await.answer(&volume("1", "old", "Released"));
        let postponement = expect_patch(&mut server, VOLUME, &volume("2", "old", "Released")).await;
        assert_eq!(postponement["metadata"]["resourceVersion"], "1");
        assert_eq!(postponement["spec"], json!({"persistentVolumeReclaimPolicy": "Retain"}));

        assert_eq!(expect_creation(&mut server, CLAIMS).await["spec"]["volumeName"], "disk");
        server.expect(Method::GET, VOLUME).await.answer(&volume("2", "old", "Released"));
        let binding = expect_patch(&mut server, VOLUME, &volume("3", "new", "Released")).await;
        assert_eq!(binding["spec"]["claimRef"]["uid"], "new");
        assert_eq!(binding["spec"].get("persistentVolumeReclaimPolicy"), None);

        server.expect(Method::GET, VOLUME).await.answer(&volume("3", "new", "Released"));
        server.expect(Method::GET, VOLUME).await.answer(&volume("4", "new", "Bound"));
        let put_back = expect_patch(&mut server, VOLUME, &json!({})).await;
        assert_eq!(put_back["metadata"]["resourceVersion"], "4");
        assert_eq!(put_back["spec"], json!({"persistentVolumeReclaimPolicy": "Delete"}));
        server.expect(Method::PATCH, &as_agent(CLAIM)).await.fail(403, "the claim is bound all the same");
    };
    let manifests = [claim(json!({}))];
    let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
    assert_eq!((objects[0].result.as_str(), objects[0].message.as_str()), ("Restored", ""));
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_volume_is_freed_under_the_restore_says_so_and_binds_to_no_other() {
    let provisioned = json!({"volume.kubernetes.io/storage-provisioner": "disks.example"});
    for (annotations, result) in [(provisioned, "Restored"), (json!({}), "Failed")] {
        let (mut server, api) = ScriptedServer::start();
        let script = async {
            expect_discovery(&mut server, "PersistentVolumeClaim", "persistentvolumeclaims").await;
            server.expect(Method::GET, CLAIM).await.fail(404, "not found");
            server.expect(Method::GET, VOLUME).await.answer(&volume("1", "old", "Released"));
            server.expect(Method::PATCH, &as_agent(VOLUME)).await.fail(409, "the controller was first");
            let mut freed = volume("2", "old", "Released");
            freed["spec"]["persistentVolumeReclaimPolicy"] = json!("Delete");
            server.expect(Method::GET, VOLUME).await.answer(&freed);
            if result == "Restored" {
                assert_eq!(expect_creation(&mut server, CLAIMS).await["spec"], json!({}));
            }
            server.expect_no_call().await;
        };
        let manifests = [claim(annotations)];
        let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
        assert_eq!(objects[0].result, result);
        assert_eq!(objects[0].message.contains("set its reclaim policy to Retain"), result == "Failed");
        assert_eq!(objects[0].message.matches("its volume disk has been freed").count(), 1, "{}", objects[0].message);
    }
}

#[tokio::test(start_paused = true)]
async fn the_refusal_of_a_secret_is_not_quoted() {
    const SECRETS: &str = "/api/v1/namespaces/shop/secrets";
    let (mut server, api) = ScriptedServer::start();
    let script = async {
        expect_discovery(&mut server, "Secret", "secrets").await;
        server.expect(Method::GET, &format!("{SECRETS}/login")).await.fail(404, "not found");
        let details = json!({"causes": [{"field": "data[password]", "message": "hunter2 is weak"}]});
        let status = json!({"code": 422, "message": "hunter2 is weak", "details": details});
        server.expect(Method::POST, &as_agent(SECRETS)).await.respond(422, &status);
        server.expect(Method::GET, &format!("{SECRETS}/login")).await.fail(404, "not found");
    };
    let manifests = [archived("Secret", "shop", "login")];
    let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
    let RestoredObject { result, message, .. } = &objects[0];
    assert_eq!(result, "Failed");
    assert!(message.contains("data[password]") && !message.contains("hunter2"), "{message}");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_for_a_namespace_that_is_terminating_or_protected() {
    let (mut server, api) = ScriptedServer::start();
    let script = async {
        expect_allowed(&mut server, "Namespace", "namespaces").await;
        expect_allowed(&mut server, "ConfigMap", "configmaps").await;
        let terminating = json!({"metadata": {"uid": "old", "deletionTimestamp": "2026-01-01T00:00:00Z"}});
        server.expect(Method::GET, "/api/v1/namespaces/shop").await.answer(&terminating);
        server.expect_no_call().await;
    };
    let manifests = [
        archived("Namespace", "", "shop"),
        archived("ConfigMap", "shop", "a"),
        archived("ConfigMap", "kube-system", "b"),
    ];
    let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
    for (object, cause) in objects.iter().zip(["still terminating", "it needs Namespace shop", "are protected"]) {
        assert!(object.result == "Failed" && object.message.contains(cause), "{object:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn in_a_new_namespace_an_object_is_looked_for_only_if_its_creation_is_refused() {
    const MAPS: &str = "/api/v1/namespaces/shop/configmaps";
    for result in ["Restored", "Remade"] {
        let (mut server, api) = ScriptedServer::start();
        let script = async {
            expect_allowed(&mut server, "Namespace", "namespaces").await;
            expect_allowed(&mut server, "ConfigMap", "configmaps").await;
            server.expect(Method::GET, "/api/v1/namespaces/shop").await.fail(404, "not found");
            expect_creation(&mut server, "/api/v1/namespaces").await;
            if result == "Restored" {
                expect_creation(&mut server, MAPS).await;
            } else {
                server.expect(Method::POST, &as_agent(MAPS)).await.fail(409, "already exists");
                server.expect(Method::GET, &format!("{MAPS}/a")).await.answer(&json!({"metadata": {"uid": "theirs"}}));
            }
            server.expect_no_call().await;
        };
        let mut manifests = [archived("Namespace", "", "shop"), archived("ConfigMap", "shop", "a")];
        manifests[1]["metadata"]["uid"] = json!("old-map");
        let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
        assert_eq!(objects[1].result, result);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_restored_into_a_namespace_that_is_someone_elses() {
    let (mut server, api) = ScriptedServer::start();
    let script = async {
        expect_allowed(&mut server, "Namespace", "namespaces").await;
        expect_allowed(&mut server, "Secret", "secrets").await;
        server.expect(Method::GET, "/api/v1/namespaces/shop").await.answer(&json!({"metadata": {"uid": "theirs"}}));
        server.expect_no_call().await;
    };
    let manifests = [archived("Namespace", "", "shop"), archived("Secret", "shop", "a")];
    let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
    assert_eq!([&objects[0].result, &objects[1].result], ["Exists", "Failed"]);
    assert!(objects[0].message.ends_with("shipshape.dev/restored-from=old"), "{}", objects[0].message);
}

#[tokio::test(start_paused = true)]
async fn an_account_that_came_with_the_namespace_is_remade_on_a_later_run_too_and_gets_its_secrets() {
    const BUILDER: &str = "/api/v1/namespaces/shop/serviceaccounts/builder";
    for (created, result) in [("2026-01-01T00:00:30Z", "Remade"), ("2026-01-01T00:05:00Z", "Exists")] {
        let (mut server, api) = ScriptedServer::start();
        let script = async {
            expect_allowed(&mut server, "Namespace", "namespaces").await;
            expect_allowed(&mut server, "ServiceAccount", "serviceaccounts").await;
            let annotations = json!({"shipshape.dev/restored-from": "old"});
            let metadata =
                json!({"uid": "new", "creationTimestamp": "2026-01-01T00:00:00Z", "annotations": annotations});
            server.expect(Method::GET, "/api/v1/namespaces/shop").await.answer(&json!({"metadata": metadata}));
            server.expect(Method::GET, BUILDER).await.answer(&json!({"metadata": {"creationTimestamp": created}}));
            if result == "Remade" {
                assert_eq!(expect_patch(&mut server, BUILDER, &json!({})).await["secrets"], json!([{"name": "git"}]));
            }
        };
        let mut manifests = [archived("Namespace", "", "shop"), archived("ServiceAccount", "shop", "builder")];
        manifests[1]["metadata"]["uid"] = json!("old-builder");
        manifests[1]["secrets"] = json!([{"name": "git"}]);
        let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
        assert_eq!(objects[1].result, result);
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_says_if_its_volume_had_been_let_go_and_names_no_claim_of_another_namespace() {
    for (claim_ref, note) in [
        (json!({"namespace": "shop", "name": "logs"}), "belongs to the claim shop/logs"),
        (json!({"namespace": "vault", "name": "keys"}), "belongs to a claim in another namespace"),
        (Value::Null, "cannot be vouched for"),
    ] {
        let (mut server, api) = ScriptedServer::start();
        let script = async {
            expect_discovery(&mut server, "PersistentVolumeClaim", "persistentvolumeclaims").await;
            server.expect(Method::GET, CLAIM).await.fail(404, "not found");
            server.expect(Method::GET, VOLUME).await.answer(&json!({"spec": {"claimRef": claim_ref}}));
            if claim_ref.is_null() {
                expect_creation(&mut server, CLAIMS).await;
                let bound = json!({"spec": {"claimRef": {"uid": "new"}}, "status": {"phase": "Bound"}});
                server.expect(Method::GET, VOLUME).await.answer(&bound);
                expect_patch(&mut server, CLAIM, &json!({})).await;
            }
        };
        let manifests = [claim(json!({}))];
        let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
        assert!(objects[0].message.ends_with(note), "{}", objects[0].message);
    }
}

const RUN: &str = "/apis/example.org/v1/namespaces/shop/runs/a";

fn run(status: Value) -> Value {
    let mut run = archived("Run", "shop", "a");
    run["apiVersion"] = json!("example.org/v1");
    run["status"] = status;
    run
}

async fn expect_discovery_of_runs(server: &mut ScriptedServer) {
    let resources = ["runs", "runs/status"].map(|name| json!({"name": name, "kind": "Run", "namespaced": true}));
    server.expect(Method::GET, "/apis/example.org/v1").await.answer(&json!({"resources": resources}));
}

#[tokio::test(start_paused = true)]
async fn a_finished_custom_resource_is_not_created_and_nor_is_its_pod() {
    let (mut server, api) = ScriptedServer::start();
    let script = async {
        expect_discovery_of_runs(&mut server).await;
        server.expect(Method::POST, REVIEWS).await.fail(403, "a review that fails counts as allowed");
        expect_allowed(&mut server, "Pod", "pods").await;
        server.expect(Method::GET, RUN).await.fail(404, "not found");
        expect_discovery_of_runs(&mut server).await;
        server.expect(Method::GET, "/api/v1/namespaces/shop/pods/step").await.fail(404, "not found");
        server.expect_no_call().await;
    };
    let mut manifests = [run(json!({"completionTime": "2020-01-01T00:00:00Z"})), archived("Pod", "shop", "step")];
    manifests[0]["metadata"]["uid"] = json!("run");
    manifests[1]["metadata"]["ownerReferences"] = json!([{"uid": "run"}]);
    let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
    assert_eq!([&objects[0].result, &objects[1].result], ["Failed", "LeftOut"]);
    assert!(objects.iter().all(|object| object.message.ends_with("--run-again")), "{objects:?}");
}

#[tokio::test(start_paused = true)]
async fn a_note_says_if_the_operator_was_first_to_write_a_status() {
    let (mut server, api) = ScriptedServer::start();
    let script = async {
        expect_discovery_of_runs(&mut server).await;
        server.expect(Method::GET, RUN).await.fail(404, "not found");
        let creation = server.expect(Method::POST, &as_agent("/apis/example.org/v1/namespaces/shop/runs")).await;
        creation.answer(&json!({"metadata": {"uid": "new"}}));
        let status = format!("{RUN}/status");
        server.expect(Method::PATCH, &as_agent(&status)).await.fail(409, "the operator was first");
        server
            .expect(Method::GET, &status)
            .await
            .answer(&json!({"metadata": {"uid": "new"}, "status": {"phase": "New"}}));
    };
    let manifests = [run(json!({"phase": "Ready"}))];
    let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
    assert_eq!(objects[0].result, "Restored");
    assert!(objects[0].message.starts_with("its operator wrote a new status"), "{}", objects[0].message);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_created_if_one_kind_may_not_be() {
    let (mut server, api) = ScriptedServer::start();
    let script = async {
        expect_allowed(&mut server, "Namespace", "namespaces").await;
        expect_discovery(&mut server, "Secret", "secrets").await;
        server.expect(Method::POST, REVIEWS).await.answer(&json!({"status": {"allowed": false}}));
        server.expect_no_call().await;
    };
    let secrets = ["a", "b"].map(|name| archived("Secret", "shop", name).to_string());
    let archive = archive::join(&archived("Namespace", "", "shop").to_string(), &secrets);
    let protections = Config::new("unused".into()).protections();
    let (result, ()) = tokio::join!(restore(&api, &api, &protections, &archive, RestoreOptions::default()), script);
    let Err(error) = result else { panic!("the restore went ahead") };
    assert!(error.to_string().contains("may not create secrets; in the agent's chart, add the kind to"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_pod_security_refuses_says_what_to_do() {
    const PODS: &str = "/api/v1/namespaces/shop/pods";
    let (mut server, api) = ScriptedServer::start();
    let script = async {
        expect_discovery(&mut server, "Pod", "pods").await;
        server.expect(Method::GET, &format!("{PODS}/bare")).await.fail(404, "not found");
        server.expect(Method::POST, &as_agent(PODS)).await.fail(403, "violates PodSecurity restricted:latest");
        server.expect(Method::GET, &format!("{PODS}/bare")).await.fail(404, "not found");
    };
    let manifests = [archived("Pod", "shop", "bare")];
    let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
    assert!(objects[0].message.contains("enforce on Namespace shop, restore again"), "{}", objects[0].message);
}

#[tokio::test(start_paused = true)]
async fn running_again_fails_for_a_pod_that_was_restored_as_finished_and_not_for_one_that_has_run() {
    for (gates, result) in [(json!([{"name": "shipshape.dev/finished"}]), "Failed"), (json!([]), "AlreadyRestored")] {
        let (mut server, api) = ScriptedServer::start();
        let mut pod = archived("Pod", "shop", "once");
        pod["status"] = json!({"phase": "Succeeded"});
        let live = json!({
            "metadata": {"uid": "new", "annotations": {"shipshape.dev/restored-from": "old"}},
            "spec": {"schedulingGates": gates},
            "status": {"phase": "Succeeded"},
        });
        let script = async {
            expect_discovery(&mut server, "Pod", "pods").await;
            server.expect(Method::GET, "/api/v1/namespaces/shop/pods/once").await.answer(&live);
            server.expect_no_call().await;
        };
        let archive = pod.to_string();
        let protections = Config::new("unused".into()).protections();
        let options = RestoreOptions { run_again: true, ..RestoreOptions::default() };
        let (report, ()) = tokio::join!(restore(&api, &api, &protections, &archive, options), script);
        let objects = report.unwrap().objects;
        assert_eq!(objects[0].result, result);
        assert!(objects[0].message.contains("delete it and restore"), "{}", objects[0].message);
    }
}

#[tokio::test(start_paused = true)]
async fn the_owner_of_a_secret_that_cannot_be_decrypted_is_not_created() {
    let (mut server, api) = ScriptedServer::start();
    let own_namespace = Config::new("unused".into()).protections().own_namespace;
    let keys = format!("/api/v1/namespaces/{own_namespace}/secrets/shipshape-archive-keys");
    let script = async {
        server.expect(Method::GET, &keys).await.fail(404, "not found");
        expect_allowed(&mut server, "ConfigMap", "configmaps").await;
        expect_allowed(&mut server, "Secret", "secrets").await;
        server.expect_no_call().await;
    };
    let secret = json!({
        "apiVersion": archive::ENCRYPTED_API_VERSION, "kind": archive::ENCRYPTED_KIND,
        "metadata": {"namespace": "shop", "name": "login"}, "type": "Opaque", "ownerUids": ["old"],
        "key": "gone", "nonce": "AAAAAAAAAAAAAAAA", "ciphertext": "AAAA",
    });
    let manifests = [archived("ConfigMap", "shop", "owner"), secret];
    let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
    assert_eq!(objects[0].message, "it needs Secret shop/login, which is not restored");
    assert!(objects[1].message.contains("the key gone"), "{}", objects[1].message);
}

#[tokio::test(start_paused = true)]
async fn an_object_that_is_about_to_go_with_its_terminating_owner_fails() {
    let (mut server, api) = ScriptedServer::start();
    let mut dependent = archived("ConfigMap", "shop", "a");
    dependent["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "top", "uid": "top"}]);
    let manifests = [dependent];
    let script = async {
        expect_discovery(&mut server, "ConfigMap", "configmaps").await;
        server.expect(Method::GET, "/api/v1/namespaces/shop/configmaps/a").await.answer(&manifests[0]);
        let owner = json!({"metadata": {"uid": "top", "deletionTimestamp": "2026-01-01T00:00:00Z"}});
        server.expect(Method::GET, "/api/v1/namespaces/shop/configmaps/top").await.answer(&owner);
        server.expect_no_call().await;
    };
    let (objects, ()) = tokio::join!(restored(&api, &manifests), script);
    assert_eq!(objects[0].result, "Failed");
    assert!(objects[0].message.starts_with("its owner ConfigMap top is still terminating"), "{}", objects[0].message);
}

#[tokio::test(start_paused = true)]
async fn an_autoscaler_that_had_scaled_to_zero_gets_that_condition_back() {
    let collection = "/apis/autoscaling/v2/namespaces/shop/horizontalpodautoscalers";
    let mut hpa = archived("HorizontalPodAutoscaler", "shop", "worker");
    hpa["apiVersion"] = json!("autoscaling/v2");
    hpa["status"] = json!({"conditions": [{"type": "ScaledToZero", "status": "True"}]});
    let (mut server, api) = ScriptedServer::start();
    let script = async {
        let resource = json!({"name": "horizontalpodautoscalers", "kind": hpa["kind"], "namespaced": true});
        server.expect(Method::GET, "/apis/autoscaling/v2").await.answer(&json!({"resources": [resource]}));
        server.expect(Method::GET, &format!("{collection}/worker")).await.fail(404, "not found");
        expect_creation(&mut server, collection).await;
        expect_patch(&mut server, &format!("{collection}/worker/status"), &hpa).await
    };
    let (objects, patch) = tokio::join!(restored(&api, std::slice::from_ref(&hpa)), script);
    assert_eq!(patch["status"], hpa["status"]);
    assert_eq!(objects[0].message, "");
}
