//! Converts a type's JSON Schema into the structural schema that Kubernetes requires.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::constraints;

/// Builds the schema of an object with arbitrary fields.
pub(crate) fn build_free_form_schema() -> Value {
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// Builds the schema of `T` without constraints, for data that only the hub writes.
pub(crate) fn build_unconstrained_schema<T: JsonSchema>() -> Value {
    build_schema::<T>("", &[])
}

/// Builds the schema of `T` as the top-level `field`, with the constraints that match its paths.
pub(crate) fn build_constrained_schema<T: JsonSchema>(field: &str) -> Value {
    build_schema::<T>(
        &format!("{}.{field}", T::schema_name()),
        &constraints::build_constraints(),
    )
}

fn build_schema<T: JsonSchema>(path: &str, constraints: &[(&str, Value)]) -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings
        .into_generator()
        .into_root_schema_for::<T>()
        .to_value();
    rewrite_schema_node(&mut schema, path, constraints);
    schema
}

fn rewrite_schema_node(schema: &mut Value, path: &str, constraints: &[(&str, Value)]) {
    let mut node = match schema.take() {
        Value::Object(node) => node,
        _ => Map::new(),
    };
    flatten_alternatives(&mut node);
    node.retain(|key, value| {
        !matches!(key.as_str(), "$schema" | "title")
            && (key != "default" || is_non_empty_default(value))
    });
    if let Some(format) = node
        .get_mut("format")
        .filter(|format| *format == "uint" || *format == "uint64")
    {
        *format = json!("int64");
    }
    if let Some(Value::String(description)) = node.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    if !node.contains_key("type") && !node.contains_key("x-kubernetes-int-or-string") {
        node.insert("x-kubernetes-preserve-unknown-fields".into(), json!(true));
    }
    for (name, field) in node
        .get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten()
    {
        rewrite_schema_node(field, &format!("{path}.{name}"), constraints);
    }
    for key in ["items", "additionalProperties"] {
        if let Some(child) = node.get_mut(key) {
            rewrite_schema_node(child, &format!("{path}[]"), constraints);
        }
    }
    for (_, constraint) in constraints
        .iter()
        .filter(|(suffix, _)| path.ends_with(suffix))
    {
        for (key, value) in constraint.as_object().into_iter().flatten() {
            match (node.get_mut(key), value) {
                (Some(Value::Array(rules)), Value::Array(new_rules))
                    if key == constraints::CEL_RULES_KEY =>
                {
                    rules.extend(new_rules.clone())
                }
                _ => _ = node.insert(key.clone(), value.clone()),
            }
        }
    }
    *schema = Value::Object(node);
}

/// Empty defaults are omitted, because the API server would add them to every stored object.
fn is_non_empty_default(default: &Value) -> bool {
    default.is_number() || default.as_str().is_some_and(|text| !text.is_empty())
}

/// Merges the `anyOf` or `oneOf` alternatives of an `Option` or a documented enum into `node`. The
/// null alternative is dropped, so that the API server prunes nulls as [`crate::api::decode_field`]
/// does.
fn flatten_alternatives(node: &mut Map<String, Value>) {
    let alternatives = node.remove("anyOf").or_else(|| node.remove("oneOf"));
    let mut names = Vec::new();
    for alternative in alternatives
        .iter()
        .filter_map(Value::as_array)
        .flatten()
        .filter(|alternative| alternative["type"] != "null")
    {
        let mut alternative = alternative.as_object().cloned().unwrap_or_default();
        flatten_alternatives(&mut alternative);
        names.extend(
            alternative
                .remove("enum")
                .iter()
                .filter_map(Value::as_array)
                .flatten()
                .cloned(),
        );
        for (key, value) in alternative {
            node.entry(key).or_insert(value);
        }
    }
    names.extend(node.remove("const"));
    if !names.is_empty() {
        node.entry("enum").or_insert(Value::Array(names));
    }
    if let Some(Value::Array(names)) = node.get_mut("enum") {
        names.retain(|name| !name.is_null());
    }
    if let Some(Value::Array(types)) = node.get("type") {
        let type_ = types
            .iter()
            .find(|type_| *type_ != "null")
            .cloned()
            .unwrap_or_default();
        node.insert("type".into(), type_);
    }
}
