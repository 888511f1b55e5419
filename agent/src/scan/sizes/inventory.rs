//! Lists what advice depends on, once, and describes each workload as an agent would to its hub.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use shipshape_core::{
    grouping,
    object::{Object, ObjectKey, Resource},
    pods::Pod,
    rightsizing::{Autoscalers, Hold, LimitRange, NamespaceLimits, Quota, Scale, Scaler, Workload, opts_out},
    sizing_findings,
    usage::Kill,
    waste::Settings,
};
use shipshape_crds::{pod_resources::ResourceName, selector::Labels};

use super::SizesError;
use crate::{
    cluster::{Api, ApiError, Owners, path},
    executor::hpa_kind,
    usage::{Roster, WorkloadKind},
};

/// A workload that may have findings.
pub(super) struct Described {
    pub facts: Workload,
    pub created: Option<Timestamp>,
    /// The OOM kills that its pods still show, each with its container's name.
    pub kills: Vec<(String, Kill)>,
    /// A pod that keeps crashing does little work, so its usage says too little.
    pub is_crashing: bool,
}

/// What is kept of a workload's own object, or of a namespace.
struct Outline {
    labels: Labels,
    created: Option<Timestamp>,
    opted_out: bool,
    /// Each is a `Kind/name`.
    owners: Vec<String>,
    scale: Scale,
    /// The names of the containers in its pod template.
    containers: Vec<String>,
}

impl Outline {
    fn of(object: &Object) -> Self {
        let template = object.0.pointer("/spec/template").map(Pod::of_template);
        Self {
            labels: object.labels().map(|(key, value)| (key.into(), value.into())).collect(),
            created: object.created(),
            opted_out: opts_out(object),
            owners: object.owners().map(|owner| format!("{}/{}", owner.kind(), owner.name())).collect(),
            scale: Scale::of(object),
            containers: template.into_iter().flat_map(|pod| pod.containers).map(|container| container.name).collect(),
        }
    }
}

#[derive(Default)]
struct Namespace {
    outline: Option<Outline>,
    /// The key is `Kind/name`.
    workloads: HashMap<String, Outline>,
    scalers: Vec<Scaler>,
    limit_ranges: Vec<LimitRange>,
    quotas: Vec<Quota>,
}

#[derive(Default)]
pub(super) struct Inventory {
    /// The pods that have not finished.
    pub pods: BTreeMap<ObjectKey, Pod>,
    namespaces: HashMap<String, Namespace>,
    roster: Roster,
}

fn cannot_list(kind: &Resource, error: &ApiError) -> SizesError {
    SizesError::List { plural: kind.qualified_plural(), cause: error.message.clone() }
}

async fn list(api: &Api, kind: &Resource, namespace: &str, visit: impl FnMut(&Object)) -> Result<(), SizesError> {
    api.for_each(&path(kind, namespace, ""), visit).await.map_err(|error| cannot_list(kind, &error))
}

impl Inventory {
    pub async fn list(api: &Api, settings: &Settings) -> Result<Self, SizesError> {
        let scope = settings.namespace.as_deref().unwrap_or_default();
        let mut inventory = Self::default();
        inventory.list_namespaces(api, scope).await?;
        inventory.list_scalers(api, scope).await?;
        let limit_ranges = Resource::new("v1", "LimitRange", "limitranges", true);
        list(api, &limit_ranges, scope, |range| inventory.around(range).limit_ranges.push(LimitRange::of(range)))
            .await?;
        let quotas = Resource::new("v1", "ResourceQuota", "resourcequotas", true);
        list(api, &quotas, scope, |quota| inventory.around(quota).quotas.push(Quota::of(quota))).await?;
        for kind in WorkloadKind::ALL {
            list(api, &kind.resource(), scope, |workload| inventory.add_workload(kind, workload)).await?;
        }
        let pods = Resource::pods();
        let unfinished = "fieldSelector=status.phase%21%3DSucceeded,status.phase%21%3DFailed";
        let add_pod = |pod: &Object| {
            inventory.pods.insert(pod.key(), Pod { placement: None, ..Pod::of(pod) });
        };
        let listed = api.for_each(&format!("{}?{unfinished}", path(&pods, scope, "")), add_pod).await;
        listed.map_err(|error| cannot_list(&pods, &error))?;
        Ok(inventory)
    }

    fn around(&mut self, object: &Object) -> &mut Namespace {
        self.namespaces.entry(object.namespace().into()).or_default()
    }

    /// A team may read its own namespace, though it may not list them all.
    async fn list_namespaces(&mut self, api: &Api, scope: &str) -> Result<(), SizesError> {
        let kind = Resource::namespaces();
        let mut add = |namespace: &Object| {
            self.namespaces.entry(namespace.name().into()).or_default().outline = Some(Outline::of(namespace));
        };
        if scope.is_empty() {
            return list(api, &kind, "", add).await;
        }
        if let Some(namespace) = api.get(&path(&kind, "", scope)).await.map_err(|error| cannot_list(&kind, &error))? {
            add(&namespace);
        }
        Ok(())
    }

