//! What a run of slots has led to: the windows over their usage, and the control loops of both profiles.

use serde::{Deserialize, Serialize};

use super::HOUR;
use crate::usage::{
    DAY_SECONDS, MEBIBYTE, Profile, SLOT_SECONDS, Slot,
    control::{Base, Control, Feedback, Reading, Tuning},
    cycle::{Cycle, Forecast},
    sample::REAL_MEMORY_BYTES,
    window::{Days, LastSlots, Peaks},
};

pub const STEADY_DAYS: usize = 14;
pub const TRACKING_CPU_SLOTS: usize = 12;
pub const MEMORY_PERIOD: i64 = 4 * HOUR;
const PERIODS_A_DAY: usize = (DAY_SECONDS / MEMORY_PERIOD) as usize;
pub const TRACKING_MEMORY_PERIODS: usize = 7 * PERIODS_A_DAY;

// docs/reference/backtest.md says how these constants were chosen, and what they score.
pub const HOUR_RANK: f32 = 0.95;
pub const SLOT_RANK: f32 = 0.5;
/// A slot is a surge if its CPU at this rank is more than [`SURGE`] times the request.
pub const SURGE_RANK: f32 = 0.9;
pub const SURGE: f32 = 1.4;
/// A slot that is filling can be a surge once it has this share of the pods of the slot before, or is this old.
const SURGE_SHARE_OF_PODS: f32 = 0.9;
const SURGE_WAIT_SECONDS: i64 = 120;
/// One start has at most this many slots to itself. More in a row are a crash loop, or pods that live only briefly.
const MOST_SLOTS_OF_A_START: u32 = 3;
pub const TRACKING_CPU: Tuning = Tuning {
    margin: 0.02,
    stride: 0.0,
    steering: 0.1,
    release: 0.0,
    cushion: 1.5,
    patience_hours: 0.4,
    error_seconds: SLOT_SECONDS,
};
pub const TRACKING_MEMORY: Tuning = Tuning {
    margin: 0.04,
    stride: 0.01,
    steering: 0.6,
    release: 0.64,
    cushion: 4.5,
    patience_hours: 0.3,
    error_seconds: HOUR / 2,
};
/// Margin and stride add up to 1 / 0.85, less 1. The signal sets only the cadence.
pub const STEADY: Tuning = Tuning {
    margin: 0.1,
    stride: 0.076,
    steering: 0.0,
    release: 0.0,
    cushion: 0.0,
    patience_hours: 6.0,
    error_seconds: HOUR / 2,
};

/// One profile's loops, which count CPU in millicores and memory in MiB. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Loops {
    pub cpu: Control,
    pub memory: Control,
}

/// The samples since the newest CPU reading. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CpuGap {
    pub slots: u32,
    pub has_real_memory: bool,
}

/// This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// How many slots have had a sample.
    pub slots: u32,
    /// How many slots have had a CPU reading.
    pub cpu_slots: u32,
    /// How many of those have the total over all pods.
    pub total_slots: u32,
    /// The highest total of each day, and of the day in progress.
    pub cpu_daily_totals: Peaks<{ STEADY_DAYS + 1 }>,
    pub cpu_gap: CpuGap,
    /// How many slots have had only the CPU of starts, since the last one that had steady CPU.
    start_slots: u32,
    /// The pods of the newest slot in the windows of CPU.
    cpu_pods: f32,
    pub cpu_hour: LastSlots<TRACKING_CPU_SLOTS>,
    /// The CPU of the newest slot that `tracking` must cover.
    cpu_recent: u32,
    cpu_cycle: Cycle,
    cpu_days: Days<STEADY_DAYS>,
    /// This window and the next two hold one extra period, which is the one in progress.
    pub cpu_daily_peaks: Peaks<{ STEADY_DAYS + 1 }>,
    pub memory_periods: Peaks<{ TRACKING_MEMORY_PERIODS + 1 }>,
    pub memory_days: Peaks<{ STEADY_DAYS + 1 }>,
    pub tracking: Loops,
    pub steady: Loops,
}

impl State {
    /// Each slot is folded in once, in order of time. An amount of zero is a gap in that resource.
    pub fn fold(&mut self, slot: &Slot, is_filling: bool, feedback: Feedback) {
        self.slots = self.slots.saturating_add(1);
        if slot.peak_memory_bytes > 0 {
            self.fold_memory(slot, is_filling, feedback);
        }
        if slot.peak_millicores > 0 {
            self.cpu_gap = CpuGap::default();
            self.start_slots = 0;
            self.fold_cpu(slot, is_filling, feedback);
        } else if let Some(starts) = slot.with_starts_as_steady() {
            self.start_slots = self.start_slots.saturating_add(1);
            if self.start_slots > MOST_SLOTS_OF_A_START {
                self.cpu_gap = CpuGap::default();
                self.fold_cpu(&starts, is_filling, feedback);
            }
        } else {
            self.cpu_gap.slots = self.cpu_gap.slots.saturating_add(1);
            self.cpu_gap.has_real_memory |= slot.peak_memory_bytes >= REAL_MEMORY_BYTES;
        }
    }

