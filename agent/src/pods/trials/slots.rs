//! A pod counts as on trial from the moment that its change is begun, and not only once the watch shows that.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use shipshape_core::{
    object::ObjectKey,
    pods::{LabelSet, Pod},
};
use tokio::time::Instant;

use crate::cluster::Contents;

/// If the watch has not shown a change by then, something has undone it.
const SHOWS_WITHIN: Duration = Duration::from_secs(30);

/// A pod that takes up one of the places for trials.
pub struct OnTrial {
    pub key: ObjectKey,
    pub uid: String,
    pub workload: ObjectKey,
    pub labels: LabelSet,
}

impl OnTrial {
    pub fn new(key: &ObjectKey, pod: &Pod, workload: &ObjectKey) -> Arc<Self> {
        let labels = pod.labels.clone();
        Arc::new(Self { key: key.clone(), uid: pod.uid.clone(), workload: workload.clone(), labels })
    }
}

struct Reservation {
    pod: Arc<OnTrial>,
    made: Timestamp,
    /// When the change succeeded.
    changed: Option<Instant>,
}

/// The reservations, by the pod's UID.
#[derive(Default)]
pub struct Slots(Mutex<HashMap<String, Reservation>>);

/// Dropping it frees the place, unless the pod has been changed.
pub struct Slot {
    slots: Arc<Slots>,
    uid: String,
}

impl Slots {
    pub fn reserve(self: &Arc<Self>, key: &ObjectKey, pod: &Pod, workload: &ObjectKey, now: Timestamp) -> Slot {
        let reservation = Reservation { pod: OnTrial::new(key, pod, workload), made: now, changed: None };
        self.0.lock().insert(pod.uid.clone(), reservation);
        Slot { slots: self.clone(), uid: pod.uid.clone() }
    }

    pub(super) fn in_namespace(&self, namespace: &str) -> Vec<Arc<OnTrial>> {
        let reservations = self.0.lock();
        let pods = reservations.values().map(|reservation| &reservation.pod);
        pods.filter(|pod| pod.key.namespace == namespace).cloned().collect()
    }

    /// The UIDs of the reservations whose changes these pods show.
    pub(super) fn shown(&self, pods: &Contents<Pod>) -> Vec<String> {
        let is_over = |uid: &String, reservation: &Reservation| {
            let Some(changed) = reservation.changed else { return false };
            let pod = pods.objects.get(&reservation.pod.key).filter(|pod| pod.uid == *uid && !pod.terminating);
            let is_shown = pod.is_none_or(|pod| {
                let lowered = pod.lowered.as_deref().filter(|lowered| lowered.since >= reservation.made);
                lowered.is_some_and(|lowered| pod.sizes().is_below(&lowered.last_good))
            });
            is_shown || changed.elapsed() >= SHOWS_WITHIN
        };
        let reservations = self.0.lock();
        reservations.iter().filter(|(uid, reservation)| is_over(uid, reservation)).map(|(uid, _)| uid.clone()).collect()
    }

    pub(super) fn release(&self, uids: &[String]) {
        let mut reservations = self.0.lock();
        for uid in uids {
            reservations.remove(uid);
        }
    }
}

impl Slot {
    /// The pod may have been changed, so it keeps its place until the watch shows that.
    pub fn keep(self) {
        if let Some(reservation) = self.slots.0.lock().get_mut(&self.uid) {
            reservation.changed = Some(Instant::now());
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut reservations = self.slots.0.lock();
        if reservations.get(&self.uid).is_some_and(|reservation| reservation.changed.is_none()) {
            reservations.remove(&self.uid);
        }
    }
}
