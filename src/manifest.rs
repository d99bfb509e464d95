//! Reads and writes Kubernetes manifests: YAML and JSON with kubectl's semantics, strategic merge
//! patches, and kustomizations.

mod builtin;
mod json;
mod kustomize;
mod location;
mod merge;
mod namespaces;
mod scalar;
mod schema;
mod size;
mod sources;
#[cfg(test)]
mod tests;
mod write;
mod yaml;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

pub use self::builtin::is_namespaced;
pub(crate) use self::builtin::{FieldType, get_resource_names, is_built_in, is_built_in_group};
pub(crate) use self::json::charge_json_parse;
pub(crate) use self::location::SourceLocation;
pub(crate) use self::merge::index_items_by_name;
pub use self::merge::{MergeError, apply_strategic_merge};
pub(crate) use self::namespaces::{assign_namespaces, get_defined_kind};
pub(crate) use self::schema::{
    FieldPathSegment, UnknownField, ViolationKind, find_unknown_fields, is_base64,
    matches_scalar_type,
};
pub use self::schema::{SchemaViolation, find_violations};
pub(crate) use self::size::{MAP_NODE_BYTES, ValueSize};
pub(crate) use self::sources::read_bytes;
pub use self::sources::{KustomizeLocator, ManifestSources};
pub use self::write::to_yaml;
pub(crate) use self::write::to_yaml_with_limit;
pub(crate) use self::yaml::describe_depth_limit;
use crate::api::object::ObjectExt;

/// The maximum size of one file or of standard input.
pub(crate) const MAX_FILE_BYTES: u64 = 128 << 20;
/// The maximum nesting depth of maps and lists. The largest known CRDs reach about half of it.
pub(crate) const MAX_DEPTH: usize = 100;
/// The maximum memory of one parsed object. Every command makes several copies of it.
const MAX_OBJECT_MEMORY_BYTES: usize = 128 << 20;

/// A Kubernetes object and its source location.
#[derive(Clone, Debug)]
pub struct ManifestDocument {
    /// Has an `apiVersion`, a `kind` and a `metadata.name`.
    pub object: Value,
    /// The file and first line. [`SourceLocation::locate_field`] finds the line of a field.
    pub(crate) location: SourceLocation,
}

/// The tool whose YAML and merge patch semantics apply.
#[derive(Clone, Copy, PartialEq)]
enum ManifestDialect {
    Kubectl,
    /// `yes` and `on` are strings, dates are normalized to timestamps, annotation values are always
    /// strings, and `<<` never overrides an explicit key.
    Kustomize,
}

/// Whether a block scalar ends with a line break if the input ends without one.
#[derive(Clone, Copy, PartialEq)]
enum FinalLineBreak {
    /// kubectl appends a line break to every line that it reads.
    Implied,
    /// Kustomize parses the text unmodified.
    Absent,
}

/// An error in a manifest. It never contains a field's value, which could be secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{message}", format_location_prefix(file, *line))]
pub struct ManifestError {
    /// Empty if the text was not read from a file.
    pub(crate) file: String,
    /// 1-based; 0 if the error applies to the whole file.
    pub(crate) line: usize,
    /// Starts in lower case.
    pub(crate) message: String,
}

fn format_location_prefix(file: &str, line: usize) -> String {
    match (file, line) {
        ("", 0) => String::new(),
        ("", line) => format!("line {line}: "),
        (file, 0) => format!("{file}: "),
        (file, line) => format!("{file}:{line}: "),
    }
}

impl ManifestError {
    fn new(file: impl ToString, line: usize, message: impl ToString) -> Self {
        Self {
            file: file.to_string(),
            line,
            message: message.to_string(),
        }
    }
}

/// Parses the objects in `text`, and flattens Lists. `name` is the file name in errors.
pub fn parse_manifests(name: &str, text: &str) -> Result<Vec<ManifestDocument>, ManifestError> {
    parse_manifests_with_dialect(name, text, ManifestDialect::Kubectl).map_err(|error| {
        // The YAML parser reads a comment as text, and fails at some later line.
        json::find_comment_line(text.strip_prefix('\u{feff}').unwrap_or(text))
            .map_or(error, |line| {
                ManifestError::new(name, line, "JSON does not allow comments")
            })
    })
}

