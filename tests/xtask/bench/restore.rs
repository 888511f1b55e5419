//! How long `shipshape restore` takes to bring back a namespace, beside `kubectl create` of the same objects.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shipshape_lab::{Cluster, Hub, samples::container};

use super::{
    client,
    figure::{Figure, Unit},
    objects,
    size::Size,
    wait::{POLL_INTERVAL, pause, poll_until, progress},
};

/// The benchmark's own objects have this label, and those that controllers add do not.
const LABEL: &str = "benchmark";
const KINDS: &str = "configmaps,secrets,serviceaccounts,services,deployments";

pub fn namespace(size: &Size) -> Result<Vec<Figure>> {
    let count = size.count(1000);
    let mut cluster = Cluster::start("east")?;
    cluster.start_controllers()?;
    let hub = Hub::start()?;
    let _agent = hub.join(&cluster, "")?;
    client::apply(&mut client::connect(&hub)?, &[policy()])?;

    // The first round must not pay for the controllers' start, or for filling kubectl's cache.
    poll_until("the controllers are at work", POLL_INTERVAL, || {
        Ok(!cluster.get("/api/v1/namespaces/default/serviceaccounts/default")?.is_null())
    })?;
    cluster.kubectl("create --dry-run=client -f -", &manifests("shop", count.min(10)).to_string())?;

    let mut create_seconds = vec![];
    let mut restore_seconds = vec![];
    for round in 1..=size.rounds(3) {
        let name = format!("shop-{round}");
        let list = manifests(&name, count).to_string();
        let created_in = seconds_of(|| cluster.kubectl("create -f -", &list))?;
        await_controllers(size)?;
        let id = have_deleted(&cluster, &hub, &name)?;
        let restored_in = seconds_of(|| hub.run(&format!("restore {id}")))?;
        let restored = cluster.kubectl(&format!("get {KINDS} -n {name} -l {LABEL} -o name"), "")?.lines().count();
        ensure!(restored == count, "{restored} objects were restored, of {count}");
        progress(format!("round {round}: created in {created_in:.2} s, and restored in {restored_in:.2} s"));
        create_seconds.push(created_in);
        restore_seconds.push(restored_in);
        await_controllers(size)?;
    }
    let work = format!("Restoring a namespace of {count} objects");
    Ok(vec![Figure::paired(work, &restore_seconds, Unit::Seconds, "kubectl create", &create_seconds).with_factor(2.0)])
}

fn seconds_of(command: impl FnOnce() -> Result<String>) -> Result<f64> {
    let started = Instant::now();
    command()?;
    Ok(started.elapsed().as_secs_f64())
}

/// The controllers are rate-limited, and their work for one contender must not slow the other down.
fn await_controllers(size: &Size) -> Result<()> {
    pause(size.fixed_seconds(size.count(20) as u64, 0))
}

fn policy() -> Value {
    let ttl = json!({"secondsAfterCreation": 1});
    let mut policy = objects::policy("previews", objects::NAMESPACE, json!({"temp": "true"}), ttl);
    policy["kind"] = "ClusterGarbageCollectionPolicy".into();
    policy["metadata"] = json!({"name": "previews", "annotations": policy["metadata"]["annotations"]});
    policy
}

/// Has the agent delete the namespace, and returns the id of the record once the namespace has gone.
fn have_deleted(cluster: &Cluster, hub: &Hub, namespace: &str) -> Result<String> {
    let path = format!("/api/v1/namespaces/{namespace}");
    cluster.patch(&path, &json!({"metadata": {"labels": {"temp": "true"}}}))?;
    let mut records = vec![];
    poll_until("the namespace has gone, and is on record", Duration::from_millis(500), || {
        if cluster.get(&path)?.is_null() {
            records = hub.get(&format!("deletions --name {namespace}"))?;
        }
        Ok(!records.is_empty())
    })?;
    Ok(records[0]["id"].as_str().context("the record has no id")?.into())
}

/// A List of a Namespace and `count` objects in it.
fn manifests(namespace: &str, count: usize) -> Value {
    let mut items = vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})];
    for number in 0..count {
        let mut item = object(number);
        item["metadata"] =
            json!({"name": format!("object-{number}"), "namespace": namespace, "labels": {LABEL: "yes"}});
        items.push(item);
    }
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

/// Each ten objects are a Deployment, a Service, a ServiceAccount, three Secrets and four ConfigMaps.
fn object(number: usize) -> Value {
    let labels = json!({"app": objects::deployment_name(number / 10)});
    let data = json!({"text": "x".repeat(1024)});
    match number % 10 {
        0 => {
            let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container("10m", "16Mi")]}});
            let spec = json!({"replicas": 1, "selector": {"matchLabels": labels}, "template": template});
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "spec": spec})
        }
        1 | 4 | 5 => json!({"apiVersion": "v1", "kind": "Secret", "stringData": data}),
        2 => json!({"apiVersion": "v1", "kind": "Service", "spec": {"selector": labels, "ports": [{"port": 80}]}}),
        3 => json!({"apiVersion": "v1", "kind": "ServiceAccount"}),
        _ => json!({"apiVersion": "v1", "kind": "ConfigMap", "data": data}),
    }
}
