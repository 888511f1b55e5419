//! What an agent that is joined to a hub takes: memory, processor time and calls.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use shipshape_lab::{
    Agent, Call, Cluster, Hub, Prometheus, free_port, output,
    samples::{CONFIG_MAPS, PODS},
};
use shipshape_proto::v1::Policy;

use super::{
    figure::{Figure, Unit},
    gauge,
    objects::{self, DEPLOYMENTS, NODES, PODS_ON_A_NODE},
    rest::{Request, Rest},
    size::Size,
    wait::{RUNTIME, pause, poll_until},
};

const CHANGES_A_SECOND: u32 = 200;
const REPLICAS: usize = 5;
const SECOND: Duration = Duration::from_secs(1);

/// Measures memory with many objects, and whether the cost of one object's change depends on the number of policies.
pub fn objects(size: &Size) -> Result<Vec<Figure>> {
    let count = size.count(100_000);
    let many = size.count(1000);
    let few = 10.min(many - 1);
    let cluster = Cluster::start("east")?;
    let hub = Hub::start()?;
    let idle_memory = idle_memory(size, &cluster, &hub)?;

    let rest = Rest::new(&cluster, "admin")?;
    rest.send_many(count, |number| {
        let labels =
            json!({share_label(many): (number % many).to_string(), share_label(few): (number % few).to_string()});
        Request::create(CONFIG_MAPS, objects::config_map(number, labels, 2048))
    })?;
    replace_policies(&hub, many)?;
    let mut agent = start_enrolled_agent(&cluster, &hub)?;
    let pid = agent.process().id();

    // Under `many` policies, the first list is all one policy's, and the other two are spread over the rest.
    let of_one_policy: Vec<usize> = (0..count).step_by(many).collect();
    let of_other_policies = (0..count).filter(|number| number % many > 0);
    let first_third: Vec<usize> = of_other_policies.clone().take(count / 3).collect();
    let second_third: Vec<usize> = of_other_policies.skip(count / 3).take(count / 3).collect();

    await_matched(&hub, many, count)?;
    let cost_with_many = cost_of_a_change(size, &rest, pid, &of_one_policy)?;
    let spread_cost_with_many = cost_of_a_change(size, &rest, pid, &first_third)?;
    let peak_memory = gauge::peak_megabytes(pid)?;

    replace_policies(&hub, few)?;
    await_matched(&hub, few, count)?;
    // A short run may measure no tick at all, and a baseline must not be zero.
    let cost_with_few = cost_of_a_change(size, &rest, pid, &of_one_policy)?.max(1.0);
    let spread_cost_with_few = cost_of_a_change(size, &rest, pid, &second_third)?.max(1.0);

    let peak_work = format!("Agent's peak memory, {count} objects of 2 KB under {many} policies");
    let change_work = format!("One object's change, under {many} policies");
    let baseline = format!("under {few}");
    Ok(vec![
        Figure::new("Agent's memory, idle", idle_memory.resident, Unit::Megabytes).at_most(24.2),
        Figure::new("Of that, what is not the program's file", idle_memory.anonymous, Unit::Megabytes),
        Figure::new(peak_work, peak_memory, Unit::Megabytes).at_most(77.8),
        Figure::new(change_work, cost_with_many, Unit::Microseconds).against(&baseline, cost_with_few, 2.0),
        Figure::new("The same, when each change is another policy's", spread_cost_with_many, Unit::Microseconds)
            .beside(&baseline, spread_cost_with_few),
    ])
}

/// In megabytes.
struct IdleMemory {
    resident: f64,
    anonymous: f64,
}

/// Joins the cluster to the hub, and measures the agent. The agent then stops, and the cluster stays enrolled.
fn idle_memory(size: &Size, cluster: &Cluster, hub: &Hub) -> Result<IdleMemory> {
    let mut agent = hub.join(cluster, &webhook_flag()?)?;
    pause(size.seconds(10))?;
    let pid = agent.process().id();
    Ok(IdleMemory { resident: gauge::resident_megabytes(pid)?, anonymous: gauge::anonymous_megabytes(pid)? })
}

fn start_enrolled_agent(cluster: &Cluster, hub: &Hub) -> Result<Agent> {
    Agent::start(cluster, &format!("{} {}", hub.agent_flags(), webhook_flag()?))
}

pub fn webhook_flag() -> Result<String> {
    Ok(format!("--webhook-listen 127.0.0.1:{}", free_port()?))
}

/// The key of the label whose value says which of this many policies selects an object.
fn share_label(policies: usize) -> String {
    format!("of-{policies}")
}

/// Replaces all policies with `count` new ones, each of which selects its share of the objects.
fn replace_policies(hub: &Hub, count: usize) -> Result<()> {
    let policy = |number: usize| {
        let labels = json!({share_label(count): number.to_string()});
        objects::config_map_policy(&format!("of-{count}-{number}"), labels, 9_000_000)
    };
    let policies: Vec<Value> = (0..count).map(policy).collect();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": policies});
    output(&mut hub.client("apply -f - --set all --prune"), &list.to_string())?;
    Ok(())
}

