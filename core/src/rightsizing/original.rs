//! What a pod remembers of its earlier sizes, so that neither a revert nor `maxDecrease` needs the hub.

use std::collections::BTreeMap;

use jiff::Timestamp;
use shipshape_crds::{
    pod_resources::{Amounts, Resources},
    rightsizing::RightsizingSpec,
};

use crate::{
    annotations::{Original, StepDown},
    pods::{Change, Container, Pod, Wanted},
};

/// Returns the pod's latest decrease, unless the policy's interval between decreases has passed since.
fn step_under_way<'a>(pod: &'a Pod, spec: &RightsizingSpec, now: Timestamp) -> Option<&'a StepDown> {
    let step = pod.original.as_ref()?.step.as_ref()?;
    let age_seconds = now.duration_since(step.since).as_secs();
    (age_seconds < spec.decrease_interval().as_secs() as i64).then_some(step)
}

impl Original {
    /// Returns the requests from which the container's next step down is measured.
    ///
    /// `proven` is what the workload's other pods have shown to be enough.
    pub fn step_from(
        pod: &Pod,
        container: &Container,
        proven: &Amounts,
        spec: &RightsizingSpec,
        now: Timestamp,
    ) -> Amounts {
        let step_start = step_under_way(pod, spec, now).and_then(|step| step.from.get(&container.name));
        Amounts::from_fn(|resource| {
            let current = container.resources.as_ref()?.requests.amount(resource)?;
            let earlier = step_start.and_then(|requests| requests.amount(resource)).unwrap_or(0);
            let enough = proven.amount(resource).unwrap_or(u64::MAX);
            Some(current.max(earlier).min(enough))
        })
    }

    /// Returns what the pod must remember before these changes are made.
    pub fn before(
        pod: &Pod,
        changes: &[Change],
        proven: impl Fn(&str) -> Amounts,
        spec: &RightsizingSpec,
        now: Timestamp,
    ) -> Self {
        let mut original = pod.original.as_deref().cloned().unwrap_or_else(Self::empty);
        let mut containers = BTreeMap::from(original.containers);
        for container in &pod.containers {
            if changes.iter().any(|change| change.container == container.name) {
                let resources = container.resources.clone().unwrap_or_default();
                containers.entry(container.name.clone()).or_insert(resources);
            }
        }
        original.containers = containers.into();

        let lowers_a_request = changes.iter().any(|change| change.is_request() && !change.raises());
        if lowers_a_request {
            let since = step_under_way(pod, spec, now).map_or(now, |step| step.since);
            let from = pod.containers.iter().map(|container| {
                let requests = Self::step_from(pod, container, &proven(&container.name), spec, now);
                (container.name.clone(), requests)
            });
            original.step = Some(StepDown { since, from: from.collect() });
        }
        original
    }

    /// Returns the size that reverts the pod. A request cannot be removed from a pod, so one that was added goes to 0.
    pub fn wanted(&self, pod: &Pod) -> Wanted {
        let mut containers = vec![];
        for container in &pod.containers {
            let Some(original) = self.containers.get(&container.name) else { continue };
            let Some(current) = &container.resources else { continue };
            let zeros = Amounts::from_fn(|resource| current.requests.get(resource).map(|_| 0));
            let reverted = Resources { requests: original.requests.over(&zeros), limits: original.limits.clone() };
            containers.push((container.name.clone(), reverted));
        }
        Wanted::exactly(containers)
    }
}
