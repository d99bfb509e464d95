//! Validates objects of built-in kinds against their schemas. No result contains a field's value.

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, PAD};
use serde_json::{Map, Value};

use super::builtin::{self, FieldType};
use crate::api::quantity;
use crate::api::quantity::Quantity;

/// The `(type, field)` pairs that are required in OpenAPI but that an API server does not enforce.
const UNENFORCED_REQUIRED_FIELDS: [(&str, &str); 14] = [
    ("HTTPHeader", "value"),
    ("ISCSIPersistentVolumeSource", "lun"),
    ("ISCSIVolumeSource", "lun"),
    ("LimitRangeSpec", "limits"),
    ("PreferredSchedulingTerm", "preference"),
    ("SleepAction", "seconds"),
    ("Sysctl", "value"),
    ("apiextensions.v1.CustomResourceDefinitionVersion", "served"),
    (
        "apiextensions.v1.CustomResourceDefinitionVersion",
        "storage",
    ),
    ("batch.v1.PodFailurePolicy", "rules"),
    ("resource.v1.ResourcePool", "generation"),
    ("storage.v1.CSIDriver", "spec"),
    ("storage.v1.CSINodeSpec", "drivers"),
    ("storage.v1.TokenRequest", "audience"),
];

/// One segment of a field's path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FieldPathSegment {
    /// A key of a map.
    Key(String),
    /// An index into a list.
    Index(usize),
}

/// A field that does not match its schema.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SchemaViolation {
    /// Relative to the root of the object.
    pub(crate) path: Vec<FieldPathSegment>,
    /// The type of mismatch.
    pub(crate) kind: ViolationKind,
}

/// How a field differs from its schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ViolationKind {
    /// The type has no such field.
    Unknown {
        /// A declared field with a similar name.
        similar: Option<&'static str>,
    },
    /// A required field is absent or null.
    Missing,
    /// The value has another type or format.
    WrongType {
        /// Such as `a list`.
        expected: &'static str,
        /// Such as `a string`.
        actual: &'static str,
    },
}

impl SchemaViolation {
    /// Formats the path as in `spec.containers[0].image`.
    pub(crate) fn format_path(&self) -> String {
        let segments = self
            .path
            .iter()
            .enumerate()
            .map(|(depth, segment)| match segment {
                FieldPathSegment::Key(key) if depth == 0 => key.clone(),
                FieldPathSegment::Key(key) => format!(".{key}"),
                FieldPathSegment::Index(index) => format!("[{index}]"),
            });
        segments.collect()
    }

    /// Returns the violation with every index set to 0, which is equal for all items of a list.
    pub(crate) fn normalize_indexes(&self) -> Self {
        let path = self.path.iter().map(|segment| match segment {
            FieldPathSegment::Index(_) => FieldPathSegment::Index(0),
            key => key.clone(),
        });
        Self {
            path: path.collect(),
            kind: self.kind,
        }
    }

    /// Returns `None` unless `kind` is `Unknown`.
    pub(crate) fn to_unknown_field(&self) -> Option<UnknownField> {
        let ViolationKind::Unknown { similar } = self.kind else {
            return None;
        };
        Some(UnknownField {
            path: self.format_path(),
            similar,
        })
    }
}

/// A field that its schema does not declare.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct UnknownField {
    /// Such as `spec.template.spec.containers[0].imagePullPolice`.
    pub(crate) path: String,
    /// A declared field with a similar name.
    pub(crate) similar: Option<&'static str>,
}

impl UnknownField {
    /// Formats a suggestion to append to a message. Empty if no field is similar.
    pub(crate) fn format_hint(&self) -> String {
        self.similar
            .map(|name| format!("; did you mean {name}?"))
            .unwrap_or_default()
    }
}

/// Validates `object`. Returns no violations unless its kind is built in at its `apiVersion`.
pub fn find_violations(object: &Value) -> Vec<SchemaViolation> {
    find_violations_under_path(object, &[""; 0])
}

/// Finds the unknown fields of `object` that are on the path `path_filter` or below it.
pub(crate) fn find_unknown_fields(
    object: &Value,
    path_filter: &[impl AsRef<str>],
) -> Vec<UnknownField> {
    find_violations_under_path(object, path_filter)
        .iter()
        .filter_map(SchemaViolation::to_unknown_field)
        .collect()
}

fn find_violations_under_path(
    object: &Value,
    path_filter: &[impl AsRef<str>],
) -> Vec<SchemaViolation> {
    FieldType::from_object(object)
        .map(|object_type| validate_value(object, object_type, path_filter))
        .unwrap_or_default()
}

