//! What the recommender remembers of usage. Only periods that have samples count, so a gap is never zero usage.

use serde::{Deserialize, Serialize};

use super::{
    DAY_SECONDS, Replicas, Slot,
    spread::{self, Point},
};

/// The peak of each of the last `N` periods that have samples. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Peaks<const N: usize> {
    newest_period: i64,
    /// The oldest peak comes first.
    peaks: Vec<u32>,
}

impl<const N: usize> Peaks<N> {
    pub fn record(&mut self, period: i64, value: u32) {
        if let Some(peak) = self.peaks.last_mut()
            && self.newest_period >= period
        {
            *peak = value.max(*peak);
            return;
        }
        let expired = self.peaks.len().saturating_sub(N - 1);
        self.peaks.drain(..expired);
        self.peaks.push(value);
        self.newest_period = period;
    }

    pub fn periods(&self) -> usize {
        self.peaks.len()
    }

    pub fn peak(&self) -> u32 {
        self.peak_of_last(N)
    }

    pub fn peak_of_last(&self, periods: usize) -> u32 {
        let first = self.peaks.len().saturating_sub(periods);
        self.peaks[first..].iter().copied().max().unwrap_or(0)
    }
}

/// The CPU of the last `N` slots that have a reading. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct LastSlots<const N: usize> {
    /// The oldest comes first.
    slots: Vec<Slot>,
}

impl<const N: usize> LastSlots<N> {
    pub fn record(&mut self, slot: &Slot) {
        let expired = self.slots.len().saturating_sub(N - 1);
        self.slots.drain(..expired);
        // Only CPU is read from here, and a zero is stored in one byte.
        let replicas =
            slot.replicas.map(|replicas| Replicas { total_millicores: 0, total_memory_bytes: 0, ..replicas });
        self.slots.push(Slot { at: 0, peak_memory_bytes: 0, replicas, ..*slot });
    }

    pub fn peak(&self) -> u32 {
        self.slots.iter().map(|slot| slot.peak_millicores).max().unwrap_or(0)
    }

    /// Returns the percentile of all pods' samples in the newest slots.
    pub fn percentile_of_last(&self, slots: usize, rank: f32) -> u32 {
        // A slot with one pod has two points.
        let mut points = Vec::with_capacity(2 * slots);
        for slot in self.slots.iter().rev().take(slots) {
            slot.push_cpu_points(&mut points);
        }
        spread::percentile(&mut points, rank)
    }
}

/// Amounts within this factor of each other may share a bucket.
const BUCKET_WIDTH: f32 = 1.03;
/// `steady` is sized from this percentile of a day's samples.
pub(super) const DAY_RANK: f32 = 0.9;

/// A percentile of all pods' CPU samples on each day, for the day in progress and the `N` before it.
///
/// A day starts with its first sample, so that a series that begins before midnight has no short first day. This is a
/// stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Days<const N: usize> {
    /// The percentile of each day that has ended.
    ended: Peaks<N>,
    began: i64,
    /// A histogram in rising order. Each bucket stands at the largest amount in it, so an even load is kept exactly.
    today: Vec<Point>,
    slots_today: u16,
    slots_yesterday: u16,
}

impl<const N: usize> Days<N> {
    /// Takes the slots that have a CPU reading, in order of time.
    pub fn record(&mut self, slot: &Slot) {
        if !self.today.is_empty() && slot.start() - self.began >= DAY_SECONDS {
            self.ended.record(self.began, spread::percentile(&mut self.today, DAY_RANK));
            self.slots_yesterday = std::mem::take(&mut self.slots_today);
            self.today.clear();
        }
        if self.today.is_empty() {
            self.began = slot.start();
        }
        self.slots_today += 1;
        for point in slot.cpu_points() {
            self.add(point);
        }
    }

    fn add(&mut self, point: Point) {
        let bucket_of = |point: &Point| (point.millicores as f32).log(BUCKET_WIDTH) as u32;
        match self.today.binary_search_by_key(&bucket_of(&point), bucket_of) {
            Ok(index) => {
                let bucket = &mut self.today[index];
                bucket.minutes += point.minutes;
                bucket.millicores = bucket.millicores.max(point.millicores);
            }
            Err(index) => self.today.insert(index, point),
        }
    }

    /// Returns the highest percentile of any day.
    ///
    /// Today is assumed to get as many slots as yesterday, or else one busy slot at its start would be its percentile.
    pub fn worst(&self) -> u32 {
        let minutes_a_slot = spread::minutes(&self.today) / f32::from(self.slots_today.max(1));
        let expected_minutes = minutes_a_slot * f32::from(self.slots_today.max(self.slots_yesterday));
        self.ended.peak().max(spread::level(&self.today, expected_minutes * (1.0 - DAY_RANK)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::Sample;

    fn slot(index: i64, cpu_millicores: u32) -> Slot {
        Slot::of_peaks(Sample { at: index * 300, cpu_millicores, memory_bytes: 1 })
    }

    #[test]
    fn a_slot_weighs_as_much_as_it_has_pods_until_it_leaves_the_window() {
        let replicas = Replicas { steady_pod_minutes: 150, percentile_millicores: [100; 4], ..Replicas::default() };
        let mut window = LastSlots::<2>::default();
        window.record(&slot(0, 9000));
        window.record(&Slot { minutes: 5, replicas: Some(replicas), ..slot(1, 100) });
        assert_eq!([0.95, 0.99].map(|rank| window.percentile_of_last(2, rank)), [100, 9000]);
        window.record(&slot(2, 200));
        assert_eq!(window.peak(), 200);
    }

    #[test]
    fn a_busy_tenth_of_today_counts_although_yesterday_had_more_pods() {
        let replicas = Replicas { steady_pod_minutes: 150, percentile_millicores: [100; 4], ..Replicas::default() };
        let mut days = Days::<14>::default();
        for index in 0..288 {
            days.record(&Slot { minutes: 5, replicas: Some(replicas), ..slot(index, 100) });
        }
        for index in 288..288 + 29 {
            assert_eq!(days.worst(), 100);
            days.record(&slot(index, 3000));
        }
        assert_eq!(days.worst(), 3000);
    }

    #[test]
    fn the_percentile_of_a_day_is_at_most_a_bucket_above_that_of_a_sort() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut days = Days::<14>::default();
        let mut amounts: Vec<u32> = (0..288).map(|_| random.u32(1..1000)).collect();
        for (index, amount) in (100..).zip(&amounts) {
            days.record(&slot(index, *amount));
        }
        amounts.sort_unstable();
        let exact = amounts[259];
        assert!((exact..=exact * 103 / 100).contains(&days.worst()), "{} against {exact}", days.worst());
    }
}
