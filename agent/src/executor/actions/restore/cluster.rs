//! The requests of one restore, and what it has learnt from them.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use shipshape_core::{
    object::{Object, OwnerReference, Resource},
    restore::{
        self,
        existing::{self, OWN_MANAGER},
    },
};

use super::outcome::Failure;
use crate::{
    cluster::{Api, discover, has_status_subresource, path},
    executor::{
        Executor,
        actions::write::{Verb, Write, WriteError},
    },
};

/// How often a write is tried that met a conflict, or a server that was too busy.
pub const ATTEMPTS: usize = 8;
const SHORTEST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(10);

/// A running agent writes through its executor, which asks for the Lease. Without an agent, the API will do.
pub trait Writer: Sync {
    fn submit<'a>(&'a self, write: Write<'a>) -> BoxFuture<'a, Result<Object, WriteError>>;
}

impl Writer for Executor {
    fn submit<'a>(&'a self, write: Write<'a>) -> BoxFuture<'a, Result<Object, WriteError>> {
        self.write(write).boxed()
    }
}

impl Writer for Api {
    fn submit<'a>(&'a self, write: Write<'a>) -> BoxFuture<'a, Result<Object, WriteError>> {
        async move { write.send_to(self).await.map_err(WriteError::Api) }.boxed()
    }
}

pub struct Cluster<'a> {
    pub api: &'a Api,
    writer: &'a dyn Writer,
    /// By API version and kind.
    resources: Mutex<HashMap<(String, String), Resource>>,
    /// For the UID that an object had when it was archived, what stands for it now.
    successors: Mutex<HashMap<String, Successor>>,
    status_subresources: Mutex<HashMap<Resource, bool>>,
}

struct Successor {
    uid: String,
    created: Option<Timestamp>,
}

/// An archived object's owner references, as they must be now.
#[derive(Default)]
pub struct Owners {
    pub references: Vec<Value>,
    /// The kind and name of each owner that is not there.
    pub absent: Vec<String>,
}

impl<'a> Cluster<'a> {
    pub fn new(api: &'a Api, writer: &'a dyn Writer) -> Self {
        Self {
            api,
            writer,
            resources: Mutex::default(),
            successors: Mutex::default(),
            status_subresources: Mutex::default(),
        }
    }

    pub async fn resource(&self, api_version: &str, kind: &str) -> Result<Resource, Failure> {
        let key = (api_version.to_owned(), kind.to_owned());
        let known = self.resources.lock().get(&key).cloned();
        if let Some(resource) = known {
            return Ok(resource);
        }
        shipshape_crds::names::check_api_version(api_version).map_err(|error| Failure::Damaged(error.to_string()))?;
        let served = discover(self.api, api_version, kind).await?;
        let served =
            served.ok_or_else(|| Failure::UnknownKind { api_version: api_version.into(), kind: kind.into() })?;
        self.resources.lock().insert(key, served.resource.clone());
        Ok(served.resource)
    }

    pub async fn resource_of(&self, archived: &Object) -> Result<Resource, Failure> {
        self.resource(restore::api_version(archived), restore::kind(archived)).await
    }

    pub async fn has_status_subresource(&self, resource: &Resource) -> Result<bool, Failure> {
        let known = self.status_subresources.lock().get(resource).copied();
        if let Some(known) = known {
            return Ok(known);
        }
        let has_one = has_status_subresource(self.api, resource).await.map_err(Failure::at("look up its kind"))?;
        self.status_subresources.lock().insert(resource.clone(), has_one);
        Ok(has_one)
    }

    /// `step` completes "cannot ...", here and below.
    pub async fn get(&self, step: &'static str, path: &str) -> Result<Option<Object>, Failure> {
        self.api.get(path).await.map_err(Failure::at(step))
    }

    pub async fn write(&self, step: &'static str, verb: Verb, path: &str, body: &Value) -> Result<Object, Failure> {
        // Otherwise the manager would be taken from the User-Agent, which a proxy may replace.
        let path = &format!("{path}?fieldManager={OWN_MANAGER}");
        let mut attempts = 1;
        loop {
            match self.writer.submit(Write { policy: None, verb, path, body }).await {
                Err(WriteError::Api(error)) if error.is_too_many_requests() && attempts < ATTEMPTS => {
                    tokio::time::sleep(error.retry_after.clamp(SHORTEST_REST, LONGEST_REST)).await;
                }
                result => return result.map_err(Failure::at(step)),
            }
            attempts += 1;
        }
    }

