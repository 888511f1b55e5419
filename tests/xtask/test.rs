//! Runs the three tiers of tests: unit, database and end to end.

use std::{env, thread};

use anyhow::{Result, ensure};
use shipshape_lab::{node, tools};

use crate::{cargo, postgres::Postgres};

/// No other test runs beside one of these. The first measures a rate. In the second, a debug build must read 500 MB in
/// the 30 s that a plan waits.
const NEED_IDLE_MACHINE: [&str; 2] = ["one_cluster_can_use_a_whole_budget", "large_objects_after_small_ones"];

/// Runs the unit and database tiers.
pub fn fast(filters: &[String]) -> Result<()> {
    tools::install()?;
    let postgres = Postgres::start()?;
    let mut cargo = cargo::command();
    cargo.env("SHIPSHAPE_TEST_DATABASE_URL", &postgres.url);
    cargo.args(["test", "--workspace", "--lib", "--bins", "--no-fail-fast", "--"]).args(filters);
    ensure!(cargo.status()?.success(), "a unit or database test failed");
    Ok(())
}

/// Runs every tier, even after one has failed.
pub fn all(filters: &[String]) -> Result<()> {
    let fast_tiers = fast(filters);
    let end_to_end_tier = end_to_end(filters);
    fast_tiers.and(end_to_end_tier)
}

fn end_to_end(filters: &[String]) -> Result<()> {
    // A test spends about half of its time waiting, which leaves room for two on each core.
    let threads = format!("--test-threads={}", thread::available_parallelism()?.get() * 2);
    let mut arguments = vec!["test", "--workspace", "--test", "*", "--no-fail-fast", "--", &threads];
    let is_ci = env::var("CI").is_ok_and(|ci| !matches!(&*ci, "" | "0" | "false"));
    if !tools::has("chromedriver") {
        ensure!(!is_ci, "in CI a skip is a failure, and the tests in a browser need Chromium and chromedriver");
        eprintln!("SKIPPED: the tests in a browser, which need Chromium and chromedriver");
        arguments.extend(["--skip", "browser::"]);
    }
    let node = node::prepare();
    match &node {
        Ok(()) => {
            tools::install_older()?;
            arguments.push("--include-ignored");
        }
        Err(reason) => {
            ensure!(!is_ci, "in CI a skip is a failure, and the tests on a real node cannot run: {reason:#}")
        }
    }
    let run = |selection: &[&str]| {
        let mut cargo = cargo::command();
        // With less collecting of garbage, each API server takes less processor time.
        cargo.env("GOGC", "400").args(&arguments).args(selection);
        ensure!(cargo.status()?.success(), "an end-to-end test failed");
        Ok(())
    };
    let result = if filters.is_empty() {
        let alone = NEED_IDLE_MACHINE.map(|test| run(&[test]));
        let together = run(NEED_IDLE_MACHINE.map(|test| ["--skip", test]).as_flattened());
        alone.into_iter().chain([together]).collect()
    } else {
        run(&filters.iter().map(String::as_str).collect::<Vec<_>>())
    };
    if let Err(reason) = node {
        eprintln!("SKIPPED: the tests shown as ignored, because {reason:#}");
    }
    result
}
