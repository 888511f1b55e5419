//! How fast usage is stored, how much disk it takes, and how fast it is read. The baseline is one row for each sample.

use std::{fmt::Write, time::Instant};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use shipshape_core::usage::{PodSample, SLOT_SECONDS};
use shipshape_proto::v1::{GetUsageRequest, UsageRequest};

use super::{
    figure::{Figure, Unit, median},
    fleet::Fleet,
    gauge::milliseconds_since,
    objects,
    size::Size,
    usage::{self, FORTNIGHT_SECONDS},
    wait::{POLL_INTERVAL, RUNTIME, progress},
};

const READS: usize = 9;
const DETAILS_SECONDS: i64 = 2 * 86_400;
const MOST_KILOBYTES: f64 = 40.0;
const USAGE_TABLES: &str = "usage_blocks,usage_details,usage_batches,series";

pub fn backfill(size: &Size) -> Result<Vec<Figure>> {
    let until = Timestamp::now().as_second();
    let histories = histories(size, until, 500)?;
    let samples = histories.iter().map(Vec::len).sum::<usize>() as f64;
    let uploads = usage::backfill(&histories, until);
    let fleet = one_cluster(size, histories.len())?;

    let copy_seconds = seconds_to_copy(&fleet, &uploads)?;
    fleet.database.sql("CHECKPOINT")?;
    let started = Instant::now();
    fleet.agents[0].upload(uploads);
    fleet.await_compacted(POLL_INTERVAL)?;
    let backfill_seconds = started.elapsed().as_secs_f64();

    let read_milliseconds = median_read_milliseconds(&fleet, histories[0].len())?;
    let fortnights = fortnights(&histories);
    let block_kilobytes = kilobytes_on_disk(&fleet, USAGE_TABLES)? / fortnights;
    let plain_kilobytes = kilobytes_on_disk(&fleet, "plain")? / fortnights;

    let backfill_work = format!("Backfill of {samples} samples, through to blocks");
    let copy_rate = samples / copy_seconds;
    Ok(vec![
        Figure::new(backfill_work, samples / backfill_seconds, Unit::PerSecond).against("COPY", copy_rate, 1.0),
        Figure::new("A container's 14 days on disk", block_kilobytes, Unit::Kilobytes)
            .beside("plain rows", plain_kilobytes)
            .at_most(MOST_KILOBYTES),
        Figure::new("Reading a container's 14 days", read_milliseconds, Unit::Milliseconds).at_most(100.0),
    ])
}

/// The summaries of several replicas differ more than those of one, and so take more room.
pub fn with_replicas(size: &Size) -> Result<Vec<Figure>> {
    let until = Timestamp::now().as_second();
    let histories = histories(size, until, 300)?;
    let fortnights = fortnights(&histories);
    let fleet = one_cluster(size, histories.len())?;
    let mut figures = vec![];
    for replicas in [3, 10] {
        progress(format!("backfilling {} containers of {replicas} replicas", histories.len()));
        let replicated: Vec<_> = histories.iter().map(|history| usage::with_replicas(history, replicas)).collect();
        fleet.agents[0].upload(usage::backfill(&replicated, until));
        fleet.await_compacted(POLL_INTERVAL)?;
        let kilobytes = kilobytes_on_disk(&fleet, USAGE_TABLES)? / fortnights;
        let work = format!("A container's 14 days on disk, with {replicas} replicas");
        figures.push(Figure::new(work, kilobytes, Unit::Kilobytes).at_most(MOST_KILOBYTES));
        forget_usage(&fleet)?;

        let of_pods = kilobytes_of_details(&fleet, &replicated, until)? / histories.len() as f64;
        figures.push(Figure::new("More with an agent DaemonSet, for each pod's share", of_pods, Unit::Kilobytes));
        forget_usage(&fleet)?;
    }
    Ok(figures)
}