fn parse_manifests_with_dialect(
    name: &str,
    text: &str,
    dialect: ManifestDialect,
) -> Result<Vec<ManifestDocument>, ManifestError> {
    let final_line_break = if dialect == ManifestDialect::Kustomize {
        FinalLineBreak::Absent
    } else {
        FinalLineBreak::Implied
    };
    let mut values = parse_documents(name, text, dialect, final_line_break)?;
    if dialect == ManifestDialect::Kustomize {
        // Kustomize orders the items of Lists after the file's other objects.
        values.sort_by_key(|(value, _)| is_list(value));
    }
    let mut documents = Vec::new();
    for (value, location) in values {
        flatten_list(value, location, &mut documents)?;
    }
    Ok(documents)
}

/// Parses `text` as a single YAML or JSON document of any type. Returns null if it is empty.
pub fn parse_yaml(text: &str) -> Result<Value, ManifestError> {
    Ok(parse_single_document("", text, FinalLineBreak::Implied)?
        .map(|(value, _)| value)
        .unwrap_or_default())
}

/// Reads the documents in `path`, which need not be Kubernetes objects.
pub(crate) fn read_values(
    path: &std::path::Path,
) -> Result<Vec<(Value, SourceLocation)>, ManifestError> {
    parse_documents(
        &path.to_string_lossy(),
        &sources::read_text(path)?,
        ManifestDialect::Kubectl,
        FinalLineBreak::Implied,
    )
}

fn parse_single_document(
    name: &str,
    text: &str,
    final_line_break: FinalLineBreak,
) -> Result<Option<(Value, SourceLocation)>, ManifestError> {
    let mut values =
        parse_documents(name, text, ManifestDialect::Kubectl, final_line_break)?.into_iter();
    match (values.next(), values.next()) {
        (_, Some((_, second))) => Err(second.create_error("expected one document, found a second")),
        (document, None) => Ok(document),
    }
}

/// Returns an error if two `documents` have the same object key.
pub(crate) fn check_unique_keys(documents: &[ManifestDocument]) -> Result<(), ManifestError> {
    let mut locations_by_key = HashMap::with_capacity(documents.len());
    for ManifestDocument { object, location } in documents {
        if let Some(first_location) = locations_by_key.insert(object.to_key(), location) {
            return Err(location.create_error(format!(
                "{} is also defined at {first_location}",
                object.to_key()
            )));
        }
    }
    Ok(())
}

/// Parses the non-empty documents in `text`.
fn parse_documents(
    name: &str,
    text: &str,
    dialect: ManifestDialect,
    final_line_break: FinalLineBreak,
) -> Result<Vec<(Value, SourceLocation)>, ManifestError> {
    let file = SourceLocation::from_source(
        name,
        normalize_line_breaks(text.strip_prefix('\u{feff}').unwrap_or(text)),
    );
    // As in kubectl, text that starts with `{` is parsed as a JSON stream first, then as YAML.
    if file.text().trim_start().starts_with('{') {
        return match json::parse_json_stream(&file) {
            Err(json::JsonError::Syntax(json_error)) => {
                yaml::parse_yaml_stream(&file, dialect, final_line_break).map_err(|yaml_error| {
                    if json_error.line > yaml_error.line {
                        json_error
                    } else {
                        yaml_error
                    }
                })
            }
            Err(json::JsonError::Invalid(error)) => Err(error),
            Ok(values) => Ok(values),
        };
    }
    yaml::parse_yaml_stream(&file, dialect, final_line_break)
}

/// YAML treats CR and CRLF as line breaks, so line numbers must count them too.
fn normalize_line_breaks(text: &str) -> Arc<str> {
    if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n").into()
    } else {
        text.into()
    }
}

/// A custom kind whose name ends in `List` is a single object unless it has `items`.
fn is_list(object: &Value) -> bool {
    object.kind() == "List" || (object.kind().ends_with("List") && object.get("items").is_some())
}

