//! Shows each workload's advice as a Recommendation, and undoes any other change to its status.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use shipshape_core::{
    object::{Object, ObjectKey, Resource},
    packed::Packed,
    rightsizing::Advice,
};
use shipshape_crds::recommendation::{API_VERSION, KIND, PLURAL, RecommendationStatus};
use shipshape_transport::sha256;
use tokio::sync::watch;

use crate::{
    advice_cache::{AdviceByWorkload, AdviceCache},
    cluster::{self, Api, ApiError, Cache, Lease, Objects, TimeSlice, Watches, path},
    config::Config,
};

/// The first advice for a large cluster takes thousands of writes, and none of them is urgent.
const BETWEEN_WRITES: Duration = Duration::from_millis(20);
/// This gives the watch time to show what was written. It also keeps a fight with another controller slow.
const AFTER_WRITES: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(15);
const LONGEST_NAME: usize = 253;
/// A dash and 16 hexadecimal digits.
const HASH_SUFFIX_LENGTH: usize = 1 + 16;
/// The API server's words when it refuses to create an object in a namespace that is being deleted.
const NAMESPACE_TERMINATING: &str = "being terminated";

/// The agent sets none of these, and a PUT would remove what others have set.
const OTHERS_METADATA: [&str; 4] = ["labels", "annotations", "finalizers", "ownerReferences"];

/// What showing advice as resources needs of the agent.
pub struct Context {
    pub advice: Arc<AdviceCache>,
    pub api: Api,
    pub config: Arc<Config>,
    pub lease: Arc<Lease>,
}

/// What the agent keeps of a Recommendation that is in the cluster.
#[derive(Clone, PartialEq)]
struct Stored {
    resource_version: String,
    status_digest: [u8; 32],
    others_metadata: Option<Packed>,
}

impl Stored {
    fn of(recommendation: &Object) -> Self {
        let status = RecommendationStatus::deserialize(&recommendation.0["status"]).unwrap_or_default();
        let metadata = &recommendation.0["metadata"];
        let field = |name: &&str| Some(((*name).to_owned(), metadata.get(name)?.clone()));
        let others: Map<String, Value> = OTHERS_METADATA.iter().filter_map(field).collect();
        Self {
            resource_version: recommendation.resource_version().into(),
            status_digest: digest(&status),
            others_metadata: (!others.is_empty()).then(|| Packed::from(&Value::Object(others))),
        }
    }
}

struct Write {
    key: ObjectKey,
    operation: Operation,
}

enum Operation {
    Create { shown: Shown },
    Replace { shown: Shown, old: Stored },
    Delete { resource_version: String },
}

/// One workload's advice. Its status is made only when it is written, since thousands of writes may be waiting.
struct Shown {
    /// The workload's `Kind/name`.
    workload: String,
    advice: Arc<Advice>,
}

impl Shown {
    fn status(&self) -> RecommendationStatus {
        self.advice.as_resource(&self.workload)
    }
}

/// The digest of each workload's status, with the advice that it was made from. Most advice stays the same between two looks.
type Digests = HashMap<ObjectKey, (Arc<Advice>, [u8; 32])>;

#[derive(Debug, thiserror::Error)]
#[error("cannot write Recommendation {key}: {source}")]
struct WriteError {
    key: ObjectKey,
    source: ApiError,
}

fn digest(status: &RecommendationStatus) -> [u8; 32] {
    sha256(json!(status).to_string().as_bytes())
}

fn resource() -> Resource {
    Resource::new(API_VERSION, KIND, PLURAL, true)
}

/// The name of a workload's Recommendation, such as `deployment-web`. A name that would be too long ends in a hash.
fn name_of(workload: &str) -> String {
    let name = workload.to_lowercase().replacen('/', "-", 1);
    if name.len() <= LONGEST_NAME {
        return name;
    }
    let prefix_length = name.floor_char_boundary(LONGEST_NAME - HASH_SUFFIX_LENGTH);
    let prefix = name[..prefix_length].trim_end_matches(['.', '-']);
    let hash = hex::encode(&sha256(name.as_bytes())[..8]);
    format!("{prefix}-{hash}")
}

