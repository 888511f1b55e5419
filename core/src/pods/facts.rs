//! What the agent keeps of one pod: only what sizing and usage collection need.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shipshape_crds::{
    marks,
    pod_resources::{ResourceName, Resources},
};

use super::{
    Container, LabelSet, Load, Lowered, Qos, Raised, Resized, ResourceGroup, Vitals,
    load::containers_total,
    manifest,
    view::{ContainerSpec, ContainerStatus, PodSpec, PodStatus},
};
use crate::{
    annotations::{Original, opts_out},
    cleanup::{Keep, metadata::Metadata},
    object::Object,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub uid: String,
    pub resource_version: String,
    pub created: Option<Timestamp>,
    pub labels: LabelSet,
    /// The name of the pod's node. It is empty until the pod is scheduled.
    pub node: String,
    /// The scheduler's reason, if it can find no node for the pod.
    pub unschedulable: Option<Box<str>>,
    /// The pod's workload, such as `Deployment/web`. A pod that has no controller is its own workload.
    pub workload: String,
    pub has_controller: bool,
    pub finished: bool,
    pub succeeded: bool,
    pub terminating: bool,
    /// The pod is the mirror of a static pod.
    pub is_static: bool,
    /// Some container has run.
    pub started: bool,
    pub vitals: Vitals,
    /// When the pod last became ready, or last stopped being so.
    pub readiness_changed: Option<Timestamp>,
    /// How long its probes leave it to become ready.
    pub start_allowance_seconds: u64,
    pub containers: Vec<Container>,
    /// The resources that are set for the pod as a whole, in `spec.resources`.
    pub pod_resources: Option<Box<Resources>>,
    pub load: Load,
    /// The pod's limits, as a ResourceQuota counts them.
    pub limit_load: Load,
    /// The part of the load that the pod's RuntimeClass adds.
    pub overhead: Load,
    pub priority_class: Option<Box<str>>,
    pub has_active_deadline: bool,
    /// The pod has an emptyDir or an ephemeral volume.
    pub has_scratch: bool,
    pub has_finalizers: bool,
    pub safe_to_evict: bool,
    pub keep: Keep,
    /// The pod and its kubelet allow a resize in place.
    pub resizable: bool,
    pub resize: Option<Box<Resize>>,
    pub resized: Option<Box<Resized>>,
    pub lowered: Option<Box<Lowered>>,
    pub raised: Option<Box<Raised>>,
    pub refused: Option<Box<Refusal>>,
    /// Another tool that has set the pod's resources, if the pod's metadata shows one.
    pub meddler: Option<Box<str>>,
    /// The parts of the spec that say where the pod may run, as JSON.
    pub placement: Option<Box<str>>,
    pub original: Option<Box<Original>>,
    /// No advice is to be applied to the pod.
    pub opted_out: bool,
}

/// What the kubelet says of a resize that it has not finished.
#[derive(Clone, Debug, PartialEq)]
pub enum Resize {
    InProgress,
    Deferred(String),
    Infeasible(String),
    Failing { since: Timestamp, cause: String },
}

/// The annotation on a pod that could not be given a size, which stops that size from being tried again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    /// The size, as [`super::Wanted::text`] gives it.
    pub size: String,
    pub cause: String,
}

impl Pod {
    pub fn of(object: &Object) -> Self {
        let metadata = Metadata::of(object);
        let spec = PodSpec::of(object);
        let status = PodStatus::of(object);
        Self {
            uid: object.uid().into(),
            resource_version: object.resource_version().into(),
            created: object.created(),
            labels: object.labels().collect(),
            node: spec.node_name().unwrap_or_default().into(),
            unschedulable: status.unschedulable().map(|condition| condition.message().unwrap_or_default().into()),
            workload: workload(object),
            has_controller: object.controller().is_some(),
            finished: status.is_finished(),
            succeeded: status.has_succeeded(),
            terminating: object.is_terminating(),
            is_static: object.annotation("kubernetes.io/config.mirror").is_some(),
            started: status.has_started(),
            vitals: Vitals::of(object),
            readiness_changed: status.readiness_changed(),
            start_allowance_seconds: start_allowance_seconds(spec),
            containers: Container::all_of(spec, status),
            pod_resources: pod_resources(spec).map(Box::new),
            load: Load::requested_by(spec),
            limit_load: Load::limits_of(spec),
            overhead: Load::from_fn(|resource| spec.overhead().millis(resource.as_str())),
            priority_class: spec.priority_class_name().map(Into::into),
            has_active_deadline: spec.has_active_deadline(),
            has_scratch: spec.has_scratch_volume(),
            has_finalizers: metadata.finalizers().next().is_some(),
            safe_to_evict: is_safe_to_evict(metadata),
            keep: Keep::of(object),
            resizable: is_resizable(spec, status),
            resize: Resize::of(object).map(Box::new),
            resized: Resized::of(object).map(Box::new),
            lowered: Lowered::of(object).map(Box::new),
            raised: Raised::of(object).map(Box::new),
            refused: object.annotation(marks::REFUSED).and_then(|text| serde_json::from_str(text).ok()),
            meddler: other_resizer(object).map(Into::into),
            placement: manifest::placement(object).map(|placement| placement.to_string().into()),
            original: Original::of(object).map(Box::new),
            opted_out: opts_out(object),
        }
    }

