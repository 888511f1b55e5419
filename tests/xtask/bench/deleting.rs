//! How fast and how punctually the agent deletes. Each contender gets a new API server, whose audit log times it.

use std::{cell::Cell, time::Duration};

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use shipshape_lab::{
    Agent, Call, Cluster, Hub,
    samples::{CONFIG_MAPS, container},
};

use super::{
    client,
    figure::{Figure, Unit, percentile},
    objects,
    rest::{Request, Rest},
    size::Size,
    wait::{POLL_INTERVAL, pause, poll_until, progress},
};

const JOBS: &str = "/apis/batch/v1/namespaces/default/jobs";
const BARE_CLIENT: &str = "a bare client";
const TTL_CONTROLLER: &str = "ttl-after-finished";
const ROUNDS: usize = 5;
/// The audit log counts as quiet when it grows by less than this between two polls.
const QUIET_LOG_GROWTH_BYTES: u64 = 10_000;

/// Whether an agent has a hub, which then shares the machine with it.
#[derive(Clone, Copy, Debug)]
enum Link {
    Alone,
    Joined,
}

#[derive(Clone, Copy, Debug)]
enum ConfigMapDeleter {
    BareClient,
    Agent(Link),
}

#[derive(Clone, Copy, Debug)]
enum JobDeleter {
    /// Kubernetes' own controller for finished Jobs.
    TtlController,
    Agent {
        link: Link,
        propagation_policy: &'static str,
    },
}

/// The baseline runs between the two agents that have a target, so that it is next to each in time.
const JOB_DELETERS: [JobDeleter; 5] = [
    JobDeleter::Agent { link: Link::Alone, propagation_policy: "Background" },
    JobDeleter::TtlController,
    JobDeleter::Agent { link: Link::Alone, propagation_policy: "Foreground" },
    JobDeleter::Agent { link: Link::Joined, propagation_policy: "Background" },
    JobDeleter::Agent { link: Link::Joined, propagation_policy: "Foreground" },
];

/// An agent, and its hub if it has one. They stop in this order.
struct Running {
    _agent: Agent,
    _hub: Option<Hub>,
}

pub fn config_maps(size: &Size) -> Result<Vec<Figure>> {
    let count = size.count(10_000);
    let deleters =
        [ConfigMapDeleter::Agent(Link::Alone), ConfigMapDeleter::BareClient, ConfigMapDeleter::Agent(Link::Joined)];
    let [alone, bare_client, joined] = race(size, deleters, |deleter| rate(&delete_config_maps(deleter, count)?))?;
    let figure = |work: &str, rates: &[f64]| Figure::paired(work, rates, Unit::PerSecond, BARE_CLIENT, &bare_client);
    Ok(vec![
        figure(&format!("A backlog of {count} ConfigMaps, archive off"), &alone).with_factor(0.9),
        figure("The same, joined to a hub", &joined),
    ])
}

pub fn jobs(size: &Size) -> Result<Vec<Figure>> {
    let count = size.count(2000);
    let rates = race(size, JOB_DELETERS, |deleter| rate(&delete_backlog_of_jobs(deleter, count)?))?;
    Ok(job_figures(&format!("A backlog of {count} finished Jobs, archive on"), &rates, Unit::PerSecond, 1.6))
}

pub fn lateness(size: &Size) -> Result<Vec<Figure>> {
    let due_each_second = size.count(20);
    let deleted_early = Cell::new(0);
    let late_ms = race(size, JOB_DELETERS, |deleter| {
        let punctuality = measure_punctuality(size, deleter, due_each_second)?;
        if matches!(deleter, JobDeleter::Agent { .. }) {
            deleted_early.set(deleted_early.get() + punctuality.deleted_early);
        }
        Ok(punctuality.p99_late_ms)
    })?;
    let work = format!("Lateness at p99, {due_each_second} Jobs due each second");
    let mut figures = job_figures(&work, &late_ms, Unit::Milliseconds, 0.7);
    figures.push(Figure::new("Of those, deleted early", deleted_early.get() as f64, Unit::Count).at_most(0.0));
    Ok(figures)
}