pub async fn keep_resources(context: &Context, watches: &Watches) -> Infallible {
    let cache = Cache::new(watches, &resource(), Stored::of, watch::Sender::new(()));
    let mut stored_changes = cache.changes();
    let mut advice_changes = context.advice.subscribe();
    let mut has_warned = false;
    let mut digests = Digests::new();
    loop {
        stored_changes.mark_unchanged();
        let advice = advice_changes.borrow_and_update().clone();
        let is_watch_failing;
        let stored = {
            let contents = cache.read();
            is_watch_failing = contents.error.is_some();
            contents.current.then(|| contents.objects.clone())
        };
        let writes = match advice.zip(stored) {
            Some((advice, stored)) => plan_writes(advice, stored, &mut digests).await,
            None => vec![],
        };
        let is_up_to_date = writes.is_empty();
        let written = write_all(context, writes).await;
        if !has_warned && let Err(error) = &written {
            tracing::warn!("{error}");
        }
        has_warned = written.is_err();

        if is_watch_failing || written.is_err() {
            tokio::time::sleep(AFTER_FAILURE).await;
            if is_watch_failing {
                // The CRD may have been deleted. The watch has logged whatever else is wrong.
                let _ = cluster::install(&context.api, &context.config).await;
            }
            continue;
        }
        if is_up_to_date {
            tokio::select! {
                _ = stored_changes.changed() => {}
                _ = advice_changes.changed() => {}
            }
        }
        tokio::time::sleep(AFTER_WRITES).await;
    }
}

/// The writes that make the stored Recommendations match the advice.
async fn plan_writes(advice: AdviceByWorkload, mut stored: Objects<Stored>, digests: &mut Digests) -> Vec<Write> {
    digests.retain(|workload, (source, _)| advice.get(workload).is_some_and(|advice| Arc::ptr_eq(advice, source)));
    let mut writes = vec![];
    let mut slice = TimeSlice::begin();
    for (workload, advice) in advice {
        slice.yield_if_over().await;
        if advice.containers.is_empty() {
            continue;
        }
        let key = ObjectKey { namespace: workload.namespace.clone(), name: name_of(&workload.name).into() };
        let shown = Shown { workload: workload.name.to_string(), advice };
        let (_, wanted) = digests.entry(workload).or_insert_with(|| (shown.advice.clone(), digest(&shown.status())));
        let operation = match stored.remove(&key) {
            None => Operation::Create { shown },
            Some(old) if old.status_digest == *wanted => continue,
            Some(old) => Operation::Replace { shown, old },
        };
        writes.push(Write { key, operation });
    }
    for (key, unwanted) in &stored {
        let operation = Operation::Delete { resource_version: unwanted.resource_version.clone() };
        writes.push(Write { key: key.clone(), operation });
    }
    writes
}

/// Tries every write, and returns the last failure.
async fn write_all(context: &Context, writes: Vec<Write>) -> Result<(), WriteError> {
    let mut result = Ok(());
    for Write { key, operation } in writes {
        if context.lease.is_held()
            && let Err(source) = send(&context.api, &key, operation).await
            && !is_harmless(&source)
        {
            result = Err(WriteError { key, source });
        }
        tokio::time::sleep(BETWEEN_WRITES).await;
    }
    result
}

async fn send(api: &Api, key: &ObjectKey, operation: Operation) -> Result<(), ApiError> {
    let object_path = path(&resource(), &key.namespace, &key.name);
    match operation {
        Operation::Create { shown } => {
            let collection_path = path(&resource(), &key.namespace, "");
            api.create(&collection_path, &manifest(key, &shown.status(), None)).await?;
        }
        Operation::Replace { shown, old } => {
            api.replace(&object_path, &manifest(key, &shown.status(), Some(&old))).await?;
        }
        Operation::Delete { resource_version } => {
            api.delete(&object_path, &json!({"preconditions": {"resourceVersion": resource_version}})).await?;
        }
    }
    Ok(())
}

fn manifest(key: &ObjectKey, status: &RecommendationStatus, old: Option<&Stored>) -> Value {
    let mut metadata = old.and_then(|old| old.others_metadata.as_ref()).map_or(Value::Null, Packed::unpack);
    metadata["name"] = json!(key.name);
    metadata["resourceVersion"] = json!(old.map(|old| &old.resource_version));
    json!({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "status": status})
}

/// Whether the error means only that the watch is behind, or that the namespace is going and the workload with it.
fn is_harmless(error: &ApiError) -> bool {
    error.is_conflict() || error.is_not_found() || error.message.contains(NAMESPACE_TERMINATING)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_advice_keeps_the_metadata_that_others_have_set() {
        let metadata = json!({"labels": {"team": "a"}, "finalizers": ["x/y"], "name": "web", "resourceVersion": "7"});
        let old = Stored::of(&Object(json!({"metadata": metadata})));
        let key = ObjectKey { namespace: "shop".into(), name: "web".into() };
        assert_eq!(manifest(&key, &RecommendationStatus::default(), Some(&old))["metadata"], metadata);
    }

    #[test]
    fn the_longest_workload_names_give_valid_names_that_differ() {
        let names = ["a", "b"].map(|end| name_of(&format!("Pod/{}{end}", "x.".repeat(126))));
        assert_ne!(names[0], names[1]);
        for name in &names {
            shipshape_crds::names::check_object_name(name).unwrap();
        }
        assert_eq!(name_of("CronJob/nightly"), "cronjob-nightly");
    }
}
