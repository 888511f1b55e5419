//! The policies last accepted from the hub are kept in the cluster, so that a new pod can carry on with no hub.

use std::{convert::Infallible, fs, hash::Hash, path::PathBuf, sync::Arc};

use shipshape_core::{
    permits::Terms,
    sync::{Accepted, Held, Writes},
};

use super::{Divisible, PartedSecret, Policies, parts::Found};
use crate::{
    cluster::{Api, ApiError},
    config::Config,
    error::Error,
    retry::Retry,
};

/// An upper bound for everything of a [`Held`] but its document: the key, the ids and the field names.
const BYTES_BESIDE_DOCUMENT: usize = 1024;

impl Divisible for Accepted {
    type Item = Held;

    fn items(&mut self) -> &mut Vec<Held> {
        &mut self.policies
    }

    fn bytes(held: &Held) -> usize {
        held.document.bytes() + BYTES_BESIDE_DOCUMENT
    }

    fn identity(held: &Held) -> impl Hash {
        &held.key
    }
}

pub(super) struct Store {
    secret: PartedSecret<Accepted>,
    /// The file with the count of writes. It is outside etcd, so a backup of the cluster does not take it back in time.
    count_file: PathBuf,
    writes: Writes,
}

impl Store {
    pub fn new(api: &Api, config: &Config) -> Self {
        Self {
            secret: PartedSecret::new(api, &config.namespace, "shipshape-policies"),
            count_file: config.state_dir.join("policy-writes"),
            writes: Writes::default(),
        }
    }

    /// What is stored, with a doubt if that is known to be less than was once accepted.
    pub async fn read(&mut self) -> Result<Accepted, Error> {
        let Some(Found { state: mut accepted, is_whole }) = self.secret.read().await? else {
            return Ok(Accepted { writes: self.counted_writes(), ..Accepted::default() });
        };
        let counted = self.counted_writes();
        self.writes.note_read(&mut accepted, is_whole, counted);
        Ok(accepted)
    }

    fn counted_writes(&self) -> u64 {
        let text = fs::read_to_string(&self.count_file).ok();
        text.and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// Notes the count of what the store is known to have, which an earlier leader may have written.
    fn count(&self, stored: &Accepted) {
        if self.counted_writes() < stored.writes {
            // A state directory that cannot take this takes no journal entry either, and then nothing is changed.
            let _ = fs::write(&self.count_file, stored.writes.to_string());
        }
    }

    async fn write(&mut self, accepted: &mut Accepted, is_leader: bool) -> Result<(), ApiError> {
        self.writes.begin(accepted);
        self.secret.write(accepted.clone(), is_leader).await?;
        self.writes.confirm();
        self.count(accepted);
        Ok(())
    }
}

/// After a new enrolment: a cluster that holds no policy and no budget has nothing for an operator to adopt.
pub async fn forget_generation_if_empty(api: &Api, config: &Config) -> Result<(), Error> {
    let mut store = Store::new(api, config);
    let mut accepted = store.read().await?;
    let is_empty = accepted.terms == Terms::default() && accepted.live().next().is_none();
    if is_empty && accepted.generation.take().is_some() {
        // If this fails, the hub asks for an adoption, which does no harm.
        let _ = store.write(&mut accepted, false).await;
    }
    Ok(())
}

impl Policies {
    /// Changes the store and then the copy in memory. It writes nothing if the store is known to have the result.
    pub(super) async fn amend(&self, change: impl FnOnce(&mut Accepted)) -> Result<(), ApiError> {
        let mut store = self.store.lock().await;
        let before = self.accepted.lock().clone();
        let mut after = Accepted::clone(&before);
        change(&mut after);
        if store.writes.is_needed(&before, &after) {
            store.write(&mut after, self.context.lease.is_held()).await?;
            *self.accepted.lock() = Arc::new(after);
        } else {
            store.count(&after);
        }
        Ok(())
    }

    /// Stores a doubt that arose at the start. Later, an API server that has been away may be back with an older store,
    /// from a backup, and this writes it again.
    pub(super) async fn keep_stored(&self) -> Infallible {
        let mut retry = Retry::new("store the accepted policies again");
        let mut lease_mark = self.context.lease.unattended_mark();
        loop {
            while let Err(error) = self.repair_store().await {
                retry.after_at_least(error.retry_after, error.message).await;
            }
            tokio::select! {
                () = self.edits.listed() => {}
                _ = lease_mark.changed() => {}
            }
        }
    }

    /// An agent with no hub has not checked the mark, and so leaves it for one that has a hub.
    pub(super) fn note_lease_mark(&self, accepted: &mut Accepted) {
        if self.context.config.hub.is_some() {
            accepted.note_lease_mark(self.context.lease.unattended_mark().borrow().as_deref());
        }
    }

    async fn repair_store(&self) -> Result<(), ApiError> {
        let mut store = self.store.lock().await;
        let mut accepted = Accepted::clone(&self.accepted.lock());
        self.note_lease_mark(&mut accepted);
        let read = store.read().await;
        if read.is_ok_and(|stored| !store.writes.is_needed(&stored, &accepted)) {
            store.count(&accepted);
            return Ok(());
        }
        self.context.lease.acquired().await;
        store.write(&mut accepted, true).await?;
        *self.accepted.lock() = Arc::new(accepted);
        Ok(())
    }
}
