//! Validation of databases, ClusterDefinitions, ClusterVersions and ConfigConstraints, shared by
//! `lint`, the webhook and the hub.

mod database;
mod definition;

use serde::Deserialize;
use serde_json::Value;

pub(crate) use self::database::resolve_database;
pub(crate) use self::definition::collect_constraint_warnings;
use super::catalog::{DatabaseCatalog, ResolvedSpec, TrackingReader};
use super::storage_spec::{LocatedStorageSpec, validate_definition_unchanged};
use super::termination::TerminationPolicy;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::{self, FieldError, ValidationErrors};

/// Applies to `componentSpecs[].name` and `componentDefs[].name`.
const MAX_COMPONENT_NAME_LENGTH: usize = 22;

/// Whether [`validate_admission`] validates objects of the kind of `key`.
pub(crate) fn has_admission_rules(key: &ObjectKey) -> bool {
    [
        api::DATABASE,
        api::CLUSTER_DEFINITION,
        api::CLUSTER_VERSION,
        api::CONFIG_CONSTRAINT,
    ]
    .iter()
    .any(|kind| kind.matches_key(key))
}

/// Validates a create (`old` is `None`), an update, or a delete (`new` is `None`). Returns the
/// warnings, or all validation errors.
pub(crate) fn validate_admission(
    catalog: &DatabaseCatalog,
    old: Option<&Value>,
    new: Option<&Value>,
) -> Result<Vec<FieldError>, ValidationErrors> {
    let reader = TrackingReader::new(catalog);
    let mut warnings = Vec::new();
    let Some(new) = new else {
        let is_protected = |old: &Value| {
            api::DATABASE.matches_key(&old.to_key())
                && old["spec"]["terminationPolicy"] == "DoNotTerminate"
        };
        let error = FieldError::new(
            "spec.terminationPolicy",
            "is DoNotTerminate; change it before deleting the database",
        );
        return if old.is_some_and(is_protected) {
            Err(ValidationErrors(vec![error]))
        } else {
            Ok(warnings)
        };
    };
    let key = new.to_key();
    let errors = if api::DATABASE.matches_key(&key) {
        validate_database_write(&reader, old, new, &mut warnings)?
    } else if api::CLUSTER_DEFINITION.matches_key(&key) {
        validate_decoded_spec(new, |resolved| {
            definition::validate_cluster_definition(resolved, &mut warnings)
        })
    } else if api::CLUSTER_VERSION.matches_key(&key) {
        let mut errors = validate_decoded_spec(new, |resolved| {
            definition::validate_cluster_version(&reader, resolved, &mut warnings)
        });
        if old.is_some_and(|old| old["spec"] != new["spec"]) {
            errors.push(FieldError::new(
                "spec",
                "cannot change; create another ClusterVersion",
            ));
        }
        errors
    } else if api::CONFIG_CONSTRAINT.matches_key(&key) {
        validate_decoded_spec(new, |resolved| {
            warnings.extend(collect_constraint_warnings(resolved));
            Vec::new()
        })
    } else {
        Vec::new()
    };
    ValidationErrors::ensure_empty(errors).map(|()| warnings)
}

fn validate_database_write(
    reader: &TrackingReader,
    old: Option<&Value>,
    new: &Value,
    warnings: &mut Vec<FieldError>,
) -> Result<Vec<FieldError>, ValidationErrors> {
    let Some(old) = old else {
        return resolve_database(reader, new, warnings).map(|_| Vec::new());
    };
    let get_definition_ref = |database: &Value| {
        database["spec"]["clusterDefinitionRef"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    if let Some(error) =
        validate_definition_unchanged(&get_definition_ref(old), &get_definition_ref(new))
    {
        return Ok(vec![error]);
    }
    // Allow finalizer removal and `terminationPolicy` changes even if the ClusterDefinition has
    // been deleted.
    let mut old_spec = old["spec"].clone();
    let new_policy = &new["spec"]["terminationPolicy"];
    if TerminationPolicy::deserialize(new_policy).is_ok()
        && let Some(policy) = old_spec.get_mut("terminationPolicy")
    {
        policy.clone_from(new_policy);
    }
    if old_spec == new["spec"] && old["metadata"]["annotations"] == new["metadata"]["annotations"] {
        return Ok(Vec::new());
    }
    let new = resolve_database(reader, new, warnings)?;
    let Some(old) = database::resolve_database_unchecked(reader, old) else {
        return Ok(Vec::new());
    };
    LocatedStorageSpec::from_database(&new)
        .validate_update_from(&LocatedStorageSpec::from_database(&old))
        .map(|()| Vec::new())
}

fn validate_decoded_spec<T: serde::de::DeserializeOwned>(
    object: &Value,
    validate: impl FnOnce(&ResolvedSpec<'_, T>) -> Vec<FieldError>,
) -> Vec<FieldError> {
    match api::decode_field(object, "spec") {
        Ok((spec, unknown_fields)) => validate(&ResolvedSpec {
            object,
            spec: &spec,
            unknown_fields: &unknown_fields,
        }),
        Err(error) => vec![error],
    }
}

pub(crate) fn format_annotation_path(key: &str) -> String {
    format!("metadata.annotations[{key}]")
}

/// Prefixes each field path with the key of `object`, a dependency of the object under validation.
pub(crate) fn prefix_errors_with_object(
    object: &Value,
    errors: Vec<FieldError>,
) -> impl Iterator<Item = FieldError> {
    let key = object.to_key();
    errors
        .into_iter()
        .map(move |error| FieldError::new(format!("{key}, {}", error.field), error.message))
}

fn build_unknown_field_warnings(paths: &[String]) -> impl Iterator<Item = FieldError> {
    paths
        .iter()
        .map(|path| FieldError::new(path, "unknown field, which is ignored"))
}

/// Validates that `name` can be part of Service and pod names.
fn validate_dns_label(field: String, name: &str, max_length: usize) -> Option<FieldError> {
    let is_label_char = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_valid = name.starts_with(|c: char| c.is_ascii_lowercase())
        && !name.ends_with('-')
        && name.chars().all(is_label_char);
    let message = match name.len() {
        0 => "is required".to_owned(),
        length if length > max_length => format!("must have at most {max_length} characters"),
        _ if !is_valid => {
            "must have only a-z, 0-9 and '-', start with a letter, and not end with '-'".to_owned()
        }
        _ => return None,
    };
    Some(FieldError::new(field, message))
}

/// Returns an error for each non-empty name that duplicates an earlier one. `format_path` maps an
/// index to a field path.
fn find_duplicate_names<'a>(
    names: impl Iterator<Item = &'a String>,
    format_path: impl Fn(usize) -> String,
) -> Vec<FieldError> {
    let mut unique_names = std::collections::HashSet::new();
    let duplicates = names
        .enumerate()
        .filter(|(_, name)| !name.is_empty() && !unique_names.insert(*name));
    duplicates
        .map(|(index, name)| {
            FieldError::new(format_path(index), format!("{name:?} is a duplicate"))
        })
        .collect()
}
