//! Twenty minutes in which objects, workloads, policies and connections keep changing, and in which the hub and
//! PostgreSQL are each killed once. Memory must not grow, and every deletion must be on record exactly once.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::sys::signal::Signal;
use serde_json::json;
use shipshape_lab::{
    Cluster,
    samples::{CONFIG_MAPS, PODS},
};

use super::{
    client,
    figure::{Figure, Unit, median},
    fleet::{Fleet, SIMULATED_NAMES},
    footprint, gauge,
    hub::MOST_MEGABYTES,
    load::Pace,
    objects,
    rest::{Request, Rest},
    size::Size,
    wait::{RUNTIME, pause, poll_until, progress},
};

const CONFIG_MAPS_A_SECOND: usize = 20;
const PODS_AT_ONCE: usize = 100;
const SECOND: Duration = Duration::from_secs(1);
const CHANGE_A_POLICY_EVERY: Duration = Duration::from_secs(30);
const SHOW_PROGRESS_EVERY: Duration = Duration::from_secs(60);
/// These are shares of the run. Both kills are in its first quarter, so the quarters that are compared are one process's.
const KILL_HUB_AFTER: f64 = 0.05;
const KILL_DATABASE_AFTER: f64 = 0.15;

/// Resident memory in megabytes, about once a second.
#[derive(Default)]
struct Memory {
    hub: Vec<f64>,
    agent: Vec<f64>,
}

pub fn soak(size: &Size, fleet: &mut Fleet) -> Result<Vec<Figure>> {
    let duration = size.seconds(1200);
    let cluster = Cluster::start("east")?;
    let mut agent = fleet.hubs[0].join(&cluster, &footprint::webhook_flag()?)?;
    let mut policy = objects::config_map_policy("temporary", json!({"temp": "true"}), 1);
    policy["metadata"]["annotations"]["shipshape.dev/clusters"] = "name=east".into();
    client::apply(&mut fleet.client, &[policy])?;

    let seconds = duration.as_secs() as usize;
    let real_churn = RUNTIME.spawn(churn_real_cluster(Rest::new(&cluster, "admin")?, seconds));
    fleet.load()?.set_pace(Pace::Churn);
    let memory = churn(fleet, duration, agent.process().id());
    fleet.load()?.set_pace(Pace::Calm);
    let Memory { hub: hub_memory, agent: agent_memory } = memory?;
    RUNTIME.block_on(real_churn)??;

    let ended = Instant::now();
    let made_in_real_cluster = seconds * CONFIG_MAPS_A_SECOND;
    poll_until("the real agent has deleted everything", SECOND, || {
        Ok(cluster.names(&format!("{CONFIG_MAPS}?labelSelector=temp&limit=1"))?.is_empty())
    })?;
    poll_until("the simulated agents' records are acknowledged", SECOND, || {
        Ok(fleet.all_agents(|state| state.has_recorded_all()))
    })?;
    let catch_up_seconds = ended.elapsed().as_secs_f64();
    // If a record is lost this wait has to end all the same, and the count below then shows the loss.
    let real_records = "actions WHERE cluster = 'east' AND lane = 1 AND ended_at IS NOT NULL";
    let caught_up_at = Instant::now();
    poll_until("the real agent's records have come", SECOND, || {
        Ok(fleet.count_rows(real_records)? >= made_in_real_cluster || caught_up_at.elapsed() > 60 * SECOND)
    })?;

    let simulated_ids = fleet.agents.iter().flat_map(|agent| agent.state.lock().deletion_ids.clone());
    let simulated = Tally::of(
        simulated_ids.map(|id| id.to_string()),
        &fleet
            .database
            .sql(&format!("SELECT id FROM actions WHERE cluster {SIMULATED_NAMES} AND lane = 1 AND confirmed"))?,
    );
    let real = Tally::of(
        (0..made_in_real_cluster).map(objects::config_map_name),
        &fleet.database.sql(&format!("SELECT name FROM {real_records}"))?,
    );
    let gaps: usize =
        fleet.hubs[0].get("clusters")?.iter().filter_map(|item| item["gaps"].as_array()).map(Vec::len).sum();
    fleet.load()?.set_pace(Pace::Steady);

    let hub_peak = gauge::peak_megabytes(fleet.hub_pid())?;
    let run = format!("{} minutes of churn", duration.as_secs() / 60);
    Ok(vec![
        memory_growth(format!("Hub's memory in the last quarter of {run}, {}", fleet.shape()), &hub_memory),
        memory_growth(format!("Agent's memory in the last quarter of {run}"), &agent_memory),
        Figure::new("Hub's peak memory since it was killed", hub_peak, Unit::Megabytes).at_most(MOST_MEGABYTES),
        Figure::new("From the end of the churn until the agents have caught up", catch_up_seconds, Unit::Seconds),
        simulated.figure("simulated agents'"),
        real.figure("real agent's"),
        Figure::new("Gaps that the hub reports", gaps as f64, Unit::Count).at_most(0.0),
    ])
}

