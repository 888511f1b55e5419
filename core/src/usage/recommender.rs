//! The recommender: a fold over one series' slots, with both profiles in a kilobyte or two of state.

mod levels;
mod state;

pub use levels::RaiseLevels;
use serde::{Deserialize, Serialize};
use state::{
    MEMORY_PERIOD, STEADY, STEADY_DAYS, State, TRACKING_CPU, TRACKING_CPU_SLOTS, TRACKING_MEMORY,
    TRACKING_MEMORY_PERIODS,
};

use super::{
    Advice, Bound, DAY_SECONDS, FormatError, Kill, MEBIBYTE, Profile, SLOT_SECONDS, Slot, Targets, Working, Workings,
    control::{Base, Control, Feedback, Tuning},
    format,
    kills::Floors,
};

/// Earlier versions sized CPU from the busiest pod. The hub folds the blocks again in place of such a checkpoint.
const VERSION: u8 = 3;

const HOUR: i64 = 3600;

/// The unit in which a resource's loops count, and the built-in bounds on advice in that unit.
struct Unit {
    /// The millicores or bytes in one unit.
    size: u64,
    min: u64,
    max: u64,
}

const MILLICORES: Unit = Unit { size: 1, min: 10, max: 1_000_000 };
const MEBIBYTES: Unit = Unit { size: MEBIBYTE, min: 32, max: 16_777_216 };

const STEADY_SECONDS: i64 = STEADY_DAYS as i64 * DAY_SECONDS;
/// In earlier history the CPU of a start is left out, and its ten minutes touch up to four slots.
const FEWEST_SLOTS_WITHOUT_CPU: u32 = 5;

/// The state of one series. This is a stored format: the hub keeps it as a checkpoint.
///
/// The newest slots are kept as they came, and folded afresh whenever one of them changes. So once a slot is over,
/// advice depends only on what the slots hold, and not on the batches in which their samples arrived.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recommender {
    targets: Targets,
    floors: Floors,
    /// The fold of the slots that can no longer change.
    closed: State,
    /// The later slots, the oldest first.
    open: Vec<Slot>,
    /// The request of each of the four loops, while more of the newest slot's samples are expected.
    while_filling: Option<[f32; 4]>,
    /// The fold of all slots.
    #[serde(skip)]
    current: State,
}

/// The loop of one resource in one profile, with what is needed to turn its request into advice.
struct LoopOutput<'a> {
    control: &'a Control,
    tuning: &'a Tuning,
    target_percent: u8,
    unit: &'a Unit,
}

impl LoopOutput<'_> {
    /// Returns the request at the target, in the loop's unit.
    fn unbounded(&self) -> u64 {
        (f64::from(self.control.request) * self.tuning.scale(self.target_percent)).ceil() as u64
    }

    /// Returns the advice, in millicores or bytes.
    fn amount(&self) -> u64 {
        self.unbounded().clamp(self.unit.min, self.unit.max) * self.unit.size
    }

    fn bound(&self) -> Option<Bound> {
        match self.unbounded() {
            amount if amount < self.unit.min => Some(Bound::Floor),
            amount if amount > self.unit.max => Some(Bound::Ceiling),
            _ => None,
        }
    }

    fn working(&self, base: Base, peak: u32, window_seconds: i64) -> Working {
        let terms = self.control.terms();
        let base = base.steered(self.tuning, terms.signal()).min(base.window);
        Working {
            percentile: f64::from(base) * self.unit.size as f64,
            peak: f64::from(peak) * self.unit.size as f64,
            window_seconds,
            proportional: terms.proportional,
            integral: terms.integral,
            derivative: terms.derivative,
            signal: terms.signal(),
            next_review: self.control.next_review,
            headroom: if base > 0.0 { self.unbounded() as f32 / base - 1.0 } else { 0.0 },
            bound: self.bound(),
        }
    }
}

impl Recommender {
    /// Collectors on different nodes do not send in step, so the slots this far behind the newest may still change.
    pub const OPEN_SECONDS: i64 = 2 * SLOT_SECONDS;

    pub fn new(targets: Targets) -> Self {
        Self { targets, ..Self::default() }
    }

    pub fn targets(&self) -> Targets {
        self.targets
    }

    /// Changes the targets. The result is exactly the state that folding the same history with them would give.
    pub fn set_targets(&mut self, targets: Targets) {
        self.targets = targets;
    }

    /// Takes a slot's whole summary, in place of any that it had of that slot, and keeps the larger peak of memory.
    /// A slot that it does not [accept](Self::accepts) is ignored.
    pub fn step(&mut self, slot: &Slot) {
        self.take(slot, Feedback::On);
    }

