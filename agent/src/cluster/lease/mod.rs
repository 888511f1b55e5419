//! Leader election on a Lease. Every write carries the resourceVersion that was read, so two replicas cannot both win.

pub(super) mod claim;
mod object;
#[cfg(test)]
mod tests;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use claim::{CONFIRM_EVERY, Claim, Claimed};
use jiff::SignedDuration;
use object::{LEADER_LEASE, LeaseObject, TAKE_AFTER, lease_path};
use parking_lot::Mutex;
use shipshape_crds::marks;
use shipshape_proto::v1::Handover;
use tokio::{sync::watch, time::Instant};

use super::{Api, ApiError, metadata::Metadata};
use crate::{error::Error, journal::Journal, retry::Retry};

const RENEW_EVERY: Duration = Duration::from_secs(2);
/// The leader acts for this long after it sent a renewal that succeeded.
const ACT_FOR: Duration = Duration::from_secs(10);
/// Half of `ACT_FOR`, so that a round that hangs leaves time for another.
const ROUND_DEADLINE: Duration = Duration::from_secs(5);
const PAUSE_AFTER_CONFLICT: Duration = Duration::from_millis(500);
/// A Lease that is older than this may have come out of a backup.
const UNATTENDED_AFTER: SignedDuration = SignedDuration::from_mins(2);

pub struct Lease {
    api: Api,
    claim: Claim,
    collection: String,
    path: String,
    /// This replica's `holderIdentity`.
    identity: String,
    journal_id: String,
    /// Each renewal says how far our journal has got, so that the next leader can notice lost records.
    journal_sequence: Arc<AtomicU64>,
    predecessor: Mutex<Option<Handover>>,
    held_until: watch::Sender<Option<Instant>>,
    /// When a leader last found the Lease unattended. It is kept on the Lease, so it outlasts that leader.
    unattended_until: watch::Sender<Option<String>>,
    /// Another holder, once it has been seen to renew.
    rival: watch::Sender<Option<String>>,
    /// The hub's generation that the leader has stored. Through the Lease, a standby learns when to read the store.
    generation: watch::Sender<String>,
}

/// What one round of the election remembers for the next.
#[derive(Default)]
struct Election {
    sighting: Option<Sighting>,
    /// When the cluster's claim was last seen to be this namespace's.
    claim_confirmed: Option<Instant>,
}

/// The last version of another holder's Lease. Its expiry is timed on our own clock, because the holder's may differ.
struct Sighting {
    /// This is `None` if the Lease has been deleted.
    resource_version: Option<String>,
    first_seen: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Leader,
    Standby,
}

enum RoundError {
    Api(ApiError),
    Claimed(Claimed),
}

impl From<ApiError> for RoundError {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

impl Lease {
    /// Only one process at a time can have the journal, so a restarted leader may resume without waiting.
    pub fn new(api: Api, namespace: &str, journal: &Journal) -> Self {
        Self::for_journal(api, namespace, journal.id(), journal.sequence.clone())
    }

    fn for_journal(api: Api, namespace: &str, journal_id: &str, journal_sequence: Arc<AtomicU64>) -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default();
        Self {
            claim: Claim::new(&api, namespace),
            api,
            collection: lease_path(namespace, ""),
            path: lease_path(namespace, LEADER_LEASE),
            identity: format!("{}_{journal_id}", host.to_string_lossy()),
            journal_id: journal_id.into(),
            journal_sequence,
            predecessor: Mutex::default(),
            held_until: watch::Sender::new(None),
            unattended_until: watch::Sender::new(None),
            rival: watch::Sender::new(None),
            generation: watch::Sender::default(),
        }
    }

    pub fn is_held(&self) -> bool {
        self.held_until.borrow().is_some_and(|until| Instant::now() < until)
    }

    /// Lets a test hold the Lease with no API server.
    #[cfg(test)]
    pub fn hold_for(&self, span: Duration) {
        self.held_until.send_replace(Some(Instant::now() + span));
    }

    /// A mark that changes whenever the Lease turns out to have been unattended, as it is in a restored cluster.
    pub fn unattended_mark(&self) -> watch::Receiver<Option<String>> {
        self.unattended_until.subscribe()
    }

    #[cfg(test)]
    pub fn mark_unattended(&self, mark: &str) {
        self.unattended_until.send_replace(Some(mark.into()));
    }

