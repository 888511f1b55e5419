//! Gathers every pod's samples of one five-minute slot, and sums them up.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::{
    PodId, PodSample, Replicas, Slot, slot,
    spread::{self, Point},
};

const MINUTES: usize = slot::MINUTES as usize;

/// The distinct samples of one series in one slot.
///
/// It is a set, so neither order nor repeats matter. Each minute of each pod weighs the same however many samples cover
/// it, so overlapping collectors, and a backfill over live samples, count nothing twice. A pod enters the summary only by
/// its mean, its peak and its minutes, so a backfill gives the same summary as the live samples that it stands for.
///
/// Keep a slot's pool while samples may still come, and store each [`Self::summary`] through [`Slot::updated`]. While
/// collectors are still reporting a slot's newest minute, its totals are too low.
///
/// # Starts
///
/// Whoever makes a sample sets [`PodSample::is_starting`]. Nothing of a Job's pod is a start. For other pods, it is:
///
/// - the first [`PodSample::WARM_UP_SECONDS`] of a pod whose workload has, or has had, a pod that began at least that
///   much earlier. A pod begins when its container does, or with the first of a chain of shorter runs. In a trace, and
///   for a pod that was gone before the agent saw it, it begins with its first sample;
/// - where readiness is known, also the time until the pod is ready, for ten minutes at most.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    samples: BTreeSet<PodSample>,
}

impl Pool {
    /// Adds a sample, which must be of the same slot as the others. Returns whether it is new.
    pub fn merge(&mut self, sample: &PodSample) -> bool {
        self.samples.insert(*sample)
    }

    /// Returns `None` for an empty pool.
    pub fn summary(&self) -> Option<Slot> {
        let at = self.samples.last()?.at;
        let mut pods: BTreeMap<PodId, PodUsage> = BTreeMap::new();
        for sample in &self.samples {
            pods.entry(sample.pod).or_default().add(sample);
        }
        let pods: Vec<PodUsage> = pods.into_values().collect();
        let is_covered = |minute: &usize| pods.iter().any(|pod| pod.is_covered[*minute]);
        let minutes = (0..MINUTES).filter(is_covered).count() as u8;

        let steady_pod_minutes: u32 = pods.iter().map(|pod| u32::from(pod.steady_cpu.minutes())).sum();
        let cpu_of_pods = pods.iter().map(|pod| if steady_pod_minutes > 0 { &pod.steady_cpu } else { &pod.cpu });
        let mut points: Vec<Point> = cpu_of_pods.flat_map(CpuByMinute::points).collect();
        let steady_sum: f64 = pods.iter().map(|pod| pod.steady_cpu.sum()).sum();
        let total = |amount: fn(&PodUsage) -> f64| {
            let sum: f64 = pods.iter().map(|pod| amount(pod) * f64::from(pod.minutes())).sum();
            (sum / f64::from(minutes)).round() as u64
        };
        let is_one_steady_pod = pods.len() == 1 && !self.samples.iter().any(|sample| sample.is_starting);
        let replicas = (!is_one_steady_pod).then(|| Replicas {
            pod_minutes: pods.iter().map(|pod| u32::from(pod.minutes())).sum(),
            steady_pod_minutes,
            percentile_millicores: Replicas::RANKS.map(|rank| spread::percentile(&mut points, rank)),
            total_millicores: total(|pod| pod.cpu.mean()),
            total_memory_bytes: total(|pod| pod.peak_memory_bytes as f64),
        });
        Some(Slot {
            at,
            minutes,
            mean_millicores: (steady_sum / f64::from(steady_pod_minutes.max(1))).round() as u32,
            peak_millicores: pods.iter().map(|pod| pod.steady_cpu.peak_millicores).max()?,
            peak_memory_bytes: pods.iter().map(|pod| pod.peak_memory_bytes).max()?,
            replicas,
        })
    }
}

/// The minutes of its slot that a sample covers. They end with the minute of its time, or later if they would not fit.
fn minutes_of(sample: &PodSample) -> Range<usize> {
    let length = (sample.seconds.saturating_add(30) as usize / 60).clamp(1, MINUTES);
    let last = (sample.at - sample.slot_start()) as usize / 60;
    let end = length.max(last + 1);
    end - length..end
}

/// One pod's CPU readings in each minute.
#[derive(Default)]
struct CpuByMinute {
    sums: [f64; MINUTES],
    counts: [u32; MINUTES],
    peak_millicores: u32,
}

impl CpuByMinute {
    fn add(&mut self, sample: &PodSample) {
        for minute in minutes_of(sample) {
            self.sums[minute] += f64::from(sample.cpu_millicores);
            self.counts[minute] += 1;
        }
        self.peak_millicores = self.peak_millicores.max(sample.peak_cpu_millicores).max(sample.cpu_millicores);
    }

    fn minutes(&self) -> u8 {
        self.counts.iter().filter(|count| **count > 0).count() as u8
    }

    /// The sum of each minute's mean.
    fn sum(&self) -> f64 {
        self.sums.iter().zip(self.counts).map(|(sum, count)| sum / f64::from(count.max(1))).sum()
    }

    fn mean(&self) -> f64 {
        self.sum() / f64::from(self.minutes().max(1))
    }

    fn points(&self) -> impl Iterator<Item = Point> + use<> {
        spread::of_pod(self.mean().round() as u32, self.peak_millicores, self.minutes())
    }
}