    /// Like [`Self::step`] while the PID's signal stays at zero, for the backtest to compare with.
    pub(crate) fn step_without_pid(&mut self, slot: &Slot) {
        self.take(slot, Feedback::Off);
    }

    /// Whether `slot` is at most two slots before the newest. To count an older one, fold the stored history again.
    pub fn accepts(&self, slot: &Slot) -> bool {
        self.open.last().is_none_or(|newest| newest.start().saturating_sub(slot.start()) <= Self::OPEN_SECONDS)
    }

    fn take(&mut self, slot: &Slot, feedback: Feedback) {
        if !self.accepts(slot) {
            return;
        }
        let opens_slot = self.open.last().is_none_or(|newest| newest.start() < slot.start());
        let only_extends = opens_slot && self.while_filling.is_none();
        // A slot that came in parts may get more of them until the next one opens.
        let is_filling = if opens_slot { slot.is_partial() } else { self.while_filling.is_some() };
        let held = self.while_filling.filter(|_| !opens_slot);

        match self.open.binary_search_by_key(&slot.start(), Slot::start) {
            Ok(index) => {
                let peak_memory_bytes = slot.peak_memory_bytes.max(self.open[index].peak_memory_bytes);
                self.open[index] = Slot { peak_memory_bytes, ..*slot };
            }
            Err(index) => self.open.insert(index, *slot),
        }
        while !self.accepts(&self.open[0]) {
            self.closed.fold(&self.open.remove(0), false, feedback);
        }
        self.floors.forget_until(slot.at.saturating_sub(STEADY_SECONDS));
        if only_extends {
            self.current.fold(slot, is_filling, feedback);
        } else {
            self.fold_open_slots(is_filling, feedback);
        }
        self.hold(held);
        self.while_filling = is_filling.then(|| self.current.controls_mut().map(|control| control.request));
    }

    /// Notes that the slots before `end` have all their samples. Otherwise a slot that came in parts, or that lacks some
    /// minutes, counts as filling until the next one opens.
    pub fn end_slots_before(&mut self, end: i64) {
        if self.while_filling.is_some() && self.open.last().is_some_and(|newest| newest.at < end) {
            self.while_filling = None;
            self.fold_open_slots(false, Feedback::On);
        }
    }

    fn fold_open_slots(&mut self, is_filling: bool, feedback: Feedback) {
        self.current = self.closed.clone();
        for (count, slot) in (1..).zip(&self.open) {
            self.current.fold(slot, is_filling && count == self.open.len(), feedback);
        }
    }

    /// Keeps the requests from following every sample of a slot that is filling.
    fn hold(&mut self, requests: Option<[f32; 4]>) {
        for (control, held) in self.current.controls_mut().into_iter().zip(requests.into_iter().flatten()) {
            control.keep_if_enough(held);
        }
    }

    /// Records an OOM kill, which may arrive late, or before any sample.
    pub fn note_kill(&mut self, kill: &Kill) {
        let recent_peak = self.current.memory_periods.peak_of_last(2);
        self.floors.record(kill, recent_peak.into());
    }

    pub fn advice(&self, profile: Profile) -> Advice {
        let window_start = self.open.last().map_or(i64::MIN, |newest| newest.at.saturating_sub(memory_window(profile)));
        let floor = self.floors.highest_after(window_start);
        let kill_floor_bytes = floor.map(|floor| floor.mebibytes.min(MEBIBYTES.max) * MEBIBYTE);
        let bytes_for_usage = self.has_memory().then(|| self.memory_output(profile).amount());
        Advice {
            cpu_millicores: self.has_cpu().then(|| self.cpu_output(profile).amount()),
            memory_bytes: bytes_for_usage.max(kill_floor_bytes),
            killed_at: floor.map(|floor| floor.at),
            kill_floor_bytes,
        }
    }

    pub fn workings(&self, profile: Profile) -> Workings {
        // The loops date a slot at its start, and a review is due so long after the newest sample.
        let into_slot = self.open.last().map_or(0, |newest| newest.at - newest.start());
        let dated =
            |working: Working| Working { next_review: working.next_review.saturating_add(into_slot), ..working };
        Workings {
            cpu: self.has_cpu().then(|| dated(self.cpu_working(profile))),
            memory: self.has_memory().then(|| dated(self.memory_working(profile))),
        }
    }

    /// Returns the time that samples cover, in whole slots, up to the 14 days of the longest window. Gaps do not count.
    pub fn history_seconds(&self) -> i64 {
        (i64::from(self.current.slots) * SLOT_SECONDS).min(STEADY_SECONDS)
    }

