//! What advice needs to know about one container's usage history.

use serde::{Deserialize, Serialize};

use crate::usage::{self, DAY_SECONDS, Profile, RaiseLevels, Recommender};

const HOUR_SECONDS: i64 = 3600;
/// A CronJob may never add up to a day of running, so its runs on this many days count as a day of history.
const CRON_JOB_DAYS_PER_DAY: u64 = 7;

/// Everything that advice takes from one series. While this stays the same, so does the advice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub steady: usage::Advice,
    pub tracking: usage::Advice,
    pub raise_levels: RaiseLevels,
    /// The time that samples cover.
    pub hours: u32,
    /// How many days have any sample.
    pub days: u32,
    /// How many of `hours` have memory alone.
    pub hours_without_cpu: u32,
    /// How many of `days` have memory alone.
    pub days_without_cpu: u32,
    pub age: Age,
    /// The CPU that the container needs to start, with no headroom. It is `None` if no start has been measured.
    pub startup_millicores: Option<u64>,
    /// The recent samples have real memory and no CPU reading, which is a fault of their source.
    pub has_only_zero_cpu: bool,
    /// The most CPU that all pods have used together, if that is known.
    pub peak_total_millicores: Option<u64>,
}

/// The age of a series' newest sample. It is old if collection has stopped, or a backfill is still under way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Age {
    #[default]
    Current,
    /// The sample is too old to lower a running pod by.
    OverAnHour,
    /// The sample is too old to lower anything by.
    OverADay,
}

impl Age {
    /// A sample's age changes this many seconds after it was taken.
    pub const CHANGES_AFTER: [i64; 2] = [HOUR_SECONDS + 1, DAY_SECONDS + 1];

    fn from_seconds(seconds: i64) -> Self {
        if seconds > DAY_SECONDS {
            Self::OverADay
        } else if seconds > HOUR_SECONDS {
            Self::OverAnHour
        } else {
            Self::Current
        }
    }

    /// Returns when the age next changes, given the time of the newest sample. All times are Unix seconds.
    pub fn changes_at(sampled: i64, now: i64) -> Option<i64> {
        let changes = Self::CHANGES_AFTER.map(|seconds| sampled + seconds);
        changes.into_iter().find(|at| *at > now)
    }
}

fn is_cron_job(workload: &str) -> bool {
    workload.starts_with("CronJob/")
}

fn credited_seconds(workload: &str, hours: u32, days: u32) -> u64 {
    let sampled = u64::from(hours) * HOUR_SECONDS as u64;
    if !is_cron_job(workload) {
        return sampled;
    }
    let credit_for_runs = u64::from(days) * DAY_SECONDS as u64 / CRON_JOB_DAYS_PER_DAY;
    sampled.max(credit_for_runs)
}

impl History {
    /// The result has no start-up need, since a recommender knows of none.
    pub fn of(recommender: &Recommender, seconds_since_sample: i64) -> Self {
        let hours = (recommender.history_seconds() / HOUR_SECONDS) as u32;
        let cpu_hours = (recommender.cpu_history_seconds() / HOUR_SECONDS) as u32;
        let days = recommender.days_with_samples();
        Self {
            steady: recommender.advice(Profile::Steady),
            tracking: recommender.advice(Profile::Tracking),
            raise_levels: recommender.raise_levels(),
            hours,
            days,
            hours_without_cpu: hours.saturating_sub(cpu_hours),
            days_without_cpu: days.saturating_sub(recommender.days_with_cpu()),
            age: Age::from_seconds(seconds_since_sample),
            startup_millicores: None,
            has_only_zero_cpu: recommender.has_only_zero_cpu(),
            peak_total_millicores: recommender.peak_total_millicores(),
        }
    }

    pub(super) fn advice(&self, profile: Profile) -> &usage::Advice {
        match profile {
            Profile::Steady => &self.steady,
            Profile::Tracking => &self.tracking,
        }
    }

    /// Returns the length of history that counts towards `minHistory`, for the workload with this `Kind/name`.
    pub(super) fn seconds_for(&self, workload: &str) -> u64 {
        credited_seconds(workload, self.hours, self.days)
    }

    /// Like `seconds_for`, counting only the time that has CPU readings.
    pub fn cpu_seconds_for(&self, workload: &str) -> u64 {
        let hours = self.hours.saturating_sub(self.hours_without_cpu);
        let days = self.days.saturating_sub(self.days_without_cpu);
        credited_seconds(workload, hours, days)
    }

    /// Returns the age that counts for the workload with this `Kind/name`.
    pub(super) fn age_for(&self, workload: &str) -> Age {
        match self.age {
            // Between a CronJob's runs, there is nothing to sample.
            Age::OverADay if is_cron_job(workload) => Age::OverAnHour,
            age => age,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_with_no_cpu_reading_is_no_history_of_cpu() {
        let mut recommender = Recommender::default();
        for at in (0..7 * DAY_SECONDS).step_by(300) {
            let cpu_millicores = if at < 7 * DAY_SECONDS - HOUR_SECONDS { 0 } else { 800 };
            recommender.step(&usage::Slot::of_peaks(usage::Sample { at, cpu_millicores, memory_bytes: 1 << 30 }));
        }
        let history = History::of(&recommender, 0);
        assert_eq!(history.seconds_for("Deployment/web"), 7 * 86_400);
        assert_eq!(history.cpu_seconds_for("Deployment/web"), 3600);
        assert_eq!(history.cpu_seconds_for("CronJob/report"), 86_400 / 7);
    }
}
