//! Each pod's share of a slot, which is kept for as long as more samples may come.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Deserialize;

use crate::usage::{
    FormatError, PodId, PodSample, Pool, SLOT_SECONDS, Sample, Slot,
    columns::{Reader, Writer},
    format,
};

const VERSION: u8 = 2;
/// That version is the [`Details`] in postcard.
const PLAIN_VERSION: u8 = 1;
/// A working set is a whole number of these, so the remainder takes no room.
const PAGE_BYTES: u64 = 4096;
/// A pod may be scraped only once a minute, so a shorter silence is no gap in its usage.
const LONGEST_SILENCE_SECONDS: i64 = 60;

/// The first second that a sample covers within its slot.
fn first_second(sample: &PodSample) -> i64 {
    (sample.at + 1 - i64::from(sample.seconds.max(1))).max(sample.slot_start())
}

/// The first and the last minute of its slot that a sample touches.
pub(super) fn minutes(sample: &PodSample) -> (u8, u8) {
    let minute = |at: i64| ((at - sample.slot_start()) / 60) as u8;
    (minute(first_second(sample)), minute(sample.at))
}

/// Joins each pod's samples into one for each unbroken stretch of a slot, and puts the slots in order.
///
/// Time that several samples cover counts once, so the result does not change if any of them is added again.
pub fn condense(samples: &mut Vec<PodSample>) {
    let group = |sample: &PodSample| (sample.slot_start(), sample.pod, sample.is_starting);
    for sample in samples.iter_mut() {
        sample.seconds = (sample.at + 1 - first_second(sample)) as u32;
        sample.peak_cpu_millicores = sample.peak_cpu_millicores.max(sample.cpu_millicores);
    }
    samples.sort_unstable_by_key(|sample| {
        (group(sample), first_second(sample), Reverse(sample.at), Reverse(sample.cpu_millicores))
    });
    samples.dedup_by(|later, stretch| {
        let is_joined = group(later) == group(stretch) && first_second(later) - stretch.at <= LONGEST_SILENCE_SECONDS;
        if is_joined {
            extend(stretch, later);
        }
        is_joined
    });
}

/// `later` does not begin before the stretch. Its mean counts only for the time that it adds.
///
/// A silence between them adds to the weight of both, so that evenly spaced samples weigh the same.
fn extend(stretch: &mut PodSample, later: &PodSample) {
    let added_seconds = (later.at - stretch.at).max(0) as u32;
    let silent_seconds = added_seconds.saturating_sub(later.seconds);
    if stretch.cpu_millicores == 0 {
        stretch.cpu_millicores = later.cpu_millicores;
    } else if later.cpu_millicores > 0 {
        let weight = f64::from(stretch.seconds + silent_seconds);
        let later_weight = f64::from(added_seconds);
        let sum = f64::from(stretch.cpu_millicores) * weight + f64::from(later.cpu_millicores) * later_weight;
        stretch.cpu_millicores = (sum / (weight + later_weight)).round_ties_even() as u32;
    }
    stretch.at = stretch.at.max(later.at);
    stretch.seconds += added_seconds;
    stretch.peak_cpu_millicores = stretch.peak_cpu_millicores.max(later.peak_cpu_millicores);
    stretch.memory_bytes = stretch.memory_bytes.max(later.memory_bytes);
}

/// The condensed samples of one slot, which are about one for each pod. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Detail {
    pub(super) stretches: Vec<PodSample>,
}

impl Detail {
    /// Adds another account of the same slot. Returns whether that changed anything.
    pub fn merge(&mut self, other: Self) -> bool {
        let mut stretches = other.stretches;
        stretches.extend_from_slice(&self.stretches);
        condense(&mut stretches);
        let has_changed = stretches != self.stretches;
        self.stretches = stretches;
        has_changed
    }

    /// Returns `None` if there is no sample.
    ///
    /// A sample with the default [`PodId`] is the largest of any pod, as earlier releases uploaded it. Beside
    /// samples of named pods, it counts only for the peak of memory.
    pub fn summary(&self) -> Option<Slot> {
        let mut pool = Pool::default();
        for stretch in self.stretches.iter().filter(|stretch| stretch.pod != PodId::default()) {
            // A stretch counts in each minute that it touches, as its samples would have.
            let (first, last) = minutes(stretch);
            pool.merge(&PodSample { seconds: u32::from(last - first + 1) * 60, ..*stretch });
        }
        let peaks = self.peaks()?;
        let summary = pool.summary().unwrap_or_else(|| Slot::of_peaks(peaks));
        Some(Slot { peak_memory_bytes: peaks.memory_bytes, ..summary })
    }

