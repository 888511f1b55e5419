//! Where each sizing policy acts, and on which watches its decisions rest. The controller and the webhook share this.

use std::{sync::Arc, time::Duration};

use shipshape_core::{
    cleanup::Protections,
    object::{ObjectKey, Resource},
    pods::{self, Pod},
    reach::{self, Scope},
};
use shipshape_crds::{Kind, Spec, pod_resources::PodResourceSpec, rightsizing::RightsizingSpec};

use super::{error::SizingError, trials::budget_kind};
use crate::{
    advice_cache::AdviceCache,
    cluster::{Api, Inputs, Owners},
    config::Config,
    metrics::Metrics,
    policy::Policy,
    throttling_cache::ThrottlingCache,
};

/// The API groups of the workloads and autoscalers that decide whether advice applies.
const WORKLOAD_GROUPS: [&str; 4] = ["apps", "batch", "autoscaling", "autoscaling.k8s.io"];

/// What sizing pods needs of the agent, in the controller and in the webhook.
#[derive(Clone)]
pub struct Context {
    pub advice: Arc<AdviceCache>,
    pub api: Api,
    pub config: Arc<Config>,
    pub metrics: Arc<Metrics>,
    pub owners: Arc<Owners>,
    pub protections: Arc<Protections>,
    pub throttling: Arc<ThrottlingCache>,
}

/// A PodResourcePolicy that changes pods: it is no dry run, and it may act in its namespace.
pub struct FixedSizePolicy<'a> {
    pub policy: &'a Arc<Policy>,
    pub spec: &'a PodResourceSpec,
    pub namespace: &'a str,
}

/// A RightsizingPolicy with its spec.
#[derive(Clone, Copy)]
pub struct AdvicePolicy<'a> {
    pub policy: &'a Arc<Policy>,
    pub spec: &'a RightsizingSpec,
}

/// The RightsizingPolicies among `running`, the oldest first.
pub fn advice_policies(running: &[Arc<Policy>]) -> impl Iterator<Item = AdvicePolicy<'_>> {
    running.iter().filter_map(|policy| match &policy.spec {
        Spec::Rightsizing(spec) => Some(AdvicePolicy { policy, spec }),
        _ => None,
    })
}

pub fn sizes_pods(policy: &Policy) -> bool {
    matches!(policy.spec, Spec::PodResources(_) | Spec::Rightsizing(_))
}

pub fn follows_advice(policy: &Policy) -> bool {
    matches!(policy.spec, Spec::Rightsizing(_))
}

pub fn resizes_by_advice(policy: &Policy) -> bool {
    matches!(&policy.spec, Spec::Rightsizing(spec) if spec.resizes())
}

pub fn is_dry_run(policy: &Policy) -> bool {
    matches!(&policy.spec, Spec::PodResources(spec) if spec.dry_run)
}

pub fn reverts(policy: &Policy) -> bool {
    matches!(&policy.spec, Spec::Rightsizing(spec) if spec.revert)
}

/// Whether the policy does more than to advise or to report.
pub fn changes_pods(policy: &Policy) -> bool {
    match &policy.spec {
        Spec::PodResources(spec) => !spec.dry_run,
        Spec::Rightsizing(spec) => spec.acts(),
        _ => false,
    }
}

pub fn trial_period(policy: &Policy) -> Duration {
    match &policy.spec {
        Spec::PodResources(spec) => spec.trial_period(),
        Spec::Rightsizing(spec) => spec.trial_period(),
        _ => Duration::ZERO,
    }
}

impl Context {
    /// The pod's namespace, with the `Kind/name` of its workload. It is `None` until the pod's owner has been looked up.
    pub fn workload_key(&self, key: &ObjectKey, pod: &Pod) -> Option<ObjectKey> {
        let name = self.owners.workload(&key.namespace, pod)?;
        Some(ObjectKey { namespace: key.namespace.clone(), name: name.into() })
    }

    /// Another cluster in which this policy has harmed the workload, as the hub last said.
    pub fn harmed_cluster(&self, policy: &Policy, workload: &ObjectKey) -> Option<String> {
        let advice = self.advice.latest(workload).filter(|_| !policy.is_local())?;
        advice.harm_elsewhere(&policy.key).map(|harm| harm.cluster.clone())
    }

