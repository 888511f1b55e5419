//! A FleetPolicy, FleetBudget or FleetCluster, as it was listed.

use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::{Value, json};
use shipshape_crds::{
    Document, Kind, Problem,
    fleet::{FleetCluster, FleetKind, status::FleetStatus},
    marks,
};
use shipshape_proto::v1::{PolicyKey, SyncMistake};

use crate::location;

/// It keeps a deleted resource in sight until the hub has withdrawn its policy.
pub const FINALIZER: &str = "shipshape.dev/sync";

/// A call may report a thousand mistakes, and may have 4 MiB.
const LONGEST_MISTAKE: usize = 2000;

pub struct Resource {
    pub kind: FleetKind,
    pub name: String,
    pub version: String,
    pub generation: i64,
    pub finalizers: Vec<String>,
    pub location: String,
    pub wish: Wish,
    pub status: FleetStatus,
}

/// What identifies a resource. The three kinds have no namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ResourceKey {
    kind: FleetKind,
    name: String,
}

/// What a resource asks of the hub.
#[derive(Clone, Debug, PartialEq)]
pub enum Wish {
    Apply {
        document: String,
        digest: String,
    },
    /// The hub keeps what it has from this resource.
    Invalid(SyncMistake),
    /// Someone has deleted this very resource.
    Withdraw,
    /// The resource is going, but nothing shows that its policy was meant to go too.
    Disown,
}

/// Whether the CRD of a listed resource was still there, and not being deleted, after the list.
#[derive(Clone, Copy, PartialEq)]
pub enum CrdFate {
    Stays,
    /// Deleting a CRD deletes all of its resources.
    Goes,
}

impl Resource {
    pub fn read(kind: FleetKind, object: &DynamicObject, crd: CrdFate) -> Self {
        let metadata = &object.metadata;
        let finalizers = metadata.finalizers.clone().unwrap_or_default();
        let is_proven = crd == CrdFate::Stays && finalizers.iter().any(|name| name == FINALIZER);
        let wish = match metadata.deletion_timestamp {
            Some(_) if is_proven => Wish::Withdraw,
            Some(_) => Wish::Disown,
            None if crd == CrdFate::Goes => Wish::Disown,
            None => Wish::of(kind, &json!(object)),
        };
        Self {
            kind,
            name: metadata.name.clone().unwrap_or_default(),
            version: metadata.resource_version.clone().unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            finalizers,
            location: location::of(metadata),
            wish,
            status: FleetStatus::deserialize(&object.data["status"]).unwrap_or_default(),
        }
    }

    pub fn key(&self) -> ResourceKey {
        ResourceKey { kind: self.kind, name: self.name.clone() }
    }

    /// Whether the resource has the finalizer if it needs it, and only then.
    pub fn is_finalizer_settled(&self) -> bool {
        self.has_finalizer() == (self.wish != Wish::Disown)
    }

    pub fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|name| name == FINALIZER)
    }
}

impl Wish {
    fn of(kind: FleetKind, manifest: &Value) -> Self {
        match document_of(kind, manifest) {
            Ok(mut document) => {
                document.sort_all_objects();
                let document = document.to_string();
                let digest = hex::encode(shipshape_transport::sha256(document.as_bytes()));
                Self::Apply { document, digest }
            }
            Err(problem) => Self::Invalid(mistake_of(kind, manifest, &problem)),
        }
    }
}

/// Reads what it can of an invalid resource, so that the hub knows which policy and which clusters that concerns.
fn mistake_of(kind: FleetKind, manifest: &Value, problem: &Problem) -> SyncMistake {
    let (policy, clusters) = match kind {
        FleetKind::Policy => (&manifest["spec"]["template"], &manifest["spec"]["clusters"]),
        FleetKind::Budget | FleetKind::Cluster => (manifest, &manifest["metadata"]["annotations"][marks::CLUSTERS]),
    };
    let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    let key = policy["kind"].as_str().and_then(|name| name.parse::<Kind>().ok()).map(|kind| {
        let namespace = text(&policy["metadata"]["namespace"]).unwrap_or_else(|| "default".into());
        PolicyKey {
            kind: kind.as_str().into(),
            namespace: if kind.is_namespaced() { namespace } else { String::new() },
            name: text(&policy["metadata"]["name"]).or_else(|| text(&manifest["metadata"]["name"])).unwrap_or_default(),
        }
    });
    let mut message = problem.to_string();
    message.truncate(message.floor_char_boundary(LONGEST_MISTAKE));
    SyncMistake { message, policy: key, cluster_selector: text(clusters).unwrap_or_default() }
}

/// The manifest without what the API server and GitOps tools add, so that their changes make no revision.
fn document_of(kind: FleetKind, manifest: &Value) -> Result<Value, Problem> {
    Ok(match kind {
        FleetKind::Cluster => FleetCluster::parse(manifest)?.to_json(),
        FleetKind::Budget | FleetKind::Policy => Document::parse_for_hub(manifest)?.0.to_json(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wish(mut metadata: Value, crd: CrdFate) -> Wish {
        metadata["name"] = json!("gentle");
        metadata["annotations"]["shipshape.dev/clusters"] = json!("*");
        let object = json!({
            "apiVersion": "shipshape.dev/v1alpha1",
            "kind": "FleetBudget",
            "metadata": metadata,
            "spec": {"deletionsPerSecond": 5},
        });
        Resource::read(FleetKind::Budget, &serde_json::from_value(object).unwrap(), crd).wish
    }

    #[test]
    fn only_a_deletion_that_has_our_finalizer_and_leaves_the_crd_withdraws() {
        let deleted = |finalizer: &str| json!({"deletionTimestamp": "2027-01-01T00:00:00Z", "finalizers": [finalizer]});
        assert_eq!(wish(deleted(FINALIZER), CrdFate::Stays), Wish::Withdraw);
        assert_eq!(wish(deleted(FINALIZER), CrdFate::Goes), Wish::Disown);
        assert_eq!(wish(deleted("foregroundDeletion"), CrdFate::Stays), Wish::Disown);
    }

    #[test]
    fn an_invalid_resource_still_names_its_policy_and_its_clusters() {
        let template = json!({"kind": "GarbageCollectionPolicy", "metadata": {"name": "maps"}, "spec": {"ttl": "7dd"}});
        let spec = json!({"clusters": "env=prod", "template": template});
        let manifest = json!({"kind": "FleetPolicy", "metadata": {"name": "renamed"}, "spec": spec});
        let Wish::Invalid(mistake) = Wish::of(FleetKind::Policy, &manifest) else { panic!("it is valid") };
        assert_eq!(mistake.policy.unwrap().to_string(), "GarbageCollectionPolicy default/maps");
        assert_eq!(mistake.cluster_selector, "env=prod");
    }

    #[test]
    fn the_marks_of_a_gitops_tool_do_not_change_the_document() {
        let marked = json!({
            "labels": {"app.kubernetes.io/instance": "fleet"},
            "annotations": {"argocd.argoproj.io/sync-wave": "1"},
            "finalizers": [FINALIZER],
            "resourceVersion": "7",
        });
        let plain = wish(json!({}), CrdFate::Stays);
        assert!(matches!(plain, Wish::Apply { .. }), "{plain:?}");
        assert_eq!(wish(marked, CrdFate::Stays), plain);
    }
}
