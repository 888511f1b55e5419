//! Measures a process's memory and processor time through /proc, and elapsed time.

use std::{fs, time::Instant};

use anyhow::{Context, Result};

/// /proc counts time in hundredths of a second on every architecture.
const TICKS_IN_A_SECOND: f64 = 100.0;

pub fn resident_megabytes(pid: u32) -> Result<f64> {
    status_megabytes(pid, "VmRSS:")
}

/// The part of the resident memory that the kernel cannot drop and read again from a file.
pub fn anonymous_megabytes(pid: u32) -> Result<f64> {
    status_megabytes(pid, "RssAnon:")
}

pub fn peak_megabytes(pid: u32) -> Result<f64> {
    status_megabytes(pid, "VmHWM:")
}

fn status_megabytes(pid: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)).context("it has ended")?;
    let kibibytes: f64 = value.trim_end_matches("kB").trim().parse()?;
    Ok(kibibytes * 1024.0 / 1e6)
}

/// The fields of /proc/PID/stat that are needed here.
struct Stat {
    parent: u32,
    /// The sum of utime and stime.
    own_ticks: u64,
    /// The sum of cutime and cstime, which are those of children that have ended.
    child_ticks: u64,
}

impl Stat {
    fn parse(text: &str) -> Option<Self> {
        // The command's name may have spaces, so fields are counted from its closing bracket.
        let (_, after_name) = text.rsplit_once(") ")?;
        let fields: Vec<&str> = after_name.split(' ').collect();
        let ticks = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Self {
            parent: fields.get(1)?.parse().ok()?,
            own_ticks: ticks(11)? + ticks(12)?,
            child_ticks: ticks(13)? + ticks(14)?,
        })
    }
}

/// Returns the processor time of a process and of its children, whether those are running or have ended.
pub fn cpu_seconds(pid: u32) -> Result<f64> {
    let mut ticks = 0;
    for entry in fs::read_dir("/proc")?.flatten() {
        let Ok(text) = fs::read_to_string(entry.path().join("stat")) else { continue };
        let Some(stat) = Stat::parse(&text) else { continue };
        if entry.file_name() == *pid.to_string() || stat.parent == pid {
            ticks += stat.own_ticks + stat.child_ticks;
        }
    }
    Ok(ticks as f64 / TICKS_IN_A_SECOND)
}

/// Returns the processor time of this program alone, which runs the simulated agents.
pub fn own_cpu_seconds() -> Result<f64> {
    let stat = Stat::parse(&fs::read_to_string("/proc/self/stat")?).context("/proc/self/stat cannot be read")?;
    Ok(stat.own_ticks as f64 / TICKS_IN_A_SECOND)
}

pub fn milliseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}
