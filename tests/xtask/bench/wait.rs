//! How the benchmarks wait: for a time, for a condition, or for a future, and how they say so. They are otherwise synchronous.

use std::{
    fmt::Display,
    sync::{LazyLock, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use tokio::runtime::Runtime;

/// Runs the simulated agents and every asynchronous call.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("a process can start its threads"));

/// The interval for polling a condition that is cheap to check.
pub const POLL_INTERVAL: Duration = Duration::from_millis(200);
const GIVE_UP_AFTER: Duration = Duration::from_secs(1200);
const GIVE_UP_IN_A_TRIAL_AFTER: Duration = Duration::from_secs(180);
const SHOW_WAIT_EVERY: Duration = Duration::from_secs(30);

static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
static PATIENCE: OnceLock<Duration> = OnceLock::new();

/// A trial is a test, and one that hangs must not use up the time of the others.
pub fn be_as_patient_as_a_trial() {
    PATIENCE.get_or_init(|| GIVE_UP_IN_A_TRIAL_AFTER);
}

/// Prints a line on standard error, with the minutes and seconds since the first such line.
pub fn progress(text: impl Display) {
    let seconds = STARTED.elapsed().as_secs();
    eprintln!("[{:3}:{:02}] {text}", seconds / 60, seconds % 60);
}

/// Fails early at Ctrl-C.
pub fn pause(duration: Duration) -> Result<()> {
    let end = Instant::now() + duration;
    while let Some(remaining) = end.checked_duration_since(Instant::now()) {
        ensure!(!shipshape_lab::is_interrupted(), "interrupted");
        std::thread::sleep(remaining.min(POLL_INTERVAL));
    }
    Ok(())
}

/// The caller chooses the interval, so that the polling takes little from what is being measured.
pub fn poll_until(what: &str, interval: Duration, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    let patience = PATIENCE.get().copied().unwrap_or(GIVE_UP_AFTER);
    let mut shown_at = started;
    while !condition()? {
        if shown_at.elapsed() > SHOW_WAIT_EVERY {
            progress(format!("still waiting until {what}"));
            shown_at = Instant::now();
        }
        ensure!(started.elapsed() < patience, "gave up waiting until {what}");
        pause(interval)?;
    }
    Ok(())
}