/// The replicas of an agent DaemonSet may deliver one slot hours apart, so the hub keeps each pod's share for two days.
fn kilobytes_of_details(fleet: &Fleet, histories: &[Vec<PodSample>], until: i64) -> Result<f64> {
    let recent = |history: &Vec<PodSample>| usage::between(history, until - DETAILS_SECONDS, until).to_vec();
    let recent: Vec<_> = histories.iter().map(recent).collect();
    let from_kubelets = |upload| UsageRequest { reader_version: 0, ..upload };
    fleet.agents[0].upload(usage::backfill(&recent, until).into_iter().map(from_kubelets).collect());
    fleet.await_compacted(POLL_INTERVAL)?;
    ensure!(fleet.count_rows("usage_details")? > 0, "the hub has kept no pod's share");
    kilobytes_on_disk(fleet, "usage_details")
}

fn forget_usage(fleet: &Fleet) -> Result<()> {
    fleet.database.sql("SET client_min_messages = warning; TRUNCATE series, usage_batches CASCADE")?;
    Ok(())
}

fn one_cluster(size: &Size, containers: usize) -> Result<Fleet> {
    let mut fleet = Fleet::enrol(size, 1, 1, containers)?;
    fleet.connect(0..1);
    fleet.await_settled(0..1, None)?;
    Ok(fleet)
}

/// How many containers with 14 whole days the histories amount to.
fn fortnights(histories: &[Vec<PodSample>]) -> f64 {
    histories.iter().map(Vec::len).sum::<usize>() as f64 / (FORTNIGHT_SECONDS / SLOT_SECONDS) as f64
}

/// Returns each container's samples, from the traces if there are any. Otherwise so many are `generated`.
fn histories(size: &Size, until: i64, generated: usize) -> Result<Vec<Vec<PodSample>>> {
    let mut histories = vec![];
    for trace in &size.traces {
        let mut series = usage::read_trace(trace, until)?;
        series.truncate(size.count(series.len()));
        histories.extend(series);
    }
    if histories.is_empty() {
        histories.extend((0..size.count(generated)).map(|container| usage::fortnight(container, until)));
    }
    Ok(histories)
}

/// Times a COPY of the same samples, in the same order, into the table `plain`, as one indexed row each.
fn seconds_to_copy(fleet: &Fleet, uploads: &[UsageRequest]) -> Result<f64> {
    let mut script = String::from("COPY plain FROM STDIN;\n");
    for series in uploads.iter().flat_map(|upload| &upload.series) {
        let id = series.workload.trim_start_matches("Deployment/app-");
        for ((at, cpu), memory) in series.unix_seconds.iter().zip(&series.cpu_millicores).zip(&series.memory_bytes) {
            writeln!(script, "{id}\t{at}\t{cpu}\t{memory}")?;
        }
    }
    script += "\\.\n";
    let create = "CREATE TABLE plain (series bigint, at bigint, cpu integer, memory bigint, PRIMARY KEY (series, at))";
    fleet.database.sql(create)?;
    let started = Instant::now();
    fleet.database.sql(&script)?;
    Ok(started.elapsed().as_secs_f64())
}

/// Reads the first container's usage, which must have nearly all of its `expected_samples`.
fn median_read_milliseconds(fleet: &Fleet, expected_samples: usize) -> Result<f64> {
    let mut client = fleet.client.clone();
    let request = GetUsageRequest {
        cluster: "cluster-0".into(),
        namespace: usage::namespace(0),
        kind: "Deployment".into(),
        name: objects::deployment_name(0),
    };
    let mut times = vec![];
    for _ in 0..READS {
        let started = Instant::now();
        let response = RUNTIME.block_on(client.get_usage(request.clone()))?.into_inner();
        times.push(milliseconds_since(started));
        ensure!(response.items[0].unix_seconds.len() * 100 >= expected_samples * 99, "samples are missing");
    }
    Ok(median(&times))
}

/// `tables` are separated by commas. Their indexes are counted too.
fn kilobytes_on_disk(fleet: &Fleet, tables: &str) -> Result<f64> {
    let query =
        format!("VACUUM; SELECT sum(pg_total_relation_size(name)) FROM unnest('{{{tables}}}'::regclass[]) AS name");
    let bytes: f64 = fleet.database.sql(&query)?.parse()?;
    Ok(bytes / 1e3)
}
