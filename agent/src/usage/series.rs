//! Each pod's samples, by workload and container, on their way to the hub.

use std::collections::BTreeMap;

use shipshape_core::usage::{PodSample, condense};
use shipshape_proto::v1::UsageSeries;

use super::ContainerKey;

const BATCH_BYTES: usize = 512 << 10;
/// A series's place in the map, and its four allocations.
const SERIES_OVERHEAD: usize = 160;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeriesKey {
    pub namespace: String,
    /// `Kind/name`.
    pub workload: String,
    pub container: String,
}

impl SeriesKey {
    /// The series that a container of one of the workload's pods adds to.
    pub(super) fn of(container: &ContainerKey, workload: &str) -> Self {
        Self {
            namespace: container.pod.namespace.to_string(),
            workload: workload.into(),
            container: container.name.clone(),
        }
    }
}

/// A series' samples are in no order.
#[derive(Default)]
pub(super) struct SeriesSet(BTreeMap<SeriesKey, Vec<PodSample>>);

fn bytes(key: &SeriesKey, samples: &[PodSample]) -> usize {
    SERIES_OVERHEAD + key.namespace.len() + key.workload.len() + key.container.len() + size_of_val(samples)
}

fn message(key: SeriesKey, samples: &[PodSample]) -> UsageSeries {
    let SeriesKey { namespace, workload, container } = key;
    UsageSeries {
        namespace,
        workload,
        container,
        unix_seconds: samples.iter().map(|sample| sample.at).collect(),
        cpu_millicores: samples.iter().map(|sample| sample.cpu_millicores).collect(),
        memory_bytes: samples.iter().map(|sample| sample.memory_bytes).collect(),
        pods: samples.iter().map(|sample| sample.pod.0).collect(),
        seconds: samples.iter().map(|sample| sample.seconds).collect(),
        peak_cpu_millicores: samples.iter().map(|sample| sample.peak_cpu_millicores).collect(),
        is_starting: samples.iter().map(|sample| sample.is_starting).collect(),
    }
}

impl SeriesSet {
    /// Adds samples of one pod.
    pub fn add(&mut self, key: SeriesKey, mut samples: Vec<PodSample>) {
        if !samples.is_empty() {
            condense(&mut samples);
            self.extend(key, samples);
        }
    }

    /// Adds samples of any pods.
    pub fn extend(&mut self, key: SeriesKey, samples: Vec<PodSample>) {
        let series = self.0.entry(key).or_default();
        // A set may hold all of a cluster's series, so each grows by an eighth where a `Vec` would double.
        if series.len() + samples.len() > series.capacity() {
            series.reserve_exact(samples.len().max(series.len() / 8));
        }
        series.extend(samples);
    }

    pub fn replace(&mut self, key: SeriesKey, samples: Vec<PodSample>) {
        self.0.insert(key, samples);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_series(self) -> impl Iterator<Item = (SeriesKey, Vec<PodSample>)> {
        self.0.into_iter()
    }

    pub fn newest(&self) -> Option<i64> {
        self.0.values().flatten().map(|sample| sample.at).max()
    }

    fn bytes(&self) -> usize {
        self.0.iter().map(|(key, samples)| bytes(key, samples)).sum()
    }

    /// First condenses the samples, as the hub would, and then drops the oldest. Returns whether any were dropped.
    pub fn shrink_to(&mut self, most_bytes: usize) -> bool {
        if self.bytes() <= most_bytes {
            return false;
        }
        self.0.values_mut().for_each(condense);
        let mut has_dropped = false;
        while self.bytes() > most_bytes {
            self.drop_oldest_slot();
            has_dropped = true;
        }
        for samples in self.0.values_mut() {
            samples.shrink_to_fit();
        }
        has_dropped
    }

    fn drop_oldest_slot(&mut self) {
        let oldest = self.0.values().flatten().map(PodSample::slot_start).min();
        self.0.retain(|_, samples| {
            samples.retain(|sample| Some(sample.slot_start()) > oldest);
            !samples.is_empty()
        });
    }

    /// Takes as much as one upload should hold. Of a series that does not fit, the oldest part goes first.
    ///
    /// A slot is never split, because the hub does not keep each pod's share of slots that are long past.
    pub fn take_batch(&mut self) -> Vec<UsageSeries> {
        let mut batch = vec![];
        let mut size = 0;
        while size < BATCH_BYTES {
            let Some((key, mut samples)) = self.0.pop_first() else { break };
            condense(&mut samples);
            if let Some(last_slot) = samples.get(BATCH_BYTES / size_of::<PodSample>()).map(PodSample::slot_start) {
                let rest = samples.split_off(samples.partition_point(|sample| sample.slot_start() <= last_slot));
                if !rest.is_empty() {
                    self.0.insert(key.clone(), rest);
                }
            }
            size += bytes(&key, &samples);
            batch.push(message(key, &samples));
        }
        batch
    }
}

#[cfg(test)]
pub(super) mod tests {
    use shipshape_core::usage::{PodId, SLOT_SECONDS, Sample};

    use super::*;

    pub fn key() -> SeriesKey {
        SeriesKey { namespace: "default".into(), workload: "Deployment/web".into(), container: "app".into() }
    }

    /// 30 s of the pod with this number.
    pub fn sample(pod: u32, at: i64, cpu_millicores: u32) -> PodSample {
        PodSample::live(PodId(pod), 30, Sample { at, cpu_millicores, memory_bytes: 1 })
    }

    #[test]
    fn each_replica_keeps_its_own_mean_and_peak() {
        let mut series_set = SeriesSet::default();
        for sample in [sample(2, 29, 700), sample(1, 59, 30), sample(1, 29, 10)] {
            series_set.add(key(), vec![sample]);
        }
        let [series] = &series_set.take_batch()[..] else { panic!("one series") };
        assert_eq!(series.pods, [1, 2]);
        assert_eq!(series.seconds, [60, 30]);
        assert_eq!(series.cpu_millicores, [20, 700]);
        assert_eq!(series.peak_cpu_millicores, [30, 700]);
    }

    #[test]
    fn samples_are_condensed_before_the_oldest_are_dropped_and_no_pod_is_lost() {
        let room_for = |count| bytes(&key(), &vec![sample(0, 0, 0); count]);
        let mut series_set = SeriesSet::default();
        for tick in 1..=30 {
            for pod in [1, 2] {
                series_set.add(key(), vec![sample(pod, tick * 30 - 1, pod * 100)]);
            }
        }
        assert!(!series_set.shrink_to(room_for(6)));
        assert!(series_set.shrink_to(room_for(5)));
        let [series] = &series_set.take_batch()[..] else { panic!("one series") };
        assert_eq!(series.unix_seconds, [599, 599, 899, 899]);
        assert_eq!(series.cpu_millicores, [100, 200, 100, 200]);
    }

    #[test]
    fn a_large_series_goes_in_several_batches_of_whole_slots_with_the_oldest_first() {
        let mut series_set = SeriesSet::default();
        for pod in 0..1000 {
            series_set.add(key(), (0..20).map(|slot| sample(pod, slot * SLOT_SECONDS, 1)).collect());
        }
        let [first, second] = [series_set.take_batch().remove(0), series_set.take_batch().remove(0)];
        assert!(series_set.is_empty());
        assert_eq!(first.unix_seconds.len() + second.unix_seconds.len(), 20_000);
        assert!(first.unix_seconds.iter().max() < second.unix_seconds.iter().min());
    }
}
