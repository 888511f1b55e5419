//! What the hub remembers of a container's starts, and the start-up need that follows from them.

use serde::{Deserialize, Serialize};

use super::{DAY_SECONDS, FormatError, format};

const VERSION: u8 = 1;
const WINDOW_SECONDS: i64 = 14 * DAY_SECONDS;
const MOST_NEEDS: usize = 16;

/// The CPU that one start needed. A start may be reported several times, and its largest figure counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Startup {
    /// When the container started, in Unix seconds.
    pub at: i64,
    pub millicores: u32,
    /// A policy had lowered the container's CPU limit, so it may have wanted more.
    pub is_lower_bound: bool,
}

/// This is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Need {
    at: i64,
    millicores: u32,
}

impl Need {
    /// Whether this need is at least as high as `other`, and lasts at least as long.
    fn covers(&self, other: &Self) -> bool {
        self.at >= other.at && self.millicores >= other.millicores
    }
}

/// This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Startups {
    /// The time of the latest start that was no lower bound. Neither it nor any later one is forgotten.
    latest_in_full: Option<i64>,
    /// The needs that no other covers. The oldest comes first, and is also the highest.
    needs: Vec<Need>,
}

impl Startups {
    pub fn record(&mut self, startup: &Startup, now: i64) {
        if !startup.is_lower_bound {
            self.latest_in_full = self.latest_in_full.max(Some(startup.at));
        }
        let new = Need { at: startup.at, millicores: startup.millicores };
        if !self.needs.iter().any(|old| old.covers(&new)) {
            self.needs.retain(|old| !new.covers(old));
            let index = self.needs.partition_point(|old| old.at < new.at);
            self.needs.insert(index, new);
        }
        let window_start = self.window_start(now);
        self.needs.retain(|need| need.at >= window_start);
        if self.needs.len() > MOST_NEEDS {
            // The two newest needs become one that covers both, which errs towards more CPU.
            self.needs[MOST_NEEDS - 1].at = self.needs[MOST_NEEDS].at;
            self.needs.pop();
        }
    }

    /// Returns the millicores of the most demanding start that still counts.
    pub fn need(&self, now: i64) -> Option<u64> {
        let window_start = self.window_start(now);
        self.needs.iter().find(|need| need.at >= window_start).map(|need| need.millicores.into())
    }

    /// Returns when the need falls if there is no further start. Times are Unix seconds.
    pub fn falls_at(&self, now: i64) -> Option<i64> {
        let window_start = self.window_start(now);
        let need = self.needs.iter().find(|need| need.at >= window_start)?;
        (need.at < self.latest_in_full?).then(|| need.at + WINDOW_SECONDS + 1)
    }

    fn window_start(&self, now: i64) -> i64 {
        self.latest_in_full.map_or(i64::MIN, |latest| latest.min(now - WINDOW_SECONDS))
    }

    pub fn encode(&self) -> Vec<u8> {
        format::encode(VERSION, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        format::decode(VERSION, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = DAY_SECONDS;

    impl Startups {
        fn with(mut self, day: i64, millicores: u32, is_lower_bound: bool) -> Self {
            self.record(&Startup { at: day * DAY, millicores, is_lower_bound }, day * DAY);
            Self::decode(&self.encode()).unwrap()
        }
    }

    #[test]
    fn the_largest_of_two_weeks_counts_and_the_latest_is_never_forgotten() {
        assert_eq!(Startups::default().need(0), None);
        let startups = Startups::default().with(5, 300, false).with(0, 900, false).with(3, 100, false);
        assert_eq!([14, 15, 400].map(|day| startups.need(day * DAY)), [Some(900), Some(300), Some(300)]);
        assert_eq!([14 * DAY, 14 * DAY + 1].map(|now| startups.falls_at(now)), [Some(14 * DAY + 1), None]);
    }

    #[test]
    fn a_lower_bound_raises_the_need_and_never_lowers_it() {
        let startups = Startups::default().with(0, 500, false).with(20, 200, true);
        assert_eq!(startups.need(50 * DAY), Some(500));
        let startups = startups.with(60, 800, true).with(80, 200, true);
        assert_eq!(startups.need(100 * DAY), Some(800));
        assert_eq!(startups.with(100, 400, false).need(100 * DAY), Some(400));
    }

    #[test]
    fn ever_smaller_starts_take_bounded_room() {
        let startups = (0..100).fold(Startups::default(), |startups, day| startups.with(day, 900 - day as u32, true));
        assert_eq!(startups.needs.len(), MOST_NEEDS);
        assert_eq!(startups.need(100 * DAY), Some(900));
    }

    #[test]
    fn version_1_stays_readable() {
        assert_eq!(Startups::decode(&[1, 1, 20, 1, 20, 100]).unwrap().need(0), Some(100));
    }
}
