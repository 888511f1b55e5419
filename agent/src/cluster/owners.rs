//! Follows a Job to its CronJob, and a ReplicaSet to whatever rolls it out. A pod's own metadata does not name those.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use shipshape_core::{
    object::{Object, ObjectKey, Resource},
    pods::Pod,
};
use tokio::time::Instant;

use super::{Api, Cache, path};

const LOOKUPS_AT_ONCE: usize = 8;
/// An owner that nothing has asked about for this long has no pod left.
const FORGET_AFTER: Duration = Duration::from_secs(900);

/// It makes one GET for each owner, since a watch of every Job on every node would cost far more.
#[derive(Default)]
pub struct Owners {
    /// The key is the owner's namespace and its `Kind/name`.
    known: Mutex<HashMap<ObjectKey, KnownOwner>>,
}

struct KnownOwner {
    /// The `Kind/name` of the owner's controller, or the owner's own if it has none.
    workload: String,
    last_used: Instant,
}

/// Whether a pod's owner, a `Kind/name`, may have a controller of its own.
fn is_intermediate(owner: &str) -> bool {
    owner.starts_with("Job/") || owner.starts_with("ReplicaSet/")
}

fn intermediate_path(owner: &ObjectKey) -> Option<String> {
    let (kind, name) = owner.name.split_once('/')?;
    let resource = match kind {
        "Job" => Resource::new("batch/v1", "Job", "jobs", true),
        "ReplicaSet" => Resource::new("apps/v1", "ReplicaSet", "replicasets", true),
        _ => return None,
    };
    Some(path(&resource, &owner.namespace, name))
}

fn owner_key(namespace: &str, pod: &Pod) -> ObjectKey {
    ObjectKey { namespace: namespace.into(), name: pod.workload.as_str().into() }
}

/// The `Kind/name` of the object's controller.
fn controller_of(object: &Object) -> Option<String> {
    let controller = object.controller()?;
    Some(format!("{}/{}", controller.kind(), controller.name()))
}

impl Owners {
    /// The `Kind/name` to which the pod's history belongs. It is `None` until the pod's owner has been looked up.
    pub fn workload(&self, namespace: &str, pod: &Pod) -> Option<String> {
        self.workload_above(namespace, &pod.workload)
    }

    /// Like [`Self::workload`], for a pod that may have gone. `owner` is what its [`Pod::workload`] was.
    pub fn workload_above(&self, namespace: &str, owner: &str) -> Option<String> {
        if !is_intermediate(owner) {
            return Some(owner.into());
        }
        let mut known = self.known.lock();
        let owner = known.get_mut(&ObjectKey { namespace: namespace.into(), name: owner.into() })?;
        owner.last_used = Instant::now();
        Some(owner.workload.clone())
    }

    /// Whether [`Self::workload`] would give `workload`. This is cheap enough to ask of every pod.
    pub fn is_of(&self, namespace: &str, pod: &Pod, workload: &str) -> bool {
        if is_intermediate(&pod.workload) {
            return self.workload(namespace, pod).as_deref() == Some(workload);
        }
        pod.workload == workload
    }

    /// Looks up every owner of these pods that is not known yet.
    pub async fn learn_all(&self, api: &Api, pods: &Cache<Pod>) {
        let unknown = self.unknown_owners(pods).await;
        self.forget_unused();
        self.look_up_all(api, unknown).await;
    }

    /// The name in each key is an owner's `Kind/name`.
    pub async fn look_up_all(&self, api: &Api, owners: Vec<ObjectKey>) {
        stream::iter(owners).for_each_concurrent(LOOKUPS_AT_ONCE, |owner| self.look_up(api, owner)).await;
    }

    /// Like [`Self::workload`], but first looks the owner up if it is not known.
    pub async fn learn(&self, api: &Api, namespace: &str, pod: &Pod) -> Option<String> {
        if self.workload(namespace, pod).is_none() {
            self.forget_unused();
            self.look_up(api, owner_key(namespace, pod)).await;
        }
        self.workload(namespace, pod)
    }

    async fn unknown_owners(&self, pods: &Cache<Pod>) -> Vec<ObjectKey> {
        let mut unknown = vec![];
        let note_if_unknown = |key: &ObjectKey, pod: &Pod| {
            if is_intermediate(&pod.workload) && self.workload(&key.namespace, pod).is_none() {
                unknown.push(owner_key(&key.namespace, pod));
            }
        };
        pods.visit(note_if_unknown).await;
        // The pods are in order of name, so those of one owner are mostly next to each other.
        unknown.dedup();
        unknown
    }

    fn forget_unused(&self) {
        self.known.lock().retain(|_, owner| owner.last_used.elapsed() < FORGET_AFTER);
    }

    /// An owner that has gone, or may not be read, is its own workload. After any other error it stays unknown.
    async fn look_up(&self, api: &Api, key: ObjectKey) {
        let Some(path) = intermediate_path(&key) else { return };
        let found = match api.get(&path).await {
            Ok(found) => found,
            Err(error) if error.is_forbidden() => None,
            Err(_) => return,
        };
        let workload = found.as_ref().and_then(controller_of).unwrap_or_else(|| key.name.to_string());
        self.known.lock().insert(key, KnownOwner { workload, last_used: Instant::now() });
    }
}
