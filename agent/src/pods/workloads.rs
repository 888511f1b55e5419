//! The cluster's workloads, autoscalers, LimitRanges and quotas, and which RightsizingPolicy governs each workload.

mod ancestors;
mod capacities;
mod describe;
mod reservations;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ancestors::{Ancestors, Reference};
use capacities::Capacities;
use compact_str::CompactString;
use jiff::Timestamp;
use parking_lot::Mutex;
use shipshape_core::{
    grouping,
    object::{Object, ObjectKey, Resource},
    pods::{LabelSet, Pod},
    reach::Scope,
    rightsizing::{Autoscalers, Hold, LimitRange, NamespaceLimits, Quota, Scale, Scaler, opts_out},
};
use shipshape_crds::{marks, selector::Labels};
use tokio::sync::watch;

use super::{
    error::{NotReady, SizingError},
    reach::{AdvicePolicy, Context, advice_policies},
};
use crate::{
    cluster::{Cache, IndexedCache, Watches},
    executor::hpa_kind,
    policy::Policy,
};

const VPA_CRD_SELECTOR: &str = "metadata.name=verticalpodautoscalers.autoscaling.k8s.io";

/// An autoscaler of one of these kinds has its pods right beneath it, with no custom resource in between.
const POD_CONTROLLERS: [&str; 6] = ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "CronJob", "Job"];

/// The kinds whose own labels and annotations are watched. A workload of any other kind is known by its pods alone.
fn workload_kinds() -> [Resource; 5] {
    [
        Resource::new("apps/v1", "Deployment", "deployments", true),
        Resource::new("apps/v1", "StatefulSet", "statefulsets", true),
        Resource::new("apps/v1", "DaemonSet", "daemonsets", true),
        Resource::new("batch/v1", "CronJob", "cronjobs", true),
        Resource::new("batch/v1", "Job", "jobs", true),
    ]
}

fn vpa_kind() -> Resource {
    Resource::new("autoscaling.k8s.io/v1", "VerticalPodAutoscaler", "verticalpodautoscalers", true)
}

fn limit_range_kind() -> Resource {
    Resource::new("v1", "LimitRange", "limitranges", true)
}

fn quota_kind() -> Resource {
    Resource::new("v1", "ResourceQuota", "resourcequotas", true)
}

/// What the agent keeps of a workload or a namespace.
#[derive(PartialEq)]
struct Outline {
    created: Option<Timestamp>,
    labels: LabelSet,
    opted_out: bool,
    owners: Vec<Reference>,
    scale: Scale,
    /// The pod template, which stands in while the workload has no pod.
    template: Option<Box<Pod>>,
}

impl Outline {
    fn of(object: &Object) -> Self {
        Self {
            created: object.created(),
            labels: object.labels().collect(),
            opted_out: opts_out(object),
            owners: Reference::owners_of(object),
            scale: Scale::of(object),
            template: pod_template(object).map(Box::new),
        }
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key)
    }
}

/// A Job's template is left out, because a Job that has no pod will have no more.
fn pod_template(Object(workload): &Object) -> Option<Pod> {
    if workload["kind"] == "Job" {
        return None;
    }
    let of_cron_job = workload.pointer("/spec/jobTemplate/spec/template");
    of_cron_job.or(workload.pointer("/spec/template")).map(Pod::of_template)
}

/// The outlines of a workload and of its namespace, as far as they are known.
#[derive(Clone, Copy)]
struct Outlines<'a> {
    namespace: Option<&'a Outline>,
    workload: Option<&'a Outline>,
}

struct WatchedKind {
    kind: String,
    cache: Cache<Outline>,
}

pub struct Workloads {
    context: Context,
    watches: Arc<Watches>,
    changed: watch::Sender<()>,
    kinds: [WatchedKind; 5],
    namespaces: Cache<Outline>,
    limit_ranges: Cache<LimitRange>,
    quotas: Cache<Quota>,
    ancestors: Ancestors,
    capacities: Mutex<Capacities>,
    hpas: IndexedCache<Scaler>,
    vpa_crd: Cache<()>,
    /// VerticalPodAutoscalers are watched only where their CRD is installed.
    vpas: Mutex<Option<IndexedCache<Scaler>>>,
}

/// Which RightsizingPolicy governs a pod, and what keeps it from changing the pod.
pub struct Ruling<'a> {
    pub governing: Option<AdvicePolicy<'a>>,
    pub holds: Vec<Hold>,
    pub autoscalers: Autoscalers,
    /// A PodResourcePolicy sizes the pod. That is among the holds too.
    pub has_fixed_size: bool,
    /// A VerticalPodAutoscaler sizes the pod. That is among the holds too.
    pub has_active_vpa: bool,
}

