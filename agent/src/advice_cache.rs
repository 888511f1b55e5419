//! The hub's advice, and whether it is fresh. It is never stored, so a restarted agent has none until the hub answers.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use shipshape_core::{object::ObjectKey, rightsizing::Advice};
use shipshape_proto::v1::Described;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// Advice is stale once the hub may have missed this many usage samples.
const MISSED_SAMPLES: u32 = 4;
/// Advice stays fresh for at least this long, which gives the agent time to reconnect.
const SHORTEST_LIFETIME: Duration = Duration::from_secs(15);

/// The name in each key is the workload's `Kind/name`.
pub type AdviceByWorkload = BTreeMap<ObjectKey, Arc<Advice>>;

pub struct AdviceCache {
    /// This is `None` until the hub has sent all that it has.
    workloads: watch::Sender<Option<AdviceByWorkload>>,
    /// The workloads whose advice has been updated since [`Self::take_changed`].
    changed: Mutex<HashSet<ObjectKey>>,
    raise_expected: Notify,
    /// When the hub last answered, or else when the agent started.
    last_answer: Mutex<Instant>,
    /// How often the agent asks the hub for advice.
    pub interval: Duration,
    /// How long the advice stays fresh after an answer.
    lifetime: Duration,
}

impl AdviceCache {
    pub fn new(usage_interval: Duration) -> Self {
        Self {
            workloads: watch::Sender::default(),
            changed: Mutex::default(),
            raise_expected: Notify::new(),
            last_answer: Mutex::new(Instant::now()),
            interval: usage_interval.min(LONGEST_INTERVAL),
            lifetime: (MISSED_SAMPLES * usage_interval).max(SHORTEST_LIFETIME),
        }
    }

    /// Takes in an answer from the hub. If `is_whole`, the answer replaces everything in the cache.
    /// A workload whose advice cannot be read is left with none.
    pub fn write(&self, updates: Vec<Described>, is_whole: bool) {
        let previous_answer = std::mem::replace(&mut *self.last_answer.lock(), Instant::now());
        let was_stale = previous_answer.elapsed() > self.lifetime;
        let is_changed = was_stale || is_whole || !updates.is_empty();
        self.workloads.send_if_modified(|workloads| {
            let workloads = workloads.get_or_insert_default();
            let mut changed = self.changed.lock();
            if is_whole {
                workloads.clear();
                changed.clear();
            }
            for Described { namespace, name, json } in updates {
                let key = ObjectKey { namespace: namespace.into(), name: name.into() };
                let Ok(mut advice) = serde_json::from_str::<Advice>(&json) else {
                    workloads.remove(&key);
                    changed.remove(&key);
                    continue;
                };
                // The parser leaves room for four containers, which is kilobytes.
                advice.containers.shrink_to_fit();
                changed.extend((!is_whole).then(|| key.clone()));
                workloads.insert(key, Arc::new(advice));
            }
            is_changed
        });
    }

    /// The workloads whose advice has been updated since the last call. A whole answer counts as no update.
    pub fn take_changed(&self) -> HashSet<ObjectKey> {
        std::mem::take(&mut self.changed.lock())
    }

    /// Says that a sample which calls for a raise is on its way to the hub.
    pub fn expect_raise(&self) {
        self.raise_expected.notify_one();
    }

    pub async fn raise_expected(&self) {
        self.raise_expected.notified().await;
    }

    pub fn is_stale(&self) -> bool {
        self.last_answer.lock().elapsed() > self.lifetime
    }

    /// Whether the hub has sent its advice since the agent started.
    pub fn is_loaded(&self) -> bool {
        self.workloads.borrow().is_some()
    }

    /// A workload's advice, unless the cache is stale.
    pub fn fresh(&self, namespace: &str, workload: &str) -> Option<Arc<Advice>> {
        let key = ObjectKey { namespace: namespace.into(), name: workload.into() };
        let workloads = self.workloads.borrow();
        if self.is_stale() {
            return None;
        }
        workloads.as_ref()?.get(&key).cloned()
    }

    /// A workload's advice even if it is stale, for what in it can only hold a change back.
    pub fn latest(&self, workload: &ObjectKey) -> Option<Arc<Advice>> {
        self.workloads.borrow().as_ref()?.get(workload).cloned()
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<AdviceByWorkload>> {
        self.workloads.subscribe()
    }
}
