//! Learns how much time to allow for something that an agent waits for again and again.
//!
//! Too little loses permits. Too much makes slots wide or late, which holds up every cluster under the same budget. So
//! the allowance remembers ordinary jitter for long, but goes only a little way after one stall, and drops when a fault
//! is over.

use std::{ops::Range, time::Duration};

/// One slow wait raises the allowance at most to this, or else by [`MOST_GROWTH`] times.
const FIRST_STEP: Duration = Duration::from_millis(200);
const MOST_GROWTH: u32 = 4;
/// Waits that differ by no more than this factor count as jitter.
const JITTER_FACTOR: u32 = 10;
/// So do all waits that are shorter than this.
const JITTER: Duration = Duration::from_millis(25);

#[derive(Clone, Debug, Default)]
pub struct Delay {
    allowance: Duration,
    /// When the last slow wait ended. The waits that had begun by then were held up by the same cause.
    stall_ended: Duration,
    /// How far those waits together may raise the allowance.
    ceiling: Duration,
}

impl Delay {
    pub fn allowance(&self) -> Duration {
        self.allowance
    }

    pub fn note(&mut self, wait: Range<Duration>) {
        let took = wait.end.saturating_sub(wait.start);
        if took > self.allowance {
            self.raise(took, wait);
        } else {
            self.lower(took);
        }
    }

    /// Like [`Self::note`], but allows for the whole of a slow wait at once.
    pub fn note_in_full(&mut self, took: Duration) {
        self.allowance = self.allowance.max(took);
        self.lower(took);
    }

    /// Notes a wait that cost a permit, because the allowance was `short_by` too small.
    pub fn note_miss(&mut self, wait: Range<Duration>, short_by: Duration) {
        let took = wait.end.saturating_sub(wait.start);
        self.raise(took.max(self.allowance + short_by), wait);
    }

    fn lower(&mut self, took: Duration) {
        let most_for_jitter = (took * JITTER_FACTOR).max(JITTER);
        self.allowance = (self.allowance * 19 / 20).clamp(took, most_for_jitter);
    }

    fn raise(&mut self, wanted: Duration, wait: Range<Duration>) {
        if wait.start >= self.stall_ended {
            self.stall_ended = wait.end;
            self.ceiling = (self.allowance * MOST_GROWTH).max(FIRST_STEP);
        }
        self.allowance = wanted.min(self.ceiling);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the allowance after waits of these milliseconds, one after the other.
    fn after(waits: &[u64]) -> Duration {
        let mut delay = Delay::default();
        let mut now = Duration::ZERO;
        for &wait in waits {
            let began = now;
            now += Duration::from_millis(wait);
            delay.note(began..now);
        }
        delay.allowance()
    }

    #[test]
    fn one_stall_counts_once_however_many_it_holds_up() {
        let mut delay = Delay::default();
        for caller in 0..64 {
            delay.note(Duration::from_millis(caller)..Duration::from_secs(10));
        }
        assert_eq!(delay.allowance(), FIRST_STEP);
    }

    #[test]
    fn lasting_slowness_is_learnt_in_three_waits_and_forgotten_after_one() {
        assert_eq!(after(&[3000, 3000, 3000]), Duration::from_secs(3));
        assert_eq!(after(&[3000, 3000, 3000, 2]), JITTER);
    }

    #[test]
    fn a_wait_that_is_noted_in_full_is_learnt_and_forgotten_at_once() {
        let mut delay = Delay::default();
        delay.note_in_full(Duration::from_secs(1));
        assert_eq!(delay.allowance(), Duration::from_secs(1));
        delay.note_in_full(Duration::from_millis(2));
        assert_eq!(delay.allowance(), JITTER);
    }

    #[test]
    fn jitter_is_remembered() {
        assert!(after(&[150, 20, 30, 20]) > Duration::from_millis(120));
    }
}