fn validate_value(
    value: &Value,
    field_type: FieldType,
    path_filter: &[impl AsRef<str>],
) -> Vec<SchemaViolation> {
    let (segment_filter, remaining_filter) = path_filter
        .split_first()
        .map_or((None, path_filter), |(first, remaining_filter)| {
            (Some(first.as_ref()), remaining_filter)
        });
    let mut violations = Vec::new();
    match (field_type, value) {
        // An API server decodes null as an absent field or a zero value.
        (_, Value::Null) | (FieldType::Any, _) => {}
        (FieldType::List(_), Value::Array(items)) => {
            let segment_filter = segment_filter.and_then(|index| index.parse::<usize>().ok());
            let item_type = field_type.get_item_type();
            let (start, count) = segment_filter.map_or((0, items.len()), |index| (index, 1));
            for (index, item) in items.iter().enumerate().skip(start).take(count) {
                let nested = validate_value(item, item_type, remaining_filter).into_iter();
                violations.extend(
                    nested.map(|violation| {
                        prepend_segment(FieldPathSegment::Index(index), violation)
                    }),
                );
            }
        }
        (FieldType::Map(_) | FieldType::Struct(_), Value::Object(map)) => {
            let all_entries = segment_filter
                .is_none()
                .then_some(map)
                .into_iter()
                .flatten();
            let selected_entry = segment_filter.and_then(|key| map.get_key_value(key));
            for (key, child) in all_entries.chain(selected_entry) {
                let nested = match field_type.get_child_type(key) {
                    Some(child_type) => validate_value(child, child_type, remaining_filter),
                    None => {
                        let kind = ViolationKind::Unknown {
                            similar: find_similar_field(field_type, key),
                        };
                        vec![SchemaViolation {
                            path: Vec::new(),
                            kind,
                        }]
                    }
                };
                violations.extend(nested.into_iter().map(|violation| {
                    prepend_segment(FieldPathSegment::Key(key.clone()), violation)
                }));
            }
            if let (FieldType::Struct(type_name), None) = (field_type, segment_filter) {
                violations.extend(find_missing_fields(type_name, map));
            }
        }
        _ if matches_scalar_type(value, field_type) => {}
        _ => {
            let kind = ViolationKind::WrongType {
                expected: field_type.describe_type(),
                actual: describe_value(value, field_type),
            };
            violations.push(SchemaViolation {
                path: Vec::new(),
                kind,
            });
        }
    }
    violations
}

fn prepend_segment(segment: FieldPathSegment, mut violation: SchemaViolation) -> SchemaViolation {
    violation.path.insert(0, segment);
    violation
}

fn find_missing_fields(
    type_name: &'static str,
    map: &Map<String, Value>,
) -> impl Iterator<Item = SchemaViolation> {
    builtin::list_fields(type_name)
        .iter()
        .filter(|(name, field)| field.required && map.get(*name).is_none_or(Value::is_null))
        .filter(move |(name, _)| !UNENFORCED_REQUIRED_FIELDS.contains(&(type_name, name)))
        .map(|(name, _)| SchemaViolation {
            path: vec![FieldPathSegment::Key((*name).to_owned())],
            kind: ViolationKind::Missing,
        })
}

fn find_similar_field(field_type: FieldType, key: &str) -> Option<&'static str> {
    let FieldType::Struct(type_name) = field_type else {
        return None;
    };
    let names = builtin::list_fields(type_name)
        .iter()
        .map(|(name, _)| *name);
    let candidates = names.filter(|name| name.len().abs_diff(key.len()) <= 2);
    let (distance, name) = candidates
        .map(|name| (strsim::osa_distance(name, key), name))
        .min()?;
    (distance <= 2 && distance < key.len() / 2).then_some(name)
}

/// Whether an API server can decode the scalar `value` as `field_type`.
pub(crate) fn matches_scalar_type(value: &Value, field_type: FieldType) -> bool {
    match (field_type, value) {
        (FieldType::String | FieldType::IntOrString, Value::String(_))
        | (FieldType::Boolean, Value::Bool(_))
        | (FieldType::Number | FieldType::Quantity, Value::Number(_)) => true,
        (FieldType::Int32 | FieldType::IntOrString, _) => value
            .as_i64()
            .is_some_and(|integer| i32::try_from(integer).is_ok()),
        (FieldType::Int64, _) => value.is_i64(),
        (FieldType::Bytes, Value::String(text)) => is_base64(text),
        (FieldType::Quantity, Value::String(_)) => !matches!(
            Quantity::from_json(value),
            Err(quantity::QuantityError::Malformed(_))
        ),
        _ => false,
    }
}

/// Whether an API server can decode `text` as base64. Go ignores line breaks and trailing bits.
pub(crate) fn is_base64(text: &str) -> bool {
    let engine = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        PAD.with_decode_allow_trailing_bits(true),
    );
    engine.decode(text.replace(['\r', '\n'], "")).is_ok()
}

fn describe_value(value: &Value, expected_type: FieldType) -> &'static str {
    match (value, expected_type) {
        (Value::String(_), FieldType::Bytes | FieldType::Quantity) => "a string in another format",
        (Value::Number(_), FieldType::Int32 | FieldType::Int64 | FieldType::IntOrString) => {
            "a fractional or out-of-range number"
        }
        (Value::String(_), _) => "a string",
        (Value::Number(_), _) => "a number",
        (Value::Bool(_), _) => "a Boolean",
        (Value::Array(_), _) => "a list",
        (Value::Object(_), _) => "a map",
        (Value::Null, _) => "null",
    }
}