/// `results` are those of `JOB_DELETERS`.
fn job_figures(work: &str, results: &[Vec<f64>; 5], unit: Unit, factor: f64) -> Vec<Figure> {
    let [background, controller, foreground, joined_background, joined_foreground] = results;
    let figure = |work: &str, values: &[f64]| Figure::paired(work, values, unit, TTL_CONTROLLER, controller);
    vec![
        figure(&format!("{work}, background"), background).with_factor(factor),
        figure("The same, joined to a hub", joined_background),
        figure(&format!("{work}, foreground"), foreground).with_factor(factor),
        figure("The same, joined to a hub", joined_foreground),
    ]
}

/// Returns each contender's result in each round. Every other round has the contenders in reverse order, so that a
/// machine that gets slower or faster favours none of them.
fn race<T: Copy + std::fmt::Debug, const N: usize>(
    size: &Size,
    contenders: [T; N],
    measure: impl Fn(T) -> Result<f64>,
) -> Result<[Vec<f64>; N]> {
    let mut results = contenders.map(|_| vec![]);
    for round in 1..=size.rounds(ROUNDS) {
        let mut turns: Vec<_> = contenders.iter().zip(&mut results).collect();
        if round.is_multiple_of(2) {
            turns.reverse();
        }
        for (contender, values) in turns {
            let value = measure(*contender)?;
            progress(format!("round {round}, {contender:?}: {value:.1}"));
            values.push(value);
        }
    }
    Ok(results)
}

/// Creates ConfigMaps that are due, starts the deleter, and returns its calls.
fn delete_config_maps(deleter: ConfigMapDeleter, count: usize) -> Result<Vec<Call>> {
    let cluster = Cluster::start("east")?;
    let create = |number| Request::create(CONFIG_MAPS, objects::config_map(number, labels(), 100));
    Rest::new(&cluster, "admin")?.send_many(count, create)?;
    pause(Duration::from_secs(2))?;
    let _agent = match deleter {
        ConfigMapDeleter::BareClient => {
            let delete = |number| Request::delete(format!("{CONFIG_MAPS}/{}", objects::config_map_name(number)));
            Rest::new(&cluster, "shipshape")?.send_many(count, delete)?;
            None
        }
        ConfigMapDeleter::Agent(link) => {
            let mut policy = objects::config_map_policy("all", labels(), 1);
            policy["spec"]["behavior"]["archive"] = false.into();
            Some(start_agent(&cluster, link, policy)?)
        }
    };
    await_deletes(&cluster, "configmaps", count)
}

/// Creates Jobs that are due, starts the deleter, and returns its calls.
fn delete_backlog_of_jobs(deleter: JobDeleter, count: usize) -> Result<Vec<Call>> {
    let mut cluster = Cluster::start("east")?;
    let rest = Rest::new(&cluster, "admin")?;
    rest.send_many(count, |number| Request::create(JOBS, job(number, 1)))?;
    rest.send_many(count, |number| finish(number, an_hour_ago()))?;
    let _agent = start_job_deleter(&mut cluster, deleter)?;
    await_deletes(&cluster, "jobs", count)
}

struct Punctuality {
    p99_late_ms: f64,
    deleted_early: usize,
}

/// A Job's name is its number, which decides its TTL.
fn measure_punctuality(size: &Size, deleter: JobDeleter, due_each_second: usize) -> Result<Punctuality> {
    let count = due_each_second * size.seconds(20).as_secs() as usize;
    let lead_seconds = size.fixed_seconds(6, 2).as_secs() as i64;
    let ttl_seconds = |number: usize| lead_seconds + (number / due_each_second) as i64;
    let mut cluster = Cluster::start("east")?;
    let rest = Rest::new(&cluster, "admin")?;
    rest.send_many(count + 1, |number| Request::create(JOBS, job(number, ttl_seconds(number))))?;

    // The one Job that is not timed shows when the deleter is at work.
    rest.send_many(1, |_| finish(count, an_hour_ago()))?;
    let _agent = start_job_deleter(&mut cluster, deleter)?;
    poll_until("the deleter is at work", POLL_INTERVAL, || Ok(!cluster.deletes("jobs")?.is_empty()))?;

    // A Job's times are whole seconds.
    let finished_at = Timestamp::from_second(Timestamp::now().as_second())?;
    let due_at = |number: usize| finished_at + SignedDuration::from_secs(ttl_seconds(number));
    rest.send_many(count, |number| finish(number, finished_at))?;
    ensure!(size.is_trial() || Timestamp::now() < due_at(0), "the first Job fell due before the last had finished");
    pause(Timestamp::now().duration_until(due_at(count)).try_into().unwrap_or(Duration::ZERO))?;

    let mut late_ms = vec![];
    let mut deleted_early = 0;
    for call in await_deletes(&cluster, "jobs", count + 1)? {
        let number = call.name.parse()?;
        if number < count {
            late_ms.push(call.answered.duration_since(due_at(number)).as_secs_f64() * 1e3);
            deleted_early += usize::from(call.at < due_at(number));
        }
    }
    Ok(Punctuality { p99_late_ms: percentile(&late_ms, 0.99), deleted_early })
}

