//! The usage above which a recommender raises its advice, so that an agent can tell which samples are urgent.

use serde::{Deserialize, Serialize};

use super::{
    LoopOutput, Recommender,
    state::{SLOT_RANK, SURGE, SURGE_RANK, TRACKING_CPU},
};
use crate::usage::{Details, MEBIBYTE, PodSample, Profile, percentile};

/// The known peak has this many significant bits, so it is at most a thirty-second above the true one.
const PEAK_BITS: u32 = 6;

/// A level is `None` before the resource's first reading. The levels change about as seldom as the requests do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RaiseLevels {
    /// The request of `tracking`, before the policy's target and bounds.
    pub cpu_millicores: Option<u32>,
    /// The largest working set that leaves both profiles their margin.
    pub memory_bytes: Option<u64>,
    /// The peak of the last day, rounded up by less than either profile's margin. A larger working set may call for no
    /// raise, but it would keep the advice from falling, and so must not be lost with an agent.
    pub known_peak_bytes: Option<u64>,
}

impl RaiseLevels {
    /// Whether the recommender has had a reading of each resource that this sample measures, and about as much memory.
    pub(in crate::usage) fn have_seen_the_like_of(self, sample: &PodSample) -> bool {
        let has_steady_cpu = sample.cpu_millicores > 0 && !sample.is_starting;
        let is_memory_known = self.known_peak_bytes.is_some_and(|peak| sample.memory_bytes <= peak);
        is_memory_known && (self.cpu_millicores.is_some() || !has_steady_cpu)
    }

    /// Whether the condensed samples of one slot call for a raise.
    pub(in crate::usage) fn are_exceeded_by(self, samples: &[PodSample], has_slot_ended: bool) -> bool {
        let has_more_memory = |level| samples.iter().any(|sample| sample.memory_bytes > level);
        let has_more_cpu = |level| exceeds_cpu(samples, level as f32, has_slot_ended);
        self.memory_bytes.is_some_and(has_more_memory) || self.cpu_millicores.is_some_and(has_more_cpu)
    }
}

/// A surge counts at once, and a slot's median once the slot has ended.
fn exceeds_cpu(samples: &[PodSample], request: f32, has_slot_ended: bool) -> bool {
    let lacks_margin = |millicores: u32| millicores as f32 * (1.0 + TRACKING_CPU.margin) > request;
    if !samples.iter().any(|sample| lacks_margin(sample.peak_cpu_millicores)) {
        return false;
    }
    let Some(slot) = Details::of(samples.to_vec()).slots.values().find_map(|detail| detail.summary()) else {
        return false;
    };
    let mut points = slot.cpu_points();
    let is_surge = percentile(&mut points, SURGE_RANK) as f32 > request * SURGE;
    is_surge || (has_slot_ended && lacks_margin(percentile(&mut points, SLOT_RANK)))
}

impl LoopOutput<'_> {
    /// Usage within the least that is advised is never urgent.
    fn request_or_floor(&self) -> f32 {
        self.control.request.max(self.unit.min as f32)
    }
}

impl Recommender {
    pub fn raise_levels(&self) -> RaiseLevels {
        let mebibytes = |profile| {
            let output = self.memory_output(profile);
            (output.request_or_floor() / (1.0 + output.tuning.margin)) as u64
        };
        let memory_bytes = mebibytes(Profile::Tracking).min(mebibytes(Profile::Steady)).saturating_mul(MEBIBYTE);
        let cpu_millicores = self.cpu_output(Profile::Tracking).request_or_floor().ceil() as u32;
        RaiseLevels {
            cpu_millicores: self.has_cpu().then_some(cpu_millicores),
            memory_bytes: self.has_memory().then_some(memory_bytes),
            known_peak_bytes: self.has_memory().then(|| self.known_peak_mebibytes().saturating_mul(MEBIBYTE)),
        }
    }

    fn known_peak_mebibytes(&self) -> u64 {
        let peak = (self.current.memory_base(Profile::Tracking).recent as u64).max(1);
        let step = 1 << (peak.ilog2() + 1).saturating_sub(PEAK_BITS);
        peak.next_multiple_of(step)
    }
}
