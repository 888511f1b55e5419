//! How long a policy and a halt take to reach a fleet, and how long the fleet takes to come back after a restart.

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use shipshape_proto::v1::{HaltRequest, ResumeRequest};

use super::{
    client,
    figure::{Figure, Unit, percentile},
    fleet::{Fleet, POLICIES},
    gauge,
    hub::MOST_MEGABYTES,
    simulated::{STABLE_AFTER, State},
    size::Size,
    wait::{POLL_INTERVAL, RUNTIME, pause, poll_until, progress},
};

const ROUNDS: usize = 5;
const MOST_MILLISECONDS: f64 = 2000.0;
const EVERY_CLUSTER: &str = "*";

pub fn policy_and_halt(size: &Size, fleet: &mut Fleet) -> Result<Vec<Figure>> {
    let mut policy_ms = vec![];
    let mut halt_ms = vec![];
    for round in 1..=size.rounds(ROUNDS) {
        let of_policy = time_policy(fleet)?;
        pause(size.fixed_seconds(5, 0))?;
        let started = Instant::now();
        halt(fleet)?;
        let of_halt = delays_ms(fleet, started, halted_at)?;
        resume(fleet)?;
        pause(size.fixed_seconds(5, 0))?;
        progress(format!(
            "round {round}: {:.0} ms for a policy, and {:.0} ms for a halt",
            p99(&of_policy),
            p99(&of_halt)
        ));
        policy_ms.extend(of_policy);
        halt_ms.extend(of_halt);
    }
    let clusters = fleet.agents.len();
    let policy_work = format!("One changed policy reaching {clusters} clusters at p99, with {POLICIES} in place");
    Ok(vec![
        Figure::new(policy_work, p99(&policy_ms), Unit::Milliseconds).at_most(MOST_MILLISECONDS),
        Figure::new(format!("A halt reaching {clusters} clusters at p99"), p99(&halt_ms), Unit::Milliseconds)
            .at_most(MOST_MILLISECONDS),
    ])
}

fn p99(values: &[f64]) -> f64 {
    percentile(values, 0.99)
}

/// Changes a policy that has overrides. Returns the time from the start of the call to each agent's commit.
fn time_policy(fleet: &mut Fleet) -> Result<Vec<f64>> {
    let started = Instant::now();
    fleet.change_policy(0)?;
    let delays = delays_ms(fleet, started, |state| state.policies_changed_at)?;
    fleet.await_settled(0..fleet.agents.len(), None)?;
    Ok(delays)
}

fn halted_at(state: &State) -> Option<Instant> {
    state.halt.as_ref().map(|halt| halt.received_at)
}

/// Waits until something has reached every agent, and returns how long after `started` it reached each.
fn delays_ms(fleet: &Fleet, started: Instant, reached_at: impl Fn(&State) -> Option<Instant>) -> Result<Vec<f64>> {
    poll_until("it has reached every cluster", POLL_INTERVAL, || {
        Ok(fleet.all_agents(|state| reached_at(state) > Some(started)))
    })?;
    let times = fleet.agents.iter().filter_map(|agent| reached_at(&agent.state.lock()));
    Ok(times.map(|at| (at - started).as_secs_f64() * 1e3).collect())
}

fn halt(fleet: &mut Fleet) -> Result<()> {
    RUNTIME.block_on(fleet.client.halt(HaltRequest { clusters: EVERY_CLUSTER.into() }))?;
    Ok(())
}

fn resume(fleet: &mut Fleet) -> Result<()> {
    RUNTIME.block_on(fleet.client.resume(ResumeRequest { clusters: EVERY_CLUSTER.into() }))?;
    poll_until("every cluster has resumed", POLL_INTERVAL, || Ok(fleet.all_agents(|state| state.halt.is_none())))
}

