//! Keeps the holds in a Secret, so that any leader goes on with them.

use std::{convert::Infallible, hash::Hash, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use shipshape_core::holds::{self, Entry};
use shipshape_transport::error_chain;

use super::Holds;
use crate::{
    cleanup::context::Context,
    policies::{Divisible, PartedSecret},
    policy::PolicyId,
    retry::Retry,
};

const SECRET: &str = "shipshape-holds";
/// Changes that come this close together share one write.
const WRITE_EVERY: Duration = Duration::from_millis(200);

type Stored = holds::Stored<PolicyId>;

impl Divisible for Stored {
    type Item = Entry<PolicyId>;

    fn items(&mut self) -> &mut Vec<Self::Item> {
        &mut self.entries
    }

    fn bytes(entry: &Self::Item) -> usize {
        entry.bytes()
    }

    fn identity(entry: &Self::Item) -> impl Hash {
        &entry.policy
    }
}

/// The Secret, and what it is known to have.
pub struct HoldsSecret {
    secret: PartedSecret<Stored>,
    /// This is `None` after a failed write, which may have taken effect all the same.
    contents: Option<Stored>,
}

impl Holds {
    /// If the Secret cannot be read, every policy counts as new, and so is on probation.
    pub async fn load(&self, context: &Context) -> HoldsSecret {
        let mut secret = PartedSecret::<Stored>::new(&context.api, &context.config.namespace, SECRET);
        let read = secret.read().await;
        if matches!(read, Ok(None)) {
            *self.began_empty.lock() = Some(context.api.now());
        }
        let found = read.unwrap_or_else(|error| {
            tracing::warn!(error = error_chain(&error), "the holds start again");
            None
        });
        let contents = found.map(|found| found.state).unwrap_or_default();
        self.restore(&contents);
        self.stored.send_replace(Some(0));
        HoldsSecret { secret, contents: Some(contents) }
    }

    pub(super) fn restore(&self, stored: &Stored) {
        let (holds, shared) = stored.restore();
        *self.by_policy.lock() = holds.into_iter().map(|(policy, hold)| (policy, Arc::new(Mutex::new(hold)))).collect();
        *self.shared.lock() = shared;
    }

    pub(super) fn snapshot(&self, now: Timestamp) -> Stored {
        let mut stored = Stored::default();
        for (policy, hold) in self.by_policy.lock().iter() {
            stored.add_hold(policy, &hold.lock());
        }
        stored.add_shared(&self.shared.lock(), now);
        stored
    }

    pub async fn keep_stored(&self, context: &Context, mut store: HoldsSecret) -> Infallible {
        let mut changes = self.changes.subscribe();
        let mut retry = Retry::new("store the holds");
        loop {
            context.lease.acquired().await;
            let change_count = *changes.borrow_and_update();
            let wanted = self.snapshot(context.api.now());
            if store.contents.as_ref() != Some(&wanted) {
                store.contents = None;
                if let Err(error) = store.secret.write(wanted.clone(), true).await {
                    retry.after_at_least(error.retry_after, error.message).await;
                    continue;
                }
                store.contents = Some(wanted);
            }
            self.stored.send_replace(Some(change_count));
            tokio::time::sleep(WRITE_EVERY).await;
            let _ = changes.changed().await;
        }
    }

    /// Returns once every change so far is in the Secret.
    pub(super) async fn await_stored(&self) {
        let goal = Some(*self.changes.borrow());
        let _ = self.stored.subscribe().wait_for(|stored| *stored >= goal).await;
    }
}