fn flatten_list(
    mut object: Value,
    location: SourceLocation,
    documents: &mut Vec<ManifestDocument>,
) -> Result<(), ManifestError> {
    match object {
        Value::Object(_) => {}
        Value::Null => {
            return Err(location.create_error("expected a Kubernetes object, found null"));
        }
        Value::Array(_) => {
            return Err(location.create_error("expected a Kubernetes object, found a list"));
        }
        _ => {
            return Err(location.create_error("expected a Kubernetes object, found a scalar"));
        }
    }
    if !is_list(&object) {
        check_identity(&object, &location)?;
        check_object_memory(&object, &location)?;
        documents.push(ManifestDocument { object, location });
        return Ok(());
    }
    let items = match object["items"].take() {
        Value::Array(items) => items,
        Value::Null => Vec::new(),
        _ => {
            return Err(location
                .locate_field("items")
                .create_error("items must be a list"));
        }
    };
    let item_kind = object.kind().strip_suffix("List").unwrap_or_default();
    let mut item_locations = location.locate_items().into_iter();
    for mut item in items {
        // An API server omits `kind` and `apiVersion` from the items of a typed list.
        if item.is_object()
            && !item_kind.is_empty()
            && item.kind().is_empty()
            && item.api_version().is_empty()
        {
            item["kind"] = item_kind.into();
            item["apiVersion"] = object.api_version().into();
        }
        flatten_list(
            item,
            item_locations.next().unwrap_or_else(|| location.clone()),
            documents,
        )?;
    }
    Ok(())
}

fn check_object_memory(object: &Value, location: &SourceLocation) -> Result<(), ManifestError> {
    // Only an object with a long text can exceed the limit, so no other is traversed.
    if location.text().len() > MAX_OBJECT_MEMORY_BYTES / 256
        && ValueSize::from_value(object).bytes > MAX_OBJECT_MEMORY_BYTES
    {
        return Err(location.create_error(format!(
            "{} exceeds the memory limit of {} MiB for one parsed object",
            object.to_key(),
            MAX_OBJECT_MEMORY_BYTES >> 20
        )));
    }
    Ok(())
}

fn check_identity(object: &Value, location: &SourceLocation) -> Result<(), ManifestError> {
    let metadata = &object["metadata"];
    let create_type_error = |field: &str| {
        location
            .locate_field(field)
            .create_error(format!("{field} must be a string; quote the value"))
    };
    if ["Kustomization", "Component"]
        .iter()
        .any(|kind| object.is_group_kind("kustomize.config.k8s.io", kind))
    {
        return Err(
            location.create_error("cannot load a kustomization with -f; pass its directory to -k")
        );
    }
    if metadata["name"].is_null() && metadata["generateName"].is_string() {
        return Err(location
            .create_error("metadata.name is missing; metadata.generateName is not supported"));
    }
    for (field, value) in [
        ("kind", &object["kind"]),
        ("apiVersion", &object["apiVersion"]),
        ("metadata.name", &metadata["name"]),
    ] {
        match value {
            Value::String(text) if !text.is_empty() => {}
            Value::String(_) | Value::Null => {
                return Err(location.create_error(format!("{field} is missing")));
            }
            _ => return Err(create_type_error(field)),
        }
    }
    let is_string_or_null = |value: &Value| value.is_string() || value.is_null();
    if !is_string_or_null(&metadata["namespace"]) {
        return Err(create_type_error("metadata.namespace"));
    }
    for map in ["labels", "annotations"] {
        match &metadata[map] {
            Value::Null => {}
            Value::Object(entries) => {
                if let Some((key, _)) = entries.iter().find(|(_, value)| !is_string_or_null(value))
                {
                    return Err(create_type_error(&format!("metadata.{map}.{key}")));
                }
            }
            _ => {
                return Err(location
                    .locate_field(&format!("metadata.{map}"))
                    .create_error(format!("metadata.{map} must be a map")));
            }
        }
    }
    Ok(())
}
