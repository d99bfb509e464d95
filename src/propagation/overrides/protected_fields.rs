//! The fields that an override rule must not change.

use serde_json::Value;

use super::CompiledOverridePolicy;
use crate::api::labels::{BINDING, HASH, HUB};
use crate::api::object::{ObjectExt, get_api_group};
use crate::api::pointer::escape_segment;

const IDENTITY_POINTERS: [&str; 4] = [
    "/apiVersion",
    "/kind",
    "/metadata/name",
    "/metadata/namespace",
];
const OWNERSHIP_METADATA: [(&str, &str); 3] = [
    ("labels", HUB),
    ("annotations", HASH),
    ("annotations", BINDING),
];
const RBAC_FIELDS: [&str; 2] = ["roleRef", "rules"];

/// The values of the protected fields before a rule is applied.
pub(crate) struct ProtectedFields {
    identity: [String; 4],
    ownership_metadata: [Option<Value>; 3],
    /// Set only for a namespaced policy, whose author must not gain permissions on members.
    rbac_fields: Option<[Value; 2]>,
}

impl ProtectedFields {
    pub(crate) fn new(object: &Value, policy: &CompiledOverridePolicy) -> Self {
        let is_rbac = get_api_group(object.api_version()) == "rbac.authorization.k8s.io";
        Self {
            identity: get_identity(object).map(str::to_owned),
            ownership_metadata: OWNERSHIP_METADATA
                .map(|(map, key)| object["metadata"][map].get(key).cloned()),
            rbac_fields: (policy.is_namespaced() && is_rbac)
                .then(|| RBAC_FIELDS.map(|field| object[field].clone())),
        }
    }

    /// Returns an error that names the first protected field that differs in `object`.
    pub(crate) fn verify_unchanged(&self, object: &Value) -> Result<(), String> {
        if let Some(index) = get_identity(object)
            .iter()
            .zip(&self.identity)
            .position(|(new, old)| new != old)
        {
            return Err(format!(
                "an override cannot change {}",
                IDENTITY_POINTERS[index]
            ));
        }
        for ((map, key), old) in OWNERSHIP_METADATA.iter().zip(&self.ownership_metadata) {
            let entries = &object["metadata"][map];
            if !entries.is_object() && !entries.is_null() {
                return Err(format!("/metadata/{map} must be a map"));
            }
            // A removal is allowed, since the hub sets these entries after the overrides.
            if entries
                .get(key)
                .is_some_and(|new| Some(new) != old.as_ref())
            {
                return Err(format!(
                    "an override cannot set /metadata/{map}/{}",
                    escape_segment(key)
                ));
            }
        }
        match RBAC_FIELDS
            .iter()
            .zip(self.rbac_fields.iter().flatten())
            .find(|(field, old)| object[field] != **old)
        {
            Some((field, _)) => Err(format!(
                "an OverridePolicy cannot change /{field}: use a ClusterOverridePolicy"
            )),
            None => Ok(()),
        }
    }
}

/// The values at `IDENTITY_POINTERS`.
fn get_identity(object: &Value) -> [&str; 4] {
    [
        object.api_version(),
        object.kind(),
        object.name(),
        object.namespace(),
    ]
}
