//! The simulated clock, and the events that have yet to happen.

use std::{cmp::Ordering, collections::BinaryHeap};

struct Scheduled<Event> {
    time: i64,
    sequence: u64,
    event: Event,
}

/// The greatest event is the earliest or, at the same time, the one that was scheduled first.
impl<Event> Ord for Scheduled<Event> {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.time, other.sequence).cmp(&(self.time, self.sequence))
    }
}

impl<Event> PartialOrd for Scheduled<Event> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<Event> PartialEq for Scheduled<Event> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<Event> Eq for Scheduled<Event> {}

pub struct EventQueue<Event> {
    pub now: i64,
    scheduled: u64,
    events: BinaryHeap<Scheduled<Event>>,
}

impl<Event> EventQueue<Event> {
    pub fn new() -> Self {
        Self { now: 0, scheduled: 0, events: BinaryHeap::new() }
    }

    pub fn at(&mut self, time: i64, event: Event) {
        self.scheduled += 1;
        self.events.push(Scheduled { time: time.max(self.now), sequence: self.scheduled, event });
    }

    pub fn after(&mut self, delay: i64, event: Event) {
        self.at(self.now + delay, event);
    }

    /// Advances the clock to the next event and returns it, if it happens before `end`.
    pub fn next_before(&mut self, end: i64) -> Option<Event> {
        self.now = self.events.peek().filter(|next| next.time < end)?.time;
        self.events.pop().map(|next| next.event)
    }
}
