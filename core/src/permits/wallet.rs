//! An agent's side of permits: requesting them, and spending each within its slot. Times are on its monotonic clock.

use std::{collections::VecDeque, ops::Range, time::Duration};

use super::{Ask, Grant, MAX_LEAD, OUTSTANDING, delay::Delay};

const MIN_MARGIN: Duration = Duration::from_millis(5);
/// What a slot that arrives closed adds to the allowance for lateness, at most.
const STEP_AFTER_CLOSED_SLOT: Duration = Duration::from_millis(100);
/// The time allowed for writing the journal, in addition to the margin.
const JOURNAL_TIME: Duration = Duration::from_millis(50);
const MIN_RETRY: Duration = Duration::from_millis(10);

/// Permission for one call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Permit {
    Slot {
        /// The call must be sent within this time.
        window: Range<Duration>,
        /// When the call is sent if nothing takes longer than the wallet has allowed for.
        expected: Duration,
    },
    /// The call uses the cluster's offline rate. The hub never grants that rate to others, so it is always available.
    SetAside,
}

/// One lane's permits.
#[derive(Clone, Debug, Default)]
pub struct Wallet {
    slots: VecDeque<Range<Duration>>,
    /// When the request was sent that has yet to be answered.
    request_sent: Option<Duration>,
    next_request: Duration,
    round_trip: Delay,
    /// How much later than expected a call is ready, as when its task is slow to wake up.
    lateness: Delay,
    /// How long the hub takes to store an intent, if calls wait for that.
    upload: Delay,
    /// The time between two calls at the offline rate, or `None` if that rate is zero.
    offline_interval: Option<Duration>,
    /// When a permit from the offline rate may next be handed out.
    next_offline_take: Duration,
    /// When a permit from the offline rate may next be spent.
    next_offline_spend: Duration,
}

/// Returns the time between two calls, rounded up so that the rate is never exceeded.
fn interval_of(per_second: f64) -> Option<Duration> {
    let interval = Duration::try_from_secs_f64(1.0 / per_second).ok()?;
    Some(interval + Duration::from_nanos(1))
}

impl Wallet {
    /// Starts on new terms, and drops the slots that were granted under the old ones.
    ///
    /// A new offline rate first waits for one interval, because a previous process may just have used it. A higher
    /// rate also waits for the permits to expire that the hub granted while that rate was still the hub's to grant.
    pub fn renew(&mut self, offline_rate: f64, now: Duration) {
        let interval = interval_of(offline_rate);
        if let Some(new_interval) = interval
            && interval != self.offline_interval
        {
            let is_higher_rate = self.offline_interval.is_none_or(|old_interval| new_interval < old_interval);
            let wait = if is_higher_rate { new_interval.max(OUTSTANDING) } else { new_interval };
            self.next_offline_spend = self.next_offline_spend.max(now + wait);
        }
        self.offline_interval = interval;
        self.next_request = now;
        self.slots.clear();
    }

    /// Returns how long before its slot a permit is handed out.
    fn lead(&self) -> Duration {
        (JOURNAL_TIME + self.upload.allowance()).min(MAX_LEAD)
    }

    /// Notes that a call has waited this long for the hub to store its intent. That widens no slot, so it counts in full.
    pub fn allow_for_upload(&mut self, took: Duration) {
        self.upload.note_in_full(took);
    }

    /// Returns when a request may next be sent, or `None` while a request is unanswered or slots are left.
    pub fn next_ask(&self) -> Option<Duration> {
        (self.request_sent.is_none() && self.slots.is_empty()).then_some(self.next_request)
    }

    /// Returns the request to send now, for `count` waiting callers.
    pub fn ask(&mut self, count: u32, now: Duration) -> Ask {
        self.request_sent = Some(now);
        let margin = (self.lateness.allowance() * 3 / 2).max(MIN_MARGIN);
        Ask { count, min_width: self.round_trip.allowance() * 5 / 4 + margin, lead: self.lead() }
    }

    /// Stores the slots of a grant.
    ///
    /// The hub made the grant at some moment between the request and now. Each slot opens as if that moment was now,
    /// and closes as if it was the time of the request, so a slow network can only shorten a slot.
    pub fn receive(&mut self, grant: &Grant, now: Duration) {
        let Some(sent) = self.request_sent.take() else { return };
        self.round_trip.note(sent..now);
        // A slot that is narrower than the round trip closes before it opens. Only a call takes this step back, so an
        // agent gets a slot in the end even if the hub's refusals are much quicker than its grants.
        if let Some(missed_by) = (now - sent).checked_sub(grant.width).filter(|_| !grant.offsets.is_empty()) {
            self.lateness.note_miss(now..now, missed_by.min(STEP_AFTER_CLOSED_SLOT));
        }
        for &offset in &grant.offsets {
            let opens = now + offset;
            let closes = sent + offset + grant.width;
            if opens < closes {
                self.slots.push_back(opens..closes);
            }
        }
        self.next_request = if self.slots.is_empty() { now + grant.retry_after.max(MIN_RETRY) } else { now };
    }

    /// Forgets the unanswered request, because its session has ended.
    pub fn hang_up(&mut self) {
        self.request_sent = None;
    }

    /// Hands out a permit that is valid now, or will be once the intent is journalled.
    ///
    /// If there is no such permit, the error says when the next is due, if any is.
    pub fn take(&mut self, now: Duration) -> Result<Permit, Option<Duration>> {
        self.slots.retain(|slot| slot.end > now);
        let slot_due = self.slots.front().map(|slot| slot.start.saturating_sub(self.lead()));
        if slot_due.is_some_and(|due| due <= now)
            && let Some(window) = self.slots.pop_front()
        {
            return Ok(Permit::Slot { window, expected: now + self.lead() });
        }

        let Some(interval) = self.offline_interval else { return Err(slot_due) };
        let offline_due = self.next_offline_take.max(self.next_offline_spend);
        if offline_due <= now {
            self.next_offline_take = now + interval;
            return Ok(Permit::SetAside);
        }
        Err(Some(slot_due.map_or(offline_due, |due| due.min(offline_due))))
    }

    /// Spends a permit, and returns whether its call may be sent at this very moment.
    pub fn spend(&mut self, permit: &Permit, now: Duration) -> bool {
        match permit {
            Permit::Slot { window, expected } => self.spend_slot(window, *expected, now),
            Permit::SetAside => self.spend_offline(now),
        }
    }

    fn spend_slot(&mut self, window: &Range<Duration>, expected: Duration, now: Duration) -> bool {
        match now.checked_sub(window.end) {
            Some(missed_by) => self.lateness.note_miss(expected..now, missed_by),
            None => self.lateness.note(expected..now),
        }
        window.contains(&now)
    }

    fn spend_offline(&mut self, now: Duration) -> bool {
        let Some(interval) = self.offline_interval else { return false };
        if now < self.next_offline_spend {
            return false;
        }
        self.next_offline_spend = now + interval;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_that_arrives_closed_widens_the_next_request() {
        let round_trip = Duration::from_millis(400);
        let next_width = |granted_width| {
            let mut wallet = Wallet::default();
            wallet.ask(1, Duration::ZERO);
            let grant = Grant { offsets: vec![Duration::ZERO], width: granted_width, ..Grant::default() };
            wallet.receive(&grant, round_trip);
            wallet.ask(1, round_trip).min_width
        };
        assert!(next_width(round_trip / 2) > next_width(round_trip * 2));
    }
}
