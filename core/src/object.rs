//! A Kubernetes object of any kind.

use compact_str::CompactString;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The JSON that the API server sent. The accessors read a missing metadata string as empty, as Kubernetes does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Object(pub Value);

/// One line of a watch.
#[derive(Deserialize)]
pub struct WatchEvent {
    pub r#type: WatchEventType,
    pub object: Object,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum WatchEventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl WatchEvent {
    /// See [`Object::parse`].
    pub fn parse(line: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_str(as_text(line)?)
    }
}

/// One check of the whole text is quicker than the parser's check of each string in it.
fn as_text(json: &[u8]) -> serde_json::Result<&str> {
    str::from_utf8(json).map_err(serde::de::Error::custom)
}

impl Object {
    /// The parser is generic, so it is compiled for speed only if it is called from this crate.
    pub fn parse(json: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_str(as_text(json)?)
    }

    fn metadata_string(&self, field: &str) -> &str {
        self.0["metadata"][field].as_str().unwrap_or_default()
    }

    /// Adds `apiVersion` and `kind` if they are missing. The API server leaves them out of the items in a list of a
    /// built-in kind.
    pub fn typed(mut self, api_version: &str, kind: &str) -> Self {
        if let Some(fields) = self.0.as_object_mut().filter(|fields| !fields.contains_key("kind")) {
            fields.insert("apiVersion".into(), api_version.into());
            fields.insert("kind".into(), kind.into());
        }
        self
    }

    pub fn name(&self) -> &str {
        self.metadata_string("name")
    }

    pub fn namespace(&self) -> &str {
        self.metadata_string("namespace")
    }

    pub fn uid(&self) -> &str {
        self.metadata_string("uid")
    }

    pub fn resource_version(&self) -> &str {
        self.metadata_string("resourceVersion")
    }

    pub fn generation(&self) -> i64 {
        self.0["metadata"]["generation"].as_i64().unwrap_or_default()
    }

    pub fn created(&self) -> Option<Timestamp> {
        self.metadata_string("creationTimestamp").parse().ok()
    }

    /// Returns the creation time. For a pod that Shipshape has recreated, it is the creation time of the original pod.
    pub fn first_created(&self) -> Option<Timestamp> {
        self.inherited_creation_time().or(self.created())
    }

    /// The annotation reads `UID TIME`. Checking the UID keeps a copy of the manifest from inheriting the time.
    fn inherited_creation_time(&self) -> Option<Timestamp> {
        let annotation = self.annotation(shipshape_crds::marks::FIRST_CREATED)?;
        let time = annotation.strip_prefix(self.uid())?.strip_prefix(' ')?;
        time.parse().ok()
    }

    pub fn is_terminating(&self) -> bool {
        !self.metadata_string("deletionTimestamp").is_empty()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.0["metadata"]["labels"][key].as_str()
    }

    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        let labels = self.0["metadata"]["labels"].as_object().into_iter().flatten();
        labels.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)))
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.0["metadata"]["annotations"][key].as_str()
    }

    pub fn owners(&self) -> impl Iterator<Item = OwnerReference<'_>> {
        items(&self.0["metadata"]["ownerReferences"]).iter().map(OwnerReference)
    }

    /// The owner that manages the object. The API server allows at most one.
    pub fn controller(&self) -> Option<OwnerReference<'_>> {
        self.owners().find(|owner| owner.is_controller())
    }

    pub fn key(&self) -> ObjectKey {
        ObjectKey { namespace: self.namespace().into(), name: self.name().into() }
    }
}

/// An item of an object's `ownerReferences`. The API server requires all four strings, so none is empty in a stored
/// object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OwnerReference<'a>(pub &'a Value);

impl<'a> OwnerReference<'a> {
    fn string(self, field: &str) -> &'a str {
        self.0[field].as_str().unwrap_or_default()
    }

    pub fn api_version(self) -> &'a str {
        self.string("apiVersion")
    }

    pub fn kind(self) -> &'a str {
        self.string("kind")
    }

    pub fn name(self) -> &'a str {
        self.string("name")
    }

    pub fn uid(self) -> &'a str {
        self.string("uid")
    }

    pub fn is_controller(self) -> bool {
        self.0["controller"] == true
    }
}

/// Returns the items of a JSON array, or no items if the value is missing or is not an array.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Names an object within its kind. The namespace is empty for a cluster-scoped kind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectKey {
    pub namespace: CompactString,
    pub name: CompactString,
}

impl std::fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.namespace.is_empty() { f.write_str(&self.name) } else { write!(f, "{}/{}", self.namespace, self.name) }
    }
}

/// The built-in API groups that have a domain, each without its `.k8s.io`.
const BUILT_IN_GROUPS: [&str; 17] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "internal.apiserver",
    "lifecycle",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
    "storagemigration",
];

pub(crate) fn is_built_in_group(group: &str) -> bool {
    !group.contains('.') || group.strip_suffix(".k8s.io").is_some_and(|name| BUILT_IN_GROUPS.contains(&name))
}

/// A kind, as an API server's discovery describes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resource {
    pub api_version: String,
    pub kind: String,
    pub plural: String,
    pub namespaced: bool,
}

impl Resource {
    pub fn new(api_version: &str, kind: &str, plural: &str, namespaced: bool) -> Self {
        Self { api_version: api_version.into(), kind: kind.into(), plural: plural.into(), namespaced }
    }

    pub fn pods() -> Self {
        Self::new("v1", "Pod", "pods", true)
    }

    pub fn namespaces() -> Self {
        Self::new("v1", "Namespace", "namespaces", false)
    }

    pub fn nodes() -> Self {
        Self::new("v1", "Node", "nodes", false)
    }

    pub fn secrets() -> Self {
        Self::new("v1", "Secret", "secrets", true)
    }

    pub fn claims() -> Self {
        Self::new("v1", "PersistentVolumeClaim", "persistentvolumeclaims", true)
    }

    pub fn volumes() -> Self {
        Self::new("v1", "PersistentVolume", "persistentvolumes", false)
    }

    pub fn crds() -> Self {
        Self::new("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", false)
    }

    /// Returns the API group, which is empty for the core group.
    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    pub fn is_secret(&self) -> bool {
        self.api_version == "v1" && self.kind == "Secret"
    }

    pub fn is_claim(&self) -> bool {
        self.api_version == "v1" && self.kind == "PersistentVolumeClaim"
    }

    pub fn is_deployment(&self) -> bool {
        self.group() == "apps" && self.kind == "Deployment"
    }

    pub fn is_replica_set(&self) -> bool {
        self.group() == "apps" && self.kind == "ReplicaSet"
    }

    /// An OpenShift Project is a Namespace under another name, and deleting one deletes the other.
    pub fn is_project(&self) -> bool {
        self.group() == "project.openshift.io" && self.kind == "Project"
    }

    /// Whether Kubernetes itself serves the kind. Some groups that end in `k8s.io`, such as the Gateway API's, are CRDs.
    pub fn is_built_in(&self) -> bool {
        is_built_in_group(self.group())
    }

    /// The kind as kubectl takes it, such as `pods` or `jobs.batch`.
    pub fn qualified_plural(&self) -> String {
        match self.group() {
            "" => self.plural.clone(),
            group => format!("{}.{group}", self.plural),
        }
    }
}

impl From<shipshape_crds::Kind> for Resource {
    fn from(kind: shipshape_crds::Kind) -> Self {
        Self::new(&kind.api_version(), kind.as_str(), kind.plural(), kind.is_namespaced())
    }
}
