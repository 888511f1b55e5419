//! The stored form of one day of one container's usage.

mod detail;
mod earlier;
mod encoding;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use detail::{Detail, Details, condense};
use serde::Deserialize;

use super::{DAY_SECONDS, FormatError, PodId, PodSample, Replicas, SLOT_SECONDS, Slot};

const SLOTS_A_DAY: u16 = (DAY_SECONDS / SLOT_SECONDS) as u16;
/// Memory is rounded up to this. Advice counts in whole MiB, so it does not change.
const MEMORY_UNIT: u64 = 256 << 10;

/// The summary of each five minutes that has samples.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// The key is the slot's index within the day.
    entries: BTreeMap<u16, Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Entry {
    /// Its `at` is 0, because the key gives the time.
    slot: Slot,
    sole_pod: Option<SolePod>,
}

/// The only pod of a slot, and when it ran. With the summary, that is the slot's whole detail. This is a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
struct SolePod {
    pod: PodId,
    first_minute: u8,
    last_minute: u8,
}

impl SolePod {
    fn of(stretch: &PodSample) -> Self {
        let (first_minute, last_minute) = detail::minutes(stretch);
        Self { pod: stretch.pod, first_minute, last_minute }
    }

    fn stretch(self, slot_start: i64, slot: &Slot) -> PodSample {
        let end = (u32::from(self.last_minute) + 1) * 60;
        PodSample {
            at: slot_start + i64::from(end) - 1,
            pod: self.pod,
            seconds: end.saturating_sub(u32::from(self.first_minute) * 60),
            cpu_millicores: slot.mean_millicores,
            peak_cpu_millicores: slot.peak_millicores,
            memory_bytes: slot.peak_memory_bytes,
            is_starting: false,
        }
    }
}

fn index_of(at: i64) -> u16 {
    (at.rem_euclid(DAY_SECONDS) / SLOT_SECONDS) as u16
}

/// The slot as a block holds it.
fn rounded(slot: Slot) -> Slot {
    let round = |bytes: u64| bytes.div_ceil(MEMORY_UNIT).min(u64::MAX / MEMORY_UNIT) * MEMORY_UNIT;
    let replicas =
        slot.replicas.map(|replicas| Replicas { total_memory_bytes: round(replicas.total_memory_bytes), ..replicas });
    Slot { at: 0, peak_memory_bytes: round(slot.peak_memory_bytes), replicas, ..slot }
}

/// What a block holds of a slot after [`Block::merge`].
pub struct Merged {
    /// It is dated at the newest sample that was merged.
    pub slot: Slot,
    pub has_changed: bool,
}

impl Block {
    /// Returns the day, counted from the Unix epoch, whose block holds this time.
    pub fn day_of(at: i64) -> i64 {
        at.div_euclid(DAY_SECONDS)
    }

    /// Stores the summary of a slot's detail, unless the block has a fuller one. Returns `None` for an empty detail.
    pub fn merge(&mut self, detail: &Detail) -> Option<Merged> {
        let summary = detail.summary()?;
        let index = index_of(summary.at);
        let newer = Entry { slot: rounded(summary), sole_pod: detail.sole_stretch().map(SolePod::of) };
        let stored = self.entries.get(&index).copied();
        let entry = stored.map_or(newer, |stored| {
            let slot = stored.slot.updated(newer.slot);
            let is_newer = slot == Slot { peak_memory_bytes: slot.peak_memory_bytes, ..newer.slot };
            Entry { slot, sole_pod: if is_newer { newer.sole_pod } else { stored.sole_pod } }
        });
        self.entries.insert(index, entry);
        Some(Merged { slot: Slot { at: summary.at, ..entry.slot }, has_changed: stored != Some(entry) })
    }

    /// The detail of the slot that begins at this time. It is empty unless it [fits](Detail::fits_in_block).
    pub fn detail(&self, slot_start: i64) -> Detail {
        let entry = self.entries.get(&index_of(slot_start));
        let stretch = entry.and_then(|entry| Some(entry.sole_pod?.stretch(slot_start, &entry.slot)));
        Detail { stretches: Vec::from_iter(stretch) }
    }

    /// Returns the slots in order of time, each dated at its start.
    pub fn slots(&self, day: i64) -> impl Iterator<Item = Slot> + '_ {
        let start = move |index: u16| day * DAY_SECONDS + i64::from(index) * SLOT_SECONDS;
        self.entries.iter().map(move |(index, entry)| Slot { at: start(*index), ..entry.slot })
    }

    pub fn encode(&self) -> Vec<u8> {
        encoding::encode(&self.entries)
    }

    /// Also reads earlier versions. The slots of version 1 [have only peaks](Slot::has_only_peaks).
    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        // A map that is built from sorted entries in one go is faster to make, and denser, than one built by insertion.
        Ok(Self { entries: BTreeMap::from_iter(encoding::decode(bytes)?) })
    }
}