    fn fold_memory(&mut self, slot: &Slot, is_filling: bool, feedback: Feedback) {
        let at = slot.start();
        let mebibytes = u32::try_from(slot.peak_memory_bytes.div_ceil(MEBIBYTE)).unwrap_or(u32::MAX);
        self.memory_periods.record(at.div_euclid(MEMORY_PERIOD), mebibytes);
        self.memory_days.record(at.div_euclid(DAY_SECONDS), mebibytes);

        let may_lower = may_lower(self.slots, is_filling);
        let reading = |base| Reading {
            at,
            usage: mebibytes as f32,
            base,
            peak_of_pods: slot.pods(),
            forecast: Forecast::default(),
            may_rise: true,
            may_lower,
            feedback,
        };
        self.tracking.memory.step(&TRACKING_MEMORY, reading(self.memory_base(Profile::Tracking)));
        self.steady.memory.step(&STEADY, reading(self.memory_base(Profile::Steady)));
    }

    fn fold_cpu(&mut self, slot: &Slot, is_filling: bool, feedback: Feedback) {
        let at = slot.start();
        self.cpu_slots = self.cpu_slots.saturating_add(1);
        if let Some(total) = slot.total_millicores().filter(|_| !slot.has_only_peaks()) {
            self.total_slots = self.total_slots.saturating_add(1);
            self.cpu_daily_totals.record(at.div_euclid(DAY_SECONDS), u32::try_from(total).unwrap_or(u32::MAX));
        }
        self.cpu_hour.record(slot);
        self.cpu_cycle.record(slot);
        self.cpu_days.record(slot);
        self.cpu_daily_peaks.record(at.div_euclid(DAY_SECONDS), slot.peak_millicores);

        // Collectors on different nodes do not send in step, and the first pods to be reported may be the hot ones.
        let has_most_pods = slot.pods() >= self.cpu_pods * SURGE_SHARE_OF_PODS;
        let is_representative = !is_filling || has_most_pods || slot.at - at >= SURGE_WAIT_SECONDS;
        self.cpu_pods = slot.pods();

        // Part of a slot says little about a percentile, so only a surge raises `tracking` before its slot is over.
        let busy = self.cpu_hour.percentile_of_last(1, SURGE_RANK);
        let is_surge = is_representative && busy as f32 > self.tracking.cpu.request * SURGE;
        let typical = self.cpu_hour.percentile_of_last(1, SLOT_RANK);
        self.cpu_recent = if is_surge { busy } else { typical };

        let steady = Reading {
            at,
            usage: typical as f32,
            base: self.cpu_base(Profile::Steady),
            peak_of_pods: 1.0,
            forecast: Forecast::default(),
            may_rise: true,
            may_lower: may_lower(self.cpu_slots, is_filling),
            feedback,
        };
        let tracking = Reading {
            usage: self.cpu_recent as f32,
            base: self.cpu_base(Profile::Tracking),
            forecast: self.cpu_cycle.forecast(),
            may_rise: is_surge || !is_filling,
            ..steady
        };
        self.tracking.cpu.step(&TRACKING_CPU, tracking);
        self.steady.cpu.step(&STEADY, steady);
    }

    pub fn controls_mut(&mut self) -> [&mut Control; 4] {
        [&mut self.tracking.cpu, &mut self.tracking.memory, &mut self.steady.cpu, &mut self.steady.memory]
    }

    /// CPU is sized from a percentile, because too little of it only slows a container.
    pub fn cpu_base(&self, profile: Profile) -> Base {
        match profile {
            Profile::Tracking => Base {
                window: self.cpu_hour.percentile_of_last(TRACKING_CPU_SLOTS, HOUR_RANK) as f32,
                recent: self.cpu_recent as f32,
            },
            Profile::Steady => Base::fixed(self.cpu_days.worst() as f32),
        }
    }

    /// Memory is sized from a peak, because too little of it kills a container.
    pub fn memory_base(&self, profile: Profile) -> Base {
        match profile {
            Profile::Tracking => {
                let peak_of_week = self.memory_periods.peak();
                let peak_of_day = self.memory_periods.peak_of_last(PERIODS_A_DAY + 1);
                Base { window: peak_of_week as f32, recent: peak_of_day as f32 }
            }
            Profile::Steady => Base::fixed(self.memory_days.peak() as f32),
        }
    }
}

/// A percentile of the first few slots swings widely, so the first hour only raises.
fn may_lower(slots: u32, is_filling: bool) -> bool {
    i64::from(slots) * SLOT_SECONDS > HOUR && !is_filling
}
