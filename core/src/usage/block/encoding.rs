//! The bytes of a block: one table with a row for each slot, and one with a row for each slot that has replicas.
//!
//! A figure that follows from others, or nearly so, is stored as its distance from them, which is small.

use std::collections::BTreeMap;

use super::{Entry, MEMORY_UNIT, SLOTS_A_DAY, SolePod, earlier};
use crate::usage::{
    FormatError, PodId, Replicas, Slot,
    columns::{Reader, Writer},
};

const VERSION: u8 = 3;

fn units(bytes: u64) -> i64 {
    (bytes / MEMORY_UNIT) as i64
}

fn bytes(units: i64) -> u64 {
    (units as u64).saturating_mul(MEMORY_UNIT)
}

/// `skipped` is how many of the day's slots before this one have no samples.
fn slot_row(skipped: i64, entry: &Entry) -> [i64; 10] {
    let slot = &entry.slot;
    let sole_pod = entry.sole_pod.unwrap_or_default();
    [
        skipped,
        slot.minutes.into(),
        slot.replicas.is_some().into(),
        entry.sole_pod.is_some().into(),
        sole_pod.pod.0.into(),
        sole_pod.first_minute.into(),
        sole_pod.last_minute.into(),
        slot.mean_millicores.into(),
        i64::from(slot.peak_millicores) - i64::from(slot.mean_millicores),
        units(slot.peak_memory_bytes),
    ]
}

/// The total over all pods, if each had used `amount`.
fn even_total(amount: i64, slot: &Slot, pod_minutes: i64) -> i64 {
    amount.wrapping_mul(pod_minutes) / i64::from(slot.minutes.max(1))
}

fn replicas_row(slot: &Slot, replicas: &Replicas) -> [i64; 8] {
    let pod_minutes = i64::from(replicas.pod_minutes);
    let mean = i64::from(slot.mean_millicores);
    let [p50, p80, p90, p95] = replicas.percentile_millicores.map(i64::from);
    [
        pod_minutes,
        pod_minutes - i64::from(replicas.steady_pod_minutes),
        p50 - mean,
        p80 - p50,
        p90 - p80,
        p95 - i64::from(slot.peak_millicores),
        (replicas.total_millicores as i64).wrapping_sub(even_total(mean, slot, pod_minutes)),
        units(replicas.total_memory_bytes).wrapping_sub(even_total(units(slot.peak_memory_bytes), slot, pod_minutes)),
    ]
}

fn replicas_of(slot: &Slot, row: [i64; 8]) -> Replicas {
    let [pod_minutes, unsteady_minutes, to_p50, to_p80, to_p90, to_p95, to_total_cpu, to_total_memory] = row;
    let mean = i64::from(slot.mean_millicores);
    let p50 = mean.wrapping_add(to_p50);
    let p80 = p50.wrapping_add(to_p80);
    let p90 = p80.wrapping_add(to_p90);
    let p95 = i64::from(slot.peak_millicores).wrapping_add(to_p95);
    let total_memory = even_total(units(slot.peak_memory_bytes), slot, pod_minutes).wrapping_add(to_total_memory);
    Replicas {
        pod_minutes: pod_minutes as u32,
        steady_pod_minutes: pod_minutes.wrapping_sub(unsteady_minutes) as u32,
        percentile_millicores: [p50, p80, p90, p95].map(|millicores| millicores as u32),
        total_millicores: even_total(mean, slot, pod_minutes).wrapping_add(to_total_cpu) as u64,
        total_memory_bytes: bytes(total_memory),
    }
}

pub(super) fn encode(entries: &BTreeMap<u16, Entry>) -> Vec<u8> {
    let mut slot_rows = Vec::with_capacity(entries.len());
    let mut replicas_rows = vec![];
    for (position, (index, entry)) in (0..).zip(entries) {
        slot_rows.push(slot_row(i64::from(*index) - position, entry));
        replicas_rows.extend(entry.slot.replicas.map(|replicas| replicas_row(&entry.slot, &replicas)));
    }
    let mut writer = Writer::new(VERSION);
    writer.table(&slot_rows);
    writer.table(&replicas_rows);
    writer.finish()
}

/// Returns the entries in order of their slots.
pub(super) fn decode(stored: &[u8]) -> Result<Vec<(u16, Entry)>, FormatError> {
    let [VERSION, tables @ ..] = stored else { return earlier::decode(stored) };
    let mut reader = Reader::new(tables);
    let slot_rows = reader.table::<10>(SLOTS_A_DAY.into())?;
    let mut replicas_rows = reader.table::<8>(slot_rows.len())?.into_iter();
    let mut entries = Vec::with_capacity(slot_rows.len());
    for (position, row) in (0..).zip(slot_rows) {
        let [skipped, minutes, has_replicas, has_sole_pod, pod, first_minute, last_minute, mean, to_peak, memory] = row;
        let mut slot = Slot {
            at: 0,
            minutes: minutes as u8,
            mean_millicores: mean as u32,
            peak_millicores: mean.wrapping_add(to_peak) as u32,
            peak_memory_bytes: bytes(memory),
            replicas: None,
        };
        if has_replicas != 0 {
            slot.replicas = replicas_rows.next().map(|row| replicas_of(&slot, row));
        }
        let sole_pod =
            SolePod { pod: PodId(pod as u32), first_minute: first_minute as u8, last_minute: last_minute as u8 };
        let index = skipped.saturating_add(position).clamp(0, i64::from(SLOTS_A_DAY - 1));
        entries.push((index as u16, Entry { slot, sole_pod: (has_sole_pod != 0).then_some(sole_pod) }));
    }
    Ok(entries)
}
