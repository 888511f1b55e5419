//! How long a raise takes, from the kubelet's answer to the resize call, in a real cluster of a busy hub.

use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde_json::json;
use shipshape_lab::{Call, Cluster, ContainerReading, StandInKubelets, samples::PODS};

use super::{
    client,
    figure::{Figure, Unit, median, percentile},
    fleet::Fleet,
    footprint,
    objects::{self, DEPLOYMENTS, NODES},
    size::Size,
    wait::{POLL_INTERVAL, pause, poll_until, progress},
};

/// With one in each interval, the raises span a whole slot, and so meet the hub at its busiest too.
const RAISES: usize = 30;
const REQUESTED_MEMORY: &str = "128Mi";
const CALM_BYTES: u64 = 32 << 20;
const SURGE_BYTES: u64 = 256 << 20;

/// What the kubelet reports. Each pod is the only one of its workload, and they surge one after another.
#[derive(Default)]
struct Surges {
    /// The pods with lower numbers than this use more memory than they request.
    count: usize,
    /// When the kubelet first reported each of those.
    reported_at: Vec<Timestamp>,
}

impl Surges {
    fn read(&mut self, pods: usize) -> Vec<ContainerReading> {
        self.reported_at.resize(self.count, Timestamp::now());
        let reading = |number| ContainerReading {
            pod: objects::pod_name(number, number),
            millicores: 100,
            memory_bytes: if number < self.count { SURGE_BYTES } else { CALM_BYTES },
        };
        (0..pods).map(reading).collect()
    }
}

pub fn latency(size: &Size, fleet: &mut Fleet) -> Result<Vec<Figure>> {
    let pods = size.rounds(RAISES);
    let cluster = Cluster::start("west")?;
    let surges = Arc::<Mutex<Surges>>::default();
    let kubelets = start_node(&cluster, pods, surges.clone())?;
    for number in 0..pods {
        run_workload(&cluster, number)?;
    }
    // This is the shortest interval at which an agent holds its samples back, as it does by default.
    let interval = size.fixed_seconds(10, 1);
    let flags = format!("{} --usage-interval {}s", kubelets.agent_flags(), interval.as_secs());
    let _agent = fleet.hubs[0].join(&cluster, &flags)?;
    client::apply(&mut fleet.client, &[objects::rightsizing_policy(&cluster.name)])?;
    poll_until(
        "every workload has its advice",
        interval,
        || Ok(footprint::created_recommendations(&cluster)? >= pods),
    )?;
    pause(2 * interval)?;

    let mut delays_ms = vec![];
    for number in 0..pods {
        surges.lock().count += 1;
        let name = objects::pod_name(number, number);
        let resized_at = await_resize(&cluster, &name)?.at;
        let reported_at = surges.lock().reported_at.get(number).copied();
        let reported_at = reported_at.with_context(|| format!("{name} was resized before its surge"))?;
        let delay_ms = resized_at.duration_since(reported_at).as_secs_f64() * 1e3;
        progress(format!("raise {} of {pods}: {delay_ms:.0} ms", number + 1));
        delays_ms.push(delay_ms);
        report_running(&cluster, &name)?;
    }
    let work = format!("From a sample that calls for a raise to the resize call, beside {}, median", fleet.shape());
    Ok(vec![
        Figure::new(work, median(&delays_ms), Unit::Milliseconds).at_most(2000.0),
        Figure::new(format!("The slowest of those {pods}"), percentile(&delays_ms, 1.0), Unit::Milliseconds)
            .at_most(2000.0),
    ])
}

fn start_node(cluster: &Cluster, pods: usize, surges: Arc<Mutex<Surges>>) -> Result<StandInKubelets> {
    let node = objects::node_name(0);
    let kubelets = StandInKubelets::new(cluster, &node)?;
    let mut status =
        kubelets.start(move |path| if path == "/metrics/resource" { surges.lock().read(pods) } else { vec![] })?;
    status["allocatable"] = objects::node_status()["allocatable"].take();
    status["capacity"] = status["allocatable"].clone();
    cluster.add_stand_in_node(&node, 1)?;
    cluster.patch(&format!("{NODES}/{node}/status"), &json!({"status": status}))?;
    Ok(kubelets)
}

fn run_workload(cluster: &Cluster, number: usize) -> Result<()> {
    let mut deployment = objects::deployment(number, 1);
    let mut pod = objects::pod(number, number);
    for spec in [&mut deployment["spec"]["template"]["spec"], &mut pod["spec"]] {
        spec["containers"][0]["resources"]["requests"]["memory"] = REQUESTED_MEMORY.into();
    }
    cluster.create(DEPLOYMENTS, &deployment)?;
    cluster.create(PODS, &pod)?;
    report_running(cluster, &objects::pod_name(number, number))
}

/// The pod seems to have started long ago, so that it has settled.
fn report_running(cluster: &Cluster, name: &str) -> Result<()> {
    let path = format!("{PODS}/{name}");
    let pod = cluster.get(&path)?;
    let created_at: Timestamp = pod["metadata"]["creationTimestamp"].as_str().context("the pod has gone")?.parse()?;
    let status = objects::running_status(&pod, created_at - SignedDuration::from_hours(1));
    cluster.patch(&format!("{path}/status"), &status).map(drop)
}

/// Returns the first call that resized the pod.
fn await_resize(cluster: &Cluster, pod: &str) -> Result<Call> {
    let path = format!("{PODS}/{pod}/resize");
    let is_resize = |call: &Call| call.uri.starts_with(&path) && !call.uri.contains("dryRun") && call.code < 300;
    let mut resize = None;
    poll_until("the pod is resized", POLL_INTERVAL, || {
        resize = cluster.calls()?.into_iter().find(is_resize);
        Ok(resize.is_some())
    })?;
    resize.context("there was no resize")
}