/// The halt is ordered when a quarter of the fleet is back, and the rest is trying to be.
pub fn restart(size: &Size, fleet: &mut Fleet) -> Result<Vec<Figure>> {
    let clusters = fleet.agents.len();
    let revisions_before = revisions_received(fleet);
    let restarted_at = restart_hub(size, fleet)?;
    let is_back = |state: &State| state.session_opened_at > Some(restarted_at);
    poll_until("a quarter of the fleet is back", Duration::from_millis(50), || {
        Ok(4 * fleet.count_agents(is_back) >= clusters)
    })?;

    let were_back: Vec<bool> = fleet.agents.iter().map(|agent| is_back(&agent.state.lock())).collect();
    let ordered_at = Instant::now();
    // An operator's command has to connect too.
    fleet.client = client::connect(&fleet.hubs[0])?;
    halt(fleet)?;
    let answer_seconds = ordered_at.elapsed().as_secs_f64();
    progress(format!(
        "the halt was answered in {answer_seconds:.1} s, with {} clusters back",
        fleet.count_agents(is_back)
    ));
    fleet.await_settled(0..clusters, Some(restarted_at))?;
    let seconds = restarted_at.elapsed().as_secs_f64();

    let halt_ms = delays_ms(fleet, ordered_at, halted_at)?;
    let of_those_back: Vec<f64> = halt_ms.iter().zip(were_back).filter_map(|(ms, was)| was.then_some(*ms)).collect();
    resume(fleet)?;
    let sent_again = revisions_received(fleet) - revisions_before;
    let peak_memory = gauge::peak_megabytes(fleet.hub_pid())?;
    Ok(vec![
        Figure::new(format!("{clusters} clusters reconnecting after a hub restart"), seconds, Unit::Seconds)
            .at_most(60.0),
        Figure::new("A halt meanwhile, reaching those that were back at p99", p99(&of_those_back), Unit::Milliseconds)
            .at_most(MOST_MILLISECONDS),
        Figure::new("That halt reaching the last cluster", percentile(&halt_ms, 1.0) / 1e3, Unit::Seconds),
        Figure::new("The answer to that halt", answer_seconds, Unit::Seconds),
        Figure::new("Policies sent again", sent_again as f64, Unit::Count).at_most(0.0),
        Figure::new("Hub's peak memory meanwhile", peak_memory, Unit::Megabytes).at_most(MOST_MEGABYTES),
    ])
}

pub fn upgrade(size: &Size, fleet: &mut Fleet) -> Result<Vec<Figure>> {
    // After an upgrade, all stored advice is another build's. The hub is stopped first, so that it renews none of it.
    await_stable_streams(size, fleet)?;
    fleet.hubs[0].process().stop(Signal::SIGKILL)?;
    fleet.database.sql("UPDATE workloads SET advised_by = NULL; VACUUM ANALYZE workloads")?;
    let restarted_at = Instant::now();
    fleet.hubs[0].start_again()?;
    fleet.await_settled(0..fleet.agents.len(), Some(restarted_at))?;
    let work = format!("{} reconnecting after an upgrade, when all advice is made anew", fleet.shape());
    Ok(vec![Figure::new(work, restarted_at.elapsed().as_secs_f64(), Unit::Seconds)])
}

fn revisions_received(fleet: &Fleet) -> usize {
    fleet.agents.iter().map(|agent| agent.state.lock().revisions_received).sum()
}

/// Waits until the fleet has settled, and its streams have lasted long enough for the back-off to start afresh.
fn await_stable_streams(size: &Size, fleet: &Fleet) -> Result<()> {
    fleet.await_settled(0..fleet.agents.len(), None)?;
    poll_until("the streams are stable", POLL_INTERVAL, || {
        Ok(size.is_trial()
            || fleet.all_agents(|state| state.inventory_sent_at.is_some_and(|at| at.elapsed() > STABLE_AFTER)))
    })
}

/// Kills the hub, and returns the time at which it was started again.
fn restart_hub(size: &Size, fleet: &mut Fleet) -> Result<Instant> {
    await_stable_streams(size, fleet)?;
    fleet.hubs[0].process().stop(Signal::SIGKILL)?;
    let restarted_at = Instant::now();
    fleet.hubs[0].start_again()?;
    Ok(restarted_at)
}
