//! The policies and Kubernetes objects that the benchmarks create.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::rest::CONCURRENT_CALLS;

pub const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
pub const NODES: &str = "/api/v1/nodes";
pub const PODS_ON_A_NODE: usize = 100;
const POD_TEMPLATE_HASH: &str = "7d9c6b5f4d";

pub struct TargetKind {
    api_version: &'static str,
    kind: &'static str,
}

pub const CONFIG_MAP: TargetKind = TargetKind { api_version: "v1", kind: "ConfigMap" };
pub const NAMESPACE: TargetKind = TargetKind { api_version: "v1", kind: "Namespace" };
pub const JOB: TargetKind = TargetKind { api_version: "batch/v1", kind: "Job" };

/// A clean-up policy in `default`, whose own limits are too high to matter.
pub fn policy(name: &str, target: TargetKind, labels: Value, ttl: Value) -> Value {
    let TargetKind { api_version, kind } = target;
    json!({
        "apiVersion": "gc.kube-zen.io/v1alpha1",
        "kind": "GarbageCollectionPolicy",
        "metadata": {"name": name, "namespace": "default", "annotations": {"shipshape.dev/clusters": "*"}},
        "spec": {
            "targetResource": {"apiVersion": api_version, "kind": kind, "labelSelector": {"matchLabels": labels}},
            "ttl": ttl,
            "behavior": {"maxDeletionsPerSecond": 100_000, "batchSize": CONCURRENT_CALLS, "maxDue": 1_000_000},
        },
    })
}

/// Drops the cluster selector, which only a hub's policy may have.
pub fn as_local(policy: &Value) -> Value {
    let mut local = policy.clone();
    local["metadata"]["annotations"] = json!({});
    local
}

pub fn config_map_policy(name: &str, labels: Value, ttl_seconds: usize) -> Value {
    policy(name, CONFIG_MAP, labels, json!({"secondsAfterCreation": ttl_seconds}))
}

/// Resizes every workload of `default` in place, in one cluster.
pub fn rightsizing_policy(cluster: &str) -> Value {
    let annotations = json!({"shipshape.dev/clusters": format!("name={cluster}")});
    json!({
        "apiVersion": "shipshape.dev/v1alpha1",
        "kind": "RightsizingPolicy",
        "metadata": {"name": "right-size", "namespace": "default", "annotations": annotations},
        "spec": {"targetWorkloads": {"namespace": "default"}, "mode": "InPlace"},
    })
}

/// Like many real names, this is too long for the agent to hold without an allocation.
pub fn config_map_name(number: usize) -> String {
    format!("generated-settings-of-a-preview-{number}")
}

pub fn config_map(number: usize, labels: Value, bytes: usize) -> Value {
    json!({"metadata": {"name": config_map_name(number), "labels": labels}, "data": {"text": "x".repeat(bytes)}})
}

pub fn deployment_name(workload: usize) -> String {
    format!("app-{workload}")
}

pub fn pod_name(number: usize, workload: usize) -> String {
    format!("{}-{POD_TEMPLATE_HASH}-{number}", deployment_name(workload))
}

pub fn node_name(number: usize) -> String {
    format!("node-{number}")
}

/// A replica of a Deployment, with the fields that such a pod usually has.
pub fn pod(number: usize, workload: usize) -> Value {
    let app = deployment_name(workload);
    let replica_set = format!("{app}-{POD_TEMPLATE_HASH}");
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": replica_set, "uid": app, "controller": true});
    json!({
        "metadata": {"name": pod_name(number, workload), "labels": pod_labels(workload), "ownerReferences": [owner]},
        "spec": pod_spec(number),
    })
}

/// Its template is that of its first pod, if the pods of all workloads are numbered in one sequence.
pub fn deployment(workload: usize, replicas: usize) -> Value {
    let labels = pod_labels(workload);
    let template = json!({"metadata": {"labels": labels}, "spec": pod_spec(workload * replicas)});
    json!({
        "metadata": {"name": deployment_name(workload)},
        "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
    })
}

fn pod_labels(workload: usize) -> Value {
    json!({"app.kubernetes.io/name": deployment_name(workload), "pod-template-hash": POD_TEMPLATE_HASH, "team": "shop"})
}

fn pod_spec(number: usize) -> Value {
    let variables: Vec<Value> =
        (0..8).map(|index| json!({"name": format!("SETTING_{index}"), "value": "a value of a usual length"})).collect();
    let container = json!({
        "name": "app", "image": "example.org/app:1.2.3", "env": variables, "ports": [{"containerPort": 8080}],
        "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}},
        "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"memory": "1Gi"}},
    });
    json!({"containers": [container], "nodeName": node_name(number / PODS_ON_A_NODE), "terminationGracePeriodSeconds": 0})
}

/// What a kubelet writes of `pod` once it is ready, with the size that its spec has.
pub fn running_status(pod: &Value, since: Timestamp) -> Value {
    let since = format!("{since:.0}");
    let container = &pod["spec"]["containers"][0];
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|name| json!({"type": name, "status": "True", "lastTransitionTime": since}));
    let container_status = json!({
        "name": container["name"], "image": container["image"], "imageID": format!("example.org/app@sha256:{:064}", 1),
        "containerID": format!("containerd://{:064}", 2), "ready": true, "started": true, "restartCount": 0,
        "state": {"running": {"startedAt": since}}, "resources": container["resources"],
    });
    json!({"status": {
        "phase": "Running", "startTime": since, "conditions": conditions, "containerStatuses": [container_status],
    }})
}

pub fn node_status() -> Value {
    json!({"allocatable": {"cpu": "64", "memory": "256Gi", "pods": "110"}})
}
