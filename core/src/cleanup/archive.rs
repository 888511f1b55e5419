//! The stored form of a deletion: the deleted object's manifest, and those of the objects that went with it.
//!
//! An object that took nothing with it is stored as its JSON. Otherwise the archive is a `List`, whose first item is the
//! deleted object. In either form, the agent has put an [`ENCRYPTED_KIND`] in the place of each Secret.

use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::{Map, Value};

use crate::object::{Object, Resource, items};

/// The kind of the item that stands for an encrypted manifest.
pub const ENCRYPTED_KIND: &str = "EncryptedManifest";
/// The API version of that item, which is also the version of its format.
pub const ENCRYPTED_API_VERSION: &str = "archive.shipshape.dev/v1";

/// The object as JSON. The items of a list lack their kind, so it is put in.
pub fn manifest(resource: &Resource, object: &Object) -> String {
    serde_json::to_string(&Manifest { resource, object }).expect("JSON can always be written again")
}

/// Writes an object without copying it first, which would cost more than the writing.
struct Manifest<'a> {
    resource: &'a Resource,
    object: &'a Object,
}

impl Serialize for Manifest<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { resource, object } = self;
        let mut manifest = serializer.serialize_map(None)?;
        manifest.serialize_entry("apiVersion", &resource.api_version)?;
        manifest.serialize_entry("kind", &resource.kind)?;
        for (name, value) in object.0.as_object().into_iter().flatten() {
            match (name.as_str(), value) {
                ("apiVersion" | "kind", _) => {}
                ("metadata", Value::Object(metadata)) if !needs_field_managers(resource, object) => {
                    manifest.serialize_entry(name, &WithoutFieldManagers(metadata))?;
                }
                _ => manifest.serialize_entry(name, value)?,
            }
        }
        manifest.end()
    }
}

struct WithoutFieldManagers<'a>(&'a Map<String, Value>);

impl Serialize for WithoutFieldManagers<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().filter(|(name, _)| *name != "managedFields"))
    }
}

/// Field managers double a manifest's size, so they are kept only where a restore has a use for them. They tell who
/// chose a pod's or a Service's fields, and a tool that applies on the server must own its fields again afterwards.
fn needs_field_managers(resource: &Resource, object: &Object) -> bool {
    let is_server_side_apply = |entry: &Value| entry["operation"] == "Apply" && entry["subresource"].is_null();
    let has_assigned_fields = resource.api_version == "v1" && matches!(resource.kind.as_str(), "Pod" | "Service");
    has_assigned_fields || items(&object.0["metadata"]["managedFields"]).iter().any(is_server_side_apply)
}

/// Makes one archive of a deleted object's manifest and those of its contents.
pub fn join(root: &str, contents: &[String]) -> String {
    if contents.is_empty() {
        return root.into();
    }
    format!(r#"{{"apiVersion":"v1","kind":"List","items":[{root},{}]}}"#, contents.join(","))
}

/// The manifests in an archive, starting with the deleted object's.
pub fn split(archive: &str) -> Result<Vec<Object>, serde_json::Error> {
    let mut whole: Value = serde_json::from_str(archive)?;
    let is_list = whole["apiVersion"] == "v1" && whole["kind"] == "List";
    if is_list { serde_json::from_value(whole["items"].take()) } else { Ok(vec![Object(whole)]) }
}

pub fn is_encrypted(item: &Object) -> bool {
    item.0["apiVersion"] == ENCRYPTED_API_VERSION && item.0["kind"] == ENCRYPTED_KIND
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::yaml;

    fn config_map(name: &str, operation: &str) -> String {
        let object = yaml(&format!("metadata: {{name: {name}, managedFields: [{{operation: {operation}}}]}}"));
        manifest(&Resource::new("v1", "ConfigMap", "configmaps", true), &object)
    }

    #[test]
    fn an_object_without_contents_is_stored_as_its_own_manifest() {
        let archive = join(&config_map("a", "Update"), &[]);
        let expected = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}});
        assert_eq!(serde_json::from_str::<Value>(&archive).unwrap(), expected);
        assert_eq!(split(&archive).unwrap(), [Object(expected)]);
    }

    #[test]
    fn contents_follow_the_deleted_object() {
        let archive = join(&config_map("a", "Update"), &[config_map("b", "Update"), config_map("c", "Update")]);
        let manifests = split(&archive).unwrap();
        assert_eq!(manifests.iter().map(Object::name).collect::<Vec<_>>(), ["a", "b", "c"]);
    }

    #[test]
    fn an_object_that_was_applied_on_the_server_keeps_its_field_managers() {
        assert!(config_map("a", "Apply").contains("managedFields"));
    }
}
