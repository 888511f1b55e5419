//! The control sessions and advice streams that this replica holds, and how they learn of changes in the database.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::MissedTickBehavior,
};
use uuid::Uuid;

use super::advisees::Advisees;
use crate::service::{ClusterOrders, FleetListener, Service};

/// Every session's orders are read this often, whatever the notifications have said.
const RESCAN: Duration = Duration::from_secs(5);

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
    /// The clusters of the newest sessions. Their orders may have changed before they were followed.
    unchecked: Mutex<BTreeSet<i32>>,
    has_unchecked: Notify,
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
        self.unchecked.lock().insert(key.cluster_id);
        self.has_unchecked.notify_one();
        receiver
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
    pub async fn follow_changes(&self, service: &Service, mut listener: FleetListener) -> sqlx::Result<()> {
        self.advisees.begin_listening();
        let mut rescans = tokio::time::interval(RESCAN);
        rescans.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                changes = listener.changed() => {
                    let changes = changes?;
                    self.advisees.wake(changes.advice);
                    self.unchecked.lock().extend(changes.orders);
                    if changes.has_unnamed_orders {
                        self.check_all(service).await?;
                    }
                }
                () = self.has_unchecked.notified() => {}
                _ = rescans.tick() => {
                    if !service.has_listener(self.replica).await? {
                        tracing::warn!("the database no longer has this replica's listener; connecting again");
                        return Ok(());
                    }
                    self.check_all(service).await?;
                    self.advisees.forget_unused();
                }
            }
            self.check_unchecked(service).await?;
            listener.keep_alive().await?;
        }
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
        for key in known {
            if let Some(new) = orders.remove(&key.session_id)
                && let Some(sender) = open.get(&key)
            {
                sender.send_if_modified(|current| {
                    let has_changed = *current != new;
                    *current = new;
                    has_changed
                });
            } else {
                open.remove(&key);
            }
        }
    }
}