struct Scalers {
    found: Vec<Scaler>,
    /// There may be more, which target owners that have yet to be read.
    is_partial: bool,
}

impl Workloads {
    pub fn new(context: Context, watches: Arc<Watches>, changed: watch::Sender<()>) -> Self {
        let watch_outlines = |resource: &Resource| Cache::new(&watches, resource, Outline::of, changed.clone());
        let kinds =
            workload_kinds().map(|resource| WatchedKind { cache: watch_outlines(&resource), kind: resource.kind });
        let namespaces = watch_outlines(&Resource::namespaces());
        let limit_ranges = Cache::new(&watches, &limit_range_kind(), LimitRange::of, changed.clone());
        let quotas = Cache::new(&watches, &quota_kind(), Quota::of, changed.clone());
        let ancestors = Ancestors::new(context.api.clone(), changed.clone());
        let hpas = IndexedCache::new(&watches, &hpa_kind(), Scaler::horizontal, scaler_term, changed.clone());
        let vpa_crd_watches = Watches::narrowed(context.api.clone(), VPA_CRD_SELECTOR);
        let vpa_crd = Cache::new(&vpa_crd_watches, &Resource::crds(), |_| (), changed.clone());
        Self {
            context,
            watches,
            changed,
            kinds,
            namespaces,
            limit_ranges,
            quotas,
            ancestors,
            capacities: Mutex::default(),
            hpas,
            vpa_crd,
            vpas: Mutex::default(),
        }
    }

    /// Checks that every watch is current. It also starts or stops the watch of VerticalPodAutoscalers.
    pub fn check(&self) -> Result<(), NotReady> {
        let mut vpas = self.vpas.lock();
        let vpa_crd = self.vpa_crd.read();
        let mut checks = vec![vpa_crd.check_current("CustomResourceDefinitions")];
        let is_installed = !vpa_crd.objects.is_empty();
        drop(vpa_crd);
        if is_installed != vpas.is_some() {
            *vpas = is_installed.then(|| {
                IndexedCache::new(&self.watches, &vpa_kind(), Scaler::vertical, scaler_term, self.changed.clone())
            });
        }
        checks.push(self.namespaces.read().check_current("Namespaces"));
        checks.push(self.limit_ranges.read().check_current("LimitRanges"));
        checks.push(self.quotas.read().check_current("ResourceQuotas"));
        checks.push(self.hpas.read().check_current("HorizontalPodAutoscalers"));
        for WatchedKind { kind, cache } in &self.kinds {
            checks.push(cache.read().check_current(format_args!("{kind}s")));
        }
        if let Some(vpas) = &*vpas {
            checks.push(vpas.read().check_current("VerticalPodAutoscalers"));
        }
        combine_checks(checks)
    }

    /// What the namespace's LimitRanges and ResourceQuotas allow this pod.
    pub fn namespace_limits(&self, namespace: &str, pod: &Pod) -> NamespaceLimits {
        let all_ranges = self.limit_ranges.read();
        let all_quotas = self.quotas.read();
        let ranges: Vec<&LimitRange> = all_ranges.in_namespace(namespace).map(|(_, range)| range).collect();
        let quotas: Vec<&Quota> = all_quotas.in_namespace(namespace).map(|(_, quota)| quota).collect();
        NamespaceLimits::of(&ranges, &quotas, pod)
    }

    /// The workloads that have a pod template. The name in each key is `Kind/name`.
    pub fn with_template(&self, scope: &Scope) -> Vec<ObjectKey> {
        let mut workloads = vec![];
        for WatchedKind { kind, cache } in &self.kinds {
            for (key, outline) in &cache.read().objects {
                if outline.template.is_some() && scope.contains(&key.namespace) {
                    let name = format!("{kind}/{}", key.name);
                    workloads.push(ObjectKey { namespace: key.namespace.clone(), name: name.into() });
                }
            }
        }
        workloads
    }

    /// The pod that the workload would create.
    pub fn template(&self, workload: &ObjectKey) -> Option<Pod> {
        self.with_outlines(&workload.namespace, &workload.name, |outlines| {
            let template = outlines.workload?.template.as_deref()?;
            Some(Pod { workload: workload.name.to_string(), ..template.clone() })
        })
    }

