//! CPU samples as weighted points, and percentiles over them.

use serde::{Deserialize, Serialize};

use super::{Replicas, Slot, slot::MINUTES};

/// A slot with replicas is unfolded into one point for each stretch between these ranks. Sizes come from the upper ranks.
///
/// The ranks from which the profiles are sized lie in the middle of their stretches, so they come back as they were stored.
const EDGES: [f32; 12] = [0.0, 0.25, 0.5, 0.65, 0.8, 0.88, 0.92, 0.94, 0.96, 0.975, 0.99, 1.0];

/// This much CPU was used for this many minutes, summed over pods. This is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Point {
    pub millicores: u32,
    pub minutes: f32,
}

/// One pod's minutes: one at its peak, and the others at the level that gives its mean.
pub(super) fn of_pod(mean: u32, peak: u32, minutes: u8) -> impl Iterator<Item = Point> {
    let minutes = f32::from(minutes);
    let others = (minutes > 1.0 && mean < peak).then(|| {
        let millicores = (mean as f32 * minutes - peak as f32) / (minutes - 1.0);
        Point { millicores: millicores.round() as u32, minutes: minutes - 1.0 }
    });
    let at_peak = Point { millicores: peak, minutes: if others.is_some() { 1.0 } else { minutes } };
    others.into_iter().chain([at_peak])
}

/// Returns the least amount that at most `minutes_above` lie above, or 0 if all may. The points must be in rising order.
pub(super) fn level(points: &[Point], minutes_above: f32) -> u32 {
    let mut above = 0.0;
    let found = points.iter().rev().find(|point| {
        above += f64::from(point.minutes);
        above > f64::from(minutes_above)
    });
    found.map_or(0, |point| point.millicores)
}

pub(super) fn minutes(points: &[Point]) -> f32 {
    points.iter().map(|point| f64::from(point.minutes)).sum::<f64>() as f32
}

/// Returns the percentile by nearest rank, where `rank` is above 0 and at most 1. It sorts the points.
pub(crate) fn percentile(points: &mut [Point], rank: f32) -> u32 {
    points.sort_unstable_by_key(|point| point.millicores);
    level(points, minutes(points) * (1.0 - rank))
}

impl Slot {
    /// The slot's CPU samples, without those of starts, as nearly as the summary tells. A slot that has only peaks counts
    /// as one pod that stayed at its peak.
    pub(crate) fn cpu_points(&self) -> Vec<Point> {
        let mut points = vec![];
        self.push_cpu_points(&mut points);
        points
    }

    pub(super) fn push_cpu_points(&self, points: &mut Vec<Point>) {
        if self.peak_millicores == 0 {
            return;
        }
        let Some(replicas) = &self.replicas else {
            let minutes = if self.has_only_peaks() { MINUTES } else { self.minutes };
            points.extend(of_pod(self.mean_millicores, self.peak_millicores, minutes));
            return;
        };
        let point = |(from, to): (&f32, &f32)| Point {
            millicores: interpolate(replicas, self.peak_millicores, (from + to) / 2.0),
            minutes: (to - from) * replicas.steady_pod_minutes as f32,
        };
        points.extend(EDGES.iter().zip(&EDGES[1..]).map(point));
    }
}

/// Returns the CPU at `rank`, on straight lines between the stored percentiles.
fn interpolate(replicas: &Replicas, peak: u32, rank: f32) -> u32 {
    let ranks = Replicas::RANKS;
    let stored = |index: usize| match ranks.get(index) {
        Some(rank) => (*rank, replicas.percentile_millicores[index] as f32),
        None => (1.0, peak as f32),
    };
    // Nothing is stored below the median, so the first line is extended downwards. One busy pod makes that line steep.
    let above = ranks.partition_point(|stored_rank| *stored_rank < rank).max(1);
    let (from_rank, from) = stored(above - 1);
    let (to_rank, to) = stored(above);
    let on_line = from + (to - from) * (rank - from_rank) / (to_rank - from_rank);
    on_line.max(from / 2.0).round() as u32
}
