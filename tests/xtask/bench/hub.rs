//! What a fleet in a steady state costs the hub, and how two replicas share it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use jiff::Timestamp;

use super::{
    figure::{Figure, Unit, percentile},
    fleet::{Fleet, SIMULATED_NAMES},
    gauge,
    size::Size,
    wait::{pause, progress},
};

pub const MOST_MEGABYTES: f64 = 1500.0;
const MOST_CORES: f64 = 1.5;
const COMPACTED_SAMPLES: &str = "shipshape_hub_compacted_samples_total";

pub fn many_clusters(size: &Size, fleet: &mut Fleet) -> Result<Vec<Figure>> {
    let mut figures = steady_state(size, fleet)?;
    figures.push(peak_memory(fleet)?.at_most(MOST_MEGABYTES));
    Ok(figures)
}

pub fn large_clusters(size: &Size, fleet: &mut Fleet) -> Result<Vec<Figure>> {
    let mut figures = steady_state(size, fleet)?;
    figures.push(peak_memory(fleet)?);
    Ok(figures)
}

/// The peak is that of the hub's whole life, with the fleet's first connections and every measurement so far.
fn peak_memory(fleet: &mut Fleet) -> Result<Figure> {
    let megabytes = gauge::peak_megabytes(fleet.hub_pid())?;
    Ok(Figure::new(format!("Hub's peak memory, {}", fleet.shape()), megabytes, Unit::Megabytes))
}

pub fn replicas(size: &Size) -> Result<Vec<Figure>> {
    let fleet = Fleet::warm(size, 2, size.count(2000), if size.is_trial() { 5 } else { 50 })?;
    let before = metric_of_each_replica(&fleet, COMPACTED_SAMPLES)?;
    await_slot(&fleet, first_slot_end(&fleet)?)?;
    let after = metric_of_each_replica(&fleet, COMPACTED_SAMPLES)?;
    let compacted: Vec<f64> = after.iter().zip(before).map(|(after, before)| after - before).collect();
    let streams = metric_of_each_replica(&fleet, "shipshape_hub_connected_clusters")?;
    Ok(vec![busiest_share("streams", &streams), busiest_share("recommenders' work", &compacted)])
}

fn metric_of_each_replica(fleet: &Fleet, name: &str) -> Result<Vec<f64>> {
    fleet.hubs.iter().map(|hub| hub.metric(name)).collect()
}

fn busiest_share(what: &str, amounts: &[f64]) -> Figure {
    let percent = 100.0 * percentile(amounts, 1.0) / amounts.iter().sum::<f64>();
    Figure::new(format!("The busier of two replicas' share of the {what}"), percent, Unit::Percent).at_most(60.0)
}

/// Processor time, in seconds.
struct CpuTimes {
    hub: f64,
    database: f64,
    simulated_agents: f64,
}

impl CpuTimes {
    fn now(fleet: &mut Fleet) -> Result<Self> {
        Ok(Self {
            hub: gauge::cpu_seconds(fleet.hub_pid())?,
            database: gauge::cpu_seconds(fleet.database.postmaster()? as u32)?,
            simulated_agents: gauge::own_cpu_seconds()?,
        })
    }
}