/// One pod's part of a pool.
#[derive(Default)]
struct PodUsage {
    is_covered: [bool; MINUTES],
    cpu: CpuByMinute,
    /// This leaves out the pod's start.
    steady_cpu: CpuByMinute,
    peak_memory_bytes: u64,
}

impl PodUsage {
    fn add(&mut self, sample: &PodSample) {
        self.is_covered[minutes_of(sample)].fill(true);
        self.peak_memory_bytes = self.peak_memory_bytes.max(sample.memory_bytes);
        if sample.cpu_millicores == 0 {
            return;
        }
        self.cpu.add(sample);
        if !sample.is_starting {
            self.steady_cpu.add(sample);
        }
    }

    fn minutes(&self) -> u8 {
        self.is_covered.iter().filter(|is_covered| **is_covered).count() as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::Sample;

    fn live(pod: u32, at: i64, cpu_millicores: u32) -> PodSample {
        PodSample::live(PodId(pod), 30, Sample { at, cpu_millicores, memory_bytes: 1000 + u64::from(pod) })
    }

    fn summary(samples: impl IntoIterator<Item = PodSample>) -> Slot {
        let mut pool = Pool::default();
        for sample in samples {
            pool.merge(&sample);
        }
        pool.summary().unwrap()
    }

    /// Each pod uses 100m, and 200m in one sample. The first pod uses ten times as much.
    fn thirty_pods() -> impl DoubleEndedIterator<Item = PodSample> {
        let cpu = |pod, at| (if at == 90 { 200 } else { 100 }) * (if pod == 0 { 10 } else { 1 });
        (0..30).flat_map(move |pod| (0..10).map(move |index| live(pod, index * 30, cpu(pod, index * 30))))
    }

    #[test]
    fn one_hot_pod_sets_the_peak_and_not_the_percentiles_or_the_total() {
        let slot = summary(thirty_pods());
        assert_eq!(slot.peak_millicores, 2000);
        assert_eq!(slot.replicas.unwrap().percentile_millicores, [88, 200, 200, 200]);
        assert_eq!(slot.total_millicores(), Some(29 * 110 + 1100));
        assert_eq!(slot.peak_memory_bytes, 1029);
        assert_eq!(slot.total_memory_bytes(), Some((1000..1030).sum()));
        assert_eq!(slot.pod_minutes(), 150);
    }

    #[test]
    fn repeats_a_second_collector_and_a_backfill_count_nothing_twice() {
        let alone = summary(thirty_pods());
        let out_of_step = || thirty_pods().map(|sample| PodSample { at: (sample.at + 7).min(270), ..sample });
        let backfill = || {
            (0..30).map(|pod| {
                let scale = if pod == 0 { 10 } else { 1 };
                PodSample { seconds: 300, peak_cpu_millicores: 200 * scale, ..live(pod, 270, 110 * scale) }
            })
        };
        assert_eq!(summary(thirty_pods().rev().chain(thirty_pods())), alone);
        assert_eq!(summary(out_of_step().chain(thirty_pods())), alone);
        assert_eq!(summary(backfill()), alone);
        assert_eq!(summary(thirty_pods().chain(backfill())), alone);
    }

    #[test]
    fn a_start_counts_only_in_the_totals_and_for_memory() {
        let slot = summary([live(1, 0, 100), PodSample { is_starting: true, ..live(2, 0, 4000) }]);
        assert_eq!([slot.mean_millicores, slot.peak_millicores], [100, 100]);
        assert_eq!(slot.replicas.unwrap().percentile_millicores, [100; 4]);
        assert_eq!(slot.total_millicores(), Some(4100));
        assert_eq!(slot.peak_memory_bytes, 1002);
    }

    #[test]
    fn a_pod_that_replaces_another_does_not_double_the_total() {
        let slot = summary((0..10).map(|index| live(u32::from(index >= 4), index * 30, 500)));
        assert_eq!(slot.total_millicores(), Some(500));
        assert_eq!(summary([live(1, 0, 500), live(1, 30, 0)]).replicas, None);
    }

    #[test]
    fn a_stored_slot_gives_way_only_to_one_that_covers_as_much() {
        let full = summary(thirty_pods());
        let stray = summary([live(99, 0, 7)]);
        assert_eq!(full.updated(stray), Slot { peak_memory_bytes: 1099, ..full });
        let of_earlier_release = Slot::of_peaks(Sample { at: 0, cpu_millicores: 2000, memory_bytes: 1 });
        assert_eq!(of_earlier_release.total_millicores(), None);
        assert_eq!(of_earlier_release.updated(full), full);
    }

    #[test]
    fn a_peak_of_an_earlier_release_outlasts_a_lower_peak_and_a_slot_of_starts() {
        let peaks = |cpu_millicores| Slot::of_peaks(Sample { at: 0, cpu_millicores, memory_bytes: 5000 });
        let starts = summary([PodSample { is_starting: true, ..live(1, 0, 4000) }]);
        for other in [peaks(100), starts] {
            assert_eq!(peaks(2000).updated(other), peaks(2000));
            assert_eq!(other.updated(peaks(2000)), peaks(2000));
        }
        assert_eq!(peaks(0).updated(starts).total_millicores(), Some(4000));
    }
}