    fn with_outlines<T>(&self, namespace: &str, workload: &str, read: impl FnOnce(Outlines) -> T) -> T {
        let (kind, name) = workload.split_once('/').unwrap_or_default();
        let namespace_key = ObjectKey { namespace: "".into(), name: namespace.into() };
        let workload_key = ObjectKey { namespace: namespace.into(), name: name.into() };
        let namespaces = self.namespaces.read();
        let workloads = self.kinds.iter().find(|watched| watched.kind == kind).map(|watched| watched.cache.read());
        read(Outlines {
            namespace: namespaces.objects.get(&namespace_key),
            workload: workloads.as_ref().and_then(|workloads| workloads.objects.get(&workload_key)),
        })
    }

    fn created(&self, workload: &ObjectKey) -> Option<Timestamp> {
        self.with_outlines(&workload.namespace, &workload.name, |outlines| outlines.workload?.created)
    }

    /// The labels of a workload, its pod and its namespace. If they disagree, the workload wins, then the pod.
    fn labels(&self, workload: &ObjectKey, pod: &Pod) -> Labels {
        self.with_outlines(&workload.namespace, &workload.name, |outlines| {
            let layers = [
                outlines.workload.map(|workload| &workload.labels),
                Some(&pod.labels),
                outlines.namespace.map(|namespace| &namespace.labels),
            ];
            grouping::merge(layers.into_iter().flatten().flat_map(LabelSet::iter))
        })
    }

    /// The workload's own scale, with as many replicas as a HorizontalPodAutoscaler may give it.
    fn scale(&self, workload: &ObjectKey) -> Scale {
        let own = self.with_outlines(&workload.namespace, &workload.name, |outlines| {
            outlines.workload.map(|workload| workload.scale).unwrap_or_default()
        });
        self.hpas.search(&workload.namespace, std::iter::once(target_term(&workload.name)), |hpas| {
            let targeting = hpas.into_iter().filter(|hpa| hpa.targets(&workload.name));
            targeting.filter_map(|hpa| hpa.max_replicas).fold(own, Scale::at_least)
        })
    }

    /// Whether the workload's pod template is known, and has no container of this name.
    fn template_lacks(&self, workload: &ObjectKey, container_name: &str) -> bool {
        self.with_outlines(&workload.namespace, &workload.name, |outlines| {
            let template = outlines.workload.and_then(|workload| workload.template.as_ref());
            template.is_some_and(|pod| pod.containers.iter().all(|container| container.name != container_name))
        })
    }

    pub fn selects(&self, candidate: AdvicePolicy, namespace: &str, workload: &str, pod: &Pod) -> bool {
        let target = &candidate.spec.target_workloads;
        let has_labels = |outlines: Outlines| {
            let Some(namespace) = outlines.namespace else { return false };
            let workload_label = |key: &str| {
                let own = outlines.workload.and_then(|workload| workload.label(key));
                own.or(pod.labels.get(key))
            };
            target.namespace_selector.as_ref().is_none_or(|selector| selector.selects(|key| namespace.label(key)))
                && target.label_selector.iter().all(|selector| selector.selects(workload_label))
        };
        target.is_named(workload)
            && self.context.advice_reaches(candidate.policy, candidate.spec, namespace)
            && self.with_outlines(namespace, workload, has_labels)
    }

