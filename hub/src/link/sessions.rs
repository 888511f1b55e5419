//! The control sessions and advice streams that this replica holds, and how they learn of changes in the database.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, MissedTickBehavior},
};
use uuid::Uuid;

use super::advisees::Advisees;
use crate::service::{ClusterOrders, FleetListener, Service};

/// Every session's orders are read this often, whatever the notifications have said.
const RESCAN: Duration = Duration::from_secs(5);
/// About how long it takes to send something to one more cluster.
const FAN_OUT_PER_SESSION: Duration = Duration::from_micros(100);
const LONGEST_FAN_OUT: Duration = Duration::from_secs(1);

/// A cluster has two sessions until the older one has been fenced.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SessionKey {
    cluster_id: i32,
    session_id: Uuid,
}

pub struct Sessions {
    /// A random id that tells this replica from the others.
    pub replica: i32,
    pub(super) advisees: Advisees,
    open: Mutex<BTreeMap<SessionKey, watch::Sender<ClusterOrders>>>,
    /// The clusters whose orders may have changed. A new session's may have done so before it was followed.
    unchecked: Mutex<BTreeSet<i32>>,
    has_unchecked: Notify,
    /// When the sessions that were woken last should have sent what they had to.
    fan_out_ends: Mutex<Instant>,
}

impl Sessions {
    pub fn new() -> Self {
        let (random_bits, ..) = Uuid::new_v4().as_fields();
        Self {
            replica: (random_bits >> 1) as i32,
            advisees: Advisees::default(),
            open: Mutex::default(),
            unchecked: Mutex::default(),
            has_unchecked: Notify::new(),
            fan_out_ends: Mutex::new(Instant::now()),
        }
    }

    pub fn count(&self) -> usize {
        self.open.lock().len()
    }

    /// Follows a session that the database already knows. The channel closes when another session takes its place.
    pub(super) fn follow(&self, orders: ClusterOrders) -> watch::Receiver<ClusterOrders> {
        let key = SessionKey { cluster_id: orders.cluster_id, session_id: orders.session_id };
        let (sender, receiver) = watch::channel(orders);
        self.open.lock().insert(key, sender);
        self.check_soon([key.cluster_id]);
        receiver
    }

    /// Waits while a change is going out to many clusters. Storing the first clusters' replies costs more than sending to
    /// the last ones, and would hold those up.
    pub(super) async fn after_fan_out(&self) {
        let ends = *self.fan_out_ends.lock();
        if ends > Instant::now() {
            tokio::time::sleep_until(ends).await;
        }
    }

    /// The database that comes back may be an older one, which each agent must then greet afresh.
    pub fn end_all(&self) {
        self.open.lock().clear();
        self.advisees.end_all();
    }

    pub(super) fn forget(&self, cluster_id: i32, session_id: Uuid) {
        self.open.lock().remove(&SessionKey { cluster_id, session_id });
    }

    /// Passes the database's changes on, until the listener is lost.
    pub async fn follow_changes(&self, service: &Service, listener: FleetListener) -> sqlx::Result<()> {
        self.advisees.begin_listening();
        let rescan = Notify::new();
        tokio::select! {
            result = self.hear_changes(listener, &rescan) => result,
            result = self.check_orders(service, &rescan) => result,
        }
    }

    /// This waits for no query but the listener's own. A slow one would otherwise hold up advice, and cost the replica its
    /// listener and so all of its sessions.
    async fn hear_changes(&self, mut listener: FleetListener, rescan: &Notify) -> sqlx::Result<()> {
        loop {
            if let Ok(changes) = tokio::time::timeout(RESCAN, listener.changed()).await {
                let changes = changes?;
                self.advisees.wake(changes.advice);
                self.check_soon(changes.orders);
                if changes.has_unnamed_orders {
                    rescan.notify_one();
                }
            }
            listener.keep_alive().await?;
        }
    }

