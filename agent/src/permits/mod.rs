//! What the hub allows: nothing during a halt, no deletion in a freeze, and under a budget only what it gives permits for.

#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use shipshape_core::{
    calendar::{Calendars, Closure},
    permits::{self, Ask, Grant, Lane, Terms, Wallet},
};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use crate::cluster::Api;

/// The API server's clock is known only to the second, and a call takes time. So a freeze begins this much early.
const CLOSING_LEAD: SignedDuration = SignedDuration::from_secs(2);
const REVIEW_CALENDARS_EVERY: Duration = Duration::from_secs(1);

/// Allows one call.
pub struct Permit {
    lane: Lane,
    /// This is `None` if no budget covered the lane when the permit was taken.
    budgeted: Option<permits::Permit>,
}

/// The callers that wait for one lane's permits.
#[derive(Default)]
struct Queue {
    /// Only the caller that holds one of these two looks at the wallet, so callers are served in order.
    ordinary_turn: tokio::sync::Mutex<()>,
    urgent_turn: tokio::sync::Mutex<()>,
    urgent_callers: AtomicU32,
    state: Mutex<QueueState>,
}

#[derive(Default)]
struct QueueState {
    wallet: Wallet,
    /// This includes the urgent callers.
    callers: u32,
}

/// What the hub has last said, apart from its calendars and its grants.
struct Restrictions {
    is_halted: bool,
    budgeted: Vec<Lane>,
    max_due: Option<u32>,
}

pub struct Permits {
    /// The wallets count time from this moment.
    started: Instant,
    /// Waiting callers subscribe to this, so it is also signalled when anything else changes that they wait for.
    restrictions: watch::Sender<Restrictions>,
    deletions: Queue,
    pod_changes: Queue,
    /// This is notified when there may be something to ask the hub for.
    may_have_request: Notify,
    api: Api,
    calendars: Mutex<Calendars>,
    /// The closure as it was at the last review of the calendars.
    closure: watch::Sender<Option<Closure>>,
}

/// Counts a caller as waiting for as long as this lives.
struct Waiting<'a> {
    permits: &'a Permits,
    lane: Lane,
    is_urgent: bool,
}

impl<'a> Waiting<'a> {
    fn begin(permits: &'a Permits, lane: Lane, is_urgent: bool) -> Self {
        let queue = permits.queue(lane);
        queue.state.lock().callers += 1;
        if is_urgent {
            queue.urgent_callers.fetch_add(1, Relaxed);
        }
        Self { permits, lane, is_urgent }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let queue = self.permits.queue(self.lane);
        queue.state.lock().callers -= 1;
        if self.is_urgent {
            let was_last_urgent = queue.urgent_callers.fetch_sub(1, Relaxed) == 1;
            if was_last_urgent {
                self.permits.wake_callers();
            }
        }
        self.permits.may_have_request.notify_one();
    }
}

impl Permits {
    /// Every lane is budgeted until [`Self::set_terms`] says otherwise.
    pub fn new(api: Api) -> Self {
        let restrictions = Restrictions { is_halted: false, budgeted: Lane::ALL.into(), max_due: None };
        Self {
            started: Instant::now(),
            restrictions: watch::Sender::new(restrictions),
            deletions: Queue::default(),
            pod_changes: Queue::default(),
            may_have_request: Notify::new(),
            api,
            calendars: Mutex::default(),
            closure: watch::Sender::default(),
        }
    }

    fn queue(&self, lane: Lane) -> &Queue {
        match lane {
            Lane::Deletions => &self.deletions,
            Lane::PodChanges => &self.pod_changes,
        }
    }

    fn wake_callers(&self) {
        self.restrictions.send_modify(|_| {});
    }

    /// `at` is in the wallets' time. With `None`, this never returns.
    async fn sleep_until(&self, at: Option<Duration>) {
        match at {
            Some(at) => tokio::time::sleep_until(self.started + at).await,
            None => std::future::pending().await,
        }
    }

    pub fn set_terms(&self, terms: &Terms) {
        // Only deletions have a rate that is set aside for when the hub is away.
        self.deletions.state.lock().wallet.renew(terms.offline_rate, self.started.elapsed());
        self.pod_changes.state.lock().wallet.renew(0.0, self.started.elapsed());
        *self.calendars.lock() = Calendars::read(&terms.calendars);
        self.review_calendars();
        let has_new_max_due = self.max_due() != terms.max_due;
        self.restrictions.send_modify(|restrictions| {
            restrictions.budgeted = terms.budgeted.clone();
            restrictions.max_due = terms.max_due;
        });
        if has_new_max_due {
            // A policy that waits for a window has nothing else to wake it.
            self.closure.send_modify(|_| {});
        }
        self.may_have_request.notify_one();
    }

    /// The most objects that the budgets let one policy have due at once.
    pub fn max_due(&self) -> Option<u32> {
        self.restrictions.borrow().max_due
    }

    /// Why nothing may be deleted or shrunk at this very moment.
    pub fn closure(&self) -> Option<Closure> {
        let calendars = self.calendars.lock();
        let now = self.api.now();
        calendars.closure(now).or_else(|| calendars.closure(now + CLOSING_LEAD))
    }

    pub fn closures(&self) -> watch::Receiver<Option<Closure>> {
        self.closure.subscribe()
    }

