//! Describes the HTTP API in OpenAPI 3.1, from the descriptors of the client service and the comments in its files.

use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, MethodDescriptorProto,
    field_descriptor_proto::{Label, Type},
};
use serde_json::{Map, Value, json};

use crate::names;

// The numbers that descriptor.proto gives these fields. A comment's location is a path of such numbers and indexes.
const FILE_MESSAGES: usize = 4;
const FILE_SERVICES: usize = 6;
const MESSAGE_FIELDS: usize = 2;
const SERVICE_METHODS: usize = 2;

/// A test in the hub compares these with the methods that it serves without a token.
const METHODS_WITHOUT_TOKEN: [&str; 2] = ["StartLogin", "FinishLogin"];

/// The schemas of messages, by the message's name.
type Schemas = Map<String, Value>;

pub fn document(client: &FileDescriptorProto, files: &[FileDescriptorProto]) -> Value {
    let schemas = schemas(files);
    let mut paths = Map::new();
    for (index, method) in client.service[0].method.iter().enumerate() {
        let description = comment(client, &[FILE_SERVICES, 0, SERVICE_METHODS, index]);
        paths.insert(format!("/api/v1/rpc/{}", method.name()), json!({"post": call_operation(method, &description)}));
        if let Some(noun) = listed_noun(method, &schemas) {
            let path = format!("/api/v1/{}", names::kebab_case(noun));
            paths.insert(path, json!({"get": listing_operation(noun, &schemas)}));
        }
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Shipshape",
            "version": env!("CARGO_PKG_VERSION"),
            "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"},
        },
        "security": [{"token": []}],
        "paths": paths,
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}, "schemas": schemas},
    })
}

fn call_operation(method: &MethodDescriptorProto, description: &str) -> Value {
    let media_type = if method.server_streaming() { "application/x-ndjson" } else { "application/json" };
    let mut operation = json!({
        "operationId": method.name(),
        "tags": ["Calls"],
        "description": description,
        "requestBody": {"content": {"application/json": {"schema": reference(method.input_type())}}},
        "responses": responses(json!({media_type: {"schema": reference(method.output_type())}})),
    });
    if METHODS_WITHOUT_TOKEN.contains(&method.name()) {
        operation["security"] = json!([]);
    }
    operation
}

/// Returns `Clusters` for `ListClusters`. A method that needs a policy's key is no listing, since a listing takes only
/// a query.
fn listed_noun<'a>(method: &'a MethodDescriptorProto, schemas: &Schemas) -> Option<&'a str> {
    let request = &schemas[unqualified(method.input_type())];
    let needs_key = request["properties"].get("key").is_some();
    if needs_key { None } else { method.name().strip_prefix("List") }
}

/// Describes a listing, which returns what `shipshape get` prints: the items and totals, with no pages.
fn listing_operation(noun: &str, schemas: &Schemas) -> Value {
    let mut response = schemas[&format!("List{noun}Response")].clone();
    if let Some(properties) = response["properties"].as_object_mut() {
        properties.retain(|name, _| matches!(name.as_str(), "items" | "totals" | "unanswered"));
    }
    let content = json!({"application/json": {"schema": response}, "text/csv": {"schema": {"type": "string"}}});
    let mut parameters = listing_parameters(schemas);
    // The request's own fields of text, such as groupBy, are parameters too.
    for (name, field) in schemas[&format!("List{noun}Request")]["properties"].as_object().into_iter().flatten() {
        if field["type"] == "string" {
            let description = field["description"].as_str().unwrap_or_default();
            parameters.push(query_parameter(name, description, json!({"type": "string"})));
        }
    }
    json!({
        "operationId": format!("get{noun}"),
        "tags": ["Listings"],
        "parameters": parameters,
        "responses": responses(content),
    })
}

fn listing_parameters(schemas: &Schemas) -> Vec<Value> {
    let mut parameters = vec![];
    for (name, filter) in schemas["Query"]["properties"].as_object().into_iter().flatten() {
        if !name.starts_with("page") {
            let description = filter["description"].as_str().unwrap_or_default();
            parameters.push(query_parameter(name, description, json!({"type": "string"})));
        }
    }
    parameters.push(query_parameter(
        "limit",
        "At most this many, and 0 for all. The default is 100 of a history, and all of the rest.",
        json!({"type": "integer", "minimum": 0}),
    ));
    parameters.push(query_parameter("format", "The default is json.", json!({"enum": ["json", "csv"]})));
    parameters
}