    /// Of the policies that select the pod, one that reverts comes first, then one that acts, then the oldest.
    pub fn ruling<'a>(&self, running: &'a [Arc<Policy>], key: &ObjectKey, workload: &str, pod: &Pod) -> Ruling<'a> {
        let governing = advice_policies(running)
            .filter(|candidate| self.selects(*candidate, &key.namespace, workload, pod))
            .min_by_key(|candidate| (!candidate.spec.revert, !candidate.spec.acts()));
        let mut holds = vec![];
        let fixed_size = self.context.fixed_size_policy_of(running, key, pod);
        if let Some(fixed_size) = &fixed_size {
            holds.push(Hold::everything(format!("{} sizes it", fixed_size.policy.key)));
        }
        if pod.opted_out || self.is_opted_out(&key.namespace, workload) {
            holds.push(Hold::everything(format!("the annotation {} opts it out", marks::RIGHTSIZING)));
        }
        let Scalers { found, is_partial } = self.scalers(key, workload, pod);
        let autoscalers = Autoscalers::of(workload, &found);
        let has_active_vpa = found.iter().any(|scaler| scaler.horizontal.is_none() && !scaler.holds.is_empty());
        holds.extend(found.into_iter().flat_map(|scaler| scaler.holds));
        if is_partial {
            holds.push(Hold::everything("an autoscaler may target one of its owners, which have yet to be read"));
        }
        Ruling { governing, holds, autoscalers, has_fixed_size: fixed_size.is_some(), has_active_vpa }
    }

    /// Whether the namespace has a HorizontalPodAutoscaler.
    pub fn has_autoscaler_in(&self, namespace: &str) -> bool {
        self.hpas.read().in_namespace(namespace).next().is_some()
    }

    /// The autoscalers that target the pod's workload, the pod's own controller, or an owner of the workload.
    fn scalers(&self, key: &ObjectKey, workload: &str, pod: &Pod) -> Scalers {
        let owners = self.with_outlines(&key.namespace, workload, |outlines| {
            outlines.workload.map(|workload| workload.owners.clone())
        });
        let mut lineage = vec![workload.to_owned(), pod.workload.clone()];
        lineage.extend(replica_set_of(pod));
        lineage.extend(owners.iter().flatten().map(Reference::to_string));

        let mut found = vec![];
        let mut further_up = vec![];
        for cache in self.vpas.lock().iter().chain([&self.hpas]) {
            cache.search(&key.namespace, lineage.iter().map(|object| target_term(object)), |scalers| {
                for scaler in scalers {
                    if lineage.iter().any(|object| scaler.targets(object)) {
                        found.push(scaler.clone());
                    } else if scaler.bears_on_sizes() && may_target_ancestor(scaler, &lineage) {
                        further_up.push(scaler.clone());
                    }
                }
            });
        }
        if further_up.is_empty() {
            return Scalers { found, is_partial: false };
        }

        let start = match owners {
            Some(owners) => owners,
            // Only the pod's own metadata has the API version of a workload that is not watched.
            None if pod.has_controller => vec![Reference::pod(&key.name)],
            None => vec![],
        };
        let workload_key = ObjectKey { namespace: key.namespace.clone(), name: workload.into() };
        let Some(ancestors) = self.ancestors.of(&workload_key, start) else {
            return Scalers { found, is_partial: true };
        };
        further_up.retain(|scaler| ancestors.iter().any(|ancestor| scaler.targets(ancestor)));
        found.extend(further_up);
        Scalers { found, is_partial: false }
    }

    fn is_opted_out(&self, namespace: &str, workload: &str) -> bool {
        self.with_outlines(namespace, workload, |outlines| {
            [outlines.namespace, outlines.workload].into_iter().flatten().any(|outline| outline.opted_out)
        })
    }
}

/// How the autoscalers of a `Kind/name` are found. They may spell the kind in any case.
fn target_term(object: &str) -> CompactString {
    CompactString::from(object).to_ascii_lowercase()
}

/// The target of any other kind may be a workload's ancestor, so every search must find its autoscaler.
fn scaler_term(scaler: &Scaler) -> CompactString {
    let is_of_pod_controller = POD_CONTROLLERS.iter().any(|kind| scaler.targets_kind(kind));
    if is_of_pod_controller { target_term(&scaler.workload) } else { CompactString::default() }
}

/// The `Kind/name` of the ReplicaSet through which a Deployment has made the pod.
fn replica_set_of(pod: &Pod) -> Option<String> {
    let deployment = pod.workload.strip_prefix("Deployment/")?;
    let hash = pod.labels.get("pod-template-hash")?;
    Some(format!("ReplicaSet/{deployment}-{hash}"))
}

/// Whether the scaler's target could own the objects in `lineage`. A target of the same kind as one of them is taken
/// for its peer, which spares a namespace full of scaled Rollouts any lookup.
fn may_target_ancestor(scaler: &Scaler, lineage: &[String]) -> bool {
    let is_peer = lineage.iter().filter_map(|object| object.split_once('/')).any(|(kind, _)| scaler.targets_kind(kind));
    !is_peer && !POD_CONTROLLERS.iter().any(|kind| scaler.targets_kind(kind))
}

/// No failure is reported until every first list has ended. Of several failures, the first in the alphabet is.
fn combine_checks(checks: Vec<Result<(), NotReady>>) -> Result<(), NotReady> {
    let mut failures = vec![];
    for check in checks {
        match check {
            Ok(()) => {}
            Err(NotReady::TooSoon) => return Err(NotReady::TooSoon),
            Err(NotReady::Failed(error)) => failures.push(error),
        }
    }
    match failures.into_iter().min_by_key(SizingError::to_string) {
        Some(error) => Err(error.into()),
        None => Ok(()),
    }
}