    /// Whether a policy of either kind may act in a namespace.
    pub(super) fn reaches(&self, policy: &Policy, namespace: &str) -> bool {
        match &policy.spec {
            Spec::PodResources(spec) => self.fixed_size_namespace(policy, spec).is_ok_and(|own| own == namespace),
            Spec::Rightsizing(spec) => self.advice_reaches(policy, spec, namespace),
            _ => false,
        }
    }

    /// Where a policy changes running pods, if it does.
    pub(super) fn resizing_scope(&self, policy: &Policy) -> Option<Scope> {
        match &policy.spec {
            Spec::PodResources(spec) if !spec.dry_run => {
                self.fixed_size_namespace(policy, spec).ok().map(|namespace| Scope::Namespace(namespace.into()))
            }
            Spec::Rightsizing(spec) if spec.resizes() => self.advice_scope(policy, spec).ok(),
            _ => None,
        }
    }

    /// The namespace in which a PodResourcePolicy acts.
    pub(super) fn fixed_size_namespace<'a>(
        &self,
        policy: &'a Policy,
        spec: &'a PodResourceSpec,
    ) -> Result<&'a str, SizingError> {
        let namespace = spec.target_pods.namespace.as_deref().unwrap_or(&policy.key.namespace);
        reach::scope(&policy.key, policy.trusted, &Resource::pods(), Some(namespace))?;
        self.protections.check_namespace(namespace)?;
        Ok(namespace)
    }

    /// Where a RightsizingPolicy acts.
    pub fn advice_scope(&self, policy: &Policy, spec: &RightsizingSpec) -> Result<Scope, SizingError> {
        let scope = reach::scope(&policy.key, policy.trusted, &Resource::pods(), spec.target_workloads.reach())?;
        if let Scope::Namespace(namespace) = &scope {
            self.protections.check_namespace(namespace)?;
        }
        Ok(scope)
    }

    /// Whether a RightsizingPolicy may act in a namespace.
    pub fn advice_reaches(&self, policy: &Policy, spec: &RightsizingSpec, namespace: &str) -> bool {
        self.advice_scope(policy, spec).is_ok_and(|scope| scope.contains(namespace))
            && self.protections.check_namespace(namespace).is_ok()
    }

    /// The PodResourcePolicies among `running` that change pods, the oldest first.
    pub fn fixed_size_policies<'a>(&self, running: &'a [Arc<Policy>]) -> impl Iterator<Item = FixedSizePolicy<'a>> {
        running.iter().filter_map(|policy| match &policy.spec {
            Spec::PodResources(spec) if !spec.dry_run => {
                let namespace = self.fixed_size_namespace(policy, spec).ok()?;
                Some(FixedSizePolicy { policy, spec, namespace })
            }
            _ => None,
        })
    }

    /// The PodResourcePolicy that sizes a pod, which is the oldest that selects it.
    pub fn fixed_size_policy_of<'a>(
        &self,
        running: &'a [Arc<Policy>],
        key: &ObjectKey,
        pod: &Pod,
    ) -> Option<FixedSizePolicy<'a>> {
        self.fixed_size_policies(running)
            .find(|fixed| *fixed.namespace == *key.namespace && pods::selects(&fixed.spec.target_pods, &key.name, pod))
    }

    /// The watches on which a policy's changes to running pods rest. Those of a RightsizingPolicy include the
    /// PodResourcePolicies, because it gives way to them.
    pub(super) fn resize_inputs(&self, policy: &Policy) -> Inputs {
        let mut kinds = vec![Resource::pods(), Resource::nodes(), budget_kind(), Kind::PodResourcePolicy.into()];
        let follows_advice = follows_advice(policy);
        if follows_advice {
            kinds.extend([Kind::RightsizingPolicy.into(), Resource::namespaces(), Resource::crds()]);
            kinds.push(Resource::new("v1", "LimitRange", "limitranges", true));
            kinds.push(Resource::new("v1", "ResourceQuota", "resourcequotas", true));
        }
        self.api.inputs(|kind| kinds.contains(kind) || (follows_advice && WORKLOAD_GROUPS.contains(&kind.group())))
    }

    /// The watches on which the size of a new pod rests.
    pub fn admission_inputs(&self, policy: &Policy) -> Inputs {
        let kinds = [Resource::nodes(), Kind::PodResourcePolicy.into(), policy.key.kind.into()];
        self.api.inputs(|kind| kinds.contains(kind))
    }
}
