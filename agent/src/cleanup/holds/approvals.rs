//! Lists what a policy waits to delete, and takes the approval of such a list.

use std::sync::Arc;

use shipshape_core::cleanup::{Breadth, Candidate};
use shipshape_proto::v1::HoldListing;
use shipshape_render::text::count;

use super::{Holds, listings::Listing, unapproved};
use crate::{
    cleanup::{Cleanup, hold::fingerprint, run::Run},
    policy::PolicyId,
};

/// The most objects that confirming a plan approves in one cluster.
const MOST_PLANNED: usize = 200_000;

#[derive(Debug, thiserror::Error)]
pub enum ApprovalError {
    #[error("it is not held")]
    NotHeld,
    #[error("the agent has no current view of its objects; see the policy's status")]
    NotSynced,
    #[error("that list was used, is over an hour old, or is from before the agent restarted; ask for a new one")]
    UnknownListing,
    #[error("the policy has changed since its objects were listed, so nothing was approved")]
    Changed,
}

impl Holds {
    /// Remembers what a plan has found due. Returns the listing's id.
    pub fn list_plan(&self, policy: PolicyId, breadth: Breadth, due: impl Iterator<Item = Candidate>) -> String {
        let objects = due.take(MOST_PLANNED).map(|object| fingerprint(&object.uid)).collect();
        self.listings.lock().remember(Listing { policy, version: None, breadth, objects })
    }
}

impl Cleanup {
    /// Lists the due objects that a held policy waits to delete, and remembers the list for its approval.
    pub fn list_hold(&self, id: PolicyId, most_objects: usize) -> Result<HoldListing, ApprovalError> {
        let run = self.run_with_id(&id).ok_or(ApprovalError::NotHeld)?;
        let limit = run.held_by().ok_or(ApprovalError::NotHeld)?;
        if !run.registration.is_synced() {
            return Err(ApprovalError::NotSynced);
        }
        let listed: Vec<Candidate> =
            run.registration.with_index(|index, rule| index.unapproved(rule, run.now()).take(most_objects).collect());
        let listing = Listing {
            policy: id,
            version: Some(run.policy().version.clone()),
            breadth: Breadth::clone(&run.worker.hold.lock().guard.breadth),
            objects: listed.iter().map(|object| fingerprint(&object.uid)).collect(),
        };
        let listing_id = self.holds.listings.lock().remember(listing);
        Ok(HoldListing {
            cluster: String::new(),
            id: listing_id,
            cause: limit.cause(),
            kind: run.rule().resource.kind.clone(),
            objects: listed.iter().map(|object| object.key.to_string()).collect(),
            unlisted: unapproved(&run.outlook()).saturating_sub(listed.len() as u64) as u32,
        })
    }

    /// Returns once the approval is stored, with what to tell the person.
    pub async fn approve(&self, id: PolicyId, listing_id: &str, is_immediate: bool) -> Result<String, ApprovalError> {
        self.holds.await_stored().await;
        let listing = self.holds.listings.lock().take(listing_id, &id).ok_or(ApprovalError::UnknownListing)?;
        let run = self.run_with_id(&id);
        let is_of_hold = listing.version.is_some();
        let running_version = run.as_ref().map(|run| run.policy().version.as_str());
        let now = self.context.api.now();
        let approval = listing.approve(running_version, is_immediate, now).ok_or(ApprovalError::Changed)?;
        let approved = format!("{} may go", count(approval.objects.len(), "due object"));
        self.holds.add_approval(approval, now);
        // Asking whether the policy is held also has it take up the approval, so this is asked after a plan too.
        let still_held = run.filter(|run| run.held_by().is_some() && is_of_hold);
        let unlisted = still_held.map(|run| unapproved(&run.outlook()));
        self.holds.await_stored().await;
        Ok(match unlisted {
            Some(unlisted) => format!("{approved}; the policy stays held for {unlisted} more that were not listed"),
            None => approved,
        })
    }

    fn run_with_id(&self, id: &PolicyId) -> Option<Arc<Run>> {
        self.run_of(&id.key).filter(|run| PolicyId::of(run.policy()) == *id)
    }
}