    /// When the calendars first allow an action that falls due at `due`. If they do not delay it, that is `due` itself.
    pub fn first_open(&self, due: Timestamp) -> Option<Timestamp> {
        let soonest = due.max(self.api.now());
        let open = self.calendars.lock().first_open(soonest)?;
        Some(if open == soonest { due } else { open })
    }

    /// Wakes the waiting callers whenever the calendars open or close.
    pub async fn keep_calendars(&self) -> Infallible {
        let mut restrictions = self.restrictions.subscribe();
        loop {
            while self.calendars.lock().is_empty() {
                let _ = restrictions.changed().await;
            }
            tokio::time::sleep(REVIEW_CALENDARS_EVERY).await;
            self.review_calendars();
        }
    }

    fn review_calendars(&self) {
        let closure = self.closure();
        let has_changed = self.closure.send_if_modified(|current| {
            let differs = *current != closure;
            *current = closure;
            differs
        });
        if has_changed {
            self.wake_callers();
            self.may_have_request.notify_one();
        }
    }

    /// A freeze stops only deletions here. A change to a pod may be a raise, which a freeze allows, so its plan decides.
    pub fn is_stopped(&self, lane: Lane) -> bool {
        self.is_halted() || (lane == Lane::Deletions && self.closure().is_some())
    }

    pub fn set_halted(&self, is_halted: bool) {
        self.restrictions.send_modify(|restrictions| restrictions.is_halted = is_halted);
        self.may_have_request.notify_one();
    }

    pub fn is_halted(&self) -> bool {
        self.restrictions.borrow().is_halted
    }

    /// Waits until there is no halt.
    pub async fn resumed(&self) {
        let _ = self.restrictions.subscribe().wait_for(|restrictions| !restrictions.is_halted).await;
    }

    /// Returns a little before the permit's slot opens, which leaves time to write the journal. Urgent callers go first.
    pub async fn take(&self, lane: Lane, is_urgent: bool) -> Permit {
        let queue = self.queue(lane);
        let mut restrictions = self.restrictions.subscribe();
        let _waiting = Waiting::begin(self, lane, is_urgent);
        let turn = if is_urgent { &queue.urgent_turn } else { &queue.ordinary_turn };
        let _turn = turn.lock().await;
        loop {
            let is_budgeted = restrictions.borrow_and_update().budgeted.contains(&lane);
            let mut next_permit_at = None;
            if !self.is_stopped(lane) {
                if !is_budgeted {
                    return Permit { lane, budgeted: None };
                }
                let must_give_way = !is_urgent && queue.urgent_callers.load(Relaxed) > 0;
                if !must_give_way {
                    match queue.state.lock().wallet.take(self.started.elapsed()) {
                        Ok(permit) => return Permit { lane, budgeted: Some(permit) },
                        Err(at) => next_permit_at = at,
                    }
                }
            }
            self.may_have_request.notify_one();
            tokio::select! {
                _ = restrictions.changed() => {}
                () = self.sleep_until(next_permit_at) => {}
            }
        }
    }

    /// A deletion has waited this long for the hub to store its archive, so later permits are taken that much earlier.
    pub fn allow_for_upload(&self, took: Duration) {
        self.deletions.state.lock().wallet.allow_for_upload(took);
    }

    /// Waits until the permit's slot opens, if it has one.
    pub async fn opened(&self, permit: &Permit) {
        if let Some(permits::Permit::Slot { window, .. }) = &permit.budgeted {
            self.sleep_until(Some(window.start)).await;
        }
    }

    /// Whether the call may be sent at this very moment.
    pub fn spend(&self, permit: Permit) -> bool {
        let lane = permit.lane;
        let is_budgeted = self.restrictions.borrow().budgeted.contains(&lane);
        if self.is_stopped(lane) {
            return false;
        }
        match permit.budgeted {
            Some(permit) => self.queue(lane).state.lock().wallet.spend(&permit, self.started.elapsed()),
            // A budget may have come since the permit was taken.
            None => !is_budgeted,
        }
    }

    /// A new control session calls this, because the last session's requests will not be answered.
    pub fn hang_up(&self) {
        for lane in Lane::ALL {
            self.queue(lane).state.lock().wallet.hang_up();
        }
    }

    /// Waits until there is something to ask the hub for. The request counts as sent.
    pub async fn next_request(&self) -> (Lane, Ask) {
        loop {
            let budgeted = self.restrictions.borrow().budgeted.clone();
            let now = self.started.elapsed();
            let mut due_later = vec![];
            for lane in budgeted.into_iter().filter(|lane| !self.is_stopped(*lane)) {
                let QueueState { wallet, callers } = &mut *self.queue(lane).state.lock();
                let Some(due) = wallet.next_ask().filter(|_| *callers > 0) else { continue };
                if due <= now {
                    return (lane, wallet.ask(*callers, now));
                }
                due_later.push(due);
            }
            tokio::select! {
                () = self.may_have_request.notified() => {}
                () = self.sleep_until(due_later.into_iter().min()) => {}
            }
        }
    }

    /// Takes the hub's answer to the lane's last request.
    pub fn receive(&self, lane: Lane, grant: &Grant) {
        self.queue(lane).state.lock().wallet.receive(grant, self.started.elapsed());
        self.wake_callers();
        self.may_have_request.notify_one();
    }
}