    /// The pod that a workload would create from this template.
    pub fn of_template(template: &Value) -> Self {
        Self::of(&Object(manifest::with_default_requests(template.clone())))
    }

    /// The resources that the container had before any advice was applied to it.
    pub fn original_of<'a>(&'a self, container: &'a Container) -> Option<&'a Resources> {
        let remembered = self.original.as_ref().and_then(|original| original.containers.get(&container.name));
        remembered.or(container.resources.as_ref())
    }

    pub fn qos(&self) -> Qos {
        let resources: Vec<_> = self.containers.iter().map(Container::resources_or_default).collect();
        self.qos_with(&resources)
    }

    /// The pod's class if its containers had these resources. Pod-level resources decide it alone.
    pub(super) fn qos_with(&self, containers: &[Resources]) -> Qos {
        Qos::of(self.pod_resources.as_deref().map_or(containers, std::slice::from_ref))
    }

    /// Whether a policy may size the pod.
    pub fn is_live(&self) -> bool {
        !self.finished && !self.terminating && !self.is_static
    }

    /// EKS gives this label to each pod that a Fargate profile selects.
    pub(super) fn is_on_fargate(&self) -> bool {
        self.labels.contains_key("eks.amazonaws.com/fargate-profile")
    }

    pub(super) fn workload_kind(&self) -> &str {
        self.workload.split_once('/').map_or(&self.workload, |(kind, _)| kind)
    }
}

impl Resize {
    fn of(pod: &Object) -> Option<Self> {
        let condition = PodStatus::of(pod).unfinished_resize()?;
        let is_about_earlier_size = condition.observed_generation().is_some_and(|seen| seen < pod.generation());
        if is_about_earlier_size {
            return Some(Self::InProgress);
        }
        let cause = condition.message().unwrap_or_default().to_owned();
        Some(match (condition.reason(), condition.last_transition_time()) {
            (Some("Deferred"), _) => Self::Deferred(cause),
            (Some("Infeasible"), _) => Self::Infeasible(cause),
            (Some("Error"), Some(since)) => Self::Failing { since, cause },
            _ => Self::InProgress,
        })
    }
}

/// Sidecars start one after another, and then the regular containers start together.
fn start_allowance_seconds(spec: PodSpec) -> u64 {
    let of_sidecars: u64 = spec.init_containers().map(ContainerSpec::start_allowance_seconds).sum();
    of_sidecars + spec.containers().map(ContainerSpec::start_allowance_seconds).max().unwrap_or(0)
}

/// A template may have a pod-level limit with no request. Its pods then request what their containers do, or else the
/// limit.
fn pod_resources(spec: PodSpec) -> Option<Resources> {
    let mut resources = spec.pod_resources()?.parse().unwrap_or_default();
    for resource in ResourceName::ALL {
        if resources.requests.get(resource).is_none()
            && let Some(limit) = resources.limits.amount(resource)
        {
            let of_containers = Load::from_fn(|name| containers_total(spec, ResourceGroup::Requests, name.as_str()));
            let requested = of_containers.amount(resource);
            resources.requests.set(resource, if requested > 0 { requested } else { limit });
        }
    }
    Some(resources)
}

fn is_safe_to_evict(metadata: Metadata) -> bool {
    !metadata.annotations().any(|(key, value)| forbids_eviction(key, value))
}

fn forbids_eviction(key: &str, value: &str) -> bool {
    match key {
        // Karpenter also takes a duration, which ends the protection. Here it lasts as long as the pod.
        "karpenter.sh/do-not-disrupt" | "karpenter.sh/do-not-evict" => value != "false",
        // Any prefix counts, such as the cluster autoscaler's `cluster-autoscaler.kubernetes.io/`.
        _ => key.rsplit('/').next() == Some("safe-to-evict") && value == "false",
    }
}

fn is_resizable(spec: PodSpec, status: PodStatus) -> bool {
    // A kubelet that can resize reports the resources of each running container.
    let is_unreported = |container: ContainerStatus| {
        container.is_running() && container.resources().is_none_or(|resources| resources.is_null())
    };
    spec.pod_resources().is_none() && !spec.is_for_windows() && !status.regular_containers().any(is_unreported)
}

