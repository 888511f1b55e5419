//! Reads the blocks of earlier versions, in which each figure is a varint: its difference from the slot before.

use serde::Deserialize;

use super::{Entry, MEMORY_UNIT, SLOTS_A_DAY, SolePod, rounded};
use crate::usage::{FormatError, Replicas, Sample, Slot, format};

const RUNS_VERSION: u8 = 2;
const PEAKS_VERSION: u8 = 1;

/// One slot of version 1, which has the largest sample of any pod. This is a stored format.
#[derive(Deserialize)]
struct PeakDelta {
    slots: i64,
    millicores: i64,
    kibibytes: i64,
}

/// Adjacent slots of version 2 that differ only in their figures. This is a stored format.
#[derive(Deserialize)]
struct Run {
    first_slot: u16,
    minutes: u8,
    sole_pod: Option<SolePod>,
    /// There is one for each slot.
    common: Vec<[i64; 3]>,
    /// There is one for each slot, or none.
    replicas: Vec<[i64; 8]>,
}

/// The figures of the slot before.
#[derive(Default)]
struct Previous {
    common: [i64; 3],
    replicas: [i64; 8],
}

fn sum<const N: usize>(previous: &mut [i64; N], differences: [i64; N]) -> [i64; N] {
    let figures = std::array::from_fn(|index| previous[index].wrapping_add(differences[index]));
    *previous = figures;
    figures
}

/// Peaks and percentiles are stored as distances from the mean.
fn slot_of(minutes: u8, [mean, peak, memory]: [i64; 3], replicas: Option<[i64; 8]>) -> Slot {
    let millicores = |distance: i64| mean.wrapping_add(distance) as u32;
    let bytes = |units: i64| (units as u64).saturating_mul(MEMORY_UNIT);
    let replicas =
        replicas.map(|[pod_minutes, steady_pod_minutes, p50, p80, p90, p95, total_cpu, total_memory]| Replicas {
            pod_minutes: pod_minutes as u32,
            steady_pod_minutes: steady_pod_minutes as u32,
            percentile_millicores: [p50, p80, p90, p95].map(millicores),
            total_millicores: total_cpu as u64,
            total_memory_bytes: bytes(total_memory),
        });
    Slot {
        at: 0,
        minutes,
        mean_millicores: mean as u32,
        peak_millicores: millicores(peak),
        peak_memory_bytes: bytes(memory),
        replicas,
    }
}

/// Returns the entries in order of their slots.
pub(super) fn decode(bytes: &[u8]) -> Result<Vec<(u16, Entry)>, FormatError> {
    if bytes.first() == Some(&PEAKS_VERSION) {
        return decode_peaks(bytes);
    }
    let runs: Vec<Run> = format::decode(RUNS_VERSION, bytes)?;
    let mut previous = Previous::default();
    let mut entries = vec![];
    for run in runs {
        let mut replica_differences = run.replicas.into_iter();
        for (index, differences) in (run.first_slot..SLOTS_A_DAY).zip(run.common) {
            let common = sum(&mut previous.common, differences);
            let replicas = replica_differences.next().map(|differences| sum(&mut previous.replicas, differences));
            entries.push((index, Entry { slot: slot_of(run.minutes, common, replicas), sole_pod: run.sole_pod }));
        }
    }
    Ok(entries)
}

fn decode_peaks(bytes: &[u8]) -> Result<Vec<(u16, Entry)>, FormatError> {
    let deltas: Vec<PeakDelta> = format::decode(PEAKS_VERSION, bytes)?;
    let mut previous = [0; 3];
    let mut entries = vec![];
    for delta in deltas {
        let [index, millicores, kibibytes] = sum(&mut previous, [delta.slots, delta.millicores, delta.kibibytes]);
        let memory_bytes = (kibibytes as u64).saturating_mul(1024);
        let slot = rounded(Slot::of_peaks(Sample { at: 0, cpu_millicores: millicores as u32, memory_bytes }));
        entries.push((index.clamp(0, i64::from(SLOTS_A_DAY - 1)) as u16, Entry { slot, sole_pod: None }));
    }
    Ok(entries)
}
