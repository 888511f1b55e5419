//! The requests and limits of all of a pod's containers, and how two such sizes compare.
//!
//! A missing request counts as zero, and a missing limit as boundless.

use shipshape_crds::pod_resources::{Amounts, ResourceName, Resources};

use super::{ByContainer, Container, Pod, Role, Wanted};

pub type Sizes = ByContainer<Resources>;

fn request(resources: &Resources, resource: ResourceName) -> u64 {
    resources.requests.amount(resource).unwrap_or(0)
}

fn limit(resources: &Resources, resource: ResourceName) -> u64 {
    resources.limits.amount(resource).filter(|limit| *limit > 0).unwrap_or(u64::MAX)
}

fn combine(ours: &Resources, theirs: &Resources, pick: fn(u64, u64) -> u64) -> Resources {
    let picked_request = |resource| pick(request(ours, resource), request(theirs, resource));
    let picked_limit = |resource| pick(limit(ours, resource), limit(theirs, resource));
    Resources {
        requests: Amounts::from_fn(|resource| Some(picked_request(resource)).filter(|amount| *amount > 0)),
        limits: Amounts::from_fn(|resource| Some(picked_limit(resource)).filter(|amount| *amount < u64::MAX)),
    }
}

impl Sizes {
    /// Whether some request or limit is lower than in `other`. Only the containers that both have count.
    pub fn is_below(&self, other: &Self) -> bool {
        self.iter().any(|(name, ours)| {
            let Some(theirs) = other.get(name) else { return false };
            let is_lower = |resource| {
                request(ours, resource) < request(theirs, resource) || limit(ours, resource) < limit(theirs, resource)
            };
            ResourceName::ALL.into_iter().any(is_lower)
        })
    }

    pub fn has_lower_cpu_limit(&self, container: &str, other: &Self) -> bool {
        let both = self.get(container).zip(other.get(container));
        both.is_some_and(|(ours, theirs)| limit(ours, ResourceName::Cpu) < limit(theirs, ResourceName::Cpu))
    }

    /// These containers, each value being the higher of its own and that in `other`.
    pub fn at_least(&self, other: &Self) -> Self {
        self.combined(other, u64::max)
    }

    /// These containers, each value being the lower of its own and that in `other`.
    pub fn at_most(&self, other: &Self) -> Self {
        self.combined(other, u64::min)
    }

    fn combined(&self, other: &Self, pick: fn(u64, u64) -> u64) -> Self {
        let combined = |ours, name: &str| combine(ours, other.get(name).unwrap_or(ours), pick);
        self.iter().map(|(name, ours)| (name.clone(), combined(ours, name))).collect()
    }
}

impl Pod {
    /// What the spec gives the containers that keep running.
    pub fn sizes(&self) -> Sizes {
        self.lasting_containers().map(|container| (container.name.clone(), container.resources_or_default())).collect()
    }

    /// What those containers had before any policy lowered them.
    pub fn original_sizes(&self) -> Sizes {
        let original = |container: &Container| {
            let remembered = self.lowered.as_ref().and_then(|lowered| lowered.original.get(&container.name));
            remembered.or(self.original_of(container)).cloned().unwrap_or_default()
        };
        self.lasting_containers().map(|container| (container.name.clone(), original(container))).collect()
    }

    /// The pod with its original sizes, as its workload would create it again.
    pub fn as_written(&self) -> Self {
        let original = self.original_sizes();
        let load = Wanted::from(&original).load(self);
        let mut pod = Self { load, original: None, lowered: None, ..self.clone() };
        for container in &mut pod.containers {
            if let Some(resources) = original.get(&container.name) {
                container.resources = Some(resources.clone());
            }
        }
        pod
    }

    pub(crate) fn lasting_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(|container| container.role != Role::Init)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    #[test]
    fn a_limit_is_below_none_and_a_request_above_none() {
        let bounded: Sizes = yaml("app: {requests: {cpu: 1}, limits: {cpu: 2}}");
        let bare: Sizes = yaml("app: {}");
        assert!(bounded.is_below(&bare) && bare.is_below(&bounded));
        assert!(!bounded.is_below(&bounded));
        assert_eq!(bounded.at_least(&bare), yaml("app: {requests: {cpu: 1}}"));
        assert_eq!(bounded.at_most(&bare), yaml("app: {limits: {cpu: 2}}"));
    }

    #[test]
    fn a_container_that_the_other_size_lacks_is_left_as_it_is() {
        let app: Sizes = yaml("app: {requests: {cpu: 1}}");
        let proxy: Sizes = yaml("proxy: {requests: {cpu: 2}}");
        assert!(!app.is_below(&proxy));
        assert_eq!(app.at_least(&proxy), app);
    }
}
