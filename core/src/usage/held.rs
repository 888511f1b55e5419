//! Decides when an agent sends one series' samples: once for each slot, and sooner only if the advice needs them.

#[cfg(test)]
mod tests;

use std::mem;

use super::{PodSample, RaiseLevels, SLOT_SECONDS, condense};

/// One series' samples of the slot in progress, which are condensed to about one for each pod.
///
/// What is sent early is a copy, and so may be dropped. The hub counts each pod's time once, however often it comes.
#[derive(Debug, Default)]
pub struct Held {
    samples: Vec<PodSample>,
    has_new_samples: bool,
    has_sent_early: bool,
    /// The slot before, if part of it was sent early. A copy may overtake that slot in the hub's queue, and so brings it
    /// along. Otherwise the part would pass for the whole.
    slot_before: Vec<PodSample>,
}

/// What to send after a round of sampling.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Release {
    /// The samples of the slots that have ended. They are given only once.
    pub ended: Vec<PodSample>,
    /// A copy of the samples so far, if they call for a raise, have a new peak of memory, or would give the series its
    /// first advice.
    pub early: Vec<PodSample>,
    pub calls_for_raise: bool,
}

impl Held {
    pub fn add(&mut self, samples: &[PodSample]) {
        self.samples.reserve_exact(samples.len());
        self.samples.extend_from_slice(samples);
        self.has_new_samples |= !samples.is_empty();
    }

    /// Call this after each round. `now` is in Unix seconds, and `levels` are from the series' advice, if it has any.
    pub fn release(&mut self, now: i64, levels: Option<RaiseLevels>) -> Release {
        let levels = levels.unwrap_or_default();
        let slot_start = now - now.rem_euclid(SLOT_SECONDS);
        let has_new_samples = mem::take(&mut self.has_new_samples);
        condense(&mut self.samples);

        let ended_count = self.samples.partition_point(|sample| sample.at < slot_start);
        let ended: Vec<PodSample> = self.samples.drain(..ended_count).collect();
        self.samples.shrink_to_fit();
        let exceeds_levels = |samples: &[PodSample], have_ended| {
            let mut slots = samples.chunk_by(|a, b| a.slot_start() == b.slot_start());
            slots.any(|slot| levels.are_exceeded_by(slot, have_ended))
        };
        let is_urgent = has_new_samples && exceeds_levels(&self.samples, false);
        let calls_for_raise = is_urgent || exceeds_levels(&ended, true);
        if !ended.is_empty() {
            let is_in_parts = mem::take(&mut self.has_sent_early);
            self.slot_before = if is_in_parts || calls_for_raise { ended.clone() } else { vec![] };
        } else if self.slot_before.last().is_some_and(|sample| sample.at < slot_start - SLOT_SECONDS) {
            self.slot_before = vec![];
        }

        let is_news = has_new_samples && !self.samples.iter().all(|sample| levels.have_seen_the_like_of(sample));
        let early = if is_urgent || is_news {
            self.copy()
        } else if calls_for_raise {
            ended.clone()
        } else {
            vec![]
        };
        Release { ended, early, calls_for_raise }
    }

    /// The samples so far, for sending early.
    pub fn copy(&mut self) -> Vec<PodSample> {
        self.has_sent_early = !self.samples.is_empty();
        [&self.slot_before[..], &self.samples].concat()
    }

    pub fn is_empty(&self) -> bool {
        self.samples.is_empty() && self.slot_before.is_empty()
    }
}
