//! The hub's answer for one workload. It travels as JSON, in which a missing field has its default.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use shipshape_crds::{
    Kind, PolicyKey, Quantity,
    pod_resources::{Amounts, ResourceName, Resources},
    recommendation::{ContainerRecommendation, RecommendationStatus},
};

use super::{Age, Brief, Fit, NamespaceLimits, forecast::Forecast, holds, is_default, quota::QuotaShare};
use crate::{
    pods::Load,
    usage::{Profile, RaiseLevels},
};

pub(super) const OUT_OF_DATE: &str = "its newest sample is too old to lower it by";
pub(super) const THROTTLED: &str =
    "cpu: it is throttled at its author's limit, so it may need more than it uses, and is not lowered";
pub(super) const ONLY_ZERO_CPU: &str = "its CPU usage reads as exactly zero, which is a fault, so nothing is lowered";

/// The advised requests of a workload's containers, and whether its pods would fit their nodes with them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Advice {
    /// A container with no usage history is left out.
    pub containers: Vec<ContainerAdvice>,
    /// The policy under which the advice was made.
    pub brief: Option<Brief>,
    pub(super) steady_fit: Fit,
    pub(super) tracking_fit: Fit,
    /// A change to some node could change a fit.
    #[serde(skip)]
    pub depends_on_nodes: bool,
    /// If this is given, only a change to one of these nodes could.
    #[serde(skip)]
    pub decisive_nodes: Option<Box<[String]>>,
    /// This repeats the workload's.
    #[serde(skip_serializing_if = "is_default")]
    pub node_capacity: Option<Load>,
    /// The most that a new pod may request and still get a node, if that is less than the advice asks.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) new_pod_room: Option<Load>,
    /// The namespace's limits for a webhook that has no watches, with each quota's room cut to one new pod's share.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) limits: NamespaceLimits,
    /// What a resize in place may take of each quota.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) quota_shares: Vec<QuotaShare>,
    #[serde(skip_serializing_if = "is_default")]
    pub harmed_elsewhere: Vec<HarmElsewhere>,
    /// Some CPU request would change if the workload's HPAs had `averageValue` targets, and the agent may give them those.
    #[serde(skip_serializing_if = "is_default")]
    pub is_worth_adjusting: bool,
}

/// A policy has had to roll back the same workload in another cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HarmElsewhere {
    /// The policy's kind.
    pub kind: String,
    /// The policy's `namespace/name`.
    pub policy: String,
    pub cluster: String,
}

impl fmt::Display for HarmElsewhere {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "nothing is lowered, since a lower size was rolled back in cluster {}", self.cluster)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ContainerAdvice {
    pub name: String,
    pub steady: Amounts,
    pub tracking: Amounts,
    /// What each profile would advise, where a quota has cut it short. Pods are sized towards this, because a quota's
    /// room comes and goes, and must not lower a pod that was raised while there was some.
    #[serde(skip_serializing_if = "is_default")]
    pub steady_beyond_quota: Amounts,
    #[serde(skip_serializing_if = "is_default")]
    pub tracking_beyond_quota: Amounts,
    /// The usage that the agent reports at once. No bound applies to these, since they are the recommender's own.
    #[serde(skip_serializing_if = "is_default")]
    pub raise_levels: RaiseLevels,
    /// The CPU that the container needs to start, with headroom. It is `None` if no start has been seen.
    #[serde(skip_serializing_if = "is_default")]
    pub startup_cpu: Option<Quantity>,
    /// After an OOM kill, this is the least that the memory limit should be.
    pub memory_limit: Option<Quantity>,
    /// The steady advice for memory before any bound, so that a cap on requests cannot pull a limit under the usage.
    pub worst_day: Option<Quantity>,
    pub is_confident: bool,
    /// The history is as long as the policy asks, and not out of date.
    pub may_lower: bool,
    /// Too little of the history has CPU readings.
    #[serde(skip_serializing_if = "is_default")]
    pub lacks_cpu_history: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub has_only_zero_cpu: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub is_throttled: bool,
    pub age: Age,
    /// What has bounded each resource, in the profile that is in force.
    pub bounds: BTreeMap<ResourceName, String>,
    /// This and `proven` repeat what the agent reported, because a standby agent's webhook has no watches of its own.
    pub held: BTreeMap<ResourceName, String>,
    pub proven: Amounts,
    /// This and `least_cpu_limit` are as in [`super::Reserved`].
    #[serde(skip_serializing_if = "is_default")]
    pub awaits_autoscaler: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub least_cpu_limit: u64,
    /// Further notes, which no decision reads.
    #[serde(skip_serializing_if = "is_default")]
    pub remarks: Vec<String>,
    #[serde(skip)]
    pub(super) forecast: Option<Box<Forecast>>,
}

impl ContainerAdvice {
    pub fn requests(&self, profile: Profile) -> &Amounts {
        match profile {
            Profile::Steady => &self.steady,
            Profile::Tracking => &self.tracking,
        }
    }