/// The last other client to resize the pod, or else the admission plugin that has annotated it.
fn other_resizer(pod: &Object) -> Option<&str> {
    let resizes = Metadata::of(pod).managed_fields().filter(|entry| entry.subresource() == Some("resize"));
    let by_others = resizes.filter(|entry| !matches!(entry.manager(), Some("shipshape" | "unknown")));
    let has_annotation = |key| pod.annotation(key).is_some();
    if let Some(latest) = by_others.max_by_key(|entry| entry.time()) {
        Some(latest.manager().unwrap_or_default())
    } else if has_annotation("vpaUpdates") || has_annotation("vpaInPlaceUpdated") {
        Some("a VerticalPodAutoscaler")
    } else if has_annotation("kubernetes.io/limit-ranger") {
        Some("a LimitRange")
    } else {
        None
    }
}

/// Names the pod's workload from the pod's own metadata, so that ReplicaSets need no watch.
fn workload(pod: &Object) -> String {
    // A static pod's mirror is controlled by its Node, which is no workload.
    let Some(controller) = pod.controller().filter(|controller| controller.kind() != "Node") else {
        return format!("Pod/{}", pod.name());
    };
    // A Deployment names each ReplicaSet after itself and the hash with which it labels the pods.
    if controller.kind() == "ReplicaSet"
        && let Some(hash) = pod.label("pod-template-hash")
        && let Some(deployment) = controller.name().strip_suffix(hash).and_then(|rest| rest.strip_suffix('-'))
    {
        return format!("Deployment/{deployment}");
    }
    format!("{}/{}", controller.kind(), controller.name())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_is_under_the_limit_that_was_granted_and_not_one_that_is_deferred() {
        for (granted, expected) in [("resources: {limits: {memory: 100}}", 100), ("", 200)] {
            let pod = format!(
                "{{spec: {{containers: [{{name: c, resources: {{limits: {{memory: 200}}}}}}]}}, status: {{containerStatuses:
                  [{{name: c, lastState: {{terminated: {{reason: OOMKilled, finishedAt: '2026-01-01T00:00:00Z'}}}}, {granted}}}]}}}}"
            );
            assert_eq!(Pod::of(&crate::yaml(&pod)).containers[0].oom_kills[0].limit_bytes, Some(expected));
        }
    }

    #[test]
    fn karpenters_annotations_forbid_an_eviction() {
        let table = [
            ("karpenter.sh/do-not-disrupt: 'true'", false),
            ("karpenter.sh/do-not-disrupt: 30m", false),
            ("karpenter.sh/do-not-evict: 'true'", false),
            ("karpenter.sh/do-not-disrupt: 'false'", true),
            ("cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'", false),
        ];
        for (annotation, expected) in table {
            let pod = Pod::of(&crate::yaml(&format!("metadata: {{annotations: {{{annotation}}}}}")));
            assert_eq!(pod.safe_to_evict, expected, "{annotation}");
        }
    }

    #[test]
    fn pod_level_resources_decide_the_qos_class() {
        let table = [
            ("{limits: {cpu: 1, memory: 1Gi}}", "{}", Qos::Guaranteed),
            ("{limits: {cpu: 1, memory: 1Gi}}", "{requests: {cpu: 100m}}", Qos::Burstable),
            (
                "{requests: {cpu: 2}}",
                "{requests: {cpu: 1, memory: 1Gi}, limits: {cpu: 1, memory: 1Gi}}",
                Qos::Burstable,
            ),
            ("{}", "{}", Qos::BestEffort),
        ];
        for (of_pod, of_container, expected) in table {
            let pod = format!("spec: {{resources: {of_pod}, containers: [{{resources: {of_container}}}]}}");
            assert_eq!(Pod::of(&crate::yaml(&pod)).qos(), expected, "{pod}");
        }
    }

    #[test]
    fn a_pod_belongs_to_its_controller() {
        let table = [
            ("{kind: ReplicaSet, name: web-5d9, controller: true}", "Deployment/web"),
            ("{kind: ReplicaSet, name: alone, controller: true}", "ReplicaSet/alone"),
            ("{kind: StatefulSet, name: db, controller: true}", "StatefulSet/db"),
            ("{kind: ConfigMap, name: not-a-controller}", "Pod/p"),
            ("{kind: Node, name: one, controller: true}", "Pod/p"),
        ];
        for (owner, expected) in table {
            let pod = format!("metadata: {{name: p, labels: {{pod-template-hash: 5d9}}, ownerReferences: [{owner}]}}");
            assert_eq!(Pod::of(&crate::yaml(&pod)).workload, expected);
        }
    }
}