    /// Returns how many days have any sample, up to 15.
    pub fn days_with_samples(&self) -> u32 {
        self.current.memory_days.periods() as u32
    }

    /// Like [`Self::history_seconds`], for the slots that have a CPU reading.
    pub fn cpu_history_seconds(&self) -> i64 {
        (i64::from(self.current.cpu_slots) * SLOT_SECONDS).min(STEADY_SECONDS)
    }

    /// Returns how many days have any CPU reading, up to 15.
    pub fn days_with_cpu(&self) -> u32 {
        self.current.cpu_daily_peaks.periods() as u32
    }

    /// Whether the last hour of samples, or all of a shorter history, has real memory and no CPU reading.
    pub fn has_only_zero_cpu(&self) -> bool {
        let recent_slots = self.current.slots.clamp(FEWEST_SLOTS_WITHOUT_CPU, TRACKING_CPU_SLOTS as u32);
        self.current.cpu_gap.has_real_memory && self.current.cpu_gap.slots >= recent_slots
    }

    /// Returns the rank of the percentile from which a profile sizes CPU, such as 0.95.
    pub fn cpu_rank(profile: Profile) -> f32 {
        match profile {
            Profile::Tracking => state::HOUR_RANK,
            Profile::Steady => super::window::DAY_RANK,
        }
    }

    /// Returns the most CPU that all pods have used together in one slot. History from an earlier release has no totals,
    /// so after such history it is unknown until there is a week of them.
    pub fn peak_total_millicores(&self) -> Option<u64> {
        let state = &self.current;
        let has_a_week = i64::from(state.total_slots) * SLOT_SECONDS >= 7 * DAY_SECONDS;
        let is_known = self.has_cpu() && (has_a_week || state.total_slots == state.cpu_slots);
        is_known.then(|| state.cpu_daily_totals.peak().into())
    }

    pub fn encode(&self) -> Vec<u8> {
        format::encode(VERSION, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let mut recommender: Self = format::decode(VERSION, bytes)?;
        recommender.fold_open_slots(recommender.while_filling.is_some(), Feedback::On);
        recommender.hold(recommender.while_filling);
        Ok(recommender)
    }

    fn has_cpu(&self) -> bool {
        self.current.cpu_slots > 0
    }

    fn has_memory(&self) -> bool {
        self.current.memory_days.periods() > 0
    }

    fn cpu_output(&self, profile: Profile) -> LoopOutput<'_> {
        let (control, tuning) = match profile {
            Profile::Tracking => (&self.current.tracking.cpu, &TRACKING_CPU),
            Profile::Steady => (&self.current.steady.cpu, &STEADY),
        };
        LoopOutput { control, tuning, target_percent: self.targets.cpu_percent, unit: &MILLICORES }
    }

    fn memory_output(&self, profile: Profile) -> LoopOutput<'_> {
        let (control, tuning) = match profile {
            Profile::Tracking => (&self.current.tracking.memory, &TRACKING_MEMORY),
            Profile::Steady => (&self.current.steady.memory, &STEADY),
        };
        LoopOutput { control, tuning, target_percent: self.targets.memory_percent, unit: &MEBIBYTES }
    }

    fn cpu_working(&self, profile: Profile) -> Working {
        let peak = match profile {
            Profile::Tracking => self.current.cpu_hour.peak(),
            Profile::Steady => self.current.cpu_daily_peaks.peak(),
        };
        self.cpu_output(profile).working(self.current.cpu_base(profile), peak, cpu_window(profile))
    }

    fn memory_working(&self, profile: Profile) -> Working {
        let peak = match profile {
            Profile::Tracking => self.current.memory_periods.peak(),
            Profile::Steady => self.current.memory_days.peak(),
        };
        self.memory_output(profile).working(self.current.memory_base(profile), peak, memory_window(profile))
    }
}

/// Returns how many seconds CPU advice looks back.
fn cpu_window(profile: Profile) -> i64 {
    match profile {
        Profile::Tracking => TRACKING_CPU_SLOTS as i64 * SLOT_SECONDS,
        Profile::Steady => STEADY_SECONDS,
    }
}

/// Returns how many seconds memory advice looks back.
fn memory_window(profile: Profile) -> i64 {
    match profile {
        Profile::Tracking => TRACKING_MEMORY_PERIODS as i64 * MEMORY_PERIOD,
        Profile::Steady => STEADY_SECONDS,
    }
}

#[cfg(test)]
mod tests;
