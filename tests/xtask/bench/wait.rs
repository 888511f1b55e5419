//! How the benchmarks wait: for a time, for a condition, or for a future, and how they say so. They are otherwise synchronous.

use std::{
    fmt::Display,
    sync::LazyLock,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use tokio::runtime::Runtime;

/// Runs the simulated agents and every asynchronous call.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("a process can start its threads"));

/// The interval for polling a condition that is cheap to check.
pub const POLL_INTERVAL: Duration = Duration::from_millis(200);
const GIVE_UP_AFTER: Duration = Duration::from_secs(1200);
const SHOW_WAIT_EVERY: Duration = Duration::from_secs(30);

static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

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
    let mut shown_at = started;
    while !condition()? {
        if shown_at.elapsed() > SHOW_WAIT_EVERY {
            progress(format!("still waiting until {what}"));
            shown_at = Instant::now();
        }
        ensure!(started.elapsed() < GIVE_UP_AFTER, "gave up waiting until {what}");
        pause(interval)?;
    }
    Ok(())
}