fn query_parameter(name: &str, description: &str, schema: Value) -> Value {
    json!({"name": name, "in": "query", "description": description, "schema": schema})
}

fn responses(content: Value) -> Value {
    json!({
        "200": {"description": "Done", "content": content},
        "default": {
            "description": "The gRPC status's name, and the cause",
            "content": {"application/json": {"schema": reference("Error")}},
        },
    })
}

fn schemas(files: &[FileDescriptorProto]) -> Schemas {
    let mut schemas = Map::new();
    for file in files {
        if file.name().ends_with("client.proto") || file.name().ends_with("types.proto") {
            for (index, message) in file.message_type.iter().enumerate() {
                schemas.insert(message.name().into(), message_schema(file, index));
            }
            for enumeration in &file.enum_type {
                let values: Vec<&str> = enumeration.value.iter().map(|value| value.name()).collect();
                schemas.insert(enumeration.name().into(), json!({"type": "string", "enum": values}));
            }
        }
    }
    let error = json!({
        "type": "object",
        "required": ["code", "message"],
        "properties": {"code": {"type": "string"}, "message": {"type": "string"}},
    });
    schemas.insert("Error".into(), error);
    schemas
}

fn message_schema(file: &FileDescriptorProto, message_index: usize) -> Value {
    let message = &file.message_type[message_index];
    let mut properties = Map::new();
    for (field_index, field) in message.field.iter().enumerate() {
        let mut schema = field_schema(field, message);
        schema["description"] = comment(file, &[FILE_MESSAGES, message_index, MESSAGE_FIELDS, field_index]).into();
        properties.insert(field.json_name().to_owned(), schema);
    }
    json!({"type": "object", "description": comment(file, &[FILE_MESSAGES, message_index]), "properties": properties})
}

fn field_schema(field: &FieldDescriptorProto, message: &DescriptorProto) -> Value {
    // A map field refers to a nested message with a key and a value. The API has no other nested messages.
    if let Some(map_entry) = message.nested_type.iter().find(|nested| nested.name() == unqualified(field.type_name())) {
        let value_field = &map_entry.field[1];
        return json!({"type": "object", "additionalProperties": field_schema(value_field, map_entry)});
    }
    let item = match field.r#type() {
        Type::Message if field.type_name() == ".google.protobuf.Timestamp" => {
            json!({"type": "string", "format": "date-time"})
        }
        Type::Message | Type::Enum => reference(field.type_name()),
        Type::String => json!({"type": "string"}),
        Type::Bytes => json!({"type": "string", "format": "byte"}),
        Type::Bool => json!({"type": "boolean"}),
        Type::Double => json!({"type": "number"}),
        Type::Uint32 => json!({"type": "integer", "minimum": 0, "maximum": u32::MAX}),
        // JSON's numbers cannot hold every 64-bit integer.
        Type::Int64 | Type::Uint64 => json!({"type": "string", "pattern": "^-?[0-9]+$"}),
        other => panic!("{} is a {other:?}, which the HTTP API has no form for", field.name()),
    };
    if field.label() == Label::Repeated { json!({"type": "array", "items": item}) } else { item }
}

/// The comment before the element at `path`, on one line.
fn comment(file: &FileDescriptorProto, path: &[usize]) -> String {
    let path: Vec<i32> = path.iter().map(|step| *step as i32).collect();
    let mut locations = file.source_code_info.iter().flat_map(|info| &info.location);
    let Some(location) = locations.find(|location| location.path == path) else { return String::new() };
    let words: Vec<&str> = location.leading_comments().split_whitespace().collect();
    words.join(" ")
}

fn reference(type_name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{}", unqualified(type_name))})
}

/// Returns `Cluster` for `.shipshape.v1.Cluster`.
fn unqualified(type_name: &str) -> &str {
    type_name.rsplit_once('.').map_or(type_name, |(_package, name)| name)
}
