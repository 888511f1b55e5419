//! Retaining a claim's volume before the claim is deleted, and giving the volume its own reclaim policy back.

use std::time::Duration;

use jiff::SignedDuration;
use serde_json::Value;
use shipshape_core::{
    cleanup::volumes::{Deleter, Retention, Volume, volume_name},
    object::{Object, Resource},
    permits::Lane,
};
use shipshape_proto::v1::{self, Intent, ObjectRef};
use tokio_util::sync::CancellationToken;

use crate::{
    cluster::{Inputs, path},
    executor::{
        Acted, Executor, NotDone,
        action::{Action, Attempt, Budget, DirectAction, StoppedBy, Terms},
        not_done::CallError,
        records::{IntentId, RECLAIM},
    },
    policy::Policy,
};

/// A volume that changes all the time is read this many times in a row.
const ATTEMPTS: usize = 5;
const LOOK_FOR_THAW_EVERY: Duration = Duration::from_secs(1);

/// A patch that loses no data.
pub struct PatchVolume<'a> {
    /// The policy that is about to delete the volume's claim, if that is why.
    pub policy: Option<&'a Policy>,
    pub name: &'a str,
    /// It names the resourceVersion that was judged.
    pub patch: &'a Value,
}

/// Gives a Released volume the reclaim policy by which Kubernetes frees its disk. That is a deletion, and is budgeted
/// and recorded as one.
pub struct FreeVolume<'a> {
    pub volume: &'a Volume,
    pub retention: &'a Retention,
    /// It names the resourceVersion that was judged.
    pub patch: &'a Value,
    /// Whether the watch still shows that version.
    pub is_unchanged: &'a (dyn Fn() -> bool + Sync),
}

pub fn volume_path(name: &str) -> String {
    path(&Resource::volumes(), "", name)
}

impl Executor {
    /// Makes sure that the claim's volume outlives the claim by `keep_for`. The claim may go only after an `Ok`.
    pub async fn retain_volume(&self, policy: &Policy, claim: &Object, keep_for: SignedDuration) -> Acted {
        let Some(name) = volume_name(claim) else { return Ok(()) };
        let api = &self.context.api;
        let deleter = Deleter { policy: policy.key.clone(), revision: policy.revision, author: policy.author.clone() };
        let mut attempts = 0;
        while attempts < ATTEMPTS {
            let found = api.get(&volume_path(name)).await.map_err(|error| explain(name, self.refused(error)))?;
            let Some(volume) = found.as_ref().map(Volume::of) else { return Ok(()) };
            let marking = volume.retain(claim, deleter.clone(), keep_for, api.now());
            let Some(patch) = marking.map_err(|error| NotDone::Held(error.to_string()))? else { return Ok(()) };
            if self.is_stopped(StoppedBy::HaltOrFreeze) {
                self.wait_until_deletions_resume().await;
                continue;
            }
            let action = PatchVolume { policy: Some(policy), name, patch: &patch };
            match self.execute(&action, &CancellationToken::new()).await {
                Ok(()) => {
                    self.volume_retained.notify_one();
                    return Ok(());
                }
                Err(NotDone::Dropped | NotDone::Gone) => attempts += 1,
                Err(not_done) => return Err(explain(name, not_done)),
            }
        }
        Err(NotDone::Dropped)
    }

    /// Returns once a volume has been retained, which shows that the agent has rights on volumes.
    pub async fn volume_retained(&self) {
        self.volume_retained.notified().await;
    }

    async fn wait_until_deletions_resume(&self) {
        while self.is_stopped(StoppedBy::HaltOrFreeze) {
            self.permits().resumed().await;
            tokio::time::sleep(LOOK_FOR_THAW_EVERY).await;
        }
    }
}

fn explain(volume: &str, not_done: NotDone) -> NotDone {
    match not_done {
        NotDone::Blocked(cause) => NotDone::Blocked(format!(
            "cannot keep volume {volume}, which takes the chart's value cleanup.volumes: {cause}"
        )),
        NotDone::Failed(cause) => NotDone::Failed(format!("cannot keep volume {volume}: {cause}")),
        other => other,
    }
}

async fn send_patch(executor: &Executor, name: &str, patch: &Value) -> Result<(), CallError> {
    match executor.context.api.merge_patch(&volume_path(name), patch).await {
        Ok(_) => Ok(()),
        Err(error) if error.is_not_found() => Err(NotDone::Gone.into()),
        Err(error) if error.is_conflict() => Err(NotDone::Dropped.into()),
        Err(error) => Err(error.into()),
    }
}

impl DirectAction for PatchVolume<'_> {
    type Output = ();

    fn terms(&self) -> Terms<'_> {
        Terms {
            policy: self.policy,
            inputs: Inputs::none(),
            stopped_by: StoppedBy::HaltOrFreeze,
            is_capped: true,
            budget: None,
            recheck_after: None,
        }
    }

    async fn send(&self, executor: &Executor) -> Result<(), CallError> {
        send_patch(executor, self.name, self.patch).await
    }
}

impl Action for FreeVolume<'_> {
    type Checked = ();
    type Output = ();

    /// The policy that deleted the claim may be long gone, so none need be in force.
    fn terms(&self) -> Terms<'_> {
        Terms {
            policy: None,
            inputs: Inputs::none(),
            stopped_by: StoppedBy::HaltOrFreeze,
            is_capped: true,
            budget: Some(Budget { lane: Lane::Deletions, is_urgent: false }),
            recheck_after: None,
        }
    }

    fn is_wanted(&self) -> bool {
        (self.is_unchanged)()
    }

    async fn check(&self, _: &Executor) -> Acted {
        Ok(())
    }

    fn intent(&self, id: &IntentId, (): &()) -> Option<Intent> {
        let Resource { api_version, kind, plural, .. } = Resource::volumes();
        let name = self.volume.name.clone();
        let uid = self.volume.uid.clone();
        let Deleter { policy, revision, author } = &self.retention.deleted_by;
        let claim = self.volume.claim.clone().unwrap_or_default().key();
        Some(Intent {
            id: id.id.clone(),
            at: id.at,
            lane: v1::Lane::Deletions.into(),
            policy: Some(policy.into()),
            policy_revision: *revision,
            author: author.clone(),
            reason: format!("it was kept until {:.0}, after its claim {claim} was deleted", self.retention.until),
            object: Some(ObjectRef { api_version, kind, plural, namespace: String::new(), name, uid }),
            way: RECLAIM.into(),
            freed_disk: super::freed_disk::of(self.volume),
            ..Intent::default()
        })
    }

    async fn call(&self, executor: &Executor, (): &(), _: &mut Attempt<'_>) -> Result<(), CallError> {
        send_patch(executor, &self.volume.name, self.patch).await
    }

    fn report(&self, executor: &Executor, (): &()) {
        executor.context.metrics.deletions.inc();
        tracing::info!(policy = %self.retention.deleted_by.policy.path(), "freed PersistentVolume {}", self.volume.name);
    }
}