/// Changes policies, kills the hub and then PostgreSQL, and returns the memory of the last three quarters.
fn churn(fleet: &mut Fleet, duration: Duration, agent_pid: u32) -> Result<Memory> {
    let mut run = Run { started: Instant::now(), agent_pid, policy_changes: 0, reports: 0 };
    run.until(fleet, duration.mul_f64(KILL_HUB_AFTER))?;
    progress("killing the hub");
    fleet.hubs[0].process().stop(Signal::SIGKILL)?;
    fleet.hubs[0].start_again()?;
    run.until(fleet, duration.mul_f64(KILL_DATABASE_AFTER))?;
    progress("killing PostgreSQL");
    fleet.kill_database()?;
    progress("PostgreSQL is back");
    run.until(fleet, duration / 4)?;
    run.until(fleet, duration)
}

struct Run {
    started: Instant,
    agent_pid: u32,
    policy_changes: u32,
    reports: u32,
}

impl Run {
    /// Goes on until the run is this old, and for one step at least.
    fn until(&mut self, fleet: &mut Fleet, age: Duration) -> Result<Memory> {
        let mut memory = Memory::default();
        loop {
            let hub = gauge::resident_megabytes(fleet.hub_pid())?;
            let agent = gauge::resident_megabytes(self.agent_pid)?;
            memory.hub.push(hub);
            memory.agent.push(agent);
            if self.started.elapsed() >= SHOW_PROGRESS_EVERY * self.reports {
                self.reports += 1;
                let behind = fleet.count_agents(|state| !state.has_recorded_all());
                let uploading = fleet.count_agents(|state| !state.pending_usage.is_empty());
                progress(format!(
                    "the hub has {hub:.0} MB and the agent {agent:.1} MB; {behind} clusters wait to act or to record, \
                     and {uploading} to upload"
                ));
            }
            if self.started.elapsed() >= CHANGE_A_POLICY_EVERY * self.policy_changes {
                // Just after a kill the hub may refuse. The next step then tries again.
                match fleet.change_policy(self.policy_changes as usize) {
                    Ok(()) => self.policy_changes += 1,
                    Err(error) => progress(format!("a policy could not be changed: {error}")),
                }
            }
            let Some(remaining) = age.checked_sub(self.started.elapsed()) else { return Ok(memory) };
            pause(remaining.min(SECOND))?;
        }
    }
}

/// In each second, creates ConfigMaps that fall due, and replaces the oldest pod with one of a new workload.
async fn churn_real_cluster(rest: Rest, seconds: usize) -> Result<()> {
    let mut ticks = tokio::time::interval(SECOND);
    for second in 0..seconds {
        ticks.tick().await;
        for number in second * CONFIG_MAPS_A_SECOND..(second + 1) * CONFIG_MAPS_A_SECOND {
            rest.send(Request::create(CONFIG_MAPS, objects::config_map(number, json!({"temp": "true"}), 2048))).await?;
        }
        rest.send(Request::create(PODS, objects::pod(second, second))).await?;
        if let Some(oldest) = second.checked_sub(PODS_AT_ONCE) {
            rest.send(Request::delete(format!("{PODS}/{}", objects::pod_name(oldest, oldest)))).await?;
        }
    }
    Ok(())
}

/// `megabytes` are from the last three quarters of the run. This compares the last quarter with the second.
fn memory_growth(work: String, megabytes: &[f64]) -> Figure {
    let length = megabytes.len().div_ceil(3);
    let second_quarter = median(&megabytes[..length]);
    let last_quarter = median(&megabytes[megabytes.len() - length..]);
    Figure::new(work, last_quarter, Unit::Megabytes).against("in the second", second_quarter, 1.1)
}

/// The deletions that were made, against those that the hub has.
struct Tally {
    made: usize,
    /// Those that have no record, and the records that are repeated or of no deletion.
    mismatched: usize,
}

impl Tally {
    /// `stored` has one record's key on each line.
    fn of(made: impl Iterator<Item = String>, stored: &str) -> Self {
        let mut excess: HashMap<String, isize> = made.map(|key| (key, -1)).collect();
        let made = excess.len();
        for key in stored.lines() {
            *excess.entry(key.into()).or_default() += 1;
        }
        excess.retain(|_, count| *count != 0);
        for (key, count) in excess.iter().take(5) {
            progress(format!("the records of {key} are off by {count}"));
        }
        Self { made, mismatched: excess.values().map(|count| count.unsigned_abs()).sum() }
    }

    fn figure(&self, whose: &str) -> Figure {
        let work = format!("Records lost or repeated, of the {whose} {} deletions", self.made);
        Figure::new(work, self.mismatched as f64, Unit::Count).at_most(0.0)
    }
}