    /// RBAC refuses a kind that does not exist, so discovery must say whether the cluster has VerticalPodAutoscalers.
    async fn list_scalers(&mut self, api: &Api, scope: &str) -> Result<(), SizesError> {
        list(api, &hpa_kind(), scope, |hpa| self.around(hpa).scalers.push(Scaler::horizontal(hpa))).await?;
        let vpas = Resource::new("autoscaling.k8s.io/v1", "VerticalPodAutoscaler", "verticalpodautoscalers", true);
        let group = api.get(&format!("/apis/{}", vpas.api_version)).await;
        if group.map_err(|error| cannot_list(&vpas, &error))?.is_some() {
            list(api, &vpas, scope, |vpa| self.around(vpa).scalers.push(Scaler::vertical(vpa))).await?;
        }
        Ok(())
    }

    fn add_workload(&mut self, kind: WorkloadKind, object: &Object) {
        self.roster.add_workload(kind, object);
        if !matches!(kind, WorkloadKind::Job | WorkloadKind::CronJob) {
            let name = format!("{}/{}", kind.resource().kind, object.name());
            self.around(object).workloads.insert(name, Outline::of(object));
        }
    }

    /// Returns whose each pod is, and the workloads that may have findings. The name in each key is `Kind/name`.
    pub async fn describe(self, api: &Api, settings: &Settings) -> (Roster, BTreeMap<ObjectKey, Described>) {
        let Self { pods, namespaces, mut roster } = self;
        let now = api.now();
        let mut described = BTreeMap::new();
        for (key, replicas) in group_by_workload(api, &pods).await {
            let pods: Vec<&Pod> = replicas.iter().map(|(_, pod)| *pod).collect();
            let is_open = settings.protections.check_namespace(&key.namespace).is_ok();
            let namespace = namespaces.get(key.namespace.as_str()).filter(|_| is_open);
            let workload = namespace
                .and_then(|namespace| namespace.describe(&key.name, &pods, now))
                .filter(|workload| sizing_findings::is_judged(&key.namespace, &key.name, &workload.facts));
            for (pod_key, pod) in replicas {
                roster.add_pod(pod_key, pod, &key.name, now);
                if workload.is_some() {
                    roster.want(pod_key, pod);
                }
            }
            described.extend(workload.map(|workload| (key, workload)));
        }
        (roster, described)
    }
}

type Replicas<'a> = Vec<(&'a ObjectKey, &'a Pod)>;

/// Only ReplicaSets that no Deployment has made are looked up, such as those of an Argo Rollout. Jobs have no findings.
async fn group_by_workload<'a>(api: &Api, pods: &'a BTreeMap<ObjectKey, Pod>) -> BTreeMap<ObjectKey, Replicas<'a>> {
    let key_of = |pod: &ObjectKey, name: &str| ObjectKey { namespace: pod.namespace.clone(), name: name.into() };
    let of_replica_sets = pods.iter().filter(|(_, pod)| pod.workload.starts_with("ReplicaSet/"));
    let mut replica_sets: Vec<ObjectKey> = of_replica_sets.map(|(key, pod)| key_of(key, &pod.workload)).collect();
    replica_sets.dedup();
    let owners = Owners::default();
    owners.look_up_all(api, replica_sets).await;
    let mut by_workload = BTreeMap::<ObjectKey, Replicas>::new();
    for (key, pod) in pods {
        let workload = owners.workload(&key.namespace, pod).unwrap_or_else(|| pod.workload.clone());
        by_workload.entry(key_of(key, &workload)).or_default().push((key, pod));
    }
    by_workload
}