    /// Makes the merge patch that `change` gives for `live`, if it gives one. If the object has changed meanwhile,
    /// it is read again and `change` is asked again. Afterwards `live` is the object as it was last seen.
    pub async fn amend(
        &self,
        step: &'static str,
        path: &str,
        live: &mut Object,
        change: &(dyn Fn(&Object) -> Option<Value> + Sync),
    ) -> Result<(), Failure> {
        for _ in 0..ATTEMPTS {
            let Some(mut patch) = change(live) else { return Ok(()) };
            patch["metadata"]["resourceVersion"] = json!(live.resource_version());
            match self.write(step, Verb::MergePatch, path, &patch).await {
                Ok(patched) => {
                    *live = patched;
                    return Ok(());
                }
                Err(Failure::Api { error, .. }) if error.is_conflict() => {}
                Err(failure) => return Err(failure),
            }
            let found = self.get(step, path).await?;
            *live = found.filter(|found| found.uid() == live.uid()).ok_or(Failure::Vanished)?;
        }
        Err(Failure::Changing)
    }

    pub fn note_successor(&self, archived_uid: &str, successor: &Object) {
        let successor = Successor { uid: successor.uid().into(), created: successor.created() };
        self.successors.lock().insert(archived_uid.into(), successor);
    }

    /// When the object was created that has replaced the one with this UID.
    pub fn replaced_at(&self, archived_uid: &str) -> Option<Timestamp> {
        self.successors.lock().get(archived_uid).filter(|successor| successor.uid != archived_uid)?.created
    }

    /// With a reference to an owner that has gone, Kubernetes would delete the object again at once.
    pub async fn owners(&self, archived: &Object) -> Result<Owners, Failure> {
        let mut owners = Owners::default();
        let archived_owners: Vec<_> = archived.owners().collect();
        for owner in archived_owners {
            match self.successor(owner, archived.namespace()).await {
                Ok(Some(uid)) => {
                    let mut reference = owner.0.clone();
                    reference["uid"] = uid.into();
                    owners.references.push(reference);
                }
                Err(failure) if !failure.is_missing_right() => return Err(failure),
                Ok(None) | Err(_) => owners.absent.push(format!("{} {}", owner.kind(), owner.name())),
            }
        }
        Ok(owners)
    }

    async fn successor(&self, owner: OwnerReference<'_>, namespace: &str) -> Result<Option<String>, Failure> {
        let known = self.successors.lock().get(owner.uid()).map(|successor| successor.uid.clone());
        if known.is_some() {
            return Ok(known);
        }
        let found = self.find_owner(owner, namespace).await?;
        let found = found.filter(|found| existing::stands_for(found, owner.uid()) && !found.is_terminating());
        Ok(found.map(|found| found.uid().into()))
    }

    /// The kind and name of a terminating owner, at any depth, with which Kubernetes is about to delete `live`. `None`
    /// if it has an owner that stays.
    pub async fn terminating_owner(&self, live: &Object) -> Result<Option<String>, Failure> {
        let mut terminating = None;
        let mut seen = HashSet::new();
        let mut dependents = vec![live.clone()];
        while let Some(dependent) = dependents.pop() {
            let references: Vec<_> = dependent.owners().collect();
            if references.is_empty() {
                return Ok(None);
            }
            for reference in references {
                if !seen.insert(reference.uid().to_owned()) {
                    continue;
                }
                let found = match self.find_owner(reference, dependent.namespace()).await {
                    Err(failure) if failure.is_missing_right() => return Ok(None),
                    found => found?,
                };
                let Some(owner) = found.filter(|owner| owner.uid() == reference.uid()) else { continue };
                if owner.is_terminating() {
                    terminating = Some(format!("{} {}", reference.kind(), reference.name()));
                } else {
                    dependents.push(owner);
                }
            }
        }
        Ok(terminating)
    }

    /// Whatever has the owner's kind and name now.
    async fn find_owner(&self, owner: OwnerReference<'_>, namespace: &str) -> Result<Option<Object>, Failure> {
        let resource = match self.resource(owner.api_version(), owner.kind()).await {
            Err(Failure::UnknownKind { .. }) => return Ok(None),
            resource => resource?,
        };
        let namespace = if resource.namespaced { namespace } else { "" };
        self.get("look for its owner", &path(&resource, namespace, owner.name())).await
    }
}
