//! The agent's memory in a very large cluster, whose kubelets it reads itself.

use std::{fs, ops::Range, time::Duration};

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use shipshape_crds::pod_resources::{Amounts, ResourceName};
use shipshape_lab::{Cluster, ContainerReading, Hub, StandInKubelets, samples::PODS, tools};

use super::{
    client,
    figure::{Figure, Unit},
    footprint, gauge,
    objects::{self, DEPLOYMENTS, NODES},
    rest::{Request, Rest},
    size::Size,
    wait::{pause, poll_until, progress},
};

const REPLICAS: usize = 5;
/// Progress is shown after each so many pods.
const PODS_IN_A_STEP: usize = 10_000;

pub fn many_pods(size: &Size) -> Result<Vec<Figure>> {
    let pods = size.count(100_000);
    let nodes = size.count(3000);
    let workloads = pods.div_ceil(REPLICAS);
    let cluster = Cluster::start("east")?;
    let rest = Rest::new(&cluster, "admin")?;

    let kubelets = StandInKubelets::new(&cluster, "all")?;
    let start_node = |number| Ok(node(number, kubelets.start(move |_| readings(number, nodes, pods))?));
    let manifests = (0..nodes).map(start_node).collect::<Result<Vec<_>>>()?;
    rest.send_many(nodes, |number| Request::create(NODES, manifests[number].clone()))?;
    rest.send_many(workloads, |number| Request::create(DEPLOYMENTS, objects::deployment(number, REPLICAS)))?;
    for first in (0..pods).step_by(PODS_IN_A_STEP) {
        progress(format!("{first} of {pods} pods are running"));
        run_pods(&rest, first..pods.min(first + PODS_IN_A_STEP), nodes)?;
    }

    let hub = Hub::start()?;
    let interval = size.fixed_seconds(30, 1).as_secs();
    let flags = format!("{} --usage-interval {interval}s {}", kubelets.agent_flags(), footprint::webhook_flag()?);
    let mut agent = hub.join(&cluster, &flags)?;
    let pid = agent.process().id();
    progress(format!("the agent is process {pid}"));
    client::apply(&mut client::connect(&hub)?, &[objects::rightsizing_policy(&cluster.name)])?;
    poll_until("every workload has its advice", size.fixed_seconds(30, 1), || {
        let advised = footprint::created_recommendations(&cluster)?;
        progress(format!("{advised} of {workloads} Recommendations, and {:.0} MB", gauge::resident_megabytes(pid)?));
        Ok(advised >= workloads)
    })?;
    if !size.is_trial() {
        // The first survey begins at a random time in the first five minutes.
        poll_until("the agent has made its survey", Duration::from_secs(5), || {
            Ok(hub.get("surveys")?.iter().any(|survey| survey["surveyedAt"].is_string()))
        })?;
    }
    pause(size.seconds(60))?;

    let peak = gauge::peak_megabytes(pid)?;
    let limit = chart_limit_megabytes()?;
    let figure = Figure::new(format!("Agent's peak memory, {pods} pods on {nodes} nodes"), peak, Unit::Megabytes);
    Ok(vec![figure.beside("the chart's limit", limit).at_most(limit.min(400.0))])
}

/// `kubelet` has the fields of the status that lead to the node's kubelet.
fn node(number: usize, kubelet: Value) -> Value {
    let name = objects::node_name(number);
    let labels = json!({
        "kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64",
        "node.kubernetes.io/instance-type": "large", "topology.kubernetes.io/region": "north",
        "topology.kubernetes.io/zone": format!("north-{}", number % 3), "pool": format!("pool-{}", number % 10),
    });
    let mut status = kubelet;
    status["allocatable"] = objects::node_status()["allocatable"].take();
    status["conditions"] = json!([{"type": "Ready", "status": "True"}]);
    json!({"metadata": {"name": name, "labels": labels}, "status": status})
}

/// The pods are dealt out to the nodes in turn.
fn run_pods(rest: &Rest, numbers: Range<usize>, nodes: usize) -> Result<()> {
    let pod = |index: usize| {
        let number = numbers.start + index;
        let mut pod = objects::pod(number, number / REPLICAS);
        pod["spec"]["nodeName"] = objects::node_name(number % nodes).into();
        pod
    };
    rest.send_many(numbers.len(), |index| Request::create(PODS, pod(index)))?;
    let status = objects::running_status(&pod(0), Timestamp::now() - SignedDuration::from_hours(1));
    rest.send_many(numbers.len(), |index| {
        Request::merge_patch(format!("{PODS}/{}/status", pod_name(numbers.start + index)), status.clone())
    })
}

fn pod_name(number: usize) -> String {
    objects::pod_name(number, number / REPLICAS)
}

/// Each pod uses less than it requests, so none is raised. None is lowered in the first day.
fn readings(node: usize, nodes: usize, pods: usize) -> Vec<ContainerReading> {
    let reading = |number| ContainerReading { pod: pod_name(number), millicores: 100, memory_bytes: 200 << 20 };
    (node..pods).step_by(nodes).map(reading).collect()
}

fn chart_limit_megabytes() -> Result<f64> {
    let text = fs::read_to_string(tools::workspace().join("deploy/charts/shipshape-agent/values.yaml"))?;
    let mut values: Value = serde_saphyr::from_str(&text)?;
    let limits: Amounts = serde_json::from_value(values["resources"]["limits"].take())?;
    Ok(limits.amount(ResourceName::Memory).context("the chart has no memory limit")? as f64 / 1e6)
}
