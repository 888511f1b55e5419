//! The leader's side of trials: which pods are on trial, which have come to harm, and what is remembered of each workload.
//!
//! - `review` judges every lowered pod at the start of a pass, and updates the records.
//! - `gate` says whether a pod may be lowered now, and `slots` reserves its place while the change is under way.
//! - `departed` keeps deleted policies for as long as their pods need watching.
//! - `records` holds the records in memory, and `store` keeps them in Secrets, where the webhooks read them too.

mod departed;
mod gate;
mod records;
mod review;
mod slots;
mod store;

use std::sync::{Arc, OnceLock};

use departed::Departed;
pub(super) use gate::{Candidate, raises_or};
use parking_lot::Mutex;
use records::Records;
use review::Findings;
pub(super) use review::{NewHarm, Review};
use serde_json::json;
use shipshape_core::{
    object::{ObjectKey, Resource},
    trial::{Blame, DisruptionBudget},
};
use shipshape_crds::{PolicyKey, Spec, pod_resources::PodResourceSpec};
pub(super) use slots::Slot;
use slots::Slots;
pub use store::Shard;

use crate::{cluster::IndexedCache, policy::Policy};

#[derive(Default)]
pub(super) struct Trials {
    pub departed: Departed,
    pub records: Records,
    pub slots: Arc<Slots>,
    findings: Mutex<Findings>,
    /// They are watched from the first policy that sizes pods on.
    budgets: OnceLock<IndexedCache<DisruptionBudget>>,
}

pub(super) fn budget_kind() -> Resource {
    Resource::new("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", true)
}

/// How a record names this policy.
pub fn blame(policy: &Policy) -> Blame {
    let exact_size = match &policy.spec {
        Spec::PodResources(spec) => Some(exact_size(spec)),
        _ => None,
    };
    Blame { policy: policy.key.clone(), revision: policy.revision, exact_size }
}

/// This text is stored, so its form must not change.
fn exact_size(spec: &PodResourceSpec) -> String {
    let of_node = &spec.resources.from_node;
    let shares = [of_node.requests.cpu, of_node.requests.memory, of_node.limits.cpu, of_node.limits.memory];
    let millionths = shares.map(|share| share.map(|share| share.of(1_000_000)));
    json!([spec.containers, spec.resources.fixed, millionths]).to_string()
}

/// Harm stops a PodResourcePolicy in all of its workloads, so the policy has a record of its own under this key.
pub fn policy_record_key(policy: &PolicyKey) -> ObjectKey {
    ObjectKey { namespace: policy.namespace.as_str().into(), name: format!("{}/{}", policy.kind, policy.name).into() }
}