fn await_matched(hub: &Hub, policy_count: usize, object_count: usize) -> Result<()> {
    poll_until("every object is matched", 2 * SECOND, || {
        let policies: Vec<Policy> = serde_json::from_value(hub.get("policies")?.into())?;
        let clusters = policies.iter().filter_map(|policy| policy.clusters.first());
        let matched: usize = clusters.map(|cluster| cluster.matched as usize).sum();
        Ok(policies.len() == policy_count && matched == object_count)
    })
}

/// Returns the agent's processor time for one change, in microseconds. Each change moves the deadline of one of the
/// `config_maps`, and with it the status of that object's policy.
fn cost_of_a_change(size: &Size, rest: &Rest, agent_pid: u32, config_maps: &[usize]) -> Result<f64> {
    pause(size.seconds(5))?;
    let changes = size.seconds(15).as_secs() as usize * CHANGES_A_SECOND as usize;
    let cpu_before = gauge::cpu_seconds(agent_pid)?;
    RUNTIME.block_on(toggle_keep_marks(rest, config_maps, changes))?;
    pause(SECOND)?;
    Ok((gauge::cpu_seconds(agent_pid)? - cpu_before) * 1e6 / changes as f64)
}

/// Cycles through `config_maps` at a steady rate. One pass marks them to be kept, and the next unmarks them.
async fn toggle_keep_marks(rest: &Rest, config_maps: &[usize], changes: usize) -> Result<()> {
    let mut ticks = tokio::time::interval(SECOND / CHANGES_A_SECOND);
    for (change, number) in config_maps.iter().cycle().take(changes).enumerate() {
        ticks.tick().await;
        let is_kept = (change / config_maps.len()).is_multiple_of(2);
        let path = format!("{CONFIG_MAPS}/{}", objects::config_map_name(*number));
        let patch = json!({"metadata": {"annotations": {"shipshape.dev/keep": is_kept.to_string()}}});
        rest.send(Request::merge_patch(path, patch)).await?;
    }
    Ok(())
}

/// Measures memory with many pods, and the calls of a leader and a standby when nothing changes.
pub fn pods(size: &Size) -> Result<Vec<Figure>> {
    let count = size.count(10_000);
    let workloads = count.div_ceil(REPLICAS);
    let cluster = Cluster::start("east")?;
    let hub = Hub::start()?;
    let prometheus = Prometheus::empty("")?;

    let rest = Rest::new(&cluster, "admin")?;
    rest.send_many(count.div_ceil(PODS_ON_A_NODE), |number| {
        let node = json!({"metadata": {"name": objects::node_name(number)}, "status": objects::node_status()});
        Request::create(NODES, node)
    })?;
    rest.send_many(workloads, |number| Request::create(DEPLOYMENTS, objects::deployment(number, REPLICAS)))?;
    rest.send_many(count, |number| Request::create(PODS, objects::pod(number, number / REPLICAS)))?;
    for number in 0..count {
        record_usage(&prometheus, &objects::pod_name(number, number / REPLICAS))?;
    }

    let mut leader = hub.join(&cluster, &format!("--prometheus-url {} {}", prometheus.url, webhook_flag()?))?;
    let _standby = start_enrolled_agent(&cluster, &hub)?;
    hub.apply(&objects::config_map_policy("idle", json!({"temp": "true"}), 60).to_string())?;
    poll_until("every workload has its advice", size.seconds(5), || {
        Ok(created_recommendations(&cluster)? >= workloads)
    })?;
    pause(size.seconds(15))?;
    let calls = calls_while_settled(&cluster, size.seconds(60))?;
    for call in calls.iter().take(5) {
        eprintln!("When settled: {} {}", call.verb, call.uri);
    }

    let memory_work = format!("Agent's peak memory, {count} pods with usage collection");
    let calls_work = "API requests of leader and standby when settled, but for watches and leases";
    Ok(vec![
        Figure::new(memory_work, gauge::peak_megabytes(leader.process().id())?, Unit::Megabytes).at_most(74.2),
        Figure::new(calls_work, calls.len() as f64, Unit::Count).at_most(0.0),
    ])
}

/// Writes constant usage for a pod, from an hour ago until ten minutes from now.
fn record_usage(prometheus: &Prometheus, pod: &str) -> Result<()> {
    let labels = format!("namespace=default pod={pod} container=app");
    let now = Timestamp::now().as_second();
    let times = (-120..19).map(|step| now + 30 * step);
    let cpu_seconds = times.clone().map(|at| (at, (at - now + 4000) as f64 / 10.0));
    prometheus.write("container_cpu_usage_seconds_total", &labels, cpu_seconds)?;
    prometheus.write("container_memory_working_set_bytes", &labels, times.map(|at| (at, 2e8)))
}

pub fn created_recommendations(cluster: &Cluster) -> Result<usize> {
    let calls = cluster.calls()?;
    Ok(calls
        .iter()
        .filter(|call| call.resource == "recommendations" && call.verb == "create" && call.code < 300)
        .count())
}

/// Waits for `duration`, and returns the calls of that time other than watches and those for the Lease.
fn calls_while_settled(cluster: &Cluster, duration: Duration) -> Result<Vec<Call>> {
    let settled_at = Timestamp::now();
    pause(duration)?;
    let mut calls = cluster.calls()?;
    calls.retain(|call| call.at > settled_at);
    ensure!(!calls.is_empty(), "the log has not even the Lease");
    calls.retain(|call| call.verb != "watch" && call.resource != "leases");
    Ok(calls)
}