    async fn check_orders(&self, service: &Service, rescan: &Notify) -> sqlx::Result<()> {
        let mut rescans = tokio::time::interval(RESCAN);
        rescans.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                () = rescan.notified() => self.check_all(service).await?,
                () = self.has_unchecked.notified() => self.check_unchecked(service).await?,
                _ = rescans.tick() => {
                    if !service.has_listener(self.replica).await? {
                        tracing::warn!("the database no longer has this replica's listener; connecting again");
                        return Ok(());
                    }
                    self.check_all(service).await?;
                    self.advisees.forget_unused();
                }
            }
        }
    }

    fn check_soon(&self, cluster_ids: impl IntoIterator<Item = i32>) {
        self.unchecked.lock().extend(cluster_ids);
        self.has_unchecked.notify_one();
    }

    async fn check_all(&self, service: &Service) -> sqlx::Result<()> {
        self.unchecked.lock().clear();
        let known = Vec::from_iter(self.open.lock().keys().copied());
        self.pass_on(known, service.orders_for_replica(self.replica).await?);
        Ok(())
    }

    async fn check_unchecked(&self, service: &Service) -> sqlx::Result<()> {
        let cluster_ids = Vec::from_iter(std::mem::take(&mut *self.unchecked.lock()));
        let known = self.sessions_of(&cluster_ids);
        if !known.is_empty() {
            self.pass_on(known, service.orders_for_clusters(self.replica, &cluster_ids).await?);
        }
        Ok(())
    }

    fn sessions_of(&self, cluster_ids: &[i32]) -> Vec<SessionKey> {
        let open = self.open.lock();
        let mut keys = vec![];
        for &cluster_id in cluster_ids {
            let first = SessionKey { cluster_id, session_id: Uuid::nil() };
            let last = SessionKey { cluster_id, session_id: Uuid::max() };
            keys.extend(open.range(first..=last).map(|(key, _)| *key));
        }
        keys
    }

    /// Wakes each session whose cluster has changed, and fences each that is no longer its cluster's. `known` must be
    /// from before `orders` were read, because a session that opens during the query may be missing from its answer.
    fn pass_on(&self, known: Vec<SessionKey>, orders: Vec<ClusterOrders>) {
        let mut orders: HashMap<_, _> = orders.into_iter().map(|orders| (orders.session_id, orders)).collect();
        let mut open = self.open.lock();
        let mut woken = 0;
        for key in known {
            if let Some(new) = orders.remove(&key.session_id)
                && let Some(sender) = open.get(&key)
            {
                let is_woken = sender.send_if_modified(|current| {
                    let has_changed = *current != new;
                    *current = new;
                    has_changed
                });
                woken += u32::from(is_woken);
            } else {
                open.remove(&key);
            }
        }
        let mut fan_out_ends = self.fan_out_ends.lock();
        *fan_out_ends = (Instant::now() + LONGEST_FAN_OUT.min(FAN_OUT_PER_SESSION * woken)).max(*fan_out_ends);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn orders(cluster_id: i32, generation: i64) -> ClusterOrders {
        ClusterOrders {
            cluster_id,
            session_id: Uuid::from_u128(cluster_id as u128),
            generation,
            needs_adoption: false,
            request: None,
            halt_serial: 0,
            halt_id: String::new(),
            halt_traceparent: String::new(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn replies_wait_in_proportion_to_the_clusters_that_have_news() {
        let sessions = Sessions::new();
        let cluster_ids = Vec::from_iter(0..20_000);
        let _followed = Vec::from_iter(cluster_ids.iter().map(|id| sessions.follow(orders(*id, 1))));
        for (changed, expected_millis) in [(0, 0), (60, 6), (20_000, 1000)] {
            let new = cluster_ids.iter().map(|id| orders(*id, if *id < changed { 2 } else { 1 }));
            sessions.pass_on(sessions.sessions_of(&cluster_ids), new.collect());
            let started = Instant::now();
            sessions.after_fan_out().await;
            assert_eq!(started.elapsed().as_millis(), expected_millis);
        }
    }
}
