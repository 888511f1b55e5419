//! The benchmarks, run only to show that they still work.

use std::process::Command;

use anyhow::Result;
use shipshape_lab::output;

/// Each benchmark, with words of one of its rows.
type Rows = [(&'static str, &'static str)];

const OF_DELETING: &Rows =
    &[("backlog", "ConfigMaps"), ("jobs", "finished Jobs"), ("lateness", "Lateness"), ("restore", "Restoring")];
const OF_A_CLUSTER: &Rows = &[
    ("objects", "policies"),
    ("pods", "pods with usage"),
    ("nodes", "nodes"),
    ("scan", "A scan"),
    ("mirror", "mirror"),
];
const OF_A_FLEET: &Rows = &[
    ("delivery", "A halt reaching"),
    ("console", "/console/savings"),
    ("raise", "resize call"),
    ("fleet", "Hub and PostgreSQL"),
    ("restart", "after a hub restart"),
    ("churn", "Records lost"),
    ("upgrade", "after an upgrade"),
];
const OF_STORAGE: &Rows = &[
    ("large-console", "/console/waste"),
    ("large", "Hub and PostgreSQL"),
    ("replicas", "two replicas"),
    ("backfill", "Backfill"),
    ("disk", "3 replicas"),
    ("history", "records"),
];

fn bench() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    command.arg("bench");
    command
}

/// Each benchmark checks that its work was done. At this size, only the counts of what must never happen mean anything.
fn run_at_a_tiny_size(rows: &Rows) -> Result<()> {
    let names = rows.iter().map(|(name, _)| name);
    let table = output(bench().args(["--no-set-up", "--scale", "0.002"]).args(names), "")?;
    for (_, work) in rows {
        assert!(table.lines().any(|row| row.starts_with('|') && row.contains(work)), "no row of {work} in {table}");
    }
    for sign in ["NaN", "inf", "with no error: **missed**"] {
        assert!(!table.contains(sign), "{table}");
    }
    for row in table.lines().filter(|row| row.contains("Records lost") || row.contains("Gaps")) {
        assert!(row.contains("≤ 0: met"), "{row}");
    }
    Ok(())
}

#[test]
fn the_benchmarks_of_deleting_run_at_a_tiny_size() -> Result<()> {
    run_at_a_tiny_size(OF_DELETING)
}

#[test]
fn the_benchmarks_of_a_cluster_run_at_a_tiny_size() -> Result<()> {
    run_at_a_tiny_size(OF_A_CLUSTER)
}

#[test]
fn the_benchmarks_of_a_fleet_run_at_a_tiny_size() -> Result<()> {
    run_at_a_tiny_size(OF_A_FLEET)
}

#[test]
fn the_benchmarks_of_storage_run_at_a_tiny_size() -> Result<()> {
    run_at_a_tiny_size(OF_STORAGE)
}

#[test]
fn every_benchmark_is_among_those_that_are_run() -> Result<()> {
    let help = output(bench().arg("-h"), "")?;
    let listed = help.split_once("[possible values: ").and_then(|(_, rest)| rest.split_once(']'));
    let mut all: Vec<&str> = listed.unwrap_or_default().0.split(',').map(str::trim).collect();
    let mut run: Vec<&str> =
        [OF_DELETING, OF_A_CLUSTER, OF_A_FLEET, OF_STORAGE].concat().into_iter().map(|(name, _)| name).collect();
    all.sort_unstable();
    run.sort_unstable();
    assert_eq!(run, all);
    Ok(())
}
