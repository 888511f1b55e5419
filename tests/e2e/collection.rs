//! What the agent collects, judged by what the hub has stored.

mod inputs;
mod kubelets;
mod managed;
mod metrics_api;
mod options;
mod prometheus;
mod replicas;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shipshape_core::usage::{Block, Details, Sample, Slot};
use shipshape_lab::{
    Agent, Cluster, Database, Prometheus, eventually,
    samples::{IMAGE, container},
    until,
};

use crate::fixtures::*;

const CPU: &str = "container_cpu_usage_seconds_total";
const MEMORY: &str = "container_memory_working_set_bytes";
const MEBIBYTE: f64 = 1_048_576.0;
const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// Flags with which the present is read at once.
const PROMPTLY: &str = "--usage-interval 1s --prometheus-delay 1s";

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

fn from_hex(hex: &str) -> Result<Vec<u8>> {
    let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16));
    Ok(bytes.collect::<Result<Vec<_>, _>>()?)
}

/// The different CPU readings, in rising order. A slot that holds only a container's first scrape has none.
fn levels(samples: &[Sample]) -> Vec<u32> {
    samples.iter().filter_map(Sample::cpu_reading).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The slots that the hub has stored, in order of time, under the key `Kind/name container`.
fn stored_slots(database: &Database) -> Result<BTreeMap<String, Vec<Slot>>> {
    let rows = database.sql(
        "SELECT workload || ' ' || container, encode(open_slots, 'hex'), string_agg(day || ':' || encode(body, 'hex'), ' ')
         FROM series JOIN usage_blocks ON series_id = series.id GROUP BY series.id",
    )?;
    let mut stored = BTreeMap::<String, Vec<Slot>>::new();
    for row in rows.lines() {
        let [series, open, days] = row.split('|').collect::<Vec<_>>().try_into().ok().context("three columns")?;
        let mut blocks = BTreeMap::<i64, Block>::new();
        for (day, body) in days.split(' ').filter_map(|day| day.split_once(':')) {
            blocks.insert(day.parse()?, Block::decode(&from_hex(body)?)?);
        }
        for (start, detail) in Details::decode(&from_hex(open)?)?.slots {
            blocks.entry(Block::day_of(start)).or_default().merge(&detail);
        }
        stored.entry(series.into()).or_default().extend(blocks.iter().flat_map(|(day, block)| block.slots(*day)));
    }
    Ok(stored)
}

/// Like [`stored_slots`], with each slot's peaks alone.
fn stored(database: &Database) -> Result<BTreeMap<String, Vec<Sample>>> {
    let peaks = |slot: &Slot| Sample {
        at: slot.at,
        cpu_millicores: slot.peak_millicores,
        memory_bytes: slot.peak_memory_bytes,
    };
    let stored = stored_slots(database)?.into_iter();
    Ok(stored.map(|(series, slots)| (series, slots.iter().map(peaks).collect())).collect())
}

fn await_series(database: &Database, expected: &[&str]) -> Result<BTreeMap<String, Vec<Sample>>> {
    eventually("the hub has these series and no others", || {
        let stored = stored(database)?;
        ensure!(stored.keys().eq(expected), "it has {:?}, not {expected:?}", stored.keys());
        Ok(stored)
    })
}

fn last_sample(database: &Database, workload: &str) -> Result<i64> {
    let last = database.sql(&format!("SELECT max(last_sample) FROM series WHERE workload = '{workload}'"))?;
    last.parse().with_context(|| format!("{workload} has no sample"))
}

fn await_sample_after(database: &Database, workload: &str, time: i64) -> Result<()> {
    until(&format!("{workload} has a newer sample"), true, || Ok(last_sample(database, workload)? > time))
}

fn await_log(agent: &mut Agent, part: &str) -> Result<()> {
    agent.process().ready(part, |process| process.log().contains(part).then_some(()).context("it is not logged"))
}

/// Writes steady usage, scraped every `every` seconds, with as many MiB as millicores. The series are for the container
/// `app` in `default`, unless `labels` say otherwise.
fn scrape(prometheus: &Prometheus, labels: &str, times: Range<i64>, every: usize, millicores: u32) -> Result<()> {
    let labels = format!("namespace=default container=app {labels}");
    let millicores = f64::from(millicores);
    let times = times.step_by(every);
    prometheus.write(CPU, &labels, times.clone().map(|at| (at, (at % (1 << 30)) as f64 * millicores / 1000.0)))?;
    prometheus.write(MEMORY, &labels, times.map(|at| (at, millicores * MEBIBYTE)))
}

fn create_pods(cluster: &Cluster, names: &[&str]) -> Result<()> {
    for name in names {
        cluster.create_pod(name, &json!({}), &container("10m", "16Mi"))?;
    }
    Ok(())
}

fn template(name: &str) -> Value {
    let spec = json!({"containers": [container("10m", "16Mi")], "terminationGracePeriodSeconds": 0});
    json!({"metadata": {"labels": {"app": name}}, "spec": spec})
}

fn job_spec(name: &str) -> Value {
    json!({"template": template(name).with("spec.restartPolicy", "Never")})
}

fn workload(kind: &str, name: &str) -> Value {
    let (group, spec) = match kind {
        "Job" => ("batch", job_spec(name)),
        "CronJob" => ("batch", json!({"schedule": "@daily", "suspend": true, "jobTemplate": {"spec": job_spec(name)}})),
        _ => ("apps", json!({"selector": {"matchLabels": {"app": name}}, "template": template(name)})),
    };
    json!({"apiVersion": format!("{group}/v1"), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Creates one workload of each kind. `web` has the native sidecar `proxy`, and the init container `setup`, which runs
/// `script`.
fn create_workloads(cluster: &Cluster, script: &str) -> Result<()> {
    define_widgets(cluster)?;
    let uid = cluster.create(WIDGETS, &widget("shop"))?["metadata"]["uid"].take();
    let owner =
        json!({"apiVersion": "example.org/v1", "kind": "Widget", "name": "shop", "uid": uid, "controller": true});
    let init = json!([
        {"name": "proxy", "image": IMAGE, "restartPolicy": "Always"},
        {"name": "setup", "image": IMAGE, "command": ["sh", "-c", script]},
    ]);
    cluster.apply(&documents(&[
        workload("Deployment", "web").with("spec.template.spec.initContainers", init),
        workload("StatefulSet", "db"),
        workload("DaemonSet", "logs"),
        workload("CronJob", "report"),
        workload("Job", "once"),
        workload("ReplicaSet", "shop-5d9c7b6f84").with("metadata.ownerReferences", json!([owner])),
    ]))?;
    create_pods(cluster, &["bare"])
}
