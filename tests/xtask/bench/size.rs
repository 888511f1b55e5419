//! Scales a benchmark's counts, durations and rounds from their full values.

use std::{path::PathBuf, time::Duration};

/// A run this small only shows that the benchmarks work, so it may reuse servers as the tests do.
pub const MAX_TRIAL_SCALE: f64 = 0.005;

pub struct Size {
    pub work_scale: f64,
    pub time_scale: f64,
    /// The run only shows how the figures grow.
    pub is_tenth: bool,
    /// Usage to backfill in the place of generated usage.
    pub traces: Vec<PathBuf>,
    /// Each is `NAME=VALUE`.
    pub postgres_settings: Vec<String>,
}

impl Size {
    pub fn is_trial(&self) -> bool {
        self.time_scale <= MAX_TRIAL_SCALE
    }

    /// Scaling never takes a count below two.
    pub fn count(&self, full: usize) -> usize {
        let scaled = (full as f64 * self.work_scale).round() as usize;
        scaled.max(full.min(2))
    }

    pub fn seconds(&self, full: u64) -> Duration {
        let scaled = (full as f64 * self.time_scale) as u64;
        Duration::from_secs(scaled.max(2))
    }

    /// Returns how often to repeat a measurement that is noisy. A run at a tenth has a fifth of the rounds.
    pub fn rounds(&self, full: usize) -> usize {
        let scaled = ((full as f64 * self.time_scale) as usize).max(1);
        if self.is_tenth { scaled.div_ceil(5) } else { scaled }
    }

    /// For a length of time that the product decides, and that only a trial may shorten.
    pub fn fixed_seconds(&self, full: u64, in_a_trial: u64) -> Duration {
        Duration::from_secs(if self.is_trial() { in_a_trial } else { full })
    }
}
