//! Validates one admission request, with the same code as `lint` and the hub.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::federation_kinds::{STANDALONE_KINDS, validate_standalone_object};
use crate::api::object::ObjectExt;
use crate::api::{self, FieldError, KnownResource, ValidationErrors};
use crate::database;
use crate::propagation::plan::PlanContext;
use crate::runtime::client::ListQuery;

pub(crate) fn iter_reviewed_kinds() -> impl Iterator<Item = KnownResource> {
    let database_kinds = [
        api::DATABASE,
        api::CLUSTER_DEFINITION,
        api::CLUSTER_VERSION,
        api::CONFIG_CONSTRAINT,
    ];
    PlanContext::KINDS
        .into_iter()
        .chain(STANDALONE_KINDS)
        .chain(database_kinds)
}

#[derive(Deserialize)]
pub(crate) struct AdmissionReview {
    request: AdmissionRequest,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AdmissionRequest {
    uid: String,
    /// Null for a deletion.
    #[serde(default)]
    object: Value,
    /// Null for a creation.
    #[serde(default)]
    old_object: Value,
}

impl AdmissionReview {
    /// Only spec changes are validated, so that labels and finalizers of a stored object can always
    /// be edited.
    fn has_spec_change(&self) -> bool {
        self.request.object["spec"] != self.request.old_object["spec"]
    }

    /// The queries for the other objects that validation reads.
    pub(crate) fn list_required_queries(&self) -> Vec<ListQuery> {
        let AdmissionRequest {
            object, old_object, ..
        } = &self.request;
        let key = object.to_key();
        if database::render::has_admission_rules(&key) {
            vec![
                ListQuery::new(api::CLUSTER_DEFINITION),
                ListQuery::new(api::CLUSTER_VERSION),
            ]
        } else if api::INTERPRETER.matches_key(&key) && self.has_spec_change() {
            vec![ListQuery::new(api::INTERPRETER)]
        } else if api::CLUSTER.matches_key(&key) && object["spec"]["id"] != old_object["spec"]["id"]
        {
            vec![ListQuery::new(api::CLUSTER)]
        } else {
            Vec::new()
        }
    }

    /// `related_objects` are the results of [`list_required_queries`](Self::list_required_queries).
    pub(crate) fn build_response(&self, related_objects: &[Value]) -> Value {
        let AdmissionRequest {
            uid,
            object,
            old_object,
        } = &self.request;
        let [old, new] =
            [old_object, object].map(|version| Some(version).filter(|version| !version.is_null()));
        let result = match new {
            _ if new
                .or(old)
                .is_some_and(|object| database::render::has_admission_rules(&object.to_key())) =>
            {
                database::render::validate_admission(&related_objects.iter().collect(), old, new)
            }
            Some(object) if self.has_spec_change() => {
                validate_object(object, related_objects).map(|()| Vec::new())
            }
            _ => Ok(Vec::new()),
        };
        let warnings: Vec<String> = result.iter().flatten().map(FieldError::to_string).collect();
        let status = result
            .err()
            .map(|errors| json!({"code": 422, "message": errors.to_string()}));
        json!({
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": {
                "uid": uid,
                "allowed": status.is_none(),
                "status": status,
                "warnings": warnings,
            },
        })
    }
}

fn validate_object(object: &Value, related_objects: &[Value]) -> Result<(), ValidationErrors> {
    let key = object.to_key();
    let spec = &object["spec"];
    validate_standalone_object(object)?;
    let mut context = PlanContext::default();
    let mut other_objects = related_objects.iter().filter(|other| other.to_key() != key);
    if api::INTERPRETER.matches_key(&key) {
        for other in other_objects.filter(|other| other["spec"]["target"] == spec["target"]) {
            // An error in another interpreter does not reject this request.
            _ = context.insert_object(other);
        }
    } else if api::CLUSTER.matches_key(&key)
        && let Some(duplicate) = other_objects
            .find(|other| other["spec"]["id"] == spec["id"] && spec["id"].as_str() > Some(""))
    {
        return ValidationErrors::ensure_empty(vec![FieldError::new(
            "spec.id",
            format!("is already joined as {}", duplicate.name()),
        )]);
    }
    context.insert_object(object)
}