fn an_hour_ago() -> Timestamp {
    Timestamp::now() - SignedDuration::from_hours(1)
}

fn labels() -> Value {
    json!({"temp": "true"})
}

fn job(number: usize, ttl_seconds: i64) -> Value {
    let template = json!({"spec": {"restartPolicy": "Never", "containers": [container("10m", "16Mi")]}});
    json!({
        "metadata": {"name": number.to_string(), "labels": labels()},
        "spec": {"template": template, "ttlSecondsAfterFinished": ttl_seconds},
    })
}

/// The request that marks a Job as complete.
fn finish(number: usize, finished_at: Timestamp) -> Request {
    let at = format!("{finished_at:.0}");
    let conditions = ["SuccessCriteriaMet", "Complete"]
        .map(|name| json!({"type": name, "status": "True", "lastTransitionTime": at}));
    let status = json!({"startTime": at, "completionTime": at, "succeeded": 1, "conditions": conditions});
    Request::merge_patch(format!("{JOBS}/{number}/status"), json!({"status": status}))
}

/// This policy makes a Job due at the same time as the TTL controller does.
fn job_policy(propagation_policy: &str) -> Value {
    let completed_at = r#"status.conditions[?(@.type=="Complete")].lastTransitionTime"#;
    let ttl = json!({"relativeTo": completed_at, "fieldPath": "spec.ttlSecondsAfterFinished"});
    let mut policy = objects::policy("all", objects::JOB, labels(), ttl);
    policy["spec"]["behavior"]["propagationPolicy"] = propagation_policy.into();
    policy
}

fn start_job_deleter(cluster: &mut Cluster, deleter: JobDeleter) -> Result<Option<Running>> {
    match deleter {
        JobDeleter::TtlController => cluster.start_ttl_controller().map(|()| None),
        JobDeleter::Agent { link, propagation_policy } => {
            start_agent(cluster, link, job_policy(propagation_policy)).map(Some)
        }
    }
}

fn start_agent(cluster: &Cluster, link: Link, policy: Value) -> Result<Running> {
    let flags = "--max-deletions-per-second 100000";
    match link {
        Link::Alone => {
            let agent = Agent::start(cluster, flags)?;
            cluster.apply(&objects::as_local(&policy).to_string())?;
            Ok(Running { _agent: agent, _hub: None })
        }
        Link::Joined => {
            let hub = Hub::start()?;
            let agent = hub.join(cluster, flags)?;
            client::apply(&mut client::connect(&hub)?, &[policy])?;
            Ok(Running { _agent: agent, _hub: Some(hub) })
        }
    }
}

/// Returns the successful deletes. Reading the audit log takes a core, so it is read only when it is quiet.
fn await_deletes(cluster: &Cluster, resource: &str, count: usize) -> Result<Vec<Call>> {
    let log = cluster.path().join("audit.log");
    let mut previous_size = 0;
    let mut deletes = vec![];
    poll_until("all are deleted", Duration::from_secs(1), || {
        let size = log.metadata().map_or(0, |metadata| metadata.len());
        if size - previous_size < QUIET_LOG_GROWTH_BYTES {
            deletes = cluster.deletes(resource)?;
            deletes.retain(|call| call.code < 300);
        }
        previous_size = size;
        Ok(deletes.len() >= count)
    })?;
    ensure!(deletes.len() == count, "{} were deleted, of {count}", deletes.len());
    Ok(deletes)
}

/// Returns the calls a second, from the first call to the last answer.
fn rate(calls: &[Call]) -> Result<f64> {
    let first_call = calls.iter().map(|call| call.at).min().context("no calls")?;
    let last_answer = calls.iter().map(|call| call.answered).max().context("no calls")?;
    Ok(calls.len() as f64 / last_answer.duration_since(first_call).as_secs_f64())
}