/// The measurement begins when the hub has compacted one slot, and lasts for the length of whole slots. It goes on
/// until the last of those is compacted, so the work is counted even if it is done late.
fn steady_state(size: &Size, fleet: &mut Fleet) -> Result<Vec<Figure>> {
    let slots = size.rounds(2);
    let slot = fleet.load()?.slot;
    let mut slot_end = first_slot_end(fleet)?.max(last_slot_end(Timestamp::now().as_second(), slot));
    progress("waiting for the hub to compact a slot that is not measured");
    await_slot(fleet, slot_end)?;

    let started = Instant::now();
    let before = CpuTimes::now(fleet)?;
    let audited_before = fleet.count_rows("audit")?;
    let mut compactions = vec![];
    for number in 1..=slots {
        fleet.change_policy(number)?;
        slot_end += slot.as_secs() as i64;
        let compaction = await_slot(fleet, slot_end)?;
        let used = CpuTimes::now(fleet)?;
        progress(format!(
            "slot {number} of {slots}: compacted after {:.0} s; in {:.0} s the hub has used {:.0} s, and PostgreSQL {:.0} s",
            compaction.seconds,
            started.elapsed().as_secs_f64(),
            used.hub - before.hub,
            used.database - before.database,
        ));
        compactions.push(compaction);
    }
    let window = slot * slots as u32;
    pause(window.saturating_sub(started.elapsed()))?;
    let after = CpuTimes::now(fleet)?;

    // A trial's slots are too short for any hub to keep up with.
    let keeps_up = compactions.iter().all(|compaction| compaction.is_in_time);
    if keeps_up || size.is_trial() {
        fleet.await_compacted(Duration::from_secs(1))?;
        check_work(fleet, slot_end)?;
    }
    ensure!(fleet.count_rows("audit")? >= audited_before + slots, "the changes of policy are not in the audit");

    let cores = |seconds: f64| seconds / window.as_secs_f64();
    let hub_cores = cores(after.hub - before.hub);
    let database_cores = cores(after.database - before.database);
    let slowest = compactions.iter().map(|compaction| compaction.seconds).fold(0.0, f64::max);
    let shape = fleet.shape();
    Ok(vec![
        Figure::new(format!("Hub and PostgreSQL, {shape}"), hub_cores + database_cores, Unit::Cores)
            .at_most(MOST_CORES)
            .provided("keeping up", keeps_up),
        Figure::new("Of that, PostgreSQL", database_cores, Unit::Cores),
        Figure::new(
            "The simulated agents beside them",
            cores(after.simulated_agents - before.simulated_agents),
            Unit::Cores,
        ),
        Figure::new("From a slot's end until all of it is compacted", slowest, Unit::Seconds)
            .at_most(slot.as_secs_f64()),
        Figure::new("The database on disk", fleet.database_megabytes()?, Unit::Megabytes),
        Figure::new("Hub's memory at the end", gauge::resident_megabytes(fleet.hub_pid())?, Unit::Megabytes),
    ])
}

/// In Unix seconds.
fn last_slot_end(at: i64, slot: Duration) -> i64 {
    at - at.rem_euclid(slot.as_secs() as i64)
}

/// The end of the first slot of which every agent has a sample.
fn first_slot_end(fleet: &Fleet) -> Result<i64> {
    let load = fleet.load()?;
    Ok(last_slot_end(load.started_at + (load.interval + load.slot).as_secs() as i64, load.slot))
}

struct Compaction {
    /// From the slot's end.
    seconds: f64,
    /// It was done before the next slot ended.
    is_in_time: bool,
}

/// Waits until the slot that ends at this Unix time is compacted, or else until the next one ends.
fn await_slot(fleet: &Fleet, slot_end: i64) -> Result<Compaction> {
    let load = fleet.load()?;
    let seconds_since_end = || Timestamp::now().as_millisecond() as f64 / 1e3 - slot_end as f64;
    // Each agent sends its summaries in its first turn of the next slot.
    let until_all_are_sent = 1.05 * load.interval.as_secs_f64() - seconds_since_end();
    pause(Duration::from_secs_f64(until_all_are_sent.max(0.0)))?;
    let is_in_time = fleet.await_compacted_or(load.interval / 10, || seconds_since_end() > load.slot.as_secs_f64())?;
    Ok(Compaction { seconds: seconds_since_end(), is_in_time })
}

/// Fails unless the hub has done all that it is measured with.
fn check_work(fleet: &Fleet, slot_end: i64) -> Result<()> {
    let advised = fleet.count_rows(&format!(
        "series AS s JOIN recommendations ON series_id = s.id JOIN clusters AS c ON c.id = s.cluster_id
         WHERE is_confident AND last_sample >= {slot_end} - 60 AND c.name {SIMULATED_NAMES}"
    ))?;
    let containers = fleet.agents.len() * fleet.agents[0].containers;
    ensure!(advised == containers, "{advised} of {containers} containers have new samples and confident advice");
    for (feature, rows) in [
        ("findings of surveys", "findings WHERE series_id IS NULL"),
        ("findings of sizes", "findings WHERE series_id IS NOT NULL"),
        ("savings", "saving_rates"),
        ("overrides", "assignments WHERE variant_id IS NOT NULL"),
    ] {
        ensure!(fleet.count_rows(&format!("(SELECT FROM {rows} LIMIT 1) AS found"))? == 1, "the hub has no {feature}");
    }
    Ok(())
}