    fn peaks(&self) -> Option<Sample> {
        Some(Sample {
            at: self.newest()?,
            cpu_millicores: self.stretches.iter().map(|stretch| stretch.peak_cpu_millicores).max()?,
            memory_bytes: self.stretches.iter().map(|stretch| stretch.memory_bytes).max()?,
        })
    }

    /// Whether a [`Block`](super::Block) can give this detail back, so that it need not be stored anywhere else.
    pub fn fits_in_block(&self) -> bool {
        self.sole_stretch().is_some()
    }

    pub(super) fn sole_stretch(&self) -> Option<&PodSample> {
        let [stretch] = self.stretches.as_slice() else { return None };
        (!stretch.is_starting && stretch.pod != PodId::default()).then_some(stretch)
    }

    fn newest(&self) -> Option<i64> {
        self.stretches.iter().map(|stretch| stretch.at).max()
    }

    fn before(&self, end: i64) -> Self {
        let cut = |stretch: &PodSample| {
            let at = stretch.at.min(end - 1);
            PodSample { at, seconds: (at + 1 - first_second(stretch)) as u32, ..*stretch }
        };
        Self { stretches: self.stretches.iter().filter(|stretch| first_second(stretch) < end).map(cut).collect() }
    }
}

/// The detail of some slots of one series. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Details {
    /// The key is the time at which the slot begins.
    pub slots: BTreeMap<i64, Detail>,
}

impl Details {
    pub fn of(mut samples: Vec<PodSample>) -> Self {
        condense(&mut samples);
        let slots = samples.chunk_by(|a, b| a.slot_start() == b.slot_start());
        Self { slots: slots.map(|slot| (slot[0].slot_start(), Detail { stretches: slot.to_vec() })).collect() }
    }

    /// The time of the newest sample.
    pub fn newest(&self) -> Option<i64> {
        self.slots.values().next_back()?.newest()
    }

    /// The newest summary whose totals can be trusted.
    ///
    /// Some collectors may have yet to report the newest minute, so that is left out unless nothing before it has CPU.
    pub fn settled_summary(&self) -> Option<Slot> {
        let newest = self.newest()?;
        let minute_start = newest - newest.rem_euclid(60);
        let mut settled = self.slots.values().rev().filter_map(|detail| detail.before(minute_start).summary());
        settled.find(|slot| slot.total_millicores().is_some()).or_else(|| self.slots.values().next_back()?.summary())
    }

    /// How many stretches the slots have together.
    pub fn stretch_count(&self) -> usize {
        self.slots.values().map(|detail| detail.stretches.len()).sum()
    }

    /// One table, in which each pod's stretches follow one another.
    pub fn encode(&self) -> Vec<u8> {
        let mut rows: Vec<_> = self.slots.values().flat_map(|detail| &detail.stretches).map(stretch_row).collect();
        rows.sort_by_key(|[pod, ..]| *pod);
        let mut writer = Writer::new(VERSION);
        writer.table(&rows);
        writer.finish()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let [VERSION, table @ ..] = bytes else { return format::decode(PLAIN_VERSION, bytes) };
        // No two stretches are the same, so each takes at least a bit.
        let rows = Reader::new(table).table(table.len() * 8)?;
        let mut details = Self::default();
        for stretch in rows.into_iter().map(stretch_of) {
            details.slots.entry(stretch.slot_start()).or_default().stretches.push(stretch);
        }
        Ok(details)
    }
}

fn stretch_row(stretch: &PodSample) -> [i64; 9] {
    [
        stretch.pod.0.into(),
        stretch.at.div_euclid(SLOT_SECONDS),
        stretch.at.rem_euclid(SLOT_SECONDS),
        stretch.seconds.into(),
        stretch.is_starting.into(),
        stretch.cpu_millicores.into(),
        i64::from(stretch.peak_cpu_millicores) - i64::from(stretch.cpu_millicores),
        (stretch.memory_bytes / PAGE_BYTES) as i64,
        (stretch.memory_bytes % PAGE_BYTES) as i64,
    ]
}

fn stretch_of([pod, slot, last_second, seconds, is_starting, mean, to_peak, pages, remainder]: [i64; 9]) -> PodSample {
    PodSample {
        at: slot.wrapping_mul(SLOT_SECONDS).wrapping_add(last_second),
        pod: PodId(pod as u32),
        seconds: seconds as u32,
        cpu_millicores: mean as u32,
        peak_cpu_millicores: mean.wrapping_add(to_peak) as u32,
        memory_bytes: (pages as u64).wrapping_mul(PAGE_BYTES).wrapping_add(remainder as u64),
        is_starting: is_starting != 0,
    }
}
