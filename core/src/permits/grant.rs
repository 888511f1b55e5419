//! The hub's side of permits: booking time slots against budgets.
//!
//! This is the generic cell rate algorithm with one change: a permit may be used anywhere in a slot, so it is admitted
//! as if used at the slot's start, and charged as if used at its end. Times are microseconds on the database's clock.

use std::time::Duration;

use super::{HORIZON, Limit, MAX_LEAD, MAX_SLOT_WIDTH, OUTSTANDING};

const SECOND: i64 = 1_000_000;
/// One grant spans at most this long, so that other clusters get their turn.
const TURN: i64 = SECOND / 4;
/// When many clusters wait, turns shrink until serving them all takes this long, or until each turn is one permit.
const ROUND: i64 = 2 * SECOND;
/// A cluster in line asks again at least this often, which shows that it is still there.
const MAX_RETRY: i64 = 3 * SECOND;
/// A cluster keeps its place in line for this long after its retry is due.
const PLACE_KEPT: i64 = 2 * SECOND;
const MAX_PERMITS_PER_GRANT: u32 = 1000;

/// One lane of one budget.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bucket {
    pub limit: Limit,
    /// The time by which the rate will have paid for every permit given so far.
    pub paid_until: i64,
    pub line: Line,
}

/// The other clusters that are waiting for a budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Line {
    pub length: u32,
    /// How many of them have waited for longer than the cluster that is asking.
    pub ahead: u32,
}

impl Bucket {
    /// Restores a bucket whose debt was run up at `old_rate`.
    ///
    /// The bucket owes as many calls as before, so editing a budget does not refill its burst.
    pub fn resume(limit: Limit, paid_until: i64, old_rate: f64, now: i64) -> Self {
        let debt = paid_until - now;
        if debt <= 0 || old_rate == limit.per_second || limit.per_second == 0.0 {
            return Self { limit, paid_until, line: Line::default() };
        }
        let rescaled_debt = (debt as f64 * old_rate / limit.per_second) as i64;
        // Permits that agents still hold must expire first, whatever the new rate.
        let min_debt = debt.min(to_micros(OUTSTANDING));
        Self { limit, paid_until: now.saturating_add(rescaled_debt.max(min_debt)), line: Line::default() }
    }

    /// Returns the time that the rate takes to pay for one call.
    fn interval(&self) -> i64 {
        // No rate is below 0.001 unless nearly all of it is set aside. The bound keeps sums far from overflowing.
        (SECOND as f64 / self.limit.per_second).ceil().min(1e12) as i64
    }

    /// Returns how far calls may run ahead of the rate.
    fn tolerance(&self) -> i64 {
        i64::from(self.limit.burst - 1) * self.interval()
    }

    /// Returns the first time, from `earliest` on, at which this bucket allows a slot to start.
    fn next_start(&self, earliest: i64) -> i64 {
        earliest.max(self.paid_until - self.tolerance())
    }

    /// Returns the first time, from `earliest` on, at which this bucket allows one more slot in a grant that has `booked`.
    ///
    /// A slot that is wider than the tolerance would hold up the rest of its own grant, however high the rate. But up to
    /// a burst of calls fit in any window, so those slots need only keep their distance from the earlier grants.
    fn next_start_in_grant(&self, before_grant: &Self, booked: u32, width: i64, earliest: i64) -> i64 {
        if width <= self.tolerance() || booked >= self.limit.burst {
            return self.next_start(earliest);
        }
        let paid_until = before_grant.paid_until + i64::from(booked) * self.interval();
        Self { paid_until, ..*self }.next_start(earliest)
    }

    /// Returns how far beyond the horizon the next slot starts, after one is left for each cluster ahead in line.
    ///
    /// A slot that is wider than the tolerance holds up the next by that much. The others are taken to need `width` too.
    fn wait_beyond_horizon(&self, now: i64, width: i64) -> i64 {
        let time_per_slot = self.interval() + (width - self.tolerance()).max(0);
        let reserved_for_others = i64::from(self.line.ahead) * time_per_slot;
        self.next_start(now) + reserved_for_others - now - to_micros(HORIZON)
    }

    fn charge(&mut self, slot_end: i64) {
        self.paid_until = self.paid_until.max(slot_end) + self.interval();
    }
}

/// An agent's request for permits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ask {
    pub count: u32,
    /// The narrowest slot that the agent can use, given the round trip.
    pub min_width: Duration,
    /// How long the agent needs between getting a permit and using it, to write its journal.
    pub lead: Duration,
}

/// The hub's answer to an [`Ask`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// When each slot starts, counted from now.
    pub offsets: Vec<Duration>,
    pub width: Duration,
    /// If there are no slots, the agent asks again after this time.
    pub retry_after: Duration,
    /// If the cluster must wait, this is the index of the bucket that it waits for, and when it loses its place.
    pub in_line: Option<(usize, i64)>,
}

fn from_micros(micros: i64) -> Duration {
    Duration::from_micros(micros.max(0).unsigned_abs())
}

fn to_micros(duration: Duration) -> i64 {
    duration.as_micros() as i64
}

/// Books one turn of slots that every bucket allows, and charges every bucket for them.
///
/// Nothing is booked if that would take the slots of clusters that are ahead in line.
pub fn grant(buckets: &mut [Bucket], now: i64, request: Ask) -> Grant {
    if buckets.iter().any(|bucket| bucket.limit.per_second == 0.0) {
        return Grant { retry_after: from_micros(SECOND), ..Grant::default() };
    }
    wait_in_line(buckets, now, request).unwrap_or_else(|| book_slots(buckets, now, request))
}

