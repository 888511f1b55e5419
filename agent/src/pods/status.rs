//! The status of a sizing policy, which lasts from pass to pass. It includes the harm that a revision has done.

use std::collections::HashMap;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use shipshape_core::{
    object::ObjectKey,
    pods::{Pod, Vitals},
};
use shipshape_crds::{
    pod_resources::{Harm, PodResourceStatus},
    status,
};

use super::tally::PodTally;
use crate::{
    policies::Policies,
    policy::{Policy, Report},
};

/// What one pass has seen of the pods that a policy has resized.
#[derive(Default)]
pub struct HarmSearch {
    baselines: HashMap<String, Vitals>,
    first_harm: Option<String>,
}

pub struct PolicyStatus {
    fields: PodResourceStatus,
    /// If revision 4 keeps the size that revision 3 gave a pod, it answers for what happens to the pod from then on.
    /// These are the vitals that such pods had at that moment, by UID.
    baselines: HashMap<String, Vitals>,
    /// The revision to which `baselines` belong.
    revision: u32,
    /// When this leader first saw that revision.
    revision_began: Option<Timestamp>,
}

impl PolicyStatus {
    /// Goes on from the status that the policy had when it was loaded.
    pub fn resume(policy: &Policy, policies: &Policies) -> Self {
        let mut fields = PodResourceStatus::deserialize(policy.last_status.unpack()).unwrap_or_default();
        // A rollout goes by the harm, so that is not taken from a mirror, which anyone may have edited.
        if !policy.is_local() {
            fields.harm = policies.stored_harm(policy).map(|message| Harm { revision: policy.revision, message });
        }
        Self { fields, baselines: HashMap::new(), revision: policy.revision, revision_began: None }
    }

    /// Whether the pod was there when the revision began, and has not been resized by it since.
    ///
    /// New pods and new advice start trials all the time. If those counted as pending, no rollout would ever soak.
    pub fn is_in_first_wave(&self, policy: &Policy, pod: &Pod) -> bool {
        let began = self.revision_began.filter(|_| self.revision == policy.revision);
        let is_newer = began.zip(pod.created).is_some_and(|(began, created)| created > began);
        let is_resized =
            pod.resized.as_ref().is_some_and(|mark| mark.revision == policy.revision && mark.policy == policy.mark());
        !is_newer && !is_resized
    }

    /// Lists the managed pods. The time of the last reconciliation moves only if something has happened.
    pub fn update_pods(&mut self, tally: &PodTally, has_changed_pod: bool, now: Timestamp) {
        if has_changed_pod || self.fields.managed_pods != tally.listed || self.fields.last_reconciled.is_none() {
            self.fields.last_reconciled = Some(status::time(now));
        }
        self.fields.managed_pods.clone_from(&tally.listed);
        self.fields.managed_pod_count = tally.managed;
    }

    /// Looks whether a pod that the policy has resized has suffered under this revision.
    pub fn look_for_harm(&self, policy: &Policy, key: &ObjectKey, pod: &Pod, has_size: bool, search: &mut HarmSearch) {
        let symptom = if pod.resized.as_ref().is_some_and(|resized| resized.revision == policy.revision) {
            pod.harm()
        } else if has_size {
            let earlier = self.baselines.get(&pod.uid).filter(|_| self.revision == policy.revision);
            let baseline = earlier.copied().unwrap_or_else(|| pod.fresh_start());
            search.baselines.insert(pod.uid.clone(), baseline);
            pod.harm_since(baseline)
        } else {
            None
        };
        if let Some(symptom) = symptom {
            search.first_harm.get_or_insert_with(|| format!("pod {key} {symptom} after it was resized"));
        }
    }

    /// The first harm stays until there is another revision.
    pub fn update_harm(&mut self, policy: &Policy, tally: &PodTally, search: HarmSearch, now: Timestamp) {
        if self.revision != policy.revision {
            self.revision = policy.revision;
            self.revision_began = None;
        }
        self.revision_began.get_or_insert(now);
        self.baselines = search.baselines;
        self.fields.harm.take_if(|harm| harm.revision != policy.revision);
        if self.fields.harm.is_none() {
            let message = tally.harm_of_revision(policy).or(search.first_harm);
            self.fields.harm = message.map(|message| Harm { revision: policy.revision, message });
        }
    }

    pub fn report(&self, policy: &Policy, tally: &PodTally) -> Report {
        let harm = self.fields.harm.clone().unwrap_or_default().message;
        Report { harm, fields: Some(json!(self.fields).into()), ..tally.report(policy) }
    }
}
