//! Client-side validation of manifests.

use serde_json::Value;

use super::{NOTHING_APPLIED, normalize_namespace};
use crate::api::application::{ApplicationSpec, is_application_key};
use crate::api::binding::ResourceBinding;
use crate::api::federation_kinds::{describe_unsupported_type, validate_standalone_object};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::operation::OperationSpec;
use crate::api::{self, FieldError};
use crate::cli::objects::ensure_no_errors;
use crate::manifest::{ManifestDocument, is_base64};
use crate::propagation::plan::PlanContext;

/// Fails with all validation errors in Pennant's own kinds and in Secret data. `namespace` is the
/// default namespace.
pub(crate) fn validate_documents(
    documents: &[ManifestDocument],
    namespace: &str,
) -> anyhow::Result<()> {
    let mut messages = Vec::new();
    for ManifestDocument { object, location } in documents {
        let key = object.to_key();
        let kind = PlanContext::KINDS
            .into_iter()
            .find(|kind| kind.matches_key(&key));
        let validation_errors = kind.and_then(|kind| {
            let mut object = object.clone();
            normalize_namespace(&mut object, &kind.into(), namespace);
            PlanContext::default()
                .insert_object(&object)
                .err()
                .map(|validation_errors| validation_errors.0)
        });
        for error in validation_errors
            .into_iter()
            .flatten()
            .chain(validate_secret_data(object))
            .chain(validate_hub_object(&key, object))
        {
            messages.push(format!(
                "{}: {key}: {error}",
                location.locate_field(&error.field)
            ));
        }
    }
    ensure_no_errors(&messages, NOTHING_APPLIED)
}

/// Validates the kinds that the hub decodes and the planner does not.
fn validate_hub_object(key: &ObjectKey, object: &Value) -> Vec<FieldError> {
    let errors = if let Some(message) = describe_unsupported_type(object) {
        Some(FieldError::new("kind", message).into())
    } else if is_application_key(key) {
        ApplicationSpec::from_object(object).err()
    } else if api::DATABASE_OPERATION.matches_key(key) {
        OperationSpec::from_object(object).err()
    } else if [api::RESOURCE_BINDING, api::CLUSTER_RESOURCE_BINDING]
        .iter()
        .any(|kind| kind.matches_key(key))
    {
        let error = ResourceBinding::decode_object(object).err();
        error.map(|error| FieldError::new("spec", error.to_string()).into())
    } else {
        validate_standalone_object(object).err()
    };
    errors.map(|errors| errors.0).unwrap_or_default()
}

/// Validates Secret data locally, because the API server's error would quote the value.
fn validate_secret_data(object: &Value) -> Vec<FieldError> {
    let mut errors = Vec::new();
    for field in ["data", "stringData"]
        .into_iter()
        .filter(|_| api::SECRET.matches_key(&object.to_key()))
    {
        if !object[field].is_null() && !object[field].is_object() {
            errors.push(FieldError::new(field, "must be a map"));
        }
        for (key, value) in object[field].as_object().into_iter().flatten() {
            let message = match value {
                Value::String(text) if field == "data" && !is_base64(text) => {
                    "is not valid base64; use stringData for plain text"
                }
                Value::String(_) | Value::Null => continue,
                _ => "must be a string; quote the value",
            };
            errors.push(FieldError::new(format!("{field}.{key}"), message));
        }
    }
    errors
}
