//! Takes the hub's deliveries. Each is stored before it takes effect, and takes effect whole.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;
use shipshape_core::{
    permits::Terms,
    sync::{Accepted, Doubt, Generation, Held, MOST_POLICY_BYTES},
};
use shipshape_crds::{Document, PolicyKey, Problem};
use shipshape_proto::v1::{self, HeldPolicy, Hello, PolicyRevision};

use super::Policies;
use crate::{cluster::ApiError, policy::Policy};

/// What the hub sent up to one commit.
#[derive(Default)]
pub struct Delivery {
    pub upserts: Vec<PolicyRevision>,
    pub removals: BTreeSet<v1::PolicyKey>,
    pub cascades: Vec<v1::PolicyKey>,
}

/// A revision that the agent has not accepted.
pub(super) struct Rejection {
    pub revision_id: String,
    pub cause: RejectionCause,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum RejectionCause {
    #[error(transparent)]
    NotJson(#[from] serde_json::Error),
    #[error(transparent)]
    Invalid(#[from] Problem),
    #[error("a cluster's policies may add up to {} MiB; remove some, and apply it again", MOST_POLICY_BYTES >> 20)]
    TooLarge,
}

fn parse_revision(revision: PolicyRevision) -> Result<Held, RejectionCause> {
    let document: Value = serde_json::from_str(&revision.document)?;
    let key = Document::parse(&document)?.key;
    let held = Held::new(key, revision.revision, revision.revision_id, document.into());
    Ok(Held { author: revision.author, traceparent: revision.traceparent, keeps_holds: revision.keeps_holds, ..held })
}

impl Policies {
    /// Starts a session with the hub, and returns its first message.
    pub fn open_session(&self) -> Hello {
        self.rejected.lock().clear();
        let accepted = self.accepted.lock().clone();
        let held = |held: &Held| HeldPolicy { key: Some((&held.key).into()), revision_id: held.revision_id.clone() };
        Hello {
            protocol_version: shipshape_transport::PROTOCOL_VERSION,
            accepted: accepted.generation.clone().map(|Generation { number, id }| v1::Generation { number, id }),
            held: accepted.live().map(held).collect(),
            halt_id: accepted.halt.clone().unwrap_or_default(),
            offline_deletions_per_second: accepted.terms.offline_rate,
            ..Hello::default()
        }
    }

    /// The hub cannot be reached, so the policies last accepted are to run.
    pub fn go_on_alone(&self) {
        self.may_start.cancel();
    }

    /// False from the moment that this revision is replaced or deleted. Its controller learns that only a little later,
    /// and must not use a resume or a looser budget that came with the change.
    pub fn is_in_force(&self, policy: &Policy) -> bool {
        if policy.is_local() {
            return self.with_resource(&policy.key, |resource| resource.is_source_of(policy)) == Some(true);
        }
        let is_this_revision = |held: &Held| !held.withdrawn && held.revision_id == policy.version;
        self.accepted.lock().find(&policy.key).is_some_and(is_this_revision)
    }

    /// What a hub's revision is known to have done to a pod. The pod may have gone since.
    pub fn stored_harm(&self, policy: &Policy) -> Option<String> {
        let accepted = self.accepted.lock();
        accepted.find(&policy.key).filter(|held| held.revision_id == policy.version)?.harm.clone()
    }

    /// Stores the first harm of each revision. The keys of `harms` are the revisions' ids.
    pub(super) async fn store_harms(&self, harms: HashMap<&str, &str>) -> Result<(), ApiError> {
        let is_newly_harmful = |held: &Held| held.harm.is_none() && harms.contains_key(held.revision_id.as_str());
        if harms.is_empty() || !self.accepted.lock().policies.iter().any(is_newly_harmful) {
            return Ok(());
        }
        self.amend(|accepted| {
            for held in accepted.policies.iter_mut().filter(|held| is_newly_harmful(held)) {
                held.harm = harms.get(held.revision_id.as_str()).map(ToString::to_string);
            }
        })
        .await
    }

    /// Whether this revision of the hub's was accepted by a release that put no policy on probation.
    pub fn predates_probation(&self, key: &PolicyKey) -> bool {
        self.accepted.lock().find(key).is_some_and(|held| !held.may_be_on_probation)
    }

    /// A policy whose revision cannot be read, or does not fit, keeps the revision that it has.
    pub async fn accept(&self, delivery: Delivery, generation: Generation, terms: Terms) -> Result<(), ApiError> {
        let Delivery { upserts, removals, cascades } = delivery;
        let is_removed = |key: &PolicyKey| removals.contains(&key.into());
        self.rejected.lock().retain(|key, _| !removals.contains(key));
        let readable = self.parse_revisions(upserts).await;
        let (fitting, too_large) = self.accepted.lock().fit(readable, is_removed, MOST_POLICY_BYTES);
        for held in too_large {
            self.reject((&held.key).into(), held.revision_id, RejectionCause::TooLarge);
        }

        let commit = |accepted: &mut Accepted| {
            accepted.commit(generation.clone(), terms.clone(), &fitting, is_removed);
            self.stop_reasons.lock().add_halt_to(accepted);
            self.note_lease_mark(accepted);
            for held in accepted.policies.iter_mut().filter(|held| held.withdrawn) {
                held.cascade |= cascades.contains(&(&held.key).into());
            }
        };
        self.amend_or_stop(commit).await?;
        self.permits.set_terms(&terms);
        self.context.lease.set_generation(&generation.id);
        self.end_doubt();
        self.may_start.cancel();
        Ok(())
    }

    async fn parse_revisions(&self, revisions: Vec<PolicyRevision>) -> Vec<Held> {
        let mut readable = vec![];
        for revision in revisions {
            let key = revision.key.clone().unwrap_or_default();
            let revision_id = revision.revision_id.clone();
            self.rejected.lock().remove(&key);
            match parse_revision(revision) {
                Ok(held) => readable.push(held),
                Err(cause) => self.reject(key, revision_id, cause),
            }
            // There may be thousands, and the controllers run on this same task.
            tokio::task::yield_now().await;
        }
        readable
    }

    fn reject(&self, key: v1::PolicyKey, revision_id: String, cause: RejectionCause) {
        tracing::warn!(policy = %key, cause = cause.to_string(), "rejected a revision");
        self.rejected.lock().insert(key, Rejection { revision_id, cause });
    }

    /// The cluster has been removed from its hub, which ends the hub's policies. Nobody has asked for anything to be
    /// loosened, and no resume or permit can come, so a halt or a budget now stops the local ones.
    pub async fn leave_fleet(&self) -> Result<(), ApiError> {
        let leave = |accepted: &mut Accepted| {
            if accepted.live().next().is_some() {
                tracing::warn!("this cluster has been removed from its hub, so the hub's policies end");
            }
            accepted.withdraw(|_| true);
            let is_restrained = accepted.halt.is_some() || !accepted.terms.budgeted.is_empty();
            accepted.doubt = is_restrained.then_some(Doubt::Removed);
        };
        self.amend_or_stop(leave).await?;
        self.end_doubt();
        Ok(())
    }

    /// The change may withdraw a policy or bring a freeze, so the cluster stops if the change cannot be stored.
    async fn amend_or_stop(&self, change: impl FnOnce(&mut Accepted)) -> Result<(), ApiError> {
        let result = self.amend(change).await;
        if result.is_err() {
            self.hear_doubt(Doubt::Unstored);
        }
        result
    }
}