/// Puts the cluster in line for the bucket with the longest wait. Returns `None` if no bucket makes it wait.
fn wait_in_line(buckets: &[Bucket], now: i64, request: Ask) -> Option<Grant> {
    let width = to_micros(request.min_width.min(MAX_SLOT_WIDTH));
    let waits = buckets.iter().map(|bucket| bucket.wait_beyond_horizon(now, width));
    let (index, longest_wait) = waits.enumerate().max_by_key(|(_, wait)| *wait)?;
    if longest_wait <= 0 {
        return None;
    }
    let retry_after = longest_wait.min(MAX_RETRY);
    let place_expires = now + retry_after + PLACE_KEPT;
    Some(Grant { retry_after: from_micros(retry_after), in_line: Some((index, place_expires)), ..Grant::default() })
}

fn book_slots(buckets: &mut [Bucket], now: i64, request: Ask) -> Grant {
    // A slot costs no throughput while it is within the tolerance. The other half is left for catching up.
    let free_width = buckets.iter().map(|bucket| bucket.tolerance() / 2).fold(SECOND, i64::min);
    let min_width = to_micros(request.min_width.min(MAX_SLOT_WIDTH));
    let width = free_width.max(min_width);
    // A slot that is wider than the agent needs can open before the lead is over, and still leave it enough time.
    let lead = to_micros(request.lead.min(MAX_LEAD));
    let earliest = now + (lead + min_width - width).max(0);

    let turn = buckets.iter().map(|bucket| ROUND / i64::from(bucket.line.length + 1)).fold(TURN, i64::min);
    let turn_end = buckets.iter().map(|bucket| bucket.next_start(earliest)).fold(earliest, i64::max) + turn;
    let before_grant = buckets.to_vec();
    let mut offsets = vec![];
    for booked in 0..request.count.min(MAX_PERMITS_PER_GRANT) {
        let next_start = |(bucket, before): (&Bucket, _)| bucket.next_start_in_grant(before, booked, width, earliest);
        let start = buckets.iter().zip(&before_grant).map(next_start).fold(earliest, i64::max);
        if start > turn_end {
            break;
        }
        for bucket in buckets.iter_mut() {
            bucket.charge(start + width);
        }
        offsets.push(from_micros(start - now));
    }
    Grant { offsets, width: from_micros(width), ..Grant::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: Ask = Ask { count: 50, min_width: Duration::from_millis(10), lead: Duration::from_millis(50) };

    fn bucket(per_second: f64, burst: u32) -> Bucket {
        Bucket { limit: Limit { per_second, burst }, paid_until: 0, line: Line::default() }
    }

    #[test]
    fn a_rate_of_zero_grants_nothing_and_debits_no_other_budget() {
        let mut buckets = [bucket(10.0, 10), bucket(0.0, 1)];
        assert_eq!(grant(&mut buckets, SECOND, REQUEST).offsets, []);
        assert_eq!(buckets[0].paid_until, 0);
    }

    #[test]
    fn an_edit_of_a_budget_keeps_the_calls_that_it_owes() {
        let owed = |old_rate, per_second| {
            Bucket::resume(Limit { per_second, burst: 15 }, 150 * SECOND, old_rate, 0).paid_until
        };
        assert_eq!(owed(0.1, 0.1), 150 * SECOND);
        assert_eq!(owed(0.1, 1.0), 15 * SECOND);
        assert_eq!(owed(0.1, 100.0), 7 * SECOND);
    }

    #[test]
    fn a_slot_that_would_fill_the_horizon_does_not_jump_the_line() {
        let slow_link = Ask { min_width: Duration::from_secs(1), ..REQUEST };
        let behind_one = |burst| [Bucket { line: Line { length: 1, ahead: 1 }, ..bucket(20.0, burst) }];
        assert_eq!(grant(&mut behind_one(1), SECOND, slow_link).offsets, []);
        assert_ne!(grant(&mut behind_one(1), SECOND, REQUEST).offsets, []);
        assert_ne!(grant(&mut behind_one(40), SECOND, slow_link).offsets, []);
    }

    #[test]
    fn a_turn_of_wide_slots_has_as_many_as_the_burst_allows() {
        let slow_link = Ask { min_width: Duration::from_secs(2), ..REQUEST };
        assert_eq!(grant(&mut [bucket(100_000.0, 100_000)], SECOND, slow_link).offsets.len(), 50);
        assert_eq!(grant(&mut [bucket(100_000.0, 7)], SECOND, slow_link).offsets.len(), 7);
    }

    #[test]
    fn the_next_slot_is_left_for_whoever_is_ahead_in_the_line_of_the_budget_that_binds() {
        let mut buckets = [bucket(100.0, 100), Bucket { line: Line { length: 1, ahead: 1 }, ..bucket(1.0, 1) }];
        let refused = grant(&mut buckets, SECOND, REQUEST);
        assert_eq!(refused.offsets, []);
        assert_eq!(refused.in_line.map(|(index, _)| index), Some(1));

        buckets[1].line.ahead = 0;
        assert_eq!(grant(&mut buckets, SECOND, REQUEST).offsets, [REQUEST.lead]);
    }
}