    /// Waits until this replica leads.
    pub async fn acquired(&self) {
        let mut changes = self.held_until.subscribe();
        while !self.is_held() && changes.changed().await.is_ok() {}
    }

    /// Waits until this replica no longer leads.
    pub async fn lost(&self) {
        let mut changes = self.held_until.subscribe();
        loop {
            let held_until = *changes.borrow_and_update();
            let Some(until) = held_until.filter(|until| Instant::now() < *until) else { return };
            let _ = tokio::time::timeout_at(until, changes.changed()).await;
        }
    }

    /// Waits until another agent is known to be alive and leading, and names it.
    pub async fn rival(&self) -> String {
        let mut changes = self.rival.subscribe();
        let rival = changes.wait_for(Option::is_some).await;
        rival.ok().and_then(|rival| rival.clone()).unwrap_or_default()
    }

    /// Returns what the Lease said of the leader before us, but only once.
    pub fn take_predecessor(&self) -> Option<Handover> {
        self.predecessor.lock().take()
    }

    pub fn set_generation(&self, id: &str) {
        self.generation.send_if_modified(|current| {
            let has_changed = current != id;
            id.clone_into(current);
            has_changed
        });
    }

    pub fn generations(&self) -> watch::Receiver<String> {
        self.generation.subscribe()
    }

    /// Renews the Lease, or watches for a chance to take it. It ends only if another namespace has claimed the cluster.
    pub async fn keep(&self) -> Error {
        let mut retry = Retry::new("renew the Lease");
        let mut election = Election::default();
        loop {
            let started = Instant::now();
            let Ok(result) = tokio::time::timeout(ROUND_DEADLINE, self.run_round(&mut election)).await else {
                retry.after("the API server is slow to answer".into()).await;
                continue;
            };
            match result {
                Ok(role) => {
                    self.held_until.send_replace((role == Role::Leader).then_some(started + ACT_FOR));
                    tokio::time::sleep_until(started + RENEW_EVERY).await;
                }
                Err(RoundError::Claimed(claimed)) => return Error::Claimed(claimed.into()),
                Err(RoundError::Api(error)) if error.is_conflict() => {
                    tracing::debug!(reason = error.reason.as_deref(), "another writer got to the Lease first");
                    tokio::time::sleep(PAUSE_AFTER_CONFLICT).await;
                }
                Err(RoundError::Api(error)) => retry.after_at_least(error.retry_after, error.message).await,
            }
        }
    }

    /// A replica leads only if it has the Lease, and its namespace has the cluster's claim.
    async fn run_round(&self, election: &mut Election) -> Result<Role, RoundError> {
        let role = self.contend(&mut election.sighting).await?;
        let is_confirmed = self.is_held() && election.claim_confirmed.is_some_and(|at| at.elapsed() < CONFIRM_EVERY);
        if role == Role::Leader && !is_confirmed {
            self.claim.confirm().await?.map_err(RoundError::Claimed)?;
            election.claim_confirmed = Some(Instant::now());
        }
        Ok(role)
    }

    /// Reads the Lease, and writes it unless another replica may still be acting on it.
    async fn contend(&self, sighting: &mut Option<Sighting>) -> Result<Role, ApiError> {
        let found = self.read().await?;
        let may_have_other_leader = match &found {
            Some(lease) => lease.holder().is_some_and(|holder| holder != self.identity),
            // A Lease that someone deleted may still have a leader acting on it, if one was seen before.
            None => sighting.is_some(),
        };
        if may_have_other_leader {
            let unchanged_since = self.observe_other_leader(found.as_ref(), sighting);
            if unchanged_since.elapsed() < TAKE_AFTER {
                return Ok(Role::Standby);
            }
        }
        self.note_last_leader(found.as_ref());
        match found {
            Some(lease) => self.api.replace(&self.path, &self.renewed(lease)).await?,
            None => {
                let lease = LeaseObject::new(Metadata::named(LEADER_LEASE).with_label(marks::STATE, "lease"));
                self.api.create(&self.collection, &self.renewed(lease)).await?
            }
        };
        *sighting = None;
        Ok(Role::Leader)
    }

