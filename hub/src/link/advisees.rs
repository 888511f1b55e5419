//! Tells this replica's advice streams when their cluster's advice may have changed.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Default)]
pub struct Advisees {
    /// By the cluster's id. A cluster's leader and its standbys share a channel.
    changes: Mutex<HashMap<i32, watch::Sender<()>>>,
    is_listening: AtomicBool,
}

impl Advisees {
    /// The channel starts as changed. It closes when the replica loses its database.
    pub fn subscribe(&self, cluster_id: i32) -> watch::Receiver<()> {
        let mut changes = self.changes.lock().entry(cluster_id).or_default().subscribe();
        changes.mark_changed();
        changes
    }

    /// Whether the replica hears of changes. If not, a quiet channel shows nothing.
    pub fn is_listening(&self) -> bool {
        self.is_listening.load(Ordering::Acquire)
    }

    pub fn wake(&self, cluster_ids: impl IntoIterator<Item = i32>) {
        let changes = self.changes.lock();
        for sender in cluster_ids.into_iter().filter_map(|id| changes.get(&id)) {
            sender.send_replace(());
        }
    }

    /// Wakes the streams that opened while nothing listened.
    pub fn begin_listening(&self) {
        for sender in self.changes.lock().values() {
            sender.send_replace(());
        }
        self.is_listening.store(true, Ordering::Release);
    }

    pub fn end_all(&self) {
        self.is_listening.store(false, Ordering::Release);
        self.changes.lock().clear();
    }

    pub fn forget_unused(&self) {
        self.changes.lock().retain(|_, sender| !sender.is_closed());
    }
}
