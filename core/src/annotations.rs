//! The annotations that rightsizing reads from pods and workloads.
//!
//! They are apart from `rightsizing` because a [`crate::pods::Pod`] holds them, and rightsizing builds on pods.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shipshape_crds::{marks, pod_resources::Amounts};

use crate::{
    object::Object,
    pods::{ByContainer, Sizes},
};

const VERSION: u8 = 1;

/// Whether the object opts out of rightsizing. Any value but `on` opts out, so that a typo errs towards no change.
pub fn opts_out(object: &Object) -> bool {
    object.annotation(marks::RIGHTSIZING).is_some_and(|value| value != "on")
}

/// The annotation on a pod that a RightsizingPolicy has sized. It is written before the change, and is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Original {
    version: u8,
    /// What each changed container had before its first change.
    pub(crate) containers: Sizes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) step: Option<StepDown>,
}

/// The latest decrease, from which `maxDecrease` is measured until the policy's interval has passed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StepDown {
    pub since: Timestamp,
    /// The requests that each container steps down from.
    pub from: ByContainer<Amounts>,
}

impl Original {
    pub(crate) fn empty() -> Self {
        Self { version: VERSION, containers: Sizes::default(), step: None }
    }

    /// Reads the pod's annotation. One that is damaged, or has another version, counts as missing.
    pub(crate) fn of(pod: &Object) -> Option<Self> {
        let original: Self = serde_json::from_str(pod.annotation(marks::ORIGINAL)?).ok()?;
        (original.version == VERSION).then_some(original)
    }

    pub fn annotation(&self) -> String {
        serde_json::json!(self).to_string()
    }
}