impl Namespace {
    /// Returns `None` for a workload that has opted out, or that an autoscaler holds, since it can have no finding.
    fn describe(&self, name: &str, pods: &[&Pod], now: Timestamp) -> Option<Described> {
        let model = pods.iter().filter(|pod| pod.is_live()).max_by_key(|pod| pod.created)?;
        let namespace = self.outline.as_ref()?;
        let own = self.workloads.get(name);
        if model.opted_out || namespace.opted_out || own.is_some_and(|own| own.opted_out) {
            return None;
        }
        let scalers = self.scalers_of(name, model)?;
        let holds: Vec<Hold> = scalers.iter().flat_map(|scaler| scaler.holds.clone()).collect();
        let mut facts = Workload::of(model, pods, None, &holds, now);
        if facts.containers.iter().all(|container| !container.terms.held.is_empty()) {
            return None;
        }
        facts.add_autoscalers(&Autoscalers::of(name, &scalers), model, None, &holds);
        for container in &mut facts.containers {
            container.is_injected = own.is_some_and(|own| !own.containers.contains(&container.name));
        }
        let own_labels = own.into_iter().flat_map(|own| grouping::pairs(&own.labels));
        facts.labels = grouping::merge(own_labels.chain(model.labels.iter()).chain(grouping::pairs(&namespace.labels)));
        facts.limits = NamespaceLimits::of(&Vec::from_iter(&self.limit_ranges), &Vec::from_iter(&self.quotas), model);
        let most_replicas = scalers.iter().filter_map(|scaler| scaler.max_replicas);
        facts.scale = most_replicas.fold(own.map(|own| own.scale).unwrap_or_default(), Scale::at_least);
        let is_crashing = |pod: &&Pod| !pod.vitals.ready && pod.containers.iter().any(|found| found.has_restarted);
        Some(Described {
            facts,
            created: own.map_or_else(|| pods.iter().filter_map(|pod| pod.created).min(), |own| own.created),
            kills: pods.iter().flat_map(|pod| kills_of(pod)).collect(),
            is_crashing: pods.iter().all(is_crashing),
        })
    }

    /// The autoscalers that target the workload, its pod's controller or its owner. Returns `None` if another one may
    /// target a custom resource further up, which a scan does not follow.
    fn scalers_of(&self, name: &str, pod: &Pod) -> Option<Vec<Scaler>> {
        let own = self.workloads.get(name);
        let mut lineage = vec![name.to_owned(), pod.workload.clone()];
        if let Some((deployment, hash)) = name.strip_prefix("Deployment/").zip(pod.labels.get("pod-template-hash")) {
            lineage.push(format!("ReplicaSet/{deployment}-{hash}"));
        }
        lineage.extend(own.into_iter().flat_map(|own| own.owners.clone()));
        let (found, others): (Vec<&Scaler>, Vec<&Scaler>) =
            self.scalers.iter().partition(|scaler| lineage.iter().any(|object| scaler.targets(object)));

        let has_unread_owners = own.map_or(pod.has_controller, |own| !own.owners.is_empty());
        let kinds_in_lineage = lineage.iter().filter_map(|object| Some(object.split_once('/')?.0));
        let no_ancestors: Vec<&str> = kinds_in_lineage.chain(["Deployment", "StatefulSet", "DaemonSet"]).collect();
        let may_target_ancestor =
            |scaler: &&Scaler| scaler.bears_on_sizes() && !no_ancestors.iter().any(|kind| scaler.targets_kind(kind));
        let is_in_doubt = has_unread_owners && others.iter().any(may_target_ancestor);
        (!is_in_doubt).then(|| found.into_iter().cloned().collect())
    }
}

fn kills_of(pod: &Pod) -> Vec<(String, Kill)> {
    let mut kills = vec![];
    for container in &pod.containers {
        let request_bytes = pod.original_of(container).and_then(|size| size.requests.amount(ResourceName::Memory));
        for kill in &container.oom_kills {
            let kill = Kill { at: kill.at.as_second(), request_bytes, limit_bytes: kill.limit_bytes };
            kills.push((container.name.clone(), kill));
        }
    }
    kills
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Whether StatefulSet `db`, with these owners, is described beside an HPA that has this target.
    fn is_described(owners: Value, target_kind: &str, target_name: &str) -> bool {
        let hpa = json!({"spec": {"scaleTargetRef": {"kind": target_kind, "name": target_name}}});
        let stateful_set = Outline::of(&Object(json!({"metadata": {"ownerReferences": owners}})));
        let namespace = Namespace {
            outline: Some(Outline::of(&Object(json!({})))),
            workloads: [("StatefulSet/db".into(), stateful_set)].into(),
            scalers: vec![Scaler::horizontal(&Object(hpa))],
            ..Namespace::default()
        };
        let pod = Pod::of(&Object(json!({
            "metadata": {"ownerReferences": [{"kind": "StatefulSet", "name": "db", "controller": true}]},
            "spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": "1"}}}]},
        })));
        namespace.describe("StatefulSet/db", &[&pod], Timestamp::UNIX_EPOCH).is_some()
    }

    #[test]
    fn a_workload_is_left_out_if_an_autoscaler_targets_it_or_may_target_something_above_it() {
        let operator = || json!([{"kind": "Shard", "name": "one"}]);
        assert!(!is_described(json!([]), "StatefulSet", "db"));
        assert!(!is_described(operator(), "Shard", "one"));
        assert!(!is_described(operator(), "Database", "any"));

        assert!(is_described(json!([]), "Database", "any"));
        assert!(is_described(operator(), "Shard", "two"));
        assert!(is_described(operator(), "Deployment", "web"));
    }
}