    /// Returns when this version of the Lease was first seen.
    fn observe_other_leader(&self, found: Option<&LeaseObject>, sighting: &mut Option<Sighting>) -> Instant {
        let generation = found.and_then(|lease| lease.metadata.annotation(marks::GENERATION));
        self.set_generation(generation.unwrap_or_default());
        let holder = found.and_then(LeaseObject::holder);
        let resource_version = found.and_then(|lease| lease.metadata.resource_version.clone());
        match sighting {
            Some(last) if last.resource_version == resource_version => return last.first_seen,
            Some(_) => {
                if let Some(holder) = holder {
                    self.rival.send_replace(Some(holder.into()));
                }
            }
            None => tracing::info!(leader = holder, "another replica has the Lease; standing by"),
        }
        let first_seen = Instant::now();
        *sighting = Some(Sighting { resource_version, first_seen });
        first_seen
    }

    /// Keeps what the Lease says of its last holder, before our own write replaces that.
    fn note_last_leader(&self, found: Option<&LeaseObject>) {
        let now = self.api.now();
        let renewed = found.and_then(LeaseObject::renewed_at);
        // A leader makes a deleted Lease again, and knows that it has been there all along.
        let is_unattended = renewed.map_or(!self.is_held(), |at| now.duration_since(at) > UNATTENDED_AFTER);
        if is_unattended {
            self.unattended_until.send_replace(Some(now.to_string()));
        } else if !self.is_held() {
            let mark = found.and_then(|lease| lease.metadata.annotation(marks::UNATTENDED_UNTIL));
            self.unattended_until.send_replace(mark.map(str::to_owned));
        }
        if let Some(handover) = found.and_then(handover)
            && handover.journal_id != self.journal_id
        {
            *self.predecessor.lock() = Some(handover);
        }
    }

    /// Returns the Lease as this replica holds it from now.
    fn renewed(&self, mut lease: LeaseObject) -> LeaseObject {
        if !self.is_holder_of(&lease) {
            let transitions = lease.spec.lease_transitions.map_or(0, |count| count + 1);
            lease.acquire(&self.identity, self.api.now());
            lease.spec.lease_transitions = Some(transitions);
        }
        self.stamp(&mut lease);
        lease.spec.lease_duration_seconds = Some(TAKE_AFTER.as_secs());
        lease
    }

    /// Writes the time, and what the other replicas need to know of this one.
    fn stamp(&self, lease: &mut LeaseObject) {
        let sequence = self.journal_sequence.load(Ordering::Relaxed);
        let annotations = &mut lease.metadata.annotations;
        annotations.insert(marks::JOURNAL.into(), format!("{} {sequence}", self.journal_id));
        annotations.insert(marks::GENERATION.into(), self.generation.borrow().clone());
        if let Some(mark) = self.unattended_until.borrow().clone() {
            annotations.insert(marks::UNATTENDED_UNTIL.into(), mark);
        }
        lease.renew(self.api.now());
    }

    /// Lets a standby take over at once. Call it only after all acting has stopped.
    pub async fn release(&self) {
        self.held_until.send_replace(None);
        // If this fails, the Lease runs out by itself.
        let _ = tokio::time::timeout(RENEW_EVERY, self.clear_holder()).await;
    }

    /// Whether another replica has taken the Lease.
    pub async fn has_other_holder(&self) -> Result<bool, ApiError> {
        let reading = tokio::time::timeout(ROUND_DEADLINE, self.read());
        let lease = reading.await.map_err(|_| ApiError::timed_out(ROUND_DEADLINE))??;
        Ok(lease.is_some_and(|lease| lease.holder().is_some() && !self.is_holder_of(&lease)))
    }

    async fn clear_holder(&self) -> Result<(), ApiError> {
        if let Some(mut lease) = self.read().await?
            && self.is_holder_of(&lease)
        {
            lease.release();
            self.stamp(&mut lease);
            self.api.replace(&self.path, &lease).await?;
        }
        Ok(())
    }

    fn is_holder_of(&self, lease: &LeaseObject) -> bool {
        lease.holder() == Some(self.identity.as_str())
    }

    async fn read(&self) -> Result<Option<LeaseObject>, ApiError> {
        self.api.get_as(&self.path).await
    }
}

/// Reads what [`Lease::stamp`] wrote. A leader that stops cleanly releases the Lease, so one that still holds it crashed.
fn handover(lease: &LeaseObject) -> Option<Handover> {
    let (journal_id, sequence) = lease.metadata.annotation(marks::JOURNAL)?.split_once(' ')?;
    Some(Handover {
        journal_id: journal_id.into(),
        sequence: sequence.parse().ok()?,
        at: Some(lease.renewed_at()?.into()),
        crashed: lease.holder().is_some(),
    })
}
