//! What is kept of five minutes of one container's usage, over all of its workload's pods.

use serde::{Deserialize, Serialize};

use super::{SLOT_SECONDS, Sample};

pub(super) const MINUTES: u8 = (SLOT_SECONDS / 60) as u8;

/// The summary of a [`Pool`](super::Pool). A CPU figure of 0 means that there was no reading.
///
/// Blocks store it, and [`Recommender::step`](super::Recommender::step) takes it. This is a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    /// The time of the newest sample, in Unix seconds. A block keeps only the start of the slot.
    pub at: i64,
    /// How many of the five minutes have a sample. It is 0 in a slot from an earlier release, which has only peaks.
    pub minutes: u8,
    /// The mean of all pods' samples, without those of starts.
    pub mean_millicores: u32,
    /// The highest of those samples.
    pub peak_millicores: u32,
    /// The largest working set of any pod.
    pub peak_memory_bytes: u64,
    /// This is `None` where the fields above say everything: for one pod that is not starting.
    pub replicas: Option<Replicas>,
}

/// The figures of a slot that has several pods, or one that is starting. This is a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replicas {
    /// The minutes that have a sample, summed over the pods.
    pub pod_minutes: u32,
    /// Those of them that have a CPU reading from after the pod's start. The percentiles are taken over these.
    pub steady_pod_minutes: u32,
    /// The CPU at each of [`Self::RANKS`], in rising order. If there are no steady minutes, it is that of the starts.
    pub percentile_millicores: [u32; 4],
    /// What all pods used together, starts included, as a mean over the slot's `minutes`.
    pub total_millicores: u64,
    /// The same for each pod's largest working set.
    pub total_memory_bytes: u64,
}

impl Replicas {
    /// `steady` is sized from the third, and `tracking` from the fourth.
    pub const RANKS: [f32; 4] = [0.5, 0.8, 0.9, 0.95];
}

impl Slot {
    /// A slot as earlier releases stored it: the largest sample of any pod, which then stands for all samples.
    pub fn of_peaks(peaks: Sample) -> Self {
        Self {
            at: peaks.at,
            minutes: 0,
            mean_millicores: peaks.cpu_millicores,
            peak_millicores: peaks.cpu_millicores,
            peak_memory_bytes: peaks.memory_bytes,
            replicas: None,
        }
    }

    /// The time at which the slot begins.
    pub fn start(&self) -> i64 {
        self.at - self.at.rem_euclid(SLOT_SECONDS)
    }

    pub fn has_only_peaks(&self) -> bool {
        self.minutes == 0
    }

    /// Whether more of the slot's minutes may still get samples.
    pub fn is_partial(&self) -> bool {
        !self.has_only_peaks() && self.minutes < MINUTES
    }

    /// How much the slot covers: the minutes that have a sample, summed over the pods.
    pub fn pod_minutes(&self) -> u32 {
        self.replicas.map_or(self.minutes.into(), |replicas| replicas.pod_minutes)
    }

    /// How many pods ran at a time, on average. A slot that has only peaks counts as one.
    pub fn pods(&self) -> f32 {
        (self.pod_minutes() as f32 / f32::from(self.minutes.max(1))).max(1.0)
    }

    /// The CPU of all pods together. It is unknown without a reading, and in a slot that has only peaks.
    pub fn total_millicores(&self) -> Option<u64> {
        let total = self.replicas.map_or(self.mean_millicores.into(), |replicas| replicas.total_millicores);
        (total > 0 && !self.has_only_peaks()).then_some(total)
    }

    /// The memory of all pods together. It is unknown in a slot that has only peaks.
    pub fn total_memory_bytes(&self) -> Option<u64> {
        let total = self.replicas.map_or(self.peak_memory_bytes, |replicas| replicas.total_memory_bytes);
        (!self.has_only_peaks()).then_some(total)
    }

    /// If all of the slot's CPU is that of starts, returns the slot with that CPU as steady use.
    pub(super) fn with_starts_as_steady(&self) -> Option<Self> {
        let replicas = self.replicas.filter(|_| self.peak_millicores == 0)?;
        let mean_millicores = (self.total_millicores()? as f32 / self.pods()).ceil() as u32;
        let [.., highest] = replicas.percentile_millicores;
        Some(Self {
            mean_millicores,
            peak_millicores: highest.max(mean_millicores),
            replicas: Some(Replicas { steady_pod_minutes: replicas.pod_minutes, ..replicas }),
            ..*self
        })
    }

    /// Chooses between this stored summary and a `newer` one of the same slot, from a pool that may have been begun anew.
    ///
    /// Summaries cannot be added, since they may hold the same samples. So the one that covers more is kept, and the newer
    /// if they cover the same. One with a CPU reading beats one without. A slot that has only peaks gives way only to a
    /// higher peak, or to a summary that has steady CPU. The peak of memory is the larger of the two.
    #[must_use]
    pub fn updated(self, newer: Self) -> Self {
        let coverage =
            |slot: &Self| (slot.peak_millicores > 0 || slot.total_millicores().is_some(), slot.pod_minutes());
        let keeps_its_peak = |peaks: &Self, other: &Self| {
            let is_comparable = other.has_only_peaks() || other.peak_millicores == 0;
            peaks.has_only_peaks() && is_comparable && peaks.peak_millicores > other.peak_millicores
        };
        let is_newer_fuller = keeps_its_peak(&newer, &self) || coverage(&newer) >= coverage(&self);
        let fuller = if is_newer_fuller && !keeps_its_peak(&self, &newer) { newer } else { self };
        Self { peak_memory_bytes: self.peak_memory_bytes.max(newer.peak_memory_bytes), ..fuller }
    }
}