    /// The request towards which a pod is sized.
    pub(super) fn need(&self, profile: Profile, resource: ResourceName) -> Option<u64> {
        let beyond_quota = match profile {
            Profile::Steady => &self.steady_beyond_quota,
            Profile::Tracking => &self.tracking_beyond_quota,
        };
        beyond_quota.amount(resource).or(self.requests(profile).amount(resource))
    }

    /// The request towards which a new pod is sized if it will be resized in place. The steady profile is slow to rise,
    /// and with it alone a starved pod's successor would be no larger.
    pub(super) fn need_at_start(&self, resource: ResourceName) -> Option<u64> {
        self.need(Profile::Steady, resource).max(self.need(Profile::Tracking, resource))
    }

    /// Lowers the advised request to what a quota allows, and returns whether it was higher.
    pub(super) fn cut_to_quota(&mut self, profile: Profile, resource: ResourceName, allowed: u64) -> bool {
        let (requests, beyond_quota) = match profile {
            Profile::Steady => (&mut self.steady, &mut self.steady_beyond_quota),
            Profile::Tracking => (&mut self.tracking, &mut self.tracking_beyond_quota),
        };
        let Some(advised) = requests.amount(resource).filter(|advised| *advised > allowed) else { return false };
        beyond_quota.set(resource, advised);
        requests.set(resource, allowed);
        true
    }

    /// Whether an OOM kill calls for more memory than a container with these resources has.
    pub(super) fn awaits_raise_after_kill(&self, resources: &Resources) -> bool {
        let memory = ResourceName::Memory;
        let present = resources.limits.amount(memory).or(resources.requests.amount(memory)).unwrap_or(0);
        self.memory_limit.as_ref().is_some_and(|floor| floor.units() > present)
    }

    pub(super) fn has_history_to_lower(&self, resource: ResourceName) -> bool {
        self.may_lower && (resource == ResourceName::Memory || !self.lacks_cpu_history)
    }

    pub fn confidence(&self) -> &'static str {
        if self.is_confident { "high" } else { "low" }
    }

    pub fn notes(&self) -> Vec<String> {
        self.notes_with(holds::describe(&self.held))
    }

    pub(super) fn notes_with(&self, on_holds: Vec<String>) -> Vec<String> {
        let mut notes: Vec<_> = self.bounds.iter().map(|(resource, bound)| format!("{resource}: {bound}")).collect();
        notes.extend(on_holds);
        if self.age == Age::OverADay {
            notes.push(OUT_OF_DATE.into());
        }
        if self.has_only_zero_cpu {
            notes.push(ONLY_ZERO_CPU.into());
        }
        if self.is_throttled {
            notes.push(THROTTLED.into());
        }
        notes.extend_from_slice(&self.remarks);
        notes
    }

    fn as_recommendation(&self, profile: Profile) -> ContainerRecommendation {
        ContainerRecommendation {
            name: self.name.clone(),
            recommended: self.requests(profile).clone(),
            steady: self.steady.clone(),
            memory_limit: self.memory_limit.clone(),
            confidence: self.confidence().into(),
            notes: self.notes(),
        }
    }
}

impl Advice {
    pub fn profile(&self) -> Profile {
        Brief::profile(self.brief.as_ref())
    }

    pub fn fit(&self, profile: Profile) -> &Fit {
        match profile {
            Profile::Steady => &self.steady_fit,
            Profile::Tracking => &self.tracking_fit,
        }
    }

    pub fn harm_elsewhere(&self, policy: &PolicyKey) -> Option<&HarmElsewhere> {
        self.harmed_elsewhere.iter().find(|harm| harm.kind == policy.kind.as_str() && harm.policy == policy.path())
    }

    /// Harm in another cluster under the policy that this advice was made for.
    pub(super) fn harm_under_own_policy(&self) -> Option<&HarmElsewhere> {
        let brief = self.brief.as_ref()?;
        let kind = Kind::RightsizingPolicy.as_str();
        self.harmed_elsewhere.iter().find(|harm| harm.kind == kind && harm.policy == brief.policy)
    }

    /// The advice as it will be once the workload's HPAs have `averageValue` targets.
    pub fn after_adjusting(&self) -> Self {
        let mut advice = self.clone();
        for container in advice.containers.iter_mut().filter(|container| container.awaits_autoscaler) {
            container.held.remove(&ResourceName::Cpu);
        }
        advice
    }

    pub fn of_container(&self, name: &str) -> Option<&ContainerAdvice> {
        self.containers.iter().find(|container| container.name == name)
    }

    /// Returns the status of the workload's recommendation resource.
    ///
    /// Nothing in the status changes unless the advice does, so a settled cluster sees no writes.
    pub fn as_resource(&self, workload: &str) -> RecommendationStatus {
        let profile = self.profile();
        let fit = self.fit(profile);
        RecommendationStatus {
            workload: workload.into(),
            policy: self.brief.as_ref().map(|brief| brief.policy.clone()).unwrap_or_default(),
            profile: profile.to_string(),
            fit: fit.as_str().into(),
            node: fit.node().into(),
            containers: self.containers.iter().map(|container| container.as_recommendation(profile)).collect(),
        }
    }
}
